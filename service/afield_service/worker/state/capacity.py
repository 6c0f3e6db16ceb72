"""How much memory a worker takes for tensors when it is given no limit."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from afield_proto.endpoint import identity
from afield_proto.shm.segments import physical_bytes

# The rest is for kernels' scratch space, transfers on their way in, and the interpreter.
DEFAULT_SHARE = 0.8
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def memories(root: Path = _CGROUP_ROOT, membership: Path = _MEMBERSHIP) -> dict[str, int]:
    """The bytes of the host, and of each cgroup that limits this process.

    Each has a name that is the same for all processes that draw on it, in containers too.
    """
    sizes = {"host": physical_bytes()}
    for folder, name in _cgroups(root, membership):
        with contextlib.suppress(OSError, ValueError):
            sizes[f"cgroup {folder.stat().st_ino}"] = int((folder / name).read_text())
    return {
        hashlib.sha256(f"{identity.machine()} {name}".encode()).hexdigest()[:16]: size
        for name, size in sizes.items()
        if size <= sizes["host"]
    }


def cgroups_that_kill_all() -> list[Path]:
    """The folders of the cgroups at whose limit Linux would kill this process with a helper."""
    found: list[Path] = []
    for folder, _ in _cgroups(_CGROUP_ROOT, _MEMBERSHIP):
        with contextlib.suppress(OSError):
            # The limit may be that of any cgroup above the one that asks for it.
            if (folder / "memory.oom.group").read_text().strip() == "1" or found:
                found.append(folder)
    return found


def _cgroups(root: Path, membership: Path) -> Iterator[tuple[Path, str]]:
    """This process's memory cgroups from the innermost out, each with the file of its limit."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = Path(group.lstrip("/"))
            for each in (own, *own.parents):
                yield root / controllers / each, name


def default_limit(sizes: Mapping[str, int], sharers: Mapping[str, int]) -> int:
    """A share of the tightest memory, when each is divided among the workers that draw on it."""
    parts = (size / max(1, sharers.get(name, 1)) for name, size in sizes.items())
    return int(DEFAULT_SHARE * min(parts))
