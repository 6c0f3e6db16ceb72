"""NumPy's ways to view, join and select that are made of other functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from afield import _standard as xp
from afield._array import memory
from afield._array.flat import repeated
from afield._array.tensor import Operand, Tensor
from afield._beyond import products, shapes
from afield._dispatch import apply
from afield._dispatch.arguments import Integers, integer, integers, optional_integers
from afield._dispatch.subscripts import holds_tensors
from afield._numpy import on_client, on_worker
from afield._numpy.creation import on_axis, with_rank
from afield_core.ops import layout

__all__ = [
    "apply_over_axes", "as_strided", "atleast_1d", "atleast_2d", "atleast_3d", "block",
    "broadcast_arrays", "compress", "concatenate", "diagflat", "dsplit", "extract", "fliplr",
    "flipud", "hsplit", "hstack", "isfortran", "ix_", "may_share_memory", "reshape", "resize",
    "rollaxis", "rot90", "select", "shares_memory", "sliding_window_view", "stack", "take",
    "trim_zeros", "unravel_index", "vsplit", "vstack", "where",
]  # fmt: skip


def _at_least(name: str) -> Callable[..., Any]:
    def function(*arys: Any) -> Any:
        # A NumPy array stays one, so that a write through the result reaches it.
        found = [getattr(np if isinstance(x, np.ndarray) else shapes, name)(x) for x in arys]
        return found[0] if len(found) == 1 else tuple(found)

    return function


atleast_1d, atleast_2d, atleast_3d = map(_at_least, ("atleast_1d", "atleast_2d", "atleast_3d"))


def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Any, ...]:
    """The arrays at their common shape. A NumPy array stays one."""
    shape = np.broadcast_shapes(*map(np.shape, args))
    libraries: list[Any] = [np if isinstance(x, np.ndarray) else xp for x in args]
    return tuple(
        library.asarray(x) if np.shape(x) == shape else library.broadcast_to(x, shape)
        for library, x in zip(libraries, args, strict=True)
    )


def _cast_first(arrays: Any, dtype: Any, casting: Any) -> list[Tensor]:
    parts = list(map(xp.asarray, arrays))
    dtype = xp.result_type(*parts) if dtype is None else dtype
    return [part.astype(dtype, casting=casting, copy=False) for part in parts]


def _joining(join: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda arrays, axis=0, *, dtype=None, casting="same_kind": join(
        _cast_first(arrays, dtype, casting), axis
    )


def _stacking(stack: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda tup, *, dtype=None, casting="same_kind": stack(_cast_first(tup, dtype, casting))


concatenate, stack = map(_joining, (xp.concat, xp.stack))
hstack, vstack = map(_stacking, (shapes.hstack, shapes.vstack))


def reshape(a: Operand, /, shape: Integers, order: str = "C", *, copy: bool | None = None) -> Any:
    """The same elements in another shape, taken and placed in that order."""
    return xp.asarray(a).reshape(shape, order=order, copy=copy)


def fliplr(m: Operand) -> Tensor:
    """A view with the columns reversed."""
    return xp.flip(m, 1)


def flipud(m: Operand) -> Tensor:
    """A view with the rows reversed."""
    return xp.flip(m, 0)


def rot90(m: Operand, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    """A view that is turned `k` times from the first of two axes towards the second."""
    m = xp.asarray(m)
    first, second = normalize_axis_tuple(integers(axes), m.ndim)
    turned = xp.flip(m, ((), (second,), (first, second), (first,))[int(k % 4)])
    return turned.swapaxes(first, second) if k % 2 else turned


def rollaxis(a: Tensor, axis: int, start: int = 0) -> Tensor:
    """A view with one axis moved to before the axis `start`."""
    axis = normalize_axis_index(axis, a.ndim)
    start = start if start == a.ndim else normalize_axis_index(start, a.ndim)
    return xp.moveaxis(a, axis, start - (axis < start))


def _splitting(axis: int, least: int) -> Callable[..., list[Tensor]]:
    def function(ary: Operand, indices_or_sections: Any) -> list[Tensor]:
        """`split` along the axis that the function is named for."""
        if np.ndim(ary) < least:
            raise ValueError(f"this split needs at least {least} axes")
        return shapes.split(ary, indices_or_sections, min(axis, np.ndim(ary) - 1))

    return function


vsplit, hsplit, dsplit = _splitting(0, 2), _splitting(1, 1), _splitting(2, 3)


def as_strided(
    x: Operand, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True
) -> Tensor:
    """A view with any shape and strides that stay within the memory of `x`. It waits."""
    x = xp.asarray(x)
    shape, strides = x.shape if shape is None else integers(shape), optional_integers(strides)
    options = {"offset": 0, "writeable": bool(writeable)}
    return apply(layout.AS_STRIDED, x, shape=shape, strides=strides, **options)  # type: ignore[arg-type]


def sliding_window_view(
    x: Operand, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Tensor:
    """A view of every window, whose axes come last."""
    window, axis = integers(window_shape), optional_integers(axis)
    return apply(layout.WINDOWS, xp.asarray(x), window=window, axis=axis, writeable=bool(writeable))


def isfortran(a: Tensor) -> bool:
    """Whether it is contiguous in Fortran's order, and not in C's. It waits."""
    return bool(a.flags.fnc)


def shares_memory(a: Any, b: Any, /, max_work: int = -1) -> bool:
    """Whether two tensors have an element in common. It waits."""
    are_tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
    return are_tensors and memory.shares_memory(a, b, is_exact=max_work != 0)


def may_share_memory(a: Any, b: Any, /, max_work: int = 0) -> bool:
    """Whether the bounds of their memory overlap. It waits."""
    return shares_memory(a, b, max_work or 0)


def block(arrays: Any) -> Tensor:
    """Joins nested lists of blocks. The innermost lists run along the last axis."""
    # NumPy checks the nesting, and tells the rank.
    rank = np.block(_as_single_elements(arrays)).ndim

    def joined(nested: Any) -> tuple[Tensor, int]:
        if type(nested) is not list:
            return with_rank(xp.asarray(nested), rank), 0
        parts, depths = zip(*map(joined, nested), strict=True)
        return xp.concat(parts, -1 - depths[0]), depths[0] + 1

    return joined(arrays)[0] if type(arrays) is list else xp.asarray(arrays, copy=True)


def _as_single_elements(nested: Any) -> Any:
    """Of each list it keeps the part with the most axes, if all are nested equally deep."""
    if type(nested) is not list:
        return nested if type(nested) is tuple else np.zeros((1,) * np.ndim(nested))
    parts = list(map(_as_single_elements, nested))
    np.block(parts)
    return [max(parts, key=np.ndim)]


def resize(a: Operand, new_shape: Integers) -> Tensor:
    """The flattened elements, repeated or cut to fill a new shape."""
    a, shape = xp.asarray(a), integers(new_shape)
    if not (a.size and min(shape, default=1) > 0):
        return xp.zeros(shape, a.dtype, device=a.device)
    values: Any = repeated(a, a, math.prod(shape))
    return xp.broadcast_to(values, math.prod(shape)).copy().reshape(shape)


def diagflat(v: Operand, k: int = 0) -> Tensor:
    """A matrix with the flattened `v` on its `k`-th diagonal."""
    return products.diag(shapes.ravel(v), k)


def trim_zeros(filt: Operand, trim: str = "fb", axis: Any = None) -> Tensor:
    """A view without the zeros at the front, the back or both. It waits."""
    filt, ends = xp.asarray(filt), trim.lower()
    if ends not in ("fb", "bf", "f", "b"):
        raise ValueError(f"trim is 'f', 'b' or 'fb', not {trim!r}")
    key = [slice(None)] * filt.ndim
    for each in normalize_axis_tuple(range(filt.ndim) if axis is None else axis, filt.ndim):
        (kept,) = xp.nonzero(xp.any(filt, tuple({*range(filt.ndim)} - {each})))
        first, last = kept[[0, -1]].tolist() if kept.size else (0, -1)
        is_all = not kept.size
        key[each] = slice(first if "f" in ends else 0, last + 1 if "b" in ends or is_all else None)
    return filt[tuple(key)] if key else filt


def where(condition: Operand, /, *values: Any) -> Any:
    """As `afield.where`, but None is a value, which no tensor can hold."""
    return (
        NotImplemented if any(value is None for value in values) else xp.where(condition, *values)
    )


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Operand = 0) -> Tensor:
    """For each element, the choice of the first condition that holds."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError("select needs one choice for each condition, and at least one")
    conditions = list(map(xp.asarray, condlist))
    if any(condition.dtype.kind != "b" for condition in conditions):
        raise TypeError("the conditions of select must be boolean")
    *choices, last = (
        x if type(x) in (int, float, complex) else xp.asarray(x) for x in (*choicelist, default)
    )
    result = xp.asarray(last, xp.result_type(*choices, last))
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = xp.where(condition, choice, result)
    return result


