"""A tensor in an accelerator's memory.

Its layout is a NumPy array over pages that hold nothing. NumPy takes the views of that, so strides,
memory order and aliasing are NumPy's on every backend, whatever its own arrays can express.
"""

from __future__ import annotations

import functools
import mmap
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from afield_core import blocks
from afield_core.dtypes import DType
from afield_core.spec import Array, Shape, Spec

if TYPE_CHECKING:
    from afield_service.backends.accelerator import Accelerator

# The largest storage. It takes addresses and no memory: the pages are read-only, and all zero.
_BLANK_BYTES = 2**40


@functools.cache
def _blank() -> tuple[mmap.mmap, int]:
    pages = mmap.mmap(-1, _BLANK_BYTES, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    return pages, np.frombuffer(pages, np.uint8, 1).ctypes.data


def offset_of(layout: Array) -> int:
    """In bytes from the start of the storage."""
    return layout.ctypes.data - _blank()[1]


def is_layout(array: object) -> bool:
    return isinstance(array, np.ndarray) and 0 <= offset_of(array) < _BLANK_BYTES


def dense_layout(spec: Spec, order: blocks.Order | None = None) -> Array:
    strides, step = [0] * spec.ndim, spec.dtype.itemsize
    for axis in reversed(order or range(spec.ndim)):
        strides[axis] = step
        step *= spec.shape[axis] or 1
    return np.ndarray(spec.shape, spec.dtype, _blank()[0], 0, strides)


class Storage(np.ndarray[Any, Any]):
    """One allocation on an accelerator, which a tensor and its views share.

    It is an array so that `storage_of`, which follows `.base` while that is an array, ends here.
    The store then counts it and poisons it like any other, with no test for devices.
    """

    owner: Accelerator
    # Whatever the device's `allocate` gave.
    buffer: Any


class Resident:
    """A tensor on an accelerator: a storage, and a layout of shape, dtype, offset and strides."""

    __slots__ = ("__weakref__", "base", "layout", "native")

    def __init__(self, base: Storage, layout: Array) -> None:
        self.base, self.layout = base, layout
        # For the backend, to keep its own view of these elements.
        self.native: Any = None

    @classmethod
    def over(cls, buffer: Any, layout: Array, device: Accelerator) -> Resident:
        """The first tensor of a new storage, which a dense layout fills."""
        storage = Storage(layout.size, layout.dtype, _blank()[0])
        storage.owner, storage.buffer = device, buffer
        return cls(storage, layout)

    shape: Shape = property(operator.attrgetter("layout.shape"))  # type: ignore[assignment]
    dtype: DType = property(operator.attrgetter("layout.dtype"))  # type: ignore[assignment]
    strides: Shape = property(operator.attrgetter("layout.strides"))  # type: ignore[assignment]
    ndim = property(operator.attrgetter("layout.ndim"))
    size = property(operator.attrgetter("layout.size"))
    nbytes = property(operator.attrgetter("layout.nbytes"))
    itemsize = property(operator.attrgetter("layout.itemsize"))
    ctypes = property(operator.attrgetter("layout.ctypes"))

    def viewed(self, layout: Array) -> Resident:
        return Resident(self.base, layout)

    def in_storage(self) -> Array:
        """Its layout, with its storage for a `base`, as an array on the host has."""
        offset = offset_of(self.layout) if self.size else 0
        return np.ndarray(self.shape, self.dtype, self.base, offset, self.strides)

    def __getitem__(self, basic_key: Any) -> Resident:
        key = basic_key if isinstance(basic_key, tuple) else (basic_key,)
        # Without an ellipsis, NumPy would read a single element.
        return self.viewed(self.layout[key if ... in key else (*key, ...)])

    def __index__(self) -> int:
        return operator.index(self.fetch())

    def __array__(self, *_: Any, **__: Any) -> Array:
        raise TypeError(f"the tensor is on {self.base.owner.name}, and must be fetched first")

    def setflags(self, write: bool) -> None:
        """The client alone keeps writes from a read-only resident."""

    def forward(self) -> tuple[Resident, list[int]]:
        """Each element once and no negative stride, with the axes that had to be reversed."""
        steps = list(zip(self.shape, self.strides, strict=True))
        key = [slice(None, None, -1) if s < 0 else slice(None if s else 1) for _, s in steps]
        return self[tuple(key)], [axis for axis, (n, s) in enumerate(steps) if s < 0 and n > 1]

    def fetch(self) -> Array:
        """A copy on the host, with the same memory order, reversals and broadcasts."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        if self.layout.flags.c_contiguous:
            return self.base.owner.download(self)
        forward, reversed_axes = self.forward()
        order = blocks.order_of(forward.layout)
        values = self.base.owner.download(forward.viewed(forward.layout.transpose(order)))
        values = np.flip(values.transpose(np.argsort(order)), tuple(reversed_axes))
        return values if values.shape == self.shape else np.broadcast_to(values, self.shape)


def fetched(operand: Any) -> Any:
    """Anything but a resident is on the host already."""
    return operand.fetch() if type(operand) is Resident else operand


def layout_of(operand: Any) -> Any:
    return operand.layout if type(operand) is Resident else operand
