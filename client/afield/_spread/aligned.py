"""The short way for an elementwise op whose operands have the same cuts: one plan for each piece.

This is a measured hot path, so it spells out what it could call.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import repeat as forever
from types import FrameType
from typing import Any, NamedTuple

from afield._dispatch import float_errors, planning
from afield._dispatch.handle import Handle
from afield._dispatch.planning import Plan, attributes_key, scalar_key, spread_plans
from afield._dispatch.recording import storage_of
from afield._dispatch.shortcuts import queue_op
from afield._runtime import ambient_state
from afield._runtime.device import Device
from afield._runtime.waiting import next_id
from afield._spread import ordering, queueing, writing
from afield._spread.call import Call
from afield._spread.tensor import Layout, SpreadTensor, new_spread
from afield_core.op import Op

_current_ambient = ambient_state.current.get


class _Plans(NamedTuple):
    """Those of the pieces, and the layout of the result. A write has none."""

    plans: list[Plan]
    layout: Layout | None


def key_of(
    op: Op, operands: Sequence[Any], named: Device | None, attributes: Any, caller: FrameType
) -> Hashable | None:
    """None unless every operand is a spread tensor or a scalar."""
    key = [
        op,
        id(caller.f_code),
        caller.f_lasti,
        named,
        attributes_key(attributes),
    ]
    for x in operands:
        if type(x) is SpreadTensor and not x._mirror:
            key.append(x._placed)
        elif (scalar := scalar_key(x)) is not None:
            key.append(scalar)
        else:
            return None
    return tuple(key)


def repeat(key: Hashable | None, operands: Sequence[Any]) -> Any:
    """NotImplemented if the line has not issued the op on such operands before."""
    found: _Plans | None = spread_plans.get(key)
    if found is None or (float_errors.error_state(None) and float_errors.raised()):
        return NotImplemented
    columns: list[Any] = []
    for x in operands:
        if type(x) is not SpreadTensor:
            columns.append(forever(x))
            continue
        if x._memory:
            x._memory.audit_if_due()
        columns.append([piece._id for piece in x._pieces])
    plans, layout = found
    if layout is None:
        return _write(plans, operands, columns)
    scope = _current_ambient().scope
    pieces = [
        queue_op(entry, entry[0].result_specs[0], scope)
        for entry in map(list, zip(plans, forever(0), *columns))
    ]
    return new_spread(layout, pieces)


def _write(plans: list[Plan], operands: Sequence[Any], columns: list[Any]) -> Any:
    x, value = operands
    if writing.may_overlap(x, value):
        return NotImplemented
    storage = storage_of(x)
    storage.note_write(next_id(), plans[0].site)
    writing.queue(x._own_memory(), plans, [*zip(*columns, strict=False)])
    storage.written_at = next_id()
    return []


def remember(key: Hashable, call: Call, results: Sequence[Handle]) -> None:
    """After the long way, if that has moved nothing."""
    tensors = [x for x in (*results, *call.operands) if isinstance(x, Handle)]
    lead = tensors[0]
    if type(lead) is not SpreadTensor or lead._placed.axis is None or len(results) > 1:
        return
    if ordering.is_hidden(lead):
        return
    like = lead._placed.cuts, lead._placed.axis - lead.ndim
    for x in tensors:
        if type(x) is not SpreadTensor or x._placed.axis is None:
            return
        if (x._placed.cuts, x._placed.axis - x.ndim) != like:
            return
    plans = [
        queueing.plan(
            call.op,
            [x._pieces[n] if type(x) is SpreadTensor else x for x in call.operands],
            call.attributes,
            is_joint=not results,
        )
        for n in range(len(lead._pieces))
    ]
    if not results or all(plan.is_plain for plan in plans):
        planning.remember(spread_plans, key, _Plans(plans, lead._placed if results else None))
