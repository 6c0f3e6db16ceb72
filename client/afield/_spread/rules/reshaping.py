"""Reshapes, which give a view exactly where NumPy's do."""

from __future__ import annotations

import math

import numpy as np

from afield import _standard as xp
from afield._array.tensor import Tensor
from afield._dispatch import apply
from afield._spread import cutting, moving, queueing
from afield._spread.call import Call, Rule, is_large, settled
from afield._spread.memory import Stride
from afield._spread.ordering import byte_strides, model_of
from afield._spread.rules.viewing import STILL, Copy, View, is_contiguous
from afield._spread.tensor import Cut, SpreadTensor, axis_of, held, joined
from afield_core.blocks import order_of
from afield_core.failure import Failure
from afield_core.ops import views
from afield_core.ops.layout import SHARES_MEMORY
from afield_core.ops.rules.inference import with_length
from afield_core.spec import Shape
from afield_proto.v1 import stream_pb2 as pb

# Up to so many rows of a tensor that is cut across them are taken one by one, with no resplit.
_FEW_ROWS = 16


def _reshape(call: Call) -> View | Copy | Tensor:
    (x,), shape = call.operands, call.spec.shape
    if (axes := _raveled_axes(x, call.attributes.get("order"))) != [*range(x.ndim)]:
        return xp.permute_dims(x, axes).ravel()
    copies = call.op is views.RAVEL and not is_contiguous(x.shape, byte_strides(x), x.itemsize)
    strides, merges = (None, True) if copies else _strides(x, shape)
    if strides is None:
        if call.op is views.RESHAPE_WITHOUT_COPY:
            raise ValueError("Unable to avoid creating a copy while reshaping.")
        return settled(_copied(x, shape, call), call.spec, call.group)
    found = _viewed(x, shape, merges)
    if not found and _cut_anew(x, shape, call):
        found = _viewed(x, shape, merges)
    if found:
        return View(*found, strides)
    return Copy(_copied(x, shape, call), strides, lambda changed: _copied(changed, x.shape, call))


def _raveled_axes(x: SpreadTensor, order: str | None) -> list[int]:
    axes, order = [*range(x.ndim)], (order or "C").upper()
    if order == "K":
        # NumPy's iterator decides where the axes go that are broadcast.
        walk = np.nditer([model_of(x), None], ["zerosize_ok"])
        return order_of(walk.operands[1])
    return axes[::-1] if order == "F" or (order == "A" and x.flags.fnc) else axes


def _strides(x: SpreadTensor, shape: Shape) -> tuple[list[Stride] | None, bool]:
    """Those of the view, or None if there is none, and whether it merges axes."""
    old = [each for each in zip(x.shape, x._steps, strict=True) if each[0] != 1]
    strides: list[Stride] = []
    # What is left of a run of elements that lie at equal steps.
    left, step, merges = 1, STILL, False
    for length in reversed(shape):
        if left == 1 and length != 1:
            left, step = old.pop()
        while left % length:
            (more, outer), merges, bytes_of = old.pop(), True, x._viewed_memory().bytes_of
            if bytes_of(outer) != bytes_of(step) * left:
                return None, True
            left *= more
        strides.append(STILL if length == 1 else step)
        left, step = left // length, (step[0], step[1] * length)
    return strides[::-1], merges


