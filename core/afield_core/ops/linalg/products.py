"""Products of vectors, matrices and tensors, their diagonals and their norms."""

import math
from types import ModuleType
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from afield_core.op import Effect, Family, Labels, Op, Recorded, Spreading, Term, ZeroD
from afield_core.ops.indexing import ARRAY, SCATTER_ADD
from afield_core.ops.reductions import reduced_shape, reduction
from afield_core.ops.rules.chain_rule import one_for_zero, reduced_axes, shared_among, unreduced
from afield_core.ops.rules.inference import spec_of
from afield_core.ops.rules.probing import probed_op
from afield_core.ops.rules.scaling import direction
from afield_core.ops.rules.spreading import stacked_labels, trailing
from afield_core.ops.rules.widening import DOUBLE, laid_out
from afield_core.spec import Array, Scalar, Shape, Spec

# By dtype character. BLAS serves the first four, and float16 is computed in software.
_MULTIPLY_ADD_NS = {"f": 0.022, "d": 0.045, "F": 0.09, "D": 0.19, "e": 5.0}
_INTEGER_MULTIPLY_ADD_NS = 1.0
_MEMORY_NS_PER_BYTE = 0.1
# Stands for the logarithm of infinity, so that differences and products of it stay numbers.
_ENDLESS_LOG = 1e150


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


def _matmul_labels(x1: Spec, x2: Spec) -> Labels:
    (left, right), stack = stacked_labels(2, 2)(x1, x2)
    rows, columns = ("row",) * (x1.ndim > 1), ("column",) * (x2.ndim > 1)
    terms: list[Term] = [(*left[:-2], *rows, "inner"), (*right[:-2], "inner", *columns)]
    return Labels(terms, stack + rows + columns)


def _matmul_ns(x1: Spec, x2: Spec) -> float:
    result = _infer_matmul(x1, x2)
    return _product_ns(result.size * x1.shape[-1], x1, x2, result)


def _matmul_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    other = at.operand(1 - index)
    left, right = len(at.shape(0)), len(at.shape(1))
    g = laid_out(g, g.size, at.shape(index))
    if index == 0:
        if right == 1:
            return g[..., None] * other
        return (g[..., None, :] @ other.mT)[..., 0, :] if left == 1 else g @ other.mT
    if left == 1:
        return g * other if right == 1 else other[:, None] * g[..., None, :]
    if right <= 2 and left > 2:
        # One product over the whole stack, rather than a stack of products for the tape to sum.
        return xp.tensordot(other, g, axes=(range(left - 1), range(left - 1)))
    return g @ other if right == 1 else other.mT @ g


