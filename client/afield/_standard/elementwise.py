"""Elementwise functions. Operands broadcast, and Python scalars take the tensor's precision."""

from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply, as_tensor
from afield._dispatch.arguments import integer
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


def abs(x: Operand, /) -> Tensor:
    """The absolute value of each element."""
    return apply(ops.ABS, x)


def acos(x: Operand, /) -> Tensor:
    """The inverse cosine of each element."""
    return apply(ops.ACOS, x)


def acosh(x: Operand, /) -> Tensor:
    """The inverse hyperbolic cosine of each element."""
    return apply(ops.ACOSH, x)


def add(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 + x2`."""
    return apply(ops.ADD, x1, x2)


def asin(x: Operand, /) -> Tensor:
    """The inverse sine of each element."""
    return apply(ops.ASIN, x)


def asinh(x: Operand, /) -> Tensor:
    """The inverse hyperbolic sine of each element."""
    return apply(ops.ASINH, x)


def atan(x: Operand, /) -> Tensor:
    """The inverse tangent of each element."""
    return apply(ops.ATAN, x)


def atan2(x1: Operand, x2: Operand, /) -> Tensor:
    """The angle of the point with y = `x1` and x = `x2`, from -pi to pi."""
    return apply(ops.ATAN2, x1, x2)


def atanh(x: Operand, /) -> Tensor:
    """The inverse hyperbolic tangent of each element."""
    return apply(ops.ATANH, x)


def bitwise_and(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 & x2`."""
    return apply(ops.BITWISE_AND, x1, x2)


def bitwise_invert(x: Operand, /) -> Tensor:
    """Each element with all of its bits flipped."""
    return apply(ops.BITWISE_INVERT, x)


def bitwise_left_shift(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 << x2`."""
    return apply(ops.BITWISE_LEFT_SHIFT, x1, x2)


def bitwise_or(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 | x2`."""
    return apply(ops.BITWISE_OR, x1, x2)


def bitwise_right_shift(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 >> x2`."""
    return apply(ops.BITWISE_RIGHT_SHIFT, x1, x2)


def bitwise_xor(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 ^ x2`."""
    return apply(ops.BITWISE_XOR, x1, x2)


def ceil(x: Operand, /) -> Tensor:
    """Each element rounded up to a whole number."""
    return apply(ops.CEIL, x)


def clip(x: Operand, /, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Each element moved into the range from `min` to `max`. None leaves a side open."""
    bounds = {side: bound for side, bound in (("min", min), ("max", max)) if bound is not None}
    return apply(ops.CLIP, x, *bounds.values(), sides=tuple(bounds))


def conj(x: Operand, /) -> Tensor:
    """The complex conjugate of each element."""
    return apply(ops.CONJ, x)


def copysign(x1: Operand, x2: Operand, /) -> Tensor:
    """The magnitude of `x1` with the sign of `x2`."""
    return apply(ops.COPYSIGN, x1, x2)


def cos(x: Operand, /) -> Tensor:
    """The cosine of each element."""
    return apply(ops.COS, x)


def cosh(x: Operand, /) -> Tensor:
    """The hyperbolic cosine of each element."""
    return apply(ops.COSH, x)


def divide(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 / x2`."""
    return apply(ops.DIVIDE, x1, x2)


def equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 == x2`."""
    return apply(ops.EQUAL, x1, x2)


def exp(x: Operand, /) -> Tensor:
    """e to the power of each element."""
    return apply(ops.EXP, x)


def expm1(x: Operand, /) -> Tensor:
    """`exp(x) - 1`, accurate near zero."""
    return apply(ops.EXPM1, x)


def floor(x: Operand, /) -> Tensor:
    """Each element rounded down to a whole number."""
    return apply(ops.FLOOR, x)


def floor_divide(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 // x2`."""
    return apply(ops.FLOOR_DIVIDE, x1, x2)


def greater(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 > x2`."""
    return apply(ops.GREATER, x1, x2)


def greater_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 >= x2`."""
    return apply(ops.GREATER_EQUAL, x1, x2)


def hypot(x1: Operand, x2: Operand, /) -> Tensor:
    """`sqrt(x1**2 + x2**2)`, without overflow on the way."""
    return apply(ops.HYPOT, x1, x2)


def imag(x: Operand, /) -> Tensor:
    """A view of the imaginary part of each element."""
    return apply(IMAG, as_tensor(x))


def isfinite(x: Operand, /) -> Tensor:
    """True where an element is neither infinite nor NaN."""
    return apply(ops.ISFINITE, x)


def isinf(x: Operand, /) -> Tensor:
    """True where an element is infinite."""
    return apply(ops.ISINF, x)


def isnan(x: Operand, /) -> Tensor:
    """True where an element is NaN."""
    return apply(ops.ISNAN, x)


def less(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 < x2`."""
    return apply(ops.LESS, x1, x2)


def less_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 <= x2`."""
    return apply(ops.LESS_EQUAL, x1, x2)


def log(x: Operand, /) -> Tensor:
    """The natural logarithm of each element."""
    return apply(ops.LOG, x)


def log10(x: Operand, /) -> Tensor:
    """The base-10 logarithm of each element."""
    return apply(ops.LOG10, x)


def log1p(x: Operand, /) -> Tensor:
    """`log(1 + x)`, accurate near zero."""
    return apply(ops.LOG1P, x)


def log2(x: Operand, /) -> Tensor:
    """The base-2 logarithm of each element."""
    return apply(ops.LOG2, x)


def logaddexp(x1: Operand, x2: Operand, /) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow on the way."""
    return apply(ops.LOGADDEXP, x1, x2)


def logical_and(x1: Operand, x2: Operand, /) -> Tensor:
    """True where both elements are non-zero."""
    return apply(ops.LOGICAL_AND, x1, x2)


def logical_not(x: Operand, /) -> Tensor:
    """True where an element is zero."""
    return apply(ops.LOGICAL_NOT, x)


def logical_or(x1: Operand, x2: Operand, /) -> Tensor:
    """True where either element is non-zero."""
    return apply(ops.LOGICAL_OR, x1, x2)


def logical_xor(x1: Operand, x2: Operand, /) -> Tensor:
    """True where exactly one of the elements is non-zero."""
    return apply(ops.LOGICAL_XOR, x1, x2)


def maximum(x1: Operand, x2: Operand, /) -> Tensor:
    """The larger of each pair of elements; NaN if either is."""
    return apply(ops.MAXIMUM, x1, x2)


def minimum(x1: Operand, x2: Operand, /) -> Tensor:
    """The smaller of each pair of elements; NaN if either is."""
    return apply(ops.MINIMUM, x1, x2)


def multiply(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 * x2`."""
    return apply(ops.MULTIPLY, x1, x2)


def negative(x: Operand, /) -> Tensor:
    """`-x`."""
    return apply(ops.NEGATIVE, x)


def nextafter(x1: Operand, x2: Operand, /) -> Tensor:
    """The float that follows `x1` in the direction of `x2`."""
    return apply(ops.NEXTAFTER, x1, x2)


def not_equal(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 != x2`."""
    return apply(ops.NOT_EQUAL, x1, x2)


def positive(x: Operand, /) -> Tensor:
    """`+x`, as a new tensor."""
    return apply(ops.POSITIVE, x)


def pow(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 ** x2`."""
    return apply(ops.POW, x1, x2)


def real(x: Operand, /) -> Tensor:
    """A view of the real part of each element."""
    return apply(REAL, as_tensor(x))


def reciprocal(x: Operand, /) -> Tensor:
    """`1 / x`, in the dtype of `x`."""
    return apply(ops.RECIPROCAL, x)


def remainder(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 % x2`, which has the sign of `x2`."""
    return apply(ops.REMAINDER, x1, x2)


def round(x: Operand, /, decimals: int = 0) -> Tensor:
    """Each element rounded to `decimals` places, with ties going to the even neighbour."""
    return apply(ops.ROUND, x, decimals=integer(decimals))


def sign(x: Operand, /) -> Tensor:
    """-1, 0 or 1 by the sign of each element; `x / abs(x)` for a complex one."""
    return apply(ops.SIGN, x)


def signbit(x: Operand, /) -> Tensor:
    """True where the sign bit is set, as it is in -0.0."""
    return apply(ops.SIGNBIT, x)


def sin(x: Operand, /) -> Tensor:
    """The sine of each element."""
    return apply(ops.SIN, x)


def sinh(x: Operand, /) -> Tensor:
    """The hyperbolic sine of each element."""
    return apply(ops.SINH, x)


def sqrt(x: Operand, /) -> Tensor:
    """The principal square root of each element."""
    return apply(ops.SQRT, x)


def square(x: Operand, /) -> Tensor:
    """`x * x`."""
    return apply(ops.SQUARE, x)


def subtract(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 - x2`."""
    return apply(ops.SUBTRACT, x1, x2)


def tan(x: Operand, /) -> Tensor:
    """The tangent of each element."""
    return apply(ops.TAN, x)


def tanh(x: Operand, /) -> Tensor:
    """The hyperbolic tangent of each element."""
    return apply(ops.TANH, x)


def trunc(x: Operand, /) -> Tensor:
    """Each element rounded towards zero."""
    return apply(ops.TRUNC, x)
