"""NumPy's ways to make an array. `Function` sees to `order` and `ndmin` for all of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from afield import _standard as xp
from afield._array.tensor import Operand, Tensor
from afield._dispatch.arguments import Integers, integer, integers

__all__ = [
    "arange", "asanyarray", "asarray_chkfinite", "ascontiguousarray", "asfortranarray",
    "diag_indices", "diag_indices_from", "empty_like", "fromfunction", "full_like", "indices",
    "linspace", "logspace", "mask_indices", "meshgrid", "ones_like", "require", "tri",
    "tril_indices", "tril_indices_from", "triu_indices", "triu_indices_from", "zeros_like",
]  # fmt: skip

_REQUIREMENTS = {"C_CONTIGUOUS": "C", "CONTIGUOUS": "C", "F_CONTIGUOUS": "F", "FORTRAN": "F"}


def laid_out(x: Tensor, order: str | None) -> Tensor:
    """A view if it lies in that order already, and else a copy that does."""
    np.empty(0).copy(order)  # type: ignore[arg-type]
    if order in ("F", "f"):
        return laid_out(x.T, "C").T
    if order not in ("C", "c") or not x.ndim:
        return x
    if x._spec.readonly:
        # A copy is writable, so only the worker can say which it is to be.
        return x if x.flags.c_contiguous else x.copy()
    return x.ravel().reshape(x.shape)


def with_rank(x: Tensor, least: int) -> Tensor:
    return x[(None,) * (least - x.ndim)] if least > x.ndim else x


def asanyarray(
    a: Any, dtype: DTypeLike | None = None, *, device: Any = None, copy: bool | None = None
) -> Tensor:
    """`asarray`."""
    return xp.asarray(a, dtype, device=device, copy=copy)


def asarray_chkfinite(a: Any, dtype: DTypeLike | None = None) -> Tensor:
    """`asarray`, which waits, and raises for an infinity or a NaN."""
    x = xp.asarray(a, dtype)
    if x.dtype.kind in "fc" and not xp.isfinite(x).all():
        raise ValueError("the array must not hold an infinity or a NaN")
    return x


def ascontiguousarray(a: Any, dtype: DTypeLike | None = None, *, like: Any = None) -> Tensor:
    """A tensor in C order, with at least one axis. It is a copy only if it has to be."""
    return laid_out(with_rank(xp.asarray(a, dtype), 1), "C")


def asfortranarray(a: Any, dtype: DTypeLike | None = None, *, like: Any = None) -> Tensor:
    """A tensor in Fortran order, with at least one axis. It is a copy only if it has to be."""
    return laid_out(with_rank(xp.asarray(a, dtype), 1), "F")


def require(a: Any, dtype: DTypeLike | None = None, requirements: Any = None) -> Tensor:
    """A tensor with these flags, such as "C" or "W"."""
    np.require(np.empty(0), None, requirements)
    wanted = {_REQUIREMENTS.get(each.upper(), each[0].upper()) for each in requirements or ()}
    x, order = xp.asarray(a, dtype), next(iter(wanted & {"C", "F"}), "A")
    is_fit = all(x.flags[flag] for flag in wanted - {"E"})
    return x if is_fit else x.copy(order)  # type: ignore[arg-type]


def arange(
    start: Any = None,
    stop: Any = None,
    step: Any = None,
    dtype: DTypeLike | None = None,
    *,
    device: Any = None,
    like: Any = None,
) -> Tensor:
    """The numbers from `start` up to but not including `stop`."""
    bounds = 0 if start is None and stop is not None else start, stop, 1 if step is None else step
    return xp.arange(*bounds, dtype=dtype, device=device)


def linspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    """`num` evenly spaced numbers along `axis`, and with `retstep` their spacing."""
    values = xp.linspace(start, stop, num, endpoint, dtype=dtype, device=device)
    values = xp.moveaxis(values, 0, axis) if axis != 0 else values
    if not retstep:
        return values
    steps = integer(num) - bool(endpoint)
    return values, np.subtract(stop, start) / steps if steps > 0 else np.nan


def logspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    base: Operand = 10.0,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Tensor:
    """`base` to the powers of `linspace`."""
    if np.ndim(base):
        rank = max(map(np.ndim, (start, stop, base)))
        start, stop, base = (with_rank(xp.asarray(x), rank) for x in (start, stop, base))
        base = xp.expand_dims(base, axis)
    powers = xp.pow(base, linspace(start, stop, num, endpoint, axis=axis))
    return powers if dtype is None else xp.astype(powers, dtype, copy=False)


def full_like(
    a: Any, fill_value: Operand, dtype: DTypeLike | None = None, *, shape: Any, device: Any = None
) -> Tensor:
    """`full` in another shape, with the dtype and the device of `a`."""
    a = a if isinstance(a, Tensor) else np.asarray(a)
    device = device or (a.device if isinstance(a, Tensor) else None)
    return xp.full(shape, fill_value, a.dtype if dtype is None else dtype, device=device)


def _filled_like(value: int) -> Callable[..., Tensor]:
    return lambda a, dtype=None, *, shape, device=None: full_like(
        a, value, dtype, shape=shape, device=device
    )


empty_like, zeros_like, ones_like = map(_filled_like, (0, 0, 1))


def meshgrid(
    *xi: Operand, copy: bool = True, sparse: bool = False, indexing: Any = "xy"
) -> tuple[Tensor, ...]:
    """The coordinates of the grid that the vectors span. `sparse` leaves them to broadcast."""
    if (copy and not sparse) or indexing not in ("xy", "ij"):
        return xp.meshgrid(*xi, indexing=indexing)
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    vectors = [xp.asarray(x, copy=copy or None) for x in xi]
    lines = tuple(on_axis(x, axis, len(xi)) for axis, x in zip(axes, vectors, strict=True))
    return lines if sparse else xp.broadcast_arrays(*lines)


def on_axis(line: Tensor, axis: int, rank: int) -> Tensor:
    """Its elements along one of that many axes."""
    return line.reshape([-1 if each == axis else 1 for each in range(rank)])


def indices(dimensions: Integers, dtype: DTypeLike = int, sparse: bool = False) -> Any:
    """The index of each element of a grid, along each axis."""
    shape, dtype = integers(dimensions), np.dtype(dtype)
    lines = [on_axis(xp.arange(n, dtype=dtype), axis, len(shape)) for axis, n in enumerate(shape)]
    if sparse:
        return tuple(lines)
    return xp.stack([xp.broadcast_to(x, shape) for x in lines]) if lines else xp.zeros(0, dtype)


def fromfunction(
    function: Any, shape: Integers, *, dtype: DTypeLike = float, like: Any = None, **kwargs: Any
) -> Any:
    """Calls the function once, with a tensor of indices for each axis."""
    return function(*indices(shape, dtype), **kwargs)


def tri(N: int, M: int | None = None, k: int = 0, dtype: DTypeLike = float) -> Tensor:
    """Ones on and below diagonal `k`, and zeros above it."""
    below = xp.arange(N)[:, None] >= xp.arange(-k, (N if M is None else M) - k)
    return xp.astype(below, dtype, copy=False)


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, ...]:
    """The rows and columns of the elements on and below diagonal `k`. It waits."""
    return xp.nonzero(tri(n, m, k, bool))


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, ...]:
    """The rows and columns of the elements on and above diagonal `k`. It waits."""
    return xp.nonzero(~tri(n, m, k - 1, bool))


def tril_indices_from(arr: Tensor, k: int = 0) -> tuple[Tensor, ...]:
    """`tril_indices` for the shape of a matrix."""
    rows, columns = arr.shape
    return tril_indices(rows, k, columns)


def triu_indices_from(arr: Tensor, k: int = 0) -> tuple[Tensor, ...]:
    """`triu_indices` for the shape of a matrix."""
    rows, columns = arr.shape
    return triu_indices(rows, k, columns)


def mask_indices(n: int, mask_func: Any, k: int = 0) -> tuple[Tensor, ...]:
    """The indices that a function such as `triu` keeps of a square matrix. It waits."""
    return xp.nonzero(mask_func(xp.ones((n, n), int), k))


def diag_indices(n: int, ndim: int = 2) -> tuple[Tensor, ...]:
    """The indices of the main diagonal."""
    return (xp.arange(n),) * ndim


def diag_indices_from(arr: Tensor) -> tuple[Tensor, ...]:
    """`diag_indices` for the shape of a tensor."""
    if arr.ndim < 2 or len(set(arr.shape)) > 1:
        raise ValueError(f"a tensor of shape {arr.shape} has no main diagonal")
    return diag_indices(arr.shape[0], arr.ndim)
