"""The dtypes, which are NumPy's own, and the functions about them."""

from __future__ import annotations

import builtins
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from afield._array.tensor import Operand, Tensor
from afield._runtime.device import Device
from afield._standard.creation import asarray, converted
from afield_core.dtypes import BY_NAME, DType, canonical

__all__ = [
    "astype",
    "bool",
    "can_cast",
    "complex64",
    "complex128",
    "finfo",
    "float16",
    "float32",
    "float64",
    "iinfo",
    "int8",
    "int16",
    "int32",
    "int64",
    "isdtype",
    "result_type",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]

bool = BY_NAME["bool"]
int8 = BY_NAME["int8"]
int16 = BY_NAME["int16"]
int32 = BY_NAME["int32"]
int64 = BY_NAME["int64"]
uint8 = BY_NAME["uint8"]
uint16 = BY_NAME["uint16"]
uint32 = BY_NAME["uint32"]
uint64 = BY_NAME["uint64"]
float16 = BY_NAME["float16"]
float32 = BY_NAME["float32"]
float64 = BY_NAME["float64"]
complex64 = BY_NAME["complex64"]
complex128 = BY_NAME["complex128"]


@dataclass(frozen=True)
class FloatLimits:
    """What `finfo` gives: the size, precision and range of a floating-point dtype."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        """NumPy's other name for `smallest_normal`."""
        return self.smallest_normal


@dataclass(frozen=True)
class IntegerLimits:
    """What `iinfo` gives: the size and range of an integer dtype."""

    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(source: Any) -> Any:
    return source.dtype if isinstance(source, Tensor | np.ndarray) else source


def astype(
    x: Operand, dtype: DTypeLike, /, *, copy: builtins.bool = True, device: Device | None = None
) -> Tensor:
    """`x` converted to `dtype`. With `copy=False` it is `x` itself if nothing has to change."""
    dtype = canonical(dtype)
    if isinstance(x, Tensor):
        return converted(x, dtype, device, copy or None)
    # NumPy would give the array itself, which no tensor can be.
    is_kept = not copy and isinstance(x, np.ndarray) and x.dtype == dtype
    return asarray(x, dtype, device=device, copy=False if is_kept else None)


def can_cast(from_: DTypeLike | Tensor, to: DTypeLike, /) -> builtins.bool:
    """Whether type promotion can lead from one dtype to the other."""
    return np.can_cast(_dtype_of(from_), to)


def finfo(type: DTypeLike | Tensor, /) -> FloatLimits:
    """The limits of a floating-point dtype, or of the two parts of a complex one."""
    limits = np.finfo(_dtype_of(type))
    values = map(float, (limits.eps, limits.max, limits.min, limits.smallest_normal))
    eps, largest, smallest, smallest_normal = values
    return FloatLimits(limits.bits, eps, largest, smallest, smallest_normal, limits.dtype)


def iinfo(type: DTypeLike | Tensor, /) -> IntegerLimits:
    """The limits of an integer dtype."""
    limits = np.iinfo(_dtype_of(type))
    return IntegerLimits(limits.bits, limits.max, limits.min, limits.dtype)


def isdtype(dtype: DType, kind: DType | str | tuple[DType | str, ...]) -> builtins.bool:
    """Whether `dtype` is of a kind, such as "integral" or "real floating", or of one of several."""
    return np.isdtype(dtype, kind)


def result_type(*arrays_and_dtypes: Operand | DTypeLike) -> DType:
    """The dtype that type promotion gives for these tensors, dtypes and scalars together."""
    return canonical(np.result_type(*map(_dtype_of, arrays_and_dtypes)))
