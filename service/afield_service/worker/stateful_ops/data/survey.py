"""Looks at the files of a read, and plans which of their rows make up the result."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from afield_core.dtypes import DType
from afield_core.spec import Shape
from afield_service.config.data_roots import is_url
from afield_service.worker.processes.conveyor import Conveyor, Order
from afield_service.worker.stateful_ops.data.formats import choice
from afield_service.worker.stateful_ops.data.formats.stored import Stored, Wanted
from afield_service.worker.stateful_ops.data.stores.roots import Roots
from afield_service.worker.stateful_ops.data.threads import REQUESTS, in_order

# So many of a pattern's files stay open after the first look. The others are opened again.
_KEPT_OPEN = 64


@dataclass
class Part:
    """One file's rows in the result. As plain values, it tells another worker what to read."""

    location: str
    version: str
    # None for all of a file whose rows are not counted.
    rows: range | None
    marks: Any = None
    kept: Stored | None = None


@dataclass
class Plan:
    """The result, and the files that it comes from."""

    shape: Shape
    dtype: DType
    order: Order
    wanted: Wanted
    chunk_bytes: int
    parts: list[Part] = field(default_factory=list)
    remark: str = ""


def to_share(plan: Plan) -> dict[str, Any]:
    return {
        "shape": plan.shape,
        "dtype": plan.dtype.name,
        "order": plan.order,
        "columns": plan.wanted.columns,
        "chunk_bytes": plan.chunk_bytes,
        "parts": [
            (part.location, part.version, part.marks, part.rows.start, part.rows.stop)
            for part in plan.parts
            if part.rows
        ],
    }


def from_share(
    wanted: Wanted,
    shape: list[int],
    dtype: str,
    order: Order,
    columns: Any,
    chunk_bytes: int,
    parts: list[Any],
) -> Plan:
    own = [Part(where, version, range(*rows), marks) for where, version, marks, *rows in parts]
    return Plan(
        tuple(shape), np.dtype(dtype), order, wanted._replace(columns=columns), chunk_bytes, own
    )


def at_once(location: str, threads: int) -> int:
    return REQUESTS if is_url(location) else threads


def plan_of(
    locations: list[str],
    roots: Roots,
    wanted: Wanted,
    rows: slice | None,
    counts: bool,
    threads: int,
) -> Plan:
    """`counts` asks for the number of rows even where a file does not tell it."""
    first = choice.find(locations[0], roots, wanted)
    if not first.shape and (rows or locations[1:]):
        advice = "Leave out `rows`." if rows else "A pattern joins files by their rows."
        raise IndexError(
            f"the array of {first.label} is a single number, and has no rows. {advice}"
        )
    takes_all = wanted.columns is None and wanted.name is None
    asked, names = wanted.columns or (), first.columns or ()
    if asked and locations[1:] and len(set(names)) == len(set(asked)):
        # Places are those in the first file. In the others, the same names may stand elsewhere.
        wanted = wanted._replace(columns=names)
    is_from_start = rows and (rows.start or 0) >= 0 and (rows.stop or 0) >= 0
    most = rows.stop if rows and is_from_start else None
    shape = first.shape[:1] if first.is_table and wanted.name is not None else first.shape
    plan = Plan(shape, first.dtype, first.order, wanted, 0)

    grows = first.gives_rows and not (rows or counts)

    def look(place: int) -> Stored:
        found = choice.find(locations[place], roots, wanted) if place else first
        _require_fit(found, first, takes_all)
        if found.gives_rows and not grows:
            with choice.blaming(found.label):
                found.count(most, 1 if locations[1:] else threads)
        return found

    lengths = []
    looks = in_order(look, range(len(locations)), at_once(locations[0], threads))
    for place, found in enumerate(looks):
        if takes_all and first.columns and found.columns != first.columns:
            plan.wanted = wanted._replace(columns=first.columns)
        own = None if grows else range(found.shape[0] if found.shape else 1)
        kept = found if place < _KEPT_OPEN and found.columns == first.columns else None
        plan.parts.append(Part(locations[place], found.version, own, found.marks, kept))
        plan.dtype = _joint_dtype(plan.dtype, found, wanted)
        plan.chunk_bytes = max(plan.chunk_bytes, found.chunk_bytes)
        plan.remark = plan.remark or found.remark
        lengths.append(len(own or ()))
    span, start = range(sum(lengths))[rows or slice(None)], 0
    for part, length in zip(plan.parts, lengths, strict=True):
        if part.rows is not None:
            part.rows = range(max(span.start - start, 0), min(span.stop - start, length))
        start += length
    plan.shape = (len(span), *shape[1:]) if shape else ()
    return plan


def _joint_dtype(so_far: DType, found: Stored, wanted: Wanted) -> DType:
    if wanted.dtype is not None:
        return wanted.dtype
    joint = np.result_type(so_far, found.dtype)
    if joint.kind in "fc" and any(
        x.kind in "iu" and x.itemsize == 8 for x in (so_far, found.dtype)
    ):
        raise TypeError(
            f"{found.label} holds {found.dtype} and the files before it {so_far}, and no dtype has "
            "every value of both. Choose one with `dtype`."
        )
    return joint


def _require_fit(found: Stored, first: Stored, takes_all: bool) -> None:
    if found is first:
        return
    if (found.is_table, found.gives_rows) != (first.is_table, first.gives_rows):
        raise ValueError(f"{found.label} and {first.label} are not in one format")
    if takes_all and sorted(found.columns or ()) != sorted(first.columns or ()):
        raise ValueError(
            f"{found.label} has the columns {found.columns or 'of no name'!r:.1000}, and "
            f"{first.label} has {first.columns or 'those of no name'!r:.1000}. Choose some that "
            "all have with `columns`."
        )
    if found.fields and first.fields and found.fields[0] != first.fields[0]:
        raise ValueError(
            f"{found.label} and {first.label} have no header, and their values start in different "
            "columns. Give them headers."
        )
    if not found.shape or found.shape[1:] != first.shape[1:]:
        raise ValueError(
            f"the rows of {found.label} have the shape {found.shape[1:]}, and those of "
            f"{first.label} have {first.shape[1:]}, so they cannot be joined"
        )


def describe(_: Conveyor, *, roots: Roots, threads: int, url: str) -> list[Any]:
    """Each entry's name, shape and dtype. Of a pattern, those that its files can be joined in."""
    locations = roots.expand(url)
    each = in_order(lambda x: choice.describe(x, roots), locations, at_once(locations[0], threads))
    contents = next(each)
    for other in each:
        joined = {}
        for name, (shape, dtype) in contents.items():
            more, other_dtype = other.get(name, ((), dtype))
            if shape and more and shape[1:] == more[1:]:
                is_numeric = dtype.kind in "biufc" and other_dtype.kind in "biufc"
                dtype = np.result_type(dtype, other_dtype) if is_numeric else np.dtype(object)
                joined[name] = (shape[0] + more[0], *shape[1:]), dtype
        contents = joined
    return [
        (name, shape, dtype.name if dtype.kind in "biufc" else "object")
        for name, (shape, dtype) in contents.items()
    ]
