"""Building blocks for gradient rules, in which `g` is always the gradient of the result."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from afield_core.errors import GradientError
from afield_core.op import GradientRule, NotDifferentiable, Recorded
from afield_core.spec import Shape

# The derivative of an elementwise op by one operand. None where it is zero.
Slope: TypeAlias = Callable[..., Any] | NotDifferentiable | None

WRITES = NotDifferentiable("it writes in place. Compute a new tensor instead")


def unchanged(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return g


def by_operands(*slopes: Slope) -> GradientRule:
    """From a `slope(xp, *operands)` for each operand."""
    return _by_slopes(slopes, with_result=False)


def by_both(*slopes: Slope) -> GradientRule:
    """From a `slope(xp, result, *operands)` for each operand."""
    return _by_slopes(slopes, with_result=True)


def by_result(slope: Callable[[Any, Any], Any]) -> GradientRule:
    """From the `slope(xp, result)` of an op with one operand."""
    return lambda xp, at, g, index: g * slope(xp, at.result())


def over(divisor: Callable[[Any, Any], Any]) -> GradientRule:
    """From a `divisor(xp, operand)` that is one over the slope, which itself could overflow."""
    return lambda xp, at, g, index: g / divisor(xp, at.operand(0))


def operand_or(at: Recorded, inverse: Callable[[Any], Any]) -> Any:
    """The operand, or if that has been overwritten, what the result still tells of it."""
    try:
        return at.operand(0)
    except GradientError:
        return inverse(at.result())


def is_operand(at: Recorded, index: int, tensor: Any) -> bool:
    """Unlike `at.operand`, this does not mind if that operand has been overwritten."""
    try:
        return at.operand(index) is tensor
    except GradientError:
        return False


def _by_slopes(slopes: tuple[Slope, ...], *, with_result: bool) -> GradientRule:
    def rule(xp: Any, at: Recorded, g: Any, index: int) -> Any:
        slope = slopes[index]
        if not callable(slope):
            return slope
        operands = [floating(xp, at.operand(each), g) for each in range(at.count)]
        return g * (slope(xp, at.result(), *operands) if with_result else slope(xp, *operands))

    return rule


def floating(xp: Any, operand: Any, g: Any) -> Any:
    """As a tensor of the dtype of `g`: an op on scalars alone would run on the default device."""
    if np.isscalar(operand):
        return xp.full((), operand, dtype=g.dtype, device=g.device)
    return xp.astype(operand, g.dtype, copy=False)


def one_for_zero(xp: Any, x: Any) -> Any:
    """A divisor for places where the dividend is zero too."""
    return xp.where(x == 0, 1, x)


def along(x: Any, axis: int, part: slice | int) -> Any:
    return x[(slice(None),) * (axis % x.ndim) + (part,)]


def padded_along(xp: Any, x: Any, axis: int, before: int, after: int) -> Any:
    return xp.pad(x, {axis: (before, after)})


def reduced_axes(at: Recorded) -> Shape:
    axis, rank = at.attributes["axis"], len(at.shape(0))
    return tuple(range(rank)) if axis is None or not rank else normalize_axis_tuple(axis, rank)


def reduced_count(at: Recorded) -> int:
    shape = at.shape(0)
    return math.prod(shape[axis] for axis in reduced_axes(at))


def unreduced(xp: Any, at: Recorded, reduced: Any) -> Any:
    """A reduction's result, or its gradient, in a shape that broadcasts against the operand."""
    if at.attributes["keepdims"] or not reduced.ndim:
        return reduced
    return xp.expand_dims(reduced, reduced_axes(at))


def shared_among(xp: Any, winners: Any, g: Any, axes: Shape) -> Any:
    """Elements that tie for an extreme get equal parts of its gradient."""
    ties = xp.sum(winners, axis=axes, keepdims=True)
    # Where the extreme is NaN nothing equals it, and no element's gradient is known.
    others = xp.astype(xp.where(ties == 0, math.nan, 0), g.dtype)
    return xp.where(winners, g / xp.astype(ties, g.dtype), others)


def on_rows(xp: Any, at: Recorded, x: Any, compute: Callable[[Any], Any]) -> Any:
    """Gives `compute` a row for each element of a reduction's result, and puts its rows back."""
    axes = reduced_axes(at)
    last = tuple(range(-len(axes), 0))
    moved = xp.moveaxis(x, axes, last)
    count = math.prod(moved.shape[: x.ndim - len(axes)])
    rows = compute(xp.reshape(moved, (count, reduced_count(at))))
    return xp.moveaxis(xp.reshape(rows, moved.shape), last, axes)
