"""Reads and writes through masks and arrays of integers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from afield import _standard as xp
from afield._array.tensor import Tensor
from afield._dispatch import apply, apply_write, as_tensor
from afield._dispatch.handle import Handle
from afield._runtime.device import DeviceGroup
from afield._spread import cutting, moving, queueing, writing
from afield._spread.call import Call, Rule, is_large
from afield._spread.rules import routing
from afield._spread.rules.viewing import axes_taken, spelled_out
from afield._spread.tensor import Cut, SpreadTensor, axis_of, cuts_of, held, joined
from afield._spread.writing import Step, broadcast_axis
from afield_core.op import Op
from afield_core.ops import elementwise
from afield_core.ops import indexing as ops
from afield_core.ops.rules.inference import require_assignable, with_length
from afield_core.spec import Shape

# `ufunc.at` runs whole, so one step takes no more elements than a cancel can wait for.
_AT_ELEMENTS = 2**19


class _Selection:
    """An index, as a view for its basic entries, and then arrays for that view's first axes."""

    def __init__(self, x: Tensor, pattern: ops.Pattern, operands: Sequence[Any]) -> None:
        key = [_plain(entry) for entry in ops.key_of(pattern, operands)]
        picks = [n for n, entry in enumerate(key) if _is_pick(entry)]
        is_together = not picks or picks[-1] - picks[0] < len(picks)
        basic: list[Any] = []
        axes: list[int] = []
        self.arrays: list[Any] = []
        # The axis of the result at which those of the arrays begin.
        self.place = -1
        for entry in spelled_out(key, x.ndim):
            made = sum(type(each) is not int for each in basic)
            if _is_pick(entry) and self.place < 0:
                self.place = made if is_together else 0
            if type(entry) is bool or isinstance(entry, Tensor | np.ndarray):
                taken = [None] if type(entry) is bool else [slice(None)] * axes_taken(entry)
                axes += range(made, made + len(taken))
                self.arrays.append(np.zeros(int(entry), np.intp) if type(entry) is bool else entry)
                basic += taken
            else:
                basic.append(entry)
        is_all = all(type(each) is slice and each == slice(None) for each in basic)
        view = x if is_all else x[(*basic, ...)]
        is_first = axes == [*range(len(axes))]
        self.view = view if is_first else xp.moveaxis(view, axes, range(len(axes)))
        self.rest = self.view.shape[len(axes) :]

    @property
    def mask(self) -> Any:
        """The only array, if that is a mask."""
        is_mask = len(self.arrays) == 1 and self.arrays[0].dtype.kind == "b"
        return self.arrays[0] if is_mask and self.arrays[0].size else None

    def positions(self) -> tuple[list[Any], Shape]:
        """The arrays, with each mask as integers, and the shape that they broadcast to."""
        indices = [
            each for x in self.arrays for each in (x.nonzero() if x.dtype.kind == "b" else [x])
        ]
        try:
            return indices, np.broadcast_shapes(*(each.shape for each in indices))
        except ValueError as mismatch:
            raise IndexError(f"the index arrays do not match: {mismatch}") from None

    def placed(self, picked: Tensor) -> Tensor:
        """With the arrays' axes moved from the front to their place."""
        count = picked.ndim - len(self.rest)
        return (
            xp.moveaxis(picked, range(count), range(self.place, self.place + count))
            if self.place
            else picked
        )

    def leading(self, value: Any, count: int) -> Any:
        """A value with all the axes of the selection, and the arrays' `count` of them first."""
        if not isinstance(value, Tensor | np.ndarray):
            return value
        rank = count + len(self.rest)
        if any(length != 1 for length in value.shape[:-rank]):
            raise ValueError(f"a value of shape {value.shape} has more axes than what is selected")
        value = value[(0,) * (value.ndim - rank) + (None,) * (rank - value.ndim) + (...,)]
        lib: Any = xp if isinstance(value, Handle) else np
        return lib.moveaxis(value, range(self.place, self.place + count), range(count))


def _plain(entry: Any) -> Any:
    """A 0-d array is read, and is then as good as a number."""
    return entry.item() if isinstance(entry, Tensor | np.ndarray) and not entry.ndim else entry


