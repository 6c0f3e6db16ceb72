"""What every format gives: an array that is yet to be read, and the tasks that read it."""

import abc
import difflib
import functools
import math
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from afield_core import blocks
from afield_core.dtypes import DType, canonical
from afield_core.failure import key_error
from afield_core.spec import Array, Shape
from afield_service.worker.processes.conveyor import (
    SLOT_BYTES,
    Box,
    Conveyor,
    Order,
    Span,
    part_of,
    shape_of,
)
from afield_service.worker.stateful_ops.data.stores.file import File

# Tasks run side by side. One either fills its part of the result, or gives the next rows.
Task: TypeAlias = Callable[[], Array | None]
# What `af.describe` tells, by name. A file's only array may have none, and a column only a place.
Contents: TypeAlias = dict[str | int | None, tuple[Shape, DType]]
Fill: TypeAlias = Callable[[Box, Array], object]


class Wanted(NamedTuple):
    """What a user has asked of a file, apart from its rows."""

    name: str | None
    columns: Sequence[str | int] | None
    dtype: DType | None


@dataclass
class Outlet:
    """Takes one file's values to their place in the result. Any thread may use it."""

    conveyor: Conveyor
    dtype: DType
    order: Order
    # From a row of the file to one of the result.
    shift: int
    # A table's one column, as a vector, has fewer axes than its boxes.
    ndim: int
    # Many tasks may wait for a server, but only so many should parse.
    cores: threading.Semaphore

    def fill(self, box: Box, dtype: DType, read: Fill, order: Order = "C") -> None:
        """`read` fills an array of that dtype and order, which is the slot itself if it can be."""
        shape = shape_of(box)
        if dtype == self.dtype and math.prod(shape) * dtype.itemsize <= self.conveyor.slot_bytes:
            with self.conveyor.giving(self._moved(box), dtype, order) as slot:
                read(box, slot)
        else:
            read(box, values := np.empty(shape, dtype, order))
            self.put(box, values, order)

    def put(self, box: Box, values: Array, order: Order = "C") -> None:
        for part in blocks.cut(values.shape, SLOT_BYTES // self.dtype.itemsize):
            inner = tuple(shifted(p, b.start) for p, b in zip(part, box, strict=True))
            with self.conveyor.giving(self._moved(inner), self.dtype, order) as slot:
                np.copyto(slot, part_of(values, part).reshape(slot.shape), "unsafe")

    def direct(self, file: File, start: int, shape: Shape, dtype: DType, rows: range) -> list[Task]:
        """For an array that lies at `start` in C order: a task that needs no slot, if one can do.

        There is nothing to parse, and the copy through a slot would add half to the time.
        """
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        is_same = dtype == self.dtype and self.order == "C" and not file.is_remote
        if not is_same or len(rows) * row_bytes <= SLOT_BYTES:
            return []
        moved = shifted(slice(rows.start, rows.stop), self.shift)
        span = Span(moved, file.location, file.version, start + rows.start * row_bytes)
        return [functools.partial(self.conveyor.ask, span)]

    def _moved(self, box: Box) -> Box:
        return (shifted(box[0], self.shift), *box[1 : self.ndim]) if box else box


def shifted(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


class Stored(abc.ABC):
    """An array in a file, or some of a table's columns."""

    shape: Shape
    dtype: DType
    # How the result is best laid out.
    order: Order = "C"
    # The names of a table's columns, if it has any.
    columns: Sequence[str] | None = None
    # Where it has none, the places in the file of those that are not empty.
    fields: Sequence[int] | None = None
    is_table = False
    # Whether its tasks give rows, and fill nothing. Until `count`, it then has a shape of no rows.
    gives_rows = False
    # What `count` has found out, as plain values, so that other workers need not.
    marks: Any = None
    # What the user should know of the reading.
    remark = ""

    def __init__(self, file: File) -> None:
        self.label, self.version, self.has_changed = file.label, file.version, file.has_changed

    @property
    def chunk_bytes(self) -> int:
        """The least that its library decodes at once."""
        return 0

    def count(self, most: int | None, threads: int) -> None:  # noqa: B027
        """Find the number of rows, or that there are `most` at least."""

    @abc.abstractmethod
    def tasks(self, rows: range, outlet: Outlet) -> Iterable[Task]:
        """There is at least one element. A 0-d array has one row."""


class Chunked(Stored):
    """An array that is stored in chunks, of which a library reads any box."""

    chunks: Shape
    # The library's, which may be packed.
    stored_dtype: DType
    unpack: Callable[[Array], Array] | None = None

    @abc.abstractmethod
    def read(self, box: Box, out: Array) -> None: ...

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.stored_dtype.itemsize

    def tasks(self, rows: range, outlet: Outlet) -> Iterable[Task]:
        def unpacked(box: Box) -> None:
            assert self.unpack
            self.read(box, values := np.empty(shape_of(box), self.stored_dtype))
            outlet.put(box, self.unpack(values))

        itemsize = max(self.stored_dtype.itemsize, outlet.dtype.itemsize)
        for box in boxes(box_of(self.shape, rows), self.chunks, SLOT_BYTES // itemsize):
            plain = functools.partial(outlet.fill, box, self.stored_dtype, self.read)
            yield functools.partial(unpacked, box) if self.unpack else plain


def box_of(shape: Shape, rows: range) -> Box:
    return (slice(rows.start, rows.stop), *(slice(0, n) for n in shape[1:])) if shape else ()


def boxes(whole: Box, chunks: Shape, most: int) -> Iterator[Box]:
    """Parts of `whole` that share no chunk, each of up to `most` elements or else of one chunk."""
    firsts = [span.start // n for span, n in zip(whole, chunks, strict=True)]
    grid = [
        -(-span.stop // n) - first for span, n, first in zip(whole, chunks, firsts, strict=True)
    ]
    for block in blocks.cut(tuple(grid), max(1, most // math.prod(chunks))):
        yield tuple(
            slice(max((first + b.start) * n, span.start), min((first + b.stop) * n, span.stop))
            for b, span, n, first in zip(block, whole, chunks, firsts, strict=True)
        )


def flat_span(box: Box, shape: Shape) -> range:
    """From the first element of a box to its last, as C order counts them."""
    first = last = 0
    for span, length in zip(box, shape, strict=True):
        first, last = first * length + span.start, last * length + span.stop - 1
    return range(first, last + 1)


def holdable(dtype: DType, label: str) -> DType:
    try:
        return canonical(dtype)
    except TypeError as error:
        raise TypeError(f"cannot read {label}: {error}") from None


def only_name(names: Collection[str], label: str, noun: str = "array") -> str:
    if len(names) != 1:
        advice = f" Choose one with `name`: {list(names)!r:.1000}" if names else ""
        raise ValueError(f"{label} holds {len(names)} {noun}s.{advice}")
    return next(iter(names))


def no_such(noun: str, name: object, names: Iterable[object], label: str) -> KeyError:
    near = difflib.get_close_matches(str(name), list(map(str, names)), n=5, cutoff=0)
    return key_error(f"{label} has no {noun} {name!r:.200}. The nearest names are {near}.")
