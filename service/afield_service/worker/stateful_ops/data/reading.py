"""`af.read` and `af.describe` in the helper: joins the files of a pattern, and shares out rows."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from afield_core.dtypes import DType
from afield_core.spec import Array, Shape
from afield_service.config.data_roots import is_url, shown
from afield_service.worker.processes.conveyor import SLOT_BYTES, Conveyor, Order, Room
from afield_service.worker.stateful_ops.data.formats import choice
from afield_service.worker.stateful_ops.data.formats.stored import Outlet, Stored, Wanted, box_of
from afield_service.worker.stateful_ops.data.stores.file import changed
from afield_service.worker.stateful_ops.data.stores.roots import Roots
from afield_service.worker.stateful_ops.data.threads import REQUESTS, in_order

# So many of a pattern's files stay open after the first look. The others are opened again.
_KEPT_OPEN = 64
# Fewer tasks run at once if their chunks would take more than this together.
_SCRATCH_BYTES = 256 * 2**20
# A table of unknown length grows by this share at a time.
_GROWTH = 1 / 16


@dataclass
class _Part:
    """One file's rows in the result. As plain values, it tells another worker what to read."""

    location: str
    version: str
    # None for all of a file whose rows are not counted.
    rows: range | None
    marks: Any = None
    kept: Stored | None = None


@dataclass
class _Plan:
    """The result, and the files that it comes from."""

    shape: Shape
    dtype: DType
    order: Order
    wanted: Wanted
    chunk_bytes: int
    parts: list[_Part] = field(default_factory=list)
    remark: str = ""


def read(
    conveyor: Conveyor,
    *,
    roots: Roots,
    threads: int,
    url: str,
    name: str | None,
    columns: Sequence[str | int] | None,
    dtype: str | None,
    rows: Sequence[int | None] | None,
    spreads_from: int | None = None,
    share: dict[str, Any] | None = None,
) -> dict[str, Any] | None:
    """Reads the array, or a `share` of it. From `spreads_from` bytes it gives a plan to share."""
    wanted = Wanted(name, columns, None if dtype is None else np.dtype(dtype))
    if share:
        plan = _from_share(wanted, **share)
    else:
        span = None if rows is None else slice(*rows)
        plan = _survey(roots.expand(url), roots, wanted, span, spreads_from is not None, threads)
        size = math.prod(plan.shape)
        if spreads_from is not None and size > 1 and size * plan.dtype.itemsize >= spreads_from:
            return {"remark": plan.remark, "plan": _to_share(plan)}
    _Reading(plan, conveyor, roots, threads).run()
    return {"remark": plan.remark} if plan.remark else None


def _to_share(plan: _Plan) -> dict[str, Any]:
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


def _from_share(
    wanted: Wanted,
    shape: list[int],
    dtype: str,
    order: Order,
    columns: Any,
    chunk_bytes: int,
    parts: list[Any],
) -> _Plan:
    own = [_Part(where, version, range(*rows), marks) for where, version, marks, *rows in parts]
    return _Plan(
        tuple(shape), np.dtype(dtype), order, wanted._replace(columns=columns), chunk_bytes, own
    )


def _at_once(location: str, threads: int) -> int:
    return REQUESTS if is_url(location) else threads


def _survey(
    locations: list[str],
    roots: Roots,
    wanted: Wanted,
    rows: slice | None,
    counts: bool,
    threads: int,
) -> _Plan:
    first = choice.find(locations[0], roots, wanted)
    if not first.shape and (rows or locations[1:]):
        advice = "Leave out `rows`." if rows else "A pattern joins files by their rows."
        raise IndexError(
            f"the array of {first.label} is a single number, and has no rows. {advice}"
        )
    takes_all = wanted.columns is None and wanted.name is None
    if (
        first.columns
        and not takes_all
        and wanted.name is None
        and len(set(first.columns)) == len(set(wanted.columns or ()))
    ):
        # Places are those in the first file. In the others, the same names may stand elsewhere.
        wanted = wanted._replace(columns=first.columns) if locations[1:] else wanted
    is_from_start = rows and (rows.start or 0) >= 0 and (rows.stop or 0) >= 0
    most = rows.stop if rows and is_from_start else None
    shape = first.shape[:1] if first.is_table and wanted.name is not None else first.shape
    plan = _Plan(shape, first.dtype, first.order, wanted, 0)

    def look(place: int) -> Stored:
        found = choice.find(locations[place], roots, wanted) if place else first
        _require_fit(found, first, takes_all)
        if found.gives_rows and (rows or counts):
            with choice.blaming(found.label):
                found.count(most, 1 if locations[1:] else threads)
        return found

    lengths = []
    for place, found in enumerate(
        in_order(look, range(len(locations)), _at_once(locations[0], threads))
    ):
        if takes_all and first.columns and found.columns != first.columns:
            plan.wanted = wanted._replace(columns=first.columns)
        is_kept = place < _KEPT_OPEN and found.columns == first.columns
        own = (
            range(found.shape[0] if found.shape else 1)
            if rows or counts or not found.gives_rows
            else None
        )
        plan.parts.append(
            _Part(locations[place], found.version, own, found.marks, found if is_kept else None)
        )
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


