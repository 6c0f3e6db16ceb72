"""Shares a host's cores out between the workers on it."""

import contextlib
import hashlib
import os
import socket
from pathlib import Path

import threadpoolctl

from afield_service.backends.device import Device


def _allowed() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def fingerprint() -> str:
    """The same for processes that compete for the same cores, in containers too."""
    machine = socket.gethostname()
    with contextlib.suppress(OSError):
        machine = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(f"{machine}{_allowed()}".encode()).hexdigest()[:16]


class ThreadShare:
    def __init__(self, fixed: int | None, devices: list[Device]) -> None:
        self._fixed, self._devices = fixed, devices
        self._pools = threadpoolctl.ThreadpoolController()
        # As they start, the pools honour OMP_NUM_THREADS and its kin.
        self._most: int = max((pool["num_threads"] for pool in self._pools.info()), default=1)
        self.threads = self._most

    def divide_among(self, workers: int) -> None:
        threads = self._fixed or max(1, min(self._most, len(_allowed()) // max(1, workers)))
        if threads != self.threads:
            self._pools.limit(limits=threads)
            self.threads = threads
        for device in self._devices:
            device.use_threads(threads)
