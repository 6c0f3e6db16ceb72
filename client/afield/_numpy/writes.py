"""NumPy's functions that write to their first argument."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from afield import _standard as xp
from afield._array.flat import Flat, repeated
from afield._array.methods import require_output
from afield._array.tensor import Operand, Tensor
from afield._numpy.arranging import within
from afield._numpy.creation import on_axis

__all__ = ["copyto", "place", "put", "put_along_axis", "putmask"]


def copyto(dst: Tensor, src: Operand, casting: Any = "same_kind", where: Operand = True) -> None:
    """Copies `src` to `dst`, where the mask is true."""
    require_output(dst)
    source: Any = src if type(src) in (int, float, complex) else xp.asarray(src, device=dst.device)
    model = np.zeros((), source.dtype) if isinstance(source, Tensor) else source
    np.copyto(np.empty((), dst.dtype), model, casting)
    if where is True:
        dst[...] = source
        return
    # Elements outside the mask are cast too.
    with np.errstate(all="ignore"):
        dst[...] = xp.where(as_mask(where), xp.asarray(source, dst.dtype), dst)


def as_mask(where: Any) -> Any:
    if getattr(where, "dtype", bool) != np.dtype(bool):
        raise TypeError(f"where= takes a boolean mask, not one of {where.dtype}")
    return where


def put(a: Tensor, ind: Operand, v: Operand, mode: str = "raise") -> None:
    """Writes the values, repeated if need be, at positions in the flattened `a`."""
    require_output(a)
    Flat(a)[np.ravel(within(ind, a.size, mode))] = v


def put_along_axis(arr: Tensor, indices: Operand, values: Operand, axis: int | None) -> None:
    """Writes to the elements that `take_along_axis` takes."""
    indices = xp.asarray(indices, device=arr.device)
    if indices.dtype.kind not in "iu":
        raise IndexError(f"the indices must be integers, not {indices.dtype}")
    if indices.ndim != (1 if axis is None else arr.ndim):
        raise ValueError(f"indices of shape {indices.shape} do not match shape {arr.shape}")
    if axis is None:
        return put(arr, indices, xp.broadcast_to(values, indices.shape))
    key = [on_axis(xp.arange(n, device=arr.device), at, arr.ndim) for at, n in enumerate(arr.shape)]
    key[normalize_axis_index(axis, arr.ndim)] = indices
    arr[tuple(key)] = values
    return None


def _mask_if_spread(a: Tensor, mask: Operand) -> Tensor | None:
    """None unless `a` is spread. NumPy's own function would gather it."""
    if not getattr(a, "_is_spread", False) or np.size(mask) != a.size:
        return None
    return xp.asarray(mask, xp.bool, device=a.device).reshape(a.shape)


def place(arr: Tensor, mask: Operand, vals: Operand) -> Any:
    """Writes the values in turn, repeated if need be, where the mask is true."""
    if (chosen := _mask_if_spread(arr, mask)) is None or not np.size(vals):
        return NotImplemented
    np.place(np.empty(1, arr.dtype), [False], np.zeros(1, getattr(vals, "dtype", arr.dtype)))
    arr[chosen] = repeated(vals, arr, int(xp.count_nonzero(chosen)))
    return None


def putmask(a: Tensor, mask: Operand, values: Operand) -> Any:
    """Where the mask is true, writes the value of the same flat position. `values` repeat."""
    if (chosen := _mask_if_spread(a, mask)) is None or not np.size(values):
        return NotImplemented
    np.putmask(np.empty(1, a.dtype), [False], np.zeros(1, getattr(values, "dtype", a.dtype)))
    flat: Any = repeated(values, a, a.size)
    a[chosen] = flat if flat.size == 1 else flat.reshape(a.shape)[chosen]
    return None