def _is_pick(entry: Any) -> bool:
    return not (entry is None or entry is ... or type(entry) is slice)


def _select(call: Call) -> Any:
    x, *index = call.operands
    selection = _Selection(as_tensor(x), call.attributes["pattern"], index)
    view, mask = selection.view, selection.mask
    if not selection.arrays:
        if type(view) is SpreadTensor and not view.ndim:
            view._audit()
        return view.copy("K")
    if mask is not None and view.size and (axis_of(view) or 0) < mask.ndim:
        axis = cutting.first_axis(mask.shape)
        cuts = cutting.aligned([(view, axis), (mask, axis)], mask.shape[axis], call.group)
        rows = zip(moving.parts(view, axis, cuts), moving.parts(mask, axis, cuts), strict=True)
        found = queueing.together(ops.GATHER, [*rows], pattern=(ops.ARRAY,))
        return selection.placed(joined([piece for (piece,) in found], 0, call.group))
    return selection.placed(_picked(view, *selection.positions(), call.group))


def _shared_out(
    indices: Sequence[Any], shape: Shape, axis: int, group: DeviceGroup, *more: Any
) -> list[Cut]:
    """How the picks are shared out. `more` are values with the same first axes."""
    pairs = [(each, broadcast_axis(each, len(shape), axis)) for each in indices]
    pairs += [(each, axis) for each in more]
    return cutting.aligned([(x, own) for x, own in pairs if own is not None], shape[axis], group)


def _gathered(columns: Sequence[Sequence[Any]], pattern: ops.Pattern) -> list[Tensor]:
    return [apply(ops.GATHER, *row, pattern=pattern) for row in zip(*columns, strict=True)]


def _picked(x: Tensor, indices: list[Any], shape: Shape, group: DeviceGroup) -> Tensor:
    """`x[*indices]`."""
    rest, own = x.shape[len(indices) :], axis_of(x)
    nbytes, pattern = math.prod(shape + rest) * x.itemsize, (ops.ARRAY,) * len(indices)
    if not nbytes:
        return xp.zeros(shape + rest, x.dtype, device=group)
    if own is not None and own >= len(indices):
        cuts, axis = x._placed.cuts, own - len(indices) + len(shape)  # type: ignore[attr-defined]
        columns = [held(x), *(moving.parts(index, None, cuts) for index in indices)]
        return joined(_gathered(columns, pattern), axis, group)
    axis = cutting.best_axis(shape, group)
    if is_large(nbytes, group) or any(axis_of(index) is not None for index in indices):
        cuts = _shared_out(indices, shape, axis, group)
    else:
        cuts = [Cut(0, shape[axis], cutting.members(group)[0])]
    if own is None and moving.is_little(x.nbytes, nbytes, group):
        columns = [moving.parts(x, None, cuts)]
        columns += [
            moving.parts(each, broadcast_axis(each, len(shape), axis), cuts) for each in indices
        ]
        return joined(_gathered(columns, pattern), axis, group)
    pieces = []
    # One route at a time, since all the picks may come from one piece.
    for route in routing.routes(x, indices, shape, axis, cuts):
        rows = moving.moved(
            [
                (apply(ops.GATHER, batch.piece, *batch.indices, pattern=pattern), route.cut.device)
                for batch in route.batches
            ]
        )
        if route.order is not None:
            rows = [moving.concat(rows, 0)]
            rows = [xp.take(rows.pop(), xp.argsort(route.order, stable=False), 0)]
        pieces.append(rows.pop().reshape(route.shape + rest))
    return joined(pieces, axis, group)


def _take(call: Call) -> Any:
    (x, indices), axis = call.operands, call.attributes["axis"]
    if axis is None or not x.ndim:
        x, axis = x.reshape(-1), 0
    if isinstance(indices, Tensor | np.ndarray) and indices.dtype.kind == "b":
        indices = indices.astype(np.intp)
    elif not isinstance(indices, Tensor | np.ndarray):
        indices = np.asarray(indices, np.intp)
    pattern = (ops.WHOLE,) * (axis % x.ndim) + (ops.ARRAY,)
    # NumPy's result is in C order.
    taken = apply(ops.GATHER, x, indices, pattern=pattern, device=call.group)
    return taken.copy() if axis % x.ndim or x.ndim > 2 else taken


