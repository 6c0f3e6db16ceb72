"""Issues an op: `apply` finds its plan, and puts one entry in a worker's queue.

`_issue` takes any op, and queues one with a single plain result itself. Every other op goes through
`Plan.enqueue`: writes, ops with several results, ops that the caller waits for, and `transfer`'s
copy between a worker's own devices. `shortcuts.py` has a quicker way for the commonest calls.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import FrameType, MethodType
from typing import TYPE_CHECKING, Any

import numpy as np

from afield._dispatch import (
    any_length,
    float_errors,
    mask_counts,
    placement,
    planning,
    scalars,
    small_arrays,
    transfer,
)
from afield._dispatch.call_site import calling_frame, is_own_package
from afield._dispatch.float_errors import error_state
from afield._dispatch.handle import Handle, new_tensor
from afield._dispatch.late_bound import namespace
from afield._dispatch.lost_gradients import check_op, open_tapes
from afield._dispatch.planning import Plan, Planned, Signature, attributes_key, plans, scalar_key
from afield._dispatch.recording import WRITES, before_write, share_storage, storage_of, tell_tapes
from afield._dispatch.subscripts import holds_tensors
from afield._runtime import ambient_state, exiting
from afield._runtime.cancel_scope import CancelScope
from afield._runtime.device import Device, DeviceGroup, require_device
from afield._runtime.waiting import block, next_id
from afield_core.masks import unmasked
from afield_core.op import Effect, Op
from afield_proto.v1 import stream_pb2 as pb

if TYPE_CHECKING:
    from afield._array.tensor import Tensor

_current_ambient = ambient_state.current.get
_frame_at = sys._getframe
_new = object.__new__


def _issue(op: Op, /, *operands: Any, device: Device | None = None, **attributes: Any) -> Any:
    """Queue an op, and give its results. This is the hot path, so it spells out what it could call.

    Operands are tensors, scalars, or whatever NumPy makes an array of. Only afield's own
    functions call it.
    """
    ambient = _current_ambient()
    tensor_type = namespace.Tensor
    try:
        caller = _frame_at(2)
    except ValueError:
        caller = _frame_at(1)
    while is_own_package[caller.f_globals.get("__package__")] and caller.f_back:
        caller = caller.f_back
    if device is None:
        device = ambient.device
    elif type(device) is not Device:
        require_device(device)
    if ambient.trace:
        return ambient.trace.issue(op, operands, device, attributes, caller)
    if error_state(None) and float_errors.must_check(op):
        if _is_on_group(operands, device):
            return namespace._spread.issue(op, operands, device, attributes, caller)
        return _issue_checked(op, operands, {"device": device, **attributes})

    result_id = next_id()
    entry: list[Any] = [None, result_id]
    key = [op, id(caller.f_code), caller.f_lasti, device, None]
    for operand in operands:
        if type(operand) is tensor_type:
            key.append(operand._placed)
            entry.append(operand._id)
        elif issubclass(type(operand), Handle):
            if operand._is_spread:
                return namespace._spread.issue(op, operands, device, attributes, caller)
            # A variable, which is read first.
            plain = [x._as_operand() if issubclass(type(x), Handle) else x for x in operands]
            return _issue(op, *plain, device=device, **attributes)
        elif (scalar := scalar_key(operand)) is not None:
            key.append(scalar)
            entry.append(operand)
        elif (
            type(operand) is np.ndarray
            # A tape keeps its operands, and the program may change this one.
            and not (ambient.tapes or open_tapes)
            and (array := small_arrays.array_key(operand))
        ):
            key.append(array)
            entry.append((array, operand.tobytes()))
        else:
            return _issue_converted(op, operands, device, attributes)
    if attributes:
        key[4] = attributes_key(attributes)
    planned = (
        plans.get(signature := tuple(key))
        or any_length.adapt(signature)
        or _plan(signature, operands, device, attributes, caller)
    )
    if planned is None:
        return _issue_converted(op, operands, device, attributes)

    plan, placed = planned
    stream = plan.stream
    scope = ambient.scope or stream.scopes.root
    if (
        plan.array_bytes
        or stream.queue_length() > stream.queue_limit
        or stream not in scope.open_streams
    ):
        scope = stream.prepare(plan.array_bytes)
    if not plan.is_plain:
        return _issue_general(plan, operands, attributes, entry[2:], scope)
    entry[0] = plan
    entry.append(scope)
    result = _new(tensor_type)
    result._placed = placed  # type: ignore[assignment]
    result._id = result_id
    result._storage = result._origin = None
    result.__del__ = MethodType(stream.put, -result_id)
    if open_tapes:
        check_op(op, operands, (result,), plan.site)
    stream.put(entry)
    if plan.after:
        plan.after()
    if ambient.tapes:
        tell_tapes(op, operands, attributes, (result,), plan.site)
    elif plan.is_view:
        share_storage(result, storage_of(operands[0]))
    return result


if TYPE_CHECKING:

    def apply(
        op: Op, /, *operands: Any, device: Device | None = None, **attributes: Any
    ) -> Tensor: ...
    def apply_many(
        op: Op, /, *operands: Any, device: Device | None = None, **attributes: Any
    ) -> list[Tensor]: ...
    def apply_write(op: Op, /, *operands: Any, **attributes: Any) -> None: ...
else:
    apply = apply_many = apply_write = _issue


def _is_on_group(operands: Sequence[Any], named: Device | None) -> bool:
    """If so, the ops on the pieces are checked in its place."""
    operands = [x for x in operands if isinstance(x, Handle)]
    device = named or placement.of_largest(operands)
    return type(device) is DeviceGroup or any(x._is_spread for x in operands)


def _issue_checked(op: Op, given: Sequence[Any], options: dict[str, Any]) -> Any:
    return float_errors.issue_checked(_issue, op, list(map(as_operand, given)), options)


def _plan(
    signature: Signature,
    operands: Sequence[Any],
    named: Device | None,
    attributes: dict[str, Any],
    caller: FrameType,
) -> Planned | None:
    """None if operands must move, a result is spread, or it would rest on the default context."""
    op = signature[0]
    devices = {operand.device for operand in operands if isinstance(operand, Handle)}
    if (not devices and named is None) or not small_arrays.can_travel(op, operands):
        return None
    device = placement.for_op(op, operands, named)
    if devices - {device} or (
        op.effect is not Effect.FRESH and not isinstance(operands[0], Handle)
    ):
        return None
    if type(device) is DeviceGroup and _spreads(op, operands, attributes, device):
        return None

    def make(given: Sequence[Any]) -> Plan:
        return Plan(op, planning.infer(op, given, attributes), given, device, caller)

    return any_length.remember(signature, operands, attributes, make)


def _spreads(op: Op, operands: Sequence[Any], attributes: dict[str, Any], group: Device) -> bool:
    inference = planning.infer(op, operands, attributes)
    nbytes = sum(spec.nbytes for spec in inference.specs or () if spec.shape)
    return nbytes > 0 and placement.spreads(op, nbytes, group)


def _issue_converted(
    op: Op, given: Sequence[Any], named: Device | None, attributes: dict[str, Any]
) -> Any:
    """Bring every operand to the op's device, and issue it there."""
    operands = [as_operand(operand) for operand in given]
    for before, after in zip(given, operands, strict=True):
        if before is not after and isinstance(before, Handle):
            return _issue(op, *operands, device=named, **attributes)
    if op.effect is not Effect.FRESH and not isinstance(operands[0], Handle):
        operands[0] = np.asarray(operands[0])
    device = placement.for_op(op, operands, named)
    tensors = [operand for operand in operands if isinstance(operand, Handle)]
    if any(x._is_spread for x in tensors) or (
        type(device) is DeviceGroup
        and (
            any(x.device is not device for x in tensors)
            or _spreads(op, operands, attributes, device)
        )
    ):
        return namespace._spread.issue(op, operands, device, attributes, calling_frame())
    if any(isinstance(operand, Handle | np.ndarray) for operand in operands):
        # A mistake is raised before any data moves.
        planning.infer(op, operands, attributes)
    moved: dict[int, Tensor] = {}
    for operand in operands:
        if isinstance(operand, Handle) and id(operand) not in moved:
            moved[id(operand)] = transfer.to_device(operand, device)
        elif isinstance(operand, np.ndarray) and id(operand) not in moved:
            moved[id(operand)] = transfer.upload_whole(operand, device)
    return _issue(
        op, *[moved.get(id(each), each) for each in operands], device=device, **attributes
    )


