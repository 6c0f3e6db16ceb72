"""`af.read` in the helper: runs the tasks of a plan's files, and joins what they give."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from afield_core.spec import Array
from afield_service.config.data_roots import is_url, shown
from afield_service.worker.processes.conveyor import SLOT_BYTES, Conveyor, Room
from afield_service.worker.stateful_ops.data import survey
from afield_service.worker.stateful_ops.data.formats import choice
from afield_service.worker.stateful_ops.data.formats.stored import Outlet, Stored, Wanted, box_of
from afield_service.worker.stateful_ops.data.stores.file import changed
from afield_service.worker.stateful_ops.data.stores.roots import Roots
from afield_service.worker.stateful_ops.data.survey import Part, Plan
from afield_service.worker.stateful_ops.data.threads import in_order

# Fewer tasks run at once if their chunks would take more than this together.
_SCRATCH_BYTES = 256 * 2**20
# A table of unknown length grows by this share at a time.
_GROWTH = 1 / 16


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
        plan = survey.from_share(wanted, **share)
    else:
        span = None if rows is None else slice(*rows)
        plan = survey.plan_of(
            roots.expand(url), roots, wanted, span, spreads_from is not None, threads
        )
        size = math.prod(plan.shape)
        if spreads_from is not None and size > 1 and size * plan.dtype.itemsize >= spreads_from:
            return {"remark": plan.remark, "plan": survey.to_share(plan)}
    _Reading(plan, conveyor, roots, threads).run()
    return {"remark": plan.remark} if plan.remark else None


class _Reading:
    """Runs the tasks of a plan's files side by side, and takes their outcomes in order."""

    def __init__(self, plan: Plan, conveyor: Conveyor, roots: Roots, threads: int) -> None:
        self._plan, self._conveyor, self._roots = plan, conveyor, roots
        location = plan.parts[0].location if plan.parts else ""
        # A large chunk as it is stored, as it is decoded, and the part of it that is wanted.
        each_bytes = 3 * plan.chunk_bytes if plan.chunk_bytes > SLOT_BYTES else 0
        most = max(1, _SCRATCH_BYTES // max(each_bytes, 1))
        # A task with chunks waits for its library's threads, and would leave a core idle.
        spare = plan.chunk_bytes > 0 and threads > 1
        self._threads = min(survey.at_once(location, threads + spare), most)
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
        plan = self._plan
        return Outlet(self._conveyor, plan.dtype, plan.order, shift, len(plan.shape), self._cores)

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

    def _opened(self, part: Part) -> Stored:
        found = part.kept or choice.find(part.location, self._roots, self._plan.wanted)
        part.kept = None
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
