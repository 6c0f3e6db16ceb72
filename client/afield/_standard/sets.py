"""Set functions. The `unique_*` ones wait, give sorted values, and keep every NaN apart."""

from __future__ import annotations

from typing import NamedTuple

from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply, apply_many
from afield_core.ops import sorting as ops

__all__ = ["isin", "unique_all", "unique_counts", "unique_inverse", "unique_values"]


class UniqueAll(NamedTuple):
    """The results of `unique_all`."""

    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    """The results of `unique_counts`."""

    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    """The results of `unique_inverse`."""

    values: Tensor
    inverse_indices: Tensor


def isin(x1: Operand, x2: Operand, /, *, invert: bool = False) -> Tensor:
    """True where an element of `x1` occurs anywhere in `x2`, or with `invert` where it does not."""
    return apply(ops.ISIN, x1, x2, invert=bool(invert))


def unique_all(x: Operand, /) -> UniqueAll:
    """The distinct values, where each first occurs, which one each element is, and their counts."""
    return UniqueAll(*apply_many(ops.UNIQUE_ALL, x))


def unique_counts(x: Operand, /) -> UniqueCounts:
    """The distinct values, and how often each occurs."""
    return UniqueCounts(*apply_many(ops.UNIQUE_COUNTS, x))


def unique_inverse(x: Operand, /) -> UniqueInverse:
    """The distinct values, and for each element of `x` its position among them."""
    return UniqueInverse(*apply_many(ops.UNIQUE_INVERSE, x))


def unique_values(x: Operand, /) -> Tensor:
    """The distinct values."""
    return apply(ops.UNIQUE_VALUES, x)
