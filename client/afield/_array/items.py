"""`x[key]` and `x[key] = value`.

A basic index takes a short way, unless a tape or a trace records the op. That is a measured hot
path, so it spells out the commonest index, which is one integer.
"""

from __future__ import annotations

import sys
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from afield import _dispatch
from afield._array import lost_writes
from afield._dispatch import subscripts
from afield._dispatch.basic_indexing import locate, plan_assignment, plan_selection
from afield._dispatch.handle import Handle
from afield._dispatch.late_bound import namespace
from afield._dispatch.lost_gradients import open_tapes
from afield._dispatch.planning import plans
from afield._dispatch.recording import storage_of
from afield._dispatch.shortcuts import constant, find, queue_op, queue_write
from afield._runtime import ambient_state
from afield_core.ops.indexing import GATHER, POSITION, SETITEM, SLICE

if TYPE_CHECKING:
    from afield._array.tensor import Operand, Tensor

_ASSIGNED_AS_IT_IS = (Handle, int, float, complex, np.number, np.bool, np.ndarray)

_current_ambient = ambient_state.current.get
_frame_at = sys._getframe
_planned = plans.get
_weakly = weakref.ref


def get_item(x: Tensor, key: Any, /) -> Tensor:
    ambient, placed = _current_ambient(), x._placed
    if type(x) is not namespace.Tensor or open_tapes or ambient.tapes or ambient.trace:
        return _get_any(x, key)
    shape = placed.shape
    entry: list[Any]
    if type(key) is int and shape and 0 <= key < shape[0]:
        entry, pattern, shape = [None, 0, x._id, key], POSITION, shape[1:]
    elif not placed.is_scalar and (located := locate(key, shape)):
        pattern, shape, integers = located
        entry = [None, 0, x._id, *integers]
    else:
        return _get_any(x, key)
    try:
        caller, reshaped = _frame_at(1), placed.reshaped
    except ValueError:
        return _get_any(x, key)
    device, kind = ambient.device, reshaped.identity
    signature = SLICE, id(caller.f_code), caller.f_lasti, device, pattern, kind, len(shape)
    planned = _planned(signature) or plan_selection(signature, placed, caller)
    if planned is None:
        return _get_any(x, key)
    entry[0], element = planned
    if element:
        result = queue_op(entry, element, ambient.scope)
        result._origin = _weakly(x), key, x._origin
        return result
    view = queue_op(entry, reshaped[shape], ambient.scope)
    if pattern is POSITION:
        view._origin = _weakly(x), key, x._origin
    view._storage = storage = x._storage or storage_of(x)
    storage.has_views = True
    return view


def set_item(x: Tensor, key: Any, value: Any, /) -> None:
    ambient, placed, tensor_type = _current_ambient(), x._placed, namespace.Tensor
    try:
        caller = _frame_at(1)
    except ValueError:
        caller = _frame_at(0)
    kind: object
    sent: Any
    if type(value) is tensor_type:
        kind, sent = value._placed, value._id
        if type(key) is int and value._storage is x._storage is not None and value.shape:
            lost_writes.refuse_shuffle(caller)
    elif type(value) is float and placed.dtype.kind == "f":
        kind, sent = float, value
    else:
        if isinstance(value, float) and placed.dtype.kind in "iu":
            # Whether an integer can hold it depends on the value, which inference does not see.
            value = int(value)
        kind, sent = constant(value)
    if kind is None or type(x) is not tensor_type or open_tapes or ambient.tapes or ambient.trace:
        return _set_any(x, key, value)
    shape = placed.shape
    entry: list[Any]
    if type(key) is int and shape and 0 <= key < shape[0]:
        entry, pattern, shape = [None, x._id, sent, key], POSITION, shape[1:]
    elif not placed.is_scalar and (located := locate(key, shape)):
        pattern, shape, integers = located
        entry = [None, x._id, sent, *integers]
    else:
        return _set_any(x, key, value)
    # It is planned as a write to all that is selected, with the pattern for its attributes.
    window = placed.reshaped[shape]
    signature = SETITEM, id(caller.f_code), caller.f_lasti, None, pattern, window, kind
    planned = (
        _planned(signature)
        or find(signature, caller)
        or plan_assignment(signature, x, value, caller)
    )
    if planned is None:
        return _set_any(x, key, value)
    entry[0] = planned[0]
    return queue_write(entry, x, ambient.scope)


def _get_any(x: Tensor, key: Any) -> Tensor:
    pattern, operands, is_view = subscripts.parse(key, x.shape)
    # Nothing may write to a scalar through a view.
    source = x.copy() if is_view and x._placed.is_scalar else x
    return _dispatch.apply(SLICE if is_view else GATHER, source, *operands, pattern=pattern)


def _set_any(x: Tensor, key: Any, value: Operand) -> None:
    is_row = type(key) is int and getattr(value, "_is_spread", False) and np.ndim(value)
    if is_row and getattr(value, "_storage", None) is x._storage:
        lost_writes.refuse_shuffle(sys._getframe(2))
    pattern, operands, _ = subscripts.parse(key, x.shape)
    if not isinstance(value, _ASSIGNED_AS_IT_IS):
        value = namespace.asarray(value, dtype=x.dtype, device=x.device)
    _dispatch.apply_write(SETITEM, x, value, *operands, pattern=pattern)
