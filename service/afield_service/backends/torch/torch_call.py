"""What a PyTorch kernel is given beside its operands.

A kernel takes a `TorchCall`, the op's operands and its attributes. It `require`s whatever it needs
to give NumPy's answer, and any other case goes to NumPy.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from afield_core import blocks
from afield_core.dtypes import DType
from afield_core.spec import Shape, Spec
from afield_service.backends.call import Call
from afield_service.backends.resident import Resident
from afield_service.backends.torch import tensors
from afield_service.backends.torch.tensors import DOUBLE, HALF, dtype_of

# It gives a tensor, an `Ordered`, or a list of them, which is empty for a write.
Kernel: TypeAlias = Callable[..., Any]

# The multiply-adds between two checks for a cancel: some tens of milliseconds.
_STEP_MULTIPLY_ADDS = {"cpu": 2**30, "cuda": 2**37}


class Ordered(NamedTuple):
    """A result with its memory order, None for C's. A bare tensor gets `Expected.order`."""

    values: torch.Tensor
    order: blocks.Order | None = None


def require(condition: object) -> None:
    if not condition:
        raise NotImplementedError


class TorchCall:
    """One op on its way through PyTorch: its expected result, and converters for its operands."""

    # A kernel sets it where the values decide the result's shape.
    found_spec: Spec

    def __init__(self, call: Call, where: torch.device) -> None:
        self._call, self.where = call, where
        self.step_multiply_adds = _STEP_MULTIPLY_ADDS[where.type]

    @property
    def dtype(self) -> DType:
        """The first result's."""
        return self._call.expected.specs[0].dtype

    @property
    def shape(self) -> Shape:
        return self._call.expected.specs[0].shape

    def pause(self) -> None:
        """Between two steps, where a cancel can land."""
        tensors.wait_for(self.where)
        self._call.check()

    def empty(self, shape: Shape, dtype: DType) -> torch.Tensor:
        return torch.empty(shape, dtype=tensors.TYPES[dtype], device=self.where)

    def numbers(self, operand: Any, dtype: DType | None = None, kinds: str = "biufc") -> Any:
        """An operand to compute with, as `dtype`, which must be of one of these kinds."""
        dtype = dtype_of(operand) if dtype is None else dtype
        require(dtype.kind in kinds and dtype not in tensors.WIDE_UNSIGNED)
        return self.bits(operand, dtype)

    def bits(self, operand: Any, dtype: DType) -> torch.Tensor:
        """An operand to move around, as `dtype`."""
        if type(operand) is not Resident:
            return self._scalar(operand, dtype)
        values = converted(tensors.flipped(*tensors.forward(operand)), operand.dtype, dtype)
        return tensors.spread(values, operand.shape)

    def finite(self, operand: Any, dtype: DType) -> torch.Tensor:
        """For algorithms that each library lets infinities and NaNs spread through differently."""
        values = self.numbers(operand, dtype, "fc")
        require(values.isfinite().all())
        return values

    def _scalar(self, scalar: Any, dtype: DType) -> torch.Tensor:
        """It goes to the device, since CUDA would multiply by a host divisor's reciprocal."""
        if isinstance(scalar, np.generic):
            require(np.can_cast(scalar.dtype, dtype, "same_kind"))
        elif dtype.kind in "iu":
            limits = np.iinfo(dtype)
            require(isinstance(scalar, int) and limits.min <= scalar <= limits.max)
        else:
            require(dtype.kind == "c" or not isinstance(scalar, complex))
        value = np.array(scalar).astype(dtype) if dtype.kind != "f" else np.array(scalar, dtype)
        if dtype in tensors.WIDE_UNSIGNED:
            value = value.view(f"i{dtype.itemsize}")
        return torch.full((), value.item(), dtype=tensors.TYPES[dtype], device=self.where)


def converted(values: torch.Tensor, source: DType, target: DType) -> torch.Tensor:
    if source == target:
        return values
    require(source not in tensors.WIDE_UNSIGNED)
    if source.kind == "c" and target.kind != "c":
        if target.kind == "b":
            return values != 0
        return converted(values.real, np.finfo(source).dtype, target)
    # PyTorch goes through float32, and so rounds twice.
    require((source, target) != (DOUBLE, HALF))
    if source.kind == "f" and target.kind in "iu":
        # Beyond the integers' range, the result depends on the processor and the compiler.
        limits, wide = np.iinfo(target), values.double()
        require(target not in tensors.WIDE_UNSIGNED)
        require(((wide > float(limits.min - 1)) & (wide < float(limits.max + 1))).all())
    return values.to(tensors.TYPES[target])
