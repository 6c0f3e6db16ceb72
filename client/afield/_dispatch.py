"""The one place where an op is issued."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np

import afield
from afield import _ambient, _exiting, _placement, _plan, _scalars, _transfer
from afield._device import Device, require_device
from afield._following import check_op, open_tapes
from afield._handle import Handle, Kind, ask, kind_of, new_tensor
from afield._plan import Plan, attribute_key, plans, scalar_key
from afield._recording import Event, announce, share_storage, storage_of
from afield._subscripts import holds_tensors
from afield._waiting import block, next_id
from afield_core.dtypes import BY_NAME
from afield_core.masks import unmasked
from afield_core.op import Effect, Op
from afield_core.spec import Spec
from afield_proto.v1 import stream_pb2 as pb

if TYPE_CHECKING:
    from afield._tensor import Tensor

# NumPy is among them since `numpy.take(x, ...)` and its kin only call the tensor's method.
_OWN_PACKAGES = frozenset(
    {"afield", "afield._standard", "afield._beyond", "afield.nn", "afield_core.ops", "numpy._core"}
)
_current_ambient = _ambient.current.get
_frame_at = sys._getframe
_new = object.__new__


def _issue(op: Op, /, *operands: Any, device: Device | None = None, **attributes: Any) -> Any:
    """Queue an op, and give its results. This is the hot path, so it spells out what it could call.

    Operands are tensors, scalars, or whatever NumPy makes an array of. Only afield's own
    functions call it.
    """
    ambient = _current_ambient()
    tensor_type = afield.Tensor
    try:
        caller = _frame_at(2)
    except ValueError:
        caller = _frame_at(1)
    while caller.f_globals.get("__package__") in _OWN_PACKAGES and caller.f_back:
        caller = caller.f_back
    if device is None:
        device = ambient.device
    elif type(device) is not Device:
        require_device(device)
    if ambient.trace:
        return ambient.trace.issue(op, operands, device, attributes, caller)

    result_id = next_id()
    entry: list[Any] = [None, result_id]
    key = [op, id(caller.f_code), caller.f_lasti, device]
    for operand in operands:
        if type(operand) is tensor_type:
            key.append(operand._kind)
            entry.append(operand._id)
        elif (scalar := scalar_key(operand)) is not None:
            key.append(scalar)
            entry.append(operand)
        else:
            return _issue_converted(op, operands, device, attributes)
    if attributes:
        key += attributes
        key += map(attribute_key, attributes.values())
    plan = plans.get(signature := tuple(key))
    if plan is None:
        plan = _new_plan(op, operands, device, attributes, caller)
        if plan is None:
            return _issue_converted(op, operands, device, attributes)
        _plan.remember(plans, signature, plan)

    entry[0] = plan
    lane = plan.lane
    manager = ambient.manager or lane.session.root
    if lane.backlog() > lane.room or lane not in manager._open_lanes:
        manager = lane.prepare()
    entry.append(manager)
    if not plan.is_plain:
        results = _issue_unusual(plan, entry, operands)
        announce(Event(op, operands, attributes, results, plan.site, next_id()), ambient.tapes)
        return results if plan.inference.is_several else results[0]
    result = _new(tensor_type)
    result._kind = plan.kinds[0]
    result._id = result_id
    result._storage = None
    result.__del__ = partial(lane.put, -result_id)
    if open_tapes:
        check_op(op, operands, (result,), plan.site)
    lane.put(entry)
    if plan.is_urgent:
        lane.hurry()
    if ambient.tapes:
        announce(Event(op, operands, attributes, (result,), plan.site, next_id()), ambient.tapes)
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


def _new_plan(
    op: Op,
    operands: Sequence[Any],
    named: Device | None,
    attributes: dict[str, Any],
    caller: FrameType,
) -> Plan | None:
    """None if operands must move first, or if it would rest on which context is the default."""
    devices = {operand.device for operand in operands if isinstance(operand, Handle)}
    if not devices and named is None:
        return None
    device = _placement.for_op(op, operands, named)
    if devices - {device} or (
        op.effect is not Effect.FRESH and not isinstance(operands[0], Handle)
    ):
        return None
    return Plan(op, operands, attributes, device, caller)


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
    device = _placement.for_op(op, operands, named)
    if any(isinstance(operand, Handle | np.ndarray) for operand in operands):
        # A mistake is raised before any data moves.
        _plan.infer(op, operands, attributes)
    moved: dict[int, Tensor] = {}
    for operand in operands:
        if isinstance(operand, Handle) and id(operand) not in moved:
            moved[id(operand)] = operand.to_device(device)
        elif isinstance(operand, np.ndarray) and id(operand) not in moved:
            moved[id(operand)] = _transfer.upload(operand, device)
    return _issue(
        op, *[moved.get(id(each), each) for each in operands], device=device, **attributes
    )


def calling_site() -> str:
    """The user's line that has led here."""
    return _plan.site_of(calling_frame())


def calling_frame() -> FrameType:
    caller = _frame_at(1)
    while caller.f_globals.get("__package__") in _OWN_PACKAGES and caller.f_back:
        caller = caller.f_back
    return caller


def as_tensor(given: Any, dtype: Any = None, *, device: Device | None = None) -> Tensor:
    """`asarray`, but a tensor that stands for a scalar stays one, which saves a copy."""
    if not (isinstance(given, afield.Tensor) and given._kind.is_scalar):
        return afield.asarray(given, dtype, device=device)
    if dtype is None and device is None:
        return given
    return afield.astype(given, given.dtype if dtype is None else dtype, copy=False, device=device)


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
    return afield.asarray(given) if holds_tensors(given) else np.asarray(unmasked(given))


def _issue_unusual(plan: Plan, entry: list[Any], operands: Sequence[Any]) -> list[Tensor]:
    """A write, an op with several results, or one that the caller waits for."""
    lane, is_unknown = plan.lane, plan.inference.specs is None
    kinds = [_placeholder(plan.device)] * plan.definition.results if is_unknown else plan.kinds
    results = [new_tensor(kind) for kind in kinds]
    entry[1:2] = [result._id for result in results]
    if open_tapes and not is_unknown:
        check_op(plan.op, operands, results, plan.site)
    lane.put(entry)
    if plan.is_urgent:
        lane.hurry()
    if plan.op.outlives:
        lane.lasting_work = done = lane.ask(pb.SYNC)
        if plan.definition.shared_assignments and _exiting.is_pool_worker():
            block([done], (), None)
    if is_unknown:
        for result in results:
            spec = _scalars.marked(ask(lane, pb.DESCRIBE, result._id), plan.op, (), {})
            result._kind = kind_of(spec, plan.device)
        check_op(plan.op, operands, results, plan.site)
    elif plan.op.checked:
        results[0].wait()
    return results


def _placeholder(device: Device) -> Kind:
    return kind_of(Spec((), BY_NAME["bool"]), device)