def as_tensor(given: Any, dtype: Any = None, *, device: Device | None = None) -> Tensor:
    """`asarray`, but a tensor that stands for a scalar stays one, which saves a copy."""
    if not (isinstance(given, namespace.Tensor) and given._placed.is_scalar):
        return namespace.asarray(given, dtype, device=device)
    if dtype is None and device is None:
        return given
    return namespace.astype(
        given, given.dtype if dtype is None else dtype, copy=False, device=device
    )


def as_operand(given: Any) -> Any:
    """A plain tensor, a scalar, or a NumPy array."""
    if isinstance(given, Handle):
        return given._as_operand()
    if scalar_key(given) is not None:
        return given
    plain: Any
    for plain in (int, float, complex):
        if isinstance(given, plain):
            return plain(given)
    return namespace.asarray(given) if holds_tensors(given) else np.asarray(unmasked(given))


def _issue_general(
    plan: Plan,
    operands: Sequence[Any],
    attributes: dict[str, Any],
    sent: list[Any],
    scope: CancelScope,
) -> Any:
    """Any op but a plain one. `sent` is `operands`, with an id in the place of each tensor."""
    op, is_unknown = plan.op, plan.inference.specs is None
    results = list(map(new_tensor, plan.result_specs))
    if open_tapes and not is_unknown:
        check_op(op, operands, results, plan.site)
    if op.effect in WRITES:
        before_write(operands[:1])
    plan.enqueue(results, sent, scope)
    if op.outlives:
        plan.stream.outliving_work = done = plan.stream.ask(pb.SYNC)
        if plan.definition.shared_assignments and exiting.is_pool_worker():
            plan.stream.counters.reads += 1
            block([done], (), None)
    if is_unknown:
        _learn_shapes(op, operands, attributes, results)
        check_op(op, operands, results, plan.site)
    elif op.checked:
        results[0].wait()
    tell_tapes(op, operands, attributes, results, plan.site)
    return results if plan.inference.is_several else results[0]


def _learn_shapes(
    op: Op, operands: Sequence[Any], attributes: dict[str, Any], results: list[Tensor]
) -> None:
    mask = mask_counts.mask_of(op, operands, attributes)
    if mask is not None and (spec := mask_counts.selected(operands[0], mask)):
        results[0]._set_spec(spec)
        return
    # The others' answers come before the last one's, so that there is one wait for all.
    stream, (*others, last) = results[0]._placed.stream, results
    checks = [stream.ask(pb.CHECK, result._id, flush=False) for result in others]
    last_spec = last._ask(pb.DESCRIBE)
    for result, spec in zip(results, [*map(stream.outcome_of, checks), last_spec], strict=True):
        result._set_spec(scalars.with_scalar_flag(spec, op, (), {}))
    if mask is not None:
        mask_counts.note(mask, results[0])
