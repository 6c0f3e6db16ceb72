"""Functions that find elements."""

from __future__ import annotations

from typing import Literal, SupportsIndex, overload

from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply, apply_many
from afield._dispatch.arguments import Axes, axes, optional_integer
from afield._standard.creation import asarray
from afield_core.ops import reductions, sorting
from afield_core.ops.elementwise import WHERE

__all__ = ["argmax", "argmin", "count_nonzero", "nonzero", "searchsorted", "where"]


def argmax(x: Operand, /, axis: SupportsIndex | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first largest element along `axis`, or in the flattened tensor."""
    return apply(reductions.ARGMAX, x, axis=optional_integer(axis), keepdims=keepdims)


def argmin(x: Operand, /, axis: SupportsIndex | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first smallest element along `axis`, or in the flattened tensor."""
    return apply(reductions.ARGMIN, x, axis=optional_integer(axis), keepdims=keepdims)


def count_nonzero(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many elements along the axes are not zero."""
    return apply(reductions.COUNT_NONZERO, x, axis=axes(axis), keepdims=keepdims)


def nonzero(x: Operand, /) -> tuple[Tensor, ...]:
    """The positions of the non-zero elements, as one tensor for each axis. The call waits."""
    x = asarray(x)
    return (apply(sorting.NONZERO, x),) if x.ndim == 1 else tuple(apply_many(sorting.NONZERO, x))


def searchsorted(
    x1: Operand,
    x2: Operand,
    /,
    side: Literal["left", "right"] = "left",
    sorter: Operand | None = None,
) -> Tensor:
    """Where each element of `x2` belongs in `x1`, which is sorted, or ordered by `sorter`."""
    order = () if sorter is None else (asarray(sorter),)
    return apply(sorting.SEARCHSORTED, x1, x2, *order, side=side)


@overload
def where(condition: Operand, /) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Operand, x1: Operand, x2: Operand, /) -> Tensor: ...
def where(
    condition: Operand, x1: Operand | None = None, x2: Operand | None = None, /
) -> Tensor | tuple[Tensor, ...]:
    """The element of `x1` where `condition` is true, else that of `x2`. With neither, `nonzero`."""
    if x1 is None and x2 is None:
        return nonzero(condition)
    if x1 is None or x2 is None:
        raise ValueError("where takes both x1 and x2, or neither")
    return apply(WHERE, condition, x1, x2)
