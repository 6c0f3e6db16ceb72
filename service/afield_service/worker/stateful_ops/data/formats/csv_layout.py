"""Finds a table among a CSV file's first lines: its title, its header and its columns.

No sniffer is trusted with this, since those take a title for the header, or pass over rows that do
not fit. Here, a row that may hold values is kept, or else it is an error.
"""

import codecs
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from afield_service.worker.stateful_ops.data.formats import csv_cells
from afield_service.worker.stateful_ops.data.formats.csv_cells import (
    MISSING,
    Row,
    is_number,
    is_value,
)

_SAMPLE_ROWS = 1000
_YEAR = re.compile(r"(18|19|20|21)\d\d")


class Layout(NamedTuple):
    """How a file's text is a table."""

    delimiter: str
    # The fields of a row, and the places of those that are columns and not just a margin.
    width: int
    fields: list[int]
    # Of the columns. Without a header, they are the columns' places.
    names: Sequence[str | int]
    # Where the text below the title and the header begins.
    start: int
    line: int
    sample: list[Row]
    remark: str


def find(opening: bytes, encoding: str, named: Collection[str], label: str) -> Layout:
    """`named` are the names that the user expects the header to have."""
    raw_lines = opening.splitlines(keepends=True)
    lines = [line.decode(encoding, "replace").lstrip("\ufeff") for line in raw_lines]
    if not any(map(str.strip, lines)):
        raise ValueError(f"{label} is empty. Save or download it again.")
    delimiter = csv_cells.delimiter_of(lines[:_SAMPLE_ROWS])
    rows = list(itertools.islice(csv_cells.rows_of(lines, delimiter, label), _SAMPLE_ROWS))
    header, body = _Top(rows, delimiter, label).split(named) if rows else (None, [])
    above = rows[: len(rows) - len(body)]
    line = above[-1].stop if above else 1
    if any(row.stop - row.line > 1 for row in above):
        # An open quote would have swallowed rows.
        list(csv_cells.rows_of(lines[: line - 1], delimiter, label, strict=True))
    if not body and len(above) != 1:
        raise ValueError(f"no table of numbers starts in the first {line - 1} lines of {label}")
    width = len((header or body[0]).cells)
    used = [
        n
        for n in range(width)
        if width == 1 or any(row.cells[n : n + 1] != [""] for row in [header or body[0], *body])
    ]
    fields = used if header else list(range(used[0], used[-1] + 1))
    names = [header.cells[n] for n in fields] if header else list(range(len(fields)))
    start = sum(map(len, raw_lines[: line - 1])) or 3 * opening.startswith(codecs.BOM_UTF8)
    remark = _remark_on_titles(above[:-1] if header else above, header, label)
    if not header and _may_be_from_pandas(body):
        remark += (
            f" line {body[0].line} of {label} is read as values, but may be the header that pandas "
            "gives columns with numbers for names. If so, pass rows=(1, None)."
        )
    return Layout(delimiter, width, fields, names, start, line, body, remark.strip())


def _remark_on_titles(titles: list[Row], header: Row | None, label: str) -> str:
    """Lines such as "latitude,59.9" may be notes, or a table of their own."""
    names = set(filter(None, header.cells if header else ()))
    for before, row in itertools.pairwise(x for x in titles if not x.cells[0].startswith("#")):
        if len(before.cells) != len(row.cells) or not any(map(is_number, row.cells)):
            continue
        if header and _is_all_text(before) and names.intersection(before.cells):
            raise ValueError(
                f"line {header.line} of {label} is a second header, with other columns than the "
                f"one on line {before.line}. Save each table in a file of its own."
            )
        return f"line {row.line} of {label} has numbers, but is above the table and is left out."
    return ""


def _may_be_from_pandas(body: list[Row]) -> bool:
    """Whether the first row counts the columns, or has no name above what may be an index."""
    first, *below = body
    if first.cells == _counting(len(first.cells)):
        return _are_fractions(below)
    index = [row.cells[0] for row in below]
    is_index = _is_full(index) and (_has_text(index) or index == _counting(max(2, len(index))))
    return is_index and not first.cells[0] and all(map(is_number, first.cells[1:]))


def _is_full(column: Sequence[str]) -> bool:
    return bool(column) and MISSING.isdisjoint(column)


def _counting(count: int) -> list[str]:
    return list(map(str, range(count)))


def _are_fractions(rows: list[Row]) -> bool:
    return bool(rows) and not any(cell.lstrip("-").isdigit() for row in rows for cell in row.cells)


def _has_text(cells: Iterable[str]) -> bool:
    return not all(map(is_value, cells))


def _is_all_text(row: Row) -> bool:
    return _has_text(row.cells) and not any(map(is_number, row.cells))


