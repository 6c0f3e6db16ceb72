"""The instructions that move an array into a worker or out of it."""

import time

from afield_core.errors import ResourceExhaustedError
from afield_core.failure import Failure
from afield_proto.encoding.codec import Outcome
from afield_proto.limits import require_rank
from afield_proto.v1 import stream_pb2 as pb
from afield_service.backends.resident import fetched
from afield_service.worker.execution.failure_reporter import FailureReporter
from afield_service.worker.execution.run_state import RunState
from afield_service.worker.execution.worker_runtime import WorkerRuntime
from afield_service.worker.state.memory import TENSOR_OVERHEAD_BYTES
from afield_service.worker.transfer.context_streams import CLIENT


class Transfers:
    """Runs a context's SEND and RECEIVE instructions, and sends what a READ asks for.

    It runs on afield-executor. Other threads read `running`, which is replaced whole.
    """

    def __init__(
        self, runtime: WorkerRuntime, state: RunState, reporter: FailureReporter, most_axes: int
    ) -> None:
        self._runtime, self._reporter, self._most_axes = runtime, reporter, most_axes
        self._state, self._store, self._streams = state, state.store, state.streams
        self._counters, self._timeline = state.counters, state.timeline
        self._site = ""
        # A send or a receive that is running, its line, and since when.
        self.running: tuple[str, str, float] | None = None

    def note_site(self, site: str) -> None:
        """The line that issued the next upload or copy."""
        self._site = site

    def send(self, transfer_id: int, tensor_id: int, peer: int) -> None:
        self.send_outcome(
            transfer_id, self._store.with_skipped_count(self._store.get(tensor_id)), peer
        )

    def send_outcome(self, transfer_id: int, outcome: Outcome, peer: int) -> None:
        scope, site = self._state.scope, "" if peer == CLIENT else self._site
        self._begin("send", site)
        try:
            self._streams.send(transfer_id, fetched(outcome), peer, scope)
        except (MemoryError, ResourceExhaustedError, RuntimeError, TypeError) as error:
            outcome = self._reporter.failure_of(error, "send", site)
            self._counters.add_failure(outcome)
            self._streams.send(transfer_id, outcome, peer, scope)
        self._counters.sent_bytes += self._end(pb.Span.SEND, transfer_id, peer, outcome)

    def receive(self, transfer_id: int, peer: int, device_index: int = 0) -> None:
        state, device = self._state, self._runtime.device(device_index)
        self._begin("receive", self._site)
        outcome = self._streams.receive(transfer_id, peer, lambda: state.stop_reason([transfer_id]))
        if not isinstance(outcome, Failure):
            try:
                require_rank(outcome.ndim, self._most_axes)
                state.account.reserve(outcome.nbytes + TENSOR_OVERHEAD_BYTES)
                outcome = device.place(outcome)
            except (ResourceExhaustedError, RuntimeError) as error:
                outcome = Failure.of(error)
        if isinstance(outcome, Failure):
            # One that names no worker arose on the way here, and nobody has reported it.
            if is_new := not outcome.worker and not outcome.is_cancel:
                outcome = outcome._replace(op="receive", site=self._site, worker=self._runtime.name)
            self._reporter.report(outcome, is_new=is_new)
        self._store.put(transfer_id, outcome)
        state.account.settle()
        self._counters.received_bytes += self._end(pb.Span.RECEIVE, transfer_id, peer, outcome)

    def _begin(self, name: str, site: str) -> None:
        self.running = name, site, time.monotonic()
        self._timeline.begin()

    def _end(self, kind: "pb.Span.Kind", transfer_id: int, peer: int, outcome: Outcome) -> int:
        """Gives the bytes that it moved."""
        self.running = None
        if self._timeline.is_on:
            self._timeline.add_transfer(kind, transfer_id, peer, outcome)
        return 0 if isinstance(outcome, Failure) else outcome.nbytes