def take(a: Operand, indices: Operand, axis: int | None = None, *, mode: str) -> Tensor:
    """`take`, with an index out of range wrapped or clipped."""
    a = xp.asarray(a)
    if mode not in ("wrap", "clip", "raise") or not a.size:
        return NotImplemented  # type: ignore[no-any-return]
    length = a.size if axis is None else a.shape[normalize_axis_index(integer(axis), a.ndim)]
    return xp.take(a, within(indices, length, mode), axis)


def within(indices: Any, length: int, mode: str) -> Any:
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    # A narrow dtype may not hold the length, and a truth value counts as 0 or 1.
    is_tensor = holds_tensors(indices)
    indices = xp.asarray(indices, np.intp) if is_tensor else np.asarray(indices, np.intp)
    if mode == "raise":
        return indices
    return np.mod(indices, length) if mode == "wrap" else np.clip(indices, 0, length - 1)


def compress(condition: Any, a: Operand, axis: int | None = None) -> Tensor:
    """The slices along `axis` where the condition holds. With a tensor for that, it waits."""
    if np.ndim(condition) != 1:
        raise ValueError("the condition of compress must have one axis")
    a = xp.asarray(a)
    positions = np.nonzero(condition)[0]
    # Only the values tell whether a condition that is too long reaches beyond the end.
    taken = xp.take(a, positions, axis)
    is_long = np.size(condition) > (a.size if axis is None else a.shape[axis])
    return taken.wait() if is_long else taken


