"""NumPy's numerical functions that are a formula of other ops, and so have gradients.

Each takes its steps in the order that gives NumPy's last bits.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from afield import _standard as xp
from afield._array.tensor import Operand, Tensor
from afield._beyond import shapes, statistics
from afield._dispatch import as_tensor
from afield._dispatch.arguments import integer
from afield._numpy import creation
from afield_core.ops.rules.chain_rule import along

__all__ = [
    "angle", "cov", "ediff1d", "fix", "gradient", "iscomplex", "isneginf", "isposinf", "isreal",
    "polyadd", "polyder", "polyint", "polysub", "polyval", "real_if_close", "sinc", "trapezoid",
    "vander",
]  # fmt: skip


def angle(z: Operand, deg: bool = False) -> Tensor:
    """The argument of each complex number, in radians or degrees."""
    z = as_tensor(z)
    radians = xp.atan2(z.imag, z.real) if z.dtype.kind == "c" else xp.atan2(0, z)
    return radians * (180 / math.pi) if deg else radians


def cov(
    m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None,
    fweights: Any = None, aweights: Any = None, *, dtype: Any = None,
) -> Any:  # fmt: skip
    """With weights or a dtype, for a spread `m`, which NumPy's own function would gather."""
    if not getattr(m, "_is_spread", False) or np.dtype(dtype).kind not in "fc":
        return NotImplemented
    x = statistics.observed(m, y, rowvar, dtype)
    f, a = (xp.asarray(1 if w is None else w, float, device=x.device) for w in (fweights, aweights))
    is_fit = all(w is None or np.shape(w) == x.shape[1:] for w in (fweights, aweights))
    if not is_fit or xp.any((f < 0) | (a < 0) | (f != xp.round(f))):
        # It has the error for them.
        return NotImplemented
    weights = xp.broadcast_to(f * a, x.shape[1:])
    total, less = weights.sum(), int(not bias) if ddof is None else ddof
    centred = x - xp.astype(statistics.average(x, 1, weights, keepdims=True), x.dtype)
    freedom = total - (less if aweights is None else less * (weights * a).sum() / total)
    products = centred @ (centred * weights).T.conj()
    is_weighted = fweights is not None or aweights is not None
    matrix = products / xp.maximum(freedom, 0)
    return xp.astype(matrix, products.dtype if is_weighted else x.dtype).squeeze()


def fix(x: Operand) -> Tensor:
    """Each element rounded towards zero."""
    return xp.trunc(x)


def iscomplex(x: Operand) -> Tensor:
    """True where the imaginary part is not zero."""
    return xp.imag(x) != 0


def isreal(x: Operand) -> Tensor:
    """True where the imaginary part is zero."""
    return xp.imag(x) == 0


def isposinf(x: Operand) -> Tensor:
    """True where an element is plus infinity."""
    return xp.isinf(x) & ~xp.signbit(x)


def isneginf(x: Operand) -> Tensor:
    """True where an element is minus infinity."""
    return xp.isinf(x) & xp.signbit(x)


def real_if_close(a: Operand, tol: float = 100) -> Tensor:
    """The real parts, if the imaginary ones are all tiny. For complex numbers it waits."""
    a = xp.asarray(a)
    if a.dtype.kind != "c":
        return a
    return a.real if (abs(a.imag) < (np.finfo(a.dtype).eps * tol if tol > 1 else tol)).all() else a


def sinc(x: Operand) -> Tensor:
    """`sin(pi * x) / (pi * x)`, and 1 at zero."""
    turned = math.pi * as_tensor(x)
    turned = xp.where(turned == 0, np.finfo(turned.dtype).eps, turned)
    return xp.sin(turned) / turned


def ediff1d(ary: Operand, to_end: Any = None, to_begin: Any = None) -> Tensor:
    """The differences of neighbours in the flattened tensor, between any values given."""
    flat = shapes.ravel(ary)
    begin, end = (
        [] if x is None else [shapes.ravel(x).astype(flat.dtype, casting="same_kind")]
        for x in (to_begin, to_end)
    )
    return xp.concat([*begin, flat[1:] - flat[:-1], *end])


