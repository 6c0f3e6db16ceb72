"""Finds what is in the cluster's named containers. Any worker can say which one holds a name."""

from afield import _ambient, _waiting
from afield._device import Device
from afield._dispatch import apply, apply_many
from afield._handle import kind_of
from afield._hosted import NUMBER, hosted_op
from afield._tensor import Tensor
from afield_core import awake, variables
from afield_core.errors import WorkerLostError
from afield_core.op import CONSTANT
from afield_core.spec import Array
from afield_core.variables import WHEREABOUTS, Whereabouts

_LOOK_UP = hosted_op(variables.LOOK_UP, lambda *initial, **_: [NUMBER, WHEREABOUTS], CONSTANT)
_DELETE = hosted_op(variables.DELETE, lambda **_: NUMBER, CONSTANT)


def look_up(
    name: str, container: str, device: Device, *initial: Tensor | Array
) -> tuple[Tensor, int] | None:
    """A variable's stub and instance. With `initial`, one is made on `device` if there is none."""
    asked = device
    value: tuple[Tensor | Array, ...] = ()
    while True:
        with _ambient.changed(tapes=()):
            stub, numbers = apply_many(
                _LOOK_UP, *value, name=name, container=container, device=asked
            )
            worker, instance, spec = Whereabouts.decode(numbers.numpy())
        if spec is None:
            if not initial:
                return None
            asked, value = device, initial
        elif worker == asked._lane.info.incarnation:
            stub._kind = kind_of(spec, asked)
            return stub, instance
        else:
            asked, value = device_of(worker, device), ()


def delete(name: str, container: str, device: Device, instance: int = 0) -> None:
    """Remove a variable, or the record of its loss. An instance of 0 stands for any."""
    named = {"name": name, "container": container, "instance": instance}
    while worker := apply(_DELETE, device=device, **named).item():
        device = device_of(worker, device)


def device_of(worker: int, like: Device) -> Device:
    """The device of that incarnation which is most like another worker's."""
    session = like._lane.session
    give_up_at = awake.now() + session.route.cluster_deadline_s
    # The view that has it may still be on its way.
    while True:
        changed = session.next_view
        session.require_open()
        for lane in session.lanes:
            if lane.info.incarnation == worker:
                lane.require_usable()
                devices = lane.worker.devices
                return devices[min(like._index, len(devices) - 1)]
        losses = [loss.reason for loss in session.view.losses if loss.incarnation == worker]
        if losses or not _waiting.block([changed], (), give_up_at - awake.now()):
            why = losses[0] if losses else "it is not in this context's view of the cluster"
            raise WorkerLostError(f"the worker that holds this name is lost: {why}. Try again.")
