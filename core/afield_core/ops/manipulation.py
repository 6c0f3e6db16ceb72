"""Ops that copy elements into a new arrangement."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from afield_core.op import DataDependent, Labels, Op, Recorded, Spreading, ZeroD
from afield_core.ops.indexing import untaken
from afield_core.ops.rules.chain_rule import along, padded_along
from afield_core.ops.rules.inference import allocatable, probe_dtype, spec_of, with_length
from afield_core.ops.rules.spreading import along_labels, free_but, whole
from afield_core.ops.rules.widening import total
from afield_core.spec import Array, Scalar, Shape, Spec


def _infer_concat(*operands: Spec | Scalar, axis: int | None) -> Spec:
    dtype = probe_dtype(_concat, *operands, axis=axis)
    shapes = [spec_of(operand).shape for operand in operands]
    if axis is None:
        return allocatable((sum(map(math.prod, shapes)),), dtype)
    if len({with_length(shape, axis, 0) for shape in shapes}) > 1:
        raise ValueError(f"shapes to join may differ only along axis {axis}, unlike {shapes}")
    return allocatable(with_length(shapes[0], axis, sum(shape[axis] for shape in shapes)), dtype)


def _concat(xp: Any, *operands: Array, axis: int | None) -> Any:
    return xp.concat(operands, axis=axis)


def _concat_labels(*operands: Spec | Scalar, axis: int | None) -> Labels:
    terms = [free_but(x, axis) for x in operands]
    return Labels(terms, terms[0])


def _concat_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    axis = at.attributes["axis"]
    shapes = [at.shape(each) for each in range(index + 1)]
    *earlier, length = [math.prod(shape) if axis is None else shape[axis] for shape in shapes]
    part = along(g, axis or 0, slice(sum(earlier), sum(earlier) + length))
    return xp.reshape(part, shapes[-1]) if axis is None else part


def _infer_stack(*operands: Spec | Scalar, axis: int) -> Spec:
    dtype = probe_dtype(_stack, *operands, axis=axis)
    shape, *others = {spec_of(operand).shape for operand in operands}
    if others:
        raise ValueError(f"tensors to stack must have one shape, not {shape} and {others[0]}")
    axis = normalize_axis_index(axis, len(shape) + 1)
    return allocatable((*shape[:axis], len(operands), *shape[axis:]), dtype)


def _stack(xp: Any, *operands: Array, axis: int) -> Any:
    return xp.stack(operands, axis=axis)


def _repeated(shape: Shape, axis: int | None) -> tuple[Shape, int]:
    shape = (math.prod(shape),) if axis is None or not shape else shape
    return shape, normalize_axis_index(axis or 0, len(shape))


def _infer_repeat(x: Spec, *, repeats: int, axis: int | None) -> Spec:
    shape, axis = _repeated(x.shape, axis)
    return allocatable(with_length(shape, axis, shape[axis] * repeats), x.dtype)


def _repeat_labels(x: Spec, *counts: Spec, axis: int | None, **_: int) -> Labels:
    term = free_but(x, ())
    if axis is None and x.ndim != 1:
        # Flattened, it can be cut along its first axis, where one count serves all elements.
        first = term[:1] if all(n.size == 1 for n in counts) else ()
        return Labels([first + (None,) * (x.ndim - len(first)), *map(whole, counts)], first)
    return Labels([term, *[term[axis or 0 :][: n.ndim] for n in counts]], term)


def _repeat_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    shape, axis = _repeated(at.shape(0), at.attributes["axis"])
    copies = xp.reshape(g, (*shape[: axis + 1], at.attributes["repeats"], *shape[axis + 1 :]))
    return xp.reshape(total(xp, copies, axis + 1, keepdims=False), at.shape(0))


def _infer_repeat_each(x: Spec, repeats: Spec, *, axis: int | None) -> DataDependent:
    shape, axis = _repeated(x.shape, axis)
    if repeats.dtype.kind not in "biu":
        raise TypeError(f"repeats must be integers, not {repeats.dtype}")
    if repeats.shape not in ((), (1,), (shape[axis],)):
        raise ValueError(f"repeats of shape {repeats.shape} do not match length {shape[axis]}")
    return DataDependent()


def _repeat_each(xp: Any, x: Array, repeats: Array, *, axis: int | None) -> Any:
    # The standard allows uint64, which NumPy will not convert by itself.
    return xp.repeat(x, repeats.astype(np.intp), axis=axis)


def _repeat_each_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    # Unlike a second `repeat`, this search does not wait for its own length.
    shape, axis = _repeated(at.shape(0), at.attributes["axis"])
    ends = xp.cumulative_sum(xp.broadcast_to(at.operand(1), (shape[axis],)), dtype=xp.int64)
    positions = xp.searchsorted(ends, xp.arange(g.shape[axis], device=g.device), side="right")
    return untaken(xp, at, g, positions, at.shape(0), at.attributes["axis"])


def _roll(xp: Any, x: Array, *, shift: tuple[int, ...], axis: tuple[int, ...] | None) -> Any:
    return xp.roll(x, shift, axis=axis)


def _roll_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return xp.roll(g, [-shift for shift in at.attributes["shift"]], axis=at.attributes["axis"])


def _infer_tile(x: Spec, *, repetitions: tuple[int, ...]) -> Spec:
    rank = max(x.ndim, len(repetitions))
    lengths, counts = ((1,) * (rank - len(each)) + each for each in (x.shape, repetitions))
    return allocatable(tuple(a * b for a, b in zip(lengths, counts, strict=True)), x.dtype)


def _tile(xp: Any, x: Array, *, repetitions: tuple[int, ...]) -> Any:
    return xp.tile(x, repetitions)


def _tile_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    shape = at.shape(0)
    counts, lengths = (
        (1,) * (g.ndim - len(each)) + each for each in (at.attributes["repetitions"], shape)
    )
    tiles = xp.reshape(g, [n for pair in zip(counts, lengths, strict=True) for n in pair])
    return xp.reshape(total(xp, tiles, tuple(range(0, tiles.ndim, 2)), keepdims=False), shape)


def _infer_diff(x: Spec, *, axis: int, n: int) -> Spec:
    if n < 1:
        raise ValueError(f"the order of a difference cannot be {n}")
    dtype = probe_dtype(_diff, x, axis=axis, n=1)
    return Spec(with_length(x.shape, axis, max(x.shape[axis] - n, 0)), dtype)


def _diff(xp: Any, x: Array, *, axis: int, n: int) -> Any:
    return xp.diff(x, n=n, axis=axis)


def _diff_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    axis, n = at.attributes["axis"], at.attributes["n"]
    if not g.shape[axis]:
        return None
    return xp.diff(padded_along(xp, -g if n % 2 else g, axis, n, n), n=n, axis=axis)


CONCAT = Op(
    "concat",
    _infer_concat,
    _concat,
    cost=1.5,
    gradient=_concat_gradient,
    spreading=Spreading(_concat_labels, "concat"),
)
DIFF = Op(
    "diff",
    _infer_diff,
    _diff,
    cost=lambda x, *, axis, n: 1.5 * x.size * n,
    gradient=_diff_gradient,
    spreading=Spreading(along_labels, "diff"),
)
REPEAT = Op(
    "repeat",
    _infer_repeat,
    lambda xp, x, *, repeats, axis: xp.repeat(x, repeats, axis=axis),
    cost=3,
    gradient=_repeat_gradient,
    spreading=Spreading(_repeat_labels),
)
REPEAT_EACH = Op(
    "repeat_each",
    _infer_repeat_each,
    _repeat_each,
    gradient=_repeat_each_gradient,
    spreading=Spreading(_repeat_labels),
)
ROLL = Op(
    "roll",
    lambda x, **how: Spec(x.shape, probe_dtype(_roll, x, **how)),
    _roll,
    cost=1.5,
    gradient=_roll_gradient,
    zero_d=ZeroD.ARRAY,
    spreading=Spreading(along_labels, "roll"),
)
STACK = Op(
    "stack",
    _infer_stack,
    _stack,
    cost=1.5,
    gradient=lambda xp, at, g, index: along(g, at.attributes["axis"], index),
    spreading=Spreading(rule="stack"),
)
TILE = Op(
    "tile",
    _infer_tile,
    _tile,
    cost=2,
    gradient=_tile_gradient,
    zero_d=ZeroD.ARRAY,
    spreading=Spreading(rule="tile"),
)
