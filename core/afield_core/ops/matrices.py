"""Decompositions of stacked matrices, and what is computed from them."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from afield_core.op import DataDependent, Op
from afield_core.ops.inference import spec_of
from afield_core.ops.linalg import MATMUL
from afield_core.ops.probing import probe, probed_op
from afield_core.ops.reductions import reduced_shape
from afield_core.spec import Array, Scalar, Shape, Spec

_CALL_NS = 500.0
# Small and narrow matrices gain little from blocking, so each element also has a price.
_ELEMENT_NS = 25.0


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


CHOLESKY = probed_op(
    "cholesky",
    lambda xp, x, *, upper: xp.linalg.cholesky(x, upper=upper),
    _square,
    _lapack_ns(0.015),
    checked=True,
)
INV = probed_op("inv", lambda xp, x: xp.linalg.inv(x), _square, _lapack_ns(0.1), checked=True)
DET = probed_op("det", lambda xp, x: xp.linalg.det(x), lambda x: _square(x)[:-2], _lapack_ns(0.02))
SLOGDET = probed_op(
    "slogdet", lambda xp, x: xp.linalg.slogdet(x), lambda x: [_square(x)[:-2]] * 2, _lapack_ns(0.02)
)
EIGH = probed_op("eigh", lambda xp, x: xp.linalg.eigh(x), _eigen_shapes, _lapack_ns(0.2))
EIGVALSH = probed_op(
    "eigvalsh", lambda xp, x: xp.linalg.eigvalsh(x), lambda x: _square(x)[:-1], _lapack_ns(0.08)
)
EIG = probed_op(
    "eig",
    lambda xp, x: [_as_complex(xp, part) for part in xp.linalg.eig(x)],
    _eigen_shapes,
    _lapack_ns(1.4),
)
EIGVALS = probed_op(
    "eigvals",
    lambda xp, x: _as_complex(xp, xp.linalg.eigvals(x)),
    lambda x: _square(x)[:-1],
    _lapack_ns(1.0),
)


def _qr_shapes(x: Spec, *, mode: str) -> list[Shape]:
    if mode not in ("reduced", "complete"):
        raise ValueError(f"qr's mode is 'reduced' or 'complete', not {mode!r}")
    *stack, rows, columns = x.shape
    inner = rows if mode == "complete" else min(rows, columns)
    return [(*stack, rows, inner), (*stack, inner, columns)]


QR = probed_op("qr", lambda xp, x, *, mode: xp.linalg.qr(x, mode), _qr_shapes, _lapack_ns(0.1))


def _singular_values_shape(x: Spec) -> Shape:
    return (*x.shape[:-2], min(x.shape[-2:]))


def _svd_shapes(x: Spec, *, full_matrices: bool) -> list[Shape]:
    *stack, rows, columns = x.shape
    left, right = (rows, columns) if full_matrices else (min(rows, columns),) * 2
    return [(*stack, rows, left), _singular_values_shape(x), (*stack, right, columns)]


SVD = probed_op(
    "svd",
    lambda xp, x, *, full_matrices: xp.linalg.svd(x, full_matrices=full_matrices),
    _svd_shapes,
    _lapack_ns(0.45),
)
SVDVALS = probed_op(
    "svdvals", lambda xp, x: xp.linalg.svdvals(x), _singular_values_shape, _lapack_ns(0.2)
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


PINV = probed_op("pinv", _pinv, _pinv_shape, _lapack_ns(0.55))


def _matrix_rank(xp: ModuleType, x: Array, rtol: Array | Scalar | None = None) -> Any:
    return xp.asarray(xp.linalg.matrix_rank(x, rtol=rtol))


def _rank_shape(x: Spec, rtol: Spec | None = None) -> Shape:
    if rtol is None or x.ndim < 2:
        return x.shape[:-2]
    return np.broadcast_shapes(x.shape[:-2], rtol.shape)


MATRIX_RANK = probed_op("matrix_rank", _matrix_rank, _rank_shape, _lapack_ns(0.2))


def _matrix_power(xp: ModuleType, x: Array, *, n: int) -> Any:
    power = xp.linalg.matrix_power(x, n)
    return xp.copy(power) if power is x else power


def _matrix_power_ns(x: Spec, *, n: int) -> float:
    return 2 * n.bit_length() * MATMUL.estimate_ns((x, x), {}, x)


MATRIX_POWER = probed_op("matrix_power", _matrix_power, _square, _matrix_power_ns)


def _matrix_norm_ns(x: Spec, *, keepdims: bool, ord: float | str) -> float:
    return _lapack_ns(0.2)(x) if ord in (2, -2, "nuc") else 3.0 * x.size


MATRIX_NORM = probed_op(
    "matrix_norm",
    lambda xp, x, *, keepdims, ord: xp.linalg.matrix_norm(x, keepdims=keepdims, ord=ord),
    lambda x, *, keepdims, ord: reduced_shape(x.shape, (-2, -1), keepdims),
    _matrix_norm_ns,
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


SOLVE = probed_op(
    "solve", lambda xp, a, b: xp.linalg.solve(a, b), _solution_shape, _solve_ns, checked=True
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


LSTSQ = Op("lstsq", _infer_lstsq, _lstsq, cost=_lstsq_ns)
