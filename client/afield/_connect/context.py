"""`Context`, the user's handle on an open connection to a cluster."""

import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from afield._connect import notebook
from afield._connect.kept import Kept
from afield._connect.private_cluster import PrivateCluster
from afield._dispatch import bytecode, planning
from afield._runtime import ambient_state, exiting, open_contexts, waiting
from afield._runtime.device import Device, DeviceGroup, Worker
from afield._runtime.ipython import exception_of
from afield._runtime.session import Session
from afield_core import awake
from afield_proto.v1 import stream_pb2 as pb

_CLOSE_TIMEOUT_S = 2.0
# Long enough for an op that was issued just before `close` to report its failure.
_GRACE_S = 0.1
_LONGEST_GRACE_S = 1.0


@dataclass(frozen=True)
class Stats:
    """What a context holds, and its traffic so far. Bytes are those of arrays."""

    live_tensors: int
    # Storage that views share counts once.
    live_bytes: int
    ops: int
    # The waits for a worker's answer: for values, for a shape or an error, or for the work's end.
    reads: int
    bytes_sent: int
    bytes_received: int
    # From one worker to another.
    bytes_copied: int
    # Of spread tensors, by the ops that had to bring them to one worker.
    bytes_gathered: int = 0


class _ContextId(int):
    """A context's id, which prints in hexadecimal."""

    def __str__(self) -> str:
        return f"{self:016x}"

    def __repr__(self) -> str:
        return f"0x{self}"


