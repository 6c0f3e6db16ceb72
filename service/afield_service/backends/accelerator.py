"""The base class of a backend's devices."""

import abc
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from afield_core import blocks
from afield_core.op import Op
from afield_core.spec import Array, Spec
from afield_service.backends.accelerated_op import AcceleratedOp
from afield_service.backends.call import Call
from afield_service.backends.device import Device
from afield_service.backends.resident import Resident, dense_layout


class Accelerator(Device, abc.ABC):
    """A device with memory of its own, whose methods return only when their work is finished.

    Every context's afield-executor and afield-kernel, and gRPC's threads for an export, may call it
    at the same time, under no lock.
    """

    @abc.abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """A buffer, which is freed with its last reference. Raises MemoryError."""

    @abc.abstractmethod
    def upload(self, flat: Array) -> Any:
        """A buffer with a copy of these contiguous bytes."""

    @abc.abstractmethod
    def download(self, x: Resident) -> Array:
        """A new array in C order. `x` has elements, and no axis of it runs backwards."""

    @abc.abstractmethod
    def copy(self, target: Resident, source: Resident) -> None:
        """They have elements, one shape and one dtype, and any strides. They may overlap.

        The target is on this device, and the source on any of the backend's.
        """

    def compute(self, call: Call, operands: list[Any]) -> list[Resident]:
        """An op's results, from scalars and residents on this device. Views never come here.

        Raising NotImplementedError, before anything is written, leaves the op to NumPy.
        """
        raise NotImplementedError

    def kernel(self, op: Op, attributes: Mapping[str, Any]) -> Callable[..., Any]:
        return AcceleratedOp(self, op, attributes)

    def place(self, array: Array) -> Resident:
        order = blocks.order_of(array) if array.ndim > 1 else None
        flat = np.ascontiguousarray(array.transpose(order)).reshape(-1).view(np.uint8)
        layout = dense_layout(Spec(array.shape, array.dtype), order)
        return Resident.over(self.upload(flat), layout, self)

    def empty(self, spec: Spec, order: blocks.Order | None = None) -> Resident:
        return Resident.over(self.allocate(spec.nbytes), dense_layout(spec, order), self)

    def copy_of(self, x: Resident, order: blocks.Order | None) -> Resident:
        result = self.empty(Spec(x.shape, x.dtype), order)
        if x.size:
            self.copy(result, x)
        return result

    def own(self, operand: Any) -> Any:
        """A tensor from elsewhere is copied here."""
        if type(operand) is Resident and operand.base.owner is not self:
            return self.copy_of(operand, blocks.order_of(operand.layout))
        return self.place(operand) if isinstance(operand, np.ndarray) else operand
