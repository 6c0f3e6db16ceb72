"""Steers when glibc's malloc keeps freed memory, and when it hands that back to the kernel."""

import ctypes
import functools

from afield_proto import limits


@functools.cache
def keep_freed_chunks(most_bytes: int = 8 * limits.MiB) -> None:
    """Have malloc reuse freed chunks, or each chunk of a transfer would fault its pages in anew.

    Once malloc has freed a large block, it takes smaller ones from its heap, and keeps up to twice
    that size at the heap's end: see mallopt(3).
    """
    bytes(most_bytes)


def trim() -> None:
    """Hand back the free pages between live blocks, which `free` never does."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
