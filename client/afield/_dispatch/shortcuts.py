"""Quick ways to issue the commonest ops: operators, and functions of one or two operands.

Each takes the function that serves every case, and gives one that first looks for the plan that
`_issue` has made for the same call. It leaves all else to that function: tapes, traces, first
calls, mistakes, and ops that the caller waits for.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from afield._dispatch.any_length import adapt
from afield._dispatch.call_site import is_own_package, users_frame
from afield._dispatch.float_errors import error_state, raised
from afield._dispatch.late_bound import namespace
from afield._dispatch.lost_gradients import open_tapes
from afield._dispatch.planning import Plan, Planned, Signature, attributes_key, plans, scalar_key
from afield._dispatch.recording import share_storage, storage_of
from afield._dispatch.small_arrays import array_key
from afield._runtime import ambient_state
from afield._runtime.cancel_scope import CancelScope
from afield._runtime.waiting import next_id
from afield_core.op import Effect, Op

if TYPE_CHECKING:
    from types import FrameType

    from afield._array.tensor import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Their results are the same on any machine, so a client that knows both sides need not ask.
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")

_current_ambient = ambient_state.current.get
_frame_at = sys._getframe
_planned = plans.get
_new = object.__new__


def queue_op(entry: list[Any], placed: Any, scope: CancelScope | None) -> Tensor:
    """Queue an op with one result. `entry` is its plan, a gap and its operands."""
    plan: Plan = entry[0]
    stream = plan.stream
    scope = scope or stream.scopes.root
    if (
        plan.array_bytes
        or stream.queue_length() > stream.queue_limit
        or stream not in scope.open_streams
    ):
        scope = stream.prepare(plan.array_bytes)
    entry.append(scope)
    result = _new(namespace.Tensor)
    result._placed = placed
    result._id = entry[1] = result_id = next_id()
    result._storage = result._origin = None
    put = stream.put
    result.__del__ = MethodType(put, -result_id)
    put(entry)
    if plan.after:
        plan.after()
    return result


def queue_write(entry: list[Any], target: Tensor, scope: CancelScope | None) -> None:
    """Queue a write. `entry` is its plan and its operands."""
    plan: Plan = entry[0]
    stream = plan.stream
    scope = scope or stream.scopes.root
    if (
        plan.array_bytes
        or stream.queue_length() > stream.queue_limit
        or stream not in scope.open_streams
    ):
        scope = stream.prepare(plan.array_bytes)
    entry.append(scope)
    storage = target._storage or storage_of(target)
    # Both before and after: an interrupt may follow the write, and another thread precede it.
    storage.written_at = next_id()
    storage.written_by = plan.site
    stream.put(entry)
    storage.written_at = next_id()
    if plan.after:
        plan.after()


def constant(value: Any) -> tuple[object, Any]:
    """Its key in a signature, or None if it is no constant, and what stands for it in the queue."""
    if type(value) is not np.ndarray:
        return scalar_key(value), value
    key = array_key(value)
    return key, key and (key, value.tobytes())


def at_users_line(signature: Signature, caller: FrameType) -> tuple[Signature, FrameType]:
    """A call from afield's own code is planned under the user's line that has led to it."""
    user = users_frame(caller)
    if user is caller:
        return signature, caller
    return (signature[0], id(user.f_code), user.f_lasti, *signature[3:]), user


def find(signature: Signature, caller: FrameType) -> Planned | None:
    """A plan that the signature has missed: one under the user's line, or a shared one."""
    if not is_own_package[caller.f_globals.get("__package__")]:
        return adapt(signature)
    signature = at_users_line(signature, caller)[0]
    return _planned(signature) or adapt(signature)


def _are_numbers(*sides: Any) -> bool:
    """An array may change, and a truth value may be a comparison, with a chain of others behind."""
    return not any(type(x) is np.ndarray or getattr(x, "dtype", None) == bool for x in sides)  # noqa: E721