def _take_along_axis(call: Call) -> Any:
    (x, indices), axis = call.operands, call.attributes["axis"]
    if axis is None or x.ndim == 1:
        return xp.take(x, indices)
    return NotImplemented


def _assign(call: Call) -> Any:
    target, *operands = call.operands
    ufunc = call.attributes.get("ufunc")
    values = operands[: getattr(np, ufunc).nin - 1 if ufunc else 1]
    index = operands[len(values) :]
    if ufunc == "add" and _add_up(target, values[0], call.attributes["pattern"], index, call.group):
        return None
    if type(target) is not SpreadTensor:
        return NotImplemented
    selection = _Selection(target, call.attributes["pattern"], index)
    view: Any = selection.view
    if not selection.arrays and not ufunc:
        writing.write_all(call.op, view, values[0], values)
        return None
    if not selection.arrays:
        selection = _Selection(view, (True,), ())
    if selection.mask is not None and not ufunc and (axis_of(view) or 0) < selection.mask.ndim:
        steps = _masked_steps(selection, values[0], call)
    else:
        steps = NotImplemented
    if steps is NotImplemented:
        steps = _picking_steps(selection, values, call)
    if steps:
        writing.write(call.op, target, steps, operands)
    return None


def _masked_steps(selection: _Selection, value: Any, call: Call) -> Any:
    view: Any = selection.view
    mask, value = selection.mask, selection.leading(value, 1)
    axis, pattern = axis_of(view), {"pattern": (ops.ARRAY,)}
    is_one = not isinstance(value, Tensor | np.ndarray) or value.shape[0] == 1
    if not view.size or not (is_one or axis in (None, cutting.first_axis(mask.shape))):
        return NotImplemented
    cuts = view._placed.cuts or [Cut(0, 0, view._pieces[0].device)]
    masks = moving.parts(mask, axis, cuts)
    if is_one:
        require_assignable(np.shape(value)[1:], selection.rest)
        values = moving.parts(value, None, cuts)
    else:
        counts = [int(n) for n in queueing.read_all([xp.count_nonzero(each) for each in masks])]
        require_assignable(value.shape, (sum(counts), *selection.rest))
        shares = cuts_of(counts, (cut.device for cut in cuts))
        arrived = iter(moving.parts(value, 0, [cut for cut in shares if cut.length]))
        values = [next(arrived) if count else None for count in counts]
    return [
        Step(piece, [each, part], pattern)
        for piece, each, part in zip(view._pieces, values, masks, strict=True)
        if each is not None
    ]


def _picking_steps(selection: _Selection, values: Sequence[Any], call: Call) -> list[Step]:
    view: Any = selection.view
    (indices, shape), rest = selection.positions(), selection.rest
    values = [selection.leading(value, len(shape)) for value in values]
    for value in values:
        require_assignable(np.shape(value), shape + rest)
    if not math.prod(shape + rest):
        return []
    attributes = call.attributes | {"pattern": (ops.ARRAY,) * len(indices)}
    own = axis_of(view)
    if own is not None and own >= len(indices):
        cuts, axis = view._placed.cuts, own - len(indices) + len(shape)
        columns = [
            moving.parts(x, broadcast_axis(x, len(shape + rest), axis), cuts) for x in values
        ]
        columns += [moving.parts(index, None, cuts) for index in indices]
        return [
            Step(piece, row, attributes) for piece, *row in zip(view._pieces, *columns, strict=True)
        ]
    # In C order, so that of two writes to one element the later one stays.
    axis = cutting.first_axis(shape)
    cuts = _shared_out(indices, shape, axis, call.group, *(x for x in values if np.ndim(x)))
    is_few = moving.is_little(math.prod(shape + rest) * view.itemsize, 0, call.group)
    if is_few and all(axis_of(x) is None for x in (*indices, *values)):
        cuts = [Cut(0, shape[axis], cutting.members(call.group)[0])]
    routes = routing.routes(view, indices, shape, axis, cuts)
    columns = [_routed(value, routes, shape, axis) for value in values]
    batches = [batch for route in routes for batch in route.batches]
    steps = [
        Step(batch.piece, [*row, *batch.indices], attributes)
        for batch, *row in zip(batches, *columns, strict=True)
    ]
    return (
        [part for step in steps for part in _brief(step, rest)]
        if call.op is ops.UFUNC_AT
        else steps
    )


