"""Makes malloc reuse the memory of a transfer's chunks."""

import functools

from afield_proto import limits


@functools.cache
def keep_freed_chunks() -> None:
    """Else glibc hands each chunk's pages back to the kernel, and the next one faults them in.

    Once it has freed a large block, it keeps up to twice that size: see mallopt(3).
    """
    bytes(16 * limits.MiB)
