"""Moving values to a worker, from the client or from another worker."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, cast

from afield import _placement, _waiting
from afield._device import Device, require_device
from afield._handle import Handle, kind_of, new_tensor
from afield._orders import Order
from afield_core.dtypes import canonical
from afield_core.spec import Array, Spec
from afield_proto import limits
from afield_proto.v1 import stream_pb2 as pb

if TYPE_CHECKING:
    from afield._tensor import Tensor

_FROM_CLIENT = 0
# A larger array is sent from where it lies while the caller waits, which saves a copy of it.
_SNAPSHOT_BYTES = 32 * limits.MiB


def upload(array: Array, device: Device | None) -> Tensor:
    """A tensor of the values that the array has now."""
    spec = Spec(array.shape, canonical(array.dtype))
    device = _placement.for_new_tensor(device)
    lane = device._lane
    manager = lane.prepare(array.nbytes)
    tensor = new_tensor(kind_of(spec, device))
    words = (pb.RECEIVE, tensor._id, _FROM_CLIENT)
    if array.nbytes <= _SNAPSHOT_BYTES:
        lane.put(Order(words, manager, array.nbytes, array.astype(spec.dtype, order="K")))
        if array.nbytes > limits.INLINE_BYTES:
            lane.hurry()
        return tensor
    if not (array.dtype.isnative and array.flags.forc):
        array = array.astype(spec.dtype, order="K")
    sent = lane.expect()
    lane.put(Order(words, manager, array.nbytes, array, functools.partial(lane.answer, sent.id)))
    lane.hurry()
    _waiting.wait((sent,), lane.session, manager)
    lane.require_usable()
    return tensor


def copy(x: Handle, device: Device) -> Tensor:
    source, target = x._kind.lane, require_device(device)._lane
    if device is x.device:
        return cast("Tensor", x)
    _placement.require_one_context([x.device, device])
    source.prepare()
    manager = target.prepare(x.nbytes)
    if source not in manager._open_lanes:
        manager._join(source)
    tensor = new_tensor(kind_of(Spec(x.shape, x.dtype), device))
    send = Order((pb.SEND, tensor._id, x._id, target.info.incarnation), manager)
    receive = Order((pb.RECEIVE, tensor._id, source.info.incarnation), manager, x.nbytes)
    # One call into C queues both halves, so neither a thread nor an interrupt comes between them.
    # All workers thus see their transfers in one order, and cannot wait for each other in a ring.
    list(map(operator.call, (source.put, target.put), (send, receive)))
    source.hurry()
    target.hurry()
    return tensor
