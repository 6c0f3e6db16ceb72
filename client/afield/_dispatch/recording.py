"""Tells the tapes of each op that is issued, and tracks which tensors share memory."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from afield._runtime import ambient_state
from afield._runtime.waiting import next_id
from afield_core.op import CONSTANT, Effect, Gradient, Op
from afield_core.ops import variables
from afield_core.ops.elementwise import COPY

if TYPE_CHECKING:
    from afield._array.tensor import Tensor
    from afield._dispatch.handle import Handle

WRITES = (Effect.UPDATE, Effect.ASSIGN)
# An enum's member is slow to look up, and each op asks for this one.
_VIEW = Effect.VIEW


class Storage:
    """The client's record of one block of memory on a worker, held by each tensor that uses it.

    A tensor that was never viewed or written has none.
    """

    # With these defaults and no `__init__`, making one runs no Python.
    owner: weakref.ref[Handle]
    has_views = False
    # The id of the variable whose reads share it, if a tape or a trace has seen one.
    variable = 0
    # Ids only rise, so they serve as the clock. It is touched just before some writes.
    written_at = touched_at = 0
    written_by = ""
    # For a tensor that is made of others: their storages.
    parts: Sequence[Storage] = ()

    def note_write(self, when: int, site: str) -> None:
        self.written_at, self.written_by = when, site


@dataclass(slots=True)
class Event:
    """One issued op, as a tape is told of it."""

    op: Op
    operands: Sequence[Any]
    attributes: Mapping[str, Any]
    results: Sequence[Tensor]
    site: str
    # Its operands are read just before this time, and its results and its write come at it.
    when: int
    # For an op of a traced function: the tensor of this call for each traced one, by id.
    bindings: Mapping[int, Tensor] | None = None


class Recorder(Protocol):
    """Whatever is told of the ops in a block: a tape, a trace, or a custom gradient's checks."""

    def record(self, event: Event) -> None:
        """For a write, this comes before the storage notes it."""


def pseudo_op(name: str, gradient: Gradient | None) -> Op:
    """Stands on a tape for a step that is no op of the table. It is never issued."""
    return replace(COPY, name=name, gradient=gradient)


# Its operands are a variable and a value, and it has a `mode`.
ASSIGNMENT = pseudo_op("the assignment", CONSTANT)


def storage_of(tensor: Handle) -> Storage:
    if tensor._storage is None:
        storage = Storage()
        storage.owner = weakref.ref(tensor)
        tensor._storage = storage
    return tensor._storage


def before_write(targets: Sequence[Handle]) -> None:
    """A storage notes a write once it is queued, and an interrupt could come between the two."""
    for target in targets:
        storage_of(target).touched_at = next_id()


def is_unchanged(tensor: Handle, since: int) -> bool:
    storage = tensor._storage
    return not storage or not (
        storage.variable or storage.written_at > since or storage.touched_at > since
    )


def share_storage(view: Handle, storage: Storage) -> None:
    view._storage, storage.has_views = storage, True


def tell_tapes(
    op: Op,
    operands: Sequence[Any],
    attributes: Mapping[str, Any],
    results: Sequence[Tensor],
    site: str,
    bindings: Mapping[int, Tensor] | None = None,
) -> None:
    """Tell the tapes in force of an op that was just issued, and note its views and its write."""
    effect, when = op.effect, next_id()
    if effect is _VIEW:
        for result in results:
            share_storage(result, storage_of(operands[0]))
        # No other op turns a variable into a tensor.
        if op is variables.READ:
            storage_of(operands[0]).variable = operands[0]._id
    if recorders := ambient_state.current.get().tapes:
        event = Event(op, operands, attributes, results, site, when, bindings)
        for recorder in recorders:
            recorder.record(event)
    if effect in WRITES:
        storage_of(operands[0]).note_write(when, site)
