"""Products of vectors, matrices and tensors."""

import math
from types import ModuleType
from typing import Any

import numpy as np

from afield_core.dtypes import DType
from afield_core.op import Family, Op
from afield_core.spec import Array, Scalar, Shape, Spec

# BLAS serves these four. NumPy multiplies the others in a plain loop, and float16 in software.
_MULTIPLY_ADD_NS = {"f": 0.025, "d": 0.05, "F": 0.1, "D": 0.2, "e": 6.0}
_UNACCELERATED_NS = 1.5
_READ_NS_PER_BYTE = 0.1


def product_ns(multiply_adds: float, *operands: Spec) -> float:
    dtype = np.result_type(*(operand.dtype for operand in operands))
    arithmetic = multiply_adds * _MULTIPLY_ADD_NS.get(dtype.char, _UNACCELERATED_NS)
    return arithmetic + _READ_NS_PER_BYTE * sum(operand.nbytes for operand in operands)


def _promote(x1: Spec, x2: Spec) -> DType:
    return np.promote_types(x1.dtype, x2.dtype)


def _infer_matmul(x1: Spec | Scalar, x2: Spec | Scalar) -> Spec:
    if not (isinstance(x1, Spec) and isinstance(x2, Spec) and x1.ndim and x2.ndim):
        raise ValueError("matmul needs operands with at least one axis. To scale, use `*`.")
    inner = x2.shape[-2] if x2.ndim > 1 else x2.shape[0]
    if x1.shape[-1] != inner:
        raise ValueError(
            f"matmul cannot multiply shapes {x1.shape} and {x2.shape}: "
            f"the inner lengths {x1.shape[-1]} and {inner} differ"
        )
    stack = np.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    columns = x2.shape[-1:] if x2.ndim > 1 else ()
    return Spec((*stack, *x1.shape[-2:-1], *columns), _promote(x1, x2))


def _matmul_ns(x1: Spec, x2: Spec) -> float:
    result = _infer_matmul(x1, x2)
    return product_ns(result.size * x1.shape[-1], x1, x2, result)


MATMUL = Op(
    "matmul",
    _infer_matmul,
    lambda xp, x1, x2: xp.matmul(x1, x2),
    family=Family.MATMUL,
    cost=_matmul_ns,
)


def _without(shape: Shape, axes: tuple[int, ...]) -> Shape:
    dropped = {axis % len(shape) for axis in axes}
    if len(dropped) < len(axes):
        raise ValueError(f"an axis is repeated in {axes}")
    return tuple(length for axis, length in enumerate(shape) if axis not in dropped)


def _infer_tensordot(x1: Spec, x2: Spec, *, axes: tuple[Shape, Shape]) -> Spec:
    axes1, axes2 = axes
    if len(axes1) != len(axes2) or any(
        x1.shape[axis1] != x2.shape[axis2] for axis1, axis2 in zip(axes1, axes2, strict=True)
    ):
        raise ValueError(
            f"tensordot cannot pair axes {axes1} of shape {x1.shape} "
            f"with axes {axes2} of shape {x2.shape}"
        )
    return Spec(_without(x1.shape, axes1) + _without(x2.shape, axes2), _promote(x1, x2))


def _tensordot_ns(x1: Spec, x2: Spec, *, axes: tuple[Shape, Shape]) -> float:
    result = _infer_tensordot(x1, x2, axes=axes)
    return product_ns(result.size * math.prod(x1.shape[axis] for axis in axes[0]), x1, x2, result)


TENSORDOT = Op(
    "tensordot",
    _infer_tensordot,
    lambda xp, x1, x2, *, axes: xp.tensordot(x1, x2, axes=axes),
    cost=_tensordot_ns,
)


def _infer_vecdot(x1: Spec, x2: Spec, *, axis: int) -> Spec:
    np.vecdot(x1.miniature(), x2.miniature(), axis=axis)
    if x1.shape[axis] != x2.shape[axis]:
        raise ValueError(
            f"vecdot needs equal lengths on axis {axis}, not shapes {x1.shape} and {x2.shape}"
        )
    shape = np.broadcast_shapes(_without(x1.shape, (axis,)), _without(x2.shape, (axis,)))
    return Spec(shape, _promote(x1, x2))


def _vecdot(xp: ModuleType, x1: Array, x2: Array, *, axis: int) -> Any:
    return xp.vecdot(x1, x2, axis=axis)


def _vecdot_ns(x1: Spec, x2: Spec, *, axis: int) -> float:
    return _infer_vecdot(x1, x2, axis=axis).size * (10.0 + x1.shape[axis])


VECDOT = Op("vecdot", _infer_vecdot, _vecdot, cost=_vecdot_ns)
