"""Sums and gradient rules that work in a wider dtype than their operands have."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from afield_core.dtypes import BY_NAME, DType
from afield_core.errors import GradientError
from afield_core.op import Op, Recorded
from afield_core.spec import Shape

HALF, SINGLE, DOUBLE = BY_NAME["float16"], BY_NAME["float32"], BY_NAME["float64"]
# Added one by one in float32, this many equal terms are off by up to 3e-5 of their sum.
MOST_SINGLE_TERMS = 2048


def working_dtype(dtype: DType) -> DType:
    """float16 is for keeping values. Its range ends at 65,504, and it counts only to 2,048."""
    return SINGLE if dtype == HALF else dtype


def summing_dtype(dtype: DType, terms: int) -> DType:
    return DOUBLE if terms > MOST_SINGLE_TERMS and dtype.kind == "f" else working_dtype(dtype)


def count_along(shape: Shape, axes: int | Shape) -> int:
    return math.prod(shape[axis] for axis in normalize_axis_tuple(axes, len(shape)))


def total(xp: Any, x: Any, axes: int | Shape, *, keepdims: bool = True) -> Any:
    """A sum, in the working dtype, that holds for any count. NumPy adds rows one by one."""
    wide = summing_dtype(x.dtype, count_along(x.shape, axes))
    if wide == x.dtype:
        return xp.sum(x, axis=axes, keepdims=keepdims)
    return xp.asarray(xp.sum(x, axis=axes, dtype=wide, keepdims=keepdims), working_dtype(x.dtype))


def laid_out(x: Any, terms: int, result: Shape) -> Any:
    """A factor of a product, in memory of its own if many terms add up to a vector.

    Such a product of a broadcast view goes through a plain loop, and not BLAS, whose partial sums
    lose less.
    """
    is_vector = len(result) < 2 or 1 in result[-2:]
    return x.copy() if terms > MOST_SINGLE_TERMS and is_vector and x.dtype == SINGLE else x


class Widened:
    """A `Recorded` op whose floating operands and results are given in the `wide` dtype."""

    def __init__(self, xp: Any, at: Recorded, op: Op, wide: DType) -> None:
        self._xp, self._at, self._op, self._wide = xp, at, op, wide
        self._operands: dict[int, Any] = {}
        self._results: dict[int, Any] = {}

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self._at.attributes

    @property
    def count(self) -> int:
        return self._at.count

    def shape(self, index: int) -> Shape:
        return self._at.shape(index)

    def issue(self, op: Op, /, *operands: Any, **attributes: Any) -> Any:
        return self._at.issue(op, *operands, **attributes)

    def operand(self, index: int) -> Any:
        if index not in self._operands:
            self._operands[index] = self._widened(self._at.operand(index))
        return self._operands[index]

    def result(self, index: int = 0) -> Any:
        if index not in self._results:
            saved = self._at.result(index)
            self._results[index] = self._anew(saved) if self._is_narrow(saved) else saved
        return self._results[index]

    def _is_narrow(self, x: Any) -> bool:
        return hasattr(x, "dtype") and x.dtype.kind == "f" and x.itemsize < self._wide.itemsize

    def _anew(self, saved: Any) -> Any:
        """The saved result has been rounded, and may have overflowed."""
        try:
            operands = [self.operand(each) for each in range(self.count)]
        except GradientError:
            return self._widened(saved)
        return self._widened(self.issue(self._op, *operands, **self.attributes))

    def _widened(self, x: Any) -> Any:
        if not self._is_narrow(x):
            return x
        return self._wide.type(x) if np.isscalar(x) else self._xp.astype(x, self._wide)
