"""Splits a CSV file's lines into cells, by CleverCSV's dialect, and tells numbers from texts."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import clevercsv
import pyarrow.csv

_DELIMITERS = [",", "|", ";", "\t"]
# CleverCSV is slow, so it gets this much of the text.
_SNIFFED_CHARACTERS = 3000
MISSING = frozenset({*pyarrow.csv.ConvertOptions().null_values, "None", "<NA>"})
TRUE, FALSE = ("True", "TRUE", "true"), ("False", "FALSE", "false")
_NUMBER = re.compile(r"[+\-\N{MINUS SIGN}]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|inf(inity)?)", re.I)
# With these, the mark or the space could as well stand between the thousands.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_SPACED = re.compile(r"[+-]?\d{1,3}( \d{3})*([.,]\d+)?")

csv.field_size_limit(2**30)


class Row(NamedTuple):
    """A row's cells, the number of the line on which it starts, from 1, and that after its last."""

    cells: list[str]
    line: int
    stop: int


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def is_value(cell: str) -> bool:
    return cell in MISSING or is_number(cell) or cell in TRUE + FALSE


def rows_of(
    lines: Iterable[str], delimiter: str, label: str, first_line: int = 1, *, strict: bool = False
) -> Iterator[Row]:
    """All but the empty rows. The one cell `""` is a missing value, as pandas writes it."""
    reader, line = csv.reader(lines, delimiter=delimiter, strict=strict), first_line
    try:
        for cells in reader:
            cells = list(filter(None, cells)) if delimiter == " " else cells
            row = Row([cell.strip() for cell in cells], line, line := first_line + reader.line_num)
            if any(row.cells) or cells == [""]:
                yield row
    except csv.Error:
        raise ValueError(
            f"in {label}, a quote in the row on line {line} is not closed as it should be"
        ) from None


def uneven(label: str, row: Row, width: int) -> ValueError:
    return ValueError(
        f"line {row.line} of {label} has {len(row.cells)} field(s), where the table has {width}: "
        f"{row.cells!r:.300}. Give every row the same number, and the file one table."
    )


def delimiter_of(lines: Sequence[str]) -> str:
    """From the later lines, since a title may have any marks in it."""
    filled = [line for line in lines if line.strip() and not line.startswith("# ")] or lines
    later = filled[len(filled) // 2 :]
    lengths = itertools.accumulate(map(len, later))
    later = later[: max(1, sum(length <= _SNIFFED_CHARACTERS for length in lengths))]
    text = "".join(later)[: 2 * _SNIFFED_CHARACTERS]
    if present := [each for each in _DELIMITERS if each in text]:
        # Where several fit the rows, as in "Doe, J;1,5", it is the one that fits the header too.
        fits = {each: _even_rows(filled, each) for each in present} if present[1:] else {}
        present = [each for each in present if not fits or fits[each] == max(fits.values())]
        dialect = clevercsv.Detector().detect(text, delimiters=present)
        # It gives none where two fit as well. Then the commas are the decimal marks.
        if dialect is None or dialect.delimiter or '"' not in text:
            return (dialect and dialect.delimiter) or present[-1]
    # What numpy.savetxt writes.
    words = later[0].split()
    is_grouped = all(_SPACED.fullmatch(line.strip()) for line in later)
    return " " if words[1:] and all(map(is_value, words)) and not is_grouped else ","


def _even_rows(lines: Sequence[str], delimiter: str) -> int:
    """The most rows that have one number of fields, above one."""
    widths = Counter(len(cells) for cells in csv.reader(lines, delimiter=delimiter) if cells[1:])
    return max(widths.values(), default=0)


def decimal_mark(
    rows: Sequence[Row], wanted: Collection[int], delimiter: str, label: str
) -> str | None:
    """The one that most of their numbers have, if any has one. `wanted` are places of fields."""
    numbers = [
        (row.line, place, cell)
        for row in rows
        for place, cell in enumerate(row.cells)
        if ("." in cell or "," in cell) and is_number(cell)
    ]
    if not numbers:
        return None
    cells = [cell for *_, cell in numbers]
    clear = [cell for cell in cells if not _GROUPED.fullmatch(cell)]
    mark = Counter("," if "," in cell else "." for cell in clear or cells).most_common(1)[0][0]
    # Those who put semicolons between fields mostly do so because their decimal mark is a comma.
    usual = "," if delimiter == ";" else "."
    if clear or mark == usual:
        return mark
    for line, place, cell in numbers:
        if place in wanted and mark in cell:
            raise ValueError(
                f"line {line} of {label} has {cell!r}, and nothing tells whether its {mark!r} is "
                "the decimal mark or stands between thousands. Save it with commas between the "
                "fields, decimal points, and nothing between thousands."
            )
    return usual if any(usual in cell for cell in cells) else None
