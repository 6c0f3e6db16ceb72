"""The kernels of neural networks."""

import itertools
import math
from typing import Any

import torch

from afield_core import blocks
from afield_core.ops.rules.widening import summing_dtype
from afield_core.spec import Shape
from afield_service.backends.resident import Resident
from afield_service.backends.torch.reductions import axes_of
from afield_service.backends.torch.tensors import BOOL, INDEX, summing_type
from afield_service.backends.torch.torch_call import Kernel, Ordered, TorchCall, require

# A convolution unfolds about this many elements at once.
_UNFOLDED_ELEMENTS = 1 << 24


def _relu(call: TorchCall, x: Any) -> torch.Tensor:
    return call.numbers(x, call.dtype, "iuf").clamp_min(0)


def _gate(call: TorchCall, g: Any, is_open: Any) -> torch.Tensor:
    return torch.where(call.numbers(is_open, BOOL), call.numbers(g, call.dtype, "f"), 0)


def _sigmoid(call: TorchCall, x: Any) -> torch.Tensor:
    require(type(x) is Resident)
    return 1 / (1 + torch.exp(-call.numbers(x, summing_type(call.dtype), "f")))


def _shifted(call: TorchCall, x: Resident, axes: Shape) -> torch.Tensor:
    values = call.numbers(x, summing_type(x.dtype), "f")
    return (values - values.amax(axes, keepdim=True)).masked_fill_(values == math.inf, 0)


def _softmax(call: TorchCall, x: Resident, *, axis: int | Shape) -> torch.Tensor:
    axes = axes_of(x, axis)
    weights = _shifted(call, x, axes).exp_()
    return weights.div_(weights.sum(axes, keepdim=True))


def _log_softmax(call: TorchCall, x: Resident, *, axis: int | Shape) -> torch.Tensor:
    axes = axes_of(x, axis)
    shifted = _shifted(call, x, axes)
    is_top = shifted == 0
    others = shifted.exp().masked_fill_(is_top, 0).sum(axes, keepdim=True)
    return shifted.sub_(others.add_(is_top.sum(axes, keepdim=True) - 1).log1p_())


def _positions(call: TorchCall, labels: Any, classes: int) -> torch.Tensor:
    require(type(labels) is Resident)
    positions = call.numbers(labels, INDEX)
    require(((positions >= 0) & (positions < classes)).all())
    return positions[..., None]


def _cross_entropy(call: TorchCall, logits: Resident, labels: Any) -> torch.Tensor:
    positions = _positions(call, labels, logits.shape[-1])
    return -_log_softmax(call, logits, axis=-1).gather(-1, positions)[..., 0]


def _cross_entropy_slope(call: TorchCall, logits: Resident, labels: Any) -> torch.Tensor:
    positions = _positions(call, labels, logits.shape[-1])
    slope = _softmax(call, logits, axis=-1).scatter_(-1, positions, 0)
    return slope.scatter_(-1, positions, -slope.sum(-1, keepdim=True))


def _unfolded(
    padded: torch.Tensor, *, window: Shape, strides: Shape, dilations: Shape, padding: Any
) -> torch.Tensor:
    """A view of shape (batch, down, across, window height, window width, channels)."""
    for axis, size, stride, dilation in zip((1, 2), window, strides, dilations, strict=True):
        padded = padded.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return padded.movedim(3, 5)


def _windows_of(images: torch.Tensor, fill: float, **geometry: Any) -> torch.Tensor:
    down, across = geometry["padding"]
    if any((*down, *across)):
        images = torch.nn.functional.pad(images, (0, 0, *across, *down), value=fill)
    return _unfolded(images, **geometry)


def _windows(call: TorchCall, x: Resident, *, fill: float, **geometry: Any) -> Ordered:
    return Ordered(_windows_of(call.numbers(x, kinds="f"), fill, **geometry))


def _overlap_add(call: TorchCall, windows: Resident, *, shape: Shape, **geometry: Any) -> Ordered:
    values = call.numbers(windows, kinds="f")
    (top, bottom), (left, right) = geometry["padding"]
    batch, height, width, channels = shape
    dtype = summing_dtype(windows.dtype, math.prod(geometry["window"]))
    canvas = call.empty(
        (batch, top + height + bottom, left + width + right, channels), dtype
    ).zero_()
    pixels = _unfolded(canvas, **geometry)
    for row, column in itertools.product(*map(range, geometry["window"])):
        pixels[:, :, :, row, column].add_(values[:, :, :, row, column])
    return Ordered(canvas[:, top : top + height, left : left + width])


def _conv2d(call: TorchCall, x: Resident, filters: Resident, **geometry: Any) -> Ordered:
    """As a product. cuDNN may choose a transform that carries a NaN beyond its windows."""
    images = call.numbers(x, call.dtype, "f")
    weights = call.numbers(filters, call.dtype).flatten(0, 2)
    unfolded = math.prod(call.shape[1:3]) * len(weights)
    step = max(1, min(_UNFOLDED_ELEMENTS, call.step_multiply_adds // call.shape[3]) // unfolded)
    result = call.empty(call.shape, call.dtype)
    for start in range(0, len(images), step):
        rows = _windows_of(images[start : start + step], 0, **geometry).flatten(3)
        result[start : start + step] = rows @ weights
        call.pause()
    return Ordered(result)


def _pooled(values: torch.Tensor, x: Resident, padding: Any) -> Ordered:
    return Ordered(values, None if any(map(any, padding)) else blocks.order_of(x.layout))


def _max_pool(call: TorchCall, x: Resident, **geometry: Any) -> Ordered:
    largest = _windows_of(call.numbers(x, kinds="f"), -math.inf, **geometry).amax((3, 4))
    return _pooled(largest, x, geometry["padding"])


def _avg_pool(call: TorchCall, x: Resident, **geometry: Any) -> Ordered:
    images = call.numbers(x, summing_dtype(x.dtype, math.prod(geometry["window"])), "f")
    totals, pixels = (
        _windows_of(each, 0, **geometry).sum((3, 4))
        for each in (images, images.new_ones((1, *x.shape[1:3], 1)))
    )
    # A sum may overflow where the mean does not.
    require(totals.isfinite().all())
    return _pooled(totals / pixels, x, geometry["padding"])


KERNELS: dict[str, Kernel] = {
    "nn.avg_pool": _avg_pool,
    "nn.conv2d": _conv2d,
    "nn.cross_entropy_slope": _cross_entropy_slope,
    "nn.gate": _gate,
    "nn.log_softmax": _log_softmax,
    "nn.max_pool": _max_pool,
    "nn.overlap_add": _overlap_add,
    "nn.relu": _relu,
    "nn.sigmoid": _sigmoid,
    "nn.softmax": _softmax,
    "nn.sparse_softmax_cross_entropy": _cross_entropy,
    "nn.windows": _windows,
}
