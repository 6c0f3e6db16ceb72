"""Statistical functions. `axis=None` reduces every axis; `keepdims` leaves them at length 1."""

from __future__ import annotations

from typing import SupportsIndex

from numpy.typing import DTypeLike

from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply
from afield._dispatch.arguments import Axes, axes, number, optional_dtype, optional_integer
from afield_core.op import Op
from afield_core.ops import reductions as ops

__all__ = ["cumulative_prod", "cumulative_sum", "max", "mean", "min", "prod", "std", "sum", "var"]


def cumulative_prod(
    x: Operand,
    /,
    *,
    axis: SupportsIndex | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The running product along `axis`. `include_initial` starts it with 1."""
    axis, dtype = optional_integer(axis), optional_dtype(dtype)
    return apply(ops.CUMULATIVE_PROD, x, axis=axis, dtype=dtype, include_initial=include_initial)


def cumulative_sum(
    x: Operand,
    /,
    *,
    axis: SupportsIndex | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Tensor:
    """The running sum along `axis`. `include_initial` starts it with 0."""
    axis, dtype = optional_integer(axis), optional_dtype(dtype)
    return apply(ops.CUMULATIVE_SUM, x, axis=axis, dtype=dtype, include_initial=include_initial)


def max(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element, or NaN if there is one."""
    return apply(ops.MAX, x, axis=axes(axis), keepdims=keepdims)


def mean(
    x: Operand, /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Tensor:
    """The arithmetic mean."""
    return apply(ops.MEAN, x, axis=axes(axis), keepdims=keepdims, dtype=optional_dtype(dtype))


def min(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element, or NaN if there is one."""
    return apply(ops.MIN, x, axis=axes(axis), keepdims=keepdims)


def prod(
    x: Operand, /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Tensor:
    """The product. Integers widen to 64 bits unless `dtype` says otherwise."""
    return apply(ops.PROD, x, axis=axes(axis), keepdims=keepdims, dtype=optional_dtype(dtype))


def std(
    x: Operand,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    correction: float = 0.0,
    keepdims: bool = False,
    ddof: float | None = None,
) -> Tensor:
    """The standard deviation, over `n - correction`. `ddof` is NumPy's name for the correction."""
    return _spread(ops.STD, x, axis, dtype, correction, keepdims, ddof)


def sum(
    x: Operand, /, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Tensor:
    """The sum. Integers widen to 64 bits unless `dtype` says otherwise."""
    return apply(ops.SUM, x, axis=axes(axis), keepdims=keepdims, dtype=optional_dtype(dtype))


def var(
    x: Operand,
    /,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    correction: float = 0.0,
    keepdims: bool = False,
    ddof: float | None = None,
) -> Tensor:
    """The variance, over `n - correction`. `ddof` is NumPy's name for the correction."""
    return _spread(ops.VAR, x, axis, dtype, correction, keepdims, ddof)


def _spread(
    op: Op,
    x: Operand,
    axis: Axes,
    dtype: DTypeLike | None,
    correction: float,
    keepdims: bool,
    ddof: float | None,
) -> Tensor:
    if ddof is not None and correction:
        raise ValueError("give either correction or ddof, not both")
    correction = number(correction if ddof is None else ddof)
    dtype = optional_dtype(dtype)
    return apply(op, x, axis=axes(axis), keepdims=keepdims, correction=correction, dtype=dtype)
