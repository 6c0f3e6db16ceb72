"""A PyTorch device. The CPU and a GPU run the same kernels."""

import functools
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

from afield_core.errors import ResourceExhaustedError
from afield_core.spec import Array, Spec
from afield_service.backends.accelerator import Accelerator
from afield_service.backends.call import Call
from afield_service.backends.resident import Resident, dense_layout
from afield_service.backends.torch import arranging, elementwise, indexing, linalg, nn, reductions
from afield_service.backends.torch.tensors import TYPES, values_of, wait_for, write
from afield_service.backends.torch.torch_call import Kernel, Ordered, TorchCall, require

KERNELS: dict[str, Kernel] = {
    **arranging.KERNELS,
    **elementwise.KERNELS,
    **indexing.KERNELS,
    **linalg.KERNELS,
    **nn.KERNELS,
    **reductions.KERNELS,
}
# CUDA's kernels take 25 axes, and some of ours add a few.
_MOST_AXES = 16
# Nothing stops a PyTorch kernel. On the CPU, NumPy's can be stopped and cost about the same.
_LONGEST_ON_CPU_NS = 0.5e9
_IN_STEPS = ("matmul", "nn.conv2d")
# Only PyTorch's GPU allocator raises OutOfMemoryError. These are in the RuntimeErrors of cuBLAS,
# cuSOLVER, cuFFT, cuDNN and their kin, of CUDA's runtime and driver, and of the CPU's allocator.
_NO_MEMORY = re.compile(
    "_ALLOC(ATION)?_FAILED|error: out of memory|_ERROR_OUT_OF_MEMORY|DefaultCPUAllocator: "
)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _finished(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A GPU works ahead of its caller. Waiting keeps each error, and each cancel, with its op."""

    @functools.wraps(method)
    def waiting(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        device: Any = arguments[0]
        try:
            result = method(*arguments, **options)
            wait_for(device.where)
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or _NO_MEMORY.search(str(error))):
                raise
            # Those libraries allocate for themselves, and cannot use what PyTorch keeps for reuse.
            torch.cuda.empty_cache()
            raise ResourceExhaustedError(
                f"{device.name} is out of memory. Drop tensors, or use another device. {error}"
            ) from None
        return result

    return waiting


class TorchDevice(Accelerator):
    """An accelerator whose buffers are flat PyTorch tensors of bytes."""

    def __init__(self, name: str, where: torch.device) -> None:
        self.name, self.where = name, where

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    @_finished
    def allocate(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.where)

    @_finished
    def upload(self, flat: Array) -> torch.Tensor:
        return torch.asarray(flat, device=self.where, copy=True)

    @_finished
    def download(self, x: Resident) -> Array:
        values = np.empty(x.shape, x.dtype)
        bits = values_of(x).reshape(-1)
        torch.from_numpy(values.reshape(-1).view(np.uint8)).view(bits.dtype).copy_(bits)
        return values

    @_finished
    def copy(self, target: Resident, source: Resident) -> None:
        values = values_of(source)
        write(target, values.clone() if source.base is target.base else values)

    @_finished
    def compute(self, call: Call, operands: list[Any]) -> list[Resident]:
        require(call.op.name in KERNELS)
        if self.where.type == "cpu" and call.op.name not in _IN_STEPS:
            require(call.expected.cost_ns < _LONGEST_ON_CPU_NS)
        specs = call.expected.specs
        # NumPy has rules of its own for empty arrays, and they are quick to move.
        sized: list[Spec | Resident] = [*specs, *(x for x in operands if type(x) is Resident)]
        require(all(x.size and x.ndim <= _MOST_AXES for x in sized))
        torch_call = TorchCall(call, self.where)
        returned = KERNELS[call.op.name](torch_call, *operands, **call.attributes)
        results = returned if type(returned) is list else [returned]
        taken = [x.base.buffer for x in operands if type(x) is Resident]
        residents = []
        for index, result in enumerate(results):
            if type(result) is not Ordered:
                result = Ordered(result, call.expected.order if result.ndim > 1 else None)
            spec = specs[index] if specs else torch_call.found_spec
            residents.append(self._keep(result, spec, taken))
            taken.append(residents[-1].base.buffer)
        return residents

    def _keep(self, result: Ordered, spec: Spec, taken: list[torch.Tensor]) -> Resident:
        """The tensor's own memory becomes the storage, if it is fresh and lies as NumPy's would."""
        values, order = result
        if values.shape != spec.shape:
            raise RuntimeError(f"PyTorch gave shape {tuple(values.shape)}, not {spec.shape}")
        values = values.to(TYPES[spec.dtype]).resolve_conj().resolve_neg()
        slowest_first = values.permute(tuple(order)) if order else values
        memory = values.untyped_storage()
        if not (
            slowest_first.is_contiguous()
            and memory.nbytes() == spec.nbytes
            and all(memory.data_ptr() != buffer.data_ptr() for buffer in taken)
        ):
            slowest_first = slowest_first.clone(memory_format=torch.contiguous_format)
        buffer = slowest_first.as_strided((spec.size,), (1,)).view(torch.uint8)
        return Resident.over(buffer, dense_layout(spec, order), self)
