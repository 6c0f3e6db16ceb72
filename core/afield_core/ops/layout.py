"""Ops that ask how a tensor lies in memory, or view that memory in another way."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from afield_core.dtypes import DType
from afield_core.op import CONSTANT, Effect, NotDifferentiable, Op, Recorded, Spreading, ZeroD
from afield_core.ops.indexing import untaken
from afield_core.ops.rules.inference import allocatable
from afield_core.spec import Array, Shape, Spec

_BY_ADDRESS = NotDifferentiable("it views raw memory. Use reshape, astype or sliding_window_view")


def storage_of(array: Array) -> Array:
    """The array that owns the memory which `array` views."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _offset(x: Array) -> int:
    return x.ctypes.data - storage_of(x).ctypes.data if x.size else 0


def _layout(xp: Any, x: Array) -> Array:
    flags = x.flags.c_contiguous, x.flags.f_contiguous
    return np.array([*flags, _offset(x), storage_of(x).nbytes, *x.strides], np.int64)


def _shares_memory(xp: Any, a: Array, b: Array, *, is_exact: bool) -> Any:
    test = np.shares_memory if is_exact else np.may_share_memory
    return np.bool(storage_of(a) is storage_of(b) and test(a, b))


def _as_strided(xp: Any, x: Array, *, shape: Shape, strides: Any, offset: int, **_: Any) -> Array:
    """Unlike NumPy's, it stays within the storage, and keeps that as its base."""
    storage, start = storage_of(x), _offset(x) + offset
    if strides is None:
        dense = [x.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        strides = dense if x.flags.c_contiguous else x.strides
    reach = [(length - 1) * step for length, step in zip(shape, strides, strict=True)]
    low, high = start + sum(min(n, 0) for n in reach), start + sum(max(n, 0) for n in reach)
    if 0 in shape:
        return np.empty(shape, x.dtype)
    if low < 0 or high + x.itemsize > storage.nbytes:
        raise ValueError(
            f"shape {shape} with strides {strides} reaches outside the tensor's memory: bytes "
            f"{low} to {high + x.itemsize} of {storage.nbytes}"
        )
    return np.ndarray(shape, x.dtype, storage.ravel("K"), start, strides)


def _infer_as_strided(x: Spec, *, shape: Shape, writeable: bool, **_: Any) -> Spec:
    return allocatable(shape, x.dtype)._replace(readonly=x.readonly or not writeable)


def _windows(xp: Any, x: Array, *, window: Shape, axis: Shape | None, writeable: bool) -> Array:
    # Only its shape and strides are used: its base is no array.
    model = sliding_window_view(x, window, axis)
    return _as_strided(xp, x, shape=model.shape, strides=model.strides, offset=0)


def _infer_windows(x: Spec, *, window: Shape, axis: Shape | None, writeable: bool) -> Spec:
    shape = sliding_window_view(x.stand_in(), window, axis).shape
    return _infer_as_strided(x, shape=shape, writeable=writeable)


def _windows_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    shape = at.shape(0)
    positions = xp.reshape(xp.arange(math.prod(shape), device=g.device), shape)
    return untaken(xp, at, g, at.issue(WINDOWS, positions, **at.attributes), shape, None)


def _infer_view(x: Spec, *, dtype: DType) -> Spec:
    # No element is wider than 16 bytes, so this row is refused if the whole one is.
    np.empty([length % 16 for length in x.shape[-1:]], x.dtype).view(dtype)
    last = [length * x.dtype.itemsize // dtype.itemsize for length in x.shape[-1:]]
    return x._replace(shape=(*x.shape[:-1], *last), dtype=dtype)


# Whether it is contiguous in C's and in Fortran's order, its offset in its storage, the storage's
# size, and its strides.
LAYOUT = Op(
    "layout",
    lambda x: Spec((4 + x.ndim,), np.dtype(np.int64)),
    _layout,
    gradient=CONSTANT,
    cost=0,
    spreading=Spreading(rule="layout"),
)
SHARES_MEMORY = Op(
    "shares_memory",
    lambda a, b, *, is_exact: Spec((), np.dtype(bool)),
    _shares_memory,
    gradient=CONSTANT,
    cost=0,
)
AS_STRIDED = Op(
    "as_strided",
    _infer_as_strided,
    _as_strided,
    Effect.VIEW,
    checked=True,
    gradient=_BY_ADDRESS,
    zero_d=ZeroD.ARRAY,
)
WINDOWS = Op(
    "sliding_window_view",
    _infer_windows,
    _windows,
    Effect.VIEW,
    gradient=_windows_gradient,
    zero_d=ZeroD.ARRAY,
    spreading=Spreading(rule="windows"),
)
VIEW_AS = Op(
    "view",
    _infer_view,
    lambda xp, x, *, dtype: x.view(dtype),
    Effect.VIEW,
    gradient=_BY_ADDRESS,
    spreading=Spreading(rule="view"),
)
# These need an operand's layout and its storage's bounds, and none of its values.
ON_LAYOUTS = frozenset({LAYOUT, SHARES_MEMORY, AS_STRIDED, WINDOWS, VIEW_AS})
