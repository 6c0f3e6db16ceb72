"""Reads and writes through an index.

An index is a `pattern` attribute, with one entry for each of its parts, and operands for what
changes from one turn of a loop to the next, so that the loop's ops all have one signature.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from afield_core.op import DataDependent, Effect, Labels, Op, Recorded, Spreading, ZeroD
from afield_core.ops.rules.chain_rule import WRITES
from afield_core.ops.rules.inference import (
    allocatable,
    broadcast,
    probe,
    probe_dtype,
    require_assignable,
    require_writable,
    shape_of,
    spec_of,
    with_length,
)
from afield_core.ops.rules.spreading import free_but
from afield_core.ops.rules.widening import summing_dtype
from afield_core.spec import Array, Scalar, Shape, Spec

WHOLE = ":"
# The next operand: an integer or a 0-d tensor.
POSITION = "i"
# The next operand: a tensor of integers or a mask.
ARRAY = "a"
# The next three operands: the start, stop and step of a slice. Their values decide the shape, which
# inference may not see. So a client works the shape out by itself, and only a device infers this.
SPAN = "s"
# A pair is the length and the step of a slice, and the next operand is its start. None, Ellipsis
# and the bools mean what they do to NumPy.
Entry: TypeAlias = str | tuple[int, int] | bool | EllipsisType | None
Pattern: TypeAlias = tuple[Entry, ...]

_EVERYTHING = slice(None)
_LONGEST_COMPILED = 16
# Each entry as Python, with a gap for each operand.
_SOURCES: dict[Entry, str] = {
    WHOLE: ":",
    POSITION: "index({})",
    SPAN: "{}:{}:{}",
    ARRAY: "{}",
    None: "None",
    Ellipsis: "...",
}


def key_of(pattern: Pattern, operands: Sequence[Any]) -> tuple[Any, ...]:
    """The index as NumPy takes it."""
    remaining = iter(operands)
    key: list[Any] = []
    for entry in pattern:
        if entry == POSITION:
            key.append(operator.index(next(remaining)))
        elif entry == WHOLE:
            key.append(_EVERYTHING)
        elif entry == SPAN:
            key.append(slice(next(remaining), next(remaining), next(remaining)))
        elif isinstance(entry, tuple):
            length, step = entry
            start = next(remaining)
            stop = start + length * step
            key.append(slice(start, stop if stop >= 0 else None, step))
        else:
            key.append(next(remaining) if entry == ARRAY else entry)
    return tuple(key)


@functools.lru_cache(1024)
def _compiled(template: str, *, pattern: Pattern) -> Callable[..., Any] | None:
    """A kernel that builds its key without a loop. All of its source comes from this module."""
    if not 0 < len(pattern) <= _LONGEST_COMPILED or not all(entry in _SOURCES for entry in pattern):
        return None
    key = ", ".join(_SOURCES[entry] for entry in pattern)
    operands = [f"operand{n}" for n in range(key.count("{}"))]
    names: dict[str, Callable[..., Any]] = {"index": operator.index}
    exec(template.format(operands=", ".join(operands), key=key.format(*operands)), names)
    return names["kernel"]


_bind_select = functools.partial(_compiled, "def kernel(x, {operands}): return x[{key}]")
_bind_setitem = functools.partial(_compiled, "def kernel(x, value, {operands}): x[{key}] = value")


def _is_mask(operand: Spec | Scalar) -> bool:
    return isinstance(operand, Spec) and operand.dtype.kind == "b"


def require_mask_fits(mask: Shape, indexed: Shape) -> None:
    # NumPy lets a mask with no elements along an axis index any length.
    if any(have not in (0, want) for have, want in zip(mask, indexed, strict=True)):
        raise IndexError(f"a mask of shape {mask} cannot index axes of lengths {indexed}")


def _selected_shape(shape: Shape, pattern: Pattern, operands: Sequence[Spec | Scalar]) -> Shape:
    """The shape of what the index selects, if each mask picks a single element."""
    indexed = len(operands) + pattern.count(WHOLE) - 2 * pattern.count(SPAN)
    indexed += sum(len(shape_of(operand)) - 1 for operand in operands if _is_mask(operand))
    if indexed > len(shape):
        raise IndexError(f"too many indices: {indexed} for a tensor of shape {shape}")
    remaining: Iterator[Any] = iter(operands)
    axes = iter(shape)
    lengths: list[int] = []
    # Positions, arrays and bools broadcast together. These are their shapes and their places.
    picks: list[Shape] = []
    places: list[int] = []
    first_axis = 0
    for place, entry in enumerate(pattern):
        if entry is None:
            lengths.append(1)
        elif entry is Ellipsis:
            lengths.extend(next(axes) for _ in range(len(shape) - indexed))
        elif entry == WHOLE:
            lengths.append(next(axes))
        elif entry == SPAN:
            span = slice(next(remaining), next(remaining), next(remaining))
            lengths.append(len(range(next(axes))[span]))
        elif isinstance(entry, tuple):
            next(remaining), next(axes)
            lengths.append(entry[0])
        else:
            first_axis = first_axis if places else len(lengths)
            places.append(place)
            if isinstance(entry, bool):
                picks.append((int(entry),))
                continue
            index = spec_of(next(remaining))
            if _is_mask(index):
                require_mask_fits(index.shape, tuple(next(axes) for _ in index.shape))
                picks.append((1,))
            elif index.dtype.kind in "iu":
                next(axes)
                picks.append(index.shape)
            else:
                raise IndexError(f"an index must hold integers or bools, not {index.dtype}")
    lengths.extend(axes)
    try:
        picked = broadcast(*picks)
    except ValueError as mismatch:
        raise IndexError(f"the index arrays do not match: {mismatch}") from None
    # As in NumPy, picks that are apart put their axes first.
    if places and places[-1] - places[0] >= len(places):
        first_axis = 0
    return (*lengths[:first_axis], *picked, *lengths[first_axis:])


def _infer_slice(x: Spec, *operands: Spec | Scalar, pattern: Pattern) -> Spec:
    return x._replace(shape=_selected_shape(x.shape, pattern, operands))


def _infer_gather(x: Spec, *operands: Spec | Scalar, pattern: Pattern) -> Spec | DataDependent:
    shape = _selected_shape(x.shape, pattern, operands)
    if not any(map(_is_mask, operands)):
        return allocatable(shape, x.dtype)
    return DataDependent(most_bytes=x.nbytes if len(operands) == 1 else 0)


def _select(xp: Any, x: Array, *operands: Any, pattern: Pattern) -> Any:
    return x[key_of(pattern, operands)]


def _infer_setitem(
    target: Spec, value: Spec | Scalar, *operands: Spec | Scalar, pattern: Pattern
) -> list[Spec]:
    require_writable(target)
    shape = _selected_shape(target.shape, pattern, operands)
    if not isinstance(value, Spec):
        with np.errstate(all="ignore"):
            np.empty(1, target.dtype)[0 if ARRAY not in pattern else [0]] = value
    elif value.ndim and not shape and Ellipsis not in pattern:
        # Whether a single element takes an array of one depends on the dtype and on NumPy's age.
        np.empty((), target.dtype)[()] = value.stand_in()
    elif not any(map(_is_mask, operands)):
        require_assignable(value.shape, shape)
    elif pattern == (ARRAY,) and shape_of(operands[0]) == target.shape and value.ndim > 1:
        raise TypeError(f"a mask over every axis takes a 0-d or 1-d value, not {value.ndim}-d")
    return []


def _setitem(xp: Any, target: Array, value: Any, *operands: Any, pattern: Pattern) -> None:
    target[key_of(pattern, operands)] = value


def _indexing_cost(x: Spec, *operands: Spec | Scalar, pattern: Pattern) -> float:
    """By what is selected, so that one element of a huge tensor is cheap."""
    selected = math.prod(_selected_shape(x.shape, pattern, operands))
    masked = max((spec_of(each).size for each in operands if _is_mask(each)), default=1)
    return selected * masked * (5.0 if ARRAY in pattern else 1.0)


def _infer_take(x: Spec, indices: Spec | Scalar, *, axis: int | None) -> Spec:
    indices = spec_of(indices)
    if indices.dtype.kind not in "biu":
        raise TypeError(f"take needs integer indices, not {indices.dtype}")
    shape = (x.size,) if axis is None or not x.shape else x.shape
    axis = normalize_axis_index(axis or 0, len(shape))
    taken = shape[:axis] + indices.shape + shape[axis + 1 :]
    return _picked_from(shape[axis], allocatable(taken, x.dtype))


def _infer_take_along_axis(x: Spec, indices: Spec, *, axis: int | None) -> Spec:
    # One of NumPy's checks needs no data: that of the ranks, the axis and the index dtype.
    probe_dtype(
        lambda xp, a, b: xp.take_along_axis(a, xp.zeros_like(b), axis),
        Spec((1,) * x.ndim, x.dtype),
        Spec((1,) * indices.ndim, indices.dtype),
    )
    shape = (x.size,) if axis is None else x.shape
    try:
        taken = broadcast(with_length(shape, axis or 0, 1), indices.shape)
    except ValueError:
        raise IndexError(f"indices of shape {indices.shape} do not match shape {shape}") from None
    return _picked_from(shape[axis or 0], allocatable(taken, x.dtype))


def _take_along_axis_labels(x: Spec, indices: Spec, *, axis: int | None) -> Labels:
    return Labels([free_but(x, axis), free_but(indices, axis)], free_but(indices, axis))


def _picked_from(length: int, result: Spec) -> Spec:
    if result.size and not length:
        raise IndexError("no element can be taken from an axis of length 0")
    return result


def _infer_scatter_add(
    values: Spec, *operands: Spec | Scalar, pattern: Pattern, shape: Shape
) -> Spec:
    selected = _selected_shape(shape, pattern, operands)
    if values.shape != selected and not any(map(_is_mask, operands)):
        raise ValueError(f"values of shape {values.shape} do not fit an index of shape {selected}")
    return allocatable(shape, values.dtype)


def _scatter_add(xp: Any, values: Array, *operands: Any, pattern: Pattern, shape: Shape) -> Any:
    """Zeros of `shape`, with `values` added where the index points, as often as it does."""
    total, key = xp.zeros(shape, dtype=values.dtype), key_of(pattern, operands)
    if ARRAY in pattern:
        xp.add.at(total, key, values)
    else:
        total[key] = values
    return total


def _at(xp: Any, target: Array, *operands: Any, ufunc: str, pattern: Pattern) -> None:
    """The operands are the ufunc's second, if it has one, and then the index."""
    if not isinstance(found := vars(np).get(ufunc), np.ufunc):
        raise ValueError(f"NumPy has no ufunc {ufunc!r:.40}")
    found.at(target, key_of(pattern, operands[found.nin - 1 :]), *operands[: found.nin - 1])


