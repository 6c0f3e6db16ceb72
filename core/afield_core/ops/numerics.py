"""Closeness, padding, interpolation and convolution."""

import math
from types import ModuleType
from typing import Any

import numpy as np

from afield_core.op import Family, Op
from afield_core.ops.inference import allocatable, broadcast, shape_of, spec_of, trial
from afield_core.ops.probing import probed_op
from afield_core.spec import Array, Scalar, Shape, Spec


def _isclose(xp: ModuleType, *operands: Array | Scalar, equal_nan: bool) -> Any:
    """The operands are the two sides, then the relative and the absolute tolerance."""
    return xp.isclose(*operands, equal_nan=equal_nan)


def _infer_isclose(*operands: Spec | Scalar, equal_nan: bool) -> Spec:
    return Spec(broadcast(*map(shape_of, operands)), np.dtype(bool))


ISCLOSE = Op("isclose", _infer_isclose, _isclose, family=Family.ELEMENTWISE, cost=3.0)


def _nan_to_num(xp: ModuleType, x: Array, **replacements: float | None) -> Any:
    return xp.nan_to_num(x, copy=True, **replacements)


def _infer_nan_to_num(
    x: Spec | Scalar, *, nan: float, posinf: float | None, neginf: float | None
) -> Spec:
    return Spec(shape_of(x), trial(_nan_to_num, x, nan=nan, posinf=posinf, neginf=neginf))


NAN_TO_NUM = Op("nan_to_num", _infer_nan_to_num, _nan_to_num, family=Family.ELEMENTWISE, cost=3.0)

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
    dtype = trial(_pad, x, *values, widths=narrow, **options)
    lengths = (length + sum(pair) for length, pair in zip(x.shape, widths, strict=True))
    return allocatable(tuple(lengths), dtype)


PAD = Op("pad", _infer_pad, _pad, cost=1.0)


def _interp_shape(x: Spec, points: Spec, values: Spec, **_: object) -> Shape:
    if points.shape != values.shape:
        raise ValueError(f"interp has {points.size} points but {values.size} values")
    return x.shape


INTERP = probed_op(
    "interp",
    lambda xp, x, points, values, *, left, right, period: xp.interp(
        x, points, values, left, right, period
    ),
    _interp_shape,
    40.0,
)


def _convolution_shape(a: Spec, v: Spec, *, mode: str) -> Shape:
    short, long = sorted((a.size, v.size))
    lengths = {"full": long + short - 1, "same": long, "valid": long - short + 1}
    if mode not in lengths:
        raise ValueError(f"the mode is 'full', 'same' or 'valid', not {mode!r}")
    return (lengths[mode],)


def _convolution_ns(a: Spec, v: Spec, *, mode: str) -> float:
    return math.prod(_convolution_shape(a, v, mode=mode)) * (5.0 + 0.3 * min(a.size, v.size))


CONVOLVE = probed_op(
    "convolve",
    lambda xp, a, v, *, mode: xp.convolve(a, v, mode),
    _convolution_shape,
    _convolution_ns,
)
CORRELATE = probed_op(
    "correlate",
    lambda xp, a, v, *, mode: xp.correlate(a, v, mode),
    _convolution_shape,
    _convolution_ns,
)
