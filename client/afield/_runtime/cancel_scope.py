"""The tree of scopes that every op belongs to. A cancel goes to the workers from here."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

from afield._runtime import ambient_state, waiting
from afield._runtime.context_failures import ContextFailures
from afield._runtime.ipython import exception_of
from afield._runtime.stream.entries import Instruction
from afield_core.cancellation import Cancellable
from afield_core.errors import CancelledError
from afield_core.failure import Failure
from afield_proto.v1 import stream_pb2 as pb

if TYPE_CHECKING:
    from afield._runtime.stream.worker_stream import WorkerStream


class _RetireOnDrop:
    """Tells a worker to forget a scope, once the scope is dropped. See `Handle` for the slot."""

    __slots__ = ("__del__",)
    __del__: Callable[[], None]


class CancelScope(Cancellable):
    """A group of ops that are cancelled together: a `CancellationManager`'s, or a context's own.

    A manager's scope may have ops in several contexts. The user's threads attach it to streams and
    wait for it, afield-sender describes it, and any thread may cancel it. Only linking and setting
    `reason` take a lock, `Cancellable`'s. Each other change is one step on a set, a list or a dict.
    """

    def __init__(
        self,
        parent: CancelScope | None = None,
        timeout_s: float | None = None,
        fail_fast: bool = False,
        *,
        root_of: ContextScopes | None = None,
    ) -> None:
        super().__init__()
        self.id = waiting.next_id()
        self._fail_fast, self.root_of = bool(fail_fast), root_of
        # Where it or a descendant has issued ops.
        self._streams: dict[WorkerStream, _RetireOnDrop] = {}
        # Where it may issue one without calling `attach`. This is all that an op checks.
        self.open_streams: set[WorkerStream] = set()
        # Answered once its last op on that stream is done.
        self._syncs: dict[WorkerStream, waiting.Request] = {}
        self._first_failure: tuple[Failure, ContextFailures] | None = None
        # One for each `with` block that is open on it or on a descendant.
        self._open_blocks: list[None] = []
        # Whether its cancel may leave a spread tensor in need of repair.
        self._is_watched = False
        self._link(parent, timeout_s)

    def watch_cancel(self) -> None:
        """Have a cancel of its ops raise the epoch of their context."""
        if not self._is_watched:
            for scope in self.lineage():
                scope._is_watched = True

    def enter_block(self) -> None:
        for scope in self.lineage():
            scope._open_blocks.append(None)

    def leave_block(self) -> None:
        for scope in self.lineage():
            scope._open_blocks.pop()
            if not scope._open_blocks and scope.root_of is None and scope.reason is None:
                # So that `wait` does not wait for whatever is issued after the block.
                scope.open_streams.clear()
                for stream in scope._streams.keys() - scope._syncs.keys():
                    sync = scope._syncs[stream] = stream.ask(pb.SYNC, flush=False)
                    if scope._fail_fast or scope._deadline is not None:
                        # It must stop its ops on other workers, even if the program drops it.
                        sync.listeners.append([scope].clear)

    def attach(self, stream: WorkerStream) -> None:
        """Prepare to issue on this stream. A cancel either finds it here, or raises here."""
        for scope in stream.scopes.lineage_of(self):
            scope._syncs.pop(stream, None)
            if self.reason is None:
                stream.scopes.by_id[scope.id] = scope
                # Held before it is armed: one that Ctrl-C dropped would retire a live scope.
                holder = scope._streams.setdefault(stream, _RetireOnDrop())
                holder.__del__ = functools.partial(stream.put, Instruction((pb.RETIRE, scope.id)))
        self.open_streams.add(stream)
        if self.reason is not None:
            self.open_streams.clear()
            stream.scopes.require_live(self)

    def describe(self, parent_id: int, out: pb.Scope) -> None:
        out.id, out.parent, out.fail_fast = self.id, parent_id, self._fail_fast
        if self._deadline is not None:
            out.timeout_s = self._deadline - time.monotonic()

    def _on_cancel(self) -> None:
        self.open_streams.clear()
        streams = list(self._streams)
        for context in {stream.scopes for stream in streams}:
            context._failures.epoch += self._is_watched
            context.send_cancel(self, [stream for stream in streams if stream.scopes is context])

    def wait_for_ops(self, timeout_s: float | None) -> None:
        streams = list(self._streams)
        watched = list(filter(None, (self, ambient_state.current.get().scope)))
        syncs = [self._syncs.get(stream) or stream.ask(pb.SYNC) for stream in streams]
        for stream in {stream.scopes: stream for stream in streams}.values():
            stream.counters.reads += 1
        try:
            is_done = waiting.block(syncs, watched, timeout_s)
        except KeyboardInterrupt:
            for context in {stream.scopes for stream in streams}:
                context.on_interrupt()
            raise
        if self._first_failure:
            failure, failures = self._first_failure
            self._tell_raised()
            failures.raise_(failure)
        for scope in watched:
            if scope.reason is not None:
                scope.raise_reason()
        if not is_done:
            raise _timed_out(timeout_s)
        for stream, sync in zip(streams, syncs, strict=True):
            stream.outcome_of(sync)

    def note_failure(self, failure: Failure, failures: ContextFailures) -> None:
        if self._first_failure is None and self.root_of is None and self.reason is None:
            self._first_failure = None if failure.is_cancel else (failure, failures)
            if self._fail_fast:
                reason = CancelledError(failure.as_reason)
                reason.__cause__ = exception_of(failure)
                failures.see(failure)
                self.cancel(reason, borrow_thread=False)

    def may_have_ops_on(self, stream: WorkerStream) -> bool:
        sync = self._syncs.get(stream)
        return stream in self._streams and not (sync and sync.is_done)

    def raise_reason(self) -> NoReturn:
        assert self.reason is not None
        for scope in self.lineage():
            if scope.root_of and scope.reason is not None:
                scope.root_of.replace_root(scope)
        self._tell_raised()
        raise self.reason.anew() from self.reason.__cause__

    def _tell_raised(self) -> None:
        for scope in self.lineage():
            if scope.reason is not None:
                for failures in {stream.failures for stream in list(scope._streams)}:
                    failures.tell_raised(scope.id)
                if scope._fail_fast and scope._first_failure:
                    failure, failures = scope._first_failure
                    failures.tell_raised(failure.id)


class ContextScopes:
    """A context's cancel scopes, including its root scope and its uncancellable one.

    The user's threads add scopes and replace the root. Receiving threads and afield-watch look
    scopes up. It needs no lock: each change is one assignment, and readers walk a copy.
    """

    def __init__(
        self,
        failures: ContextFailures,
        send_cancel: Callable[[CancelScope, list[WorkerStream]], None],
        on_interrupt: Callable[[], None],
    ) -> None:
        self._failures, self.send_cancel, self.on_interrupt = failures, send_cancel, on_interrupt
        self.by_id: weakref.WeakValueDictionary[int, CancelScope] = weakref.WeakValueDictionary()
        # Owns the ops outside any manager. A cancelled one is replaced once it has raised.
        self.root = CancelScope(root_of=self)
        # For what must arrive whatever is cancelled. Workers know it from the start.
        self.uncancellable = CancelScope(root_of=self)
        self.uncancellable.id = 0

    def in_force(self) -> CancelScope:
        return ambient_state.current.get().scope or self.root

    def known(self) -> list[CancelScope]:
        return list(filter(None, (reference() for reference in self.by_id.valuerefs())))

    def lineage_of(self, scope: CancelScope) -> list[CancelScope]:
        """The scope and its ancestors, but for another context's root."""
        return [each for each in scope.lineage() if each.root_of in (None, self)]

    def replace_root(self, cancelled: CancelScope) -> None:
        if self.root is cancelled:
            self.root = CancelScope(root_of=self)

    def cancel_all(self, why: str) -> None:
        root, reason = self.root, CancelledError(why)
        self.replace_root(root)
        for scope in [root, *self.known()]:
            if scope is not self.root:
                scope.cancel(reason)

    def require_live(self, scope: CancelScope) -> None:
        """Raise if it is cancelled. The end of the context goes before its reason."""
        if scope.reason is not None:
            self._failures.require_open()
            scope.raise_reason()

    def wait(
        self,
        requests: Sequence[waiting.Request],
        scope: CancelScope,
        timeout_s: float | None = None,
        flush: Callable[[], object] = tuple,
    ) -> None:
        """Wait as the user's thread does: a cancel raises, and Ctrl-C may cancel the work."""
        try:
            is_answered = waiting.block(requests, (scope,), timeout_s, flush)
        except KeyboardInterrupt:
            self.on_interrupt()
            raise
        self.require_live(scope)
        if not is_answered:
            raise _timed_out(timeout_s)


def _timed_out(timeout_s: float | None) -> TimeoutError:
    return TimeoutError(f"the work is not done after {timeout_s:g} s. It goes on.")
