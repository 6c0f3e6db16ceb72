"""A bound on what a daemon serves at once. A request waits a while for a slot, then is refused."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator

from afield_core.errors import ResourceExhaustedError


def _refusal(count: int, timeout_s: float, what: str, flag: str) -> str:
    return (
        f"all {count} slot(s) for {what} stayed taken for {timeout_s:g} s. "
        f"Try again later, or raise {flag}."
    )


class ThreadSlots:
    """A limit on how many threads do something at once, kept by a semaphore that they share."""

    def __init__(self, count: int, timeout_s: float, what: str, flag: str) -> None:
        self._timeout_s, self._refusal = timeout_s, _refusal(count, timeout_s, what, flag)
        self._free = threading.Semaphore(count)

    @contextlib.contextmanager
    def one(self) -> Iterator[None]:
        if not self._free.acquire(timeout=self._timeout_s):
            raise ResourceExhaustedError(self._refusal)
        try:
            yield
        finally:
            self._free.release()


class TaskSlots:
    """A limit on how many tasks do something at once, for use on one event loop."""

    def __init__(self, count: int, timeout_s: float, what: str, flag: str) -> None:
        self._timeout_s, self._refusal = timeout_s, _refusal(count, timeout_s, what, flag)
        self._count, self._waiting = count, 0
        self._free = asyncio.Semaphore(count)

    async def __aenter__(self) -> None:
        self._waiting += 1
        try:
            # Those who wait are bounded too.
            may_wait = self._waiting <= 100 + self._count
            async with asyncio.timeout(self._timeout_s if may_wait else 0):
                await self._free.acquire()
        except TimeoutError:
            raise ResourceExhaustedError(self._refusal) from None
        finally:
            self._waiting -= 1

    async def __aexit__(self, *exception: object) -> None:
        self._free.release()