def extract(condition: Operand, arr: Operand) -> Tensor:
    """`compress` of the flattened operands."""
    return compress(np.ravel(condition), arr)


def ix_(*args: Operand) -> tuple[Tensor, ...]:
    """Vectors of indices, each along an axis of its own, which together select a block."""
    lines = [xp.asarray(x, None if np.size(x) else int) for x in args]
    if any(line.ndim != 1 for line in lines):
        raise ValueError("each index of ix_ must have one axis")
    lines = [xp.nonzero(line)[0] if line.dtype.kind == "b" else line for line in lines]
    return tuple(on_axis(line, axis, len(lines)) for axis, line in enumerate(lines))


def unravel_index(indices: Operand, shape: Integers, order: str = "C") -> tuple[Tensor, ...]:
    """The index along each axis of positions in the flattened shape. It waits."""
    if not (lengths := integers(shape)):
        return on_client.call(np.unravel_index, (indices, ()), {})  # type: ignore[no-any-return]
    found = on_worker.call("unravel_index", indices, lengths, order=order)
    return found if type(found) is tuple else (found,)


def apply_over_axes(func: Any, a: Operand, axes: Integers) -> Tensor:
    """Calls a reducing function on the tensor for each axis in turn, and keeps the axes."""
    a = xp.asarray(a)
    for axis in integers(axes):
        reduced = func(a, axis % a.ndim)
        if a.ndim - reduced.ndim not in (0, 1):
            raise ValueError("the function must keep every axis, or all but the one it is given")
        a = reduced if reduced.ndim == a.ndim else xp.expand_dims(reduced, axis)
    return a
