"""Ops that compute each element of the result from the same element of their operands."""

from collections.abc import Callable
from typing import Any

from afield_core.dtypes import DType
from afield_core.op import Effect, Family, Op
from afield_core.ops.inference import allocatable, broadcast, require_writable, shape_of, trial
from afield_core.spec import Array, Scalar, Spec


def elementwise(
    name: str, kernel: Callable[..., Any], cost: float = 1.5, ufunc: str | None = None
) -> Op:
    """An op whose dtype and errors are those that its kernel gives on tiny operands."""

    def infer(*operands: Spec | Scalar, **attributes: Any) -> Spec:
        dtype = trial(kernel, *operands, **attributes)
        return allocatable(broadcast(*map(shape_of, operands)), dtype)

    return Op(name, infer, kernel, family=Family.ELEMENTWISE, ufunc=ufunc, cost=cost)


# The arities are fixed because a ufunc would take one more operand as the array to write to.
def unary(name: str, cost: float = 1.5) -> Op:
    return elementwise(name, lambda xp, x: getattr(xp, name)(x), cost, ufunc=name)


def binary(name: str, cost: float = 1.5) -> Op:
    return elementwise(name, lambda xp, x1, x2: getattr(xp, name)(x1, x2), cost, ufunc=name)


def in_place(op: Op, own_kernel: Callable[..., Any] | None = None) -> Op:
    """The augmented assignment, such as `+=`, of a binary op. By default its ufunc does it."""
    name = op.name
    kernel = own_kernel or (lambda xp, target, other: getattr(xp, name)(target, other, out=target))

    def infer(target: Spec, other: Spec | Scalar) -> list[Spec]:
        require_writable(target)
        if isinstance(other, Spec):
            trial(kernel, Spec((), target.dtype), Spec((), other.dtype))
        else:
            trial(kernel, target, other)
        shape = broadcast(target.shape, shape_of(other))
        if shape != target.shape:
            raise ValueError(f"a result of shape {shape} does not fit in place in {target.shape}")
        return []

    return Op(f"{name}_in_place", infer, kernel, Effect.UPDATE, Family.ELEMENTWISE, cost=op.cost)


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


ABS = unary("abs")
ACOS = unary("acos", cost=8)
ACOSH = unary("acosh", cost=12)
ASIN = unary("asin", cost=8)
ASINH = unary("asinh", cost=12)
ATAN = unary("atan", cost=8)
ATANH = unary("atanh", cost=12)
BITWISE_INVERT = unary("bitwise_invert")
CEIL = unary("ceil")
CONJ = unary("conj")
COS = unary("cos", cost=12)
COSH = unary("cosh", cost=8)
EXP = unary("exp", cost=5)
EXPM1 = elementwise("expm1", _expm1, cost=8)
FLOOR = unary("floor")
ISFINITE = unary("isfinite")
ISINF = unary("isinf")
ISNAN = unary("isnan")
LOG = unary("log", cost=5)
LOG1P = unary("log1p", cost=8)
LOG2 = unary("log2", cost=5)
LOG10 = unary("log10", cost=8)
LOGICAL_NOT = unary("logical_not")
NEGATIVE = unary("negative")
POSITIVE = unary("positive")
RECIPROCAL = unary("reciprocal", cost=2)
SIGN = unary("sign", cost=2)
SIGNBIT = unary("signbit")
SIN = unary("sin", cost=12)
SINH = unary("sinh", cost=8)
SQUARE = unary("square")
SQRT = unary("sqrt", cost=2)
TAN = unary("tan", cost=12)
TANH = elementwise("tanh", _tanh, cost=8)
TRUNC = unary("trunc")

ADD = binary("add")
ATAN2 = binary("atan2", cost=20)
BITWISE_AND = binary("bitwise_and")
BITWISE_LEFT_SHIFT = binary("bitwise_left_shift")
BITWISE_OR = binary("bitwise_or")
BITWISE_RIGHT_SHIFT = binary("bitwise_right_shift")
BITWISE_XOR = binary("bitwise_xor")
COPYSIGN = binary("copysign", cost=2)
DIVIDE = binary("divide", cost=2)
EQUAL = binary("equal")
FLOOR_DIVIDE = elementwise("floor_divide", _floor_divide, cost=15)
GREATER = binary("greater")
GREATER_EQUAL = binary("greater_equal")
HYPOT = binary("hypot", cost=15)
LESS = binary("less")
LESS_EQUAL = binary("less_equal")
LOGADDEXP = binary("logaddexp", cost=30)
LOGICAL_AND = binary("logical_and")
LOGICAL_OR = binary("logical_or")
LOGICAL_XOR = binary("logical_xor")
MAXIMUM = binary("maximum")
MINIMUM = binary("minimum")
MULTIPLY = binary("multiply")
NEXTAFTER = binary("nextafter", cost=8)
NOT_EQUAL = binary("not_equal")
POW = binary("pow", cost=15)
REMAINDER = binary("remainder", cost=15)
SUBTRACT = binary("subtract")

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

ASTYPE = elementwise("astype", _astype)
CLIP = elementwise("clip", _clip, cost=2)
COPY = elementwise("copy", lambda xp, x, *, order: xp.copy(x, order=order))
ROUND = elementwise("round", _round, cost=3)
WHERE = elementwise("where", lambda xp, condition, x1, x2: xp.where(condition, x1, x2), cost=4)
