"""Finds a table among a CSV file's first lines: its title, its header and its columns.

CleverCSV finds the delimiter. No sniffer is trusted with the rest, since those take a title for
the header, or pass over rows that do not fit.
"""

import codecs
import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import clevercsv
import pyarrow.csv

_DELIMITERS = [",", ";", "\t", "|"]
_SAMPLE_ROWS = 1000
# CleverCSV is slow, so it gets this much of the text.
_SNIFFED_CHARACTERS = 3000
MISSING = frozenset({*pyarrow.csv.ConvertOptions().null_values, "None", "<NA>"})
TRUE, FALSE = ("True", "TRUE", "true"), ("False", "FALSE", "false")
_NUMBER = re.compile(r"[+\-\N{MINUS SIGN}]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|inf(inity)?)", re.I)
# With these, the mark could as well stand between the thousands.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_YEAR = re.compile(r"(18|19|20|21)\d\d")

csv.field_size_limit(2**30)


class Row(NamedTuple):
    """A row's cells, and the number of the line on which it starts, from 1."""

    line: int
    cells: list[str]


class Layout(NamedTuple):
    """How a file's text is a table."""

    delimiter: str
    # The fields of a row, and the places of those that are columns and not just a margin.
    width: int
    fields: list[int]
    # Of the columns. Without a header, they are the columns' places.
    names: Sequence[str | int]
    # Where the rows of values begin.
    start: int
    line: int
    sample: list[Row]


def rows_of(
    lines: Iterable[str], delimiter: str, first_line: int = 1, *, strict: bool = False
) -> Iterator[Row]:
    """All but the empty rows. The one cell `""` is a missing value, as pandas writes it."""
    reader, line = csv.reader(lines, delimiter=delimiter, strict=strict), first_line
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if any(stripped) or cells == [""]:
                yield Row(line, stripped)
            line = first_line + reader.line_num
    except csv.Error as error:
        raise csv.Error(
            f"a quote in the row on line {line} is not closed as it should be"
        ) from error


def find(opening: bytes, encoding: str, named: Collection[str], label: str) -> Layout:
    """`named` are the names that the user expects the header to have."""
    raw_lines = opening.splitlines(keepends=True)
    lines = [line.decode(encoding, "replace").lstrip("\ufeff") for line in raw_lines]
    delimiter = _delimiter(lines[:_SAMPLE_ROWS])
    rows = list(itertools.islice(rows_of(lines, delimiter), _SAMPLE_ROWS))
    if not rows:
        raise ValueError(f"{label} is empty. Save or download it again.")
    header, body = _Top(rows, delimiter, label).split(named)
    width = len(header.cells if header else body[0].cells)
    is_used = [
        bool(header and header.cells[n]) or any(row.cells[n : n + 1] != [""] for row in body)
        for n in range(width)
    ]
    used = [n for n in range(width) if is_used[n] or width == 1]
    fields = used if header else list(range(used[0], used[-1] + 1))
    names = [header.cells[n] for n in fields] if header else list(range(len(fields)))
    line = body[0].line if body else len(lines) + 1
    start = sum(map(len, raw_lines[: line - 1])) or 3 * opening.startswith(codecs.BOM_UTF8)
    return Layout(delimiter, width, fields, names, start, line, body)


