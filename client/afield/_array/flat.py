"""`x.flat`: a tensor's elements by their positions in C order, whatever its layout."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from afield._dispatch.arguments import integers
from afield._dispatch.late_bound import namespace

if TYPE_CHECKING:
    from afield._array.tensor import Tensor


def _compared(compare: Any) -> Any:
    return lambda flat, other: compare(flat.copy(), other)


def coordinates(positions: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """The index of flat positions. One out of range stays so, along the first axis."""
    index = []
    for length in shape[:0:-1]:
        positions, last = divmod(positions, max(length, 1))
        index.append(last)
    return (positions, *index[::-1])


def repeated(values: Any, like: Tensor, count: int) -> Tensor | None:
    """The values, flattened, and repeated or cut to that count. None if there are none."""
    flat = namespace.asarray(values, like.dtype, device=like.device).reshape(-1)
    if not flat.size:
        return None
    return flat if flat.size in (1, count) else namespace.tile(flat, -(-count // flat.size))[:count]


class Flat:
    """An iterator over a tensor's elements, which also reads and writes them by index."""

    def __init__(self, base: Tensor) -> None:
        self.base, self.index = base, 0

    @property
    def coords(self) -> tuple[int, ...]:
        return integers(coordinates(self.index, self.base.shape))

    def copy(self) -> Tensor:
        return self.base.flatten()

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Flat:
        return self

    def __next__(self) -> Tensor:
        if self.index >= len(self):
            raise StopIteration
        self.index += 1
        return self[self.index - 1]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.copy(), dtype)

    def __getitem__(self, key: Any) -> Tensor:
        return self._base()[coordinates(self._positions(key), self.base.shape)]

    def __setitem__(self, key: Any, values: Any) -> None:
        positions = self._positions(key)
        if np.ndim(positions):
            positions = positions.reshape(-1)
            if (values := repeated(values, self.base, positions.size)) is None:
                return
        self._base()[coordinates(positions, self.base.shape)] = values

    def _base(self) -> Tensor:
        return self.base if self.base.ndim else self.base[None]

    def _positions(self, key: Any) -> Any:
        if type(key) is tuple and len(key) == 1:
            (key,) = key
        if isinstance(key, int | np.integer):
            return range(len(self))[key]
        if key is Ellipsis or isinstance(key, slice):
            span = range(len(self))[slice(None) if key is Ellipsis else key]
            return namespace.arange(span.start, span.stop, span.step, device=self.base.device)
        if type(key) is tuple:
            raise IndexError("flat takes one index")
        positions = key if isinstance(key, namespace.Tensor) else np.asarray(key)
        if positions.dtype.kind == "b":
            return positions.reshape(-1).nonzero()[0]
        return positions.astype(int, casting="same_kind" if positions.size else "unsafe")

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(
        _compared, (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
    )
