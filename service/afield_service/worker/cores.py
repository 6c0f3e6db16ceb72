"""Shares a host's cores out between the workers on it."""

import hashlib
import os
import sys

import threadpoolctl

from afield_proto import identity
from afield_service.backends.device import Device

# Elementwise work runs out of memory bandwidth, and of turns at the GIL.
_MOST_BLOCK_THREADS = 4


def _allowed() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def fingerprint() -> str:
    """The same for processes that compete for the same cores, in containers too."""
    return hashlib.sha256(f"{identity.machine()}{_allowed()}".encode()).hexdigest()[:16]


def pace_threads(contexts: int) -> None:
    """Set how often the GIL changes hands.

    A cancel passes through several threads, and each would wait 5 ms behind a busy executor. But
    every thread that waits for the GIL wakes once an interval, and hundreds would do nothing else.
    """
    sys.setswitchinterval(min(0.0005 * max(contexts, 1), 0.05))


class ThreadShare:
    def __init__(self, fixed: int | None, devices: list[Device]) -> None:
        self._fixed, self._devices = fixed, devices
        self._pools = threadpoolctl.ThreadpoolController()
        # As they start, the pools honour OMP_NUM_THREADS and its kin.
        self._most: int = max((pool["num_threads"] for pool in self._pools.info()), default=1)
        self.threads = self._most
        # These never spin as BLAS's do, so workers on one host can each have all of its cores.
        self.block_threads = fixed or min(self._most, _MOST_BLOCK_THREADS)

    def divide_among(self, workers: int) -> None:
        threads = self._fixed or max(1, min(self._most, len(_allowed()) // max(1, workers)))
        if threads != self.threads:
            self._pools.limit(limits=threads)
            self.threads = threads
        for device in self._devices:
            device.use_threads(threads)
