"""Ops that compute each element of the result from the same element of their operands."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from afield_core.dtypes import DType
from afield_core.op import (
    CONSTANT,
    Effect,
    Family,
    Gradient,
    NotDifferentiable,
    Op,
    Recorded,
    ZeroD,
)
from afield_core.ops.rules.chain_rule import (
    WRITES,
    by_both,
    by_operands,
    by_result,
    floating,
    is_operand,
    one_for_zero,
    operand_or,
    over,
    unchanged,
)
from afield_core.ops.rules.inference import (
    allocatable,
    broadcast,
    probe_dtype,
    require_writable,
    shape_of,
)
from afield_core.ops.rules.scaling import cosine, difference, vanishing
from afield_core.spec import Array, Scalar, Spec


def elementwise(
    name: str,
    kernel: Callable[..., Any],
    cost: float = 1.5,
    ufunc: str | None = None,
    gradient: Gradient | None = None,
    **fields: Any,
) -> Op:
    """An op whose dtype and errors are those that its kernel gives on tiny operands."""

    def infer(*operands: Spec | Scalar, **attributes: Any) -> Spec:
        dtype = probe_dtype(kernel, *operands, **attributes)
        return allocatable(broadcast(*map(shape_of, operands)), dtype)

    fields |= {"gradient": gradient, "ufunc": ufunc, "cost": cost}
    return Op(name, infer, kernel, family=Family.ELEMENTWISE, **fields)


# The arities are fixed because a ufunc would take one more operand as the array to write to.
def unary(name: str, gradient: Gradient, cost: float = 1.5) -> Op:
    return elementwise(name, lambda xp, x: getattr(xp, name)(x), cost, name, gradient)


def binary(name: str, gradient: Gradient, cost: float = 1.5) -> Op:
    return elementwise(name, lambda xp, x1, x2: getattr(xp, name)(x1, x2), cost, name, gradient)


def in_place(op: Op, own_kernel: Callable[..., Any] | None = None) -> Op:
    """The augmented assignment, such as `+=`, of a binary op. By default its ufunc does it."""
    name = op.name
    kernel = own_kernel or (lambda xp, target, other: getattr(xp, name)(target, other, out=target))

    def bind() -> Callable[..., Any]:
        ufunc = getattr(np, name)
        return lambda target, other: ufunc(target, other, out=target)

    def infer(target: Spec, other: Spec | Scalar) -> list[Spec]:
        require_writable(target)
        if isinstance(other, Spec):
            probe_dtype(kernel, Spec((), target.dtype), Spec((), other.dtype))
        else:
            probe_dtype(kernel, target, other)
        shape = broadcast(target.shape, shape_of(other))
        if shape != target.shape:
            raise ValueError(f"a result of shape {shape} does not fit in place in {target.shape}")
        return []

    return Op(
        f"{name}_in_place",
        infer,
        kernel,
        Effect.UPDATE,
        Family.ELEMENTWISE,
        gradient=WRITES,
        cost=op.cost,
        out_of_place=op,
        bind=None if own_kernel else bind,
    )


def _astype(xp: Any, x: Array | Scalar, *, dtype: DType) -> Any:
    return xp.asarray(x).astype(dtype)


def _clip(xp: Any, x: Array, *bounds: Array | Scalar, sides: tuple[str, ...]) -> Any:
    given = dict(zip(sides, bounds, strict=True))
    return xp.clip(x, given.get("min"), given.get("max"))


def _expm1(xp: Any, x: Array | Scalar) -> Any:
    result = xp.expm1(x)
    if result.dtype.kind != "c":
        return result
    # NumPy's complex formula gives NaN at infinities, where the standard follows `exp`.
    ordinary = xp.isfinite(x) & (x != 0)
    return result if ordinary.all() else xp.where(ordinary, result, xp.exp(x) - 1)


def _floor_divide(xp: Any, x1: Array | Scalar, x2: Array | Scalar) -> Any:
    result = xp.floor_divide(x1, x2)
    if result.dtype.kind != "f":
        return result
    # With an infinity the standard prefers the true quotient to NumPy's NaN or -1.
    x1, x2 = xp.asarray(x1, result.dtype), xp.asarray(x2, result.dtype)
    infinite = xp.isinf(x1) | xp.isinf(x2)
    return xp.where(infinite, xp.divide(x1, x2), result) if infinite.any() else result


def _floor_divide_in_place(xp: Any, target: Array, other: Array | Scalar) -> Any:
    if target.dtype.kind != "f":
        return xp.floor_divide(target, other, out=target)
    xp.copyto(target, _floor_divide(xp, target, other))
    return target


def _tanh(xp: Any, x: Array | Scalar) -> Any:
    result = xp.tanh(x)
    if result.dtype.kind != "c":
        return result
    # At an infinite real part C signs the zero as sin(2 * imag), and the standard as imag.
    result, imag = xp.asarray(result), xp.imag(x)
    xp.copysign(result.imag, imag, out=result.imag, where=xp.isinf(xp.real(x)) & xp.isfinite(imag))
    return result


def _round(xp: Any, x: Array | Scalar, *, decimals: int) -> Any:
    rounded = xp.round(x, decimals)
    # Some NumPy releases hand an integer array back as it is.
    return xp.copy(x) if rounded is x else rounded


def _through_tanh(xp: Any, g: Array | Scalar, x: Array | Scalar) -> Any:
    """`g / cosh(x)**2`. From the result, `1 - y * y` would cancel for a large `x`."""
    cosh = xp.cosh(x)
    quotient = g / cosh
    quotient /= cosh
    return quotient


def _tanh_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return at.issue(TANH_GRADIENT, g, operand_or(at, xp.atanh))


def _tanh_second_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    if index == 0:
        return at.issue(TANH_GRADIENT, g, at.operand(1))
    return -2 * g * at.result() * xp.tanh(at.operand(1))


def _both(xp: Any, at: Recorded, g: Any, index: int) -> tuple[Any, Any]:
    """The operand at `index`, and the other one."""
    return floating(xp, at.operand(index), g), floating(xp, at.operand(1 - index), g)


def _logaddexp_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    # Not from the result: beside large operands, what it adds to them is rounded away.
    return g * xp.nn.sigmoid(difference(xp, *_both(xp, at, g, index)))


def _atan_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    radius = xp.hypot(at.operand(0), 1)
    return g / radius / radius


def _atan2_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    own, other = _both(xp, at, g, index)
    return (-g if index else g) * cosine(xp, other, own) / xp.hypot(own, other)


def _multiply_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    other = at.operand(1 - index)
    if not is_operand(at, index, other):
        return g * other
    # The two gradients of `x * x` are equal, so one product serves.
    return None if index else (half := g * other) + half


def _divide_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return (-g * at.result() if index else g) / at.operand(1)


def _pow_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    base, exponent = at.operand(0), at.operand(1)
    if index == 1:
        return g * vanishing(xp, at.result(), xp.log(one_for_zero(xp, floating(xp, base, g))))
    if not isinstance(exponent, int | float):
        exponent = floating(xp, exponent, g)
        # Zero to the power of zero has the slope 0, where the formula gives 0 * inf.
        is_flat = (exponent == 0) & (abs(base) < xp.finfo(g.dtype).smallest_normal)
        return g * vanishing(xp, exponent, base ** xp.where(is_flat, 1, exponent - 1))
    if exponent == 0:
        return None
    return g * (base if exponent == 2 else base ** (exponent - 1)) * exponent


def _winner_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    """Of `maximum` and `minimum`. Operands that tie get half each."""
    own, other = at.operand(index), at.operand(1 - index)
    return xp.where(own == at.result(), xp.where(own == other, 0.5 * g, g), 0)


def _clip_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    """It goes to the first operand that equals the result, so at a bound to `x`."""
    result = at.result()
    for earlier in range(index):
        g = xp.where(result == at.operand(earlier), 0, g)
    return xp.where(result == at.operand(index), g, 0)


def _where_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    if index == 0:
        return None
    return xp.where(at.operand(0), g, 0) if index == 1 else xp.where(at.operand(0), 0, g)


def _of_scalars(op: Op, operation: Callable[..., Any]) -> Op:
    """NumPy's operators have code of their own for scalars, whose last bits are not the ufunc's."""

    def kernel(xp: Any, *operands: Any) -> Any:
        return operation(*(x[()] if isinstance(x, np.ndarray) else x for x in operands))

    unrecorded = NotDifferentiable(f"under a tape, {op.name} stands in its place")
    return elementwise(f"scalar_{op.name}", kernel, 15, gradient=unrecorded)


def _logaddexp2_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return g * xp.nn.sigmoid(difference(xp, *_both(xp, at, g, index)) * math.log(2))


def _fmod_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return g * -xp.round((at.operand(0) - at.result()) / at.operand(1)) if index else g


ABS = unary("abs", by_operands(lambda xp, x: xp.sign(x)))
ACOS = unary("acos", by_operands(lambda xp, x: -1 / xp.sqrt((1 - x) * (1 + x))), cost=8)
ACOSH = unary("acosh", by_result(lambda xp, y: 1 / xp.sinh(y)), cost=12)
ASIN = unary("asin", by_operands(lambda xp, x: 1 / xp.sqrt((1 - x) * (1 + x))), cost=8)
ASINH = unary("asinh", over(lambda xp, x: xp.hypot(x, 1)), cost=12)
ATAN = unary("atan", _atan_gradient, cost=8)
ATANH = unary("atanh", by_operands(lambda xp, x: 1 / ((1 - x) * (1 + x))), cost=12)
CBRT = unary("cbrt", by_result(lambda xp, y: 1 / (3 * y * y)), cost=12)
CONJ = unary("conj", unchanged)
COS = unary("cos", by_operands(lambda xp, x: -xp.sin(x)), cost=12)
COSH = unary("cosh", by_operands(lambda xp, x: xp.sinh(x)), cost=8)
DEG2RAD = unary("deg2rad", lambda xp, at, g, index: g * (math.pi / 180))
EXP = unary("exp", by_result(lambda xp, y: y), cost=5)
EXP2 = unary("exp2", by_result(lambda xp, y: y * math.log(2)), cost=5)
EXPM1 = elementwise("expm1", _expm1, cost=8, gradient=by_operands(lambda xp, x: xp.exp(x)))
FABS = unary("fabs", by_operands(lambda xp, x: xp.sign(x)))
LOG = unary("log", over(lambda xp, x: x), cost=5)
LOG1P = unary("log1p", over(lambda xp, x: 1 + x), cost=8)
LOG2 = unary("log2", lambda xp, at, g, index: g / at.operand(0) / math.log(2), cost=5)
LOG10 = unary("log10", lambda xp, at, g, index: g / math.log(10) / at.operand(0), cost=8)
NEGATIVE = unary("negative", lambda xp, at, g, index: -g)
POSITIVE = unary("positive", unchanged)
RAD2DEG = unary("rad2deg", lambda xp, at, g, index: g * (180 / math.pi))
RECIPROCAL = unary("reciprocal", lambda xp, at, g, index: -g * at.result() * at.result(), cost=2)
SIN = unary("sin", by_operands(lambda xp, x: xp.cos(x)), cost=12)
SINH = unary("sinh", by_operands(lambda xp, x: xp.cosh(x)), cost=8)
SQUARE = unary("square", lambda xp, at, g, index: g * at.operand(0) * 2)
SQRT = unary("sqrt", by_result(lambda xp, y: 0.5 / y), cost=2)
TAN = unary("tan", by_result(lambda xp, y: 1 + y * y), cost=12)
TANH = elementwise("tanh", _tanh, cost=8, gradient=_tanh_gradient)

ADD = binary("add", unchanged)
ATAN2 = binary("atan2", _atan2_gradient, cost=20)
COPYSIGN = binary("copysign", by_both(lambda xp, y, x, _: xp.sign(x) * xp.sign(y), None), cost=2)
DIVIDE = binary("divide", _divide_gradient, cost=2)
FLOAT_POWER = binary("float_power", _pow_gradient, cost=20)
FMAX = binary("fmax", _winner_gradient)
FMIN = binary("fmin", _winner_gradient)
FMOD = binary("fmod", _fmod_gradient, cost=15)
HEAVISIDE = binary(
    "heaviside", lambda xp, at, g, index: xp.where(at.operand(0) == 0, g, 0) if index else None
)
HYPOT = binary("hypot", lambda xp, at, g, index: g * cosine(xp, *_both(xp, at, g, index)), cost=15)
LDEXP = binary("ldexp", lambda xp, at, g, index: xp.ldexp(g, at.operand(1)), cost=5)
LOGADDEXP = binary("logaddexp", _logaddexp_gradient, cost=30)
LOGADDEXP2 = binary("logaddexp2", _logaddexp2_gradient, cost=30)
MAXIMUM = binary("maximum", _winner_gradient)
MINIMUM = binary("minimum", _winner_gradient)
MULTIPLY = binary("multiply", _multiply_gradient)
NEXTAFTER = binary("nextafter", lambda xp, at, g, index: None if index else g, cost=8)
POW = binary("pow", _pow_gradient, cost=15)
REMAINDER = binary(
    "remainder", by_operands(lambda xp, x1, x2: 1, lambda xp, x1, x2: -(x1 // x2)), cost=15
)
SUBTRACT = binary("subtract", lambda xp, at, g, index: -g if index else g)

# These give booleans or integers, or change only in steps, so a tape passes them by.
BITWISE_COUNT = unary("bitwise_count", CONSTANT)
BITWISE_INVERT = unary("bitwise_invert", CONSTANT)
CEIL = unary("ceil", CONSTANT)
FLOOR = unary("floor", CONSTANT)
ISFINITE = unary("isfinite", CONSTANT)
ISINF = unary("isinf", CONSTANT)
ISNAN = unary("isnan", CONSTANT)
LOGICAL_NOT = unary("logical_not", CONSTANT)
RINT = unary("rint", CONSTANT)
SIGN = unary("sign", CONSTANT, cost=2)
SIGNBIT = unary("signbit", CONSTANT)
SPACING = unary("spacing", CONSTANT, cost=8)
TRUNC = unary("trunc", CONSTANT)

BITWISE_AND = binary("bitwise_and", CONSTANT)
BITWISE_LEFT_SHIFT = binary("bitwise_left_shift", CONSTANT)
BITWISE_OR = binary("bitwise_or", CONSTANT)
BITWISE_RIGHT_SHIFT = binary("bitwise_right_shift", CONSTANT)
BITWISE_XOR = binary("bitwise_xor", CONSTANT)
EQUAL = binary("equal", CONSTANT)
FLOOR_DIVIDE = elementwise("floor_divide", _floor_divide, cost=15, gradient=CONSTANT)
GCD = binary("gcd", CONSTANT, cost=60)
GREATER = binary("greater", CONSTANT)
GREATER_EQUAL = binary("greater_equal", CONSTANT)
LCM = binary("lcm", CONSTANT, cost=60)
LESS = binary("less", CONSTANT)
LESS_EQUAL = binary("less_equal", CONSTANT)
LOGICAL_AND = binary("logical_and", CONSTANT)
LOGICAL_OR = binary("logical_or", CONSTANT)
LOGICAL_XOR = binary("logical_xor", CONSTANT)
NOT_EQUAL = binary("not_equal", CONSTANT)

SCALAR_ABS = _of_scalars(ABS, operator.abs)
SCALAR_MULTIPLY = _of_scalars(MULTIPLY, operator.mul)
SCALAR_POW = _of_scalars(POW, operator.pow)

ADD_IN_PLACE = in_place(ADD)
SUBTRACT_IN_PLACE = in_place(SUBTRACT)
MULTIPLY_IN_PLACE = in_place(MULTIPLY)
DIVIDE_IN_PLACE = in_place(DIVIDE)
FLOOR_DIVIDE_IN_PLACE = in_place(FLOOR_DIVIDE, _floor_divide_in_place)
REMAINDER_IN_PLACE = in_place(REMAINDER)
POW_IN_PLACE = in_place(POW)
BITWISE_AND_IN_PLACE = in_place(BITWISE_AND)
BITWISE_OR_IN_PLACE = in_place(BITWISE_OR)
BITWISE_XOR_IN_PLACE = in_place(BITWISE_XOR)
BITWISE_LEFT_SHIFT_IN_PLACE = in_place(BITWISE_LEFT_SHIFT)
BITWISE_RIGHT_SHIFT_IN_PLACE = in_place(BITWISE_RIGHT_SHIFT)

ASTYPE = elementwise("astype", _astype, gradient=unchanged, zero_d=ZeroD.LIKE_OPERAND)
CLIP = elementwise("clip", _clip, cost=2, gradient=_clip_gradient)
COPY = elementwise(
    "copy",
    lambda xp, x, *, order: xp.copy(x, order=order),
    gradient=unchanged,
    zero_d=ZeroD.LIKE_OPERAND,
)
ROUND = elementwise("round", _round, cost=3, gradient=CONSTANT)
WHERE = elementwise(
    "where",
    lambda xp, condition, x1, x2: xp.where(condition, x1, x2),
    cost=4,
    gradient=_where_gradient,
    zero_d=ZeroD.ARRAY,
)
# One op in place of several, since a training step pays for each.
TANH_GRADIENT = elementwise("tanh_gradient", _through_tanh, cost=8, gradient=_tanh_second_gradient)
