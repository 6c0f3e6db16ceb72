"""An open connection to a cluster, which owns tensors."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import warnings
from dataclasses import dataclass
from typing import Self

from afield import _ambient, _contexts, _notebook, _plan, _waiting
from afield._device import Device, Worker
from afield._private_cluster import PrivateCluster
from afield._session import Session
from afield_core.errors import WorkerLostError
from afield_proto.v1 import stream_pb2 as pb

_CLOSE_TIMEOUT_S = 2.0
# Long enough for an op that was issued just before `close` to report its failure.
_LAST_WORDS_S = 0.1


@dataclass(frozen=True)
class Stats:
    """What a context holds, and its traffic so far. Bytes are those of arrays."""

    live_tensors: int
    # Storage that views share counts once.
    live_bytes: int
    ops: int
    reads: int
    bytes_sent: int
    bytes_received: int
    # From one worker to another.
    bytes_copied: int


class _ContextId(int):
    def __str__(self) -> str:
        return f"{self:016x}"

    def __repr__(self) -> str:
        return f"0x{self}"


class Context:
    """What `connect` returns. The newest open one is the default."""

    def __init__(self, session: Session, cluster: PrivateCluster | None) -> None:
        self._session, self._cluster = session, cluster
        self._pid = os.getpid()
        _contexts.opened.append(self)

    @property
    def id(self) -> int:
        """64 random bits from the coordinator. It prints in hexadecimal, as in `afield status`."""
        return _ContextId(self._session.lease.context_id)

    @property
    def view_id(self) -> int:
        """Rises each time a worker joins or leaves."""
        return self._session.view.id

    @property
    def address(self) -> str:
        """The coordinator's HOST:PORT."""
        return str(self._session.route.address)

    @property
    def workers(self) -> list[Worker]:
        """The live workers by name, with those that joined after `connect` last."""
        return [lane.worker for lane in self._session.live_lanes]

    @property
    def devices(self) -> list[Device]:
        """The workers' devices, in the same order. The first is the default."""
        return [device for worker in self.workers for device in worker.devices]

    def stats(self) -> Stats:
        """Counted after the queued work and releases."""
        outcomes = self._ask_every_worker(pb.MEASURE)
        usages = [outcome for outcome in outcomes if isinstance(outcome, pb.Usage)]
        lanes = self._session.lanes
        code = [pickled for lane in lanes for pickled in list(lane.code.values())]
        return Stats(
            live_tensors=sum(usage.live_tensors for usage in usages) - len(code),
            live_bytes=sum(usage.live_bytes for usage in usages) - sum(x.nbytes for x in code),
            ops=sum(lane.packer.ops for lane in lanes),
            reads=sum(lane.reads for lane in lanes),
            bytes_sent=sum(lane.packer.bytes_sent for lane in lanes),
            bytes_received=sum(lane.bytes_received for lane in lanes),
            bytes_copied=sum(lane.packer.bytes_copied for lane in lanes),
        )

    def sync(self) -> None:
        """Wait for all queued work. Raises, once, the first failure that nobody has seen."""
        self._ask_every_worker(pb.SYNC)
        if unseen := self._session.failures.unseen:
            self._session.failures.raise_(unseen[0])

    def close(self) -> None:
        """Free the tensors, and warn of failures that nobody saw.

        It waits for work whose effects outlive the context, such as a `py_function`, and cancels
        the rest.
        """
        self._close()

    def _close(self) -> None:
        try:
            _contexts.opened.remove(self)
        except ValueError:
            return
        if self._pid != os.getpid():
            return
        session = self._session
        try:
            if not isinstance(sys.exc_info()[1], KeyboardInterrupt):
                lasting = [lane.lasting_work for lane in session.lanes if lane.lasting_work]
                _waiting.block(lasting, (), None)
            session.settle(_LAST_WORDS_S)
        finally:
            session.close(0 if self._cluster else _CLOSE_TIMEOUT_S)
            _plan.forget_all()
            for function in list(session.functions):
                function.forget(session)
            if self._cluster:
                self._cluster.stop()
        if unseen := session.failures.unseen:
            first = unseen[0].to_exception()
            warnings.warn(
                f"context {session.name} closed with {len(unseen)} failure(s) that nothing read. "
                f"The first: {type(first).__name__}: {first}",
                RuntimeWarning,
                stacklevel=3,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    def __repr__(self) -> str:
        state = "closed" if self._session.ending else f"{len(self.workers)} worker(s)"
        return f"<afield.Context {self._session.name} at {self.address}, {state}>"

    def _repr_html_(self) -> str:
        return _notebook.context_as_html(self._session)

    def _default_device(self) -> Device:
        self._session.require_open()
        for lane in self._session.live_lanes:
            return lane.worker.devices[0]
        for lane in self._session.lanes:
            lane.require_usable()
        raise WorkerLostError(
            f"the cluster at {self.address} has no worker. "
            f"Start one with `afield worker --coordinator {self.address}`."
        )

    def _ask_every_worker(self, opcode: int) -> list[object]:
        session = self._session
        session.require_open()
        requests = [lane.ask(opcode) for lane in session.running_lanes]
        _waiting.wait(requests, session, _ambient.current.get().manager or session.root)
        session.require_open()
        return [request.outcome for request in requests]


@atexit.register
def _close_all() -> None:
    with contextlib.ExitStack() as stack:
        for context in _contexts.opened:
            stack.callback(context.close)


def _disown_all() -> None:
    for context in _contexts.opened:
        context._session.disown()
        # Or the cluster would live on for as long as this child does.
        if context._cluster:
            context._cluster.let_go()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
