"""Ops that sort, and the searches and set operations that rest on sorting."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from afield_core.op import (
    CONSTANT,
    DataDependent,
    Gradient,
    NotDifferentiable,
    Op,
    Recorded,
    Spreading,
    ZeroD,
)
from afield_core.ops.indexing import untaken_along
from afield_core.ops.rules.inference import probe_dtype, shape_of, spec_of
from afield_core.ops.rules.spreading import ALONG, each_of
from afield_core.spec import Array, Scalar, Spec

MERGES = NotDifferentiable("it merges equal elements, which any change would part. Use sort")


def _n_log_n(step_ns: float) -> Callable[..., float]:
    def cost(*operands: Spec | Scalar, axis: int | None = None, **_: Any) -> float:
        size = sum(spec_of(operand).size for operand in operands)
        shape = shape_of(operands[0])
        return step_ns * size * math.log2(2 + (size if axis is None or not shape else shape[axis]))

    return cost


def _sort(xp: Any, x: Array, *, axis: int, descending: bool, stable: bool) -> Any:
    if descending:
        ascending = _sort(xp, xp.flip(x, axis), axis=axis, descending=False, stable=stable)
        return xp.copy(xp.flip(ascending, axis))
    # NumPy's stable sort is many times slower, and among real numbers it shows only in the order
    # of 0.0 and -0.0, which is cheap to restore.
    result = xp.sort(x, axis=axis, stable=stable and x.dtype.kind == "c")
    if stable and x.dtype.kind == "f" and (zeros := result == 0).any():
        rows = xp.moveaxis(x, axis, -1)
        xp.moveaxis(result, axis, -1)[xp.moveaxis(zeros, axis, -1)] = rows[rows == 0]
    return result


def _argsort(xp: Any, x: Array, *, axis: int, descending: bool, stable: bool) -> Any:
    if not descending or not x.ndim:
        return xp.argsort(x, axis=axis, stable=stable)
    # Reversing before as well as after keeps equal elements in their first order.
    order = xp.argsort(xp.flip(x, axis), axis=axis, stable=stable)
    return x.shape[axis] - 1 - xp.flip(order, axis)


def _sort_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    order = xp.argsort(at.operand(0), **at.attributes)
    return untaken_along(xp, at, g, order, at.attributes["axis"])


def _ordering(name: str, kernel: Callable[..., Any], gradient: Gradient, step_ns: float) -> Op:
    def infer(x: Spec, **attributes: Any) -> Spec:
        return Spec(x.shape or (1,), probe_dtype(kernel, x, **attributes))

    return Op(name, infer, kernel, gradient=gradient, cost=_n_log_n(step_ns), spreading=ALONG)


def _infer_searchsorted(x1: Spec, x2: Spec | Scalar, *sorter: Spec, side: str) -> Spec:
    probe_dtype(lambda xp, a, b: xp.searchsorted(a, b, side=side), x1, x2)
    for order in sorter:
        if order.dtype.kind not in "iu" or order.ndim != 1:
            raise TypeError("sorter must be a 1-d tensor of integers")
        if order.shape != x1.shape:
            raise ValueError(f"a sorter of shape {order.shape} does not match shape {x1.shape}")
    return Spec(shape_of(x2), np.dtype(np.intp))


def _searchsorted(xp: Any, x1: Array, x2: Any, sorter: Array | None = None, *, side: str) -> Any:
    return xp.searchsorted(x1, x2, side=side, sorter=sorter)


def _infer_nonzero(x: Spec) -> DataDependent:
    if not x.ndim:
        raise ValueError("nonzero needs a tensor with at least one axis")
    return DataDependent(x.ndim)


def _nonzero(xp: Any, x: Array) -> Any:
    # NumPy's results are the columns of one array.
    return xp.nonzero(x)[0] if x.ndim == 1 else [xp.copy(each) for each in xp.nonzero(x)]


def _unique(name: str, step_ns: float, **extras: bool) -> Op:
    return Op(
        name,
        lambda x: DataDependent(1 + len(extras)),
        lambda xp, x: xp.unique(x, equal_nan=False, **extras),
        gradient=MERGES,
        cost=_n_log_n(step_ns),
        zero_d=ZeroD.ARRAY,
        spreading=Spreading(rule="unique"),
    )


ARGSORT = _ordering("argsort", _argsort, CONSTANT, step_ns=6)
SORT = _ordering("sort", _sort, _sort_gradient, step_ns=1)

ISIN = Op(
    "isin",
    lambda x1, x2, *, invert: Spec(shape_of(x1), np.dtype(bool)),
    lambda xp, x1, x2, *, invert: xp.isin(x1, x2, invert=invert),
    cost=_n_log_n(6),
    gradient=CONSTANT,
    zero_d=ZeroD.ARRAY,
    spreading=each_of(0),
)
NONZERO = Op(
    "nonzero",
    _infer_nonzero,
    _nonzero,
    cost=5,
    gradient=CONSTANT,
    spreading=Spreading(rule="nonzero"),
)
SEARCHSORTED = Op(
    "searchsorted",
    _infer_searchsorted,
    _searchsorted,
    cost=lambda x1, x2, *sorter, side: 10 * spec_of(x2).size * math.log2(2 + x1.size),
    gradient=CONSTANT,
    spreading=each_of(1),
)

UNIQUE_ALL = _unique("unique_all", 8, return_index=True, return_inverse=True, return_counts=True)
UNIQUE_COUNTS = _unique("unique_counts", 2, return_counts=True)
UNIQUE_INVERSE = _unique("unique_inverse", 5, return_inverse=True)
UNIQUE_VALUES = _unique("unique_values", 5)
