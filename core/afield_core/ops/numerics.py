"""Ops that compare with a tolerance, pad, interpolate and convolve."""

import math
from types import ModuleType
from typing import Any

import numpy as np

from afield_core.op import (
    CONSTANT,
    Family,
    Gradient,
    Labels,
    NotDifferentiable,
    Op,
    Recorded,
    Spreading,
    ZeroD,
)
from afield_core.ops.elementwise import elementwise
from afield_core.ops.indexing import untaken
from afield_core.ops.rules.chain_rule import floating, one_for_zero, padded_along
from afield_core.ops.rules.inference import (
    allocatable,
    broadcast,
    probe_dtype,
    shape_of,
    spec_of,
    with_length,
)
from afield_core.ops.rules.probing import probed_op
from afield_core.ops.rules.spreading import each_of, whole
from afield_core.spec import Array, Scalar, Shape, Spec


def _isclose(xp: ModuleType, *operands: Array | Scalar, equal_nan: bool) -> Any:
    """The operands are the two sides, then the relative and the absolute tolerance."""
    return xp.isclose(*operands, equal_nan=equal_nan)


def _infer_isclose(*operands: Spec | Scalar, equal_nan: bool) -> Spec:
    return Spec(broadcast(*map(shape_of, operands)), np.dtype(bool))


ISCLOSE = Op(
    "isclose", _infer_isclose, _isclose, family=Family.ELEMENTWISE, cost=3.0, gradient=CONSTANT
)


NAN_TO_NUM = elementwise(
    "nan_to_num",
    lambda xp, x, *, nan, posinf, neginf: xp.nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf),
    cost=3.0,
    gradient=lambda xp, at, g, index: xp.where(xp.isfinite(at.operand(0)), g, 0),
)

_COPYING_MODES = ("edge", "reflect", "symmetric", "wrap")
_PAD_VALUE_KEYWORDS = {"constant": "constant_values", "linear_ramp": "end_values"}


def _pad(
    xp: ModuleType, x: Array, *values: Any, widths: tuple[Shape, ...], mode: str, **options: Any
) -> Any:
    if values:
        (options[_PAD_VALUE_KEYWORDS[mode]],) = values
    # Uninitialised memory could show another context's old data.
    return xp.pad(x, widths or 0, "constant" if mode == "empty" else mode, **options)


def _infer_pad(
    operand: Spec | Scalar, *values: Spec | Scalar, widths: tuple[Shape, ...], **options: Any
) -> Spec:
    x = spec_of(operand)
    for value in values:
        np.broadcast_to(spec_of(value).stand_in(), (x.ndim, 2))
    narrow = tuple((min(before, 1), min(after, 1)) for before, after in widths)
    dtype = probe_dtype(_pad, x, *values, widths=narrow, **options)
    lengths = (length + sum(pair) for length, pair in zip(x.shape, widths, strict=True))
    return allocatable(tuple(lengths), dtype)


def _pad_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    shape, widths, mode = at.shape(0), at.attributes["widths"], at.attributes["mode"]
    if index == 0 and mode in ("constant", "empty"):
        return g[tuple(slice(w[0], w[0] + n) for w, n in zip(widths, shape, strict=True))]
    # Padding the positions in the same way tells where each element came from.
    if mode == "constant":
        size = math.prod(at.shape(1))
        values = xp.reshape(xp.arange(size, device=g.device), at.shape(1))
        origins = xp.pad(xp.full(shape, size, device=g.device), widths, constant_values=values)
        return xp.reshape(untaken(xp, at, g, origins, (size + 1,), 0)[:size], at.shape(1))
    if mode not in _COPYING_MODES or at.attributes.get("reflect_type") == "odd":
        return NotDifferentiable(f"only constant padding and plain {_COPYING_MODES} have a rule")
    for axis, length in enumerate(shape):
        origins = xp.pad(xp.arange(length, device=g.device), widths[axis], mode)
        g = untaken(xp, at, g, origins, with_length(g.shape, axis, length), axis)
    return g


