"""Cancellation managers."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, Self

from afield._runtime import ambient_state, open_contexts, waiting
from afield._runtime.stream.entries import Instruction
from afield_core.cancellation import Cancellable
from afield_core.errors import CancelledError
from afield_core.failure import Failure
from afield_proto.v1 import stream_pb2 as pb

if TYPE_CHECKING:
    from afield._connect.context import Context
    from afield._runtime.session import Session
    from afield._runtime.stream.worker_stream import WorkerStream


class _Retirement:
    """Tells a worker, when it is dropped, to forget a manager. See `Handle` for the slot."""

    __slots__ = ("__del__",)
    __del__: Callable[[], None]


class CancellationManager(Cancellable):
    """Owns the ops that are issued inside `with manager:`, and can stop them.

    `timeout` counts from now, in seconds or as text such as "500ms". `parent` is by default the
    manager in force; a context as the parent escapes it. With `fail_fast`, the first op that
    fails cancels the rest.
    """

    def __init__(
        self,
        timeout: float | str | None = None,
        parent: CancellationManager | Context | None = None,
        fail_fast: bool = False,
    ) -> None:
        self._start(_parent_from(parent), waiting.checked_timeout(timeout), bool(fail_fast))

    @classmethod
    def _root(cls, session: Session) -> Self:
        root = cls.__new__(cls)
        root._start(None, None, fail_fast=False)
        root._root_of = session
        return root

    def _start(
        self, parent: CancellationManager | None, timeout_s: float | None, fail_fast: bool
    ) -> None:
        super().__init__()
        self._id = waiting.next_id()
        self._fail_fast = fail_fast
        self._root_of: Session | None = None
        # Where it or a descendant has issued ops.
        self._streams: dict[WorkerStream, _Retirement] = {}
        # Where it may issue one without more ado. This is all that an op checks.
        self._open_streams: set[WorkerStream] = set()
        # Answered once its last op on that stream is done.
        self._syncs: dict[WorkerStream, waiting.Request] = {}
        self._first_failure: tuple[Failure, Session] | None = None
        # One for each `with` block that is open on it or on a descendant.
        self._open_blocks: list[None] = []
        self._link(parent, timeout_s)

    def __enter__(self) -> Self:
        ambient = ambient_state.current.get()
        for manager in self._lineage():
            manager._open_blocks.append(None)
        ambient_state.change(
            manager=self, outer_managers=(*ambient.outer_managers, ambient.manager)
        )
        return self

    def __exit__(self, *exception: object) -> None:
        *rest, outer = ambient_state.current.get().outer_managers or (None,)
        ambient_state.change(manager=outer, outer_managers=tuple(rest))
        for manager in self._lineage():
            manager._leave_block()

    def _leave_block(self) -> None:
        self._open_blocks.pop()
        if not self._open_blocks and self._root_of is None and self.reason is None:
            # So that `wait` does not wait for whatever is issued after the block.
            self._open_streams.clear()
            for stream in self._streams.keys() - self._syncs.keys():
                self._syncs[stream] = stream.ask(pb.SYNC, flush=False)

    def __repr__(self) -> str:
        state = "live" if self.reason is None else f"cancelled: {self.reason}"
        return f"<CancellationManager, {state}>"

    def cancel(self, reason: str | BaseException | None = None) -> None:
        """Stop its ops and its descendants'. It runs the callbacks, and waits for no worker."""
        if isinstance(reason, CancelledError):
            error = reason
        else:
            error = CancelledError("the work was cancelled" if reason is None else str(reason))
            error.__cause__ = reason if isinstance(reason, BaseException) else None
        self._cancel(error)

    def wait(self, timeout: float | str | None = None) -> None:
        """Wait for its ops and its descendants'. Raises their first failure, or else the reason."""
        timeout = waiting.checked_timeout(timeout)
        streams = list(self._streams)
        enclosing = ambient_state.current.get().manager
        watched = [self] if enclosing is None else [self, enclosing]
        syncs = [self._syncs.get(stream) or stream.ask(pb.SYNC) for stream in streams]
        try:
            is_done = waiting.block(syncs, watched, timeout)
        except KeyboardInterrupt:
            for session in {stream.session for stream in streams}:
                session.interrupts.interrupt()
            raise
        if self._first_failure:
            failure, session = self._first_failure
            self._tell_raised()
            session.failures.raise_(failure)
        for manager in watched:
            if manager.reason is not None:
                manager._raise()
        if not is_done:
            raise TimeoutError(f"the work is not done after {timeout:g} s. It goes on.")
        for stream, sync in zip(streams, syncs, strict=True):
            if isinstance(sync.outcome, Failure):
                stream.session.failures.raise_(sync.outcome)

    def _join(self, stream: WorkerStream) -> None:
        """Prepare to issue on this stream. A cancel either finds it here, or raises here."""
        for manager in self._lineage_in(stream.session):
            manager._syncs.pop(stream, None)
            if self.reason is None:
                stream.session.managers[manager._id] = manager
                # Held before it is armed: one that Ctrl-C dropped would retire a live manager.
                retirement = manager._streams.setdefault(stream, _Retirement())
                retirement.__del__ = functools.partial(
                    stream.put, Instruction((pb.RETIRE, manager._id))
                )
        self._open_streams.add(stream)
        if self.reason is not None:
            self._open_streams.clear()
            stream.session.raise_cancelled(self)

    def _lineage_in(self, session: Session) -> list[CancellationManager]:
        """Itself and its ancestors, but for another context's root."""
        return [each for each in self._lineage() if each._root_of in (None, session)]

    def _describe(self, parent: CancellationManager | None, out: pb.Scope) -> None:
        out.id, out.parent, out.fail_fast = self._id, parent._id if parent else 0, self._fail_fast
        if self._deadline is not None:
            out.timeout_s = self._deadline - time.monotonic()

    def _note_failure(self, failure: Failure, session: Session) -> None:
        if self._first_failure is None and self._root_of is None and self.reason is None:
            self._first_failure = None if failure.is_cancel else (failure, session)
            if self._fail_fast:
                reason = CancelledError(failure.as_reason)
                reason.__cause__ = failure.to_exception()
                session.failures.see(failure)
                self._cancel(reason, borrow_thread=False)

    def _raise(self) -> NoReturn:
        assert self.reason is not None
        for manager in self._lineage():
            if manager._root_of and manager.reason is not None:
                manager._root_of.replace_root(manager)
        self._tell_raised()
        raise self.reason.anew() from self.reason.__cause__

    def _tell_raised(self) -> None:
        for manager in self._lineage():
            if manager.reason is not None:
                for session in {stream.session for stream in list(manager._streams)}:
                    session.tell_raised(manager._id)
                if manager._fail_fast and manager._first_failure:
                    failure, session = manager._first_failure
                    session.tell_raised(failure.id)

    def _on_cancel(self) -> None:
        self._open_streams.clear()
        streams = list(self._streams)
        for session in {stream.session for stream in streams}:
            session.canceller.tell(
                self, [stream for stream in streams if stream.session is session]
            )


def _parent_from(parent: CancellationManager | Context | None) -> CancellationManager | None:
    if parent is None:
        parent = ambient_state.current.get().manager or open_contexts.in_force()
    if parent is None or isinstance(parent, CancellationManager):
        return parent
    if not hasattr(parent, "_session"):
        raise TypeError(f"a parent is a manager or a context, not {type(parent).__name__}")
    return parent._session.root
