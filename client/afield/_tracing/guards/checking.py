"""The finished guards of a trace, which each call checks before it reuses the trace."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from afield._tracing.guards import values


class Guard(NamedTuple):
    """Describes the check of one value that a trace read, for when that check fails."""

    # As the user would write it, such as `self.layers[0].training`.
    name: str
    # Whether the trace holds on to a tensor or to much memory for its sake.
    is_heavy: bool = False


class Guards(NamedTuple):
    """The function that checks all of a trace's guards, and what limits the trace's reuse.

    Any thread that calls the traced function uses it. It never changes, so it needs no lock.
    """

    # Given the function and its arguments' leaves, it yields each guard that fails.
    failures: Callable[[Any, list[Any]], Iterator[Guard]]
    # Whether something that was read changed meanwhile, so that a second trace may differ.
    is_unsettled: bool
    # What it used that will differ on the next call, such as a NumPy generator.
    used_up: str | None
    # Where it put a result in the place of a tensor that it used, as `self.w = self.w - step` does.
    rebound: str | None


class SideEffect:
    """The last value of something that a traced function both reads and changes, like a counter.

    Traces that follow each other share one, or each would make the others trace again for ever. So
    do the threads that make and check them, with no lock: the value is only ever replaced whole.
    """

    _left: Any

    @classmethod
    def at(cls, place: Hashable, before: Any, after: Any) -> SideEffect:
        effect = _latest.get(place)
        if effect is None or not effect.is_left(before):
            effect = _latest[place] = cls()
        effect._left = values.snapshot(after)
        return effect

    def is_left(self, value: Any) -> bool:
        return values.same(values.snapshot(value), self._left)


_latest: weakref.WeakValueDictionary[Hashable, SideEffect] = weakref.WeakValueDictionary()
