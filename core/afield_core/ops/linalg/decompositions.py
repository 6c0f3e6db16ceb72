"""Decompositions of stacked matrices: Cholesky, eigenvalues, QR and singular values."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from afield_core.op import Gradient, NotDifferentiable, Op, Recorded, Spreading
from afield_core.ops.rules.chain_rule import one_for_zero
from afield_core.ops.rules.probing import probed_op
from afield_core.ops.rules.spreading import MATRICES
from afield_core.spec import Array, Shape, Spec

_CALL_NS = 500.0
# Small and narrow matrices gain little from blocking, so each element also has a price.
_ELEMENT_NS = 25.0
_COMPLEX = NotDifferentiable("its results are complex. For a symmetric matrix use eigh")
_TALL = Spreading(MATRICES.labels, "factor")


def lapack_ns(cubic_ns: float) -> Callable[..., float]:
    """`cubic_ns` is the time for a real n x n matrix over n³."""

    def total_ns(x: Spec, *_: object, **attributes: object) -> float:
        short, long = sorted((1, 1, *x.shape)[-2:])
        square = attributes.get("full_matrices") or attributes.get("mode") == "complete"
        elements = long * (long if square else short)
        each = _CALL_NS + elements * (_ELEMENT_NS + cubic_ns * short)
        return math.prod(x.shape[:-2]) * each * (3 if x.dtype.kind == "c" else 1)

    return total_ns


def linalg_op(
    name: str, shapes: Callable[..., Any], cubic_ns: float, gradient: Gradient, **fields: Any
) -> Op:
    """An op whose kernel is the function of that name in `xp.linalg`, of one stack of matrices."""

    def kernel(xp: ModuleType, x: Array, **attributes: Any) -> Any:
        return getattr(xp.linalg, name)(x, **attributes)

    fields = {"gradient": gradient, "spreading": MATRICES} | fields
    return probed_op(name, kernel, shapes, lapack_ns(cubic_ns), **fields)


def square_shape(x: Spec, **_: object) -> Shape:
    if x.shape[-1] != x.shape[-2]:
        raise LinAlgError(f"the last two axes must be of equal length, but the shape is {x.shape}")
    return x.shape


def _eigenvalues_shape(x: Spec) -> Shape:
    return square_shape(x)[:-1]


def _eigen_shapes(x: Spec) -> list[Shape]:
    return [_eigenvalues_shape(x), x.shape]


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


CHOLESKY = linalg_op("cholesky", square_shape, 0.015, _cholesky_gradient, checked=True)
EIGH = linalg_op("eigh", _eigen_shapes, 0.2, _eigh_gradient)
EIGVALSH = linalg_op("eigvalsh", _eigenvalues_shape, 0.08, _eigvalsh_gradient)
EIG = probed_op(
    "eig",
    lambda xp, x: [_as_complex(xp, part) for part in xp.linalg.eig(x)],
    _eigen_shapes,
    lapack_ns(1.4),
    gradient=_COMPLEX,
    spreading=MATRICES,
)
EIGVALS = probed_op(
    "eigvals",
    lambda xp, x: _as_complex(xp, xp.linalg.eigvals(x)),
    _eigenvalues_shape,
    lapack_ns(1.0),
    gradient=_COMPLEX,
    spreading=MATRICES,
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


QR = linalg_op("qr", _qr_shapes, 0.1, _qr_gradient, spreading=_TALL)


def _singular_values_shape(x: Spec) -> Shape:
    return (*x.shape[:-2], min(x.shape[-2:]))


def _svd_shapes(x: Spec, *, full_matrices: bool) -> list[Shape]:
    *stack, rows, columns = x.shape
    left, right = (rows, columns) if full_matrices else (min(rows, columns),) * 2
    return [(*stack, rows, left), _singular_values_shape(x), (*stack, right, columns)]


def svdvals_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    left, _, right = xp.linalg.svd(at.operand(0), full_matrices=False)
    return (left * g[..., None, :]) @ right


def _svd_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    g_left, g_values, g_right = g
    if g_left is None and g_right is None:
        return svdvals_gradient(xp, at, g_values, index)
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
    # The gaps are those of the squares, in two factors since squares leave the range.
    shares = values[..., None, :] / one_for_zero(xp, values[..., None, :] + values[..., None])
    total = left @ (_over_gaps(xp, within - within.mT, values) * shares)
    if left.shape[-2] > left.shape[-1]:
        total = total + (g - left @ within) / values[..., None, :]
    return total @ right


SVD = linalg_op("svd", _svd_shapes, 0.45, _svd_gradient, spreading=_TALL)
SVDVALS = linalg_op("svdvals", _singular_values_shape, 0.2, svdvals_gradient, spreading=_TALL)
