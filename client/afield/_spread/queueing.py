"""Queues ops on several pieces before it waits for any, so that the workers do not take turns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from afield._array.tensor import Tensor
from afield._dispatch import planning
from afield._dispatch.call_site import as_in_numpy, calling_frame
from afield._dispatch.handle import Handle, new_tensor
from afield._dispatch.planning import Plan, attributes_key, scalar_key, spread_plans
from afield._runtime import ambient_state, habits
from afield_core.failure import Failure
from afield_core.op import Op
from afield_proto.v1 import stream_pb2 as pb


def plan(
    op: Op,
    operands: Sequence[Any],
    attributes: Mapping[str, Any],
    *,
    is_joint: bool = False,
    why: str = "",
) -> Plan:
    """For scalars, and tensors on one device. `why` goes after the line in an error."""
    caller = calling_frame()
    keys = [x._placed if isinstance(x, Handle) else scalar_key(x) for x in operands]
    key = op, id(caller.f_code), caller.f_lasti, attributes_key(attributes), is_joint, why, *keys
    found: Plan | None = spread_plans.get(key)
    if found is None:
        device = next(x.device for x in operands if isinstance(x, Handle))
        found = Plan(op, planning.infer(op, operands, attributes), operands, device, caller)
        found.definition.is_joint = is_joint
        found.definition.site += why
        planning.remember(spread_plans, key, found)
    return found


def ids_of(operands: Sequence[Any]) -> list[Any]:
    return [x._id if isinstance(x, Handle) else x for x in operands]


def enqueue(planned: Plan, operands: Sequence[Any]) -> list[Tensor]:
    scope = planned.stream.prepare()
    results = list(map(new_tensor, planned.result_specs))
    planned.enqueue(results, ids_of(operands), scope)
    return results


def together(op: Op, calls: Sequence[Sequence[Any]], **attributes: Any) -> list[list[Tensor]]:
    """The results of an op that is waited for, for each list of operands, with one wait for all."""
    results = [enqueue(plan(op, operands, attributes), operands) for operands in calls]
    flat = [result for each in results for result in each]
    for result, spec in zip(flat, ask_all(pb.DESCRIBE, flat), strict=True):
        result._set_spec(spec)
    return results


def read_all(arrays: Sequence[Any]) -> list[Any]:
    """The values of ordinary tensors, with one wait. NumPy's arrays pass through."""
    values = iter(ask_all(pb.READ, [x for x in arrays if isinstance(x, Handle)]))
    return [next(values) if isinstance(x, Handle) else np.asarray(x) for x in arrays]


def ask_all(opcode: int, tensors: Sequence[Handle], timeout_s: float | None = None) -> list[Any]:
    """The workers' answers about ordinary tensors. Of several failures, it raises the first."""
    outcomes = outcomes_of(opcode, tensors, timeout_s)
    if failed := [each for each in outcomes if isinstance(each, Failure)]:
        failures = tensors[0]._placed.stream.failures
        try:
            failures.raise_(failed[0], *failed[1:])
        except (ArithmeticError, IndexError, ValueError) as error:
            as_in_numpy(error)
            raise
    return outcomes


def outcomes_of(
    opcode: int, tensors: Sequence[Handle], timeout_s: float | None = None
) -> list[Any]:
    if trace := ambient_state.current.get().trace:
        trace.refuse_read()
    if not tensors:
        return []
    streams = [x._placed.stream for x in tensors]
    for stream in streams:
        scope = stream.prepare()
    requests = [
        stream.ask(opcode, x._id, scope=scope, is_counted=not place)
        for place, (stream, x) in enumerate(zip(streams, tensors, strict=True))
    ]
    began_at = perf_counter()
    stream.scopes.wait(requests, scope, timeout_s)
    habits.note_read(stream, perf_counter() - began_at)
    return [request.outcome for request in requests]
