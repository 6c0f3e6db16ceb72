"""Memory that two processes can map. It has no name in any folder, so no crash can leak it."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import secrets
import tempfile
import weakref
from typing import Self

from afield_core.units import format_size
from afield_proto.v1 import stream_pb2 as pb

# Elsewhere a segment can only be handed to a child, by its descriptor.
CAN_BE_LENT = hasattr(os, "memfd_create")
# Python's mmap cannot replace a mapping in place.
_MAP_FIXED = 0x10


def physical_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


class Segment:
    def __init__(self, descriptor: int, name: str) -> None:
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.descriptor, self.name = descriptor, name
        self.memory = mmap.mmap(descriptor, 0)
        self.nbytes = len(self.memory)
        self.is_private = False

    @classmethod
    def create(cls, nbytes: int) -> Self:
        # The system would grant any size, and kill some process once the pages were filled.
        if nbytes > physical_bytes():
            raise OSError(errno.ENOMEM, f"the host has no room for {format_size(nbytes)}")
        name = f"afield-{secrets.token_hex(16)}"
        if CAN_BE_LENT:
            descriptor = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, nbytes)
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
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
            or not fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
            or not os.fstat(descriptor).st_size
        ):
            os.close(descriptor)
            raise FileNotFoundError("no such segment")
        return cls(descriptor, reference.name)

    @property
    def reference(self) -> pb.Segment:
        return pb.Segment(pid=os.getpid(), descriptor=self.descriptor, name=self.name)

    def make_private(self) -> None:
        """From now on a write through this mapping reaches no other process, nor a forked one."""
        self.is_private = True
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(self.memory)))
        remap = ctypes.CDLL(None, use_errno=True).mmap
        remap.restype = ctypes.c_void_p
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
        size, offset = ctypes.c_size_t(self.nbytes), ctypes.c_long(0)
        if remap(address, size, access, flags, self.descriptor, offset) != address.value:
            raise OSError(ctypes.get_errno(), "an array in shared memory could not be made private")

    def discard(self) -> None:
        """Free the pages now, although other processes may still have them mapped."""
        with contextlib.suppress(AttributeError, OSError):
            self.memory.madvise(mmap.MADV_REMOVE)
