"""Products of vectors, matrices and tensors, their diagonals and their norms."""

import math
from types import ModuleType
from typing import Any

import numpy as np

from afield_core.op import Effect, Family, Op
from afield_core.ops.inference import spec_of
from afield_core.ops.probing import probed_op
from afield_core.ops.reductions import reduced_shape, reduction
from afield_core.spec import Array, Scalar, Shape, Spec

# By dtype character. BLAS serves the first four, and float16 is computed in software.
_MULTIPLY_ADD_NS = {"f": 0.022, "d": 0.045, "F": 0.09, "D": 0.19, "e": 5.0}
_INTEGER_MULTIPLY_ADD_NS = 1.0
_MEMORY_NS_PER_BYTE = 0.1


def _product_ns(multiply_adds: int, x1: Spec, x2: Spec, result: Spec) -> float:
    arithmetic = multiply_adds * _MULTIPLY_ADD_NS.get(result.dtype.char, _INTEGER_MULTIPLY_ADD_NS)
    return arithmetic + _MEMORY_NS_PER_BYTE * (x1.nbytes + x2.nbytes + result.nbytes)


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
    return Spec((*stack, *x1.shape[-2:-1], *columns), np.promote_types(x1.dtype, x2.dtype))


def _matmul_ns(x1: Spec, x2: Spec) -> float:
    result = _infer_matmul(x1, x2)
    return _product_ns(result.size * x1.shape[-1], x1, x2, result)


MATMUL = Op(
    "matmul",
    _infer_matmul,
    lambda xp, x1, x2: xp.matmul(x1, x2),
    family=Family.MATMUL,
    cost=_matmul_ns,
)


def _without(x: Spec, axes: int | Shape) -> Shape:
    return reduced_shape(x.shape, axes, keepdims=False)


def _tensordot_shape(x1: Spec, x2: Spec, *, axes: tuple[Shape, Shape]) -> Shape:
    if [x1.shape[axis] for axis in axes[0]] != [x2.shape[axis] for axis in axes[1]]:
        raise ValueError(
            f"tensordot cannot pair axes {axes[0]} of shape {x1.shape} "
            f"with axes {axes[1]} of shape {x2.shape}"
        )
    return _without(x1, axes[0]) + _without(x2, axes[1])


def _tensordot_ns(x1: Spec, x2: Spec, *, axes: tuple[Shape, Shape]) -> float:
    result = Spec(_tensordot_shape(x1, x2, axes=axes), np.promote_types(x1.dtype, x2.dtype))
    return _product_ns(x1.size * math.prod(_without(x2, axes[1])), x1, x2, result)


TENSORDOT = probed_op(
    "tensordot",
    lambda xp, x1, x2, *, axes: xp.tensordot(x1, x2, axes=axes),
    _tensordot_shape,
    _tensordot_ns,
)


def _vector_stack(x1: Spec, x2: Spec, *, axis: int) -> Shape:
    if x1.shape[axis] != x2.shape[axis]:
        raise ValueError(
            f"the vectors on axis {axis} of shapes {x1.shape} and {x2.shape} differ in length"
        )
    return np.broadcast_shapes(_without(x1, axis), _without(x2, axis))


VECDOT = probed_op(
    "vecdot",
    lambda xp, x1, x2, *, axis: xp.vecdot(x1, x2, axis=axis),
    _vector_stack,
    lambda x1, x2, *, axis: math.prod(_vector_stack(x1, x2, axis=axis)) * (10.0 + x1.shape[axis]),
)


def _infer_cross(first: Spec | Scalar, second: Spec | Scalar, *, axis: int) -> Spec:
    x1, x2 = spec_of(first), spec_of(second)
    try:
        lengths = x1.shape[axis], x2.shape[axis]
    except IndexError:
        raise IndexError(f"cross finds no axis {axis} in {x1.shape} and {x2.shape}") from None
    if lengths != (3, 3):
        raise ValueError(
            f"cross needs vectors of length 3 on axis {axis}, not shapes {x1.shape} and {x2.shape}"
        )
    shape = list(_vector_stack(x1, x2, axis=axis))
    shape.insert(axis % (len(shape) + 1), 3)
    return Spec(tuple(shape), np.cross(np.ones(3, x1.dtype), np.ones(3, x2.dtype)).dtype)


CROSS = Op("cross", _infer_cross, lambda xp, x1, x2, *, axis: xp.linalg.cross(x1, x2, axis=axis))


def _diagonal(xp: ModuleType, x: Array, *, offset: int) -> Any:
    return xp.linalg.diagonal(x, offset=offset)


def _infer_diagonal(x: Spec | Scalar, *, offset: int) -> Spec:
    view = _diagonal(np, spec_of(x).stand_in(), offset=offset)
    return Spec(view.shape, view.dtype, readonly=True)


DIAGONAL = Op("diagonal", _infer_diagonal, _diagonal, effect=Effect.VIEW)

VECTOR_NORM = reduction(
    "vector_norm",
    lambda xp, x, *, axis, keepdims, ord: xp.linalg.vector_norm(
        x, axis=axis, keepdims=keepdims, ord=ord
    ),
    cost=3.0,
)
