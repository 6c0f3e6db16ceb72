"""CSV, through pyarrow, which parses one piece of the text in each task."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from afield_core.spec import Array
from afield_service.worker.stateful_ops.data.formats import (
    csv_cells,
    csv_layout,
    csv_text,
    stored,
    tables,
)
from afield_service.worker.stateful_ops.data.formats.csv_cells import FALSE, MISSING, TRUE, Row
from afield_service.worker.stateful_ops.data.formats.csv_text import occurrences
from afield_service.worker.stateful_ops.data.formats.stored import Contents, Outlet, Task, Wanted
from afield_service.worker.stateful_ops.data.formats.tables import OddValueError
from afield_service.worker.stateful_ops.data.stores.file import File
from afield_service.worker.stateful_ops.data.stores.roots import Roots
from afield_service.worker.stateful_ops.data.threads import in_order

# As the decimal mark until one has been seen, so that the first number with any is looked at.
_NO_MARK = "\x01"
# The spaces that only line up columns which spaces divide.
_PADDED, _PADDING = (b"  ", b"\n ", b" \n"), re.compile(rb"^ +| +$|(?<= ) +", re.M)
_MISSING = pa.array(sorted(MISSING))


class _Piece(NamedTuple):
    """Whole rows of the text, and the number of their first line."""

    data: bytes
    line: int


class _Table(stored.Stored):
    """Some of a file's columns.

    Each of its `marks` is a piece's start, length, first line and number of rows.
    """

    is_table, gives_rows, dtype = True, True, tables.FLOAT64

    def __init__(self, file: File, wanted: Wanted) -> None:
        super().__init__(file)
        self._file, self._text, self._asked = file, csv_text.Text(file), wanted.dtype
        asked = [x for x in (wanted.name, *(wanted.columns or ())) if isinstance(x, str)]
        self.layout = layout = csv_layout.find(
            self._text.opening, self._text.encoding, asked, file.label
        )
        self._places = tables.chosen(layout.names, wanted, file.label)
        self._fields = [layout.fields[place] for place in self._places]
        self._margins = sorted(set(range(layout.width)) - set(layout.fields))
        self.shape = 0, len(self._places)
        if not isinstance(layout.names[0], int):
            self.columns = [str(layout.names[place]) for place in self._places]
        self.remark, self.fields = layout.remark, None if self.columns else layout.fields
        self._late_marks: dict[str, int] = {}
        self._truths = {field for field in self._fields if self.holds(field) == "truths"}
        empty = rb'(?:[ \t]|""|%b)*' % re.escape(layout.delimiter.encode())
        self._empty_row = re.compile(b"^%b\n" % (empty if layout.width > 1 else rb"[ \t]*"), re.M)
        self._is_blank = np.isin(np.arange(256), list(f' \t\n"{layout.delimiter}'.encode()))

    def holds(self, field: int) -> str:
        """Numbers, truths or texts, to judge by the first rows."""
        cells = {x for row in self.layout.sample for x in row.cells[field : field + 1]} - MISSING
        if all(map(csv_cells.is_number, cells)):
            return "numbers"
        return "truths" if cells <= {*TRUE, *FALSE} else "texts"

    @functools.cached_property
    def _mark(self) -> str | None:
        """All columns have a say, so that a choice of them changes no number."""
        sample = self.layout.sample[: max(2, 20_000 // self.layout.width)]
        return csv_cells.decimal_mark(sample, self._fields, self.layout.delimiter, self.label)

    def _late_mark(self, rows: list[Row]) -> str | None:
        """For a piece of a file whose first rows have none."""
        if mark := csv_cells.decimal_mark(rows, self._fields, self.layout.delimiter, self.label):
            self._late_marks.setdefault(mark, rows[0].line)
        if len(self._late_marks) > 1:
            raise ValueError(
                f"{self.label} has decimal points after line {self._late_marks['.']}, and decimal "
                f"commas after line {self._late_marks[',']}. Save it with one of them."
            )
        return mark

    def _pieces(self) -> Iterator[_Piece]:
        line = self.layout.line
        for data in self._text.pieces(self.layout.start):
            yield _Piece(data, line)
            line += csv_text.lines_in(data)

    def count(self, most: int | None, threads: int) -> None:
        def rows_in(piece: _Piece) -> tuple[int, int, int]:
            data, rows = self._cleaned(piece)
            if b'"' in data:
                rows = len(self._parsed(piece, data, rows, {0: pa.binary()}))
            return len(piece.data), piece.line, rows

        self.marks, start, total = [], self.layout.start, 0
        for mark in in_order(rows_in, self._pieces(), threads):
            self.marks.append((start, *mark))
            start, total = start + mark[0], total + mark[2]
            if most is not None and total >= most:
                break
        self.shape = total, self.shape[1]

    def tasks(self, rows: range, outlet: Outlet) -> Iterator[Task]:
        def values(piece: _Piece, wanted: slice = slice(None)) -> Array:
            with outlet.cores:
                return self._values(piece, wanted)

        def values_at(start: int, length: int, line: int, wanted: slice) -> Array:
            return values(_Piece(self._file.read(start, length), line), wanted)

        if self.marks is None:
            yield from (functools.partial(values, piece) for piece in self._pieces())
            return
        row, stream = 0, None
        for start, length, line, count in self.marks:
            wanted = slice(max(rows.start - row, 0), min(rows.stop - row, count))
            row += count
            if row <= rows.start or row - count >= rows.stop:
                continue
            if self._text.is_plain:
                yield functools.partial(values_at, start, length, line, wanted)
            else:
                stream = stream or self._text.stream(start, looks_ahead=True)
                yield functools.partial(values, _Piece(stream.read(length), line), wanted)

    def _cleaned(self, piece: _Piece) -> tuple[bytes, int]:
        """The text without its empty rows, and the number of its lines."""
        data = csv_text.with_plain_breaks(piece.data)
        data += b"" if data.endswith(b"\n") else b"\n"
        if self.layout.delimiter == " " and (data[:1] == b" " or any(x in data for x in _PADDED)):
            data = _PADDING.sub(b"", data)
        codes = np.frombuffer(data, np.uint8)
        ends = np.flatnonzero(codes == ord("\n"))
        firsts, lasts = codes[np.append(0, ends[:-1] + 1)], codes[ends - 1]
        if not np.any(self._is_blank[firsts] & self._is_blank[lasts]):
            return data, len(ends)
        cleaned, removed = self._empty_row.subn(b"", data)
        # pandas writes the same for a row whose values are all missing, and Excel for one value.
        mark = self.layout.delimiter.strip(" ").encode() if self.layout.width > 1 else b"\n"
        empty = self._empty_row.finditer(data if self.layout.width > 1 else data.rstrip())
        if mark and not self.remark and (found := next((x for x in empty if mark in x[0]), None)):
            line = piece.line + data.count(b"\n", 0, found.start())
            self.remark = (
                f"line {line} of {self.label} has no value, and such rows are left out. To keep "
                "one as missing values, write nan in it."
            )
        return cleaned, len(ends) - removed

    def _parsed(
        self, piece: _Piece, data: bytes, lines: int, types: dict[int, Any], mark: str = "."
    ) -> Any:
        """Those fields of the cleaned text. It raises Arrow's error for a value of another type."""
        layout, named = self.layout, {str(field): kind for field, kind in types.items()}
        if not data:
            return pa.schema(named).empty_table()
        is_quoted = b'"' in data
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=len(data) + 1,
                    column_names=list(map(str, range(layout.width))),
                ),
                pyarrow.csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=is_quoted),
                pyarrow.csv.ConvertOptions(
                    column_types=named,
                    include_columns=list(named),
                    null_values=list(MISSING),
                    true_values=TRUE,
                    false_values=FALSE,
                    decimal_point=mark,
                ),
            )
        except pa.ArrowInvalid:
            if pa.binary() in types.values():
                self._rows(piece)
            raise
        # Arrow lets a quote that is never closed swallow the rows after it.
        if is_quoted and (len(table) != lines or occurrences(data, b'"') % 2):
            self._rows(piece)
        return table

    def _rows(self, piece: _Piece) -> list[Row]:
        """It is slow, but it knows the lines. It raises for a row that does not fit."""
        lines = (x.decode(self._text.encoding, "replace") for x in piece.data.splitlines(True))
        layout = self.layout
        found = csv_cells.rows_of(lines, layout.delimiter, self.label, piece.line, strict=True)
        rows = [row for row in found if layout.width == 1 or any(row.cells)]
        for row in rows:
            if len(row.cells) != layout.width:
                raise csv_cells.uneven(self.label, row, layout.width)
        return rows

    def _values(self, piece: _Piece, wanted: slice) -> Array:
        data, lines = self._cleaned(piece)
        mark = self._mark or ("." if self.layout.delimiter == "," else _NO_MARK)
        values = self._quickly(piece, data, lines, mark)
        return self._carefully(piece, data, lines, wanted) if values is None else values[wanted]

    def _quickly(self, piece: _Piece, data: bytes, lines: int, mark: str) -> Array | None:
        """None if any value needs a closer look."""
        asked, kind = self._asked, pa.float64()
        if asked is not None and asked.kind in "iu":
            kind = pa.from_numpy_dtype(asked)
        elif asked is not None and asked.kind == "b":
            return None
        types = {field: pa.bool_() if field in self._truths else kind for field in self._fields}
        try:
            table = self._parsed(
                piece, data, lines, types | dict.fromkeys(self._margins, pa.null()), mark
            )
        except pa.ArrowInvalid:
            return None
        if not (len(table) and self._fields):
            return np.empty((len(table), len(self._fields)))
        table = table.select(list(map(str, self._fields)))
        if self._truths:
            table = pa.table([column.cast(kind) for column in table.columns], table.column_names)
        is_float = kind == pa.float64()
        if not is_float and any(column.null_count for column in table.columns):
            return None
        (batch,) = table.combine_chunks().to_batches()
        values: Array = batch.to_tensor(null_to_nan=is_float).to_numpy()
        is_huge = asked is None and bool(np.any(np.abs(values) >= tables.EXACT_INTEGERS))
        return None if is_huge else values

    def _carefully(self, piece: _Piece, data: bytes, lines: int, wanted: slice) -> Array:
        fields = [*self._fields, *self._margins]
        table = self._parsed(piece, data, lines, dict.fromkeys(fields, pa.binary()))[wanted]
        rows = functools.cache(lambda: self._rows(piece))
        has_marks = b"." in data or (
            b"," in data and (self.layout.delimiter != "," or b'"' in data)
        )
        mark = self._mark or (has_marks and self._late_mark(rows())) or "."
        is_float = self._asked is None or self._asked.kind in "fc"
        values = np.empty(
            (len(table), len(self._fields)), tables.FLOAT64 if is_float else self._asked
        )
        faults = []
        for place, field in enumerate(fields):
            cells = self._cells(table[str(field)].combine_chunks())
            try:
                if field in self._fields:
                    values[:, place] = self._numbers(cells, mark, field in self._truths)
                elif cells.null_count < len(cells):
                    raise OddValueError(pc.index(cells.is_valid(), True).as_py(), "")
            except OddValueError as odd:
                faults.append((odd.place, field, odd))
        if not faults:
            return values
        place, field, first = min(faults, key=lambda fault: fault[:2])
        row, layout = rows()[wanted][place], self.layout
        if field in self._margins:
            raise ValueError(
                f"line {row.line} of {self.label} has {row.cells[field]!r:.80} in field "
                f"{field + 1}, which has no name and is empty in the first rows. Give the file a "
                "full header."
            )
        column, value = layout.fields.index(field), repr(row.cells[field])
        raise tables.refusal(self.label, layout.names, column, first, value, f"on line {row.line}")

    def _cells(self, raw: Any) -> Any:
        """As texts without padding, or nulls."""
        try:
            cells = raw.cast(pa.string())
        except pa.ArrowInvalid:
            cells = pa.array([x.decode("cp1252", "replace") for x in raw.to_pylist()], pa.string())
        cells = pc.utf8_trim_whitespace(cells)
        return pc.if_else(pc.is_in(cells, _MISSING), None, cells)

    def _numbers(self, cells: Any, mark: str, are_truths: bool) -> Array:
        if are_truths:
            return tables.as_numbers(
                tables.cast(cells, pa.bool_(), tables.NOT_NUMERIC), self._asked
            )
        # The other mark becomes one that no number has.
        for old, new in [("\N{MINUS SIGN}", "-"), *[(".", "?"), (",", ".")] * (mark == ",")]:
            cells = pc.replace_substring(cells, old, new)
        numbers = tables.cast(cells, pa.float64(), tables.NOT_NUMERIC)
        is_long = pc.match_substring_regex(
            cells, r"^[+-]?\d{16,}(\.0*)?$" if self._asked is not None else r"^[+-]?\d{16,}$"
        )
        places = np.flatnonzero(is_long.fill_null(False).to_numpy(zero_copy_only=False)).tolist()
        integers = [(place, int(cells[place].as_py().partition(".")[0])) for place in places]
        if self._asked is None:
            tables.require_exact(integers)
        if self._asked is None or self._asked.kind not in "iu":
            return tables.as_numbers(numbers, self._asked)
        # A float has lost their last digits.
        values = tables.as_numbers(pc.if_else(is_long, 0.0, numbers), self._asked).copy()
        for place, integer in integers:
            if not np.iinfo(self._asked).min <= integer <= np.iinfo(self._asked).max:
                raise OddValueError(place, f"has a value that {self._asked} cannot hold")
            values[place] = integer
        return values


def describe(file: File, _: Roots) -> Contents:
    table = _Table(file, Wanted(None, None, None))
    table.count(None, 1)
    return {
        name: (table.shape[:1], np.dtype(object if table.holds(field) == "texts" else float))
        for name, field in zip(table.layout.names, table.layout.fields, strict=True)
    }


def find(file: File, _: Roots, wanted: Wanted) -> stored.Stored:
    return _Table(file, wanted)
