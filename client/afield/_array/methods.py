"""The methods that `Tensor` shares with NumPy's arrays.

NumPy's functions, such as `numpy.sum`, call the method of the same name on a foreign array, and
pass `out`. So these take the same arguments as NumPy's, and their work stays on the worker.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from afield import _dispatch
from afield._array.ufuncs import store
from afield._dispatch.arguments import Axes, Integers, integer, integers
from afield._dispatch.late_bound import namespace
from afield_core.ops.elementwise import COPY
from afield_core.ops.views import RAVEL

if TYPE_CHECKING:
    from afield._array.tensor import Operand, Tensor

Order: TypeAlias = Literal["C", "F", "A", "K"]
Method: TypeAlias = Callable[..., "Tensor"]


def _calling(name: str, *positional: str) -> Method:
    """The method that calls the function `name`, with NumPy's order of arguments."""

    def method(x: Tensor, /, *arguments: Any, **options: Any) -> Tensor:
        if arguments:
            if len(arguments) > len(positional) or options.keys() & positional[: len(arguments)]:
                raise TypeError(f"{name}() takes {', '.join(positional)}, each at most once")
            options.update(zip(positional, arguments, strict=False))
        out = options.pop("out", None)
        return store(getattr(namespace, name)(x, **options), out, broadcasts=name == "clip")

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"`afield.{name}` of this tensor. It takes {', '.join(positional)}."
    return method


all: Method = _calling("all", "axis", "out", "keepdims")
any: Method = _calling("any", "axis", "out", "keepdims")
argmax: Method = _calling("argmax", "axis", "out")
argmin: Method = _calling("argmin", "axis", "out")
max: Method = _calling("max", "axis", "out", "keepdims")
mean: Method = _calling("mean", "axis", "dtype", "out", "keepdims")
min: Method = _calling("min", "axis", "out", "keepdims")
prod: Method = _calling("prod", "axis", "dtype", "out", "keepdims")
std: Method = _calling("std", "axis", "dtype", "out", "ddof", "keepdims")
sum: Method = _calling("sum", "axis", "dtype", "out", "keepdims")
var: Method = _calling("var", "axis", "dtype", "out", "ddof", "keepdims")
clip: Method = _calling("clip", "min", "max", "out")
round: Method = _calling("round", "decimals", "out")


def argsort(
    x: Tensor,
    axis: SupportsIndex | None = -1,
    kind: str | None = None,
    order: None = None,
    *,
    stable: bool | None = None,
) -> Tensor:
    """The positions that sort the tensor. It is stable whatever the `kind`, unless told not to."""
    if order is not None:
        raise ValueError("a tensor has no fields to order by")
    return namespace.argsort(x, axis, stable=stable is not False)


def astype(
    x: Tensor,
    dtype: DTypeLike,
    *,
    casting: Literal["no", "equiv", "safe", "same_kind", "unsafe"] = "unsafe",
    copy: bool = True,
) -> Tensor:
    """The tensor converted to `dtype`, if NumPy's `casting` rule allows."""
    if casting != "unsafe" and not np.can_cast(x.dtype, dtype, casting):
        raise TypeError(f"the rule {casting!r} forbids a cast of {x.dtype} to {np.dtype(dtype)}")
    return namespace.astype(x, dtype, copy=copy)


def conj(x: Tensor) -> Tensor:
    """The complex conjugate. A real tensor is its own."""
    return namespace.conj(x) if x.dtype.kind == "c" else x


def copy(x: Tensor, order: Order = "C") -> Tensor:
    """A tensor with the same values and memory of its own."""
    return _dispatch.apply(COPY, x, order=order)


def cumprod(
    x: Tensor, axis: SupportsIndex | None = None, dtype: DTypeLike | None = None, out: Any = None
) -> Tensor:
    """The running product along `axis`, or of the flattened tensor."""
    along = reshape(x, -1) if axis is None else x
    return store(namespace.cumulative_prod(along, axis=axis, dtype=dtype), out)


def cumsum(
    x: Tensor, axis: SupportsIndex | None = None, dtype: DTypeLike | None = None, out: Any = None
) -> Tensor:
    """The running sum along `axis`, or of the flattened tensor."""
    along = reshape(x, -1) if axis is None else x
    return store(namespace.cumulative_sum(along, axis=axis, dtype=dtype), out)


