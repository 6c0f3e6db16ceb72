"""Keeps a context's failures until the program has seen them."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NoReturn

from afield._runtime.ipython import exception_of
from afield_core.failure import Failure
from afield_proto.v1 import stream_pb2 as pb

_REMEMBERED = 1000
_is_only_shown = ContextVar("afield_is_only_shown", default=False)


@contextlib.contextmanager
def only_shown() -> Iterator[None]:
    """The block prints the failure that it meets, so the program is not given it."""
    token = _is_only_shown.set(True)
    try:
        yield
    finally:
        _is_only_shown.reset(token)


class ContextFailures:
    """The failures that the program has yet to see, and the one that ended the context.

    The receiving threads and afield-watch add failures, and the user's threads raise them. There is
    no lock: `add` looks at `_seen` after it has inserted, and `see` marks before it removes, so
    either order leaves a failure seen. `Session.end` sets `ending` under the session's lock.
    """

    def __init__(self, tell_raised: Callable[[int], None]) -> None:
        self.tell_raised = tell_raised
        # Why the context has ended, once it has.
        self.ending: Failure | None = None
        self._unseen: dict[int, Failure] = {}
        # Losses of workers that had nothing left to do.
        self._harmless: set[int] = set()
        # A failure can be read on one worker before the report of it arrives from another.
        self._seen: dict[int, None] = {}

    @property
    def unseen(self) -> list[Failure]:
        return list(self._unseen.values())

    @property
    def unseen_of_ops(self) -> list[Failure]:
        return [failure for failure in self.unseen if failure.id not in self._harmless]

    def add(self, failure: Failure, *, is_harmless: bool = False) -> None:
        if not failure.is_cancel and len(self._unseen) < _REMEMBERED:
            if is_harmless:
                self._harmless.add(failure.id)
            self._unseen.setdefault(failure.id, failure)
            if failure.id in self._seen:
                self._unseen.pop(failure.id, None)

    def count_skipped(self, told: pb.Failure) -> None:
        if failure := self._unseen.get(told.id):
            count, covers = told.skipped_writes, tuple(told.covers)
            self._unseen[told.id] = counted = failure._replace(skipped_writes=count, covers=covers)
            if told.id in self._seen:
                self.see(counted)

    def see(self, failure: Failure) -> None:
        if len(self._seen) > _REMEMBERED:
            self._seen = {}
        for failure_id in (failure.id, *failure.covers):
            self._seen[failure_id] = None
            self._unseen.pop(failure_id, None)

    def require_open(self) -> None:
        if self.ending:
            self.raise_(self.ending)

    def raise_(self, failure: Failure) -> NoReturn:
        counted = self._unseen.get(failure.id, failure)
        failure = max(failure, counted, key=lambda each: each.skipped_writes)
        # A debugger that shows a tensor must not make its lost writes pass unnoticed.
        if not (failure.skipped_writes and _is_only_shown.get()):
            self.see(failure)
            self.tell_raised(failure.id)
        raise exception_of(failure)
