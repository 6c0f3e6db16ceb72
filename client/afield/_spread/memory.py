"""`Memory`: what the views of one spread tensor share, which is its order and its lost writes.

A write may run on one piece and be skipped on another. Its workers then keep the skipped pieces
poisoned, and after any failure or cancel the client audits them before it uses the tensor again.
"""

from __future__ import annotations

import math
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from afield._array.memory import Layout
from afield._array.tensor import Tensor
from afield._dispatch import apply, transfer
from afield._dispatch.recording import Storage, storage_of
from afield._runtime import ambient_state
from afield._runtime.context_failures import ContextFailures
from afield._runtime.stream.entries import Instruction
from afield._runtime.stream.worker_stream import WorkerStream
from afield._runtime.waiting import Request
from afield._spread import queueing
from afield._spread.fitting import Clue, Run, best_order
from afield_core.blocks import order_by
from afield_core.ops.layout import LAYOUT
from afield_core.ops.rules.inference import with_length
from afield_core.spec import Shape
from afield_proto.shares import SHARE_MODULUS
from afield_proto.v1 import stream_pb2 as pb

if TYPE_CHECKING:
    from afield._spread.tensor import SpreadTensor

# A step between elements: so many of those along this axis of the memory's owner, or so many BYTES.
Stride: TypeAlias = tuple[int, int]
BYTES = -1
# An epoch that never comes.
UNAUDITED = -1


class _Question(NamedTuple):
    """The read of a piece's layout."""

    stream: WorkerStream
    request: Request

    def wait(self) -> None:
        scopes = self.stream.scopes
        scopes.wait((self.request,), scopes.in_force(), None, self.stream.flush)

    def answer(self) -> Layout | None:
        """None until it has come, and for a piece that has failed."""
        told = self.request.outcome if self.request.is_done else None
        return Layout.of(told.tolist()) if type(told) is np.ndarray else None


