"""Waiting for workers. An interrupt may land anywhere in here, so nothing holds a lock."""

from __future__ import annotations

import functools
import itertools
import math
import queue
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from afield_core.cancellation import Cancellable
from afield_core.units import parse_duration

if TYPE_CHECKING:
    from afield._manager import CancellationManager
    from afield._session import Session

# Tensors, transfers, requests and managers share one sequence, for the whole process.
next_id = itertools.count(1).__next__
_LONGEST_SLEEP_S = 3600.0


class Request:
    """An answer that is yet to come."""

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
    requests: Sequence[Request], managers: Sequence[Cancellable], timeout_s: float | None
) -> bool:
    """True once every request is answered. False on a cancel, or when the time is up."""
    bell: queue.SimpleQueue[None] = queue.SimpleQueue()
    ring = functools.partial(bell.put, None)
    deadline = None if timeout_s is None else time.monotonic() + timeout_s
    try:
        for manager in managers:
            manager._sleepers.add(ring)
        for request in requests:
            request.listeners.append(ring)
            while not request.is_done:
                for manager in managers:
                    if manager.reason is not None:
                        return False
                if deadline is None:
                    bell.get()
                    continue
                try:
                    bell.get(timeout=min(max(deadline - time.monotonic(), 0), _LONGEST_SLEEP_S))
                except queue.Empty:
                    if time.monotonic() >= deadline:
                        request.listeners.remove(ring)
                        return False
        return True
    finally:
        for manager in managers:
            manager._sleepers.discard(ring)


def wait(
    requests: Sequence[Request],
    session: Session,
    manager: CancellationManager,
    timeout_s: float | None = None,
) -> None:
    """Wait as the user's thread does: a cancel raises, and Ctrl-C cancels the context's work."""
    try:
        is_answered = block(requests, (manager,), timeout_s)
    except KeyboardInterrupt:
        session.interrupt()
        raise
    if manager.reason is not None:
        session.raise_cancelled(manager)
    if not is_answered:
        raise TimeoutError(f"the work is not done after {timeout_s:g} s. It goes on.")
