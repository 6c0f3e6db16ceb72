"""Convolution and pooling, on images of shape (batch, height, width, channels).

`window`, `strides` and `dilations` are (down, across), and `padding` is ((top, bottom), (left,
right)). Every gradient is composed of `WINDOWS` and its transpose, `OVERLAP_ADD`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from afield_core.op import Labels, Op, Recorded, Spreading
from afield_core.ops.linalg.products import MATMUL
from afield_core.ops.rules.chain_rule import shared_among
from afield_core.ops.rules.inference import allocatable, require_floating, spec_of
from afield_core.ops.rules.spreading import whole
from afield_core.ops.rules.widening import laid_out, summing_dtype, total
from afield_core.spec import Array, Scalar, Shape, Spec

# A convolution unfolds about this many elements at once, so that they stay in cache.
_UNFOLDED_ELEMENTS = 1 << 18


def _places(
    shape: Shape, *, window: Shape, strides: Shape, dilations: Shape, padding: tuple[Shape, ...]
) -> Shape:
    """The batch, and how many windows fit down and across."""
    if len(shape) != 4:
        raise ValueError(f"a batch of images has four axes, not shape {shape}. Add one with None.")
    if min(*window, *strides, *dilations) < 1 or min(map(min, padding)) < 0:
        raise ValueError(
            f"the window {window}, strides {strides} and dilations {dilations} must be positive, "
            f"and the padding {padding} not negative"
        )
    counts = tuple(
        (length + before + after - (size - 1) * dilation - 1) // stride + 1
        for length, size, stride, dilation, (before, after) in zip(
            shape[1:3], window, strides, dilations, padding, strict=True
        )
    )
    if min(counts) < 1:
        raise ValueError(
            f"a window of {window} with dilations {dilations} does not fit in images of "
            f"{shape[1:3]} pixels. Pad them, and check data_format."
        )
    return (shape[0], *counts)


def _taps(shape: Shape, **geometry: Any) -> Iterator[tuple[tuple[Any, ...], tuple[slice, ...]]]:
    """For each pixel of the window: its index in the windows, and in the padded images."""
    counts = _places(shape, **geometry)[1:]
    for tap in itertools.product(*map(range, geometry["window"])):
        steps = zip(tap, geometry["dilations"], geometry["strides"], counts, strict=True)
        pixels = [slice(i * gap, i * gap + (n - 1) * step + 1, step) for i, gap, step, n in steps]
        yield (..., *tap, slice(None)), (slice(None), *pixels)


def _canvas(
    xp: Any, shape: Shape, dtype: Any, fill: float, padding: tuple[Shape, ...]
) -> tuple[Any, Any]:
    """Padded images that hold only `fill`, and a view of them without the padding."""
    (top, bottom), (left, right) = padding
    batch, height, width, channels = shape
    whole = (batch, top + height + bottom, left + width + right, channels)
    canvas = xp.full(whole, fill, dtype=dtype)
    return canvas, canvas[:, top : top + height, left : left + width]


def _padded(xp: Any, x: Array, fill: float, padding: tuple[Shape, ...]) -> Any:
    if not any(map(any, padding)):
        return x
    canvas, inside = _canvas(xp, x.shape, x.dtype, fill, padding)
    inside[...] = x
    return canvas


def _batch_labels(*operands: Spec | Scalar, **_: Any) -> Labels:
    images, *others = map(whole, operands)
    return Labels([("image", *images[1:]), *others], ("image",))


_BY_IMAGE = Spreading(_batch_labels)


def _infer_windows(x: Spec, *, fill: float, **geometry: Any) -> Spec:
    return allocatable((*_places(x.shape, **geometry), *geometry["window"], x.shape[3]), x.dtype)


def _windows(xp: Any, x: Array, *, fill: float, **geometry: Any) -> Any:
    """Of shape (batch, down, across, window height, window width, channels)."""
    (down, across), (row_gap, column_gap) = geometry["strides"], geometry["dilations"]
    height, width = geometry["window"]
    reach = ((height - 1) * row_gap + 1, (width - 1) * column_gap + 1)
    padded = _padded(xp, x, fill, geometry["padding"])
    every = xp.lib.stride_tricks.sliding_window_view(padded, reach, axis=(1, 2))
    chosen = every[:, ::down, ::across, :, ::row_gap, ::column_gap]
    return xp.copy(xp.moveaxis(chosen, 3, 5), order="C")


def _infer_overlap_add(windows: Spec, *, shape: Shape, **geometry: Any) -> Spec:
    images = allocatable(shape, windows.dtype)
    if windows.shape != _infer_windows(images, fill=0, **geometry).shape:
        raise ValueError(f"windows of shape {windows.shape} do not cover images of shape {shape}")
    return images


def _overlap_add(xp: Any, windows: Array, *, shape: Shape, **geometry: Any) -> Any:
    dtype = summing_dtype(windows.dtype, math.prod(geometry["window"]))
    canvas, inside = _canvas(xp, shape, dtype, 0, geometry["padding"])
    for tap, pixels in _taps(shape, **geometry):
        canvas[pixels] += windows[tap]
    return xp.ascontiguousarray(inside, windows.dtype)


def _windows_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    geometry = {key: value for key, value in at.attributes.items() if key != "fill"}
    return at.issue(OVERLAP_ADD, g, shape=at.shape(0), **geometry)


def _overlap_add_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    geometry = {key: value for key, value in at.attributes.items() if key != "shape"}
    return at.issue(WINDOWS, g, fill=0, **geometry)


WINDOWS = Op(
    "nn.windows",
    _infer_windows,
    _windows,
    gradient=_windows_gradient,
    cost=2.0,
    spreading=_BY_IMAGE,
)
OVERLAP_ADD = Op(
    "nn.overlap_add",
    _infer_overlap_add,
    _overlap_add,
    gradient=_overlap_add_gradient,
    cost=3.0,
    spreading=Spreading(_batch_labels, "overlap_add"),
)


def _infer_conv2d(first: Spec | Scalar, second: Spec | Scalar, **geometry: Any) -> Spec:
    x, filters = spec_of(first), spec_of(second)
    places = _places(x.shape, **geometry)
    if filters.shape[:-1] != (*geometry["window"], x.shape[3]):
        raise ValueError(
            f"images of {x.shape[3]} channels need filters of shape (height, width, {x.shape[3]}, "
            f"filters), not {filters.shape}. Check data_format."
        )
    return allocatable((*places, filters.shape[3]), np.promote_types(x.dtype, filters.dtype))


def _conv2d(xp: Any, x: Array, filters: Array, **geometry: Any) -> Any:
    batch, down, across = _places(x.shape, **geometry)
    depth, count = math.prod(filters.shape[:3]), filters.shape[3]
    result = xp.empty((batch, down, across, count), dtype=xp.result_type(x.dtype, filters.dtype))
    weights = xp.reshape(filters, (depth, count))
    step = 1 + _UNFOLDED_ELEMENTS // (1 + down * across * depth)
    for start in range(0, batch, step):
        windows = _windows(xp, x[start : start + step], fill=0, **geometry)
        rows = xp.reshape(windows, (len(windows) * down * across, depth))
        result[start : start + step] = xp.reshape(rows @ weights, (*windows.shape[:3], count))
    return result


def _conv2d_ns(x: Spec, filters: Spec, **geometry: Any) -> float:
    result, depth = _infer_conv2d(x, filters, **geometry), math.prod(filters.shape[:3])
    rows = Spec((math.prod(result.shape[:3]), depth), x.dtype)
    weights = Spec((depth, filters.shape[3]), filters.dtype)
    return 2.0 * rows.size + MATMUL.estimate_ns((rows, weights), {}, result)


def _conv2d_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    if index == 0:
        windows = xp.tensordot(g, at.operand(1), axes=((3,), (3,)))
        return at.issue(OVERLAP_ADD, windows, shape=at.shape(0), **at.attributes)
    windows = at.issue(WINDOWS, at.operand(0), fill=0, **at.attributes)
    depth, places = math.prod(windows.shape[3:]), math.prod(g.shape[:3])
    g = laid_out(g, places, (depth, g.shape[3]))
    product = xp.reshape(windows, (places, depth)).mT @ xp.reshape(g, (places, g.shape[3]))
    return xp.reshape(product, at.shape(1))


CONV2D = Op(
    "nn.conv2d",
    _infer_conv2d,
    _conv2d,
    gradient=_conv2d_gradient,
    cost=_conv2d_ns,
    spreading=_BY_IMAGE,
)


def _folded(xp: Any, x: Array, into: Any, fill: float, dtype: Any, **geometry: Any) -> Any:
    """The pixels of each window, combined by a ufunc."""
    padded = _padded(xp, x, fill, geometry["padding"])
    first, *others = (padded[pixels] for _, pixels in _taps(x.shape, **geometry))
    return functools.reduce(lambda a, b: into(a, b, out=a), others, first.astype(dtype))


def _max_pool(xp: Any, x: Array, **geometry: Any) -> Any:
    return _folded(xp, x, xp.maximum, -math.inf, x.dtype, **geometry)


def _avg_pool(xp: Any, x: Array, **geometry: Any) -> Any:
    taps = math.prod(geometry["window"])
    dtype = summing_dtype(x.dtype, taps)
    pixels: Any = taps
    if any(map(any, geometry["padding"])):
        pixels = _folded(xp, xp.ones((1, *x.shape[1:3], 1), dtype), xp.add, 0, dtype, **geometry)
    means = _folded(xp, x, xp.add, 0, dtype, **geometry)
    means /= pixels
    if not (is_finite := xp.isfinite(means)).all():
        # A sum may overflow where the mean does not.
        unit = 2.0 ** taps.bit_length()
        smaller = _folded(xp, x.astype(dtype) / unit, xp.add, 0, dtype, **geometry)
        xp.copyto(means, smaller / pixels * unit, where=~is_finite)
    return means.astype(x.dtype, copy=False)


def _pool(name: str, kernel: Callable[..., Any], share: Callable[..., Any]) -> Op:
    """`share` gives the gradient of the windows, from that of the result with axes for them."""

    def infer(operand: Spec | Scalar, **geometry: Any) -> Spec:
        x = spec_of(operand)
        require_floating("pooling", x)
        places = _places(x.shape, **geometry)
        window, padding = geometry["window"], geometry["padding"]
        if any(max(pair) >= size for pair, size in zip(padding, window, strict=True)):
            raise ValueError(f"with padding {padding}, a window of {window} could hold no pixel")
        return Spec((*places, x.shape[3]), x.dtype)

    def gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
        windows = share(xp, at, xp.expand_dims(g, (3, 4)))
        return at.issue(OVERLAP_ADD, windows, shape=at.shape(0), **at.attributes)

    def total_ns(x: Spec, **geometry: Any) -> float:
        return 2.0 * _infer_windows(x, fill=0, **geometry).size

    return Op(name, infer, kernel, gradient=gradient, cost=total_ns, spreading=_BY_IMAGE)


def _to_the_largest(xp: Any, at: Recorded, g: Any) -> Any:
    # The padding must not tie, even with pixels at minus infinity.
    windows = at.issue(WINDOWS, at.operand(0), fill=math.nan, **at.attributes)
    return shared_among(xp, windows == xp.expand_dims(at.result(), (3, 4)), g, (3, 4))


def _to_all(xp: Any, at: Recorded, g: Any) -> Any:
    if any(map(any, at.attributes["padding"])):
        image = xp.ones((1, *at.shape(0)[1:3], 1), g.dtype, device=g.device)
        g = g / total(xp, at.issue(WINDOWS, image, fill=0, **at.attributes), (3, 4))
    else:
        g = g / math.prod(at.attributes["window"])
    return xp.broadcast_to(g, (*g.shape[:3], *at.attributes["window"], g.shape[5]))


MAX_POOL = _pool("nn.max_pool", _max_pool, _to_the_largest)
AVG_POOL = _pool("nn.avg_pool", _avg_pool, _to_all)
