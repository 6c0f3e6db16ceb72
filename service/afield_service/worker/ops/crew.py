"""The threads that help a context's kernel through its blocks."""

import _thread
import contextlib
import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np

_Part = TypeVar("_Part")

_IDLE_S = 1.0
# A broadcast array can have more blocks than would fit in a list.
_PARTS_IN_A_ROUND = 1024


# A lock that a helper holds while it works, and the work, until someone takes it or calls it off.
_Seat: TypeAlias = tuple[_thread.LockType, list[tuple[Any, ...]]]


class Crew:
    """Helper threads that stay for a second, since starting one takes as long as a block does.

    afield-executor and afield-kernel call `share`, and meet each helper at its seat's lock.
    """

    def __init__(self) -> None:
        self._seats: queue.SimpleQueue[_Seat] = queue.SimpleQueue()
        self._helpers: set[int] = set()

    def share(
        self, parts: Iterable[_Part], work: Callable[[Iterator[_Part]], None], threads: int
    ) -> None:
        """Have each thread's `work` take parts until there are none. This thread is one of them.

        Threads take from both ends, so that a loop over one array gives a core the same parts each
        time, which its cache still holds.
        """
        remaining, errors = iter(parts), list[Exception]()
        while left := deque(itertools.islice(remaining, _PARTS_IN_A_ROUND)):
            seats = []
            for number in range(1, min(threads, len(left))):
                if number not in self._helpers:
                    # If the system has no thread to give, this one does all of the work.
                    with contextlib.suppress(RuntimeError):
                        _thread.start_new_thread(self._help, (number,))
                        self._helpers.add(number)
                take = left.pop if number % 2 else left.popleft
                seats.append(seat := (threading.Lock(), [(work, left, take, errors)]))
                self._seats.put(seat)
            _join(work, left, left.popleft, errors)
            # A helper that has found no free core yet is not waited for.
            for lock, job in seats:
                with lock:
                    job.clear()
            if errors:
                # The traceback holds these frames, and with them the arrays.
                del errors[1:]
                raise errors.pop()

    def _help(self, number: int) -> None:
        with contextlib.suppress(queue.Empty), np.errstate(all="ignore"):
            while True:
                lock, job = self._seats.get(timeout=_IDLE_S)
                with lock:
                    if job:
                        _join(*job.pop())
        self._helpers.discard(number)


def _join(
    work: Callable[[Iterator[_Part]], None],
    left: deque[_Part],
    take: Callable[[], _Part],
    errors: list[Exception],
) -> None:
    try:
        work(_taken(take))
    except Exception as error:
        left.clear()
        errors.append(error)


def _taken(take: Callable[[], _Part]) -> Iterator[_Part]:
    while True:
        try:
            part = take()
        except IndexError:
            return
        yield part
