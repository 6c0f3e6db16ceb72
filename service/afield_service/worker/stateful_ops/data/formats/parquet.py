"""Parquet, through pyarrow. The result is in Fortran order, as the file's columns are."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from afield_core.dtypes import DType
from afield_service.worker.processes.conveyor import SLOT_BYTES
from afield_service.worker.stateful_ops.data.formats import stored, tables
from afield_service.worker.stateful_ops.data.formats.stored import Contents, Outlet, Task, Wanted
from afield_service.worker.stateful_ops.data.formats.tables import OddValueError
from afield_service.worker.stateful_ops.data.stores.file import Cursor, File
from afield_service.worker.stateful_ops.data.stores.roots import Roots

# Where pandas stores an index that has no name. It is no column to its users.
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_BATCH_ROWS = SLOT_BYTES // 8
_BUFFER_BYTES = 2**20
# A task fetches up to this much at once, and a longer column as it goes.
_HELD_BYTES = 3 * SLOT_BYTES


def _dtype_of(kind: Any) -> DType | None:
    """That of a numeric column."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return tables.FLOAT64
    if pa.types.is_boolean(kind):
        return np.dtype(bool)
    if pa.types.is_floating(kind) or pa.types.is_integer(kind):
        return np.dtype(re.sub("halffloat|float|double", f"float{kind.bit_width}", str(kind)))
    return None


def _fields(table: Any) -> list[Any]:
    return [field for field in table.schema_arrow if not _PANDAS_INDEX.fullmatch(field.name)]


class _Table(stored.Stored):
    """Some of a file's columns. A task reads a few of them in one row group."""

    order, is_table = "F", True

    def __init__(self, file: File, wanted: Wanted) -> None:
        super().__init__(file)
        self._file, self._asked = file, wanted.dtype
        table = pq.ParquetFile(Cursor(file))
        self._metadata, fields = table.metadata, _fields(table)
        self._names = [field.name for field in fields]
        self._places = tables.chosen(self._names, wanted, file.label)
        self.columns = [self._names[place] for place in self._places]
        self._leaves = {table.schema.column(n).path: n for n in range(self._metadata.num_columns)}
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        self._groups = [(group, group.num_rows) for group in groups]
        self.shape = sum(rows for _, rows in self._groups), len(self._places)
        dtypes = [_dtype_of(fields[place].type) for place in self._places]
        for place, dtype in zip(self._places, dtypes, strict=True):
            if dtype is None:
                raise self._not_numeric(place, fields[place].type)
        are_floats = dtypes and all(dtype is not None and dtype.kind == "f" for dtype in dtypes)
        self.dtype = np.result_type(*dtypes) if are_floats else tables.FLOAT64

    def _reader(self, cursor: Cursor) -> Any:
        return pq.ParquetFile(
            cursor,
            metadata=self._metadata,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )

    def _not_numeric(self, place: int, kind: Any) -> ValueError:
        """Of texts in the first rows, it shows one that does not even look like a number."""
        name, row, value = self._names[place], 0, None
        for batch in self._reader(Cursor(self._file)).iter_batches(2**16, columns=[name]):
            column = batch.column(0)
            if column.null_count == len(column):
                row += len(column)
                continue
            at = int(np.argmax(column.is_valid().to_numpy(zero_copy_only=False)))
            try:
                tables.cast(column.cast(pa.string()), pa.float64(), "")
            except OddValueError as odd:
                at = odd.place
            except pa.ArrowException:
                pass
            row += at
            # Python has no type for some of Arrow's values.
            with contextlib.suppress(ValueError, OverflowError):
                value = column[at].as_py()
            break
        error = OddValueError(row, f"{tables.NOT_NUMERIC}, but {kind!s:.80}")
        text = repr(value) if isinstance(value, str | bytes) else str(value)
        return tables.refusal(self.label, self._names, place, error, text, f"in row {row}")

    def tasks(self, rows: range, outlet: Outlet) -> Iterator[Task]:
        first = 0
        for index, (_, length) in enumerate(self._groups):
            wanted = range(max(first, rows.start), min(first + length, rows.stop))
            width = max(1, _BATCH_ROWS // max(length, 1))
            for left in range(0, self.shape[1], width) if wanted else ():
                columns = slice(left, min(left + width, self.shape[1]))
                yield functools.partial(self._read, index, first, wanted, columns, outlet)
            first += length

    def _read(self, group: int, row: int, wanted: range, columns: slice, outlet: Outlet) -> None:
        """`row` is the group's first."""
        places = self._places[columns]
        names = list(dict.fromkeys(self._names[place] for place in places))
        cursor, spans = Cursor(self._file), [self._span(group, name) for name in names]
        if len(spans) == 1 and len(spans[0]) > _HELD_BYTES:
            cursor.expect(spans.pop(), 2)
        with self._file.holding(spans), outlet.cores if spans else contextlib.nullcontext():
            reader = self._reader(cursor)
            for batch in reader.iter_batches(_BATCH_ROWS, [group], names, use_threads=False):
                start, stop = max(row, wanted.start), min(row + len(batch), wanted.stop)
                if start < stop:
                    box = slice(start, stop), columns
                    copy = functools.partial(self._copy, batch[start - row : stop - row], places)
                    outlet.fill(box, outlet.dtype, copy, "F")
                if (row := row + len(batch)) >= wanted.stop:
                    return
        raise ValueError(f"{self.label} is damaged: it has fewer rows than its footer says")

    def _copy(self, batch: Any, places: list[int], box: Any, out: Any) -> None:
        for place, target in zip(places, out.reshape(len(batch), -1, order="F").T, strict=True):
            name = self._names[place]
            # Columns of one name are all read.
            column = batch.column(
                batch.schema.get_all_field_indices(name)[self._names[:place].count(name)]
            )
            try:
                target[:] = tables.as_numbers(column, self._asked)
            except OddValueError as odd:
                value, where = str(column[odd.place].as_py()), f"in row {box[0].start + odd.place}"
                raise tables.refusal(self.label, self._names, place, odd, value, where) from None

    def _span(self, group: int, name: str) -> range:
        if not self._file.is_remote:
            return range(0)
        chunk = self._groups[group][0].column(self._leaves[name])
        start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
        return range(start, start + chunk.total_compressed_size)


def describe(file: File, _: Roots) -> Contents:
    table = pq.ParquetFile(Cursor(file))
    dtypes = {field.name: _dtype_of(field.type) for field in _fields(table)}
    rows = sum(table.metadata.row_group(n).num_rows for n in range(table.num_row_groups))
    return {name: ((rows,), np.dtype(object if x is None else x)) for name, x in dtypes.items()}


def find(file: File, _: Roots, wanted: Wanted) -> stored.Stored:
    return _Table(file, wanted)
