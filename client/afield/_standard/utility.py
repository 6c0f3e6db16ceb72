"""The standard's chapter of utility functions: `all`, `any` and `diff`."""

from __future__ import annotations

from typing import SupportsIndex

from numpy.lib.array_utils import normalize_axis_index

from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply, as_tensor
from afield._dispatch.arguments import Axes, axes, integer
from afield._standard.creation import asarray
from afield._standard.manipulation import broadcast_to, concat
from afield_core.ops import reductions as ops
from afield_core.ops.manipulation import DIFF
from afield_core.ops.rules.inference import with_length

__all__ = ["all", "any", "diff"]


def all(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element along the axes is non-zero."""
    return apply(ops.ALL, x, axis=axes(axis), keepdims=keepdims)


def any(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element along the axes is non-zero."""
    return apply(ops.ANY, x, axis=axes(axis), keepdims=keepdims)


def diff(
    x: Operand,
    /,
    n: SupportsIndex = 1,
    axis: SupportsIndex = -1,
    *,
    prepend: Operand | None = None,
    append: Operand | None = None,
) -> Tensor:
    """The differences of neighbours, taken `n` times, after joining on `prepend` and `append`."""
    x, n = as_tensor(x), integer(n)
    if n == 0:
        return x
    axis = normalize_axis_index(integer(axis), x.ndim)
    if prepend is not None or append is not None:
        parts = [
            asarray(part, device=x.device) for part in (prepend, x, append) if part is not None
        ]
        edge = with_length(x.shape, axis, 1)
        x = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    return apply(DIFF, x, axis=axis, n=n)