class _Top:
    """The first rows of a file, among which its values begin."""

    def __init__(self, rows: list[Row], delimiter: str, label: str) -> None:
        self._rows, self._delimiter, self._label = rows, delimiter, label
        valued = Counter(len(row.cells) for row in rows if any(map(is_number, row.cells)))
        widths = Counter(len(row.cells) for row in rows)
        self._width = max(widths, key=lambda width: (valued[width], widths[width], width))

    def split(self, named: Collection[str]) -> tuple[Row | None, list[Row]]:
        """The header, if there is one, and the rows below it."""
        rows = self._rows
        titles = [rows[n] for n in itertools.takewhile(self._is_title, range(len(rows) - 1))]
        for place, row in enumerate(rows[: len(titles) + 2] if named else ()):
            is_below_values = place > len(titles) and any(map(is_number, rows[place - 1].cells))
            if not is_below_values and set(map(str.strip, named)) <= set(self._bare(row).cells):
                return self._bare(row), rows[place + 1 :]
        first, *below = body = rows[len(titles) :]
        if self._is_header(self._bare(first), below):
            return self._bare(first), below
        if not titles:
            return None, rows
        if (last := self._bare(titles[-1])) is not titles[-1]:
            return last if len(last.cells) == self._width and _is_all_text(last) else None, body
        is_over_text = any(_has_text(row.cells[:1]) for row in body)
        # A name above names, with all its values missing, is a row like the others.
        while is_over_text and titles and len(titles[-1].cells) == self._width:
            titles.pop()
        if titles and sum(map(bool, titles[-1].cells)) > 1:
            raise csv_cells.uneven(self._label, first, len(titles[-1].cells))
        pairs = (",".join(row.cells) for row in body)
        if titles and (self._delimiter, self._width) == (",", 2) and all(map(is_value, pairs)):
            raise ValueError(
                f"line {first.line} of {self._label} is {','.join(first.cells)!r}, which is either "
                f"one number with a decimal comma, in the column {last.cells[0]!r:.80}, or two "
                "numbers below a title. Save it with decimal points, or with a header for both."
            )
        return None, rows[len(titles) :]

    def _bare(self, row: Row) -> Row:
        """A comment without its mark, as numpy.savetxt puts one before its header."""
        first, *rest = row.cells
        if not first.startswith("#") or first in MISSING:
            return row
        # "#17" and "#DIV/0!" are cells of a row, and "#" alone is the name of a column.
        is_cell = first == "#" or (first[1] not in " #" and any(map(is_value, rest)))
        if is_cell and len(row.cells) == self._width and self._delimiter != " ":
            return row
        return row._replace(cells=[*filter(None, [first.lstrip("# ")]), *rest] or [""])

    def _is_title(self, place: int) -> bool:
        row, following, *more = self._rows[place : place + 3]
        if self._bare(row) is not row:
            return True
        if not _has_text(row.cells):
            return False
        is_alone = self._width > 1 and sum(map(bool, row.cells)) == 1
        if len(row.cells) != self._width or (is_alone and row.cells[0]):
            return True
        # It has the table's width, so it takes a header below it to tell.
        is_set_apart = row.stop < following.line and bool(more) and following.stop == more[0].line
        return (is_alone or is_set_apart) and _is_all_text(row) and _is_all_text(following)

    def _is_header(self, row: Row, below: list[Row]) -> bool:
        cells = row.cells
        columns = list(itertools.zip_longest(*(x.cells for x in below), fillvalue=""))
        # A missing value tells nothing of its column.
        known = [[cell for cell in column if cell not in MISSING] for column in columns]
        are_numeric = [not each or 2 * sum(map(is_value, each)) > len(each) for each in known]
        pairs = zip(cells, are_numeric, strict=False)
        odd = [cell for cell, is_numeric in pairs if is_numeric and not is_value(cell)]
        numbers = [cell for cell in cells if is_number(cell)]
        headed = list(zip(cells, known, strict=False))
        under_numbers = [x for cell, each in headed if is_number(cell) for x in each]
        # This is how pandas heads the index and the columns of a frame that has no names.
        if cells == ["", *_counting(len(cells) - 1)] and numbers:
            if columns and list(columns[0]) == _counting(len(below)):
                return True
            odd = [""] * (len(numbers) > 1)
        elif not numbers:
            over_values = [cell for cell, each in headed if each]
            # Above an empty column, a word is a name only if the other columns have names too.
            is_named = MISSING.isdisjoint(cells[1:])
            names = "".join(cell for cell in odd if is_named or cell in over_values)
            # "?" and "-" stand for missing values rather than for names.
            if any(map(str.isalnum, names)) or (_has_text(cells) and not any(are_numeric)):
                return True
        elif columns and self._has_years(cells, columns[0], under_numbers):
            steps = {int(b) - int(a) for a, b in itertools.pairwise(numbers)}
            if under_numbers and len(steps) == 1 and 1 <= abs(min(steps)) <= 10:
                return True
            odd = odd or numbers
        if odd:
            raise ValueError(
                f"line {row.line} of {self._label} is either a header or a row with the odd value "
                f"{odd[0]!r:.80} in column {cells.index(odd[0])}: {cells!r:.1000}. "
                "If it is the header, give the names that you want as `columns`."
            )
        return False

    @staticmethod
    def _has_years(cells: list[str], first_column: Sequence[str], under: list[str]) -> bool:
        """Whether it is words and years, over columns that hold something else."""
        words = [cell for cell in cells if not is_value(cell)]
        return (
            # pandas gives an index no name.
            (bool(words) or (not cells[0] and _is_full(first_column)))
            and not any(word[0].isdigit() for word in words)
            and all(map(_YEAR.fullmatch, filter(is_number, cells)))
            and 2 * sum(bool(_YEAR.fullmatch(x)) for x in under) < max(1, len(under))
        )
