"""Encodes the entries of a stream's queue as batches of 64-bit words."""

from __future__ import annotations

import array
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from afield._runtime.stream.counters import Counters
from afield._runtime.stream.entries import Entry, Instruction
from afield._runtime.stream.small_uploads import SmallUploads
from afield._runtime.waiting import Request
from afield_core.failure import Failure
from afield_proto import limits
from afield_proto.encoding import bodies, codec
from afield_proto.stream.outbox import BulkTransfer, Outbox, write_payload
from afield_proto.v1 import stream_pb2 as pb

if TYPE_CHECKING:
    from afield._dispatch.planning import Plan
    from afield._runtime.cancel_scope import CancelScope

_BATCH_WORDS = 32_768


class BatchBuilder:
    """One batch that is being filled, with the constants and arrays that go with it."""

    bulk: BulkTransfer | None = None
    # Answered once it has been sealed.
    awaited_by: tuple[Request, ...] = ()
    array_bytes = 0
    inline_bytes = 0

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self.words: list[int] = []
        # By identity, since `1 == 1.0` and `0.0 == -0.0`. Holding a value keeps its id its own.
        self._constants: dict[int, tuple[int, Any]] = {}

    # These are made when first needed, which in a round trip they are not.
    @functools.cached_property
    def batch(self) -> pb.Batch:
        return pb.Batch()

    @functools.cached_property
    def envelope(self) -> pb.Envelope:
        return pb.Envelope()

    @functools.cached_property
    def uploads(self) -> SmallUploads:
        return SmallUploads()

    def constant(self, value: Any) -> int:
        known = self._constants.get(id(value))
        if known is None:
            known = self._constants[id(value)] = -len(self._constants), value
            codec.write_value(value, self.batch.constants.add())
        return known[0]

    def seal(self, outbox: Outbox) -> int:
        """Gives its weight among the queued work."""
        made = vars(self)
        if "envelope" in made:
            self.batch.words = array.array("q", self.words).tobytes()
            self.envelope.batches.append(self.batch)
            outbox.add(
                pb.ENVELOPE, self.envelope.SerializeToString(), self.bulk, made.get("uploads")
            )
            nbytes = self.batch.ByteSize()
        elif self.words:
            outbox.add(pb.BATCH, body := bodies.write_batch(self.words, made.get("batch")))
            nbytes = len(body)
        else:
            return self.array_bytes
        return limits.BATCH_BYTE_WEIGHT * (nbytes + limits.BATCH_OVERHEAD_BYTES) + self.array_bytes


class Packer:
    """Encodes entries, and remembers which definitions and scopes the worker has been told of.

    Only afield-sender changes it. Other threads read its counts, and take no lock.
    """

    def __init__(
        self, most_definitions: int, lineage_of: Callable[[CancelScope], list[CancelScope]]
    ) -> None:
        self._most_definitions, self._lineage_of = most_definitions, lineage_of
        self.counters = Counters()
        self._slots: dict[int, Plan] = {}
        self._defined = 0
        # A worker starts in scope 0, the uncancellable one.
        self._scope_id, self._known_scopes = 0, {0}
        self._site = ""
        # The first question after the last op, and the count of ops before it. Its answer shows
        # that they have all run.
        self.confirmation_id = self._ops_asked_after = 0

    @property
    def needs_confirmation(self) -> bool:
        """Whether ops have been packed since the last question."""
        return self.counters.ops != self._ops_asked_after

    def fill(
        self, builder: BatchBuilder, entry: Entry, take: Callable[[], Entry], waiting: int
    ) -> bool:
        """Pack `entry` and up to `waiting` more. False if the builder was full before that."""
        words, scope, ops = builder.words, None, 0
        while True:
            if type(entry) is list:
                if entry[-1] is not scope:
                    self._enter(scope := entry[-1], builder)
                del entry[-1]
                plan = entry[0]
                entry[0] = plan.slot or self._define(plan, builder)
                for place in plan.scalars:
                    entry[place] = builder.constant(entry[place])
                words += entry
                ops += 1
                is_full = len(words) > _BATCH_WORDS or builder.inline_bytes > builder.most_bytes
            elif type(entry) is int:
                words.append(entry)
                is_full = len(words) > _BATCH_WORDS
            elif type(entry) is tuple:
                if entry[1] is not scope and entry[1] is not None:
                    self._enter(scope := entry[1], builder)
                words += entry[0]
                if self._ops_asked_after != (packed := self.counters.ops + ops):
                    self.confirmation_id, self._ops_asked_after = entry[0][1], packed
                is_full = len(words) > _BATCH_WORDS
            else:
                is_full, scope = self._add_other(entry, builder), None
            if is_full or not waiting:
                self.counters.ops += ops
                return not waiting
            entry = take()
            waiting -= 1

    def _add_other(self, entry: Entry, builder: BatchBuilder) -> bool:
        if isinstance(entry, Request):
            builder.awaited_by += (entry,)
        elif isinstance(entry, Instruction):
            if entry.scope is not None:
                self._enter(entry.scope, builder)
            if entry.site and entry.site != self._site:
                self._site = entry.site
                builder.words += (pb.AT, len(builder.batch.sites))
                builder.batch.sites.append(entry.site)
                builder.inline_bytes += len(entry.site)
            builder.words += entry.words
            builder.array_bytes += entry.nbytes
            match entry.words:
                case (pb.RETIRE, scope_id):
                    self._known_scopes.discard(scope_id)
                case (pb.RECEIVE | pb.RECEIVE_ON, _, 0, *_):
                    self.counters.bytes_sent += entry.nbytes
                case _:
                    self.counters.bytes_copied += entry.nbytes
            if entry.envelope is not None:
                builder.envelope.MergeFrom(entry.envelope)
            if entry.array is not None:
                self._attach(entry, builder)
        is_full = len(builder.words) > _BATCH_WORDS or builder.inline_bytes > builder.most_bytes
        return is_full or builder.bulk is not None

    def _attach(self, upload: Instruction, builder: BatchBuilder) -> None:
        scope = upload.scope
        assert upload.array is not None and scope is not None
        builder.bulk = write_payload(upload.words[1], upload.array, builder.envelope.payloads.add())
        if builder.bulk is None:
            builder.inline_bytes += upload.nbytes
            builder.uploads.owners[upload.words[1]] = scope
            return
        builder.bulk.cancel_check = lambda: Failure.of(scope.reason) if scope.reason else None
        if upload.on_sent:
            builder.bulk.on_finished = upload.on_sent

    def _enter(self, scope: CancelScope, builder: BatchBuilder) -> None:
        if scope.id == self._scope_id:
            return
        if scope.id not in self._known_scopes:
            parent_id = 0
            for ancestor in reversed(self._lineage_of(scope)):
                if ancestor.id not in self._known_scopes:
                    self._known_scopes.add(ancestor.id)
                    ancestor.describe(parent_id, builder.envelope.scopes.add())
                parent_id = ancestor.id
        self._scope_id = scope.id
        builder.words += (pb.ENTER, scope.id)

    def _define(self, plan: Plan, builder: BatchBuilder) -> int:
        index = self._defined % self._most_definitions
        self._defined += 1
        if evicted := self._slots.get(index):
            evicted.slot = 0
        self._slots[index] = plan
        plan.slot = pb.FIRST_SLOT + index
        builder.words += (pb.DEFINE, plan.slot, len(builder.batch.definitions))
        builder.batch.definitions.append(plan.definition)
        builder.inline_bytes += plan.definition.ByteSize()
        return plan.slot
