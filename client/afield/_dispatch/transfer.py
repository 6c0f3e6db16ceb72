"""Uploads an array to a worker, and copies a tensor from one device to another."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Sequence
from types import CodeType, FrameType
from typing import TYPE_CHECKING, cast

from afield._dispatch import lost_gradients, placement, planning
from afield._dispatch.call_site import calling_frame, calling_site, site_of
from afield._dispatch.handle import Handle, new_tensor, placed_spec
from afield._dispatch.late_bound import namespace
from afield._dispatch.recording import pseudo_op, tell_tapes
from afield._runtime import ambient_state, habits
from afield._runtime.cancel_scope import CancelScope
from afield._runtime.device import Device, DeviceGroup, require_device
from afield._runtime.stream.entries import Entry, Instruction
from afield._runtime.stream.worker_stream import WorkerStream
from afield_core.dtypes import canonical
from afield_core.masks import unmasked
from afield_core.ops.elementwise import COPY
from afield_core.ops.rules.chain_rule import unchanged
from afield_core.spec import Array, Spec
from afield_proto import limits
from afield_proto.v1 import stream_pb2 as pb

if TYPE_CHECKING:
    from afield._array.tensor import Tensor

_FROM_CLIENT = 0
# The tape moves each gradient to its operand's device.
TO_DEVICE = pseudo_op("to_device", unchanged)
# Without shared memory, a larger array is sent from where it lies while the caller waits.
_SNAPSHOT_BYTES = 32 * limits.MiB
# Each keeps its code alive, so that the id in its key is not reused.
_sites: dict[Hashable, tuple[str, CodeType]] = {}


def upload(array: Array, device: Device | None) -> Tensor:
    """A tensor of the values that the array has now."""
    if not ambient_state.current.get().trace:
        device = placement.for_new_tensor(device)
        if array.nbytes >= device._spreads_from:
            return namespace._spread.to_group(unmasked(array), device)
    return upload_whole(array, device)


def upload_whole(array: Array, device: Device | None, *, is_uncancellable: bool = False) -> Tensor:
    """In one piece, also on a group. No cancel stops an uncancellable one."""
    spec = Spec(array.shape, canonical(unmasked(array).dtype))
    if not is_uncancellable and (trace := ambient_state.current.get().trace):
        trace.request_device(device)
        return trace.upload(array)
    device = placement.for_new_tensor(device)
    stream = device._stream
    limits.require_rank(array.ndim, stream.limits.rank)
    scope = stream.prepare(array.nbytes)
    owner = stream.scopes.uncancellable if is_uncancellable else scope
    tensor = new_tensor(placed_spec(spec, device))
    if profiler := device._session.profiler:
        profiler.note_transfer(tensor._id)
    words, site = _receive(tensor, _FROM_CLIENT), _site_of(calling_frame())
    is_large = array.nbytes > limits.INLINE_BYTES
    if is_large and (payload := _lend(array, tensor._id, stream, scope)):
        envelope = pb.Envelope(payloads=[payload])
        stream.put(Instruction(words, owner, array.nbytes, envelope=envelope, site=site))
    elif array.nbytes <= _SNAPSHOT_BYTES:
        snapshot = array.astype(spec.dtype, order="K")
        stream.put(Instruction(words, owner, array.nbytes, snapshot, site=site))
    else:
        _send_in_place(array, Instruction(words, owner, array.nbytes, site=site), stream, scope)
    if is_large:
        stream.flush()
        if array.nbytes >= habits.WATCHED_UPLOAD_BYTES and not is_uncancellable:
            habits.note_upload(array, site, device)
    return tensor


def _site_of(caller: FrameType) -> str:
    """Working out a line would take a fifth of a small upload's time."""
    key = id(caller.f_code), caller.f_lasti
    if (known := _sites.get(key)) is None:
        planning.remember(_sites, key, known := (site_of(caller), caller.f_code))
    return known[0]


def _receive(tensor: Handle, peer: int) -> tuple[int, ...]:
    index = tensor.device._index
    return (pb.RECEIVE_ON, tensor._id, peer, index) if index else (pb.RECEIVE, tensor._id, peer)


