"""Calls methods at set times, on one timer thread for the whole process."""

import heapq
import itertools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeAlias

from afield_core.background import ErrorGuard

_Alarm: TypeAlias = tuple[float, int, weakref.WeakMethod[Callable[[], None]]]
_LONGEST_SLEEP_S = 3600.0


class _Scheduler:
    """The process's timers, and the `afield-alarms` thread that fires them.

    Any thread may set one, through a queue. Only that thread sees the heap of pending timers, so no
    lock guards it. `_running` is held for good, so that a second such thread ends at once.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._requests: queue.SimpleQueue[_Alarm] = queue.SimpleQueue()
        self._order = itertools.count()
        self._running = threading.Lock()

    def call_at(self, when: float, method: Callable[[], None]) -> None:
        """Call a quick bound method at a `time.monotonic()`, unless its object is gone by then."""
        self._requests.put((when, next(self._order), weakref.WeakMethod(method)))
        if not self._running.locked():
            threading.Thread(target=self._run, name="afield-alarms", daemon=True).start()

    def _run(self) -> None:
        if not self._running.acquire(blocking=False):
            return
        pending: list[_Alarm] = []
        sweep_at, guard = 64, ErrorGuard("act on a deadline")
        while True:
            sleep_s = pending[0][0] - time.monotonic() if pending else _LONGEST_SLEEP_S
            if sleep_s <= 0:
                with guard:
                    _ring(heapq.heappop(pending))
                continue
            try:
                heapq.heappush(pending, self._requests.get(timeout=min(sleep_s, _LONGEST_SLEEP_S)))
            except queue.Empty:
                continue
            if len(pending) >= sweep_at:
                pending = sorted(alarm for alarm in pending if alarm[2]() is not None)
                sweep_at = 2 * len(pending) + 64


def _ring(alarm: _Alarm) -> None:
    if method := alarm[2]():
        method()


_scheduler = _Scheduler()
call_at = _scheduler.call_at
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_scheduler.reset)
