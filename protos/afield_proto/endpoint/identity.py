"""Identifies a host and a process, and tells whether a local process has exited or stopped."""

import contextlib
import functools
import getpass
import os
import socket
from pathlib import Path

from afield_proto.v1.cluster_pb2 import Process

_STATE, _START_TICKS = 0, 19


@functools.cache
def machine() -> str:
    """The same in all containers of one host."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def who_we_are() -> str:
    """For people to read."""
    user = "someone"
    with contextlib.suppress(ImportError, KeyError, OSError):
        user = getpass.getuser()
    return f"{user}@{socket.gethostname()}, process {os.getpid()}"


def own_process() -> Process:
    """Empty where the system does not tell."""
    with contextlib.suppress(OSError):
        start_ticks = int(_stat("self")[_START_TICKS])
        return Process(namespace=_namespace(), pid=os.getpid(), start_ticks=start_ticks)
    return Process()


def has_exited(process: Process) -> bool:
    """True only on proof, which takes a process of this host and this PID namespace."""
    try:
        if not 0 < process.pid < 2**31 or process.namespace != _namespace():
            return False
        with contextlib.suppress(PermissionError):
            os.kill(process.pid, 0)
        stat = _stat(str(process.pid))
    except OSError as error:
        # /proc may hide other users' processes, so a missing file proves nothing.
        return isinstance(error, ProcessLookupError)
    return stat[_STATE] == b"Z" or int(stat[_START_TICKS]) != process.start_ticks


def is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger holds a process of this host still."""
    with contextlib.suppress(OSError):
        return _stat(str(pid))[_STATE] in (b"T", b"t")
    return False


def _namespace() -> str:
    if os.readlink("/proc/self") != str(os.getpid()):
        raise OSError("/proc is that of another PID namespace")
    # Start times are counted by the reader's own time namespace.
    clock = Path("/proc/self/ns/time")
    clock_name = os.readlink(clock) if clock.exists() else ""
    return f"{machine()} {os.readlink('/proc/self/ns/pid')} {clock_name}"


def _stat(pid: str) -> list[bytes]:
    """The fields after the command's name, which may hold anything."""
    return Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
