"""`mgrid`, `ogrid`, `r_` and `c_`, which make arrays from what stands between square brackets."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from afield import _standard as xp
from afield._beyond import shapes
from afield._dispatch.arguments import number
from afield._numpy import on_client
from afield._numpy.on_client import TENSOR, survey


class Grid:
    """One of the four. A range of numbers is worked out on the client, and the rest on a worker."""

    def __init__(self, name: str, makes_tensors: Callable[[], bool]) -> None:
        self._name, self._makes_tensors = name, makes_tensors
        self.__doc__ = getattr(np, name).__doc__

    def __getitem__(self, key: Any) -> Any:
        own = getattr(np, self._name)
        parts = tuple(map(_with_plain_bounds, key if type(key) is tuple else (key,)))
        if self._name == "mgrid" and len(parts) > 1 and self._makes_tensors():
            return xp.stack(xp.broadcast_arrays(*on_client.uploaded(np.ogrid[parts])))
        if self._name.endswith("grid") or not (found := survey(parts)) & TENSOR:
            made = own[parts if type(key) is tuple else parts[0]]
            return on_client.uploaded(made) if self._makes_tensors() else made
        if found != TENSOR or str in map(type, parts):
            return on_client.call(functools.wraps(own.__getitem__)(lambda x: own[x]), [parts], {})
        arrays = [np.r_[x] if type(x) is slice else x for x in parts]
        arrays = [x if type(x) in (int, float, complex) else xp.asarray(x) for x in arrays]
        dtype = xp.result_type(*arrays)
        arrays = [shapes.atleast_1d(xp.asarray(x, dtype)) for x in arrays]
        if self._name == "r_":
            return xp.concat(arrays)
        return xp.concat([x[:, None] if x.ndim == 1 else x for x in arrays], -1)


def _with_plain_bounds(part: Any) -> Any:
    if type(part) is not slice:
        return part
    bounds = part.start, part.stop, part.step
    return slice(*on_client.replaced(bounds, lambda x: x.dtype.type(number(x))))


def grids(makes_tensors: Callable[[], bool]) -> dict[str, Grid]:
    return {name: Grid(name, makes_tensors) for name in ("c_", "mgrid", "ogrid", "r_")}
