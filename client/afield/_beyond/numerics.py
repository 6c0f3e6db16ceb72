"""NumPy's other numerical functions, such as `isclose`, `interp` and `convolve`."""

from __future__ import annotations

from typing import Literal, TypeAlias

from afield import _standard as xp
from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply
from afield._dispatch.arguments import number
from afield_core.ops import numerics as ops

__all__ = ["allclose", "array_equal", "convolve", "correlate", "interp", "isclose", "nan_to_num"]

Mode: TypeAlias = Literal["full", "same", "valid"]


def isclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Where `abs(a - b) <= atol + rtol * abs(b)`."""
    return apply(ops.ISCLOSE, a, b, rtol, atol, equal_nan=bool(equal_nan))


def allclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere. It reads one value."""
    return bool(xp.all(isclose(a, b, rtol, atol, equal_nan)))


def array_equal(a1: Operand, a2: Operand, equal_nan: bool = False) -> bool:
    """Whether the shapes and all elements are equal. It reads at most one value."""
    a1, a2 = xp.asarray(a1), xp.asarray(a2)
    if a1.shape != a2.shape:
        return False
    return bool(xp.all((a1 == a2) | (xp.isnan(a1) & xp.isnan(a2)) if equal_nan else a1 == a2))


def nan_to_num(
    x: Operand,
    copy: bool = True,
    nan: float = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Tensor:
    """Replaces NaN, and the infinities by default with the dtype's extremes."""
    target = None if copy else xp.asarray(x, copy=False)
    finite = apply(ops.NAN_TO_NUM, x, nan=number(nan), posinf=number(posinf), neginf=number(neginf))
    if target is None or target._placed.is_scalar:
        return finite
    target[...] = finite
    return target if target.ndim else finite


def interp(
    x: Operand,
    xp: Operand,
    fp: Operand,
    left: complex | None = None,
    right: complex | None = None,
    period: float | None = None,
) -> Tensor:
    """The line through the points `(xp, fp)`, where `xp` rises, at each `x`."""
    return apply(
        ops.INTERP, x, xp, fp, left=number(left), right=number(right), period=number(period)
    )


def convolve(a: Operand, v: Operand, mode: Mode = "full") -> Tensor:
    """The convolution of two vectors."""
    return apply(ops.CONVOLVE, a, v, mode=mode)


def correlate(a: Operand, v: Operand, mode: Mode = "valid") -> Tensor:
    """The cross-correlation of two vectors."""
    return apply(ops.CORRELATE, a, v, mode=mode)
