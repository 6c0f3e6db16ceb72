"""Ops that combine the elements along some axes."""

from collections.abc import Callable
from typing import Any, TypeAlias

from numpy.lib.array_utils import normalize_axis_tuple

from afield_core.dtypes import DType
from afield_core.op import Family, Op
from afield_core.ops.inference import spec_of, trial, with_length
from afield_core.spec import Array, Scalar, Shape, Spec

Axes: TypeAlias = int | tuple[int, ...] | None


def reduced_shape(shape: Shape, axis: Axes, keepdims: bool) -> Shape:
    axes = (
        range(len(shape)) if axis is None or not shape else normalize_axis_tuple(axis, len(shape))
    )
    return tuple(
        1 if each in axes else length
        for each, length in enumerate(shape)
        if keepdims or each not in axes
    )


def reduction(name: str, kernel: Callable[..., Any], cost: float = 1.0) -> Op:
    def infer(x: Spec | Scalar, *, axis: Axes, keepdims: bool, **options: Any) -> Spec:
        dtype = trial(kernel, x, axis=axis, keepdims=keepdims, **options)
        return Spec(reduced_shape(spec_of(x).shape, axis, keepdims), dtype)

    return Op(name, infer, kernel, family=Family.REDUCTION, cost=cost)


def _plain(name: str) -> Op:
    # The method skips the Python wrapper of the function, which costs more than a small kernel.
    def kernel(xp: Any, x: Array | Scalar, *, axis: Axes, keepdims: bool) -> Any:
        return getattr(xp.asarray(x), name)(axis=axis, keepdims=keepdims)

    return reduction(name, kernel)


def _widening(name: str) -> Op:
    def kernel(xp: Any, x: Any, *, axis: Axes, keepdims: bool, dtype: DType | None = None) -> Any:
        return getattr(xp.asarray(x), name)(axis=axis, keepdims=keepdims, dtype=dtype)

    return reduction(name, kernel)


def _moment(name: str, kernel: Callable[..., Any], cost: float) -> Op:
    """NumPy warns when these have too few elements, so they are tried on enough."""

    def infer(x: Spec | Scalar, *, axis: Axes, keepdims: bool, **options: Any) -> Spec:
        x = spec_of(x)
        if "correction" in options:
            options["correction"] = min(options["correction"], 0)
        single = Spec((1,) * x.ndim, x.dtype)
        dtype = trial(kernel, single, axis=axis, keepdims=keepdims, **options)
        return Spec(reduced_shape(x.shape, axis, keepdims), dtype)

    return Op(name, infer, kernel, family=Family.REDUCTION, cost=cost)


def _spread(name: str) -> Op:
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

    return _moment(name, kernel, cost=4)


def _cumulative(name: str) -> Op:
    def kernel(
        xp: Any, x: Array, *, axis: int | None, dtype: DType | None, include_initial: bool
    ) -> Any:
        return getattr(xp, name)(x, axis=axis, dtype=dtype, include_initial=include_initial)

    def infer(x: Spec | Scalar, *, axis: int | None, include_initial: bool, **options: Any) -> Spec:
        dtype = trial(kernel, x, axis=axis, include_initial=include_initial, **options)
        shape, axis = spec_of(x).shape or (1,), axis or 0
        return Spec(with_length(shape, axis, shape[axis] + bool(include_initial)), dtype)

    return Op(name, infer, kernel, cost=4)


def _mean(xp: Any, x: Any, *, axis: Axes, keepdims: bool, dtype: DType | None = None) -> Any:
    return xp.asarray(x).mean(axis=axis, keepdims=keepdims, dtype=dtype)


def _count_nonzero(xp: Any, x: Array, *, axis: Axes, keepdims: bool) -> Any:
    return xp.asarray(xp.count_nonzero(x, axis=axis, keepdims=keepdims))


ALL = _plain("all")
ANY = _plain("any")
ARGMAX = _plain("argmax")
ARGMIN = _plain("argmin")
COUNT_NONZERO = reduction("count_nonzero", _count_nonzero, cost=1.5)
MAX = _plain("max")
MEAN = _moment("mean", _mean, cost=1)
MIN = _plain("min")
PROD = _widening("prod")
STD = _spread("std")
SUM = _widening("sum")
VAR = _spread("var")

CUMULATIVE_PROD = _cumulative("cumulative_prod")
CUMULATIVE_SUM = _cumulative("cumulative_sum")
