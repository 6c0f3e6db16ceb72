"""The functions of `afield.linalg` that are one op, or a few."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import DTypeLike

from afield import _standard as xp
from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply, apply_many, arguments
from afield._standard import matrix_transpose
from afield._standard.families import binary, unary
from afield_core.ops.linalg import decompositions, matrices, products

__all__ = [
    "LinAlgError", "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh",
    "inv", "lstsq", "matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose",
    "norm", "outer", "pinv", "qr", "slogdet", "solve", "svd", "svdvals", "tensordot", "trace",
    "vecdot", "vector_norm",
]  # fmt: skip


class EigResult(NamedTuple):
    """The results of `eig` and `eigh`."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    """The results of `qr`."""

    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    """The results of `slogdet`."""

    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    """The results of `svd`."""

    U: Tensor
    S: Tensor
    Vh: Tensor


# So that pickles name public paths.
for _result in (EigResult, QRResult, SlogdetResult, SVDResult):
    _result.__module__ = "afield.linalg"

det = unary(matrices.DET, "The determinant.")
eigvals = unary(decompositions.EIGVALS, "The eigenvalues, which are always complex.")
eigvalsh = unary(decompositions.EIGVALSH, "The rising eigenvalues of a Hermitian matrix.")
inv = unary(matrices.INV, "The inverse.")
svdvals = unary(decompositions.SVDVALS, "The singular values, falling.")

matmul = binary(products.MATMUL, "The matrix product, broadcast over the leading axes.")
solve = binary(matrices.SOLVE, "The `y` for which `x1 @ y` is `x2`.")


def cholesky(x: Operand, /, *, upper: bool = False) -> Tensor:
    """The lower, or upper, triangular factor of a positive definite matrix."""
    return apply(decompositions.CHOLESKY, x, upper=bool(upper))


def cross(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    """The cross products of the 3-vectors along `axis`."""
    return apply(products.CROSS, x1, x2, axis=arguments.integer(axis))


def diagonal(x: Operand, /, *, offset: int = 0) -> Tensor:
    """A read-only view of a diagonal. A positive `offset` is above the main one."""
    return apply(products.DIAGONAL, x, offset=arguments.integer(offset))


def eig(x: Operand, /) -> EigResult:
    """The eigenvalues, and the eigenvectors as columns. Both are always complex."""
    return EigResult(*apply_many(decompositions.EIG, x))


def eigh(x: Operand, /) -> EigResult:
    """The rising eigenvalues of a Hermitian matrix, and its eigenvectors as columns."""
    return EigResult(*apply_many(decompositions.EIGH, x))


def lstsq(
    a: Operand, b: Operand, rcond: Operand | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The least-squares solution, its residuals, and the rank and singular values of `a`.

    It waits for the worker, since there are residuals only if the rank is full.
    """
    solution, residuals, rank, values = apply_many(matrices.LSTSQ, a, b, *_given(rcond))
    return solution, residuals, rank, values


def matrix_norm(
    x: Operand, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] | None = "fro"
) -> Tensor:
    """The Frobenius or nuclear norm, or the one of order ±1, ±2 or ±inf."""
    return apply(matrices.MATRIX_NORM, x, keepdims=bool(keepdims), ord=arguments.number(ord))


def matrix_power(x: Operand, n: int, /) -> Tensor:
    """The `n`-th power. A negative one inverts first, and so waits."""
    n, x = arguments.integer(n), xp.asarray(x)
    if n == 1 and x.ndim > 1 and x.shape[-1] == x.shape[-2]:
        return x
    return apply(matrices.MATRIX_POWER, inv(x) if n < 0 else x, n=abs(n))


def matrix_rank(x: Operand, /, *, rtol: Operand | None = None) -> Tensor:
    """How many singular values exceed `rtol` times the largest."""
    return apply(matrices.MATRIX_RANK, x, *_given(rtol))


def norm(
    x: Operand,
    ord: float | Literal["fro", "nuc"] | None = None,
    axis: int | tuple[int, ...] | None = None,
    keepdims: bool = False,
) -> Tensor:
    """NumPy's `norm`: of vectors along one axis, or of matrices along two."""
    x = xp.asarray(x)
    if ord is None and axis is None:
        return vector_norm(x, keepdims=keepdims)
    axes = tuple(range(x.ndim)) if axis is None else arguments.integers(axis)
    if len(axes) == 2:
        norms = matrix_norm(xp.moveaxis(x, axes, (-2, -1)), keepdims=keepdims, ord=ord)
        return xp.moveaxis(norms, (-2, -1), axes) if keepdims else norms
    if len(axes) != 1 or isinstance(ord, str):
        raise ValueError(f"there is no norm of order {ord!r} over {len(axes)} axes")
    return vector_norm(x, axis=axes[0], keepdims=keepdims, ord=2 if ord is None else ord)


def outer(x1: Operand, x2: Operand, /) -> Tensor:
    """The outer product of two vectors."""
    x1, x2 = xp.asarray(x1), xp.asarray(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError(f"outer needs two vectors, not shapes {x1.shape} and {x2.shape}")
    return x1[:, None] * x2


def pinv(x: Operand, /, *, rtol: Operand | None = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as zero."""
    return apply(matrices.PINV, x, *_given(rtol))


def qr(x: Operand, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """Factors into orthonormal columns and an upper triangle."""
    return QRResult(*apply_many(decompositions.QR, x, mode=mode))


def slogdet(x: Operand, /) -> SlogdetResult:
    """The determinant's sign and the logarithm of its magnitude."""
    return SlogdetResult(*apply_many(matrices.SLOGDET, x))


def svd(x: Operand, /, *, full_matrices: bool = True) -> SVDResult:
    """The singular value decomposition, with falling singular values."""
    return SVDResult(*apply_many(decompositions.SVD, x, full_matrices=bool(full_matrices)))


def tensordot(
    x1: Operand, x2: Operand, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Tensor:
    """Sums products over paired axes. A count pairs the last of `x1` with the first of `x2`."""
    if isinstance(axes, int | np.integer):
        axes = range(-axes, 0), range(axes)
    first, second = map(arguments.integers, axes)
    return apply(products.TENSORDOT, x1, x2, axes=(first, second))


def trace(x: Operand, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """The sum of a diagonal."""
    return xp.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def vecdot(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    """The dot products of vectors along `axis`, with `x1` conjugated."""
    return apply(products.VECDOT, x1, x2, axis=arguments.integer(axis))


def vector_norm(
    x: Operand,
    /,
    *,
    axis: int | tuple[int, ...] | None = None,
    keepdims: bool = False,
    ord: float = 2,
) -> Tensor:
    """The norm of order `ord` of the vectors along `axis`."""
    return apply(
        products.VECTOR_NORM,
        x,
        axis=arguments.axes(axis),
        keepdims=bool(keepdims),
        ord=arguments.number(ord),
    )


def _given(operand: Operand | None) -> tuple[Operand, ...]:
    return () if operand is None else (operand,)
