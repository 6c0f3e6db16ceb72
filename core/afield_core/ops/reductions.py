"""Ops that combine the elements along some axes."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from afield_core.dtypes import DType
from afield_core.op import CONSTANT, Family, Gradient, Op, Recorded, Spreading
from afield_core.ops.rules.chain_rule import (
    along,
    on_rows,
    padded_along,
    reduced_axes,
    reduced_count,
    shared_among,
    unreduced,
)
from afield_core.ops.rules.inference import probe_dtype, spec_of, with_length
from afield_core.ops.rules.scaling import (
    deviations,
    direction,
    product_before,
    product_of_others,
    vanishing,
)
from afield_core.ops.rules.spreading import COMBINED, along_labels
from afield_core.ops.rules.widening import DOUBLE, summing_dtype
from afield_core.spec import Array, Scalar, Shape, Spec

Axes: TypeAlias = int | tuple[int, ...] | None


# The ufunc that NumPy's method of this name reduces with, after some Python of its own.
_UFUNCS: dict[str, np.ufunc] = {
    "max": np.maximum,
    "min": np.minimum,
    "prod": np.multiply,
    "sum": np.add,
}


def reduced_shape(shape: Shape, axis: Axes, keepdims: bool) -> Shape:
    axes = (
        range(len(shape)) if axis is None or not shape else normalize_axis_tuple(axis, len(shape))
    )
    return tuple(
        1 if each in axes else length
        for each, length in enumerate(shape)
        if keepdims or each not in axes
    )


def reduction(name: str, kernel: Callable[..., Any], gradient: Gradient, cost: float = 1.0) -> Op:
    def infer(x: Spec | Scalar, *, axis: Axes, keepdims: bool, **options: Any) -> Spec:
        dtype = probe_dtype(kernel, x, axis=axis, keepdims=keepdims, **options)
        return Spec(reduced_shape(spec_of(x).shape, axis, keepdims), dtype)

    def bind(*, axis: Axes, keepdims: bool, dtype: DType | None = None) -> Callable[..., Any]:
        reduce: Callable[..., Any] = _UFUNCS[name].reduce
        # A reduction in blocks overrides `keepdims`.
        return lambda x, *, keepdims=keepdims: reduce(x, axis, dtype, None, keepdims)

    return Op(
        name,
        infer,
        kernel,
        family=Family.REDUCTION,
        gradient=gradient,
        cost=cost,
        bind=bind if name in _UFUNCS else None,
        spreading=COMBINED,
    )


def _plain(name: str, gradient: Gradient) -> Op:
    # The method skips the Python wrapper of the function, which costs more than a small kernel.
    def kernel(xp: Any, x: Array | Scalar, *, axis: Axes, keepdims: bool) -> Any:
        return getattr(xp.asarray(x), name)(axis=axis, keepdims=keepdims)

    return reduction(name, kernel, gradient)


def _widening(name: str, gradient: Gradient) -> Op:
    def kernel(xp: Any, x: Any, *, axis: Axes, keepdims: bool, dtype: DType | None = None) -> Any:
        return getattr(xp.asarray(x), name)(axis=axis, keepdims=keepdims, dtype=dtype)

    return reduction(name, kernel, gradient)


def _moment(name: str, kernel: Callable[..., Any], gradient: Gradient, cost: float) -> Op:
    """NumPy warns when these have too few elements, so they are tried on enough."""

    def infer(x: Spec | Scalar, *, axis: Axes, keepdims: bool, **options: Any) -> Spec:
        x = spec_of(x)
        if "correction" in options:
            options["correction"] = min(options["correction"], 0)
        single = Spec((1,) * x.ndim, x.dtype)
        dtype = probe_dtype(kernel, single, axis=axis, keepdims=keepdims, **options)
        return Spec(reduced_shape(x.shape, axis, keepdims), dtype)

    return Op(
        name,
        infer,
        kernel,
        family=Family.REDUCTION,
        gradient=gradient,
        cost=cost,
        spreading=COMBINED,
    )


def _spread(name: str, gradient: Gradient) -> Op:
    def kernel(
        xp: Any,
        x: Any,
        *,
        axis: Axes,
        keepdims: bool,
        correction: float,
        dtype: DType | None = None,
    ) -> Any:
        return getattr(xp, name)(
            x, axis=axis, keepdims=keepdims, correction=correction, dtype=dtype
        )

    return _moment(name, kernel, gradient, cost=4)


def _cumulative(name: str, gradient: Gradient) -> Op:
    def kernel(
        xp: Any, x: Array, *, axis: int | None, dtype: DType | None, include_initial: bool
    ) -> Any:
        return getattr(xp, name)(x, axis=axis, dtype=dtype, include_initial=include_initial)

    def infer(x: Spec | Scalar, *, axis: int | None, include_initial: bool, **options: Any) -> Spec:
        dtype = probe_dtype(kernel, x, axis=axis, include_initial=include_initial, **options)
        shape, axis = spec_of(x).shape or (1,), axis or 0
        return Spec(with_length(shape, axis, shape[axis] + bool(include_initial)), dtype)

    return Op(
        name, infer, kernel, gradient=gradient, cost=4, spreading=Spreading(along_labels, "scan")
    )


def _mean(xp: Any, x: Any, *, axis: Axes, keepdims: bool, dtype: DType | None = None) -> Any:
    return xp.asarray(x).mean(axis=axis, keepdims=keepdims, dtype=dtype)


def _count_nonzero(xp: Any, x: Array, *, axis: Axes, keepdims: bool) -> Any:
    return xp.asarray(xp.count_nonzero(x, axis=axis, keepdims=keepdims))


def _sum_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return xp.broadcast_to(unreduced(xp, at, g), at.shape(0))


def _mean_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return _sum_gradient(xp, at, g * (1 / max(reduced_count(at), 1)), index)


def extreme_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    winners = at.operand(0) == unreduced(xp, at, at.result())
    return shared_among(xp, winners, unreduced(xp, at, g), reduced_axes(at))


def _prod_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    others = on_rows(xp, at, at.operand(0), lambda rows: product_of_others(xp, rows))
    return unreduced(xp, at, g) * others


def _per_freedom(at: Recorded) -> float:
    freedom = reduced_count(at) - at.attributes["correction"]
    return 1 / freedom if freedom > 0 else math.nan


def _var_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    centred, unit = deviations(xp, at.operand(0), reduced_axes(at))
    return centred * (2 * _per_freedom(at)) * unit * unreduced(xp, at, g)


def _std_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    centred, _ = deviations(xp, at.operand(0), reduced_axes(at))
    weight = unreduced(xp, at, g) * math.sqrt(_per_freedom(at))
    return weight * direction(xp, centred, reduced_axes(at))


def _cumulative_sum_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    axis = at.attributes["axis"] or 0
    dtype = summing_dtype(g.dtype, g.shape[axis])
    from_here_on = xp.flip(xp.cumulative_sum(xp.flip(g, axis), axis=axis, dtype=dtype), axis)
    return along(from_here_on, axis, slice(bool(at.attributes["include_initial"]), None))


def _cumulative_prod_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    axis = at.attributes["axis"] or 0
    x = xp.moveaxis(xp.atleast_1d(xp.asarray(at.operand(0), DOUBLE)), axis, -1)
    later = xp.moveaxis(g, axis, -1)[..., bool(at.attributes["include_initial"]) :]
    # Dividing by x would fail at zeros. This solves later[i] = g[i] + x[i + 1] * later[i + 1]
    # instead, in steps that double their reach.
    factors, reach = x[..., 1:], 1
    while reach < x.shape[-1]:
        later = later + padded_along(xp, vanishing(xp, factors, later[..., reach:]), -1, 0, reach)
        factors, reach = vanishing(xp, factors[..., :-reach], factors[..., reach:]), 2 * reach
    return xp.moveaxis(vanishing(xp, product_before(xp, x), later), -1, axis)


ALL = _plain("all", CONSTANT)
ANY = _plain("any", CONSTANT)
ARGMAX = _plain("argmax", CONSTANT)
ARGMIN = _plain("argmin", CONSTANT)
COUNT_NONZERO = reduction("count_nonzero", _count_nonzero, CONSTANT, cost=1.5)
MAX = _plain("max", extreme_gradient)
MEAN = _moment("mean", _mean, _mean_gradient, cost=1)
MIN = _plain("min", extreme_gradient)
PROD = _widening("prod", _prod_gradient)
STD = _spread("std", _std_gradient)
SUM = _widening("sum", _sum_gradient)
VAR = _spread("var", _var_gradient)

CUMULATIVE_PROD = _cumulative("cumulative_prod", _cumulative_prod_gradient)
CUMULATIVE_SUM = _cumulative("cumulative_sum", _cumulative_sum_gradient)
