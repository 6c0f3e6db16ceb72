"""Spares the round trips of a program that reads a tensor's elements one by one.

An element or a row knows its *origin*: the tensor that it was taken from, the index, and that
tensor's own origin. After a few reads of a tensor's parts it is read whole, and the copy serves
until its next write.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from afield._dispatch.recording import is_unchanged
from afield._runtime import ambient_state
from afield._runtime.waiting import next_id
from afield_core.op import Op
from afield_core.spec import Array

if TYPE_CHECKING:
    from afield._array.tensor import Tensor

# A round trip takes about as long as moving this much, so a copy is made once it would have paid.
BYTES_A_READ = 2**16
# The origin of a tensor whose parts must not be looked up in it.
NEVER = False
_FREE_READS = 2
_MOST_BYTES = 2**22
_MOST_COPIES = 16


@dataclass
class _Copy:
    """The reads of a tensor's parts since some time, and then its values."""

    since: int
    reads: int = 0
    values: Array | None = None


# By the tensor's id. Threads share it with no lock: a lost entry only costs a read.
_copies: dict[int, _Copy] = {}


def look_up(x: Tensor) -> Array | None:
    """Its values in a new array, or None if they have to be read."""
    if ambient_state.current.get().trace or (values := _known(x)) is None:
        return None
    # A cancel or a loss raises here as in a read.
    x._placed.stream.prepare()
    return np.array(values)


def numbers(x: Tensor) -> Iterator[Any]:
    """A vector's elements as NumPy's scalars, or as tensors once the loop has written to it."""
    start, since, count = 0, next_id(), _MOST_BYTES // x.itemsize
    while start < len(x) and is_unchanged(x, since):
        for value in (x if len(x) <= count else x[start : start + count]).numpy():
            if not is_unchanged(x, since):
                break
            start += 1
            yield value
    yield from map(x.__getitem__, range(start, len(x)))


def keep(part: Tensor, whole: Tensor, index: int) -> Tensor:
    """For the parts of a small tensor that may outlive it, as in `list(x * 2)`."""
    part._origin = whole, index, whole._origin
    return part


def _known(x: Any) -> Any:
    origin = getattr(x, "_origin", x)
    if origin is None or origin is NEVER or (origin is not x and not is_unchanged(x, x._id)):
        return None
    if type(origin) is not tuple:
        return origin
    if type(origin[0]) is not Op:
        return _selected(origin, x._id)
    comparison, *sides = origin
    values = list(map(_known, sides))
    return None if any(each is None for each in values) else comparison.kernel(np, *values)


def _selected(origin: tuple[Any, Any, Any], taken_at: int) -> Any:
    source, key, further = origin
    values = _selected(further, taken_at) if further else None
    if values is None:
        values = _copy_of(source() if type(source) is weakref.ref else source, taken_at)
    return None if values is None else values[key]


def _copy_of(whole: Tensor | None, taken_at: int) -> Array | None:
    if whole is None or whole._origin is NEVER:
        return None
    if whole.nbytes > _MOST_BYTES or not is_unchanged(whole, taken_at):
        return None
    copy = _copies.get(whole._id)
    if copy is None or not is_unchanged(whole, copy.since):
        if len(_copies) >= _MOST_COPIES:
            _copies.clear()
        copy = _copies[whole._id] = _Copy(next_id())
    copy.reads += 1
    if copy.values is None and copy.reads > _FREE_READS + whole.nbytes // BYTES_A_READ:
        copy.values = whole.numpy()
    # Another thread may have written while it was read.
    return copy.values if is_unchanged(whole, taken_at) else None
