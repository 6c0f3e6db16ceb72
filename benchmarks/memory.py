"""Peak resident memory of this process and its descendants, from Linux's own high-water mark."""

import contextlib
import os
import re
from pathlib import Path

import psutil


def _mib(pid, field):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) / 1024


@contextlib.contextmanager
def peaks():
    """Gives a dict that, after the block, has each process's peak growth in MiB, by its id.

    Shared memory counts in each process that touches it.
    """
    client, before, grown = psutil.Process(), {}, {}
    # A process may end at any time, and a zombie's status has no sizes.
    ended = contextlib.suppress(FileNotFoundError, ProcessLookupError, TypeError)
    for process in [client, *client.children(recursive=True)]:
        with ended:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")
            before[process.pid] = _mib(process.pid, "VmRSS")
    yield grown
    for process in [client, *client.children(recursive=True)]:
        with ended:
            grown[process.pid] = max(0, _mib(process.pid, "VmHWM") - before.get(process.pid, 0))


@contextlib.contextmanager
def growth(figures, name):
    """Notes the block's peak growth in the client, and in the two others that grew most."""
    with peaks() as grown:
        yield
    figures[f"{name} client"] = grown.pop(os.getpid())
    for rank, mib in zip(("1st", "2nd"), sorted(grown.values(), reverse=True), strict=False):
        figures[f"{name} {rank} other"] = mib