def trapezoid(y: Operand, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    """The integral along `axis` by the trapezoidal rule, at the points `x` or `dx` apart."""
    y = xp.asarray(y)
    axis = range(y.ndim)[axis]
    if x is not None:
        x = xp.asarray(x)
        dx = (
            creation.on_axis(xp.diff(x), axis, y.ndim)
            if x.ndim == 1
            else xp.diff(x, axis=axis - y.ndim)
        )
    sides = along(y, axis, slice(1, None)) + along(y, axis, slice(-1))
    return xp.sum(dx * sides / 2.0, axis - y.ndim)


def gradient(f: Operand, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    """The slopes along each axis, by central differences, for spacings or coordinates.

    With coordinates in a tensor it waits, since even ones have a formula of their own.
    """
    f = xp.asarray(f)
    f = f.astype(float) if f.dtype.kind in "iu" else f
    axes = normalize_axis_tuple(range(f.ndim) if axis is None else axis, f.ndim)
    if len(varargs) < 2 and not (varargs and np.ndim(varargs[0])):
        varargs = (varargs or (1.0,)) * len(axes)
    if len(varargs) != len(axes):
        raise TypeError(f"gradient has {len(varargs)} spacings for {len(axes)} axes")
    if edge_order > 2 or any(f.shape[each] <= edge_order for each in axes):
        raise ValueError("edge_order is 1 or 2, and each axis needs more elements than that")
    slopes = [_slopes(f, *pair, edge_order) for pair in zip(axes, varargs, strict=True)]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _slopes(f: Tensor, axis: int, spacing: Any, edge_order: int) -> Tensor:
    def part(x: Any, start: int | None, stop: int | None) -> Any:
        return along(x, axis, slice(start, stop))

    if np.ndim(spacing):
        if np.shape(spacing) != (f.shape[axis],):
            raise ValueError(f"axis {axis} needs a number, or {f.shape[axis]} coordinates")
        points = spacing if isinstance(spacing, Tensor) else np.asarray(spacing)
        steps = np.diff(points.astype(float) if points.dtype.kind in "iu" else points)
        is_even = (steps == steps[0]).all()
        spacing = steps[0] if is_even else creation.on_axis(steps, axis, f.ndim)  # type: ignore[arg-type]
    head, tail = (
        [part(f, n, n + 1) for n in range(3)],
        [part(f, n, n + 1 or None) for n in (-3, -2, -1)],
    )
    if not np.ndim(spacing):
        middle = (part(f, 2, None) - part(f, None, -2)) / (2.0 * spacing)
        first_step = last_step = spacing
        first, last = ([k / spacing for k in row] for row in ((-1.5, 2.0, -0.5), (0.5, -2.0, 1.5)))
    else:
        a, b = part(spacing, None, -1), part(spacing, 1, None)
        weights = [-b / (a * (a + b)), (b - a) / (a * b), a / (b * (a + b))]
        middle = _weighed(weights, [part(f, None, -2), part(f, 1, -1), part(f, 2, None)])
        first_step, last_step = part(spacing, None, 1), part(spacing, -1, None)
        a, b = first_step, part(spacing, 1, 2)
        first = [-(2.0 * a + b) / (a * (a + b)), (a + b) / (a * b), -a / (b * (a + b))]
        a, b = part(spacing, -2, -1), last_step
        last = [b / (a * (a + b)), -(b + a) / (a * b), (2.0 * b + a) / (b * (a + b))]
    if edge_order == 1:
        ends = (head[1] - head[0]) / first_step, (tail[2] - tail[1]) / last_step
    else:
        ends = _weighed(first, head), _weighed(last, tail)
    return xp.astype(xp.concat([ends[0], middle, ends[1]], axis), f.dtype, copy=False)


def _weighed(weights: list[Any], values: list[Tensor]) -> Any:
    first, second, third = (value * weight for weight, value in zip(weights, values, strict=True))
    return first + second + third


def polyval(p: Any, x: Operand) -> Tensor:
    """The polynomial with these coefficients, highest first, at each `x`."""
    x = xp.asarray(x)
    value = xp.zeros_like(x)
    for coefficient in np.asarray(p) if isinstance(p, np.ndarray) else xp.asarray(p):
        value = value * x + coefficient
    return value


def _aligned(a1: Operand, a2: Operand) -> list[Tensor]:
    both = shapes.atleast_1d(a1), shapes.atleast_1d(a2)
    length = max(map(len, both))
    return [shapes.pad(x, (length - len(x), 0)) if len(x) < length else x for x in both]


def polyadd(a1: Operand, a2: Operand) -> Tensor:
    """The coefficients of the sum of two polynomials."""
    return xp.add(*_aligned(a1, a2))


def polysub(a1: Operand, a2: Operand) -> Tensor:
    """The coefficients of the difference of two polynomials."""
    return xp.subtract(*_aligned(a1, a2))


def polyder(p: Operand, m: int = 1) -> Tensor:
    """The coefficients of a polynomial's `m`-th derivative."""
    if m < 0:
        raise ValueError(f"the order of a derivative cannot be {m}. Use polyint.")
    p = xp.asarray(p)
    for _ in range(min(int(m), len(p))):
        p = p[:-1] * xp.arange(len(p) - 1, 0, -1, device=p.device)
    return p


def polyint(p: Operand, m: int = 1, k: Any = None) -> Tensor:
    """The coefficients of a polynomial's `m`-th integral, with the constants `k`."""
    constants = shapes.atleast_1d(np.zeros(max(int(m), 1)) if k is None else k)
    if m < 0 or 1 != len(constants) < m:
        raise ValueError(f"an integral of order {m} cannot have {len(constants)} constants")
    p = xp.asarray(p)
    for order in range(int(m)):
        constant = constants[order % len(constants), None]
        p = xp.concat([p / xp.arange(len(p), 0, -1, device=p.device), constant])
    return p


def vander(x: Operand, N: int | None = None, increasing: bool = False) -> Tensor:
    """A matrix whose columns are the powers of a vector, by default falling."""
    x = xp.asarray(x)
    if x.ndim != 1:
        raise ValueError(f"vander needs a vector, not shape {x.shape}")
    count, dtype = len(x) if N is None else integer(N), np.promote_types(x.dtype, int)
    factors = xp.broadcast_to(x.astype(dtype)[:, None], (len(x), count))
    powers = statistics.cumprod(xp.where(xp.arange(count, device=x.device) == 0, 1, factors), 1)
    return powers if increasing else powers[:, ::-1].copy()