def unary(op: Op, general: _Function, **attributes: Any) -> _Function:
    """Where `general(x)` issues the op on `x`, with these attributes in this order."""
    options, is_view = attributes_key(attributes), op.effect is Effect.VIEW

    @functools.wraps(general)
    def function(x: Any, /, *arguments: Any, **keywords: Any) -> Any:
        ambient = _current_ambient()
        if type(x) is not namespace.Tensor or arguments or keywords or open_tapes or ambient.tapes:
            return general(x, *arguments, **keywords)
        try:
            caller = _frame_at(1)
        except ValueError:
            return general(x)
        signature = op, id(caller.f_code), caller.f_lasti, ambient.device, options, x._placed
        planned = _planned(signature) or find(signature, caller)
        if planned is None or ambient.trace or not planned[0].is_plain:
            return general(x)
        if error_state(None) and raised():
            return general(x)
        result = queue_op([planned[0], 0, x._id], planned[1], ambient.scope)
        if is_view:
            share_storage(result, storage_of(x))
        return result

    return function  # type: ignore[return-value]


def reduction(op: Op, general: _Function, **others: None) -> _Function:
    """Where `general(x, axis, keepdims=...)` issues the op with those two, and then the others."""
    names, nones = ("axis", "keepdims", *others), (*others.values(),)
    over_all = *names, None, (bool, False), *nones

    @functools.wraps(general)
    def function(*args: Any, **keywords: Any) -> Any:
        options: tuple[Any, ...] = over_all
        if keywords or len(args) != 1:
            axis = args[1] if len(args) > 1 else keywords.get("axis")
            keepdims = keywords.get("keepdims") is True
            if not args or type(axis) is not int or len(args) + len(keywords) != 2 + keepdims:
                return general(*args, **keywords)
            options = *names, axis, (bool, keepdims), *nones
        ambient, x = _current_ambient(), args[0]
        is_recorded = open_tapes or ambient.tapes or ambient.trace
        if type(x) is not namespace.Tensor or is_recorded or (error_state(None) and raised()):
            return general(*args, **keywords)
        try:
            caller = _frame_at(1)
        except ValueError:
            return general(*args, **keywords)
        signature = op, id(caller.f_code), caller.f_lasti, ambient.device, options, x._placed
        if planned := _planned(signature) or find(signature, caller):
            return queue_op([planned[0], 0, x._id], planned[1], ambient.scope)
        return general(*args, **keywords)

    return function  # type: ignore[return-value]


def binary(op: Op, general: _Function, *, is_reflected: bool = False) -> _Function:
    """Where `general(x1, x2)` issues the op on the two, and gives `x1` if the op is a write.

    A scalar cannot be written to, so Python is then told to try the plain operator.
    """
    is_write, compares = op.effect is not Effect.FRESH, op.name in _COMPARISONS

    @functools.wraps(general)
    def function(x1: Any, x2: Any, /, *arguments: Any, **keywords: Any) -> Any:
        ambient, tensor_type = _current_ambient(), namespace.Tensor
        if arguments or keywords:
            return general(x1, x2, *arguments, **keywords)
        if type(x1) is not tensor_type or open_tapes or ambient.tapes or ambient.trace:
            return general(x1, x2)
        if is_write and x1._placed.is_scalar:
            return NotImplemented
        key: object
        sent: Any
        if type(x2) is tensor_type:
            key, sent = x2._placed, x2._id
        elif type(x2) is float:
            key, sent = float, x2
        elif type(x2) is int and x2 >= 0:
            key, sent = x2.bit_length(), x2
        else:
            key, sent = constant(x2)
        try:
            caller = _frame_at(1)
        except ValueError:
            return general(x1, x2)
        signature: Signature
        if is_reflected:
            signature = op, id(caller.f_code), caller.f_lasti, ambient.device, None, key, x1._placed
        else:
            signature = op, id(caller.f_code), caller.f_lasti, ambient.device, None, x1._placed, key
        planned = _planned(signature) or find(signature, caller)
        if planned is None or (error_state(None) and raised()):
            return general(x1, x2)
        plan, placed = planned
        if is_write:
            queue_write([plan, x1._id, sent], x1, ambient.scope)
            return x1
        if not plan.is_plain:
            return general(x1, x2)
        entry = [plan, 0, sent, x1._id] if is_reflected else [plan, 0, x1._id, sent]
        result = queue_op(entry, placed, ambient.scope)
        if compares and x1._origin is not None and not result.shape and _are_numbers(x1, x2):
            result._origin = op, x1, x2
        return result

    return function  # type: ignore[return-value]
