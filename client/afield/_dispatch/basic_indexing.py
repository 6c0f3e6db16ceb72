"""Plans for reads and writes through an index of integers, slices, None and an ellipsis.

The bounds travel as plain integers, and the shape is worked out here. So a line has one plan,
whatever it selects. Any other index is left to `subscripts.py`, and so is any mistake.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from afield._dispatch import any_length, planning
from afield._dispatch.handle import PlacedSpec
from afield._dispatch.planning import Plan, Planned, Signature, plans
from afield._dispatch.shortcuts import at_users_line
from afield._dispatch.small_arrays import can_travel
from afield_core.op import Op
from afield_core.ops.indexing import GATHER, POSITION, SETITEM, SLICE, SPAN, Entry
from afield_core.spec import Shape, Spec
from afield_proto.encoding import codec
from afield_proto.v1 import stream_pb2 as pb

if TYPE_CHECKING:
    from afield._array.tensor import Tensor

# Here a pattern is a string, with a letter for each entry.
_NEW_AXIS, _ELLIPSIS = "n", "."
_ENTRIES: dict[str, Entry] = {POSITION: POSITION, SPAN: SPAN, _NEW_AXIS: None, _ELLIPSIS: ...}
_INTEGERS = {POSITION: 1, SPAN: 3}
_ELEMENT, _ROW, _COLUMN, _BLOCK = 2 * POSITION, POSITION + SPAN, SPAN + POSITION, 2 * SPAN

# An index's pattern, the shape that it selects, and its integers.
Located: TypeAlias = tuple[str, Shape, Sequence[int]]


def locate(key: Any, shape: Shape) -> Located | None:
    """None for another kind of index, or a mistake.

    A plain slice, and an index of both axes of a matrix, take half as long without the loop.
    """
    try:
        if type(key) is slice:
            start, stop, step = span = key.indices(shape[0])
            if step == 1 and start <= stop:
                return SPAN, (stop - start, *shape[1:]), span
        elif type(key) is tuple and len(key) == 2 == len(shape):
            (row, column), (rows, columns) = key, shape
            if type(row) is slice:
                start, stop, step = span = row.indices(rows)
                if step == 1 and start <= stop:
                    if type(column) is slice:
                        left, right, step = other = column.indices(columns)
                        if step == 1 and left <= right:
                            return _BLOCK, (stop - start, right - left), span + other
                    elif type(column) is int and 0 <= column < columns:
                        return _COLUMN, (stop - start,), (start, stop, 1, column)
            elif type(row) is int and 0 <= row < rows:
                if type(column) is int and 0 <= column < columns:
                    return _ELEMENT, (), key
                if type(column) is slice:
                    left, right, step = column.indices(columns)
                    if step == 1 and left <= right:
                        return _ROW, (right - left,), (row, left, right, 1)
        return _locate_any(key if type(key) is tuple else (key,), shape)
    except (IndexError, TypeError, ValueError):
        # There are more indices than axes, or a slice is malformed or holds a tensor.
        return None


def _locate_any(parts: tuple[Any, ...], shape: Shape) -> Located | None:
    integers: list[int] = []
    selected: Shape = ()
    pattern, axis = "", 0
    for part in parts:
        if type(part) is slice:
            start, stop, step = span = part.indices(shape[axis])
            if step == 1:
                selected += (stop - start if stop > start else 0,)
            else:
                length, span = _stepped(range(start, stop, step), shape[axis])
                selected += (length,)
            integers += span
            pattern += SPAN
        elif type(part) is int or (isinstance(part, np.integer) and part.dtype.kind != "m"):
            if not -shape[axis] <= (position := part.__index__()) < shape[axis]:
                return None
            integers.append(position)
            pattern += POSITION
        elif part is None:
            selected += (1,)
            pattern += _NEW_AXIS
            continue
        elif part is Ellipsis and _ELLIPSIS not in pattern:
            spare = len(shape) - sum(each is not None for each in parts) + 1
            if spare < 0:
                return None
            selected += shape[axis : axis + spare]
            pattern += _ELLIPSIS
            axis += spare
            continue
        else:
            return None
        axis += 1
    return pattern, selected + shape[axis:], integers


def refuse_read(reader: FrameType | None) -> None:
    """Makes `locate` give up at a tensor in a slice, which the general way then reads just once."""
    if reader and reader.f_globals is globals():
        raise TypeError("a slice's bound is a tensor")


def _stepped(positions: range, axis_length: int) -> tuple[int, tuple[int, int, int]]:
    """The length, and bounds that mean the same as a slice and that fit in 64 bits."""
    if len(positions) < 2:
        start = positions[0] if positions else 0
        return len(positions), (start, start + len(positions), 1)
    stop = positions.stop if positions.stop >= 0 else -axis_length - 1
    return len(positions), (positions.start, stop, positions.step)


def plan_selection(signature: Signature, x: PlacedSpec, caller: FrameType) -> Planned | None:
    """For a view, it has no spec, since that changes from call to call."""
    signature, caller = at_users_line(signature, caller)
    if planned := plans.get(signature):
        return planned
    *_, named, pattern, _, rank = signature
    is_element = not rank and _ELLIPSIS not in pattern
    if is_element and named not in (None, x.device):
        return None
    like = x.spec._replace(shape=(1,) * rank)
    plan = _plan(GATHER if is_element else SLICE, pattern, [like], x, caller)
    planned = plan.planned if is_element else (plan, None)
    planning.remember(plans, signature, planned)
    return planned


def plan_assignment(
    signature: Signature, x: Tensor, value: Any, caller: FrameType
) -> Planned | None:
    signature, caller = at_users_line(signature, caller)
    *_, pattern, window, kind = signature
    is_elsewhere = type(kind) is PlacedSpec and kind.device is not window.device
    if is_elsewhere or not can_travel(SETITEM, (x, value)):
        return None
    return any_length.remember(
        signature,
        [window.spec, value],
        {},
        lambda given: _plan(SETITEM, pattern, given, window, caller),
    )


def _plan(op: Op, pattern: str, operands: Sequence[Any], x: PlacedSpec, caller: FrameType) -> Plan:
    """The plan of the op on all of its first operand, with the pattern put in afterwards."""
    first: Spec = operands[0]
    whole = (...,) if first.shape or _ELLIPSIS in pattern else ()
    inference = planning.infer(op, operands, {"pattern": whole})
    definition = pb.Definition()
    definition.CopyFrom(inference.definition)
    definition.integers = sum(_INTEGERS.get(letter, 0) for letter in pattern)
    del definition.attributes["pattern"]
    codec.write_value(tuple(map(_ENTRIES.get, pattern)), definition.attributes["pattern"])
    return Plan(op, inference._replace(definition=definition), operands, x.device, caller)
