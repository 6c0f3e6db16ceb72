"""Sorting. NaN counts as the largest value, and `axis=None` sorts the flattened tensor."""

from __future__ import annotations

from typing import SupportsIndex

from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply
from afield._dispatch.arguments import integer
from afield._standard.creation import asarray
from afield_core.op import Op
from afield_core.ops import sorting as ops

__all__ = ["argsort", "sort"]


def argsort(
    x: Operand, /, axis: SupportsIndex | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """The positions that put `x` in order along `axis`."""
    return _ordered(ops.ARGSORT, asarray(x), axis, descending, stable)


def sort(
    x: Operand, /, axis: SupportsIndex | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """A copy of `x` in order along `axis`."""
    return _ordered(ops.SORT, asarray(x), axis, descending, stable)


def _ordered(
    op: Op, x: Tensor, axis: SupportsIndex | None, descending: bool, stable: bool
) -> Tensor:
    if axis is None:
        x, axis = x.reshape(-1), 0
    return apply(op, x, axis=integer(axis), descending=bool(descending), stable=bool(stable))