def _routed(value: Any, routes: Sequence[routing.Route], shape: Shape, axis: int) -> list[Any]:
    """For each batch, its rows of the value, on its piece's device."""
    batches = [batch for route in routes for batch in route.batches]
    if math.prod(np.shape(value)[: len(shape)]) == 1:
        row = value[(0,) * (len(shape) - 1) + (...,)] if np.ndim(value) else value
        return moving.parts(row, None, [Cut(0, 0, batch.piece.device) for batch in batches])
    own, moves = axis if value.shape[axis] != 1 else None, []
    for part, route in zip(
        moving.parts(value, own, [each.cut for each in routes]), routes, strict=True
    ):
        tail = part.shape[len(shape) :]
        rows = xp.broadcast_to(part, route.shape + tail).reshape(-1, *tail)
        rows = rows if route.order is None else xp.take(rows, route.order, 0)
        moves += [(rows[batch.span], batch.piece.device) for batch in route.batches]
    return moving.moved(moves)


def _brief(step: Step, rest: Shape) -> list[Step]:
    count, rows = len(step.operands[-1]), max(_AT_ELEMENTS // math.prod(rest), 1)
    return [
        step._replace(
            operands=[
                x[at : at + rows] if np.shape(x)[:1] == (count,) else x for x in step.operands
            ]
        )
        for at in range(0, count, rows)
    ]


def _add_up(
    target: Tensor, value: Any, pattern: ops.Pattern, index: Sequence[Any], group: Any
) -> bool:
    """`add.at` of many values into a small target: each worker sums its own first."""
    operands = [value, *index]
    if type(group) is not DeviceGroup or all(axis_of(x) is None for x in operands):
        return False
    most = max(x.nbytes for x in operands if axis_of(x) is not None)
    is_castable = np.result_type(getattr(value, "dtype", value), target.dtype) == target.dtype
    if not (is_castable and target.nbytes < most and moving.is_little(target.nbytes, most, group)):
        return False
    selection = _Selection(target, pattern, index)
    view, (indices, shape) = selection.view, selection.positions()
    if not math.prod(shape + selection.rest) or not shape:
        return False
    value = selection.leading(value, len(shape))
    require_assignable(np.shape(value), shape + selection.rest)
    axis = cutting.best_axis(shape, group)
    cuts = _shared_out(indices, shape, axis, group, *([value] if np.ndim(value) else []))
    columns = [moving.parts(value, broadcast_axis(value, len(shape + selection.rest), axis), cuts)]
    columns += [
        moving.parts(each, broadcast_axis(each, len(shape), axis), cuts) for each in indices
    ]
    partials = []
    for cut, part, *picks in zip(cuts, *columns, strict=True):
        typed = xp.asarray(part, target.dtype, device=cut.device)
        values = xp.broadcast_to(typed, with_length(shape, axis, cut.length) + selection.rest)
        arrays = (ops.ARRAY,) * len(picks)
        partials.append(apply(ops.SCATTER_ADD, values, *picks, pattern=arrays, shape=view.shape))
    apply_write(elementwise.ADD_IN_PLACE, view, moving.summed(partials, group))
    return True


def _scatter(call: Call) -> Any:
    (values, *index), pattern = call.operands, call.attributes["pattern"]
    zeros = xp.zeros(call.spec.shape, call.spec.dtype, device=call.group)
    total = joined(held(zeros), axis_of(zeros), call.group)
    total._own_memory().is_being_built = True
    op: Op = ops.UFUNC_AT if ops.ARRAY in pattern else ops.SETITEM
    apply_write(
        op, total, values, *index, pattern=pattern, **{"ufunc": "add"} if op is ops.UFUNC_AT else {}
    )
    return total


RULES: dict[str, Rule] = {
    "assign": _assign,
    "scatter": _scatter,
    "select": _select,
    "take": _take,
    "take_along_axis": _take_along_axis,
}
