"""Order statistics, and reductions that skip NaN."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from afield_core.op import CONSTANT, Family, Gradient, NotDifferentiable, Op, Recorded, Spreading
from afield_core.ops.reductions import (
    Axes,
    extreme_gradient,
    reduced_shape,
    reduction,
)
from afield_core.ops.rules.chain_rule import on_rows, reduced_axes, unreduced
from afield_core.ops.rules.inference import probe_dtype, spec_of
from afield_core.ops.rules.scaling import deviations, direction, product_of_others
from afield_core.ops.rules.spreading import COMBINED, REDUCED
from afield_core.spec import Array, Scalar, Spec


def _numpy_function(name: str) -> Callable[..., Any]:
    return lambda xp, x, **attributes: xp.asarray(getattr(xp, name)(x, **attributes))


def _nansum_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return xp.where(xp.isnan(at.operand(0)), 0, unreduced(xp, at, g))


def _nanprod_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    x = at.operand(0)
    missing = xp.isnan(x)
    others = on_rows(xp, at, xp.where(missing, 1, x), lambda rows: product_of_others(xp, rows))
    return xp.where(missing, 0, unreduced(xp, at, g) * others)


NANSUM = reduction("nansum", _numpy_function("nansum"), _nansum_gradient, cost=2.0)
NANPROD = reduction("nanprod", _numpy_function("nanprod"), _nanprod_gradient, cost=2.0)
NANMIN = reduction("nanmin", _numpy_function("nanmin"), extreme_gradient)
NANMAX = reduction("nanmax", _numpy_function("nanmax"), extreme_gradient)
NANARGMIN = reduction("nanargmin", _numpy_function("nanargmin"), CONSTANT, cost=2.0)
NANARGMAX = reduction("nanargmax", _numpy_function("nanargmax"), CONSTANT, cost=2.0)


def _summary(
    name: str,
    gradient: Gradient,
    cost: float | Callable[..., float],
    family: Family = Family.REDUCTION,
    *,
    may_refuse_empty: bool = False,
    spreading: Spreading = COMBINED,
) -> Op:
    """One that is NaN for too few values. A second operand holds quantiles, whose axes lead.

    With `may_refuse_empty`, NumPy is asked whether it raises for an operand without values.
    """

    def compute(xp: ModuleType, *operands: Array | Scalar, **attributes: Any) -> Any:
        return getattr(xp, name)(*operands, **attributes)

    def infer(
        operand: Spec | Scalar, *levels: Spec | Scalar, axis: Axes, keepdims: bool, **options: Any
    ) -> Spec:
        x = spec_of(operand)
        # NumPy warns of too few values, so the probe has one value and no correction.
        single = Spec((1,) * x.ndim, x.dtype)
        options = {key: min(value, 0) if key == "ddof" else value for key, value in options.items()}
        dtype = probe_dtype(compute, single, *levels, axis=axis, keepdims=keepdims, **options)
        if may_refuse_empty and not x.size:
            probe_dtype(compute, x, *levels, axis=axis, keepdims=keepdims, **options)
        leading = spec_of(levels[0]).shape if levels else ()
        return Spec(leading + reduced_shape(x.shape, axis, keepdims), dtype)

    def kernel(xp: ModuleType, *operands: Any, **attributes: Any) -> Any:
        specs = [Spec(x.shape, x.dtype) if isinstance(x, xp.ndarray) else x for x in operands]
        if family is Family.REDUCTION and np.size(operands[0]):
            return compute(xp, *operands, **attributes)
        # NumPy's shapes and dtypes stray when there are no values, or a slice has only NaN.
        result = infer(*specs, **attributes)
        if not np.size(operands[0]):
            return xp.full(result.shape, np.nan, dtype=result.dtype)
        return xp.asarray(compute(xp, *operands, **attributes), dtype=result.dtype)

    return Op(name, infer, kernel, family=family, gradient=gradient, cost=cost, spreading=spreading)


def _present(xp: Any, at: Recorded) -> Any:
    return xp.sum(~xp.isnan(at.operand(0)), axis=reduced_axes(at), keepdims=True)


def _nanmean_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return xp.where(xp.isnan(at.operand(0)), 0, unreduced(xp, at, g) / _present(xp, at))


def _freedom(xp: Any, at: Recorded) -> Any:
    return xp.maximum(_present(xp, at) - at.attributes["ddof"], 0)


def _nanvar_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    x = at.operand(0)
    centred, unit = deviations(xp, x, reduced_axes(at), missing=xp.isnan(x))
    return centred * (2 / _freedom(xp, at)) * unit * unreduced(xp, at, g)


def _nanstd_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    x, axes = at.operand(0), reduced_axes(at)
    centred, _ = deviations(xp, x, axes, missing=xp.isnan(x))
    return unreduced(xp, at, g) / xp.sqrt(_freedom(xp, at)) * direction(xp, centred, axes)


def _row_by_row_ns(x: Spec | Scalar, *levels: Spec | Scalar, axis: Axes, **_: Any) -> float:
    """NumPy goes through the rows in Python."""
    rows = math.prod(reduced_shape(spec_of(x).shape, axis, False))
    return 40.0 * spec_of(x).size + rows * (30_000.0 + 40.0 * spec_of(levels[0]).size)


def _order_statistic(
    name: str, cost: float | Callable[..., float], family: Family = Family.OTHER, **options: bool
) -> Op:
    def gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
        """The same statistic of the ranks tells which two elements were mixed, and how."""
        if index:
            return NotDifferentiable("there is no rule for the levels. Use stop_gradient on them")
        x, levels = at.operand(0), [at.operand(each) for each in range(1, at.count)]
        missing = xp.isnan(x)
        ranks = on_rows(xp, at, x, lambda rows: xp.argsort(xp.argsort(rows)))
        ranks = xp.where(missing, math.nan, ranks)
        place = getattr(xp, name)(ranks, *levels, **{**at.attributes, "keepdims": True})
        shares = xp.maximum(1 - abs(ranks - place), 0)
        return xp.reshape(g, place.shape) * xp.where(missing, 0, shares)

    return _summary(name, gradient, cost, family, spreading=REDUCED, **options)


NANMEAN = _summary("nanmean", _nanmean_gradient, 2.0)
NANVAR = _summary("nanvar", _nanvar_gradient, 4.0)
NANSTD = _summary("nanstd", _nanstd_gradient, 4.0)
MEDIAN = _order_statistic("median", 10.0, Family.REDUCTION)
NANMEDIAN = _order_statistic("nanmedian", 30.0, Family.REDUCTION)
QUANTILE = _order_statistic("quantile", 15.0, may_refuse_empty=True)
PERCENTILE = _order_statistic("percentile", 15.0, may_refuse_empty=True)
NANQUANTILE = _order_statistic("nanquantile", _row_by_row_ns)
NANPERCENTILE = _order_statistic("nanpercentile", _row_by_row_ns)
