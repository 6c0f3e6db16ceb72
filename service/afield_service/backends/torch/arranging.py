"""Kernels that create tensors, or copy elements into a new arrangement."""

from typing import Any

import numpy as np
import torch

from afield_core.dtypes import DType
from afield_core.spec import Shape
from afield_service.backends.resident import Resident
from afield_service.backends.torch import tensors
from afield_service.backends.torch.work import HALF, Kernel, Laid, Work, require


def without_spare_axes(values: torch.Tensor, rank: int) -> torch.Tensor:
    """Assignment drops a value's leading 1s."""
    spare = max(values.ndim - rank, 0)
    require(all(length == 1 for length in values.shape[:spare]))
    return values.reshape(values.shape[spare:]) if spare else values


def _filled(work: Work, fill: Any) -> torch.Tensor:
    return without_spare_axes(work.bits(fill, work.dtype), len(work.shape)).expand(work.shape)


def _arange(work: Work, *, start: float, stop: float, step: float, dtype: DType | None) -> Any:
    require(work.dtype.kind in "if" and work.dtype != HALF and work.shape[0] > 1)
    # NumPy rounds the first two values to the dtype, and steps by their difference.
    ends = np.array([start, start + step], work.dtype)
    counts = torch.arange(work.shape[0], device=work.where).to(tensors.TYPES[work.dtype])
    values = counts * work.numbers(np.diff(ends)[0]) + work.numbers(ends[0])
    values[0], values[1] = map(work.numbers, ends)
    return values


def _eye(work: Work, *, shape: Shape, k: int, dtype: DType) -> Laid:
    values = work.empty(shape, dtype).zero_()
    if -shape[0] < k < shape[1]:
        values.diagonal(k).fill_(1)
    return Laid(values)


def _triangle(function: Any) -> Kernel:
    def kernel(work: Work, x: Resident, *, k: int) -> torch.Tensor:
        require(x.ndim > 1 and abs(k) <= max(x.shape))
        return function(work.bits(x, x.dtype), k)

    return kernel


def _concat(work: Work, *operands: Any, axis: int | None) -> torch.Tensor:
    parts = [work.bits(x, work.dtype) for x in operands]
    return torch.cat([x.reshape(-1) for x in parts]) if axis is None else torch.cat(parts, axis)


def _stack(work: Work, *operands: Any, axis: int) -> torch.Tensor:
    return torch.stack([work.bits(x, work.dtype) for x in operands], axis)


def _repeat(work: Work, x: Resident, *, repeats: int, axis: int | None) -> Laid:
    require(x.ndim)
    return Laid(work.bits(x, x.dtype).repeat_interleave(repeats, axis))


def _roll(work: Work, x: Resident, *, shift: Shape, axis: Shape | None) -> torch.Tensor:
    require(axis is not None and np.size(shift) == np.size(axis) > 0)
    return work.bits(x, x.dtype).roll(shift, axis)


KERNELS: dict[str, Kernel] = {
    "arange": _arange,
    "concat": _concat,
    "eye": _eye,
    "full": lambda work, fill, *, shape, dtype: Laid(_filled(work, fill)),
    "full_like": lambda work, x, fill, *, dtype: _filled(work, fill),
    "repeat": _repeat,
    "roll": _roll,
    "stack": _stack,
    "tril": _triangle(torch.tril),
    "triu": _triangle(torch.triu),
    "zeros": lambda work, *, shape, dtype: Laid(work.empty(shape, dtype).zero_()),
}