class Context:
    """An open connection to a cluster, which owns the tensors that are made through it.

    `connect` returns it. It is the default one after that, and inside its `with` block. Any thread
    may use it, and only connecting and closing take a lock.
    """

    def __init__(
        self, session: Session, kept: Sequence[pb.KeptTensor], cluster: PrivateCluster | None = None
    ) -> None:
        self._session, self._cluster, self._kept = session, cluster, Kept(session)
        # That of a run serves its script's end too, which keeps the top-level tensors.
        self._stays_open = bool(session.lease.run)
        self._pid = os.getpid()
        # The devices of other contexts that its `with` blocks have set aside.
        self._outer_devices: list[Device] = []
        open_contexts.opened.append(self)
        open_contexts.choose(self)
        exiting.watch_for_end_of(self._pid)
        self._kept._adopt(kept)

    @property
    def id(self) -> int:
        """64 random bits from the coordinator. It prints in hexadecimal, as in `afield status`."""
        return _ContextId(self._session.lease.context_id)

    @property
    def name(self) -> str | None:
        """What was given to `connect`, or the name of the run that this is the script of."""
        return self._session.lease.name or None

    @property
    def kept(self) -> Kept:
        """The tensors that the next client of this name finds, by key."""
        return self._kept

    @property
    def view_id(self) -> int:
        """Rises each time a worker joins or leaves."""
        return self._session.workers.view.id

    @property
    def address(self) -> str:
        """The coordinator's HOST:PORT, or the ssh:// address that leads to it."""
        return str(self._session.route.address)

    @property
    def workers(self) -> list[Worker]:
        """The live workers by name, with those that joined after `connect` last."""
        return [stream.worker for stream in self._session.workers.live]

    @property
    def devices(self) -> list[Device]:
        """The workers' devices, in the same order. The first is the default."""
        return [device for worker in self.workers for device in worker.devices]

    @property
    def group(self) -> DeviceGroup:
        """The first device of each worker that is there now, as one device."""
        return self._session.default_group()

    def stats(self) -> Stats:
        """Counted after the queued work and releases. That wait is not among the `reads`."""
        outcomes = self._ask_every_worker(pb.MEASURE)
        usages = [outcome for outcome in outcomes if isinstance(outcome, pb.Usage)]
        streams = self._session.workers.streams
        counters = [stream.counters for stream in streams]
        code = [pickled for stream in streams for pickled in list(stream.code.values())]
        # A kept tensor has a second id.
        unseen = len(code) + self._kept._live_count
        return Stats(
            live_tensors=sum(usage.live_tensors for usage in usages) - unseen,
            live_bytes=sum(usage.live_bytes for usage in usages) - sum(x.nbytes for x in code),
            ops=sum(each.ops for each in counters),
            reads=sum(each.reads for each in counters),
            bytes_sent=sum(each.bytes_sent for each in counters),
            bytes_received=sum(each.bytes_received for each in counters),
            bytes_copied=sum(each.bytes_copied for each in counters),
            bytes_gathered=self._session.bytes_gathered,
        )

    def sync(self) -> None:
        """Wait for all queued work. Raises, once, the first failure that nobody has seen."""
        if running := self._session.workers.running:
            running[0].counters.reads += 1
        self._ask_every_worker(pb.WAIT)
        if unseen := self._session.failures.unseen:
            self._session.failures.raise_(unseen[0])

    def close(self) -> None:
        """Free the tensors, and raise a failure that nobody has seen.

        It waits for work whose effects outlive the context, such as assignments to shared
        variables, and cancels the rest. While another exception is on its way, it only warns.
        Kept tensors stay. With any, it waits for no work: what is needed goes on without it.
        """
        error = sys.exception()
        ending = bytecode.end_of_handler(error) if error else None
        self._close(error, is_caught=ending == "POP_EXCEPT", is_handled=ending == "RAISE_VARARGS")

    def _close(
        self, error: BaseException | None, *, is_caught: bool = False, is_handled: bool = False
    ) -> None:
        """`error` may end here, or be handled here and raised again, or only be passing."""
        if self._stays_open:
            if error is None and self._pid == os.getpid() and not self._session.failures.ending:
                self._finish_work()
                self._report_unseen(None, is_caught=False)
            return
        try:
            open_contexts.opened.remove(self)
        except ValueError:
            return
        if self._pid != os.getpid():
            return
        session = self._session
        try:
            if self._kept:
                self._hand_over(is_hurried=isinstance(error, KeyboardInterrupt))
            elif not isinstance(error, KeyboardInterrupt):
                self._finish_work()
            elif is_caught or is_handled:
                self._finish_work(only_assignments=True)
            else:
                session.interrupts.abort()
        finally:
            session.close(0 if self._cluster else _CLOSE_TIMEOUT_S)
            planning.forget_all()
            for function in list(session.functions):
                function.forget(session)
            if self._cluster:
                self._cluster.stop()
        self._report_unseen(error, is_caught=is_caught)

    def _report_unseen(self, error: BaseException | None, *, is_caught: bool) -> None:
        session = self._session
        if unseen := session.failures.unseen_of_ops:
            first = exception_of(unseen[0])
            note = f"context {session.name} closed with {len(unseen)} failure(s) that nothing read"
            is_success = isinstance(error, SystemExit) and not error.code
            if error is None or is_caught or is_success:
                first.add_note(f"The {note}. This is the first.")
                for failure in unseen:
                    session.failures.see(failure)
                raise first
            warnings.warn(
                f"{note}. The first: {type(first).__name__}: {first}", RuntimeWarning, stacklevel=4
            )

    def _hand_over(self, *, is_hurried: bool) -> None:
        session = self._session
        if session.failures.ending:
            return
        if not self._kept._hand_over(_CLOSE_TIMEOUT_S if is_hurried else None):
            warnings.warn(
                f"context {self.name!r} closed before all of its work had reached the workers, so "
                "its kept tensors may lack the last writes",
                RuntimeWarning,
                stacklevel=4,
            )
        elif not is_hurried:
            session.workers.settle(_GRACE_S)
            session.require_open()

    def _finish_work(self, *, only_assignments: bool = False) -> None:
        session = self._session
        try:
            if not session.workers.settle(_GRACE_S):
                queued = session.interrupts.survey(_LONGEST_GRACE_S)
                if not only_assignments or queued.shared_assignments or not queued.is_complete:
                    waiting.block(session.workers.outliving_work, (), None)
                # Short ops get the time to show a failure, for as long as they keep finishing.
                give_up_at, ops = awake.now() + _LONGEST_GRACE_S, queued.ops
                while not session.workers.settle(_GRACE_S) and awake.now() < give_up_at:
                    queued = session.interrupts.survey(_LONGEST_GRACE_S)
                    if ops == (ops := queued.ops) and queued.is_complete:
                        break
        except KeyboardInterrupt:
            session.interrupts.abort()
            raise

    def __enter__(self) -> Self:
        open_contexts.choose(self)
        outer = ambient_state.current.get().device
        if outer is not None and outer._session is not self._session:
            self._outer_devices.append(outer)
            ambient_state.change(device=None)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._outer_devices:
            ambient_state.change(device=self._outer_devices.pop())
        self._close(error)

    def __repr__(self) -> str:
        state = "closed" if self._session.failures.ending else f"{len(self.workers)} worker(s)"
        named = f" ({self.name!r})" if self.name else ""
        return f"<afield.Context {self._session.name}{named} at {self.address}, {state}>"

    def _repr_html_(self) -> str:
        return notebook.context_as_html(self._session)

    def _default_device(self) -> Device:
        return self._session.default_device()

    def _ask_every_worker(self, opcode: int) -> list[object]:
        session = self._session
        session.require_open()
        requests = session.workers.ask_all(opcode)
        session.scopes.wait(requests, session.scopes.in_force())
        session.require_open()
        return [request.outcome for request in requests]


def _disable_all() -> None:
    for context in open_contexts.opened:
        context._session.disable_after_fork()
        # Or the cluster would live on for as long as this child does.
        if context._cluster:
            context._cluster.close_lifeline()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disable_all)
