"""Between whole tensors, spread ones and lists of pieces."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from afield._array import memory
from afield._array.tensor import Operand, Tensor
from afield._dispatch import as_operand, lost_gradients, placement
from afield._dispatch.arguments import integer
from afield._dispatch.call_site import calling_site
from afield._dispatch.handle import Handle
from afield._dispatch.recording import pseudo_op, share_storage, storage_of, tell_tapes
from afield._dispatch.transfer import TO_DEVICE
from afield._runtime import ambient_state
from afield._runtime.device import Device, DeviceGroup
from afield._spread import cutting, moving, ordering
from afield._spread.call import is_large, settled
from afield._spread.memory import JointStorage
from afield._spread.tensor import SpreadTensor, as_given, axis_of, held, joined, unseen
from afield_core.dtypes import canonical
from afield_core.op import Op, Recorded
from afield_core.ops.manipulation import CONCAT
from afield_core.ops.rules.inference import with_length
from afield_core.spec import Spec


def _joined_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    if not isinstance(g, list):
        return g
    pieces = [xp.zeros_like(at.result(n)) if each is None else each for n, each in enumerate(g)]
    return from_pieces([xp.astype(x, xp.result_type(*pieces)) for x in pieces], **at.attributes)


_PIECES = pseudo_op("pieces", _joined_gradient)
_FROM_PIECES = pseudo_op("from_pieces", CONCAT.gradient)


def spread(x: Operand, group: DeviceGroup | None = None, axis: SupportsIndex = 0) -> Tensor:
    """A copy of `x` that is cut along `axis` into a piece for each device, whatever its size.

    The group is by default that of `x`, or else the enclosing or the default one, or `ctx.group`.
    """
    _end_any_trace()
    source = as_operand(x)
    source = source if isinstance(source, Handle) else np.asarray(source)
    group = _usual_group(source) if group is None else group
    if type(group) is not DeviceGroup:
        raise TypeError(f"{group!r:.80} is no group. Use ctx.group or af.DeviceGroup(devices).")
    if not source.ndim:
        raise ValueError("a 0-d tensor has no axis to be spread along")
    axis = normalize_axis_index(integer(axis), source.ndim)
    cuts = cutting.even(source.shape[axis], cutting.members(group))
    with unseen():
        if isinstance(source, Handle):
            placement.require_one_context([source.device, group])
            _refresh(source)
        filled = iter(moving.parts(source, axis, [c for c in cuts if c.length], is_fresh=True))
        empty = np.empty(with_length(source.shape, axis, 0), canonical(source.dtype))
        pieces = [next(filled) if cut.length else moving.whole(empty, cut.device) for cut in cuts]
        result = as_given(pieces, axis, group)
        ordering.note(result, lambda: np.empty_like(ordering.model_of(source)))
    if isinstance(source, Handle):
        _tell(TO_DEVICE, [source], [result])
    return result


def _usual_group(x: Any) -> DeviceGroup:
    is_tensor, enclosing = isinstance(x, Handle), ambient_state.current.get().device
    near = x.device if is_tensor else placement.for_new_tensor(None)
    for device in (near, enclosing):
        if type(device) is DeviceGroup and device._session is near._session:
            return device
    return near._session.default_group()


def from_pieces(pieces: Iterable[Tensor], axis: SupportsIndex = 0) -> Tensor:
    """The tensor that these make when joined along `axis`. It shares their memory."""
    _end_any_trace()
    given = [] if isinstance(pieces, Tensor) else list(pieces)
    if not given or not all(isinstance(x, Tensor) for x in given):
        raise TypeError("from_pieces takes a list of one or more tensors, as af.shard returns")
    given = [x._as_operand() for x in given]
    placement.require_one_context([x.device for x in given])
    CONCAT.infer(*(x._spec for x in given), axis=integer(axis))
    axis = normalize_axis_index(integer(axis), given[0].ndim)
    if len(dtypes := {str(x.dtype) for x in given}) > 1:
        raise TypeError(f"the pieces must have one dtype, not {sorted(dtypes)}. Use af.concat.")
    if any(axis_of(x) not in (None, axis) or getattr(x, "_mirror", None) for x in given):
        raise ValueError("a piece is itself spread along another axis. Use af.concat.")
    with unseen():
        views = [piece[...] for x in given for piece in _exposed(x)]
    devices = [*{piece.device: None for piece in views}]
    group = _usual_group(given[0])
    group = group if set(devices) == set(group._devices) else DeviceGroup(devices)
    result = as_given(views, axis, group, readonly=any(x._spec.readonly for x in given))
    result._own_memory().is_shared = True
    storages = {storage_of(x): None for x in given}
    for storage in storages:
        storage.has_views = True
    result._storage = JointStorage(storages) if len(storages) > 1 else next(iter(storages))
    if len(storages) > 1:
        result._storage.owner = weakref.ref(result)
    _tell(_FROM_PIECES, given, [result], axis=axis)
    return result


def _exposed(x: Tensor) -> list[Tensor]:
    if type(x) is not SpreadTensor:
        return held(x)
    x._audit()
    x._own_memory().is_shared = True
    return x._shown_pieces


def pieces_of(x: Tensor) -> list[Tensor]:
    if type(x.device) is not DeviceGroup:
        return [x]
    _end_any_trace()
    x = x._as_operand()
    with unseen():
        pieces = [piece[...] for piece in _exposed(x)]
    # A write to a mirror's copy would be lost.
    readonly = x._spec.readonly or x._placed.is_scalar or bool(getattr(x, "_mirror", None))
    for piece in pieces:
        piece._set_spec(piece._spec._replace(readonly=readonly))
        share_storage(piece, storage_of(x))
    _tell(_PIECES, [x], pieces, axis=x.spread_axis or 0)
    return pieces


def _tell(op: Op, operands: list[Any], results: list[Any], **attributes: Any) -> None:
    if lost_gradients.open_tapes:
        lost_gradients.check_op(op, operands, results, calling_site())
    if ambient_state.current.get().tapes:
        tell_tapes(op, operands, attributes, results, calling_site())


def _end_any_trace() -> None:
    if trace := ambient_state.current.get().trace:
        trace.meet_group()


def _refresh(x: Any) -> None:
    if type(x) is SpreadTensor:
        x._refresh()


def to_group(x: Any, group: Device) -> Tensor:
    """A copy of a tensor or of NumPy's array."""
    assert type(group) is DeviceGroup
    spec = Spec(x.shape, canonical(x.dtype), False, isinstance(x, Handle) and x._placed.is_scalar)
    with unseen():
        _refresh(x)
        if not (is_large(spec.nbytes, group) and spec.size > 1):
            return settled(moving.whole(x, cutting.members(group)[0], is_fresh=True), spec, group)
        axis = cutting.axis_for(x, x.shape, group)
        result = moving.recut(x, axis, cutting.shares(x.shape[axis], group), group)
        ordering.note(result, lambda: np.empty_like(ordering.model_of(x)))
    return result


