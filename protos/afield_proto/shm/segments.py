"""Shared memory segments, which have no name in any folder, so that no crash can leak one."""

import contextlib
import ctypes
import errno
import mmap
import os
import secrets
import sys
import tempfile
import weakref
from typing import Self

from afield_core.units import format_size
from afield_proto.systems import IS_POSIX
from afield_proto.v1 import stream_pb2 as pb

if IS_POSIX:
    import fcntl

    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p

# Elsewhere a segment can only be handed to a child, by its descriptor.
CAN_BE_LENT = IS_POSIX and sys.platform == "linux" and hasattr(_libc, "memfd_create")
# Linux's own numbers. A Python that was built for old systems, as conda-forge's and uv's are, has
# neither these nor `os.memfd_create`, whatever it runs on.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
SEAL_SHRINK, _SEAL_GROW = 2, 4
# Python's mmap cannot replace a mapping in place.
_MAP_FIXED = 0x10
# Of the segments that arrays live in, the newest keep their descriptors, to be used again.
REUSABLE_SEGMENTS = 16


def physical_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def memory_file(name: str, nbytes: int, seals: int) -> int:
    """The descriptor of a new file in memory, which only its user can open."""
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.fchmod(descriptor, 0o600)
    os.ftruncate(descriptor, nbytes)
    fcntl.fcntl(descriptor, _F_ADD_SEALS, seals)
    return descriptor


class Segment:
    """A block of shared memory that is mapped into this process, with its file descriptor.

    It passes between threads and has no lock: whoever takes it from a pool or a loan owns it.
    """

    def __init__(self, descriptor: int, name: str) -> None:
        self._close = weakref.finalize(self, os.close, descriptor)
        self._close.atexit = False
        self.descriptor, self.name = descriptor, name
        self.nbytes = os.fstat(descriptor).st_size
        # Given the descriptor, Python's mmap would hold a duplicate for as long as the memory.
        self.memory = mmap.mmap(-1, self.nbytes)
        self._map(mmap.MAP_SHARED)
        self.is_private = False

    @classmethod
    def create(cls, nbytes: int) -> Self:
        # The system would grant any size, and kill some process once the pages were filled.
        if nbytes > physical_bytes():
            raise OSError(errno.ENOMEM, f"the host has no room for {format_size(nbytes)}")
        name = f"afield-{secrets.token_hex(16)}"
        if CAN_BE_LENT:
            descriptor = memory_file(name, nbytes, SEAL_SHRINK | _SEAL_GROW)
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
            os.ftruncate(descriptor, nbytes)
        return cls(descriptor, name)

    @classmethod
    def open(cls, reference: pb.Segment) -> Self:
        """Map another process's segment, or raise OSError.

        The name is a secret that only the stream has carried. Finding it behind the descriptor
        proves that the sender is on this host and that the segment is the sender's to give.
        """
        path = f"/proc/{reference.pid}/fd/{reference.descriptor}"
        expected = f"/memfd:{reference.name} (deleted)"
        if not (reference.name.startswith("afield-") and os.readlink(path) == expected):
            raise FileNotFoundError("no such segment")
        descriptor = os.open(path, os.O_RDWR | os.O_CLOEXEC | os.O_NOCTTY)
        # A segment that could shrink would let its owner crash this process.
        if (
            os.readlink(f"/proc/self/fd/{descriptor}") != expected
            or not fcntl.fcntl(descriptor, _F_GET_SEALS) & SEAL_SHRINK
            or not os.fstat(descriptor).st_size
        ):
            os.close(descriptor)
            raise FileNotFoundError("no such segment")
        return cls(descriptor, reference.name)

    @property
    def reference(self) -> pb.Segment:
        return pb.Segment(pid=os.getpid(), descriptor=self.descriptor, name=self.name)

    @property
    def is_affordable(self) -> bool:
        """Whether to hold on to it. Half of a process's descriptors are left for other uses.

        A new descriptor is the lowest that is free, so its number tells how many are taken.
        """
        most = os.sysconf("SC_OPEN_MAX")
        return most < 0 or self.descriptor < most // 2

    def close_descriptor(self) -> None:
        """The memory stays, but can be neither passed on nor made private."""
        self.descriptor = -1
        self._close()

    def make_private(self) -> None:
        """From now on a write through this mapping reaches no other process, nor a forked one."""
        self.is_private = True
        self._map(mmap.MAP_PRIVATE)

    def _map(self, sharing: int) -> None:
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(self.memory)))
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, sharing | _MAP_FIXED
        size, offset = ctypes.c_size_t(self.nbytes), ctypes.c_long(0)
        if _libc.mmap(address, size, access, flags, self.descriptor, offset) != address.value:
            raise OSError(ctypes.get_errno(), "shared memory could not be mapped")

    def discard(self) -> None:
        """Free the pages now, although other processes may still have them mapped."""
        with contextlib.suppress(AttributeError, OSError):
            self.memory.madvise(mmap.MADV_REMOVE)
