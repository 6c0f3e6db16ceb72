"""Python objects that live on a worker between the calls of a `py_function`."""

from collections.abc import Callable
from typing import Any

from afield import _ambient, _containers, _placement
from afield._device import Device
from afield._dispatch import apply
from afield._hosted import NUMBER, hosted_op, require_name
from afield._shipping import Code, ResourceName
from afield_core import user_code
from afield_core.op import CONSTANT

CREATE_RESOURCE = hosted_op(user_code.CREATE_RESOURCE, lambda factory, **_: NUMBER, CONSTANT)
DELETE_RESOURCE = hosted_op(user_code.DELETE_RESOURCE, lambda **_: NUMBER, CONSTANT)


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
) -> Resource:
    """Look an object up on a worker, or create it there with `factory()`, once.

    One in a named container is shared between clients, and outlives them until it is deleted.
    Unless a device is named, it is found on whichever worker has it.
    """
    require_name("a resource's name", name)
    if container is not None:
        require_name("a container's name", container)
    if not callable(factory):
        raise TypeError(f"a factory is a function that makes the object, not {factory!r:.80}")
    anywhere = device is None and _ambient.current.get().device is None
    device, code = _placement.for_new_tensor(device), Code(factory).data
    named = {"name": name, "container": container, "anywhere": anywhere}
    # A negative answer names the worker that has it.
    while (made := int(apply(CREATE_RESOURCE, code, device=device, **named))) < 0:
        device = _containers.device_of(-made, device)
    return Resource(name, container, device, made)