def _infer_at(target: Spec, *operands: Spec | Scalar, ufunc: str, pattern: Pattern) -> list[Spec]:
    require_writable(target)
    found: np.ufunc = getattr(np, ufunc)
    values, index = operands[: found.nin - 1], operands[found.nin - 1 :]
    selected = _selected_shape(target.shape, pattern, index)
    probe(lambda xp, *given: found.at(given[0], [0], *given[1:]), *_flat(target, *values))
    for value in () if any(map(_is_mask, index)) else values:
        require_assignable(shape_of(value), selected)
    return []


def _flat(*operands: Spec | Scalar) -> list[Spec | Scalar]:
    return [Spec((1,), x.dtype) if isinstance(x, Spec) else x for x in operands]


def _at_cost(target: Spec, *operands: Spec | Scalar, ufunc: str, pattern: Pattern) -> float:
    return 10 * _indexing_cost(target, *operands[getattr(np, ufunc).nin - 1 :], pattern=pattern)


def _index_of(at: Recorded) -> list[Any]:
    return [at.operand(each) for each in range(1, at.count)]


def _summable(xp: Any, g: Any, picks: int) -> Any:
    """In a dtype that holds the sum, should all the picks name one element."""
    return xp.asarray(g, summing_dtype(g.dtype, picks))