def to_device(x: Handle, device: Device) -> Tensor:
    if type(device) is DeviceGroup:
        return to_group(x, device)
    with unseen():
        _refresh(x)
        if axis_of(x) is not None:
            device._session.bytes_gathered += x.nbytes
        why = ", to gather a spread tensor for to_device"
        result: Tensor = moving.whole(x, device, is_fresh=True, why=why)
    result._set_spec(x._spec._replace(readonly=False))
    return result


def shares_memory(a: Tensor, b: Tensor, *, is_exact: bool) -> bool:
    if any(getattr(x, "_mirror", None) for x in (a, b)):
        return bool(a.size and b.size) and a._storage is b._storage
    with unseen():
        pairs = [(p, q) for p in held(a) for q in held(b) if p.device is q.device]
        return any(memory.shares_memory(*pair, is_exact=is_exact) for pair in pairs)


def become(x: Tensor, other: Tensor) -> Tensor:
    """The part of `memory._become` that is about pieces. Gives the tensor for the rest of it."""
    group = x.device
    assert type(group) is DeviceGroup
    with unseen():
        if type(x) is not SpreadTensor:
            return settled(other, other._spec, group, may_spread=False)
        if type(other) is not SpreadTensor:
            other = joined(held(other), None, group)
    if x._memory:
        x._memory.views.pop(id(x), None)
    for name in SpreadTensor.__slots__:
        setattr(x, name, getattr(other, name))
    if x._memory:
        x._memory.views[id(x)] = x
    return other