def _pad_labels(*operands: Spec | Scalar, widths: tuple[Shape, ...], **_: Any) -> Labels:
    term = tuple(None if any(pair) else axis for axis, pair in enumerate(widths))
    return Labels([term, *map(whole, operands[1:])], term)


def _pad_ns(*operands: Spec | Scalar, mode: str, **options: Any) -> float:
    each_ns = 30.0 if mode == "median" else 2.0
    return each_ns * _infer_pad(*operands, mode=mode, **options).size


PAD = Op(
    "pad",
    _infer_pad,
    _pad,
    cost=_pad_ns,
    gradient=_pad_gradient,
    zero_d=ZeroD.ARRAY,
    spreading=Spreading(_pad_labels, "pad"),
)


def _interp_shape(x: Spec, points: Spec, values: Spec, **_: object) -> Shape:
    if points.shape != values.shape:
        raise ValueError(f"interp has {points.size} points but {values.size} values")
    return x.shape


def _interp_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    if at.attributes["period"] is not None:
        return NotDifferentiable("there is no rule with a period. Wrap the points yourself")
    x, points, values = (floating(xp, at.operand(each), g) for each in range(3))
    for side, is_beyond in (("left", x < points[0]), ("right", x > points[-1])):
        if at.attributes[side] is not None:
            g = xp.where(is_beyond, 0, g)
    # Beyond either end both neighbours are the same point, so the line is flat there.
    after = xp.searchsorted(points, x, side="right")
    low, high = xp.maximum(after - 1, 0), xp.minimum(after, points.size - 1)
    width = one_for_zero(xp, xp.take(points, high) - xp.take(points, low))
    if index < 2:
        g = g * (xp.take(values, high) - xp.take(values, low)) / width
    if index == 0:
        return g
    share = xp.where(low == high, 0, (x - xp.take(points, low)) / width)
    total = untaken(
        xp, at, xp.stack([g - g * share, g * share]), xp.stack([low, high]), points.shape, 0
    )
    return -total if index == 1 else total


INTERP = probed_op(
    "interp",
    lambda xp, x, points, values, *, left, right, period: xp.interp(
        x, points, values, left, right, period
    ),
    _interp_shape,
    40.0,
    gradient=_interp_gradient,
    spreading=each_of(0),
)


def _convolution_shape(a: Spec, v: Spec, *, mode: str) -> Shape:
    short, long = sorted((a.size, v.size))
    lengths = {"full": long + short - 1, "same": long, "valid": long - short + 1}
    if mode not in lengths:
        raise ValueError(f"the mode is 'full', 'same' or 'valid', not {mode!r}")
    return (lengths[mode],)


def _convolution_ns(a: Spec, v: Spec, *, mode: str) -> float:
    return math.prod(_convolution_shape(a, v, mode=mode)) * (5.0 + 0.3 * min(a.size, v.size))


def _as_if_full(xp: Any, at: Recorded, g: Any, *, leans_right: bool = False) -> Any:
    """With zeros for the ends that the mode cut off. An odd one out is cut from the right."""
    cut = math.prod(at.shape(0)) + math.prod(at.shape(1)) - 1 - g.size
    before = (cut + leans_right) // 2
    return padded_along(xp, g, 0, before, cut - before)


def _convolve_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return xp.correlate(_as_if_full(xp, at, g), xp.atleast_1d(at.operand(1 - index)), "valid")


def _correlate_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    # NumPy swaps a shorter first operand with the second, and reverses the result.
    g = _as_if_full(xp, at, g, leans_right=at.shape(0) < at.shape(1))
    if index == 0:
        return xp.convolve(g, at.operand(1), "valid")
    return xp.correlate(g, at.operand(0), "valid")[::-1]


def _convolution(name: str, gradient: Gradient) -> Op:
    def kernel(xp: ModuleType, a: Array, v: Array, *, mode: str) -> Any:
        return getattr(xp, name)(a, v, mode)

    return probed_op(name, kernel, _convolution_shape, _convolution_ns, gradient=gradient)


CONVOLVE = _convolution("convolve", _convolve_gradient)
CORRELATE = _convolution("correlate", _correlate_gradient)