def _select_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    operands = _index_of(at)
    if ARRAY in at.attributes["pattern"]:
        arrays = [x.shape for x in operands if hasattr(x, "dtype") and x.dtype.kind != "b"]
        g = _summable(xp, g, math.prod(broadcast(*arrays)))
    return at.issue(SCATTER_ADD, g, *operands, shape=at.shape(0), **at.attributes)


def _scatter_add_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    pattern = at.attributes["pattern"]
    return at.issue(GATHER if ARRAY in pattern else SLICE, g, *_index_of(at), pattern=pattern)


def untaken(xp: Any, at: Recorded, g: Any, positions: Any, shape: Shape, axis: int | None) -> Any:
    """The gradient of a `take` from a tensor of `shape`."""
    if axis is None or not shape:
        return xp.reshape(untaken(xp, at, g, positions, (math.prod(shape),), 0), shape)
    if positions.dtype.kind == "b":
        positions = xp.astype(positions, xp.int64)
    pattern = (WHOLE,) * (axis % len(shape)) + (ARRAY,)
    g = _summable(xp, g, positions.size)
    return at.issue(SCATTER_ADD, g, positions, pattern=pattern, shape=shape)


def _take_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return untaken(xp, at, g, at.operand(1), at.shape(0), at.attributes["axis"])


