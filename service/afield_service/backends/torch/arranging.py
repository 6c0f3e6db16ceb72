"""Kernels that create tensors, or copy elements into a new arrangement."""

from typing import Any

import numpy as np
import torch

from afield_core.dtypes import DType
from afield_core.spec import Shape
from afield_service.backends.resident import Resident
from afield_service.backends.torch import tensors
from afield_service.backends.torch.tensors import HALF
from afield_service.backends.torch.torch_call import Kernel, Ordered, TorchCall, require


def without_spare_axes(values: torch.Tensor, rank: int) -> torch.Tensor:
    """Assignment drops a value's leading 1s."""
    spare = max(values.ndim - rank, 0)
    require(all(length == 1 for length in values.shape[:spare]))
    return values.reshape(values.shape[spare:]) if spare else values


def _filled(call: TorchCall, fill: Any) -> torch.Tensor:
    return without_spare_axes(call.bits(fill, call.dtype), len(call.shape)).expand(call.shape)


def _arange(call: TorchCall, *, start: float, stop: float, step: float, dtype: DType | None) -> Any:
    require(call.dtype.kind in "if" and call.dtype != HALF and call.shape[0] > 1)
    # NumPy rounds the first two values to the dtype, and steps by their difference.
    ends = np.array([start, start + step], call.dtype)
    counts = torch.arange(call.shape[0], device=call.where).to(tensors.TYPES[call.dtype])
    values = counts * call.numbers(np.diff(ends)[0]) + call.numbers(ends[0])
    values[0], values[1] = map(call.numbers, ends)
    return values


def _eye(call: TorchCall, *, shape: Shape, k: int, dtype: DType) -> Ordered:
    values = call.empty(shape, dtype).zero_()
    if -shape[0] < k < shape[1]:
        values.diagonal(k).fill_(1)
    return Ordered(values)


def _triangle(function: Any) -> Kernel:
    def kernel(call: TorchCall, x: Resident, *, k: int) -> torch.Tensor:
        require(x.ndim > 1 and abs(k) <= max(x.shape))
        return function(call.bits(x, x.dtype), k)

    return kernel


def _concat(call: TorchCall, *operands: Any, axis: int | None) -> torch.Tensor:
    parts = [call.bits(x, call.dtype) for x in operands]
    return torch.cat([x.reshape(-1) for x in parts]) if axis is None else torch.cat(parts, axis)


def _stack(call: TorchCall, *operands: Any, axis: int) -> torch.Tensor:
    return torch.stack([call.bits(x, call.dtype) for x in operands], axis)


def _repeat(call: TorchCall, x: Resident, *, repeats: int, axis: int | None) -> Ordered:
    require(x.ndim)
    return Ordered(call.bits(x, x.dtype).repeat_interleave(repeats, axis))


def _roll(call: TorchCall, x: Resident, *, shift: Shape, axis: Shape | None) -> torch.Tensor:
    require(axis is not None and np.size(shift) == np.size(axis) > 0)
    return call.bits(x, x.dtype).roll(shift, axis)


KERNELS: dict[str, Kernel] = {
    "arange": _arange,
    "concat": _concat,
    "eye": _eye,
    "full": lambda call, fill, *, shape, dtype: Ordered(_filled(call, fill)),
    "full_like": lambda call, x, fill, *, dtype: _filled(call, fill),
    "repeat": _repeat,
    "roll": _roll,
    "stack": _stack,
    "tril": _triangle(torch.tril),
    "triu": _triangle(torch.triu),
    "zeros": lambda call, *, shape, dtype: Ordered(call.empty(shape, dtype).zero_()),
}