class Memory:
    """The memory that NumPy would have for a spread tensor and its views.

    Threads queue writes and end audits under `lock`. None waits with it.
    """

    def __init__(self, owner: Tensor, axis: int | None, failures: ContextFailures) -> None:
        self.shape, self.itemsize = owner.shape, owner.dtype.itemsize
        self.axis = axis
        # The owner's axes from the outermost, or the question that will tell them.
        self.order: Shape | _Question | None = None
        # Whether the pieces of its views may mislead about that order.
        self._hides_order = False
        self.views = weakref.WeakValueDictionary[int, "SpreadTensor"]()
        # Whether tensors that are not among `views` may reach it.
        self.is_shared = False
        # Its old values are no result, so a skipped write must never bring them back.
        self.is_being_built = False
        self.lock = threading.RLock()
        # Counts its writes and the verdicts on them. The second is what the last audit covered.
        self._changes = self._audited = 0
        # For a tensor that is kept: adds to the entries of each write, as that is queued.
        self.on_write: Callable[[list[Any]], list[Any]] | None = None
        self._failures, self._epoch = failures, failures.epoch

    def ask_order(self, pieces: Sequence[Tensor]) -> None:
        """Before the owner can be dropped. Only a reshape waits for the answer."""
        if self.order is not None:
            return
        if sum(length > 1 for length in self.shape) < 2:
            self.order = tuple(range(len(self.shape)))
            return
        # One row does not show where the spread axis lies, and a user's piece may have gaps.
        self._hides_order = any(
            (self.axis is not None and piece.shape[self.axis] == 1)
            or (self.is_shared and storage_of(piece).owner() is not piece)
            for piece in pieces
        )
        self.order = _ask_layout(max(pieces, key=lambda x: (not x._placed.stream.failure, x.size)))

    def secure_order(self) -> None:
        """Wait for its order, if the pieces of its views may not show that to a later client."""
        if self._hides_order:
            self.known_order()

    def bytes_of(self, stride: Stride) -> int:
        axis, steps = stride
        if axis == BYTES or not steps:
            return steps
        order = self.known_order()
        inner = [self.shape[each] or 1 for each in order[order.index(axis) + 1 :]]
        return steps * self.itemsize * math.prod(inner)

    def order_so_far(self) -> Shape:
        """Empty if it would have to be waited for."""
        order = self.order
        if not isinstance(order, _Question):
            return order or ()
        return tuple(order_by(layout.strides)) if (layout := order.answer()) else ()

    def known_order(self) -> Shape:
        if isinstance(question := self.order, _Question):
            question.wait()
        self.order = order = self.order_so_far() or self._order_from_views()
        return order

    def _order_from_views(self) -> Shape:
        """For when the piece that was asked has failed, or an earlier client has asked it."""
        asked = [
            (view._steps, x.shape, _ask_layout(x))
            for view in list(self.views.values())
            for x in view._pieces
            if x.size and not x._placed.stream.failure
        ]
        clues = set()
        for steps, lengths, question in asked:
            question.wait()
            if layout := question.answer():
                clues.add(self._clue(steps, lengths, layout))
        return best_order(len(self.shape), clues)

    def _clue(self, steps: Sequence[Stride], lengths: Shape, layout: Layout) -> Clue:
        shape = self.shape
        if self.axis is not None:
            row = self.itemsize * math.prod(with_length(shape, self.axis, 1))
            shape = with_length(shape, self.axis, max(layout.storage_bytes // row, 1))
        runs = [
            Run(axis, abs(count), abs(stride) // self.itemsize, is_long=length > 1)
            for (axis, count), stride, length in zip(steps, layout.strides, lengths, strict=True)
            if axis != BYTES and count and shape[axis] != 1
        ]
        return Clue(shape, tuple(runs))

    def note_write(self) -> None:
        if self._changes == self._audited:
            self._epoch = self._failures.epoch
        self._changes += 1

    def distrust(self) -> None:
        """For one that another client has written: its first use audits it."""
        self._changes, self._epoch = self._changes + 1, UNAUDITED

    @property
    def is_due(self) -> bool:
        return self._changes != self._audited and self._epoch != self._failures.epoch

    def audit_if_due(self) -> None:
        if self.is_due:
            self.audit()

    def audit(self, timeout_s: float | None = None) -> None:
        """Wait for its writes. If one has run on only some pieces, fail them all."""
        while self._changes != self._audited:
            with self.lock:
                changes, epoch = self._changes, self._failures.epoch
            held = {storage_of(x): x for view in list(self.views.values()) for x in view._pieces}
            pieces = [x for x in held.values() if not x._placed.stream.failure]
            answers = zip(pieces, queueing.outcomes_of(pb.AUDIT, pieces, timeout_s), strict=True)
            told = [(x, answer) for x, answer in answers if type(answer) is pb.LostWrites]
            with self.lock:
                if not any(answer.are_any for _, answer in told):
                    self._audited, self._epoch = changes, epoch
                    return
                # Else another thread has changed it meanwhile, and the answers are out of date.
                if changes == self._changes:
                    self._epoch = epoch
                    self._judge(told)
                    return

    def _judge(self, told: Sequence[tuple[Tensor, pb.LostWrites]]) -> None:
        pieces, answers = zip(*told, strict=True)
        harmed = [piece for piece, answer in told if answer.are_any]
        if any(x.is_broken for x in answers) or sum(x.shares for x in answers) % SHARE_MODULUS:
            _fail(pieces, harmed[0])
        elif any(answer.is_raised for answer in answers):
            _settle([(piece, 0) for piece in harmed])
        else:
            # The old values come back once the program has had the error.
            return
        self._audited = self._changes = self._changes + 1


def _ask_layout(piece: Tensor) -> _Question:
    stream = piece._placed.stream
    # A view is made whatever is cancelled.
    with ambient_state.changed(scope=stream.scopes.uncancellable, device=None, tapes=()):
        layout = apply(LAYOUT, piece)
    return _Question(stream, stream.ask(pb.READ, layout._id, flush=False, is_counted=False))


def _fail(pieces: Sequence[Tensor], failed: Tensor) -> None:
    stream = failed._placed.stream
    with ambient_state.changed(scope=stream.scopes.uncancellable, device=None, tapes=()):
        # An empty view of it brings its failure to each of the others.
        nothing = failed[None][:0]
        carriers = transfer.copy_all([(nothing, piece.device) for piece in pieces])
        _settle([(piece, carrier._id) for piece, carrier in zip(pieces, carriers, strict=True)])


def _settle(verdicts: Sequence[tuple[Tensor, int]]) -> None:
    transfer.put_together(
        [(x._placed.stream, Instruction((pb.SETTLE, x._id, source))) for x, source in verdicts]
    )


def _of_parts(name: str, time: str) -> Any:
    """A field that is read from the part with the latest such time, and set on all."""

    def get(joint: Storage) -> Any:
        return getattr(max(joint.parts, key=operator.attrgetter(time)), name)

    def put(joint: Storage, value: Any) -> None:
        for part in joint.parts:
            setattr(part, name, value)

    return property(get, put)


class JointStorage(Storage):
    """That of a tensor which is made of others. A write to any of them is one to it, and back."""

    def __init__(self, parts: Iterable[Storage]) -> None:
        self.parts = [*{leaf: None for each in parts for leaf in each.parts or [each]}]
        self.has_views = True

    written_at, touched_at = (
        _of_parts("written_at", "written_at"),
        _of_parts("touched_at", "touched_at"),
    )
    written_by = _of_parts("written_by", "written_at")