MATMUL = Op(
    "matmul",
    _infer_matmul,
    lambda xp, x1, x2: xp.matmul(x1, x2),
    family=Family.MATMUL,
    ufunc="matmul",
    cost=_matmul_ns,
    gradient=_matmul_gradient,
    spreading=Spreading(_matmul_labels),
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


def _tensordot_labels(x1: Spec, x2: Spec, *, axes: tuple[Shape, Shape]) -> Labels:
    left, right = [*range(x1.ndim)], [*trailing(x2.ndim)]
    for first, second in zip(*axes, strict=True):
        right[second] = left[first]
    free = [label for label in left + right if (label in left) != (label in right)]
    return Labels([tuple(left), tuple(right)], tuple(free))


def _tensordot_ns(x1: Spec, x2: Spec, *, axes: tuple[Shape, Shape]) -> float:
    result = Spec(_tensordot_shape(x1, x2, axes=axes), np.promote_types(x1.dtype, x2.dtype))
    return _product_ns(x1.size * math.prod(_without(x2, axes[1])), x1, x2, result)


def _tensordot_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    other, rank = at.operand(1 - index), len(at.shape(index))
    other_rank = len(at.shape(1 - index))
    paired = normalize_axis_tuple(at.attributes["axes"][index], rank)
    other_paired = normalize_axis_tuple(at.attributes["axes"][1 - index], other_rank)
    free = [axis for axis in range(rank) if axis not in paired]
    other_free = [axis for axis in range(other_rank) if axis not in other_paired]
    in_result = range(len(free), g.ndim) if index == 0 else range(len(other_free))
    product = xp.tensordot(g, other, axes=(in_result, other_free))
    partners = [axis for _, axis in sorted(zip(other_paired, paired, strict=True))]
    return xp.moveaxis(product, range(rank), free + partners)


TENSORDOT = probed_op(
    "tensordot",
    lambda xp, x1, x2, *, axes: xp.tensordot(x1, x2, axes=axes),
    _tensordot_shape,
    _tensordot_ns,
    gradient=_tensordot_gradient,
    zero_d=ZeroD.ARRAY,
    spreading=Spreading(_tensordot_labels),
)


def _vector_stack(x1: Spec, x2: Spec, *, axis: int) -> Shape:
    if x1.shape[axis] != x2.shape[axis]:
        raise ValueError(
            f"the vectors on axis {axis} of shapes {x1.shape} and {x2.shape} differ in length"
        )
    return np.broadcast_shapes(_without(x1, axis), _without(x2, axis))


def _vecdot_labels(x1: Spec, x2: Spec, *, axis: int) -> Labels:
    terms = [[*trailing(x.ndim - 1)] for x in (x1, x2)]
    for term in terms:
        term.insert(axis % (len(term) + 1), "inner")
    return Labels([*map(tuple, terms)], trailing(max(x1.ndim, x2.ndim) - 1))


def _cross_labels(x1: Spec, x2: Spec, *, axis: int) -> Labels:
    terms = [
        tuple(None if n == "inner" else n for n in term)
        for term in _vecdot_labels(x1, x2, axis=axis).operands
    ]
    return Labels(terms, max(terms, key=len))


def _vectors_put_back(xp: Any, at: Recorded, vectors: Any, index: int) -> Any:
    """From the last axis. The place counts from the end, since broadcasting adds axes in front."""
    rank = len(at.shape(index))
    return xp.moveaxis(vectors, -1, at.attributes["axis"] % rank - rank)


def _vecdot_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    other = xp.moveaxis(at.operand(1 - index), at.attributes["axis"], -1)
    return _vectors_put_back(xp, at, g[..., None] * other, index)


VECDOT = probed_op(
    "vecdot",
    lambda xp, x1, x2, *, axis: xp.vecdot(x1, x2, axis=axis),
    _vector_stack,
    lambda x1, x2, *, axis: math.prod(_vector_stack(x1, x2, axis=axis)) * (10.0 + x1.shape[axis]),
    gradient=_vecdot_gradient,
    spreading=Spreading(_vecdot_labels),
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


def _cross_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    other, g = (xp.moveaxis(x, at.attributes["axis"], -1) for x in (at.operand(1 - index), g))
    return _vectors_put_back(xp, at, xp.cross(g, other) if index else xp.cross(other, g), index)


CROSS = Op(
    "cross",
    _infer_cross,
    lambda xp, x1, x2, *, axis: xp.linalg.cross(x1, x2, axis=axis),
    gradient=_cross_gradient,
    spreading=Spreading(_cross_labels),
)


def _diagonal(xp: ModuleType, x: Array, *, offset: int) -> Any:
    return xp.linalg.diagonal(x, offset=offset)


def _infer_diagonal(x: Spec | Scalar, *, offset: int) -> Spec:
    view = _diagonal(np, spec_of(x).stand_in(), offset=offset)
    return Spec(view.shape, view.dtype, readonly=True)


def _diagonal_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    offset, steps = at.attributes["offset"], xp.arange(g.shape[-1], device=g.device)
    rows, columns = steps + max(-offset, 0), steps + max(offset, 0)
    return at.issue(SCATTER_ADD, g, rows, columns, pattern=(..., ARRAY, ARRAY), shape=at.shape(0))


DIAGONAL = Op(
    "diagonal",
    _infer_diagonal,
    _diagonal,
    effect=Effect.VIEW,
    gradient=_diagonal_gradient,
    spreading=Spreading(rule="diagonal"),
)


def _vector_norm_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    x, order, axes = at.operand(0), at.attributes["ord"], reduced_axes(at)
    if order == 0:
        return None
    g = unreduced(xp, at, g)
    if order in (2, None):
        return g * direction(xp, x, axes)
    if order == 1 or not x.size:
        return g * xp.sign(x)
    if math.isinf(order):
        return xp.sign(x) * shared_among(xp, abs(x) == unreduced(xp, at, at.result()), g, axes)
    # The slope is (|x| / norm) ** (order - 1), in logarithms since powers leave the range.
    logs = xp.minimum(xp.log(one_for_zero(xp, abs(xp.asarray(x, DOUBLE)))), _ENDLESS_LOG)
    shares = xp.nn.log_softmax(order * xp.where(x == 0, -_ENDLESS_LOG, logs), axis=axes)
    return g * xp.sign(x) * xp.exp(xp.where(x == 0, 0, shares) * (1 - 1 / order))


VECTOR_NORM = reduction(
    "vector_norm",
    lambda xp, x, *, axis, keepdims, ord: xp.linalg.vector_norm(
        x, axis=axis, keepdims=keepdims, ord=ord
    ),
    cost=3.0,
    gradient=_vector_norm_gradient,
)
