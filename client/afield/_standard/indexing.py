"""Functions that pick elements by position."""

from __future__ import annotations

from typing import Any, SupportsIndex

import numpy as np

from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply
from afield._dispatch.arguments import optional_integer
from afield._dispatch.subscripts import holds_tensors, require_all_within
from afield._standard.creation import asarray
from afield_core.masks import unmasked
from afield_core.ops import indexing as ops

__all__ = ["take", "take_along_axis"]


def take(x: Operand, indices: Operand, /, axis: SupportsIndex | None = None) -> Tensor:
    """The slices at `indices` along `axis`; without an axis, elements of the flattened tensor."""
    x, axis = asarray(x), optional_integer(axis)
    return apply(ops.TAKE, x, _positions(indices, x, axis), axis=axis)


def take_along_axis(x: Operand, indices: Operand, /, axis: SupportsIndex | None = -1) -> Tensor:
    """From each line along `axis`, the elements that the same line of `indices` names."""
    x, axis = asarray(x), optional_integer(axis)
    return apply(ops.TAKE_ALONG_AXIS, x, _positions(indices, x, axis), axis=axis)


def _positions(indices: Any, x: Tensor, axis: int | None) -> Any:
    """Indices that are on the client are checked here, so that a bad one raises at the call."""
    if holds_tensors(indices):
        return asarray(indices)
    positions = (
        indices if isinstance(indices, np.ndarray) else np.asarray(unmasked(indices), np.intp)
    )
    if positions.dtype.kind in "iu" and x.size and (axis is None or -x.ndim <= axis < x.ndim):
        require_all_within(positions, axis or 0, x.size if axis is None else x.shape[axis])
    return positions
