"""Handles a call of a NumPy ufunc on a tensor, as in `array + tensor` or `numpy.exp(x)`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from afield import _dispatch
from afield._dispatch.handle import Handle
from afield_core.op import Op
from afield_core.ops import elementwise
from afield_core.ops.linalg import products

if TYPE_CHECKING:
    from afield._array.tensor import Tensor

# By name, since `Op.ufunc` is set only where the kernel is exactly the ufunc.
_REMOTE: dict[np.ufunc, Op] = {
    getattr(np, op.name): op
    for op in (*vars(elementwise).values(), products.MATMUL)
    if isinstance(op, Op) and isinstance(getattr(np, op.name, None), np.ufunc)
}


def call(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Runs on the worker what the op table has, and anything else here, on downloaded values."""
    outs = options.get("out", ())
    if method == "__call__" and ufunc in _REMOTE and options.keys() <= {"out"}:
        computed = _dispatch.apply(_REMOTE[ufunc], *inputs)
        return store(computed, outs[0] if outs else None, broadcasts=not ufunc.signature)
    # A tensor that the ufunc writes to is downloaded like the others, and written back afterwards.
    written = inputs[:1] if method == "at" else outs
    tensors = [each for each in (*inputs, *outs, *options.values()) if isinstance(each, Handle)]
    local = {id(each): each._download_implicitly(f"numpy.{ufunc.__name__}") for each in tensors}
    options = {name: local.get(id(value), value) for name, value in options.items()}
    if outs:
        options["out"] = tuple(local.get(id(out), out) for out in outs)
    result = getattr(ufunc, method)(*(local.get(id(each), each) for each in inputs), **options)
    for target in written:
        if id(target) in local:
            target[...] = local[id(target)]
    if len(outs) > 1:
        return tuple(new if out is None else out for out, new in zip(outs, result, strict=True))
    return outs[0] if outs else result


def store(result: Tensor, out: Any, *, broadcasts: bool = False) -> Tensor:
    """Honours an `out` argument, which may be None, a tensor or a NumPy array."""
    if out is None:
        return result
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(f"a result of {result.dtype} cannot be stored as {out.dtype}")
    if result.ndim > out.ndim or not (broadcasts or result.shape == out.shape):
        raise ValueError(f"a result of shape {result.shape} does not fit in {out.shape}")
    is_remote = isinstance(out, Handle)
    out[...] = result if is_remote else result._download_implicitly("a write to a NumPy array")
    return out  # type: ignore[no-any-return]
