"""Predicts the bytes of results whose size depends on values or strides, which no client sees."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from afield_core.op import Effect, Op
from afield_core.ops import by_name, counting, manipulation, views
from afield_core.spec import Array
from afield_service.backends.aliasing import ravels_in_place, reshapes_in_place
from afield_service.backends.resident import fetched, layout_of
from afield_service.worker.ops.definition import Definition


def _repeat_each(x: Array, repeats: Array, *, axis: int | None) -> float:
    return x.nbytes * float(repeats.mean()) if repeats.size else 0


def _bincount(x: Array, *weights: Array, minlength: int) -> float:
    return 8.0 * max(minlength, int(np.max(x, initial=0)))


def _histogram(*operands: Array, bins: object, **_: object) -> float:
    return 16.0 * bins if isinstance(bins, int) else 0


# The ops whose results can be far larger than the storage of their operands. It is no field of
# `Op`, since it asks about layouts on a device, which only a worker has.
_PREDICTORS: dict[Op, Callable[..., float]] = {
    views.RESHAPE: lambda x, *, shape: 0 if reshapes_in_place(x, shape) else x.nbytes,
    views.RAVEL: lambda x, *, order: 0 if ravels_in_place(x, order) else x.nbytes,
    manipulation.REPEAT_EACH: _repeat_each,
    counting.BINCOUNT: _bincount,
    counting.HISTOGRAM: _histogram,
}
_BY_NAME = {
    op: functools.partial(by_name.predict_bytes, name) for name, op in by_name.more_ops().items()
}


def predict_bytes(definition: Definition, operands: list[Any]) -> float:
    predict = _PREDICTORS.get(definition.op)
    if not (predict or definition.result_bytes):
        predict = _BY_NAME.get(definition.op)
    if predict is None:
        return 0
    on_host = layout_of if definition.op.effect is Effect.VIEW else fetched
    return predict(*map(on_host, operands), **definition.attributes)
