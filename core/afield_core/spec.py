"""`Spec`, a tensor's shape and dtype without its values, and the aliases for array types."""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from afield_core.dtypes import DType

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Scalar: TypeAlias = bool | int | float | complex | np.bool | np.number[Any]


class Spec(NamedTuple):
    """What is known of a tensor without its values, chiefly its shape and dtype."""

    shape: Shape
    dtype: DType
    readonly: bool = False
    # It stands where NumPy has a scalar, which an in-place operator replaces and does not change.
    is_scalar: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def stand_in(self) -> Array:
        """An array of this shape and dtype that takes no memory, for NumPy to take views of."""
        return np.ndarray(self.shape, self.dtype, bytes(self.dtype.itemsize), 0, (0,) * self.ndim)

    def miniature(self) -> Array:
        """Ones of this rank and dtype, at most one long on each axis, to try a kernel on."""
        return np.ones([min(length, 1) for length in self.shape], self.dtype)