def grid_line(xp: Any, g: Any, axis: int, length: int) -> Any:
    """Positions that count along one axis of `g`, and broadcast along the others."""
    return xp.reshape(xp.arange(length, device=g.device), with_length((1,) * g.ndim, axis, length))


def untaken_along(xp: Any, at: Recorded, g: Any, positions: Any, axis: int | None) -> Any:
    """The gradient of a `take_along_axis` from the first operand."""
    shape = at.shape(0)
    if axis is None:
        return untaken(xp, at, g, positions, shape, None)
    lines = [
        positions if each == axis % g.ndim else grid_line(xp, g, each, length)
        for each, length in enumerate(shape)
    ]
    g = _summable(xp, g, g.shape[axis])
    return at.issue(SCATTER_ADD, g, *lines, pattern=(ARRAY,) * g.ndim, shape=shape)


SLICE = Op(
    "slice",
    _infer_slice,
    _select,
    Effect.VIEW,
    gradient=_select_gradient,
    zero_d=ZeroD.ARRAY,
    bind=_bind_select,
    spreading=Spreading(rule="slice"),
)
# An index with arrays or bools, or one that names a single element: NumPy copies these.
GATHER = Op(
    "getitem",
    _infer_gather,
    _select,
    cost=_indexing_cost,
    gradient=_select_gradient,
    bind=_bind_select,
    spreading=Spreading(rule="select"),
)
SETITEM = Op(
    "setitem",
    _infer_setitem,
    _setitem,
    Effect.ASSIGN,
    cost=lambda target, value, *operands, pattern: _indexing_cost(
        target, *operands, pattern=pattern
    ),
    gradient=WRITES,
    early_errors=(IndexError, ValueError),
    bind=_bind_setitem,
    spreading=Spreading(rule="assign"),
)
# `ufunc.at`. It runs whole, so a client issues it only where it is brief.
UFUNC_AT = Op(
    "ufunc_at",
    _infer_at,
    _at,
    Effect.UPDATE,
    cost=_at_cost,
    gradient=WRITES,
    early_errors=(IndexError,),
    spreading=Spreading(rule="assign"),
)
TAKE = Op(
    "take",
    _infer_take,
    lambda xp, x, indices, *, axis: xp.take(x, indices, axis=axis),
    cost=lambda x, indices, *, axis: 4.0 * _infer_take(x, indices, axis=axis).size,
    gradient=_take_gradient,
    spreading=Spreading(rule="take"),
)
TAKE_ALONG_AXIS = Op(
    "take_along_axis",
    _infer_take_along_axis,
    lambda xp, x, indices, *, axis: xp.take_along_axis(x, indices, axis=axis),
    cost=lambda x, indices, *, axis: 8.0 * _infer_take_along_axis(x, indices, axis=axis).size,
    gradient=lambda xp, at, g, index: untaken_along(xp, at, g, at.operand(1), **at.attributes),
    spreading=Spreading(_take_along_axis_labels, "take_along_axis"),
)
SCATTER_ADD = Op(
    "scatter_add",
    _infer_scatter_add,
    _scatter_add,
    gradient=_scatter_add_gradient,
    cost=lambda values, *operands, pattern, shape: (
        math.prod(shape) + values.size * (20.0 if ARRAY in pattern else 1.0)
    ),
    zero_d=ZeroD.ARRAY,
    spreading=Spreading(rule="scatter"),
)
