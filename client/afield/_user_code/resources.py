"""Python objects that live on a worker between the calls of a `py_function`."""

from collections.abc import Callable
from typing import Any

from afield._dispatch import apply, placement
from afield._runtime import ambient_state
from afield._runtime.device import Device, DeviceGroup
from afield._user_code.fingerprint import fingerprint
from afield._user_code.pickled_call import PickledCall
from afield._user_code.pickling import ResourceName
from afield._variable import containers
from afield._variable.containers import require_name
from afield_core import user_code
from afield_core.ops.stateful import CREATE_RESOURCE, DELETE_RESOURCE


class Resource(ResourceName):
    """A Python object on a worker. A `py_function` that is given this gets the object."""

    def delete(self) -> None:
        """Drop the object, for every client that shares it."""
        apply(
            DELETE_RESOURCE,
            name=self.name,
            instance=self._instance,
            container=self.container,
            device=self.device,
        ).wait()


def resource(
    name: str,
    factory: Callable[[], Any],
    container: str | None = None,
    *,
    device: Device | None = None,
    replace: bool = False,
) -> Resource:
    """Look an object up on a worker, or create it there with `factory()`, once.

    One in a named container is shared between clients, and outlives them until it is deleted.
    Unless a device is named, it is found on whichever worker has it.
    If another factory made the object, or this one before an edit, the call raises `ValueError`.
    With `replace=True` it makes the object anew in that case.
    """
    require_name("a resource's name", name)
    if container is not None:
        require_name("a container's name", container)
    if not callable(factory):
        raise TypeError(f"a factory is a function that makes the object, not {factory!r:.80}")
    anywhere = device is None and ambient_state.current.get().device is None
    device, call = placement.for_new_tensor(device), PickledCall(factory, (), (), {})
    if type(device) is DeviceGroup:
        # A group names no one worker.
        anywhere, device = True, device._devices[0]
    named = {
        "name": name,
        "container": container,
        "anywhere": anywhere,
        "python": user_code.python_version(),
        "fingerprint": fingerprint(factory),
        "replace": bool(replace),
    }
    while True:
        made = int(apply(CREATE_RESOURCE, *call.send(device, []), device=device, **named))
        if made >= 0:
            return Resource(name, container, device, made)
        # A negative answer names the worker that has it.
        device = containers.device_of(-made, device)
