"""Ops that make tensors from a few numbers."""

import math
from typing import Any

import numpy as np

from afield_core.dtypes import DType
from afield_core.op import CONSTANT, Labels, Op, Recorded, Spreading, ZeroD
from afield_core.ops.rules.inference import (
    allocatable,
    broadcast,
    probe_dtype,
    require_assignable,
    shape_of,
    spec_of,
)
from afield_core.ops.rules.spreading import trailing
from afield_core.spec import Array, Scalar, Shape, Spec


def _infer_arange(*, start: float, stop: float, step: float, dtype: DType | None) -> Spec:
    if dtype is None:
        dtype = np.result_type(np.intp, *(spec_of(bound).dtype for bound in (start, stop, step)))
    steps = (stop - start) / step
    if not math.isfinite(steps):
        raise ValueError(f"arange cannot count from {start} to {stop} in steps of {step}")
    # A quotient that underflows to +0.0 still means that `start` lies before `stop`.
    underflowed = steps == 0 and stop != start and math.copysign(1, steps) > 0
    length = 1 if underflowed else max(math.ceil(steps), 0)
    if dtype.kind == "b" and length > 2:
        raise TypeError("a boolean arange has at most two elements")
    # NumPy converts the first two values, and refuses those that the dtype cannot hold.
    with np.errstate(all="ignore"):
        np.array([start, start + step][:length], dtype)
    return allocatable((length,), dtype)


def _infer_full(fill: Spec | Scalar, *, shape: Shape, dtype: DType | None) -> Spec:
    dtype = probe_dtype(
        _full, fill, shape=[min(length, 1) for length in shape_of(fill)], dtype=dtype
    )
    spec = allocatable(shape, dtype)
    require_assignable(shape_of(fill), spec.shape)
    return spec


def _full(xp: Any, fill: Array | Scalar, *, shape: Shape, dtype: DType | None) -> Any:
    return xp.full(shape, fill, dtype=dtype)


def _like_labels(x: Spec, fill: Spec | Scalar, **_: Any) -> Labels:
    return Labels([trailing(x.ndim), trailing(len(shape_of(fill)))], trailing(x.ndim))


def _fill_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    if index < at.count - 1:
        return None
    # The value may have more axes than the result, if they are leading 1s.
    spare = len(at.shape(index)) - g.ndim
    return g[(None,) * spare] if spare > 0 else g


def _infer_linspace(start: Spec | Scalar, stop: Spec | Scalar, *, num: int, **options: Any) -> Spec:
    shape = (num, *broadcast(shape_of(start), shape_of(stop)))
    return allocatable(shape, probe_dtype(_linspace, start, stop, num=min(num, 2), **options))


def _linspace(xp: Any, start: Any, stop: Any, *, num: int, dtype: DType, endpoint: bool) -> Any:
    return xp.linspace(start, stop, num, dtype=dtype, endpoint=endpoint)


def _linspace_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    num, endpoint = at.attributes["num"], at.attributes["endpoint"]
    shares = xp.linspace(1 - index, index, num, endpoint, dtype=g.dtype, device=g.device)
    return g * xp.reshape(shares, (num,) + (1,) * (g.ndim - 1))


def _triangle(name: str) -> Op:
    def kernel(xp: Any, x: Array, *, k: int) -> Any:
        return getattr(xp, name)(x, k=k)

    def infer(x: Spec, *, k: int) -> Spec:
        return allocatable(x.shape * 2 if x.ndim == 1 else x.shape, probe_dtype(kernel, x, k=k))

    def gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
        return kernel(xp, g, **at.attributes)

    return Op(name, infer, kernel, gradient=gradient, cost=3, spreading=Spreading(rule="triangle"))


ARANGE = Op(
    "arange",
    _infer_arange,
    lambda xp, *, start, stop, step, dtype: xp.arange(start, stop, step, dtype=dtype),
    cost=1.5,
    gradient=CONSTANT,
    spreading=Spreading(rule="arange"),
)
EYE = Op(
    "eye",
    lambda *, shape, k, dtype: allocatable(shape, dtype),
    lambda xp, *, shape, k, dtype: xp.eye(shape[0], shape[1], k=k, dtype=dtype),
    cost=0.5,
    gradient=CONSTANT,
    spreading=Spreading(rule="eye"),
)
FULL = Op(
    "full",
    _infer_full,
    _full,
    cost=1,
    gradient=_fill_gradient,
    zero_d=ZeroD.ARRAY,
    spreading=Spreading(rule="fill"),
)
# It takes the tensor, not only its shape, to give the result the same memory order.
FULL_LIKE = Op(
    "full_like",
    lambda x, fill, *, dtype: _infer_full(fill, shape=x.shape, dtype=dtype),
    lambda xp, x, fill, *, dtype: xp.full_like(x, fill, dtype=dtype),
    cost=1,
    gradient=_fill_gradient,
    zero_d=ZeroD.ARRAY,
    spreading=Spreading(_like_labels),
)
LINSPACE = Op(
    "linspace",
    _infer_linspace,
    _linspace,
    cost=7,
    gradient=_linspace_gradient,
    spreading=Spreading(rule="linspace"),
)
TRIL = _triangle("tril")
TRIU = _triangle("triu")
ZEROS = Op(
    "zeros",
    lambda *, shape, dtype: allocatable(shape, dtype),
    lambda xp, *, shape, dtype: xp.zeros(shape, dtype=dtype),
    cost=0.1,
    gradient=CONSTANT,
    zero_d=ZeroD.ARRAY,
    spreading=Spreading(rule="fill"),
)
