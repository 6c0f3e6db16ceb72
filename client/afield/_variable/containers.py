"""Finds and deletes the variables that are shared by name. Any worker can say who holds one."""

import threading

from afield._array.tensor import Tensor
from afield._dispatch import apply, apply_many
from afield._runtime import ambient_state
from afield._runtime.device import Device
from afield_core.errors import WorkerLostError
from afield_core.failure import key_error, printable
from afield_core.ops.stateful import DELETE_VARIABLE, LOOK_UP_VARIABLE
from afield_core.ops.variables import Location
from afield_core.spec import Array
from afield_proto.v1.cluster_pb2 import Holding, NameRequest

_NAME_LENGTH = 1000
# A weak dictionary's `setdefault` is two steps.
_stubs_lock = threading.RLock()


def require_name(what: str, name: object) -> None:
    """Of a container, or of a resource or a variable that a worker keeps by name."""
    if not (isinstance(name, str) and 0 < len(name) <= _NAME_LENGTH):
        raise ValueError(f"{what} is text of 1 to {_NAME_LENGTH} characters, not {name!r:.80}")
    if printable(name) != name:
        raise ValueError(f"{what} has a lone surrogate, which is not Unicode text: {name!r:.80}")


def one_stub(instance: int, stub: Tensor) -> Tensor:
    """Tapes and traces know a variable by its stub, so all of its handles use the first."""
    # A worker that was given up brings its variables back, but not their stubs.
    key = stub._placed.stream.info.incarnation, instance
    with _stubs_lock:
        first: Tensor = stub.device._session.variable_stubs.setdefault(key, stub)
    return first


def look_up(
    name: str, container: str, device: Device, *initial: Tensor | Array
) -> tuple[Tensor, int] | None:
    """A variable's stub and instance. With `initial`, one is made on `device` if there is none."""
    asked = device
    value: tuple[Tensor | Array, ...] = ()
    while True:
        with ambient_state.changed(tapes=()):
            stub, numbers = apply_many(
                LOOK_UP_VARIABLE, *value, name=name, container=container, device=asked
            )
            worker, instance, index, spec = Location.decode(numbers.numpy())
        if spec is None:
            if not initial:
                return None
            asked, value = device, initial
        elif worker == asked._stream.info.incarnation:
            stub._set_spec(spec, asked._stream.worker.devices[index])
            return stub, instance
        else:
            asked, value = device_of(worker, device), ()


def find(name: str, container: str, device: Device) -> tuple[Tensor, int]:
    """A variable's stub and instance, or a KeyError that lists the variables that exist."""
    session = device._session
    while not (found := look_up(name, container, device)):
        # A worker's copy of the table may lag. And as an op's failure, a miss would be reported
        # to operators and would cancel a `fail_fast` manager.
        wanted = Holding(container=container, name=name)
        request = NameRequest(action=NameRequest.EXPLAIN, holding=wanted)
        deadline_s = session.route.cluster_deadline_s
        if absence := session._coordinator.call_with_retries("Name", request, deadline_s).absence:
            raise key_error(absence)
    return found


def delete(name: str, container: str, device: Device, instance: int = 0) -> None:
    """Remove a variable, or the record of its loss. An instance of 0 stands for any."""
    named = {"name": name, "container": container, "instance": instance}
    while worker := apply(DELETE_VARIABLE, device=device, **named).item():
        device = device_of(worker, device)


def device_of(worker: int, like: Device) -> Device:
    """The device of that incarnation which is most like another worker's."""
    workers, why = like._session.workers, "it is not in this context's view of the cluster"
    # The view that has it may still be on its way.
    for view in workers.views(like._session.route.cluster_deadline_s):
        if stream := workers.find(worker):
            stream.require_usable()
            devices = stream.worker.devices
            return devices[min(like._index, len(devices) - 1)]
        if losses := [loss.reason for loss in view.losses if loss.incarnation == worker]:
            why = losses[0]
            break
    raise WorkerLostError(f"the worker that holds this name is lost: {why}. Try again.")
