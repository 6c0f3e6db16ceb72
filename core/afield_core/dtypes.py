"""The element types that a tensor can have: NumPy's numeric dtypes in native byte order."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

DType: TypeAlias = np.dtype[Any]

_NAMES = (
    "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 "
    "float16 float32 float64 complex64 complex128"
)
BY_NAME: dict[str, DType] = {name: np.dtype(name) for name in _NAMES.split()}
# `dtype.name` is computed in Python on each use, and costs more than a whole op.
NAME_OF: dict[DType, str] = {dtype: name for name, dtype in BY_NAME.items()}
_CANONICAL = {form: dtype for dtype in NAME_OF for form in (dtype, dtype.newbyteorder())}


class UnsupportedDTypeError(TypeError):
    """No tensor can hold the data. NumPy's names then leave the call to NumPy."""


def canonical(dtype: DTypeLike) -> DType:
    """The supported dtype that `dtype` names, in native byte order."""
    named = np.dtype(dtype)
    try:
        return _CANONICAL[named]
    except KeyError:
        raise UnsupportedDTypeError(
            f"a tensor cannot hold dtype {named}. Convert the data to one of {', '.join(BY_NAME)}."
        ) from None