def diagonal(x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A read-only view of a diagonal of two axes, as the last axis."""
    return namespace.linalg.diagonal(namespace.moveaxis(x, (axis1, axis2), (-2, -1)), offset=offset)


def dot(x: Tensor, other: Operand, out: Any = None) -> Tensor:
    """`afield.dot` of this tensor and another."""
    return store(namespace.dot(x, other), out)


def fill(x: Tensor, value: Operand) -> None:
    """Sets every element to `value`."""
    if np.ndim(value):
        raise ValueError("fill takes a single value")
    x[...] = value


def flatten(x: Tensor, order: Order = "C") -> Tensor:
    """A 1-d copy."""
    return reshape(copy(x), -1) if order == "C" else copy(ravel(x, order))


def item(x: Tensor, *position: Any) -> Any:
    """Reads the only element, or the one at a flat or a full position, as a Python number."""
    if not position:
        if x.size != 1:
            raise ValueError(f"item needs a position for a tensor of shape {x.shape}")
        return x.numpy().item()
    index = integers(position[0] if len(position) == 1 else position)
    if len(index) == 1 and x.ndim != 1:
        index = integers(np.unravel_index(range(x.size)[index[0]], x.shape))
    if len(index) != x.ndim:
        raise ValueError(f"{index} is not a position in a tensor of shape {x.shape}")
    return namespace.stop_gradient(x)[index].numpy().item()


def nonzero(x: Tensor) -> tuple[Tensor, ...]:
    """`afield.nonzero` of this tensor."""
    return namespace.nonzero(x)


def ravel(x: Tensor, order: Order = "C") -> Tensor:
    """The elements along one axis: a view if they are contiguous in that order, else a copy."""
    return _dispatch.apply(RAVEL, namespace.asarray(x), order=order)


def repeat(x: Tensor, repeats: Operand, axis: SupportsIndex | None = None) -> Tensor:
    """`afield.repeat` of this tensor."""
    return namespace.repeat(x, repeats, axis)


def reshape(
    x: Tensor, shape: Integers, /, *more: SupportsIndex, order: str = "C", copy: bool | None = None
) -> Tensor:
    """`afield.reshape` of this tensor. The lengths may be separate arguments."""
    lengths = integers((shape, *more) if more else shape)
    if order == "C":
        return namespace.reshape(x, lengths, copy=copy)
    if order == "F":
        return namespace.reshape(x.T, lengths[::-1], copy=copy).T
    raise ValueError(f"order must be 'C' or 'F', not {order!r}")


def searchsorted(
    x: Tensor, v: Operand, side: Literal["left", "right"] = "left", sorter: Operand | None = None
) -> Tensor:
    """`afield.searchsorted` in this tensor."""
    return namespace.searchsorted(x, v, side, sorter)


def sort(
    x: Tensor, axis: SupportsIndex = -1, kind: str | None = None, *, stable: bool | None = None
) -> None:
    """Sorts the tensor in place. It is stable whatever the `kind`, unless told not to."""
    x[...] = namespace.sort(x, integer(axis), stable=stable is not False)


def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    """`afield.squeeze` of this tensor."""
    return namespace.squeeze(x, axis)


def swapaxes(x: Tensor, axis1: SupportsIndex, axis2: SupportsIndex, /) -> Tensor:
    """A view with two axes swapped."""
    first, second = (normalize_axis_index(integer(axis), x.ndim) for axis in (axis1, axis2))
    axes = list(range(x.ndim))
    axes[first], axes[second] = second, first
    return namespace.permute_dims(x, axes)


def take(
    x: Tensor,
    indices: Operand,
    axis: SupportsIndex | None = None,
    out: Any = None,
    mode: Literal["raise", "wrap", "clip"] = "raise",
) -> Tensor:
    """`afield.take` from this tensor. `mode` says what becomes of an index out of range."""
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    if mode != "raise":
        length = x.size if axis is None else x.shape[normalize_axis_index(integer(axis), x.ndim)]
        indices = namespace.asarray(indices, device=x.device)
        indices = indices % length if mode == "wrap" else namespace.clip(indices, 0, length - 1)
    return store(namespace.take(x, indices, axis), out)


def tobytes(x: Tensor, order: Literal["C", "F"] = "C") -> bytes:
    """Reads the elements as raw bytes."""
    return x.numpy().tobytes(order)


def tolist(x: Tensor) -> Any:
    """Reads the elements as nested lists of Python numbers."""
    return x.numpy().tolist()


def trace(
    x: Tensor,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: DTypeLike | None = None,
    out: Any = None,
) -> Tensor:
    """The sum of a diagonal of two axes."""
    return sum(diagonal(x, offset, axis1, axis2), -1, dtype, out)


def transpose(x: Tensor, *axes: Any) -> Tensor:
    """`afield.permute_dims` of this tensor. The axes may be separate arguments."""
    return namespace.permute_dims(x, axes[0] if len(axes) == 1 else axes or None)
