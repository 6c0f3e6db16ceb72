"""NumPy's statistics. The `nan*` functions treat NaN as missing."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from afield import _standard as xp
from afield._array.tensor import Operand, Tensor
from afield._beyond import linalg
from afield._beyond.shapes import atleast_2d, ravel
from afield._dispatch import apply, arguments
from afield._dispatch.arguments import Axes
from afield_core.op import Op
from afield_core.ops import statistics as ops

__all__ = [
    "average",
    "corrcoef",
    "cov",
    "cumprod",
    "cumsum",
    "median",
    "nanargmax",
    "nanargmin",
    "nanmax",
    "nanmean",
    "nanmedian",
    "nanmin",
    "nanpercentile",
    "nanprod",
    "nanquantile",
    "nanstd",
    "nansum",
    "nanvar",
    "percentile",
    "ptp",
    "quantile",
]


def _reduce(op: Op, *operands: Operand, axis: Axes, keepdims: bool, **options: Any) -> Tensor:
    axis = tuple(axis) if isinstance(axis, list) else axis
    return apply(op, *operands, axis=arguments.axes(axis), keepdims=bool(keepdims), **options)


def median(a: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The middle value, or the mean of the middle two."""
    return _reduce(ops.MEDIAN, a, axis=axis, keepdims=keepdims)


