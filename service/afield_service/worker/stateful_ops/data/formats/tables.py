"""What Parquet and CSV share: the choice of columns, and which values a tensor takes as numbers."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from afield_core.dtypes import DType
from afield_core.spec import Array
from afield_service.worker.stateful_ops.data.formats.stored import Wanted, no_such

FLOAT64 = np.dtype(np.float64)
# float64 has every integer up to this one.
EXACT_INTEGERS = 2**53
NOT_NUMERIC = "is not numeric"
_ROUNDED = "has an integer that float64 would round"


class OddValueError(Exception):
    """A value that the tensor cannot take: its place in a column, and that column's fault."""

    def __init__(self, place: int, fault: str) -> None:
        self.place, self.fault = place, fault


def chosen(names: Sequence[Any], wanted: Wanted, label: str) -> list[int]:
    """The places of the wanted columns. Those of a table without a header go by their places."""
    asked = wanted.columns if wanted.name is None else [wanted.name]
    if asked is None:
        return list(range(len(names)))
    by_name: dict[Any, list[int]] = {}
    for place, name in enumerate(names):
        by_name.setdefault(name, []).append(place)
    places = []
    for column in asked:
        if isinstance(column, int):
            if not -len(names) <= column < len(names):
                raise IndexError(f"{label} has {len(names)} columns, and so none at {column}")
            places.append(column % len(names))
        elif names and isinstance(names[0], int):
            raise KeyError(f"{label} has no header, and so no column {column!r}. Give places.")
        elif len(found := by_name.get(column) or by_name.get(column.strip(), [])) > 1:
            raise ValueError(f"{label} has the column {column!r} at {found}. Give one of these.")
        elif not found:
            raise no_such("column", column, names, label)
        else:
            places += found
    return places


def refusal(
    label: str, names: Sequence[Any], column: int, odd: OddValueError, value: str, where: str
) -> ValueError:
    others = [name for place, name in enumerate(names) if place != column]
    advice = "Mend it, or leave it out with `columns`."
    if odd.fault == _ROUNDED:
        advice = 'An integer dtype such as dtype="int64" keeps it, and dtype="float64" rounds it.'
    return ValueError(
        f"column {names[column]!r:.200} of {label} {odd.fault}: its first odd value is "
        f"{value:.200}, {where}. {advice} The other columns are {others!r:.2000}."
    )


def as_numbers(column: Any, asked: DType | None) -> Array:
    """The values of a column of Arrow's numbers, in a dtype that loses nothing on the way."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if asked is not None and asked.kind in "iub":
        fault = f"has a value that {asked} cannot hold"
        if column.null_count:
            raise OddValueError(pc.index(column.is_null(), True).as_py(), fault)
        exact = cast(column, pa.uint8() if asked.kind == "b" else pa.from_numpy_dtype(asked), fault)
        values = exact.to_numpy()
        if asked.kind == "b" and values.max(initial=0) > 1:
            raise OddValueError(int(np.argmax(values > 1)), fault)
        return values  # type: ignore[no-any-return]
    is_decimal = pa.types.is_decimal(column.type)
    if asked is None and (pa.types.is_integer(column.type) or is_decimal):
        least, most = (x.as_py() or 0 for x in pc.min_max(column).values())
        if max(-least, most) > EXACT_INTEGERS:
            require_exact(list(enumerate(column.to_pylist())))
    if not pa.types.is_floating(column.type):
        # Arrow's own way from a decimal can miss the nearest float.
        column = (column.cast(pa.string()) if is_decimal else column).cast(pa.float64(), safe=False)
    return column.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]


def require_exact(integers: Sequence[tuple[int, Any]]) -> None:
    """Each comes after its place."""
    for place, integer in integers:
        if integer is not None and integer == int(integer) != float(integer):
            raise OddValueError(place, _ROUNDED)


def cast(column: Any, to: Any, fault: str) -> Any:
    """Arrow does not say where a cast has failed, so this halves its way there."""

    def fails(last: int) -> bool:
        try:
            column[: last + 1].cast(to)
        except pa.ArrowInvalid:
            return True
        return False

    try:
        return column.cast(to)
    except pa.ArrowInvalid:
        raise OddValueError(bisect.bisect(range(len(column)), False, key=fails), fault) from None
