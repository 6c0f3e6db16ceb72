"""Functions that count values. Where the data decide the shapes, these wait for the worker."""

from __future__ import annotations

from typing import Any

import numpy as np

from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply, apply_many, arguments
from afield_core.ops.counting import BINCOUNT, HISTOGRAM, UNIQUE

__all__ = ["bincount", "histogram", "unique"]


def bincount(x: Operand, /, weights: Operand | None = None, minlength: int = 0) -> Tensor:
    """How often each integer from zero up occurs, or the sum of its weights."""
    weighted = [] if weights is None else [weights]
    return apply(BINCOUNT, x, *weighted, minlength=arguments.integer(minlength))


def histogram(
    a: Operand,
    bins: Operand | str = 10,
    range: tuple[float, float] | None = None,
    density: bool = False,
    weights: Operand | None = None,
) -> tuple[Tensor, Tensor]:
    """The counts and the edges of bins, which are given by number, by rule or by their edges."""
    operands = [a] if weights is None else [a, weights]
    rule: int | str | None = None
    if isinstance(bins, str) or np.isscalar(bins) or getattr(bins, "ndim", 1) == 0:
        rule = arguments.number(bins)
    else:
        operands.insert(1, bins)
    bounds = None if range is None else tuple(map(_bound, range))
    counts, edges = apply_many(HISTOGRAM, *operands, bins=rule, range=bounds, density=bool(density))
    return counts, edges


def _bound(given: Any) -> Any:
    """A NumPy number has a say in the dtype of the edges, and so does a 0-d tensor."""
    return given.dtype.type(arguments.number(given)) if hasattr(given, "dtype") else given


def unique(
    ar: Operand,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
) -> Any:
    """The sorted distinct values, or slices along `axis`. With a `return_*` flag, a tuple."""
    wanted = bool(return_index), bool(return_inverse), bool(return_counts)
    options: dict[str, Any] = {"axis": arguments.optional_integer(axis), "equal_nan": equal_nan}
    if any(wanted):
        return tuple(apply_many(UNIQUE, ar, wanted=wanted, **options))
    return apply(UNIQUE, ar, wanted=wanted, **options)
