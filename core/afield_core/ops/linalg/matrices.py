"""Inverses, determinants, powers and norms of stacked matrices, and linear systems."""

import math
from types import ModuleType
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from afield_core.op import CONSTANT, DataDependent, NotDifferentiable, Op, Recorded, Spreading
from afield_core.ops.linalg.decompositions import (
    lapack_ns,
    linalg_op,
    square_shape,
    svdvals_gradient,
)
from afield_core.ops.linalg.products import MATMUL
from afield_core.ops.reductions import reduced_shape
from afield_core.ops.rules.chain_rule import one_for_zero, padded_along, shared_among
from afield_core.ops.rules.inference import probe, spec_of
from afield_core.ops.rules.probing import probed_op
from afield_core.ops.rules.scaling import direction, product_of_others
from afield_core.ops.rules.spreading import MATRICES, stacked_labels
from afield_core.ops.rules.widening import DOUBLE
from afield_core.spec import Array, Scalar, Shape, Spec

_CUT_OFF = NotDifferentiable("there is no rule with a cut-off for singular values. Leave it out")


def _inv_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    inverse = at.result().mT
    return -(inverse @ g @ inverse)


def _cofactors(xp: ModuleType, x: Array) -> Any:
    """The gradient of the determinant. Unlike `det(x) * inv(x).mT` it holds for a singular `x`."""
    left, values, right = xp.linalg.svd(x)
    sign = xp.sign(xp.linalg.det(left) * xp.linalg.det(right))
    others = product_of_others(xp, values)[..., None, :]
    return xp.astype(sign[..., None, None] * (left * others) @ right, left.dtype)


def _det_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return g[..., None, None] * at.issue(COFACTORS, at.operand(0))


def _cofactors_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    cofactors, inverse = at.result(), xp.linalg.inv(at.operand(0)).mT
    overlap = xp.sum(g * cofactors, axis=(-2, -1), keepdims=True)
    return overlap * inverse - cofactors @ g.mT @ inverse


def _slogdet_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return None if g[1] is None else g[1][..., None, None] * xp.linalg.inv(at.operand(0)).mT


INV = linalg_op("inv", square_shape, 0.1, _inv_gradient, checked=True)
DET = linalg_op("det", lambda x: square_shape(x)[:-2], 0.02, _det_gradient)
COFACTORS = probed_op(
    "cofactors",
    _cofactors,
    square_shape,
    lapack_ns(0.55),
    gradient=_cofactors_gradient,
    spreading=MATRICES,
)
SLOGDET = linalg_op("slogdet", lambda x: [square_shape(x)[:-2]] * 2, 0.02, _slogdet_gradient)


def _pinv(xp: ModuleType, x: Array, rtol: Array | Scalar | None = None) -> Any:
    x = xp.asarray(x)
    # With `rtol=None` NumPy asks for the epsilon of the dtype, which an integer lacks.
    return xp.linalg.pinv(x if x.dtype.kind in "fc" else xp.astype(x, xp.float64), rtol=rtol)


def _pinv_shape(x: Spec, rtol: Spec | None = None) -> Shape:
    *stack, rows, columns = x.shape
    if rtol is not None:
        np.broadcast_to(rtol.stand_in(), stack)
    return (*stack, columns, rows)


def _through_pinv(xp: Any, x: Any, inverse: Any, g: Any) -> Any:
    """For changes that keep the rank."""
    if not x.size:
        return x
    # In this unit, products of the inverse with itself stay in range.
    unit = one_for_zero(xp, xp.max(abs(xp.stop_gradient(inverse)), axis=(-2, -1), keepdims=True))
    x, inverse, g = x * unit, inverse / unit, g * unit
    tall, wide = g.mT @ (inverse @ inverse.mT), (inverse.mT @ inverse) @ g.mT
    outside = tall - x @ (inverse @ tall) + wide - (wide @ inverse) @ x
    return (outside - inverse.mT @ g @ inverse.mT) * unit


def _pinv_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    # NumPy's default one only takes rounding errors for zeros, as the standard's does.
    cuts = at.count > 1 and not (type(rtol := at.operand(1)) is float and rtol <= 1e-15)
    return _CUT_OFF if cuts else _through_pinv(xp, at.operand(0), at.result(), g)


PINV = probed_op(
    "pinv", _pinv, _pinv_shape, lapack_ns(0.55), gradient=_pinv_gradient, spreading=MATRICES
)


def _matrix_rank(xp: ModuleType, x: Array, rtol: Array | Scalar | None = None) -> Any:
    return xp.asarray(xp.linalg.matrix_rank(x, rtol=rtol))


def _rank_shape(x: Spec, rtol: Spec | None = None) -> Shape:
    if rtol is None or x.ndim < 2:
        return x.shape[:-2]
    return np.broadcast_shapes(x.shape[:-2], rtol.shape)


MATRIX_RANK = probed_op(
    "matrix_rank", _matrix_rank, _rank_shape, lapack_ns(0.2), gradient=CONSTANT, spreading=MATRICES
)


def _matrix_power(xp: ModuleType, x: Array, *, n: int) -> Any:
    power = xp.linalg.matrix_power(x, n)
    return xp.copy(power) if power is x else power


def _matrix_power_ns(x: Spec, *, n: int) -> float:
    return 2 * n.bit_length() * MATMUL.estimate_ns((x, x), {}, x)


