"""The instructions that answer the client, or move an array in or out."""

import itertools
import time

from afield_core.errors import ResourceExhaustedError
from afield_core.failure import Failure
from afield_proto.encoding import codec
from afield_proto.encoding.codec import Outcome
from afield_proto.limits import require_rank
from afield_proto.v1 import stream_pb2 as pb
from afield_service.backends.resident import fetched
from afield_service.worker.execution.op_runner import OpRunner
from afield_service.worker.execution.timeline import Timeline
from afield_service.worker.state.memory import TENSOR_OVERHEAD_BYTES
from afield_service.worker.transfer.context_streams import CLIENT, ContextStreams

_COUNTS_IN_AN_ANSWER = 100


class Transfers:
    def __init__(
        self, runner: OpRunner, streams: ContextStreams, timeline: Timeline, most_axes: int
    ) -> None:
        self._runner, self._store, self._counters = runner, runner.store, runner.counters
        self._streams, self._timeline, self._most_axes = streams, timeline, most_axes
        # The line that issued the next upload or copy.
        self.site = ""
        # A send or a receive that is running, its line, and since when.
        self.transfer: tuple[str, str, float] | None = None
        # The latest request that the program has waited for. Ids only rise, so it is a time too.
        self.last_wait = 0

    def read_at_once(self, request: int, tensor_id: int) -> bool:
        """False if the read needs any care, or might wait."""
        array = self._store.arrays.get(tensor_id)
        if array is None or self._store.poisoned or self._runner.scope.reason:
            return False
        if is_sent := self._streams.client.post_if_small(request, array):
            self._counters.sent_bytes += array.nbytes
            self.last_wait = request
        return is_sent

    def sync(self, request: int) -> None:
        answer = pb.Answer(request=request)
        for each in itertools.islice(self._store.skipped.values(), _COUNTS_IN_AN_ANSWER):
            answer.skipping.add(
                id=each.failure.id, skipped_writes=each.count, covers=each.later_failures
            )
        self._streams.answer(pb.Envelope(answers=[answer]))

    def wait(self, request: int) -> None:
        self.last_wait = request
        self.sync(request)

    def measure(self, request: int) -> None:
        answer = pb.Answer(request=request, usage=self._store.usage())
        self._streams.answer(pb.Envelope(answers=[answer]))

    def collect(self, request: int) -> None:
        answer = pb.Answer(request=request, timeline=self._timeline.collect())
        self._streams.answer(pb.Envelope(answers=[answer]))

    def describe(self, request: int, tensor_id: int) -> None:
        self.last_wait = request
        self.check(request, tensor_id)

    def check(self, request: int, tensor_id: int) -> None:
        outcome, envelope = self._store.read(tensor_id), pb.Envelope()
        answer = envelope.answers.add(request=request)
        if isinstance(outcome, Failure):
            answer.failure.CopyFrom(codec.write_failure(outcome))
        else:
            codec.write_spec(outcome.shape, outcome.dtype, answer.spec)
        self._streams.answer(envelope)

    def read(self, request: int, tensor_id: int) -> None:
        self.last_wait = request
        self._send(request, self._store.read(tensor_id), CLIENT)

    def send(self, transfer_id: int, tensor_id: int, peer: int) -> None:
        self._send(transfer_id, self._store.counted(self._store.get(tensor_id)), peer)

    def _send(self, transfer_id: int, outcome: Outcome, peer: int) -> None:
        runner, site = self._runner, "" if peer == CLIENT else self.site
        self._begin_transfer("send", site)
        try:
            self._streams.send(transfer_id, fetched(outcome), peer, runner.scope)
        except (MemoryError, ResourceExhaustedError, RuntimeError, TypeError) as error:
            outcome = runner.failure(error, "send", site)
            self._counters.add_failure(outcome)
            self._streams.send(transfer_id, outcome, peer, runner.scope)
        self._counters.sent_bytes += self._end_transfer(pb.Span.SEND, transfer_id, peer, outcome)

    def receive(self, transfer_id: int, peer: int, device_index: int = 0) -> None:
        runner = self._runner
        device = runner.runtime.device(device_index)
        self._begin_transfer("receive", self.site)
        outcome: Outcome = self._streams.receive(
            transfer_id, peer, lambda: runner.stop_reason(runner.scope, (transfer_id,))
        )
        if not isinstance(outcome, Failure):
            try:
                require_rank(outcome.ndim, self._most_axes)
                runner.account.reserve(outcome.nbytes + TENSOR_OVERHEAD_BYTES)
                outcome = device.place(outcome)
            except (ResourceExhaustedError, RuntimeError) as error:
                outcome = Failure.of(error)
        if isinstance(outcome, Failure):
            # One that names no worker arose on the way here, and nobody has reported it.
            first_hand = not outcome.worker and not outcome.is_cancel
            if first_hand:
                outcome = outcome._replace(op="receive", site=self.site, worker=runner.runtime.name)
            runner.report(outcome, first_hand=first_hand)
        self._store.put(transfer_id, outcome)
        runner.account.settle()
        self._counters.received_bytes += self._end_transfer(
            pb.Span.RECEIVE, transfer_id, peer, outcome
        )

    def _begin_transfer(self, name: str, site: str) -> None:
        self.transfer = name, site, time.monotonic()
        self._timeline.begin()

    def _end_transfer(
        self, kind: "pb.Span.Kind", transfer_id: int, peer: int, outcome: Outcome
    ) -> int:
        """Gives the bytes that it moved."""
        self.transfer = None
        if self._timeline.is_on:
            self._timeline.add_transfer(kind, transfer_id, peer, outcome)
        return 0 if isinstance(outcome, Failure) else outcome.nbytes
