"""Queues a write to the pieces of a spread tensor, all of them or none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from afield._array.tensor import Tensor
from afield._dispatch import apply, float_errors, transfer
from afield._dispatch.handle import Handle
from afield._dispatch.planning import Plan
from afield._runtime.stream.entries import Entry, Instruction
from afield._runtime.stream.worker_stream import WorkerStream
from afield._spread import cutting, moving, queueing
from afield._spread.memory import Memory
from afield._spread.tensor import Cut, SpreadTensor, axis_of
from afield_core.op import Op
from afield_core.ops.indexing import SETITEM
from afield_proto.shares import new_shares
from afield_proto.v1 import stream_pb2 as pb

ALL = {"pattern": (...,)}


class Step(NamedTuple):
    """A write to an ordinary tensor, with its other operands on the same device."""

    target: Tensor
    operands: Sequence[Any]
    attributes: Mapping[str, Any]


def write(op: Op, x: SpreadTensor, steps: Sequence[Step], sources: Sequence[Any] = ()) -> None:
    """`sources` are the tensors that the steps' operands are parts of."""
    if any(may_overlap(x, source) for source in sources):
        steps = _reading_old_values(steps)
    calls = [(step.target, *step.operands) for step in steps]
    error = _float_error(op, calls)
    plans = [
        queueing.plan(op, call, step.attributes, is_joint=True)
        for call, step in zip(calls, steps, strict=True)
    ]
    queue(x._own_memory(), plans, [*map(queueing.ids_of, calls)])
    if error:
        # NumPy writes all the same, and then raises.
        raise error


def queue(memory: Memory, plans: Sequence[Plan], ids: Sequence[Sequence[Any]]) -> None:
    entries: list[tuple[WorkerStream, Entry]] = []
    # With a share that no part has, the others never add up.
    shares = new_shares(len(plans) + memory.is_being_built)
    for plan, each, share in zip(plans, ids, shares, strict=False):
        entries += _part(plan, each, share)
    if plans:
        plans[0].stream.scopes.in_force().watch_cancel()
    with memory.lock:
        memory.note_write()
        transfer.put_together(memory.on_write(entries) if memory.on_write else entries)
    for plan in plans:
        if plan.after:
            plan.after()


def _part(plan: Plan, ids: Sequence[Any], share: int) -> list[tuple[WorkerStream, Entry]]:
    stream = plan.stream
    return [(stream, Instruction((pb.JOINT, share))), (stream, [plan, *ids, stream.prepare()])]


def fill(target: Tensor, value: Tensor) -> None:
    """Assign to part of a piece that is being built. If that is skipped, the piece stays failed."""
    plan = queueing.plan(SETITEM, [target, value], ALL, is_joint=True)
    # No other part has the share that would make up for this one.
    transfer.put_together(_part(plan, [target._id, value._id], new_shares(2)[0]))


def may_overlap(x: SpreadTensor, source: Any) -> bool:
    if not isinstance(source, Handle) or source._storage is None:
        return source is x
    memories = x._memory, getattr(source, "_memory", None)
    return source._storage is x._storage or any(each and each.is_shared for each in memories)


def _reading_old_values(steps: Sequence[Step]) -> list[Step]:
    """A worker sees to an overlap within one step, but an earlier step may change an operand."""
    begun, safe = set(), []
    for step in steps:
        if (stream := step.target._placed.stream) in begun:
            copies = [x.copy("K") if isinstance(x, Tensor) else x for x in step.operands]
            step = step._replace(operands=copies)
        begun.add(stream)
        safe.append(step)
    return safe


def _float_error(op: Op, calls: Sequence[Sequence[Any]]) -> FloatingPointError | None:
    if op.out_of_place and float_errors.must_check(op):
        try:
            for call in calls:
                apply(op.out_of_place, *call)
        except FloatingPointError as error:
            return error
    return None


def broadcast_axis(value: Any, rank: int, axis: int) -> int | None:
    """The axis of `value` that meets this one of a tensor of that rank, unless it is broadcast."""
    shape = np.shape(value) if isinstance(value, Tensor | np.ndarray) else ()
    own = axis - rank + len(shape)
    return own if own >= 0 and shape[own] != 1 else None


def write_all(op: Op, x: SpreadTensor, value: Any, sources: Sequence[Any]) -> None:
    """An elementwise write, or an assignment, to the whole of a tensor or a view."""
    if not x.size:
        return
    attributes = ALL if op is SETITEM else {}
    axis, cuts = _cuts(x, value)
    own = None if axis is None else broadcast_axis(value, x.ndim, axis)
    values, targets = moving.parts(value, own, cuts), moving.parts(x, axis, cuts)
    steps = [Step(target, [each], attributes) for target, each in zip(targets, values, strict=True)]
    # The largest can then be fused with the ops that give its value.
    write(op, x, sorted(steps, key=lambda step: -step.target.size), sources)


def _cuts(x: SpreadTensor, value: Any) -> tuple[int | None, Sequence[Cut]]:
    """The target's own cuts, and within them those of the value, which is then not joined first."""
    axis, cuts = x._placed.axis, x._placed.cuts
    if (theirs := axis_of(value)) is not None:
        theirs += x.ndim - value.ndim
    if axis is None:
        # Two of its axes that run along one of its memory's may make it overlap itself.
        runs = [along for along, steps in x._steps if steps]
        if theirs is None or len(set(runs)) < len(runs):
            return None, [Cut(0, 0, x._pieces[0].device)]
        axis, cuts = theirs, (Cut(0, x.shape[theirs], x._pieces[0].device),)
    if theirs != axis:
        return axis, cuts
    given = value._placed.cuts
    return axis, [
        Cut(max(start, given[n].start), min(stop, given[n].stop), device)
        for start, stop, device in cuts
        for n in cutting.overlapping(given, start, stop)
    ]