def _delimiter(lines: Sequence[str]) -> str:
    """From the later lines, since a title or a header may have any marks in it."""
    filled = [line for line in lines if line.strip() and not line.startswith("#")]
    later = filled[len(filled) // 2 :] or lines
    lengths = itertools.accumulate(map(len, later))
    count = max(1, sum(length <= _SNIFFED_CHARACTERS for length in lengths))
    text = "".join(later[:count])[: 2 * _SNIFFED_CHARACTERS]
    if present := [each for each in _DELIMITERS if each in text]:
        dialect = clevercsv.Detector().detect(text, delimiters=present)
        # It gives none where two fit as well. Then the commas are the decimal marks.
        if dialect is None or dialect.delimiter or '"' not in text:
            return (dialect and dialect.delimiter) or present[-1]
    # What numpy.savetxt writes.
    words = text.split()[:-1] or text.split()
    return (
        " "
        if " " in text.strip()
        and all(map(_is_value, words))
        and len(text.splitlines()[0].split()) > 1
        else ","
    )


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _is_value(cell: str) -> bool:
    return cell in MISSING or is_number(cell) or cell in TRUE + FALSE


def _has_text(cells: Iterable[str]) -> bool:
    return not all(map(_is_value, cells))


class _Top:
    """The first rows of a file, among which its values begin."""

    def __init__(self, rows: list[Row], delimiter: str, label: str) -> None:
        self._rows, self._delimiter, self._label = rows, delimiter, label
        valued = [row for row in rows if any(map(is_number, row.cells))] or rows[-1:]
        self._width = Counter(len(row.cells) for row in reversed(valued)).most_common(1)[0][0]

    def split(self, named: Collection[str]) -> tuple[Row | None, list[Row]]:
        """The header, if there is one, and the rows below it."""
        rows = self._rows
        titles = list(itertools.takewhile(self._is_title, rows[:-1]))
        for place, row in enumerate(rows[: len(titles) + 2] if named else ()):
            is_below_values = place > len(titles) and any(map(is_number, rows[place - 1].cells))
            if not is_below_values and set(map(str.strip, named)) <= set(self._bare(row).cells):
                return self._bare(row), rows[place + 1 :]
        first, below = rows[len(titles)], rows[len(titles) + 1 :]
        if self._is_header(self._bare(first), below):
            return self._bare(first), below
        if not titles:
            return None, rows
        last = self._bare(titles[-1])
        if last is not titles[-1]:
            is_header = len(last.cells) == self._width and _has_text(last.cells)
            return last if is_header else None, [first, *below]
        is_over_text = any(_has_text(row.cells[:1]) for row in [first, *below])
        # A name above names, with all its values missing, is a row like the others.
        while is_over_text and titles and len(titles[-1].cells) == self._width:
            titles.pop()
        if titles and sum(map(bool, titles[-1].cells)) > 1:
            raise ValueError(uneven(self._label, first, len(titles[-1].cells)))
        if titles and self._could_be_decimals([first, *below]):
            raise ValueError(
                f"line {first.line} of {self._label} is {','.join(first.cells)!r}, which is either "
                f"one number with a decimal comma, in the column {last.cells[0]!r:.80}, or two "
                "numbers below a title. Save it with decimal points, or with a header for both."
            )
        return None, rows[len(titles) :]

    def _bare(self, row: Row) -> Row:
        """Without the mark of a comment, as numpy.savetxt puts one before its header."""
        if not row.cells[0].startswith("#") or row.cells[0] in MISSING:
            return row
        first = row.cells[0].lstrip("# ")
        if not first and len(row.cells) == self._width:
            # It is the name of a column of numbers.
            return row
        return Row(row.line, [first] * bool(first) + row.cells[1:] or [""])

    def _is_title(self, row: Row) -> bool:
        if self._bare(row) is not row:
            return True
        is_alone = self._width > 1 and sum(map(bool, row.cells)) == 1 and bool(row.cells[0])
        return _has_text(row.cells) and (is_alone or len(row.cells) != self._width)

    def _is_header(self, row: Row, below: list[Row]) -> bool:
        cells, columns = (
            row.cells,
            list(itertools.zip_longest(*(x.cells for x in below), fillvalue="")),
        )
        numbers = [cell for cell in cells if is_number(cell)]
        are_numeric = [2 * sum(map(_is_value, column)) > len(column) for column in columns]
        odd = [
            x
            for x, is_numeric in zip(cells, are_numeric, strict=False)
            if is_numeric and not _is_value(x)
        ]
        if not numbers:
            return _has_text(cells) and (
                bool(odd) or not any(are_numeric) or (all(cells) and not MISSING & {*cells})
            )
        if (
            _are_years(numbers)
            and len(numbers) < len(cells)
            and not any(_are_years(list(filter(is_number, each.cells))) for each in below[:1])
        ):
            return True
        # This is how pandas heads a frame that has no names.
        if odd or (cells[2:] and cells == ["", *map(str, range(len(cells) - 1))]):
            value = odd[0] if odd else ""
            raise ValueError(
                f"line {row.line} of {self._label} is either a header or a row with the odd value "
                f"{value!r:.80} in column {cells.index(value)}: {cells!r:.1000}. "
                "If it is the header, give the names that you want as `columns`."
            )
        return False

    def _could_be_decimals(self, rows: list[Row]) -> bool:
        pairs = (",".join(row.cells) for row in rows)
        return (
            self._delimiter == ","
            and self._width == 2
            and all(x in MISSING or is_number(x) for x in pairs)
        )


def _are_years(numbers: list[str]) -> bool:
    are_in_order = numbers in (sorted(set(numbers)), sorted(set(numbers), reverse=True))
    return len(numbers) > 1 and are_in_order and all(map(_YEAR.fullmatch, numbers))


def uneven(label: str, row: Row, width: int) -> str:
    return (
        f"line {row.line} of {label} has {len(row.cells)} field(s), where the table has {width}: "
        f"{row.cells!r:.300}. Give every row the same number, and the file one table."
    )


def decimal_mark(
    rows: Sequence[Row], fields: Sequence[int], delimiter: str, label: str
) -> str | None:
    """The one that most numbers in these fields have, or None if none has any."""
    numbers = [
        (row.line, cell)
        for row in rows
        for cell in (row.cells[n] for n in fields if n < len(row.cells))
        if ("." in cell or "," in cell) and is_number(cell)
    ]
    if not numbers:
        return None
    clear = [cell for _, cell in numbers if not _GROUPED.fullmatch(cell)]
    marks = Counter("," if "," in cell else "." for cell in clear or (x for _, x in numbers))
    mark = marks.most_common(1)[0][0]
    # Those who put semicolons between fields mostly do so because their decimal mark is a comma.
    if not clear and mark != ("," if delimiter == ";" else "."):
        line, cell = next(each for each in numbers if mark in each[1])
        raise ValueError(
            f"line {line} of {label} has {cell!r}, and nothing tells whether its {mark!r} is the "
            "decimal mark or stands between thousands. Save it with commas between the fields, "
            "decimal points, and nothing between thousands."
        )
    return mark
