"""Order statistics, counts, and reductions that skip NaN."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from afield_core.op import DataDependent, Family, Op
from afield_core.ops.inference import spec_of, trial
from afield_core.ops.probing import probe
from afield_core.ops.reductions import Axes, reduced_shape, reduction
from afield_core.spec import Array, Scalar, Spec


def _numpy_function(name: str) -> Callable[..., Any]:
    return lambda xp, x, **attributes: xp.asarray(getattr(xp, name)(x, **attributes))


NANSUM = reduction("nansum", _numpy_function("nansum"), cost=2.0)
NANPROD = reduction("nanprod", _numpy_function("nanprod"), cost=2.0)
NANMIN = reduction("nanmin", _numpy_function("nanmin"))
NANMAX = reduction("nanmax", _numpy_function("nanmax"))
NANARGMIN = reduction("nanargmin", _numpy_function("nanargmin"), cost=2.0)
NANARGMAX = reduction("nanargmax", _numpy_function("nanargmax"), cost=2.0)


def _summary(name: str, cost: float, family: Family = Family.REDUCTION) -> Op:
    """One that is NaN for too few values. A second operand holds quantiles, whose axes lead."""

    def compute(xp: ModuleType, *operands: Array | Scalar, **attributes: Any) -> Any:
        return getattr(xp, name)(*operands, **attributes)

    def infer(
        operand: Spec | Scalar, *levels: Spec | Scalar, axis: Axes, keepdims: bool, **options: Any
    ) -> Spec:
        x = spec_of(operand)
        # NumPy warns of too few values, so the trial has one of each operand and no correction.
        singles = [Spec((1,) * x.ndim, x.dtype)]
        options = {key: min(value, 0) if key == "ddof" else value for key, value in options.items()}
        dtype = trial(compute, *singles, *levels, axis=axis, keepdims=keepdims, **options)
        if name in ("quantile", "percentile") and not x.size:
            trial(compute, x, *levels, axis=axis, keepdims=keepdims, **options)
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

    return Op(name, infer, kernel, family=family, cost=cost)


NANMEAN = _summary("nanmean", 2.0)
NANVAR = _summary("nanvar", 4.0)
NANSTD = _summary("nanstd", 4.0)
MEDIAN = _summary("median", 10.0)
NANMEDIAN = _summary("nanmedian", 30.0)
QUANTILE = _summary("quantile", 15.0, Family.OTHER)
PERCENTILE = _summary("percentile", 15.0, Family.OTHER)
NANQUANTILE = _summary("nanquantile", 40.0, Family.OTHER)
NANPERCENTILE = _summary("nanpercentile", 40.0, Family.OTHER)


def _bincount(xp: ModuleType, x: Array, weights: Array | None = None, *, minlength: int) -> Any:
    return xp.bincount(x, weights=weights, minlength=minlength)


def _infer_bincount(x: Spec | Scalar, *weights: Spec | Scalar, minlength: int) -> DataDependent:
    probe(_bincount, x, *weights, minlength=min(minlength, 1))
    if any(spec_of(each).shape != spec_of(x).shape for each in weights):
        raise ValueError("bincount needs one weight for each value")
    return DataDependent()


BINCOUNT = Op("bincount", _infer_bincount, _bincount, cost=2.0)


def _histogram(
    xp: ModuleType, x: Array, *rest: Array, bins: int | str | None, range: Any, density: bool
) -> Any:
    """The operands after `x` are the edges if `bins` is None, and then any weights."""
    edges, *weights = rest if bins is None else (bins, *rest)
    counts, found = xp.histogram(x, edges, range, density, *weights)
    return [counts, xp.copy(found)]


def _infer_histogram(x: Spec | Scalar, *rest: Spec, **_: object) -> DataDependent:
    """The caller waits, so the kernel's own checks reach it."""
    return DataDependent(2)


HISTOGRAM = Op("histogram", _infer_histogram, _histogram, cost=8.0)


def _unique(xp: ModuleType, x: Array, *, wanted: tuple[bool, bool, bool], **options: Any) -> Any:
    """`wanted` asks for the first indices, the inverse and the counts."""
    return xp.unique(x, *wanted, **options)


def _infer_unique(x: Spec | Scalar, *, wanted: tuple[bool, ...], **options: Any) -> DataDependent:
    probe(_unique, x, wanted=wanted, **options)
    return DataDependent(1 + sum(wanted))


UNIQUE = Op("unique", _infer_unique, _unique, cost=60.0)
