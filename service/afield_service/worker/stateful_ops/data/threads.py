"""Runs a helper's calls side by side, with a bound on how far they get ahead."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from afield_service.worker.processes.conveyor import WORKING, note_progress

# So many requests at a time hide the delay of a distant store.
REQUESTS = 16
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_order(
    function: Callable[[_Item], _Result], items: Iterable[_Item], threads: int
) -> Iterator[_Result]:
    """As `map`. Unlike an executor's own, it takes the items only as it needs them."""
    rest = iter(items)
    first = list(itertools.islice(rest, 2))
    if len(first) < 2 or threads < 2:
        yield from map(function, itertools.chain(first, rest))
        return
    pool = ThreadPoolExecutor(threads, WORKING)
    try:
        due = collections.deque([pool.submit(function, first.pop(0))])
        for item in itertools.chain(first, rest):
            due.append(pool.submit(function, item))
            if len(due) > threads + 1:
                yield due.popleft().result()
                note_progress()
        while due:
            yield due.popleft().result()
    finally:
        # After a failure, the others may be waiting for a server.
        pool.shutdown(wait=False, cancel_futures=True)
