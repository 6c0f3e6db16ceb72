"""Functions that make tensors. `device=None` means the enclosing `device`, else the default one."""

from __future__ import annotations

from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from afield._array.stop_gradient import stop_gradient
from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply, as_tensor, transfer
from afield._dispatch.arguments import Integers, integer, integers, number, optional_dtype
from afield._dispatch.lost_gradients import open_tapes
from afield._dispatch.subscripts import holds_tensors
from afield._runtime import ambient_state
from afield._runtime.device import Device
from afield_core.dtypes import canonical
from afield_core.masks import unmasked
from afield_core.ops import creation as ops
from afield_core.ops.elementwise import ASTYPE, COPY
from afield_core.ops.manipulation import STACK
from afield_core.ops.views import BROADCAST_TO, RESHAPE
from afield_core.spec import Array

__all__ = [
    "arange",
    "asarray",
    "empty",
    "empty_like",
    "eye",
    "from_dlpack",
    "full",
    "full_like",
    "linspace",
    "meshgrid",
    "ones",
    "ones_like",
    "tril",
    "triu",
    "zeros",
    "zeros_like",
]

# DLPack's devices whose memory NumPy reads in place: the CPU, and pinned or managed memory.
_DLPACK_ON_HOST = (1, 3, 11, 13)


class CopyNeededError(BufferError, ValueError):
    """Raised when `from_dlpack(copy=False)` would have to copy.

    The standard asks for a BufferError in one place and a ValueError in another, so it is both.
    """


def asarray(
    obj: Any,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: Device | None = None,
    copy: bool | None = None,
) -> Tensor:
    """A tensor of the values of `obj`. A tensor that needs no change is returned as it is.

    One that stands for a scalar is copied to a 0-d array, as in NumPy, unless `copy` is False.
    """
    if isinstance(obj, Tensor):
        if obj._placed.is_scalar and copy is not False:
            return converted(obj, dtype, device, None)[...]
        if dtype is None and device is None and not copy:
            return obj
        return converted(obj, dtype, device, copy)
    if copy is False:
        raise ValueError("data on the client has to be copied to a worker. Leave out copy=False.")
    if not holds_tensors(obj):
        return transfer.upload(np.asarray(unmasked(obj), dtype), device)
    parts = [
        as_tensor(part, dtype, device=device) if holds_tensors(part) else np.asarray(part, dtype)
        for part in unmasked(obj)
    ]
    return apply(STACK, *parts, axis=0, device=device)


def converted(
    x: Tensor, dtype: DTypeLike | None, device: Device | None, copy: bool | None
) -> Tensor:
    dtype = x.dtype if dtype is None else canonical(dtype)
    moves = device is not None and device != x.device
    if copy is False and (moves or dtype != x.dtype):
        raise ValueError("another dtype or device needs a copy. Leave out copy=False.")
    if dtype != x.dtype or (copy and not moves):
        return apply(ASTYPE, x, dtype=dtype, device=device)
    return x if device is None or not moves else x.to_device(device)


def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> Tensor:
    """A tensor of the values of an object that speaks DLPack. Only a tensor is not copied."""
    if copy is False and not (isinstance(x, Tensor) and device in (None, x.device)):
        raise CopyNeededError("the data has to be copied to that worker. Leave out copy=False.")
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    return transfer.upload(_on_host(unmasked(x)), device)


def _on_host(producer: Any) -> Array:
    # A producer from before the standard of 2023 cannot be asked for a device.
    if not hasattr(producer, "__dlpack_device__") or (
        producer.__dlpack_device__()[0] in _DLPACK_ON_HOST
    ):
        return np.from_dlpack(producer)
    try:
        return np.from_dlpack(producer, device="cpu")
    except TypeError as error:
        raise BufferError(
            f"this {type(producer).__name__} is on a device, and its library gives no copy on the "
            "host through DLPack. Copy it to the CPU first."
        ) from error


def arange(
    start: float | Tensor,
    /,
    stop: float | Tensor | None = None,
    step: float | Tensor = 1,
    *,
    dtype: DTypeLike | None = None,
    device: Device | None = None,
) -> Tensor:
    """The numbers from `start` up to but not including `stop`, or from 0 up to a lone argument."""
    if stop is None:
        start, stop = 0, start
    first, last, stride = (
        number(stop_gradient(bound) if isinstance(bound, Tensor) else bound)
        for bound in (start, stop, step)
    )
    values = apply(
        ops.ARANGE, start=first, stop=last, step=stride, dtype=optional_dtype(dtype), device=device
    )
    return _tied_to(start, step, values) if ambient_state.current.get().tapes else values


