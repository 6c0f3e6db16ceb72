"""Formulas that stay in range where the plain ones overflow, underflow or give NaN.

Their scales and shifts cancel out, so a tape may take them for constants.
"""

from typing import Any

from afield_core.ops.rules.chain_rule import one_for_zero
from afield_core.ops.rules.widening import DOUBLE, count_along, total
from afield_core.spec import Shape

# A third of it is an exponent that float64 has, and the whole takes any float64 out of range.
_LARGEST_SHIFT = 3000


def vanishing(xp: Any, a: Any, b: Any) -> Any:
    """`a * b`, where a zero outweighs an infinity."""
    is_zero = (xp.isinf(a) & (b == 0)) | (xp.isinf(b) & (a == 0))
    return xp.where(is_zero, 0, a) * xp.where(is_zero, 0, b)


def difference(xp: Any, a: Any, b: Any) -> Any:
    """`a - b`, where equal infinities tie."""
    return xp.where(xp.isinf(a) & (a == b), 0, a - b)


def relative_to(xp: Any, x: Any, largest: Any) -> Any:
    """`x / largest`, where that is the largest magnitude. Infinities count as equal."""
    return xp.where(xp.isinf(x), xp.sign(x), x / one_for_zero(xp, xp.stop_gradient(largest)))


def cosine(xp: Any, a: Any, b: Any) -> Any:
    """`a / hypot(a, b)`, and zero where both are."""
    largest = xp.maximum(abs(a), abs(b))
    a, b = relative_to(xp, a, largest), relative_to(xp, b, largest)
    return a / one_for_zero(xp, xp.hypot(a, b))


def direction(xp: Any, x: Any, axes: Shape) -> Any:
    """`x` over its Euclidean norm, and zero where that is."""
    if not x.size:
        return x
    x = relative_to(xp, x, xp.max(abs(x), axis=axes, keepdims=True))
    return x / xp.sqrt(one_for_zero(xp, total(xp, xp.square(x), axes)))


def deviations(
    xp: Any, x: Any, axes: Shape, *, least_unit: Any = 0, missing: Any = None
) -> tuple[Any, Any]:
    """`x` less its mean, in a unit that brings it near one, and that unit.

    The elements that are `missing` must be NaN. They give zero.
    """
    if not x.size:
        return x, 1
    fixed = xp.stop_gradient(x)
    extremes = (xp.min, xp.max) if missing is None else (xp.nanmin, xp.nanmax)
    low, high = (extreme(fixed, axis=axes, keepdims=True) for extreme in extremes)
    # The point of the range nearest to zero. No difference from it overflows, and those of close
    # values are exact, so the mean's rounding is small beside the spread.
    origin = xp.clip(0, low, high)
    unit = xp.maximum(high - origin, origin - low)
    unit = one_for_zero(xp, xp.stop_gradient(xp.maximum(unit, least_unit)))
    x = (x - origin) / unit
    if missing is None:
        return x - total(xp, x, axes) / count_along(x.shape, axes), unit
    present = total(xp, xp.astype(~missing, x.dtype), axes)
    return xp.where(missing, 0, x - total(xp, xp.where(missing, 0, x), axes) / present), unit


def product_before(xp: Any, rows: Any) -> Any:
    return xp.cumulative_prod(rows, axis=-1, include_initial=True)[..., :-1]


def product_of_others(xp: Any, rows: Any) -> Any:
    """Along the last axis, in float64. It divides by nothing, so it holds where there are zeros."""
    rows = xp.astype(rows, DOUBLE, copy=False)
    sizes = xp.log2(xp.where(xp.isfinite(rows) & (rows != 0), abs(rows), 1))
    running = xp.round(xp.cumulative_sum(sizes, axis=-1, include_initial=True))
    # With these powers of two taken out, every partial product is near one.
    powers = running[..., 1:] - running[..., :-1]
    rows = _shifted(xp, rows, -powers)
    others = product_before(xp, rows) * product_before(xp, rows[..., ::-1])[..., ::-1]
    return _shifted(xp, others, running[..., -1:] - powers)


def _shifted(xp: Any, x: Any, power: Any) -> Any:
    """`x * 2**power`, where that power alone may be out of range."""
    power = xp.clip(power, -_LARGEST_SHIFT, _LARGEST_SHIFT)
    third = xp.trunc(power / 3)
    factor = 2.0**third
    return x * factor * factor * 2.0 ** (power - 2 * third)
