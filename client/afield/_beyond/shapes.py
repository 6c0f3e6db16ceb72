"""NumPy's ways to rearrange, join, split and pad."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from afield import _standard as xp
from afield._array.methods import Order
from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply, arguments
from afield._runtime.device import Device
from afield_core.ops.numerics import PAD

__all__ = [
    "append",
    "argwhere",
    "array",
    "array_split",
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "column_stack",
    "concatenate",
    "copy",
    "dstack",
    "flatnonzero",
    "hstack",
    "identity",
    "pad",
    "ravel",
    "split",
    "swapaxes",
    "transpose",
    "vstack",
]


def array(
    obj: Any,
    dtype: DTypeLike | None = None,
    *,
    copy: bool | None = True,
    device: Device | None = None,
) -> Tensor:
    """`asarray`, but a copy by default."""
    return xp.asarray(obj, dtype=dtype, copy=copy, device=device)


def copy(a: Operand) -> Tensor:
    """A copy that shares no memory with `a`."""
    return xp.asarray(a, copy=True)


def identity(n: int, dtype: DTypeLike | None = None, *, device: Device | None = None) -> Tensor:
    """The identity matrix."""
    return xp.eye(n, dtype=dtype, device=device)


def ravel(a: Operand, order: Order = "C") -> Tensor:
    """The elements along one axis, as a view if they are contiguous."""
    return xp.asarray(a).ravel(order)


def transpose(a: Operand, axes: Sequence[int] | None = None) -> Tensor:
    """A view with the axes in the given order, by default reversed."""
    return xp.permute_dims(a, axes)


def swapaxes(a: Operand, axis1: int, axis2: int) -> Tensor:
    """A view with two axes exchanged."""
    return xp.asarray(a).swapaxes(axis1, axis2)


def atleast_1d(a: Operand, /) -> Tensor:
    """`a`, or a view of it with one axis."""
    a = xp.asarray(a)
    return a if a.ndim else a[None]


def atleast_2d(a: Operand, /) -> Tensor:
    """`a`, or a view of it as one row."""
    a = atleast_1d(a)
    return a if a.ndim > 1 else a[None]


def atleast_3d(a: Operand, /) -> Tensor:
    """`a`, or a view of it as a matrix of depth one."""
    a = atleast_2d(a)
    return a if a.ndim > 2 else a[..., None]


def concatenate(arrays: Iterable[Operand], /, axis: int | None = 0) -> Tensor:
    """Joins along an existing axis."""
    return xp.concat(list(arrays), axis=axis)


def vstack(arrays: Iterable[Operand], /) -> Tensor:
    """Joins along the first axis, with vectors as rows."""
    return concatenate(map(atleast_2d, arrays))


def hstack(arrays: Iterable[Operand], /) -> Tensor:
    """Joins along the second axis, or vectors end to end."""
    parts = [atleast_1d(part) for part in arrays]
    return concatenate(parts, 0 if parts and parts[0].ndim == 1 else 1)


def dstack(arrays: Iterable[Operand], /) -> Tensor:
    """Joins along the third axis."""
    return concatenate(map(atleast_3d, arrays), 2)


def column_stack(arrays: Iterable[Operand], /) -> Tensor:
    """Joins along the second axis, with vectors as columns."""
    parts = map(atleast_1d, arrays)
    return concatenate((part[:, None] if part.ndim == 1 else part for part in parts), 1)


def append(arr: Operand, values: Operand, axis: int | None = None) -> Tensor:
    """A copy with `values` at the end of `axis`. Without an axis, both are flattened."""
    return concatenate((xp.asarray(arr), xp.asarray(values)), axis)


def array_split(
    ary: Operand, indices_or_sections: int | Sequence[int], axis: int = 0
) -> list[Tensor]:
    """Views of the parts between some indices, or of a number of nearly equal parts."""
    ary = xp.asarray(ary)
    length = ary.shape[axis]
    if _is_count(indices_or_sections):
        (count,) = arguments.integers(indices_or_sections)
        if count < 1:
            raise ValueError(f"cannot split into {count} parts")
        size, longer = divmod(length, count)
        bounds = [part * size + min(part, longer) for part in range(count + 1)]
    else:
        bounds = [0, *arguments.integers(indices_or_sections), length]
    before = (slice(None),) * (axis % ary.ndim)
    return [ary[(*before, slice(*pair))] for pair in itertools.pairwise(bounds)]


def split(ary: Operand, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """`array_split`, but a number of parts must divide the length."""
    parts = array_split(ary, indices_or_sections, axis)
    if _is_count(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise ValueError(f"axis {axis} does not divide into {len(parts)} equal parts")
    return parts


def _is_count(value: object) -> bool:
    return not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0


def flatnonzero(a: Operand) -> Tensor:
    """The indices of the nonzero elements of the flattened `a`. It waits for their number."""
    return xp.nonzero(ravel(a))[0]


def argwhere(a: Operand) -> Tensor:
    """A row of indices for each nonzero element. It waits for their number."""
    a = xp.asarray(a)
    return xp.stack(xp.nonzero(atleast_1d(a)), axis=1)[:, : a.ndim]


def pad(
    array: Operand,
    pad_width: ArrayLike | dict[int, int | tuple[int, int]],
    mode: str = "constant",
    **options: Any,
) -> Tensor:
    """Extends each axis at both ends, with the named modes and the options of `numpy.pad`."""
    array = xp.asarray(array)
    if not isinstance(mode, str):
        raise TypeError("pad's mode must be a name: a function cannot be sent to the worker")
    keyword = "end_values" if mode == "linear_ramp" else "constant_values"
    values = [options.pop(keyword)] if keyword in options else []
    if values and mode not in ("constant", "linear_ramp"):
        raise ValueError(f"pad's mode {mode!r} takes no {keyword}")
    if options.get("stat_length") is not None:
        options["stat_length"] = _pairs(options["stat_length"], array.ndim)
    return apply(PAD, array, *values, widths=_pairs(pad_width, array.ndim), mode=mode, **options)


def _pairs(lengths: Any, ndim: int) -> tuple[tuple[int, ...], ...]:
    """A length for the start and for the end of each axis."""
    if isinstance(lengths, dict):
        by_axis, lengths = lengths, [(0, 0)] * ndim
        for axis, length in by_axis.items():
            (lengths[axis],) = _pairs(length, 1)
    given = np.asarray(lengths.numpy() if isinstance(lengths, Tensor) else lengths)
    if given.dtype.kind not in "iu":
        raise TypeError(f"pad's lengths must be integers, not {lengths!r}")
    return tuple(map(tuple, np.broadcast_to(given, (ndim, 2)).tolist()))
