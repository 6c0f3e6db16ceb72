"""Has workers read an array from files or URLs, or tell what those hold."""

from __future__ import annotations

import math
import operator
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from afield._array.tensor import Tensor
from afield._dispatch import placement
from afield._io import requests
from afield._runtime.device import Device, DeviceGroup
from afield._spread import cutting, ordering
from afield._spread.call import settled
from afield._spread.tensor import Cut, joined, unseen
from afield_core.dtypes import DType, canonical
from afield_core.ops.stateful import DESCRIBE_FILE, READ_FILE
from afield_core.spec import Shape, Spec

Rows = slice | range | tuple[int | None, int | None]


class Entry(NamedTuple):
    """An array or a column in a file. The dtype is `object` for what a tensor cannot hold."""

    shape: Shape
    dtype: DType


def read(
    url: str | os.PathLike[str],
    *,
    name: str | None = None,
    rows: Rows | None = None,
    columns: Iterable[str | int] | str | int | None = None,
    dtype: DTypeLike | None = None,
    device: Device | None = None,
) -> Tensor:
    """An array or a table that the workers read from files. The call waits for it.

    `url` is a path on the worker, a URL that fsspec knows, or a pattern such as `part-*.parquet`,
    whose files are joined by rows. `name` picks an array, and `columns` a table's columns, by
    name or by place. `rows` is a slice of the first axis, or its start and stop. On a group, each
    worker reads its own rows of a large result.
    """
    device = placement.for_new_tensor(device)
    request = requests.about(url, name, device) | {
        "name": name,
        "rows": None if rows is None else _as_bounds(rows),
        "columns": None if columns is None else _as_columns(columns),
        "dtype": None if dtype is None else canonical(dtype).name,
    }
    if name is not None and columns is not None:
        raise ValueError("`name` picks one array, and `columns` those of a table. Give just one.")
    limit = {"spreads_from": device._spreads_from} if device._spreads_from < math.inf else {}
    with unseen():
        told, x = requests.ask_one(READ_FILE, requests.first_of(device), request | limit)
        if told and told["remark"]:
            warnings.warn(told["remark"], stacklevel=2)
        if type(device) is not DeviceGroup:
            return x
        if told and "plan" in told:
            return _read_shares(request, told["plan"], device)
        return settled(x, x._spec, device)


def _read_shares(request: dict[str, Any], plan: dict[str, Any], group: DeviceGroup) -> Tensor:
    spec = Spec(tuple(plan["shape"]), np.dtype(plan["dtype"]))
    calls = []
    for cut in cutting.shares(spec.shape[0], group):
        share = {"shape": (cut.length, *spec.shape[1:]), "parts": [*_parts_in(cut, plan["parts"])]}
        calls.append(requests.operands_of(cut.device, request | {"share": plan | share}))
    pieces = [answer.tensor for answer in requests.ask(READ_FILE, calls)]
    x = settled(joined(pieces, 0, group), spec, group)
    ordering.note(x, lambda: np.empty([min(n, 2) for n in spec.shape], bool, plan["order"]))
    return x.wait()


def _parts_in(cut: Cut, parts: list[Any]) -> Iterator[Any]:
    """Each part ends with the start and the stop of a file's rows."""
    first = 0
    for *file, start, stop in parts:
        if own := range(start, stop)[max(cut.start - first, 0) : max(cut.stop - first, 0)]:
            yield (*file, own.start, own.stop)
        first += stop - start


def describe(url: str | os.PathLike[str], *, device: Device | None = None) -> dict[Any, Entry]:
    """The shape and dtype of each array or column in a file, by name. A worker looks at it.

    An array without a name is under None, and a column without a header under its place.
    """
    device = placement.for_new_tensor(device)
    request = requests.about(url, None, device)
    with unseen():
        entries = requests.ask_one(DESCRIBE_FILE, requests.first_of(device), request).told
    return {name: Entry(tuple(shape), np.dtype(dtype)) for name, shape, dtype in entries}


def _as_bounds(rows: Any) -> list[int | None]:
    if isinstance(rows, tuple | list) and len(rows) == 2:
        rows = slice(*rows)
    if not isinstance(rows, slice | range) or rows.step not in (None, 1):
        raise ValueError(
            f"rows is one run of rows, such as slice(100, 200) or (100, 200), not {rows!r:.80}"
        )
    return [None if end is None else operator.index(end) for end in (rows.start, rows.stop)]


def _as_columns(columns: Any) -> list[str | int]:
    is_several = isinstance(columns, Iterable) and not isinstance(columns, str | bytes)
    given = list(columns) if is_several else [columns]
    is_plain = [isinstance(x, str | int | np.integer) and not isinstance(x, bool) for x in given]
    # A set would put them in any order.
    if not (given and all(is_plain)) or isinstance(columns, set | frozenset):
        raise ValueError(f"columns is a list of one or more names or places, not {columns!r:.80}")
    return [str(x) if isinstance(x, str) else int(x) for x in given]
