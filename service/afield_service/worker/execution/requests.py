"""The instructions that the client expects an answer to."""

import itertools
from typing import Any

from afield_core.failure import Failure
from afield_proto.encoding import codec
from afield_proto.v1 import stream_pb2 as pb
from afield_service.worker.execution.run_state import RunState
from afield_service.worker.execution.transfers import Transfers
from afield_service.worker.transfer.context_streams import CLIENT

_COUNTS_IN_AN_ANSWER = 100


class Requests:
    """Answers a context's client: with a value, a shape, its memory use or its timeline.

    It runs under the executor's lock. Other threads read `last_wait` without it.
    """

    def __init__(self, state: RunState, transfers: Transfers) -> None:
        self._state, self._store, self._counters = state, state.store, state.counters
        self._streams, self._transfers = state.streams, transfers
        # The latest request that the program has waited for. Ids only rise, so it is a time too.
        self.last_wait = 0

    def answer_at_once(self, opcode: int, request: int, tensor_id: int = 0) -> bool:
        """For a READ, a DESCRIBE or a WAIT. False if it might fail or wait, and so is left."""
        if self._store.poisoned or self._state.scope.reason or not self._streams.client.has_room:
            return False
        if opcode == pb.WAIT:
            self.wait(request)
            return True
        if (array := self._store.arrays.get(tensor_id)) is None:
            return False
        if opcode == pb.DESCRIBE:
            self.describe(request, tensor_id)
            return True
        if is_sent := self._streams.client.post_if_small(request, array):
            self._counters.sent_bytes += array.nbytes
            self.last_wait = request
        return is_sent

    def read(self, request: int, tensor_id: int) -> None:
        self.last_wait = request
        self._transfers.send_outcome(request, self._store.read(tensor_id), CLIENT)

    def sync(self, request: int) -> None:
        skipping = [
            {"id": each.failure.id, "skipped_writes": each.count, "covers": each.later_failures}
            for each in itertools.islice(self._store.skipped.values(), _COUNTS_IN_AN_ANSWER)
        ]
        self._answer(request, skipping=skipping)

    def wait(self, request: int) -> None:
        self.last_wait = request
        self.sync(request)

    def check(self, request: int, tensor_id: int) -> None:
        outcome = self._store.read(tensor_id)
        if isinstance(outcome, Failure):
            self._answer(request, failure=codec.write_failure(outcome))
        else:
            codec.write_spec(outcome.shape, outcome.dtype, spec := pb.Spec())
            self._answer(request, spec=spec)

    def describe(self, request: int, tensor_id: int) -> None:
        self.last_wait = request
        self.check(request, tensor_id)

    def audit(self, request: int, tensor_id: int) -> None:
        self._answer(request, lost_writes=self._store.lost_writes(tensor_id))

    def measure(self, request: int) -> None:
        self._answer(request, usage=self._store.usage())

    def collect(self, request: int) -> None:
        self._answer(request, timeline=self._state.timeline.collect())

    def _answer(self, request: int, **fields: Any) -> None:
        envelope = pb.Envelope()
        envelope.answers.add(request=request, **fields)
        self._streams.answer(envelope)
