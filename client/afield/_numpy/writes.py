"""NumPy's functions that write to their first argument."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from afield import _standard as xp
from afield._array.flat import Flat
from afield._array.methods import require_output
from afield._array.tensor import Operand, Tensor
from afield._numpy.arranging import within
from afield._numpy.creation import on_axis

__all__ = ["copyto", "put", "put_along_axis"]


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
