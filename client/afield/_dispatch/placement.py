"""Chooses the device that an op runs on, or that a new tensor goes to."""

from collections.abc import Sequence
from typing import Any

from afield._dispatch.handle import Handle
from afield._runtime import ambient_state, open_contexts
from afield._runtime.device import Device, require_device
from afield_core.errors import WrongContextError
from afield_core.op import Effect, Op


def for_new_tensor(named: Device | None) -> Device:
    if named is not None:
        return require_device(named)
    return ambient_state.current.get().device or open_contexts.default_context()._default_device()


def of_largest(tensors: Sequence[Handle]) -> Device:
    """Where the fewest bytes have to be copied to."""
    if not tensors:
        return for_new_tensor(None)
    device = tensors[0].device
    for tensor in tensors:
        if tensor.device is not device:
            return max(tensors, key=lambda tensor: tensor.nbytes).device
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
