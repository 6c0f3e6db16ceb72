"""NumPy's forms of the reductions, scans and sorts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from afield import _standard as xp
from afield._array.tensor import Operand, Tensor
from afield._beyond import statistics
from afield._dispatch.arguments import Axes
from afield._numpy import on_worker
from afield._runtime import ambient_state

__all__ = [
    "argsort", "array_equiv", "average", "histogramdd", "max", "mean", "min", "nancumprod",
    "nancumsum", "prod", "sort", "sort_complex", "std", "sum", "unique_values", "var",
]  # fmt: skip


def _is_for_tape(a: Any) -> bool:
    """NumPy's own code has no gradient, and these compositions may differ from it in a last bit."""
    ambient = ambient_state.current.get()
    return bool(ambient.tapes or ambient.trace) and isinstance(a, Tensor) and a.dtype.kind == "f"


def _masked(reduce: Any, combine: Any, neutral: float) -> Callable[..., Any]:
    def function(
        a: Tensor,
        axis: Axes = None,
        *,
        keepdims: Any = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        if not _is_for_tape(a) or not a.size or (initial is None and np.isinf(neutral)):
            return NotImplemented
        reduced = reduce(xp.where(where, a, neutral), axis, keepdims=keepdims)
        return reduced if initial is None else xp.astype(combine(reduced, initial), a.dtype)

    return function


sum, prod = _masked(xp.sum, xp.add, 0), _masked(xp.prod, xp.multiply, 1)
max, min = _masked(xp.max, xp.maximum, -np.inf), _masked(xp.min, xp.minimum, np.inf)


def mean(a: Tensor, axis: Axes = None, *, keepdims: Any = False, where: Any, _less: Any = 0) -> Any:
    if not _is_for_tape(a):
        return NotImplemented
    count = xp.sum(xp.broadcast_to(where, a.shape), axis, a.dtype, keepdims=keepdims)
    return xp.sum(xp.where(where, a, 0), axis, keepdims=keepdims) / xp.maximum(count - _less, 0)


def var(a: Tensor, axis: Axes = None, *, ddof: Any = 0, keepdims: Any = False, where: Any) -> Any:
    if not _is_for_tape(a):
        return NotImplemented
    deviations = xp.where(where, a - mean(a, axis, keepdims=True, where=where), 0)
    return mean(deviations * deviations, axis, keepdims=keepdims, where=where, _less=ddof)


def std(a: Tensor, axis: Axes = None, *, ddof: Any = 0, keepdims: Any = False, where: Any) -> Any:
    variance = var(a, axis, ddof=ddof, keepdims=keepdims, where=where)
    return variance if variance is NotImplemented else xp.sqrt(variance)


def average(
    a: Operand, axis: Axes = None, weights: Any = None, returned: bool = False, *, keepdims: Any = 0
) -> Any:
    """The weighted mean, and with `returned` the sum of the weights."""
    found = statistics.average(a, axis, weights, keepdims=bool(keepdims))
    if not returned:
        return found
    if weights is None:
        total: Any = np.size(a) / found.size
    else:
        is_full = np.shape(weights) == np.shape(a)
        total = xp.sum(
            weights, axis if is_full else None, found.dtype, keepdims=is_full and keepdims
        )
    return found, xp.full(found.shape, total, found.dtype, device=found.device)[()]


def _without_nan(scan: Any, neutral: int) -> Callable[..., Tensor]:
    def function(a: Operand, axis: int | None = None, dtype: DTypeLike | None = None) -> Any:
        """The running result, in which NaN changes nothing."""
        a = xp.asarray(a)
        return scan(xp.where(xp.isnan(a), neutral, a) if a.dtype.kind in "fc" else a, axis, dtype)

    return function


nancumsum, nancumprod = _without_nan(statistics.cumsum, 0), _without_nan(statistics.cumprod, 1)


def _ordering(name: str) -> Callable[..., Any]:
    def function(
        a: Operand, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None
    ) -> Any:
        if kind is not None or order is not None:
            getattr(np, name)(np.empty(0), -1, kind, order, stable=stable)
        return getattr(xp, name)(a, axis, stable=bool(stable) or str(kind)[0] in "msMS")

    return function


sort, argsort = map(_ordering, ("sort", "argsort"))


def unique_values(x: Tensor) -> Any:
    """The distinct values, in no promised order. NumPy's own function would gather a spread `x`."""
    return xp.unique_values(x) if getattr(x, "_is_spread", False) else NotImplemented


def sort_complex(a: Operand) -> Tensor:
    """A sorted copy of a complex dtype."""
    ordered = xp.sort(a, stable=False)
    return xp.astype(ordered, np.sort_complex(np.empty(0, ordered.dtype)).dtype, copy=False)


def array_equiv(a1: Operand, a2: Operand) -> bool:
    """Whether they broadcast together, and are then equal. It reads at most one value."""
    try:
        np.broadcast_shapes(np.shape(a1), np.shape(a2))
    except ValueError:
        return False
    return bool(xp.all(xp.equal(a1, a2)))


def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Tensor, list[Tensor]]:
    """The counts in a grid of bins, and the edges along each axis. It waits."""
    if not isinstance(sample, Tensor | np.ndarray):
        sample = xp.asarray(sample).T
    options = {"bins": bins, "range": range, "density": density, "weights": weights}
    counts, *edges = on_worker.call("histogramdd", sample, **options)
    return counts, edges
