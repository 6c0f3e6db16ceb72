"""What a worker and its helper processes use."""

import contextlib
import time

import psutil

from daemons import until


def family(pid):
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def cpu_seconds(pid):
    """Those of helpers that have been killed count too."""
    total = 0.0
    for process in family(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def until_busy(pid, cpu_s=0.3):
    before = cpu_seconds(pid)
    until(lambda: cpu_seconds(pid) - before > cpu_s, 60)


def until_idle(pid):
    """Gives the processor time that it used until then."""
    start = cpu_seconds(pid)
    last_change = [time.monotonic(), start]

    def is_idle():
        if (now := cpu_seconds(pid)) - last_change[1] > 0.015:
            last_change[:] = time.monotonic(), now
        return time.monotonic() - last_change[0] > 0.25

    until(is_idle, 60)
    return cpu_seconds(pid) - start
