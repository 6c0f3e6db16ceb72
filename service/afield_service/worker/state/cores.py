"""Shares a host's cores out between the workers on it."""

import hashlib
import os
import sys

from afield_proto.endpoint import identity
from afield_service.backends.device import Device
from afield_service.worker.state.thread_pools import ThreadPools, chosen_for, overrule_variables

# Elementwise work runs out of memory bandwidth, and of turns at the GIL.
_MOST_BLOCK_THREADS = 4


def _allowed() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def fingerprint() -> str:
    """The same for processes that compete for the same cores, in containers too."""
    return hashlib.sha256(f"{identity.machine()}{_allowed()}".encode()).hexdigest()[:16]


def set_switch_interval(contexts: int) -> None:
    """Set how often the GIL changes hands.

    A cancel passes through several threads, and each would wait 5 ms behind a busy executor. But
    every thread that waits for the GIL wakes once an interval, and hundreds would do nothing else.
    """
    sys.setswitchinterval(min(0.0005 * max(contexts, 1), 0.05))


class ThreadShare:
    """How many threads this worker's kernels may use.

    That is `--threads`, else OMP_NUM_THREADS or its kin, else a share of the cores.
    afield-registration sets the number and each afield-executor reads it, which needs no lock.
    """

    def __init__(self, fixed: int | None, devices: list[Device]) -> None:
        self._fixed, self._devices = fixed, devices
        if fixed:
            overrule_variables(fixed)
        self._pools = ThreadPools()
        self._most = self._pools.largest or chosen_for("accelerate") or len(_allowed())
        self.threads = self._most
        # These never spin as BLAS's do, so workers on one host can each have all of its cores.
        self.block_threads = fixed or min(self._most, _MOST_BLOCK_THREADS)

    def divide_among(self, workers: int) -> None:
        share = self._fixed or max(1, min(self._most, len(_allowed()) // max(1, workers)))
        self._pools.resize(share, is_forced=bool(self._fixed))
        self.threads = self._fixed or self._pools.largest or chosen_for("accelerate") or share
        for device in self._devices:
            # PyTorch reads the same variables as MKL.
            device.use_threads(self._fixed or chosen_for("mkl") or share)
