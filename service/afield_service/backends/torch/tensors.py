"""Maps afield's dtypes and residents to PyTorch's types and tensors."""

from typing import Any, NamedTuple

import numpy as np
import torch

from afield_core.dtypes import BY_NAME, DType
from afield_service.backends.resident import Resident, offset_of

HALF, SINGLE, DOUBLE = BY_NAME["float16"], BY_NAME["float32"], BY_NAME["float64"]
BOOL, INDEX = BY_NAME["bool"], BY_NAME["int64"]
# PyTorch has few kernels for these. They are moved as the signed type of their size.
WIDE_UNSIGNED = frozenset(BY_NAME[name] for name in ("uint16", "uint32", "uint64"))
TYPES = {
    dtype: getattr(torch, name.removeprefix("u") if dtype in WIDE_UNSIGNED else name)
    for name, dtype in BY_NAME.items()
}


def dtype_of(operand: Any) -> DType:
    return operand.dtype if type(operand) is Resident else np.asarray(operand).dtype


def summing_type(dtype: DType) -> DType:
    return SINGLE if dtype == HALF else dtype


class FlippedView(NamedTuple):
    """A PyTorch view of a tensor, and which of its axes are reversed.

    PyTorch has no negative strides.
    """

    # A broadcast axis has length 1 here.
    view: torch.Tensor
    reversed_axes: list[int]


def forward(x: Resident) -> FlippedView:
    if x.native is None:
        plain, reversed_axes = x.forward() if min(x.strides, default=1) <= 0 else (x, [])
        size = x.itemsize
        # A view of a wider dtype may leave some bytes over.
        whole = x.base.buffer[: x.base.nbytes // size * size]
        view = whole.view(TYPES[x.dtype]).as_strided(
            plain.shape, [step // size for step in plain.strides], offset_of(plain.layout) // size
        )
        x.native = FlippedView(view, reversed_axes)
    known: FlippedView = x.native
    return known


def flipped(values: torch.Tensor, axes: list[int]) -> torch.Tensor:
    return values.flip(axes) if axes else values


def spread(values: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return values if values.shape == shape else values.expand(shape)


def values_of(x: Resident) -> torch.Tensor:
    """For reading: it is a copy if an axis is reversed."""
    return spread(flipped(*forward(x)), x.shape)


def write(target: Resident, values: torch.Tensor) -> None:
    """The values must not overlap the target."""
    view, reversed_axes = forward(target)
    view.copy_(flipped(spread(values, target.shape), reversed_axes))


def wait_for(where: torch.device) -> None:
    if where.type == "cuda":
        torch.cuda.synchronize(where)