def _matrix_power_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    """The power of [[x, g], [0, x]] holds the derivative in its upper right block."""
    x, side = at.operand(0).mT, g.shape[-1]
    top, bottom = xp.concat([x, g], axis=-1), padded_along(xp, x, -1, side, 0)
    power = xp.linalg.matrix_power(xp.concat([top, bottom], axis=-2), at.attributes["n"])
    return power[..., :side, side:]


MATRIX_POWER = probed_op(
    "matrix_power",
    _matrix_power,
    square_shape,
    _matrix_power_ns,
    gradient=_matrix_power_gradient,
    spreading=MATRICES,
)


def _matrix_norm_ns(x: Spec, *, keepdims: bool, ord: float | str) -> float:
    return lapack_ns(0.2)(x) if ord in (2, -2, "nuc") else 3.0 * x.size


def _matrix_norm_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    x, order = at.operand(0), at.attributes["ord"]
    g = xp.reshape(g, (*x.shape[:-2], 1, 1))
    if order in (None, "fro", "f"):
        return g * direction(xp, x, (-2, -1))
    if order == "nuc":
        return svdvals_gradient(xp, at, g[..., 0], index)
    extreme = xp.max if order > 0 else xp.min
    if abs(order) == 2:
        values = xp.linalg.svdvals(x)
        winners = values == extreme(values, axis=-1, keepdims=True)
        return svdvals_gradient(xp, at, shared_among(xp, winners, g[..., 0], (-1,)), index)
    sums = xp.sum(abs(x), axis=-2 if abs(order) == 1 else -1, dtype=DOUBLE, keepdims=True)
    winners = sums == extreme(sums, axis=(-2, -1), keepdims=True)
    return xp.sign(x) * shared_among(xp, winners, g, (-2, -1))


MATRIX_NORM = probed_op(
    "matrix_norm",
    lambda xp, x, *, keepdims, ord: xp.linalg.matrix_norm(x, keepdims=keepdims, ord=ord),
    lambda x, *, keepdims, ord: reduced_shape(x.shape, (-2, -1), keepdims),
    _matrix_norm_ns,
    gradient=_matrix_norm_gradient,
    spreading=Spreading(MATRICES.labels, "matrix_norm"),
)


def _solution_shape(a: Spec, b: Spec) -> Shape:
    if square_shape(a)[-1] != b.shape[-2:][0]:
        raise ValueError(f"solve cannot match matrices of shape {a.shape} with shape {b.shape}")
    return np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:]


def _solve_ns(a: Spec, b: Spec) -> float:
    solution = _solution_shape(a, b)
    # A matrix that is broadcast is factored anew for each right-hand side.
    factored = Spec(solution[: -min(b.ndim, 2)] + a.shape[-2:], a.dtype)
    return lapack_ns(0.02)(factored) + 0.08 * math.prod(solution) * a.shape[-1]


def _solve_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    is_vector = len(at.shape(1)) == 1
    pulled = xp.linalg.solve(at.operand(0).mT, g[..., None] if is_vector else g)
    if index == 1:
        return pulled[..., 0] if is_vector else pulled
    return -pulled @ (at.result()[..., None, :] if is_vector else at.result().mT)


SOLVE = probed_op(
    "solve",
    lambda xp, a, b: xp.linalg.solve(a, b),
    _solution_shape,
    _solve_ns,
    checked=True,
    gradient=_solve_gradient,
    spreading=Spreading(stacked_labels(2, 2)),
)


def _lstsq(xp: ModuleType, a: Array, b: Array, rcond: Array | Scalar | None = None) -> Any:
    return [xp.asarray(part) for part in xp.linalg.lstsq(a, b, rcond=rcond)]


def _infer_lstsq(a: Spec, b: Spec, *rcond: Spec | Scalar) -> DataDependent:
    probe(_lstsq, a, b, *rcond)
    if a.shape[0] != b.shape[0]:
        raise LinAlgError(f"lstsq needs as many rows in {b.shape} as in {a.shape}")
    if any(spec_of(cutoff).ndim for cutoff in rcond):
        raise ValueError("lstsq's rcond must be a scalar")
    # There are residuals only if the rank turns out to be full.
    return DataDependent(4)


def _lstsq_ns(a: Spec, b: Spec, *_: object) -> float:
    return lapack_ns(0.3)(a) + 0.1 * b.size * a.shape[1]


def _lstsq_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    if at.count > 2:
        return _CUT_OFF
    g_solution, g_residuals, _, g_values = g
    a, b, solution = at.operand(0), at.operand(1), at.result()
    if b.ndim == 1:
        b, solution = b[:, None], solution[:, None]
    parts = []
    if g_solution is not None:
        g_solution, inverse = xp.reshape(g_solution, solution.shape), xp.linalg.pinv(a)
        parts.append(
            inverse.mT @ g_solution if index else _through_pinv(xp, a, inverse, g_solution @ b.mT)
        )
    if g_residuals is not None and g_residuals.size:
        misfit = 2 * g_residuals * (b - a @ solution)
        parts.append(misfit if index else -misfit @ solution.mT)
    if g_values is not None and index == 0:
        parts.append(svdvals_gradient(xp, at, g_values, index))
    return xp.reshape(sum(parts), at.shape(index)) if parts else None


LSTSQ = Op(
    "lstsq",
    _infer_lstsq,
    _lstsq,
    cost=_lstsq_ns,
    gradient=_lstsq_gradient,
    spreading=Spreading(rule="lstsq"),
)
