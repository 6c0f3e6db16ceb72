"""Ops whose results share memory with their operand wherever NumPy's do."""

from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np

from afield_core.op import Effect, Gradient, NotDifferentiable, Op, Recorded, Spreading, ZeroD
from afield_core.ops.rules.chain_rule import unchanged
from afield_core.spec import Array, Shape, Spec


def view(
    name: str,
    kernel: Callable[..., Any],
    gradient: Gradient,
    rule: str = "rearrange",
    **fields: Any,
) -> Op:
    def infer(x: Spec, **attributes: Any) -> Spec:
        viewed = kernel(np, x.stand_in(), **attributes)
        return Spec(viewed.shape, viewed.dtype, x.readonly)

    return Op(
        name,
        infer,
        kernel,
        Effect.VIEW,
        gradient=gradient,
        spreading=Spreading(rule=rule),
        **fields,
    )


def _infer_broadcast_to(x: Spec, *, shape: Shape) -> Spec:
    return Spec(np.broadcast_to(x.stand_in(), shape).shape, x.dtype, readonly=True)


def _broadcast_to(xp: Any, x: Array, *, shape: Shape) -> Any:
    if type(x) is not np.ndarray or x.ndim:
        return xp.broadcast_to(x, shape)
    # Every backward pass starts with this, and NumPy's own way takes five times as long.
    spread = np.ndarray(shape, x.dtype, x, 0, (0,) * len(shape))
    spread.setflags(write=False)
    return spread


def _infer_imag(x: Spec) -> Spec:
    if x.dtype.kind == "c":
        return Spec(x.shape, x.miniature().imag.dtype, x.readonly)
    return Spec(x.shape, x.dtype, readonly=True)


def _reshape_without_copy(xp: Any, x: Array, *, shape: Shape) -> Any:
    return xp.reshape(x, shape, copy=False)


def _reshaped_back(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return xp.reshape(g, at.shape(0))


def _moved_back(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return xp.moveaxis(g, at.attributes["destination"], at.attributes["source"])


def _permuted_back(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    axes = at.attributes["axes"]
    return g.T if axes is None else xp.moveaxis(g, range(g.ndim), axes)


def _ravel_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    order, shape = (at.attributes["order"] or "C").upper(), at.shape(0)
    if order in "AK":
        return NotDifferentiable(f"order {order!r} depends on the memory layout. Use 'C' or 'F'")
    return g.reshape(shape, order=order)


BROADCAST_TO = Op(
    "broadcast_to",
    _infer_broadcast_to,
    _broadcast_to,
    Effect.VIEW,
    gradient=unchanged,
    zero_d=ZeroD.ARRAY,
    spreading=Spreading(rule="broadcast"),
)
EXPAND_DIMS = view(
    "expand_dims",
    lambda xp, x, *, axis: xp.expand_dims(x, axis),
    _reshaped_back,
    zero_d=ZeroD.ARRAY,
)
FLIP = view(
    "flip",
    lambda xp, x, *, axis: xp.flip(x, axis),
    lambda xp, at, g, index: xp.flip(g, **at.attributes),
    "flip",
)
IMAG = Op(
    "imag",
    _infer_imag,
    lambda xp, x: xp.imag(x),
    Effect.VIEW,
    gradient=lambda xp, at, g, index: None,
    spreading=Spreading(rule="rearrange"),
)
MATRIX_TRANSPOSE = view(
    "matrix_transpose",
    lambda xp, x: x.mT,
    lambda xp, at, g, index: g.mT,
    bind=lambda: attrgetter("mT"),
)
MOVEAXIS = view(
    "moveaxis",
    lambda xp, x, *, source, destination: xp.moveaxis(x, source, destination),
    _moved_back,
)
PERMUTE_DIMS = view(
    "permute_dims",
    lambda xp, x, *, axes: x.transpose(axes),
    _permuted_back,
    bind=lambda *, axes: methodcaller("transpose", axes),
)
RAVEL = Op(
    "ravel",
    # Unlike a reshape, it copies whatever is not contiguous.
    lambda x, *, order: Spec((x.size,), np.ravel(x.miniature(), order).dtype, x.readonly),
    lambda xp, x, *, order: xp.ravel(x, order),
    Effect.VIEW,
    gradient=_ravel_gradient,
    spreading=Spreading(rule="reshape"),
)
REAL = view("real", lambda xp, x: xp.real(x), unchanged)
RESHAPE = view(
    "reshape",
    lambda xp, x, *, shape: x.reshape(shape),
    _reshaped_back,
    "reshape",
    bind=lambda *, shape: methodcaller("reshape", shape),
)
# Only the worker knows the strides, which decide whether a view is possible.
RESHAPE_WITHOUT_COPY = view(
    "reshape_without_copy", _reshape_without_copy, _reshaped_back, "reshape", checked=True
)
SQUEEZE = view("squeeze", lambda xp, x, *, axis: xp.squeeze(x, axis), _reshaped_back)