class _Reading:
    """Runs the tasks of a plan's files side by side, and takes their outcomes in order."""

    def __init__(self, plan: _Plan, conveyor: Conveyor, roots: Roots, threads: int) -> None:
        self._plan, self._conveyor, self._roots = plan, conveyor, roots
        location = plan.parts[0].location if plan.parts else ""
        # A large chunk as it is stored, as it is decoded, and the part of it that is wanted.
        each_bytes = 3 * plan.chunk_bytes if plan.chunk_bytes > SLOT_BYTES else 0
        most = max(1, _SCRATCH_BYTES // max(each_bytes, 1))
        self._threads = min(_at_once(location, threads), most)
        # Small ones are covered by what a helper may use on top of the memory limit.
        self._scratch_bytes = each_bytes if each_bytes > _SCRATCH_BYTES else 0
        # A task keeps its slot while it waits for a server, so those need many.
        conveyor.open_slots(self._threads, 0 if is_url(location) else plan.chunk_bytes)
        self._cores = threading.Semaphore(threads)
        self._grows = any(part.rows is None for part in plan.parts)
        # The text of a table that grows is fetched ahead, so its tasks only parse.
        self._tasks_at_once = threads if self._grows else self._threads
        # The rows that the worker has room for, and those that tasks have given.
        self._room = self._given = 0

    def run(self) -> None:
        plan = self._plan
        self._make_room(plan.shape[0] if plan.shape else 1, self._scratch_bytes)
        if math.prod(plan.shape) or self._grows:
            for _ in in_order(self._require_unchanged, self._finished(), self._threads):
                pass
        if self._grows:
            self._make_room(self._given)

    def _make_room(self, rows: int, scratch_bytes: int = 0) -> None:
        plan, self._room = self._plan, rows
        shape = (rows, *plan.shape[1:]) if plan.shape else ()
        self._conveyor.ask(Room(shape, plan.dtype, plan.order, scratch_bytes))

    def _outlet(self, shift: int) -> Outlet:
        return Outlet(self._conveyor, self._plan.dtype, shift, len(self._plan.shape), self._cores)

    def _finished(self) -> Iterator[Stored]:
        for outcome in in_order(lambda task: task(), self._tasks(), self._tasks_at_once):
            if isinstance(outcome, Stored):
                self._plan.remark = self._plan.remark or outcome.remark
                yield outcome
            elif outcome is not None:
                self._append(outcome)

    def _append(self, values: Array) -> None:
        rows = range(self._given, self._given + len(values))
        if rows.stop > self._room:
            self._make_room(max(rows.stop, int(self._room * (1 + _GROWTH))))
        self._outlet(0).put(box_of(values.shape, rows), values)
        self._given = rows.stop

    def _tasks(self) -> Iterator[Callable[[], Array | Stored | None]]:
        """After a file's tasks comes one that gives the file."""
        parts = [part for part in self._plan.parts if part.rows is None or part.rows]
        start = 0
        for part, found in zip(parts, in_order(self._opened, parts, self._threads), strict=True):
            rows = part.rows or range(0)
            with _blaming(found):
                for task in found.tasks(rows, self._outlet(start - rows.start)):
                    yield functools.partial(_run, task, found)
            yield functools.partial(lambda done: done, found)
            start += len(rows)

    def _opened(self, part: _Part) -> Stored:
        found, part.kept = (
            part.kept or choice.find(part.location, self._roots, self._plan.wanted),
            None,
        )
        if found.version != part.version:
            raise OSError(
                f"{shown(part.location)} changed while it was being read, or the workers see "
                "different files there. Read it again, or on one device and then spread it."
            )
        found.marks = part.marks
        return found

    @staticmethod
    def _require_unchanged(found: Stored) -> None:
        if found.has_changed():
            raise changed(found.label)


def _run(task: Callable[[], Array | None], found: Stored) -> Array | None:
    with _blaming(found):
        return task()


@contextlib.contextmanager
def _blaming(found: Stored) -> Iterator[None]:
    try:
        with choice.blaming(found.label):
            yield
    except ValueError:
        # Halves of two versions look like damage.
        if found.has_changed():
            raise changed(found.label) from None
        raise


def describe(_: Conveyor, *, roots: Roots, threads: int, url: str) -> list[Any]:
    """Each entry's name, shape and dtype. Of a pattern, those that its files can be joined in."""
    locations = roots.expand(url)
    each = in_order(lambda x: choice.describe(x, roots), locations, _at_once(locations[0], threads))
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
