"""Elementwise functions. Operands broadcast, and Python scalars take the tensor's precision."""

from __future__ import annotations

from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply, as_tensor
from afield._dispatch.arguments import integer
from afield._standard.families import binary, unary
from afield_core.ops import elementwise as ops
from afield_core.ops.views import IMAG, REAL

__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "ceil",
    "clip",
    "conj",
    "copysign",
    "cos",
    "cosh",
    "divide",
    "equal",
    "exp",
    "expm1",
    "floor",
    "floor_divide",
    "greater",
    "greater_equal",
    "hypot",
    "imag",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "nextafter",
    "not_equal",
    "positive",
    "pow",
    "real",
    "reciprocal",
    "remainder",
    "round",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "subtract",
    "tan",
    "tanh",
    "trunc",
]

abs = unary(ops.ABS, "The absolute value of each element.")
acos = unary(ops.ACOS, "The inverse cosine of each element.")
acosh = unary(ops.ACOSH, "The inverse hyperbolic cosine of each element.")
asin = unary(ops.ASIN, "The inverse sine of each element.")
asinh = unary(ops.ASINH, "The inverse hyperbolic sine of each element.")
atan = unary(ops.ATAN, "The inverse tangent of each element.")
atanh = unary(ops.ATANH, "The inverse hyperbolic tangent of each element.")
bitwise_invert = unary(ops.BITWISE_INVERT, "Each element with all of its bits flipped.")
ceil = unary(ops.CEIL, "Each element rounded up to a whole number.")
conj = unary(ops.CONJ, "The complex conjugate of each element.")
cos = unary(ops.COS, "The cosine of each element.")
cosh = unary(ops.COSH, "The hyperbolic cosine of each element.")
exp = unary(ops.EXP, "e to the power of each element.")
expm1 = unary(ops.EXPM1, "`exp(x) - 1`, accurate near zero.")
floor = unary(ops.FLOOR, "Each element rounded down to a whole number.")
isfinite = unary(ops.ISFINITE, "True where an element is neither infinite nor NaN.")
isinf = unary(ops.ISINF, "True where an element is infinite.")
isnan = unary(ops.ISNAN, "True where an element is NaN.")
log = unary(ops.LOG, "The natural logarithm of each element.")
log10 = unary(ops.LOG10, "The base-10 logarithm of each element.")
log1p = unary(ops.LOG1P, "`log(1 + x)`, accurate near zero.")
log2 = unary(ops.LOG2, "The base-2 logarithm of each element.")
logical_not = unary(ops.LOGICAL_NOT, "True where an element is zero.")
negative = unary(ops.NEGATIVE, "`-x`.")
positive = unary(ops.POSITIVE, "`+x`, as a new tensor.")
reciprocal = unary(ops.RECIPROCAL, "`1 / x`, in the dtype of `x`.")
sign = unary(ops.SIGN, "-1, 0 or 1 by the sign of each element; `x / abs(x)` for a complex one.")
signbit = unary(ops.SIGNBIT, "True where the sign bit is set, as it is in -0.0.")
sin = unary(ops.SIN, "The sine of each element.")
sinh = unary(ops.SINH, "The hyperbolic sine of each element.")
sqrt = unary(ops.SQRT, "The principal square root of each element.")
square = unary(ops.SQUARE, "`x * x`.")
tan = unary(ops.TAN, "The tangent of each element.")
tanh = unary(ops.TANH, "The hyperbolic tangent of each element.")
trunc = unary(ops.TRUNC, "Each element rounded towards zero.")

add = binary(ops.ADD, "`x1 + x2`.")
atan2 = binary(ops.ATAN2, "The angle of the point with y = `x1` and x = `x2`, from -pi to pi.")
bitwise_and = binary(ops.BITWISE_AND, "`x1 & x2`.")
bitwise_left_shift = binary(ops.BITWISE_LEFT_SHIFT, "`x1 << x2`.")
bitwise_or = binary(ops.BITWISE_OR, "`x1 | x2`.")
bitwise_right_shift = binary(ops.BITWISE_RIGHT_SHIFT, "`x1 >> x2`.")
bitwise_xor = binary(ops.BITWISE_XOR, "`x1 ^ x2`.")
copysign = binary(ops.COPYSIGN, "The magnitude of `x1` with the sign of `x2`.")
divide = binary(ops.DIVIDE, "`x1 / x2`.")
equal = binary(ops.EQUAL, "`x1 == x2`.")
floor_divide = binary(ops.FLOOR_DIVIDE, "`x1 // x2`.")
greater = binary(ops.GREATER, "`x1 > x2`.")
greater_equal = binary(ops.GREATER_EQUAL, "`x1 >= x2`.")
hypot = binary(ops.HYPOT, "`sqrt(x1**2 + x2**2)`, without overflow on the way.")
less = binary(ops.LESS, "`x1 < x2`.")
less_equal = binary(ops.LESS_EQUAL, "`x1 <= x2`.")
logaddexp = binary(ops.LOGADDEXP, "`log(exp(x1) + exp(x2))`, without overflow on the way.")
logical_and = binary(ops.LOGICAL_AND, "True where both elements are non-zero.")
logical_or = binary(ops.LOGICAL_OR, "True where either element is non-zero.")
logical_xor = binary(ops.LOGICAL_XOR, "True where exactly one of the elements is non-zero.")
maximum = binary(ops.MAXIMUM, "The larger of each pair of elements; NaN if either is.")
minimum = binary(ops.MINIMUM, "The smaller of each pair of elements; NaN if either is.")
multiply = binary(ops.MULTIPLY, "`x1 * x2`.")
nextafter = binary(ops.NEXTAFTER, "The float that follows `x1` in the direction of `x2`.")
not_equal = binary(ops.NOT_EQUAL, "`x1 != x2`.")
pow = binary(ops.POW, "`x1 ** x2`.")
remainder = binary(ops.REMAINDER, "`x1 % x2`, which has the sign of `x2`.")
subtract = binary(ops.SUBTRACT, "`x1 - x2`.")


def clip(x: Operand, /, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Each element moved into the range from `min` to `max`. None leaves a side open."""
    bounds = {side: bound for side, bound in (("min", min), ("max", max)) if bound is not None}
    return apply(ops.CLIP, x, *bounds.values(), sides=tuple(bounds))


def imag(x: Operand, /) -> Tensor:
    """A view of the imaginary part of each element."""
    return apply(IMAG, as_tensor(x))


def real(x: Operand, /) -> Tensor:
    """A view of the real part of each element."""
    return apply(REAL, as_tensor(x))


def round(x: Operand, /, decimals: int = 0) -> Tensor:
    """Each element rounded to `decimals` places, with ties going to the even neighbour."""
    return apply(ops.ROUND, x, decimals=integer(decimals))