def _tied_to(start: float | Tensor, step: float | Tensor, values: Tensor) -> Tensor:
    """Subtracts zeros that have the slopes of `start + i * step`. `stop` only ends it."""
    for bound, is_step in ((start, False), (step, True)):
        if isinstance(bound, Tensor) and bound.dtype.kind == "f" and values.dtype.kind in "fc":
            scalar = bound.reshape(())
            zero = stop_gradient(scalar) - scalar
            if is_step:
                zero = zero * arange(values.size, device=values.device)
            with ambient_state.changed(device=values.device):
                values = values - asarray(zero, values.dtype)
    return values


def linspace(
    start: Operand,
    stop: Operand,
    /,
    num: SupportsIndex = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike | None = None,
    device: Device | None = None,
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`."""
    return apply(
        ops.LINSPACE,
        start,
        stop,
        num=integer(num),
        dtype=optional_dtype(dtype),
        endpoint=bool(endpoint),
        device=device,
    )


def eye(
    n_rows: SupportsIndex,
    n_cols: SupportsIndex | None = None,
    /,
    k: SupportsIndex = 0,
    dtype: DTypeLike | None = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """A matrix of zeros with ones on diagonal `k`, counted upwards from the main one."""
    shape = integers((n_rows, n_rows if n_cols is None else n_cols))
    return apply(
        ops.EYE, shape=shape, k=integer(k), dtype=canonical(np.dtype(dtype)), device=device
    )


def full(
    shape: Integers,
    fill_value: Operand,
    dtype: DTypeLike | None = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """A tensor with `fill_value` everywhere."""
    dtype = optional_dtype(dtype)
    return apply(ops.FULL, fill_value, shape=integers(shape), dtype=dtype, device=device)


def zeros(
    shape: Integers, dtype: DTypeLike | None = None, *, device: Device | None = None
) -> Tensor:
    """A tensor of zeros, float64 by default."""
    return apply(ops.ZEROS, shape=integers(shape), dtype=canonical(np.dtype(dtype)), device=device)


def ones(
    shape: Integers, dtype: DTypeLike | None = None, *, device: Device | None = None
) -> Tensor:
    """A tensor of ones, float64 by default."""
    return full(shape, 1.0, dtype, device=device)


def empty(
    shape: Integers, dtype: DTypeLike | None = None, *, device: Device | None = None
) -> Tensor:
    """A tensor to be filled in. It starts as zeros, so as not to show what the worker held."""
    return zeros(shape, dtype, device=device)


def full_like(
    x: Operand,
    /,
    fill_value: Operand,
    dtype: DTypeLike | None = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """`fill_value` everywhere, with the shape and by default the dtype and device of `x`."""
    model = x if isinstance(x, Tensor) else np.asarray(x)
    dtype = canonical(model.dtype if dtype is None else dtype)
    place = ambient_state.current.get().device if device is None else device
    if isinstance(x, Tensor) and place in (None, x.device):
        # A tape need not follow the result for the sake of its shape.
        x = stop_gradient(x) if open_tapes else x
        return apply(ops.FULL_LIKE, x, fill_value, dtype=dtype, device=x.device)
    # The memory order of `x` is not worth sending its values.
    return full(model.shape, fill_value, dtype, device=device)


def zeros_like(
    x: Operand, /, dtype: DTypeLike | None = None, *, device: Device | None = None
) -> Tensor:
    """Zeros, with the shape and by default the dtype and device of `x`."""
    return full_like(x, 0, dtype, device=device)


def ones_like(
    x: Operand, /, dtype: DTypeLike | None = None, *, device: Device | None = None
) -> Tensor:
    """Ones, with the shape and by default the dtype and device of `x`."""
    return full_like(x, 1, dtype, device=device)


def empty_like(
    x: Operand, /, dtype: DTypeLike | None = None, *, device: Device | None = None
) -> Tensor:
    """A tensor to be filled in, with the shape and by default the dtype and device of `x`."""
    return zeros_like(x, dtype, device=device)


def meshgrid(*arrays: Operand, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """The coordinates of the grid that the vectors span. "xy" swaps the first two axes."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    vectors = [asarray(array) for array in arrays]
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = tuple(vectors[axis].size for axis in axes)
    grids = []
    for axis, vector in zip(axes, vectors, strict=True):
        line = apply(RESHAPE, vector, shape=(vector.size,) + (1,) * (len(shape) - axis - 1))
        grids.append(apply(COPY, apply(BROADCAST_TO, line, shape=shape), order="C"))
    return tuple(grids)


def tril(x: Operand, /, k: SupportsIndex = 0) -> Tensor:
    """A copy of each matrix with zeros above diagonal `k`."""
    return apply(ops.TRIL, asarray(x), k=integer(k))


def triu(x: Operand, /, k: SupportsIndex = 0) -> Tensor:
    """A copy of each matrix with zeros below diagonal `k`."""
    return apply(ops.TRIU, asarray(x), k=integer(k))
