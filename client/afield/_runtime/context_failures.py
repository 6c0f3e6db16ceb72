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
        self._tell_raised = tell_raised
        # It rises with each failure, cancel and raise. Until then no write can have been lost.
        self.epoch = 0
        # Whether there is a group, on which one op may fail on several workers.
        self.has_pieces = False
        # By op, line and kind: the workers whose failure of that kind has been seen.
        self._seen_on: dict[tuple[str, str, str], set[str]] = {}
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
        self.epoch += 1
        seen_on = self._seen_on.get(_kind(failure))
        if seen_on is not None and failure.worker not in seen_on:
            seen_on.add(failure.worker)
        elif not failure.is_cancel and len(self._unseen) < _REMEMBERED:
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
            self._seen, self._seen_on = {}, {}
        alike = self._on_other_pieces(failure)
        for failure_id in (failure.id, *failure.covers, *alike):
            self._seen[failure_id] = None
            self._unseen.pop(failure_id, None)

    def _on_other_pieces(self, failure: Failure) -> list[int]:
        """One op on a spread tensor is one mistake, however many of its pieces fail."""
        if not (self.has_pieces and failure.op) or failure.id in self._seen:
            return []
        seen_on = self._seen_on[_kind(failure)] = {failure.worker}
        alike = [each for each in self.unseen if _kind(each) == _kind(failure)]
        seen_on.update(each.worker for each in alike)
        return [each.id for each in alike]

    def tell_raised(self, raised_id: int) -> None:
        self._tell_raised(raised_id)
        self.epoch += 1

    def require_open(self) -> None:
        if self.ending:
            self.raise_(self.ending)

    def raise_(self, failure: Failure, *alike: Failure) -> NoReturn:
        """`alike` are those of the tensor's other pieces, which count as raised with it."""
        counted = self._unseen.get(failure.id, failure)
        failure = max(failure, counted, key=lambda each: each.skipped_writes)
        # A debugger that shows a tensor must not make its lost writes pass unnoticed.
        if not (failure.skipped_writes and _is_only_shown.get()):
            for each in (failure, *alike):
                self.see(each)
                self.tell_raised(each.id)
        raise exception_of(failure)


def _kind(failure: Failure) -> tuple[str, str, str]:
    return failure.op, failure.site, failure.kind
