"""The failures of a context that nobody has seen yet."""

from typing import NoReturn

from afield_core.failure import Failure

_REMEMBERED = 1000


class Failures:
    def __init__(self) -> None:
        self._unseen: dict[int, Failure] = {}
        # A failure can be read on one worker before the report of it arrives from another.
        self._seen: dict[int, None] = {}

    @property
    def unseen(self) -> list[Failure]:
        return list(self._unseen.values())

    def add(self, failure: Failure) -> None:
        if not failure.is_cancel and len(self._unseen) < _REMEMBERED:
            self._unseen[failure.id] = failure
            if failure.id in self._seen:
                self._unseen.pop(failure.id, None)

    def see(self, failure: Failure) -> None:
        if len(self._seen) > _REMEMBERED:
            self._seen = {}
        self._seen[failure.id] = None
        self._unseen.pop(failure.id, None)

    def raise_(self, failure: Failure) -> NoReturn:
        self.see(failure)
        raise failure.to_exception()
