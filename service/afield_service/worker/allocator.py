"""Where a worker's large storages come from."""

import os

import numpy as np

from afield_core.errors import ResourceExhaustedError
from afield_core.spec import Array, Spec
from afield_core.units import format_size

# Below this an op goes straight to NumPy: asking first would cost more than the op.
LARGE_BYTES = 2**20


class Allocator:
    def __init__(self) -> None:
        self.limit_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def admit(self, nbytes: float) -> None:
        """Refuse a size that the system might promise, and then kill the worker for."""
        if nbytes > self.limit_bytes:
            raise ResourceExhaustedError(
                f"{format_size(nbytes)} were asked for, and the worker has "
                f"{format_size(self.limit_bytes)} of memory"
            )

    def empty(self, spec: Spec) -> Array:
        self.admit(spec.nbytes)
        return np.empty(spec.shape, spec.dtype)
