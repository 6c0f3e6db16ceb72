"""Reductions, running totals and sorting."""

import math
from collections.abc import Callable
from typing import Any

import torch
from numpy.lib.array_utils import normalize_axis_tuple

from afield_core.ops.reductions import Axes
from afield_service.backends.resident import Resident
from afield_service.backends.torch.tensors import BOOL, dtype_of, summing_type
from afield_service.backends.torch.torch_call import Kernel, TorchCall, require


def axes_of(x: Any, axis: Axes) -> tuple[int, ...]:
    """There is at least one, since PyTorch takes none to mean all."""
    require(type(x) is Resident and x.ndim and axis != ())
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def _rows(values: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    """With those axes joined, as the last."""
    return values.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes))


def _reduction(function: Callable[..., torch.Tensor], kinds: str) -> Kernel:
    """It computes in the dtype of its result."""

    def kernel(call: TorchCall, x: Any, *, axis: Axes, keepdims: bool, dtype: Any = None) -> Any:
        return function(call.numbers(x, call.dtype, kinds), axes_of(x, axis)).reshape(call.shape)

    return kernel


def _widened(values: torch.Tensor) -> torch.Tensor:
    return values.float() if values.dtype == torch.float16 else values


def _divided(totals: torch.Tensor, count: float) -> torch.Tensor:
    """CUDA multiplies by the reciprocal of a host's number, also in its own `mean`."""
    return totals / totals.new_full((), count)


def _mean(values: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    count = math.prod(values.shape[each] for each in axes)
    return _divided(_widened(values).sum(axes, keepdim=True), count)


def _position(function: Callable[..., torch.Tensor]) -> Kernel:
    def kernel(call: TorchCall, x: Any, *, axis: Axes, keepdims: bool) -> torch.Tensor:
        values = call.numbers(x, kinds="biuf")
        values = values.to(torch.uint8) if values.dtype == torch.bool else values
        return function(_rows(values, axes_of(x, axis)), -1).reshape(call.shape)

    return kernel


def _count_nonzero(call: TorchCall, x: Any, *, axis: Axes, keepdims: bool) -> torch.Tensor:
    return call.numbers(x, BOOL).sum(axes_of(x, axis)).reshape(call.shape)


def _var(
    call: TorchCall, x: Any, *, axis: Axes, keepdims: bool, correction: float, dtype: Any = None
) -> torch.Tensor:
    """In NumPy's two passes, so that it overflows where NumPy does."""
    axes = axes_of(x, axis)
    freedom = math.prod(x.shape[each] for each in axes) - correction
    require(freedom > 0 and dtype is None and x.dtype.kind != "c")
    values = call.numbers(x, summing_type(call.dtype), "f")
    centred = values - _mean(values, axes)
    return _divided((centred * centred).sum(axes), freedom).reshape(call.shape)


def _vector_norm(call: TorchCall, x: Any, *, axis: Axes, keepdims: bool, ord: Any) -> torch.Tensor:
    require(ord in (None, 1, 2, math.inf) and dtype_of(x).kind == "f")
    axes, sizes = axes_of(x, axis), call.numbers(x, summing_type(call.dtype), "f").abs()
    if ord in (None, 2):
        return (sizes * sizes).sum(axes).sqrt().reshape(call.shape)
    return (sizes.sum(axes) if ord == 1 else sizes.amax(axes)).reshape(call.shape)


def _cumulative(function: Callable[..., torch.Tensor], initial: int) -> Kernel:
    def kernel(
        call: TorchCall, x: Any, *, axis: int | None, dtype: Any, include_initial: bool
    ) -> Any:
        [axis] = axes_of(x, axis)
        totals = function(_widened(call.numbers(x, call.dtype, "iuf")), axis)
        if not include_initial:
            return totals
        return torch.cat([torch.full_like(totals.narrow(axis, 0, 1), initial), totals], axis)

    return kernel


def _argsort(call: TorchCall, x: Any, *, axis: int, descending: bool, stable: bool) -> torch.Tensor:
    # Without `stable`, the order of ties is that of NumPy's own algorithm.
    require(stable)
    [axis], keys = axes_of(x, axis), call.numbers(x, kinds="iuf")
    if keys.is_floating_point():
        # CUDA sorts by the bits, in which -0.0 and some NaNs are negative.
        keys = torch.where(keys.isnan(), math.nan, keys + 0.0)
    return keys.argsort(dim=axis, descending=bool(descending), stable=True)


def _sort(call: TorchCall, x: Any, *, axis: int, descending: bool, stable: bool) -> torch.Tensor:
    order = _argsort(call, x, axis=axis, descending=descending, stable=True)
    return call.numbers(x).gather(axis, order)


KERNELS: dict[str, Kernel] = {
    "all": _reduction(torch.all, "b"),
    "any": _reduction(torch.any, "b"),
    "argmax": _position(torch.argmax),
    "argmin": _position(torch.argmin),
    "argsort": _argsort,
    "count_nonzero": _count_nonzero,
    "cumulative_prod": _cumulative(torch.cumprod, 1),
    "cumulative_sum": _cumulative(torch.cumsum, 0),
    "max": _reduction(torch.amax, "biuf"),
    "mean": _reduction(_mean, "f"),
    "min": _reduction(torch.amin, "biuf"),
    "prod": _reduction(lambda x, axes: _rows(_widened(x), axes).prod(-1), "iuf"),
    "sort": _sort,
    "std": lambda call, x, **options: _var(call, x, **options).sqrt(),
    "sum": _reduction(torch.sum, "iufc"),
    "var": _var,
    "vector_norm": _vector_norm,
}
