"""Decompositions of stacked matrices, and what is computed from them."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from afield_core.op import (
    CONSTANT,
    DataDependent,
    NotDifferentiable,
    Op,
    Recorded,
)
from afield_core.ops.chain_rule import (
    one_for_zero,
    padded_along,
    shared_among,
)
from afield_core.ops.inference import spec_of
from afield_core.ops.linalg import MATMUL
from afield_core.ops.probing import probe, probed_op
from afield_core.ops.reductions import product_of_others, reduced_shape
from afield_core.spec import Array, Scalar, Shape, Spec

_CALL_NS = 500.0
# Small and narrow matrices gain little from blocking, so each element also has a price.
_ELEMENT_NS = 25.0
_COMPLEX = NotDifferentiable("its results are complex. For a symmetric matrix use eigh")
_CUT_OFF = NotDifferentiable("there is no rule with a cut-off for singular values. Leave it out")


def _lapack_ns(cubic_ns: float) -> Callable[..., float]:
    """`cubic_ns` is the time for a real n x n matrix over n³."""

    def total_ns(x: Spec, *_: object, **attributes: object) -> float:
        short, long = sorted((1, 1, *x.shape)[-2:])
        square = attributes.get("full_matrices") or attributes.get("mode") == "complete"
        elements = long * (long if square else short)
        each = _CALL_NS + elements * (_ELEMENT_NS + cubic_ns * short)
        return math.prod(x.shape[:-2]) * each * (3 if x.dtype.kind == "c" else 1)

    return total_ns


def _square(x: Spec, **_: object) -> Shape:
    if x.shape[-1] != x.shape[-2]:
        raise LinAlgError(f"the last two axes must be of equal length, but the shape is {x.shape}")
    return x.shape


def _eigen_shapes(x: Spec) -> list[Shape]:
    return [_square(x)[:-1], x.shape]


def _as_complex(xp: ModuleType, x: Array) -> Any:
    """NumPy gives real eigenvalues where it can, but a dtype must not depend on the values."""
    return xp.asarray(x, dtype=np.promote_types(x.dtype, np.complex64))


def _onto_lower(xp: Any, g: Any) -> Any:
    """The gradient of a symmetric matrix, for an op that reads only its lower triangle."""
    return xp.tril(g) + xp.tril(g.mT, -1)


def _cholesky_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    upper = at.attributes["upper"]
    lower, g = (at.result().mT, g.mT) if upper else (at.result(), g)
    product, inverse = lower.mT @ g, xp.linalg.inv(lower)
    with_half_diagonal = 0.5 * (xp.tril(product) + xp.tril(product, -1))
    total = _onto_lower(xp, inverse.mT @ with_half_diagonal @ inverse)
    return total.mT if upper else total


def _inv_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    inverse = at.result().mT
    return -(inverse @ g @ inverse)


def _cofactors(xp: ModuleType, x: Array) -> Any:
    """The gradient of the determinant. Unlike `det(x) * inv(x).mT` it holds for a singular `x`."""
    left, values, right = xp.linalg.svd(x)
    sign = xp.sign(xp.linalg.det(left) * xp.linalg.det(right))
    return sign[..., None, None] * (left * product_of_others(xp, values)[..., None, :]) @ right


def _det_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return g[..., None, None] * at.issue(COFACTORS, at.operand(0))


def _cofactors_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    cofactors, inverse = at.result(), xp.linalg.inv(at.operand(0)).mT
    overlap = xp.sum(g * cofactors, axis=(-2, -1), keepdims=True)
    return overlap * inverse - cofactors @ g.mT @ inverse


def _slogdet_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return None if g[1] is None else g[1][..., None, None] * xp.linalg.inv(at.operand(0)).mT


def _over_gaps(xp: Any, matrix: Any, values: Any) -> Any:
    """`matrix[i, j] / (values[j] - values[i])`, with zeros on the diagonal."""
    is_diagonal = xp.eye(values.shape[-1], dtype=bool, device=values.device)
    gaps = xp.where(is_diagonal, 1, values[..., None, :] - values[..., None])
    return xp.where(is_diagonal, 0, matrix / gaps)


def _eigh_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    values, vectors = at.result(0), at.result(1)
    total = 0 if g[0] is None else vectors * g[0][..., None, :]
    if g[1] is not None:
        total = total + vectors @ _over_gaps(xp, vectors.mT @ g[1], values)
    return _onto_lower(xp, total @ vectors.mT)


def _eigvalsh_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    _, vectors = xp.linalg.eigh(at.operand(0))
    return _onto_lower(xp, (vectors * g[..., None, :]) @ vectors.mT)


CHOLESKY = probed_op(
    "cholesky",
    lambda xp, x, *, upper: xp.linalg.cholesky(x, upper=upper),
    _square,
    _lapack_ns(0.015),
    checked=True,
    gradient=_cholesky_gradient,
)
INV = probed_op(
    "inv",
    lambda xp, x: xp.linalg.inv(x),
    _square,
    _lapack_ns(0.1),
    checked=True,
    gradient=_inv_gradient,
)
DET = probed_op(
    "det",
    lambda xp, x: xp.linalg.det(x),
    lambda x: _square(x)[:-2],
    _lapack_ns(0.02),
    gradient=_det_gradient,
)
COFACTORS = probed_op(
    "cofactors", _cofactors, _square, _lapack_ns(0.55), gradient=_cofactors_gradient
)
SLOGDET = probed_op(
    "slogdet",
    lambda xp, x: xp.linalg.slogdet(x),
    lambda x: [_square(x)[:-2]] * 2,
    _lapack_ns(0.02),
    gradient=_slogdet_gradient,
)
EIGH = probed_op(
    "eigh", lambda xp, x: xp.linalg.eigh(x), _eigen_shapes, _lapack_ns(0.2), gradient=_eigh_gradient
)
EIGVALSH = probed_op(
    "eigvalsh",
    lambda xp, x: xp.linalg.eigvalsh(x),
    lambda x: _square(x)[:-1],
    _lapack_ns(0.08),
    gradient=_eigvalsh_gradient,
)
EIG = probed_op(
    "eig",
    lambda xp, x: [_as_complex(xp, part) for part in xp.linalg.eig(x)],
    _eigen_shapes,
    _lapack_ns(1.4),
    gradient=_COMPLEX,
)
EIGVALS = probed_op(
    "eigvals",
    lambda xp, x: _as_complex(xp, xp.linalg.eigvals(x)),
    lambda x: _square(x)[:-1],
    _lapack_ns(1.0),
    gradient=_COMPLEX,
)


def _qr_shapes(x: Spec, *, mode: str) -> list[Shape]:
    if mode not in ("reduced", "complete"):
        raise ValueError(f"qr's mode is 'reduced' or 'complete', not {mode!r}")
    *stack, rows, columns = x.shape
    inner = rows if mode == "complete" else min(rows, columns)
    return [(*stack, rows, inner), (*stack, inner, columns)]


def _qr_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    q, r = at.result(0), at.result(1)
    rows, columns = at.shape(0)[-2:]
    if q.shape[-1] > columns:
        return NotDifferentiable("the spare columns of Q are arbitrary. Use mode='reduced'")
    g_q, g_r = (xp.zeros_like(x) if d is None else d for x, d in zip((q, r), g, strict=True))
    # The leading square of a wide matrix decides Q. The columns beyond it are Q times those of R.
    beyond = []
    if columns > rows:
        g_q = g_q + at.operand(0)[..., rows:] @ g_r[..., rows:].mT
        beyond, r, g_r = [q @ g_r[..., rows:]], r[..., :rows], g_r[..., :rows]
    mixed = r @ g_r.mT - g_q.mT @ q
    leading = g_q + q @ (xp.tril(mixed) + xp.tril(mixed, -1).mT)
    return xp.concat([xp.linalg.solve(r, leading.mT).mT, *beyond], axis=-1)


QR = probed_op(
    "qr",
    lambda xp, x, *, mode: xp.linalg.qr(x, mode),
    _qr_shapes,
    _lapack_ns(0.1),
    gradient=_qr_gradient,
)


def _singular_values_shape(x: Spec) -> Shape:
    return (*x.shape[:-2], min(x.shape[-2:]))


def _svd_shapes(x: Spec, *, full_matrices: bool) -> list[Shape]:
    *stack, rows, columns = x.shape
    left, right = (rows, columns) if full_matrices else (min(rows, columns),) * 2
    return [(*stack, rows, left), _singular_values_shape(x), (*stack, right, columns)]


def _svdvals_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    left, _, right = xp.linalg.svd(at.operand(0), full_matrices=False)
    return (left * g[..., None, :]) @ right


def _svd_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    g_left, g_values, g_right = g
    if g_left is None and g_right is None:
        return _svdvals_gradient(xp, at, g_values, index)
    left, values, right = (at.result(each) for each in range(3))
    if left.shape[-1] != right.shape[-2]:
        return NotDifferentiable(
            "the spare singular vectors are arbitrary. Use full_matrices=False"
        )
    total = 0 if g_values is None else (left * g_values[..., None, :]) @ right
    if g_left is not None:
        total = total + _through_left_vectors(xp, left, values, right, g_left)
    if g_right is not None:
        total = total + _through_left_vectors(xp, right.mT, values, left.mT, g_right.mT).mT
    return total


def _through_left_vectors(xp: Any, left: Any, values: Any, right: Any, g: Any) -> Any:
    within = left.mT @ g
    total = left @ _over_gaps(xp, within - within.mT, values * values) * values[..., None, :]
    if left.shape[-2] > left.shape[-1]:
        total = total + (g - left @ within) / values[..., None, :]
    return total @ right


SVD = probed_op(
    "svd",
    lambda xp, x, *, full_matrices: xp.linalg.svd(x, full_matrices=full_matrices),
    _svd_shapes,
    _lapack_ns(0.45),
    gradient=_svd_gradient,
)
SVDVALS = probed_op(
    "svdvals",
    lambda xp, x: xp.linalg.svdvals(x),
    _singular_values_shape,
    _lapack_ns(0.2),
    gradient=_svdvals_gradient,
)


def _pinv(xp: ModuleType, x: Array, rtol: Array | Scalar | None = None) -> Any:
    x = xp.asarray(x)
    # With `rtol=None` NumPy asks for the epsilon of the dtype, which an integer lacks.
    return xp.linalg.pinv(x if x.dtype.kind in "fc" else xp.astype(x, xp.float64), rtol=rtol)


def _pinv_shape(x: Spec, rtol: Spec | None = None) -> Shape:
    *stack, rows, columns = x.shape
    if rtol is not None:
        np.broadcast_to(rtol.stand_in(), stack)
    return (*stack, columns, rows)


def _through_pinv(x: Any, inverse: Any, g: Any) -> Any:
    """For changes that keep the rank."""
    tall, wide = g.mT @ (inverse @ inverse.mT), (inverse.mT @ inverse) @ g.mT
    outside = tall - x @ (inverse @ tall) + wide - (wide @ inverse) @ x
    return outside - inverse.mT @ g @ inverse.mT


def _pinv_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return _CUT_OFF if at.count > 1 else _through_pinv(at.operand(0), at.result(), g)


PINV = probed_op("pinv", _pinv, _pinv_shape, _lapack_ns(0.55), gradient=_pinv_gradient)


def _matrix_rank(xp: ModuleType, x: Array, rtol: Array | Scalar | None = None) -> Any:
    return xp.asarray(xp.linalg.matrix_rank(x, rtol=rtol))


def _rank_shape(x: Spec, rtol: Spec | None = None) -> Shape:
    if rtol is None or x.ndim < 2:
        return x.shape[:-2]
    return np.broadcast_shapes(x.shape[:-2], rtol.shape)


MATRIX_RANK = probed_op(
    "matrix_rank", _matrix_rank, _rank_shape, _lapack_ns(0.2), gradient=CONSTANT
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
    "matrix_power", _matrix_power, _square, _matrix_power_ns, gradient=_matrix_power_gradient
)


def _matrix_norm_ns(x: Spec, *, keepdims: bool, ord: float | str) -> float:
    return _lapack_ns(0.2)(x) if ord in (2, -2, "nuc") else 3.0 * x.size


def _matrix_norm_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    x, order = at.operand(0), at.attributes["ord"]
    g, norm = (xp.reshape(each, (*x.shape[:-2], 1, 1)) for each in (g, at.result()))
    if order in (None, "fro", "f"):
        return g / one_for_zero(xp, norm) * x
    if order == "nuc":
        return _svdvals_gradient(xp, at, g[..., 0], index)
    extreme = xp.max if order > 0 else xp.min
    if abs(order) == 2:
        values = xp.linalg.svdvals(x)
        winners = values == extreme(values, axis=-1, keepdims=True)
        return _svdvals_gradient(xp, at, shared_among(xp, winners, g[..., 0], (-1,)), index)
    sums = xp.sum(abs(x), axis=-2 if abs(order) == 1 else -1, keepdims=True)
    winners = sums == extreme(sums, axis=(-2, -1), keepdims=True)
    return xp.sign(x) * shared_among(xp, winners, g, (-2, -1))


MATRIX_NORM = probed_op(
    "matrix_norm",
    lambda xp, x, *, keepdims, ord: xp.linalg.matrix_norm(x, keepdims=keepdims, ord=ord),
    lambda x, *, keepdims, ord: reduced_shape(x.shape, (-2, -1), keepdims),
    _matrix_norm_ns,
    gradient=_matrix_norm_gradient,
)


def _solution_shape(a: Spec, b: Spec) -> Shape:
    if _square(a)[-1] != b.shape[-2:][0]:
        raise ValueError(f"solve cannot match matrices of shape {a.shape} with shape {b.shape}")
    return np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:]


def _solve_ns(a: Spec, b: Spec) -> float:
    solution = _solution_shape(a, b)
    # A matrix that is broadcast is factored anew for each right-hand side.
    factored = Spec(solution[: -min(b.ndim, 2)] + a.shape[-2:], a.dtype)
    return _lapack_ns(0.02)(factored) + 0.08 * math.prod(solution) * a.shape[-1]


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
    return _lapack_ns(0.3)(a) + 0.1 * b.size * a.shape[1]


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
            inverse.mT @ g_solution if index else _through_pinv(a, inverse, g_solution @ b.mT)
        )
    if g_residuals is not None and g_residuals.size:
        misfit = 2 * g_residuals * (b - a @ solution)
        parts.append(misfit if index else -misfit @ solution.mT)
    if g_values is not None and index == 0:
        parts.append(_svdvals_gradient(xp, at, g_values, index))
    return xp.reshape(sum(parts), at.shape(index)) if parts else None


LSTSQ = Op("lstsq", _infer_lstsq, _lstsq, cost=_lstsq_ns, gradient=_lstsq_gradient)
