"""Pickles a user's Python for a worker, as tensors of bytes."""

from __future__ import annotations

import hashlib
import io
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import cloudpickle
import numpy as np

from afield import _ambient, _transfer
from afield._device import Device
from afield._handle import Handle
from afield_core.spec import Array

if TYPE_CHECKING:
    from afield._tensor import Tensor

_FUNCTIONS_KEPT = 256
_CHECKED_BYTES = 2**16


@dataclass(frozen=True)
class ResourceName:
    """One instance of a resource. In a pickle it stands for the object itself."""

    name: str
    container: str | None
    device: Device
    _instance: int = field(repr=False)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer, protocol=5)
        self.tensors: dict[int, tuple[int, Handle]] = {}
        self.resources: list[ResourceName] = []

    def persistent_id(self, each: Any) -> int | tuple[str, int] | None:
        if isinstance(each, ResourceName):
            self.resources.append(each)
            return each.name, each._instance
        if isinstance(each, Handle):
            return self.tensors.setdefault(id(each), (len(self.tensors), each))[0]
        return None


class Shipment:
    """Tensors and resources in the value stay where they are, and are named in its pickle."""

    def __init__(self, value: Any) -> None:
        buffer = io.BytesIO()
        pickler = _Pickler(buffer)
        pickler.dump(value)
        self.data: Array = np.frombuffer(buffer.getbuffer(), np.uint8)
        self.tensors = [tensor for _, tensor in pickler.tensors.values()]
        self.resources = pickler.resources


class Code(Shipment):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        if self.tensors:
            raise TypeError(
                "the function refers to a tensor outside itself. Pass the tensor as an argument, "
                "or refer to its .numpy()."
            )
        self.digest = hashlib.sha256(self.data.data).hexdigest()

    def on(self, device: Device) -> Tensor:
        """It is sent once, under no manager, so that a cancel cannot spoil it for later calls."""
        lane = device._lane
        tensor = lane.code.get(self.digest)
        if tensor is None:
            tensor = _transfer.upload(self.data, lane.worker.devices[0], is_steady=True)
            if tensor.nbytes > _CHECKED_BYTES:
                with _ambient.changed(trace=None):
                    tensor.wait()
            if len(lane.code) >= _FUNCTIONS_KEPT:
                lane.code.pop(next(iter(lane.code)), None)
            lane.code[self.digest] = tensor
        return tensor
