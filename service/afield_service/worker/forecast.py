"""What an op will allocate where only the worker can tell, from values or strides."""

from collections.abc import Callable
from typing import Any

import numpy as np

from afield_core.op import Effect, Op
from afield_core.ops import counting, manipulation, views
from afield_core.spec import Array, Shape
from afield_service.backends.resident import fetched, layout_of


def _reshape(x: Array, *, shape: Shape) -> float:
    try:
        np.reshape(x, shape, copy=False)
    except ValueError:
        return x.nbytes
    return 0


def _ravel(x: Array, *, order: str) -> float:
    is_contiguous = {"C": x.flags.c_contiguous, "F": x.flags.f_contiguous}.get(order, x.flags.forc)
    return 0 if is_contiguous else x.nbytes


def _repeat_each(x: Array, repeats: Array, *, axis: int | None) -> float:
    return x.nbytes * float(repeats.mean()) if repeats.size else 0


def _bincount(x: Array, *weights: Array, minlength: int) -> float:
    return 8.0 * max(minlength, int(np.max(x, initial=0)))


def _histogram(*operands: Array, bins: object, **_: object) -> float:
    return 16.0 * bins if isinstance(bins, int) else 0


# The ops whose results can be far larger than the storage of their operands.
_FORECASTS: dict[Op, Callable[..., float]] = {
    views.RESHAPE: _reshape,
    views.RAVEL: _ravel,
    manipulation.REPEAT_EACH: _repeat_each,
    counting.BINCOUNT: _bincount,
    counting.HISTOGRAM: _histogram,
}


def hidden_bytes(op: Op, operands: list[Any], attributes: dict[str, Any]) -> float:
    forecast = _FORECASTS.get(op)
    on_host = layout_of if op.effect is Effect.VIEW else fetched
    return forecast(*map(on_host, operands), **attributes) if forecast else 0
