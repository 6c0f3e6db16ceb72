"""The kernels of neural networks."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from afield_core import blocks
from afield_core.spec import Shape
from afield_service.backends.resident import Resident
from afield_service.backends.torch.reductions import axes_of
from afield_service.backends.torch.work import INDEX, Kernel, Laid, Work, require, summing_type

# A convolution unfolds about this many elements at once.
_UNFOLDED_ELEMENTS = 1 << 24


def _relu(work: Work, x: Any) -> torch.Tensor:
    return work.numbers(x, work.dtype, "iuf").clamp_min(0)


def _sigmoid(work: Work, x: Any) -> torch.Tensor:
    require(type(x) is Resident)
    return 1 / (1 + torch.exp(-work.numbers(x, work.dtype, "f")))


def _shifted(work: Work, x: Resident, axes: Shape) -> torch.Tensor:
    values = work.numbers(x, summing_type(x.dtype), "f")
    return values - values.amax(axes, keepdim=True)


def _softmax(work: Work, x: Resident, *, axis: int | Shape) -> torch.Tensor:
    axes = axes_of(x, axis)
    weights = _shifted(work, x, axes).exp_()
    return weights.div_(weights.sum(axes, keepdim=True))


def _log_softmax(work: Work, x: Resident, *, axis: int | Shape) -> torch.Tensor:
    axes = axes_of(x, axis)
    shifted = _shifted(work, x, axes)
    return shifted.sub_(shifted.exp().sum(axes, keepdim=True).log_())


def _cross_entropy(work: Work, logits: Resident, labels: Any) -> torch.Tensor:
    require(type(labels) is Resident)
    positions = work.numbers(labels, INDEX)
    require(((positions >= 0) & (positions < logits.shape[-1])).all())
    return -_log_softmax(work, logits, axis=-1).gather(-1, positions[..., None])[..., 0]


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


def _windows(work: Work, x: Resident, *, fill: float, **geometry: Any) -> Laid:
    return Laid(_windows_of(work.numbers(x, kinds="f"), fill, **geometry))


def _overlap_add(work: Work, windows: Resident, *, shape: Shape, **geometry: Any) -> Laid:
    values = work.numbers(windows, kinds="f")
    (top, bottom), (left, right) = geometry["padding"]
    batch, height, width, channels = shape
    canvas = values.new_zeros((batch, top + height + bottom, left + width + right, channels))
    pixels = _unfolded(canvas, **geometry)
    for row, column in itertools.product(*map(range, geometry["window"])):
        pixels[:, :, :, row, column].add_(values[:, :, :, row, column])
    return Laid(canvas[:, top : top + height, left : left + width])


def _conv2d(work: Work, x: Resident, filters: Resident, **geometry: Any) -> Laid:
    """As a product. cuDNN may choose a transform that carries a NaN beyond its windows."""
    images = work.numbers(x, work.dtype, "f")
    weights = work.numbers(filters, work.dtype).flatten(0, 2)
    unfolded = math.prod(work.shape[1:3]) * len(weights)
    step = max(1, min(_UNFOLDED_ELEMENTS, work.step_multiply_adds // work.shape[3]) // unfolded)
    result = work.empty(work.shape, work.dtype)
    for start in range(0, len(images), step):
        rows = _windows_of(images[start : start + step], 0, **geometry).flatten(3)
        result[start : start + step] = rows @ weights
        work.pause()
    return Laid(result)


def _pool(combine: Callable[..., torch.Tensor], fill: float) -> Kernel:
    def kernel(work: Work, x: Resident, **geometry: Any) -> Laid:
        pooled = combine(_windows_of(work.numbers(x, kinds="f"), fill, **geometry), (3, 4))
        is_padded = any(map(any, geometry["padding"]))
        return Laid(pooled, None if is_padded else blocks.order_of(x.layout))

    return kernel


KERNELS: dict[str, Kernel] = {
    "nn.conv2d": _conv2d,
    "nn.log_softmax": _log_softmax,
    "nn.max_pool": _pool(torch.amax, -math.inf),
    "nn.overlap_add": _overlap_add,
    "nn.relu": _relu,
    "nn.sigmoid": _sigmoid,
    "nn.softmax": _softmax,
    "nn.sparse_softmax_cross_entropy": _cross_entropy,
    "nn.sum_pool": _pool(torch.sum, 0),
    "nn.windows": _windows,
}
