"""Kills a helper that is about to fill a cgroup whose processes Linux would all kill together.

Kubernetes asks for that on cgroup v2. Elsewhere Linux kills a helper alone, and nothing is watched.
"""

import contextlib
import mmap
import os
import signal
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from afield_proto.limits import MiB
from afield_service.worker.state import capacity

# In place of the exit code of a helper that the guard has killed.
OUT_OF_MEMORY = 256
# What stays free, for the time between two looks.
_MARGIN_SHARE, _LEAST_MARGIN_BYTES = 0.05, 64 * MiB
# The pause between looks assumes that fresh pages are filled no faster than this.
_BYTES_A_SECOND = 20 * 2**30
_SHORTEST_PAUSE_S = 0.002
_FREEING_S = 1.0
# Killing a helper that has grown by less would lose its resources and gain nothing.
_LEAST_GROWTH_BYTES = 16 * MiB
_RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")


class MemoryGuard:
    """Watches the cgroup's memory, and kills the largest helper when it runs short.

    It runs in the fork server, where no kernel can keep it waiting for the GIL.
    """

    def __init__(self) -> None:
        self.killed: set[int] = set()
        self._folders = capacity.cgroups_that_kill_all()

    def look(self, helpers: Collection[int]) -> float | None:
        """Kill the largest helper if memory is short. Gives the seconds until the next look."""
        if not (self._folders and helpers):
            return None
        if (room := self._room()) < 0:
            sizes = _sizes_of_groups()
            pid = max(helpers, key=sizes.__getitem__)
            # Each began as a copy of this process.
            if sizes[pid] - sizes[os.getpid()] > _LEAST_GROWTH_BYTES:
                self._kill(pid)
        return max(room / _BYTES_A_SECOND, _SHORTEST_PAUSE_S)

    def _kill(self, pid: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        self.killed.add(pid)
        # Its pages take a while to go, and another helper must not die for them.
        give_up_at = time.monotonic() + _FREEING_S
        while self._room() < 0 and time.monotonic() < give_up_at:
            time.sleep(_SHORTEST_PAUSE_S)

    def _room(self) -> float:
        return min(map(_room_in, self._folders))


def _room_in(folder: Path) -> float:
    """The bytes that are left before the margin. A limit can change while a pod runs."""
    try:
        limit = int((folder / "memory.max").read_text())
        used = int((folder / "memory.current").read_text())
        counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
    except (OSError, ValueError):
        return _BYTES_A_SECOND
    used -= sum(int(counts.get(name, 0)) for name in _RECLAIMABLE)
    # Swap counts only where a size is given, since "max" is also what a host without any says.
    with contextlib.suppress(OSError, ValueError):
        swap = int((folder / "memory.swap.max").read_text())
        used -= swap - int((folder / "memory.swap.current").read_text())
    return limit - used - max(_MARGIN_SHARE * limit, _LEAST_MARGIN_BYTES)


def _sizes_of_groups() -> Counter[int]:
    """The private bytes of each process group: a helper's has whatever it started."""
    sizes: Counter[int] = Counter()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            sizes[os.getpgid(int(pid))] += own_bytes(int(pid))
    return sizes


def own_bytes(pid: int) -> int:
    try:
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
    except (OSError, ValueError):
        return 0
    return (resident - shared) * mmap.PAGESIZE
