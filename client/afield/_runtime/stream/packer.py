"""Encodes the entries of a stream's queue as batches of 64-bit words."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from afield._runtime.stream.counters import Counters
from afield._runtime.stream.entries import Entry, Instruction, SmallArray
from afield._runtime.stream.small_uploads import SmallUploads
from afield._runtime.waiting import Request
from afield_core.dtypes import BY_NAME
from afield_core.failure import Failure
from afield_proto import limits
from afield_proto.encoding import bodies, codec
from afield_proto.stream.outbox import BulkTransfer, Outbox, write_payload
from afield_proto.v1 import stream_pb2 as pb

if TYPE_CHECKING:
    from afield._dispatch.planning import Plan
    from afield._runtime.cancel_scope import CancelScope

_BATCH_WORDS = 32_768
# Stands in for the operands of ops that are already cancelled, so that many fit in a batch.
_NO_ARRAY: SmallArray = ((0,), BY_NAME["bool"]), b""


class BatchBuilder:
    """One batch that is being filled, with the constants and arrays that go with it."""

    bulk: BulkTransfer | None = None
    # Answered once it has been sealed.
    awaited_by: tuple[Request, ...] = ()
    array_bytes = 0
    inline_bytes = 0
    # Those of `array_bytes` that lie among the batch's constants.
    _operand_bytes = 0

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self.words: list[int] = []
        # The operand word of each constant. A scalar goes by its identity, since `1 == 1.0` and
        # `0.0 == -0.0`, and holding it keeps that its own.
        self.constants: dict[object, int] = {}
        self._held: list[Any] = []
        self._reals: dict[float, int] = {}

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

    @property
    def is_full(self) -> bool:
        return self.inline_bytes > self.most_bytes or self.bulk is not None

    def add_scalar(self, value: Any) -> int:
        # A loop often works out the same float anew at each step.
        word = self._reals.get(value) if type(value) is float else None
        if word is None:
            constants = self.batch.constants
            word = -len(constants)
            codec.write_value(value, constants.add())
            if type(value) is float and value:
                self._reals[value] = word
        self._held.append(value)
        self.constants[id(value)] = word
        return word

    def add_array(self, array: SmallArray, scope: CancelScope) -> int:
        """A cancel takes it out again, so no other scope shares it."""
        key = _NO_ARRAY if scope.reason else array, scope
        if (word := self.constants.get(key)) is None:
            (shape, dtype), data = key[0]
            word = self.constants[key] = -len(self.batch.constants)
            message = self.batch.constants.add().array
            message.spec, message.data = bodies.packed_spec(shape, dtype), data
            self.inline_bytes += len(data)
            self.array_bytes += len(data)
            self._operand_bytes += len(data)
            self.uploads.operand_owners[-word] = scope
        return word

    def seal(self, outbox: Outbox) -> int:
        """Gives its weight among the queued work."""
        made = vars(self)
        if "envelope" in made or "uploads" in made:
            self.batch.words = bodies.write_words(self.words)
            self.envelope.batches.append(self.batch)
            outbox.add(
                pb.ENVELOPE, self.envelope.SerializeToString(), self.bulk, made.get("uploads")
            )
            nbytes = self.batch.ByteSize() - self._operand_bytes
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
        words, constants, counters = builder.words, builder.constants, self.counters
        scope, ops, is_full = None, 0, False
        # A release is one word, so this bounds a batch of them.
        turns = itertools.repeat((), min(waiting, _BATCH_WORDS))
        for each in itertools.chain((entry,), itertools.starmap(take, turns)):
            if type(each) is int:
                words.append(each)
                continue
            if type(each) is list:
                if (its_scope := each.pop()) is not scope:
                    self._enter(scope := its_scope, builder)
                plan = each[0]
                if not plan.slot:
                    self._define(plan, builder)
                    is_full = builder.is_full
                each[0] = plan.slot
                for place in plan.constants:
                    word = constants.get(id(value := each[place]))
                    if word is None:
                        if type(value) is tuple:
                            counters.bytes_sent += len(value[1])
                            word, is_full = builder.add_array(value, its_scope), builder.is_full
                        else:
                            word = builder.add_scalar(value)
                    each[place] = word
                words += each
                ops += 1
            elif type(each) is tuple:
                if each[1] is not scope and each[1] is not None:
                    self._enter(scope := each[1], builder)
                words += each[0]
                if self._ops_asked_after != (packed := counters.ops + ops):
                    self.confirmation_id, self._ops_asked_after = each[0][1], packed
            else:
                self._add_other(each, builder)
                is_full, scope = builder.is_full, None
            if is_full or len(words) > _BATCH_WORDS:
                break
        counters.ops += ops
        return waiting <= _BATCH_WORDS and not operator.length_hint(turns)

    def _add_other(self, entry: Entry, builder: BatchBuilder) -> None:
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
            if entry.overtakes:
                builder.words.append(pb.OVERTAKE)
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

    def _define(self, plan: Plan, builder: BatchBuilder) -> None:
        index = self._defined % self._most_definitions
        self._defined += 1
        if evicted := self._slots.get(index):
            evicted.slot = 0
        self._slots[index] = plan
        plan.slot = pb.FIRST_SLOT + index
        builder.words += (pb.DEFINE, plan.slot, len(builder.batch.definitions))
        builder.batch.definitions.append(plan.definition)
        builder.inline_bytes += plan.definition.ByteSize()
