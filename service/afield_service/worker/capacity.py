"""How much memory a worker takes for tensors when it is given no limit."""

import contextlib
from pathlib import Path

from afield_proto.segments import physical_bytes

# The rest is for kernels' scratch space, transfers on their way in, and the interpreter.
DEFAULT_SHARE = 0.8
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def default_limit(root: Path = _CGROUP_ROOT, membership: Path = Path("/proc/self/cgroup")) -> int:
    """A share of the host's memory, or of the tightest cgroup that this process is in."""
    limits = [physical_bytes()]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):
                    limits.append(int((root / controllers / folder / name).read_text()))
    return int(DEFAULT_SHARE * min(limits))