def _viewed(x: SpreadTensor, shape: Shape, merges: bool) -> tuple[list[Tensor], int | None] | None:
    """The view's pieces and axis, if each piece is made of whole rows of it."""
    own, axis, shapes = x._placed.axis, None, [shape]
    if own is not None:
        outer, inner = math.prod(x.shape[:own]), math.prod(x.shape[own + 1 :])
        fits = (n for n in range(len(shape)) if math.prod(shape[:n]) == outer and shape[n] > 1)
        if (axis := next(fits, None)) is None:
            return None
        row = math.prod(shape[axis + 1 :])
        if any(cut.stop * inner % row for cut in x._placed.cuts):
            return None
        shapes = [with_length(shape, axis, cut.length * inner // row) for cut in x._placed.cuts]
    pieces = [
        apply(views.RESHAPE, p, shape=each) for p, each in zip(x._pieces, shapes, strict=True)
    ]
    return (pieces, axis) if not merges or _are_views(pieces, x._pieces) else None


def _are_views(reshaped: list[Tensor], pieces: list[Tensor]) -> bool:
    """A piece may lie in another order than the whole would, and its worker has then copied it."""
    pairs = zip(reshaped, pieces, strict=True)
    shared = [apply(SHARES_MEMORY, *pair, is_exact=False) for pair in pairs]
    # What has failed is best left to fail where it is read.
    return all(type(each) is Failure or each for each in queueing.outcomes_of(pb.READ, shared))


def _cut_anew(x: SpreadTensor, shape: Shape, call: Call) -> bool:
    """Move a tensor to cuts that suit the shape, if nothing else sees its memory."""
    memory, axis = x._viewed_memory(), cutting.first_axis(x.shape)
    if x._mirror or memory.is_shared or len(memory.views) > 1 or x._strides:
        return False
    inner, row = math.prod(x.shape[axis + 1 :]), math.prod(shape[cutting.first_axis(shape) + 1 :])
    cuts = cutting.shares(x.shape[axis], call.group, row // math.gcd(row, inner))
    if not moving.is_little(x.nbytes * cuts[0].length / x.shape[axis] / 1.5, x.nbytes, call.group):
        return False
    x._audit()
    # Afterwards, its pieces are not those that would tell it.
    memory.known_order()
    moved = moving.recut(x, axis, cuts, call.group)
    # A cancel, or a lack of memory, must not cost the tensor.
    if any(type(each) is Failure for each in queueing.outcomes_of(pb.DESCRIBE, moved._pieces)):
        return False
    x._hold(moved)
    return True


def in_c_order(x: Tensor, call: Call) -> list[Tensor]:
    """Vectors that hold its elements in C order. They may be views of it."""
    own, first = axis_of(x), cutting.first_axis(x.shape)
    pieces = held(x)
    if own is not None and own != first:
        if math.prod(x.shape[:own]) <= _FEW_ROWS:
            pieces = [piece[row] for row in np.ndindex(x.shape[:own]) for piece in pieces]
        else:
            pieces = moving.parts(x, first, cutting.shares(x.shape[first], call.group))
    return [piece.reshape(-1) for piece in pieces]


def _copied(x: Tensor, shape: Shape, call: Call) -> Tensor:
    first = cutting.first_axis(x.shape)
    if axis_of(x) is None and x.ndim:
        # It may be a broadcast, which no one worker could write out.
        cuts = cutting.shares(x.shape[first], call.group)
        is_heavy = not moving.is_little(x.nbytes, 0, call.group)
        x = joined(moving.parts(x, first, cuts), first, call.group) if is_heavy else x
    flat, axis = joined(in_c_order(x, call), 0, call.group), cutting.first_axis(shape)
    best = cutting.best_axis(shape, call.group) if shape else axis
    if best != axis and math.prod(shape[:best]) <= _FEW_ROWS and is_large(x.nbytes, call.group):
        return _across_rows(flat, shape, best, call)
    row = math.prod(shape[axis + 1 :])
    cuts = cutting.shares(x.size, call.group, row)
    pieces = [
        part.reshape(with_length(shape, axis, part.size // row) if shape else ())
        for part in moving.parts(flat, 0, cuts, is_fresh=True)
    ]
    return joined(pieces, axis if shape else None, call.group)


def _across_rows(flat: Tensor, shape: Shape, axis: int, call: Call) -> Tensor:
    """For a shape with fewer rows than there are devices."""
    inner, pieces = math.prod(shape[axis + 1 :]), []
    for start, stop, device in cutting.shares(shape[axis], call.group):
        rows = range(0, flat.size, shape[axis] * inner)
        runs = [Cut(row + start * inner, row + stop * inner, device) for row in rows]
        piece = moving.concat(moving.parts(flat, 0, runs), 0)
        pieces.append(piece.reshape(with_length(shape, axis, stop - start)))
    return joined(pieces, axis, call.group)


RULES: dict[str, Rule] = {"reshape": _reshape}
