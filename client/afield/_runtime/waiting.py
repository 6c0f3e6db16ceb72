"""Blocks a thread until workers have answered, with no lock that Ctrl-C could leave held."""

from __future__ import annotations

import functools
import itertools
import math
import queue
import signal
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from afield._runtime import progress
from afield_core import awake
from afield_core.units import parse_duration

if TYPE_CHECKING:
    from afield._runtime.cancel_scope import CancelScope

# Tensors, transfers, requests and scopes share one sequence, for the whole process.
next_id = itertools.count(1).__next__
# On Windows, Ctrl-C does not wake a thread that waits for a lock.
_LONGEST_SLEEP_S = 3600.0 if hasattr(signal, "pthread_kill") else 0.05
# Profiles, which are told of each wait as it ends, and of when it began.
observers: list[Callable[[Sequence[Request], float], None]] = []


class Request:
    """A future for one answer, such as a tensor's values or the end of the work before it.

    A user's thread waits for it. The receiving thread resolves it, or afield-sender, afield-watch,
    or whoever fails the stream. There is no lock: `resolve` sets `is_done` before it calls the
    listeners, and a waiter adds its listener before it reads `is_done`.
    """

    __slots__ = ("id", "is_done", "listeners", "outcome")

    def __init__(self) -> None:
        self.id = next_id()
        self.is_done = False
        self.outcome: Any = None
        self.listeners: list[Callable[[], object]] = []

    def resolve(self, outcome: Any = None) -> None:
        self.outcome, self.is_done = outcome, True
        for listener in self.listeners.copy():
            listener()


def checked_timeout(timeout: float | str | None) -> float | None:
    if isinstance(timeout, str):
        return parse_duration(timeout, may_be_zero=True)
    if timeout is not None and math.isnan(timeout):
        raise ValueError("a timeout is a number of seconds or None, not NaN")
    return timeout


def block(
    requests: Sequence[Request],
    scopes: Sequence[CancelScope],
    timeout_s: float | None,
    flush: Callable[[], object] = tuple,
) -> bool:
    """True once every request is answered. False on a cancel, or when the time is up.

    `flush` is called just before sleeping, so that the thread which it wakes finds the GIL free.
    """
    wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
    wake = functools.partial(wakeups.put, None)
    began_at, bar = time.perf_counter(), None
    deadline, wake_at = math.inf, began_at + progress.PATIENCE_S
    if timeout_s is not None:
        deadline, wake_at = awake.now() + timeout_s, min(wake_at, began_at + timeout_s)
    try:
        for scope in scopes:
            scope.waiters.add(wake)
        for request in requests:
            request.listeners.append(wake)
            while not request.is_done:
                for scope in scopes:
                    if scope.reason is not None:
                        return False
                sleep_s = wake_at - time.perf_counter()
                if not 0 <= sleep_s <= _LONGEST_SLEEP_S:
                    sleep_s = min(max(sleep_s, 0), _LONGEST_SLEEP_S)
                try:
                    flush()
                    wakeups.get(True, sleep_s)
                except queue.Empty:
                    if time.perf_counter() < wake_at:
                        continue
                    if (left_s := deadline - awake.now()) <= 0:
                        request.listeners.remove(wake)
                        return False
                    bar = bar or progress.ProgressBar(requests, began_at)
                    wake_at = time.perf_counter() + min(left_s, bar.tick())
        return True
    finally:
        for scope in scopes:
            scope.waiters.discard(wake)
        for observe in observers:
            observe(requests, began_at)
        if bar:
            bar.close()
