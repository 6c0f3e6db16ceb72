"""Ops whose results share memory with their operand wherever NumPy's do."""

from collections.abc import Callable
from typing import Any

import numpy as np

from afield_core.op import Effect, Op
from afield_core.spec import Array, Shape, Spec


def view(name: str, kernel: Callable[..., Any], checked: bool = False) -> Op:
    def infer(x: Spec, **attributes: Any) -> Spec:
        viewed = kernel(np, x.stand_in(), **attributes)
        return Spec(viewed.shape, viewed.dtype, x.readonly)

    return Op(name, infer, kernel, Effect.VIEW, checked=checked)


def _infer_broadcast_to(x: Spec, *, shape: Shape) -> Spec:
    return Spec(np.broadcast_to(x.stand_in(), shape).shape, x.dtype, readonly=True)


def _infer_imag(x: Spec) -> Spec:
    if x.dtype.kind == "c":
        return Spec(x.shape, x.miniature().imag.dtype, x.readonly)
    return Spec(x.shape, x.dtype, readonly=True)


def _reshape_without_copy(xp: Any, x: Array, *, shape: Shape) -> Any:
    return xp.reshape(x, shape, copy=False)


BROADCAST_TO = Op(
    "broadcast_to",
    _infer_broadcast_to,
    lambda xp, x, *, shape: xp.broadcast_to(x, shape),
    Effect.VIEW,
)
EXPAND_DIMS = view("expand_dims", lambda xp, x, *, axis: xp.expand_dims(x, axis))
FLIP = view("flip", lambda xp, x, *, axis: xp.flip(x, axis))
IMAG = Op("imag", _infer_imag, lambda xp, x: xp.imag(x), Effect.VIEW)
MATRIX_TRANSPOSE = view("matrix_transpose", lambda xp, x: xp.matrix_transpose(x))
MOVEAXIS = view(
    "moveaxis", lambda xp, x, *, source, destination: xp.moveaxis(x, source, destination)
)
PERMUTE_DIMS = view("permute_dims", lambda xp, x, *, axes: x.transpose(axes))
RAVEL = Op(
    "ravel",
    # Unlike a reshape, it copies whatever is not contiguous.
    lambda x, *, order: Spec((x.size,), np.ravel(x.miniature(), order).dtype, x.readonly),
    lambda xp, x, *, order: xp.ravel(x, order),
    Effect.VIEW,
)
REAL = view("real", lambda xp, x: xp.real(x))
RESHAPE = view("reshape", lambda xp, x, *, shape: x.reshape(shape))
# Only the worker knows the strides, which decide whether a view is possible.
RESHAPE_WITHOUT_COPY = view("reshape_without_copy", _reshape_without_copy, checked=True)
SQUEEZE = view("squeeze", lambda xp, x, *, axis: xp.squeeze(x, axis))
