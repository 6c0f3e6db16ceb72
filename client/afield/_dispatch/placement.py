"""Chooses the device that an op runs on, or that a new tensor goes to."""

from collections.abc import Sequence
from typing import Any

from afield._dispatch.handle import Handle
from afield._runtime import ambient_state, open_contexts
from afield._runtime.device import Device, DeviceGroup, require_device
from afield_core.errors import WrongContextError
from afield_core.op import Effect, Op
from afield_core.ops.views import BROADCAST_TO


def for_new_tensor(named: Device | None) -> Device:
    if named is not None:
        return require_device(named)
    return ambient_state.current.get().device or open_contexts.default_context()._default_device()


def of_largest(tensors: Sequence[Handle]) -> Device:
    """Where the fewest bytes have to be copied to. A group goes before any single device."""
    if not tensors:
        return for_new_tensor(None)
    device = tensors[0].device
    for tensor in tensors:
        if tensor.device is not device:
            return max(tensors, key=lambda x: (type(x.device) is DeviceGroup, x.nbytes)).device
    return device


def for_op(op: Op, operands: Sequence[Any], named: Device | None) -> Device:
    tensors = [operand for operand in operands if isinstance(operand, Handle)]
    if op.effect is not Effect.FRESH and isinstance(operands[0], Handle):
        # On a copy, a write would be lost.
        device = operands[0].device
    else:
        device = of_largest(tensors) if named is None else require_device(named)
    require_one_context([device, *(tensor.device for tensor in tensors)])
    return device


def keeps_whole(op: Op) -> bool:
    """Whether its results stay in one piece on a group, whatever their size."""
    return op.effect is not Effect.FRESH or op.is_stateful or op.on_variables


def spreads(op: Op, result_bytes: float, device: Device) -> bool:
    """Whether an op on whole tensors gives a spread one."""
    return result_bytes >= device._spreads_from and (op is BROADCAST_TO or not keeps_whole(op))


def require_one_context(devices: Sequence[Device]) -> None:
    sessions = dict.fromkeys(device._session for device in devices)
    for session in sessions:
        session.require_open()
    if len(sessions) > 1:
        raise WrongContextError(
            f"an op cannot mix contexts {' and '.join(session.name for session in sessions)}. "
            "Move the values with af.asarray(x.numpy(), device=...). Each af.connect() opens "
            "another context, unless it is given the name= of one that is open."
        )
