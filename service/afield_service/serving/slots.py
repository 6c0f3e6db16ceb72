"""A bound on what a daemon serves at once. A request waits a while for a slot, then is refused."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator

from afield_core.errors import ResourceExhaustedError


class _Slots:
    def __init__(self, count: int, timeout_s: float, what: str, flag: str) -> None:
        self._timeout_s = timeout_s
        self._refusal = (
            f"all {count} slot(s) for {what} stayed taken for {timeout_s:g} s. "
            f"Try again later, or raise {flag}."
        )


class ThreadSlots(_Slots):
    def __init__(self, count: int, timeout_s: float, what: str, flag: str) -> None:
        super().__init__(count, timeout_s, what, flag)
        self._free = threading.Semaphore(count)

    @contextlib.contextmanager
    def one(self) -> Iterator[None]:
        if not self._free.acquire(timeout=self._timeout_s):
            raise ResourceExhaustedError(self._refusal)
        try:
            yield
        finally:
            self._free.release()


class TaskSlots(_Slots):
    def __init__(self, count: int, timeout_s: float, what: str, flag: str) -> None:
        super().__init__(count, timeout_s, what, flag)
        self._count, self._waiting = count, 0
        self._free = asyncio.Semaphore(count)

    async def __aenter__(self) -> None:
        self._waiting += 1
        try:
            # Those who wait are bounded too.
            async with asyncio.timeout(
                self._timeout_s if self._waiting <= 100 + self._count else 0
            ):
                await self._free.acquire()
        except TimeoutError:
            raise ResourceExhaustedError(self._refusal) from None
        finally:
            self._waiting -= 1

    async def __aexit__(self, *exception: object) -> None:
        self._free.release()
