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
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from afield._array.tensor import Tensor
from afield._dispatch import apply, transfer
from afield._dispatch.recording import Storage, storage_of
from afield._runtime import ambient_state
from afield._runtime.context_failures import ContextFailures
from afield._runtime.stream.entries import Instruction
from afield._runtime.stream.worker_stream import WorkerStream
from afield._runtime.waiting import Request
from afield._spread import queueing
from afield_core.ops.layout import LAYOUT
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


class Memory:
    """The memory that NumPy would have for a spread tensor and its views.

    Threads queue writes and end audits under `lock`. None waits with it.
    """

    def __init__(self, owner: Tensor, failures: ContextFailures) -> None:
        self.shape, self.itemsize = owner.shape, owner.dtype.itemsize
        # The owner's axes from the outermost, or the question that will tell them.
        self.order: Shape | tuple[WorkerStream, Request] | None = None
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
        piece = max(pieces, key=lambda each: (not each._placed.stream.failure, each.size))
        stream = piece._placed.stream
        # A view is made whatever is cancelled.
        with ambient_state.changed(scope=stream.scopes.uncancellable, device=None, tapes=()):
            layout = apply(LAYOUT, piece)
        self.order = stream, stream.ask(pb.READ, layout._id, flush=False, is_counted=False)

    def bytes_of(self, stride: Stride) -> int:
        axis, steps = stride
        if axis == BYTES or not steps:
            return steps
        order = self._known_order()
        inner = [self.shape[each] or 1 for each in order[order.index(axis) + 1 :]]
        return steps * self.itemsize * math.prod(inner)

    def _known_order(self) -> Shape:
        order: Any = self.order
        if order and type(order[0]) is WorkerStream:
            stream, request = order
            stream.scopes.wait((request,), stream.scopes.in_force(), None, stream.flush)
            # A tensor that has failed has no order.
            is_told = type(request.outcome) is np.ndarray
            order = self.order = order_of(request.outcome[4:] if is_told else [0] * len(self.shape))
        return order  # type: ignore[no-any-return]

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


def order_of(strides: Sequence[int]) -> Shape:
    """The axes from the outermost."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))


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