def _lend(
    array: Array, tensor_id: int, stream: WorkerStream, scope: CancelScope
) -> pb.Payload | None:
    if stream.sharing.can_lend is None and array.nbytes > _SNAPSHOT_BYTES:
        stream.scopes.wait((stream.sharing_settled,), scope)
    return stream.sharing.lend(tensor_id, array, lambda: stream.scopes.require_live(scope))


def _send_in_place(
    array: Array, receive: Instruction, stream: WorkerStream, scope: CancelScope
) -> None:
    if not (array.dtype.isnative and array.flags.forc):
        array = array.astype(canonical(array.dtype), order="K")
    sent = stream.new_request()
    stream.put(receive._replace(array=array, on_sent=functools.partial(stream.resolve, sent.id)))
    stream.flush()
    stream.scopes.wait((sent,), scope)
    stream.require_usable()


def to_device(x: Handle, device: Device) -> Tensor:
    """Like `copy`, and the tapes of other threads are told of it."""
    moved = copy(x, device)
    if lost_gradients.open_tapes and moved is not x:
        lost_gradients.check_op(COPY, [x], [moved], calling_site())
    return moved


def copy(x: Handle, device: Device) -> Tensor:
    require_device(device)
    ambient = ambient_state.current.get()
    if ambient.trace:
        return ambient.trace.move(x, device)
    if device is x.device:
        return cast("Tensor", x)
    placement.require_one_context([x.device, device])
    if x._is_spread or type(device) is DeviceGroup:
        tensor = namespace._spread.to_device(x, device)
    else:
        (tensor,) = copy_all([(x, device)])
    if ambient.tapes:
        tell_tapes(TO_DEVICE, (x,), {}, (tensor,), calling_site())
    return tensor


def copy_all(
    moves: Sequence[tuple[Handle, Device]], *, overtakes: bool = False, why: str = ""
) -> list[Tensor]:
    """Copy whole tensors, with no worker waiting for one before it has sent its own.

    `why` goes after the line in an error. For `overtakes`, see `Instruction`.
    """
    site, copies = _site_of(calling_frame()) + why, []
    sends: list[tuple[WorkerStream, Instruction]] = []
    receives: list[tuple[WorkerStream, Instruction]] = []
    for x, device in moves:
        source, target = x._placed.stream, device._stream
        source.prepare()
        scope = target.prepare(x.nbytes)
        if source not in scope.open_streams:
            scope.attach(source)
        copies.append(copy := new_tensor(placed_spec(x._spec._replace(readonly=False), device)))
        if source is target:
            _copy_within_worker(x, copy, scope)
            continue
        if profiler := device._session.profiler:
            profiler.note_transfer(copy._id)
        words = pb.SEND, copy._id, x._id, target.info.incarnation
        sends.append((source, send := Instruction(words, scope, site=site, overtakes=overtakes)))
        arrival = _receive(copy, source.info.incarnation)
        receives.append((target, send._replace(words=arrival, nbytes=x.nbytes)))
    # All workers see their transfers in one order, and so cannot wait for each other in a ring.
    put_together(sends + receives)
    for stream in {stream: None for stream, _ in sends + receives}:
        stream.flush()
    return copies


def put_together(entries: Sequence[tuple[WorkerStream, Entry]]) -> None:
    """One call into C queues all, so that neither a thread nor an interrupt comes between them."""
    puts = [stream.put for stream, _ in entries]
    list(map(operator.call, puts, [entry for _, entry in entries]))


def _copy_within_worker(x: Handle, result: Handle, scope: CancelScope) -> None:
    """It is the one op whose operand lies on another device than its own."""
    caller = calling_frame()
    key = TO_DEVICE, id(caller.f_code), caller.f_lasti, result._placed
    planned = planning.plans.get(key)
    if planned is None:
        inference = planning.infer(COPY, [x], {"order": "K"})
        planned = planning.Plan(COPY, inference, [x], result.device, caller).planned
        planning.remember(planning.plans, key, planned)
    plan = planned[0]
    plan.enqueue([result], [x._id], scope)
    # It has no words, and only counts the bytes.
    plan.stream.put(Instruction((), nbytes=x.nbytes))