def nanmedian(a: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`median` without NaN."""
    return _reduce(ops.NANMEDIAN, a, axis=axis, keepdims=keepdims)


def nanmin(a: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`min` without NaN."""
    return _reduce(ops.NANMIN, a, axis=axis, keepdims=keepdims)


def nanmax(a: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`max` without NaN."""
    return _reduce(ops.NANMAX, a, axis=axis, keepdims=keepdims)


def nanargmin(a: Operand, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """`argmin` without NaN. A slice of only NaN fails the result."""
    return _reduce(ops.NANARGMIN, a, axis=axis, keepdims=keepdims)


def nanargmax(a: Operand, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """`argmax` without NaN. A slice of only NaN fails the result."""
    return _reduce(ops.NANARGMAX, a, axis=axis, keepdims=keepdims)


def nansum(
    a: Operand, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Tensor:
    """`sum` without NaN."""
    dtype = arguments.optional_dtype(dtype)
    return _reduce(ops.NANSUM, a, axis=axis, keepdims=keepdims, dtype=dtype)


def nanprod(
    a: Operand, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Tensor:
    """`prod` without NaN."""
    dtype = arguments.optional_dtype(dtype)
    return _reduce(ops.NANPROD, a, axis=axis, keepdims=keepdims, dtype=dtype)


def nanmean(
    a: Operand, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Tensor:
    """`mean` without NaN."""
    dtype = arguments.optional_dtype(dtype)
    return _reduce(ops.NANMEAN, a, axis=axis, keepdims=keepdims, dtype=dtype)


def nanvar(
    a: Operand,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> Tensor:
    """`var` without NaN."""
    dtype = arguments.optional_dtype(dtype)
    return _reduce(
        ops.NANVAR, a, axis=axis, keepdims=keepdims, dtype=dtype, ddof=arguments.number(ddof)
    )


def nanstd(
    a: Operand,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
) -> Tensor:
    """`std` without NaN."""
    dtype = arguments.optional_dtype(dtype)
    return _reduce(
        ops.NANSTD, a, axis=axis, keepdims=keepdims, dtype=dtype, ddof=arguments.number(ddof)
    )


def _levels(q: Operand, top: int) -> Operand:
    """Levels that the client can see are checked at the call."""
    if not isinstance(q, Tensor) and not np.all((np.asarray(q) >= 0) & (np.asarray(q) <= top)):
        raise ValueError(f"the levels must lie between 0 and {top}, but are {q}")
    return q


def quantile(
    a: Operand, q: Operand, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Tensor:
    """The values below which the fractions `q` lie. The axes of `q` come first."""
    return _reduce(ops.QUANTILE, a, _levels(q, 1), axis=axis, keepdims=keepdims, method=method)


def percentile(
    a: Operand, q: Operand, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Tensor:
    """`quantile` with `q` in percent."""
    return _reduce(ops.PERCENTILE, a, _levels(q, 100), axis=axis, keepdims=keepdims, method=method)


def nanquantile(
    a: Operand, q: Operand, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Tensor:
    """`quantile` without NaN."""
    return _reduce(ops.NANQUANTILE, a, _levels(q, 1), axis=axis, keepdims=keepdims, method=method)


def nanpercentile(
    a: Operand, q: Operand, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
) -> Tensor:
    """`percentile` without NaN."""
    return _reduce(
        ops.NANPERCENTILE, a, _levels(q, 100), axis=axis, keepdims=keepdims, method=method
    )


def ptp(a: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The maximum less the minimum."""
    a = xp.asarray(a)
    return xp.max(a, axis=axis, keepdims=keepdims) - xp.min(a, axis=axis, keepdims=keepdims)


def cumsum(a: Operand, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """Running sums along `axis`, or over the flattened `a`."""
    return xp.cumulative_sum(ravel(a) if axis is None else a, axis=axis, dtype=dtype)


def cumprod(a: Operand, axis: int | None = None, dtype: DTypeLike | None = None) -> Tensor:
    """Running products along `axis`, or over the flattened `a`."""
    return xp.cumulative_prod(ravel(a) if axis is None else a, axis=axis, dtype=dtype)


def average(
    a: Operand, axis: Axes = None, weights: Operand | None = None, *, keepdims: bool = False
) -> Tensor:
    """The mean, with weights in the shape of `a` or of its `axis`.

    Weights that sum to zero raise, so with weights it reads one value.
    """
    if weights is None:
        return xp.mean(a, axis=axis, keepdims=keepdims)
    a, weights = xp.asarray(a), xp.asarray(weights)
    if weights.shape != a.shape:
        if axis is None:
            raise TypeError(f"weights of shape {weights.shape} for {a.shape} need an axis")
        axes = normalize_axis_tuple(arguments.integers(axis), a.ndim)
        if weights.shape != tuple(a.shape[each] for each in axes):
            raise ValueError(
                f"weights of shape {weights.shape} do not fit axis {axis} of {a.shape}"
            )
        spread = weights[(..., *[None] * (a.ndim - len(axes)))]
        weights = xp.moveaxis(spread, tuple(range(len(axes))), axes)
    dtype = np.result_type(a.dtype, weights.dtype, *([float] if a.dtype.kind in "biu" else []))
    weights = xp.astype(weights, dtype, copy=False)
    total = xp.sum(weights, axis=axis, keepdims=keepdims)
    if xp.any(total == 0):
        raise ZeroDivisionError("the weights sum to zero")
    return xp.sum(a * weights, axis=axis, keepdims=keepdims) / total


def cov(
    m: Operand,
    y: Operand | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
) -> Tensor:
    """The covariance matrix of the rows of `m` and `y`, or without `rowvar` of their columns."""
    variables = observed(m, y, rowvar)
    centred = variables - xp.mean(variables, axis=1, keepdims=True)
    freedom = max(centred.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    conjugate = xp.conj(centred) if centred.dtype.kind == "c" else centred
    # As NumPy does it, for its last bits.
    matrix = centred @ conjugate.T * (1 / freedom if freedom else np.inf)
    return matrix[0, 0, ...] if matrix.size == 1 else matrix


def observed(m: Operand, y: Operand | None, rowvar: bool, dtype: Any = None) -> Tensor:
    """The operands of `cov` as one matrix, with a row for each variable."""
    parts = [_variables(part, rowvar) for part in (m, y) if part is not None]
    variables = xp.concat(parts) if len(parts) > 1 else parts[0]
    return xp.astype(variables, dtype or np.promote_types(variables.dtype, float), copy=False)


def _variables(data: Operand, rowvar: bool) -> Tensor:
    data = xp.asarray(data)
    if data.ndim > 2:
        raise ValueError(f"observations must have at most two axes, not shape {data.shape}")
    return data.T if data.ndim == 2 and not rowvar else atleast_2d(data)


def corrcoef(x: Operand, y: Operand | None = None, rowvar: bool = True) -> Tensor:
    """Pearson's correlation coefficients, for operands as in `cov`."""
    matrix = cov(x, y, rowvar)
    if not matrix.ndim:
        return matrix / matrix
    deviations = xp.sqrt(linalg.diagonal(matrix).real)
    matrix = matrix / deviations[:, None] / deviations
    # Rounding can take a coefficient just beyond one.
    if matrix.dtype.kind != "c":
        return xp.clip(matrix, -1, 1)
    for part in (matrix.real, matrix.imag):
        part[...] = xp.clip(part, -1, 1)
    return matrix
