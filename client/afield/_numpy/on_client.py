"""Decides which calls are left to NumPy on the client, and makes them on downloads."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from afield._dispatch import transfer
from afield._dispatch.handle import Handle
from afield_core.dtypes import NAME_OF

# What `survey` finds. FOREIGN is data that NumPy treats in a way that no tensor can follow: other
# dtypes, masked arrays, matrices, pandas' and xarray's objects, and Python functions.
TENSOR, FOREIGN = 1, 2
_NESTING = (list, tuple, deque)


class _Look(enum.IntEnum):
    """What has to be looked at in a value of some type."""

    INSIDE = 4
    DTYPE = 8
    BYTE_ORDER = 16


class _Kinds(dict[type, int]):
    """A cache of what the values of a type count as."""

    def __missing__(self, kind: type) -> int:
        found = 0
        if issubclass(kind, Handle):
            found = TENSOR
        elif issubclass(kind, _NESTING):
            found = _Look.INSIDE.value
        elif kind in (np.ndarray, np.memmap) or kind.__name__ == "LocalTensor":
            found = _Look.DTYPE.value
        elif issubclass(kind, str | np.dtype):
            found = _Look.BYTE_ORDER.value
        elif issubclass(kind, np.generic):
            found = (
                0
                if issubclass(kind, np.bool | np.number) and np.dtype(kind) in NAME_OF
                else FOREIGN
            )
        elif not issubclass(kind, type) and {"__array_ufunc__", "__call__"} & set(dir(kind)):
            found = FOREIGN
        self[kind] = found
        return found


_kinds = _Kinds()


def survey(values: Iterable[Any]) -> int:
    """TENSOR and FOREIGN, as bits, for what is among the values at any depth of lists."""
    found = 0
    for value in values:
        kind = _kinds[type(value)]
        if kind <= FOREIGN:
            found |= kind
        elif kind == _Look.INSIDE:
            # One pass over the types keeps a long list of plain numbers cheap.
            if any(map(_kinds.__getitem__, set(map(type, value)))):
                found |= survey(value)
        elif value.dtype not in NAME_OF if kind == _Look.DTYPE else _is_swapped(value):
            found |= FOREIGN
    return found


def _is_swapped(dtype: str | np.dtype[Any]) -> bool:
    """A tensor would take such a dtype for the native one, and so give other bytes."""
    return dtype.startswith(">") if isinstance(dtype, str) else not dtype.isnative


def replaced(nested: Any, replace: Callable[[Any], Any], kind: type = Handle) -> Any:
    """With a replacement for each value of that kind, at any depth of lists."""
    if issubclass(type(nested), kind):
        return replace(nested)
    if type(nested) in _NESTING and any(map(_kinds.__getitem__, set(map(type, nested)))):
        return type(nested)(replaced(part, replace, kind) for part in nested)
    return nested


def uploaded(result: Any) -> Any:
    """With a tensor for each plain array that one can hold."""

    def upload(array: Any) -> Any:
        is_plain = type(array) is np.ndarray and array.dtype in NAME_OF
        return transfer.upload(array, None) if is_plain else array

    return replaced(result, upload, np.ndarray)


def call(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    written: Sequence[Any] | None = (),
) -> Any:
    """The tensors among `written` get back what the function writes to their downloads.

    With None, as for a user's own Python, all do whose downloads it has changed.
    """
    tensors: dict[int, Any] = {}
    downloads: dict[int, Any] = {}

    def download(x: Handle) -> Any:
        if id(x) not in downloads:
            values = x._download_implicitly(f"numpy.{function.__name__}")
            tensors[id(x)], downloads[id(x)] = x, values[()] if x._placed.is_scalar else values
        return downloads[id(x)]

    args, named = replaced(tuple(args), download), replaced([*kwargs.values()], download)
    before = {key: values.tobytes() for key, values in downloads.items() if written is None}
    # A tensor in some other container would bring the call straight back here.
    plain = function if downloads else getattr(function, "__wrapped__", function)
    result = plain(*args, **dict(zip(kwargs, named, strict=True)))
    changed = [key for key, old in before.items() if downloads[key].tobytes() != old]
    targets = {}
    for key in downloads.keys() & {*changed, *map(id, written or ())}:
        tensors[key][...] = values = downloads.pop(key)
        targets[id(values)] = tensors[key]

    def finished(array: Any) -> Any:
        # A write through a view of a download would be lost.
        viewed = () if array.base is None else downloads.values()
        if any(np.may_share_memory(array, each) for each in viewed):
            array.setflags(write=False)
        return targets.get(id(array), array)

    return replaced(result, finished, np.ndarray)
