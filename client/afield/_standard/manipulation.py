"""Functions that rearrange tensors. Each gives a view wherever NumPy's does."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np

from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply, as_tensor
from afield._dispatch.arguments import (
    Integers,
    integer,
    integers,
    optional_integer,
    optional_integers,
)
from afield._dispatch.subscripts import holds_tensors
from afield._standard.creation import asarray
from afield_core.ops import manipulation as ops
from afield_core.ops import views
from afield_core.ops.elementwise import COPY
from afield_core.ops.rules.inference import broadcast
from afield_core.spec import Shape

__all__ = [
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "concat",
    "expand_dims",
    "flip",
    "matrix_transpose",
    "moveaxis",
    "permute_dims",
    "repeat",
    "reshape",
    "roll",
    "squeeze",
    "stack",
    "tile",
    "unstack",
]


def broadcast_arrays(*arrays: Operand) -> tuple[Tensor, ...]:
    """The tensors at their common shape. Those that had to grow are read-only views."""
    tensors = [asarray(array) for array in arrays]
    shape = broadcast(*(tensor.shape for tensor in tensors))
    return tuple(each if each.shape == shape else broadcast_to(each, shape) for each in tensors)


def broadcast_shapes(*shapes: Integers) -> Shape:
    """The shape that tensors of these shapes broadcast to."""
    checked = [integers(shape) for shape in shapes]
    if any(length < 0 for shape in checked for length in shape):
        raise ValueError(f"a shape cannot have a negative length: {checked}")
    return broadcast(*checked)


def broadcast_to(x: Operand, /, shape: Integers) -> Tensor:
    """A read-only view of `x`, repeated to fill `shape`."""
    return apply(views.BROADCAST_TO, as_tensor(x), shape=integers(shape))


def concat(arrays: Iterable[Operand], /, axis: SupportsIndex | None = 0) -> Tensor:
    """The tensors joined along an axis that they have. With `axis=None` they are flattened."""
    return apply(ops.CONCAT, *arrays, axis=optional_integer(axis))


def expand_dims(x: Operand, /, axis: Integers = 0) -> Tensor:
    """A view with a new axis of length 1 at each of the given places in the result."""
    return apply(views.EXPAND_DIMS, asarray(x), axis=integers(axis))


def flip(x: Operand, /, axis: Integers | None = None) -> Tensor:
    """A view that runs backwards along the given axes, or along all."""
    x = as_tensor(x)
    return apply(views.FLIP, x if x.ndim else x[()], axis=optional_integers(axis))


def matrix_transpose(x: Operand, /) -> Tensor:
    """A view with the last two axes swapped."""
    return apply(views.MATRIX_TRANSPOSE, asarray(x))


def moveaxis(x: Operand, source: Integers, destination: Integers, /) -> Tensor:
    """A view with some axes moved to new places, and the others in their old order."""
    return apply(
        views.MOVEAXIS, as_tensor(x), source=integers(source), destination=integers(destination)
    )


def permute_dims(x: Operand, /, axes: Integers | None = None) -> Tensor:
    """A view whose axis `i` is axis `axes[i]` of `x`. By default the axes are reversed."""
    return apply(views.PERMUTE_DIMS, as_tensor(x), axes=optional_integers(axes))


def repeat(x: Operand, repeats: Operand, /, axis: SupportsIndex | None = None) -> Tensor:
    """Each element `repeats` times in a row. With a count for each element, the call waits."""
    x, axis = asarray(x), optional_integer(axis)
    if isinstance(repeats, int | np.integer):
        return apply(ops.REPEAT, x, repeats=int(repeats), axis=axis)
    known = holds_tensors(repeats) or isinstance(repeats, np.ndarray)
    counts: Any = asarray(repeats, None if known else np.intp, device=x.device)
    return apply(ops.REPEAT_EACH, x, counts, axis=axis)


def reshape(x: Operand, /, shape: Integers, *, copy: bool | None = None) -> Tensor:
    """The same elements in another shape, in which one length may be -1.

    It is a view if the memory order allows. `copy=False` waits, and raises if it does not.
    """
    shape = integers(shape)
    if copy is False:
        return apply(views.RESHAPE_WITHOUT_COPY, asarray(x, copy=False), shape=shape)
    x = as_tensor(x)
    if copy or (shape and x._placed.is_scalar):
        x = apply(COPY, x, order="C")
    return apply(views.RESHAPE, x, shape=shape)


def roll(x: Operand, /, shift: Integers, axis: Integers | None = None) -> Tensor:
    """The elements moved `shift` places along, with those that fall off coming round."""
    return apply(ops.ROLL, asarray(x), shift=integers(shift), axis=optional_integers(axis))


def squeeze(x: Operand, /, axis: Integers | None = None) -> Tensor:
    """A view without the given axes, which must have length 1, or without all such axes."""
    return apply(views.SQUEEZE, as_tensor(x), axis=optional_integers(axis))


def stack(arrays: Iterable[Operand], /, axis: SupportsIndex = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    return apply(ops.STACK, *arrays, axis=integer(axis))


def tile(x: Operand, repetitions: Integers, /) -> Tensor:
    """The whole of `x`, laid side by side so many times along each axis."""
    return apply(ops.TILE, asarray(x), repetitions=integers(repetitions))


def unstack(x: Operand, /, *, axis: SupportsIndex = 0) -> tuple[Tensor, ...]:
    """A view of each slice along `axis`."""
    return tuple(moveaxis(x, axis, 0))
