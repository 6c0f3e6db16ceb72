"""Layers for batches of images.

`data_format` is "NHWC" (batch, height, width, channels) or "NCHW". Windows, strides and dilations
are one number, or a pair for down and across. `padding` is "valid" for none, "same" for one result
per stride, a number, a pair for down and across, or `((top, bottom), (left, right))`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from afield import _standard as xp
from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply
from afield._dispatch.arguments import Integers, integers
from afield_core.ops.nn import images as ops
from afield_core.spec import Shape

Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]


def bias_add(x: Operand, bias: Operand, data_format: str = "NHWC") -> Tensor:
    """Adds a number for each channel, which is the last axis in NHWC and the second in NCHW."""
    x = xp.asarray(x)
    bias = bias if isinstance(bias, Tensor) else xp.asarray(bias, device=x.device)
    axis = 1 if _has_channels_first(data_format) else x.ndim - 1
    if not 0 <= axis < x.ndim or bias.shape != (x.shape[axis],):
        raise ValueError(
            f"a bias of shape {bias.shape} does not give one number for each channel of shape "
            f"{x.shape} in {data_format}. Check data_format."
        )
    later = x.ndim - 1 - axis
    return x + (xp.reshape(bias, bias.shape + (1,) * later) if later else bias)


def conv2d(
    x: Operand,
    filters: Operand,
    strides: Integers = 1,
    padding: Padding = "valid",
    data_format: str = "NHWC",
    dilations: Integers = 1,
) -> Tensor:
    """Correlates with `filters` of shape (height, width, channels, filters), in either format."""
    x = _channels_last(x, data_format)
    filters = filters if isinstance(filters, Tensor) else xp.asarray(filters, device=x.device)
    if filters.ndim != 4:
        raise ValueError(f"filters are (height, width, channels, filters), not {filters.shape}")
    geometry = _geometry(x, filters.shape[:2], strides, padding, dilations)
    return _in_format(apply(ops.CONV2D, x, filters, **geometry), data_format)


def max_pool2d(
    x: Operand,
    window: Integers,
    strides: Integers | None = None,
    padding: Padding = "valid",
    data_format: str = "NHWC",
) -> Tensor:
    """The largest pixel in each window. By default the windows lie side by side."""
    x = _channels_last(x, data_format)
    return _in_format(apply(ops.MAX_POOL, x, **_geometry(x, window, strides, padding)), data_format)


def avg_pool2d(
    x: Operand,
    window: Integers,
    strides: Integers | None = None,
    padding: Padding = "valid",
    data_format: str = "NHWC",
) -> Tensor:
    """The mean of the pixels in each window. Padding does not count."""
    x = _channels_last(x, data_format)
    return _in_format(apply(ops.AVG_POOL, x, **_geometry(x, window, strides, padding)), data_format)


def _has_channels_first(data_format: str) -> bool:
    name = str(data_format).strip().upper()
    if name not in ("NHWC", "NCHW"):
        raise ValueError(f'data_format is "NHWC" or "NCHW", not {data_format!r}')
    return name == "NCHW"


def _channels_last(x: Operand, data_format: str) -> Tensor:
    x = xp.asarray(x)
    if x.ndim != 4:
        raise ValueError(
            f"a batch of images has the four axes {data_format}, not shape {x.shape}. "
            "Index with None to add the batch or the channels."
        )
    return xp.moveaxis(x, 1, 3) if _has_channels_first(data_format) else x


def _in_format(x: Tensor, data_format: str) -> Tensor:
    return xp.moveaxis(x, 3, 1) if _has_channels_first(data_format) else x


def _pair(name: str, value: Any, least: int) -> Shape:
    given = integers(value)
    if len(given) not in (1, 2) or min(given) < least:
        raise ValueError(f"{name} must be one or two whole numbers from {least} up, not {value!r}")
    return given[0], given[-1]


def _geometry(
    x: Tensor, window: Integers, strides: Integers | None, padding: Any, dilations: Integers = 1
) -> dict[str, Any]:
    sizes, gaps = _pair("the window", window, 1), _pair("dilations", dilations, 1)
    steps = sizes if strides is None else _pair("strides", strides, 1)
    name = padding.strip().lower() if isinstance(padding, str) else None
    if name == "same":
        sides = list(map(_same, x.shape[1:3], sizes, steps, gaps))
    elif name == "valid":
        sides = [(0, 0)] * 2
    elif name is not None:
        raise ValueError(f'padding is "valid", "same" or numbers, not {padding!r}')
    else:
        is_by_axis = isinstance(padding, Sequence) and len(padding) == 2
        by_axis = padding if is_by_axis else _pair("padding", padding, 0)
        sides = [_pair("padding", each, 0) for each in by_axis]
    return {"window": sizes, "strides": steps, "dilations": gaps, "padding": tuple(sides)}


def _same(length: int, size: int, step: int, gap: int) -> Shape:
    """An odd pixel goes at the end."""
    last_start = (length - 1) // step * step
    missing = max(last_start + (size - 1) * gap + 1 - length, 0)
    return missing // 2, missing - missing // 2
