"""NumPy's products and diagonals."""

from __future__ import annotations

from numpy.typing import DTypeLike

from afield import _standard as xp
from afield._array.tensor import Operand, Tensor
from afield._beyond import linalg
from afield._beyond.shapes import pad, ravel
from afield._dispatch import apply
from afield_core.ops.linalg.einsum import EINSUM, EINSUM_VIEW, only_rearranges

__all__ = [
    "diag",
    "diagonal",
    "dot",
    "einsum",
    "fill_diagonal",
    "inner",
    "kron",
    "outer",
    "trace",
    "vdot",
]


def einsum(subscripts: str, /, *operands: Operand, optimize: bool | str = False) -> Tensor:
    """Einstein summation. With one operand and nothing to sum, the result is a view."""
    if not isinstance(subscripts, str):
        raise TypeError("einsum takes its subscripts as one string, such as 'ij,jk->ik'")
    rank: int = getattr(operands[0], "ndim", 0) if len(operands) == 1 else 0
    if rank and only_rearranges(subscripts):
        return apply(EINSUM_VIEW, *operands, subscripts=subscripts)
    return apply(EINSUM, *operands, subscripts=subscripts, optimize=optimize)


def dot(a: Operand, b: Operand) -> Tensor:
    """Sums products over the last axis of `a` and the last but one of `b`, or its only one."""
    a, b = xp.asarray(a), xp.asarray(b)
    if not (a.ndim and b.ndim):
        return a * b
    return a @ b if b.ndim <= 2 else linalg.tensordot(a, b, axes=([-1], [-2]))


def inner(a: Operand, b: Operand, /) -> Tensor:
    """Sums products over the last axes."""
    a, b = xp.asarray(a), xp.asarray(b)
    if not (a.ndim and b.ndim):
        return a * b
    return a @ b if b.ndim == 1 else linalg.tensordot(a, b, axes=([-1], [-1]))


def vdot(a: Operand, b: Operand, /) -> Tensor:
    """The dot product of the flattened operands, with `a` conjugated."""
    return linalg.vecdot(ravel(a), ravel(b))


def outer(a: Operand, b: Operand) -> Tensor:
    """The outer product of the flattened operands."""
    return linalg.outer(ravel(a), ravel(b))


def kron(a: Operand, b: Operand) -> Tensor:
    """The Kronecker product: a block `a[i] * b` for each element of `a`."""
    a, b = xp.asarray(a), xp.asarray(b)
    rank = max(a.ndim, b.ndim)
    if not rank:
        return a * b
    blocks, block = (((1,) * rank + x.shape)[x.ndim :] for x in (a, b))
    spread_a = xp.reshape(a, tuple(n for length in blocks for n in (length, 1)))
    spread_b = xp.reshape(b, tuple(n for length in block for n in (1, length)))
    return xp.reshape(spread_a * spread_b, tuple(m * n for m, n in zip(blocks, block, strict=True)))


def diagonal(a: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A read-only view of a diagonal of two axes, as a new last axis."""
    return xp.asarray(a).diagonal(offset, axis1, axis2)


def trace(
    a: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None
) -> Tensor:
    """The sum of a diagonal of two axes."""
    return xp.sum(diagonal(a, offset, axis1, axis2), -1, dtype)


def diag(v: Operand, k: int = 0) -> Tensor:
    """A matrix with a vector on its `k`-th diagonal, or that diagonal of a matrix."""
    v = xp.asarray(v)
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ValueError(f"diag needs a vector or a matrix, not shape {v.shape}")
    by_column = pad(v, (max(k, 0), max(-k, 0))) if k else v
    # False is a zero that promotes no dtype.
    return xp.where(xp.eye(by_column.size, k=k, dtype=bool, device=v.device), by_column, False)


def fill_diagonal(a: Tensor, val: Operand) -> None:
    """Writes `val` where all indices are equal. It is flattened, and repeated or cut to fit."""
    if not isinstance(a, Tensor):
        raise TypeError(f"fill_diagonal writes to a tensor, not to a {type(a).__name__}")
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError(f"a tensor of shape {a.shape} has no main diagonal")
    length = min(a.shape)
    if not isinstance(val, int | float | complex):
        values = ravel(xp.asarray(val, device=a.device))
        if not values.size:
            return
        val = xp.tile(values[:length], (-(-length // values.size),))[:length]
    cube = a[(slice(length),) * a.ndim]
    einsum("i" * a.ndim + "->i", cube)[...] = val
