"""What a context spends its time on, while its client is taking a profile."""

import time
from collections import deque
from collections.abc import Iterable

from afield_core.failure import Failure
from afield_proto import limits
from afield_proto.encoding.codec import Outcome
from afield_proto.v1 import stream_pb2 as pb
from afield_service.worker.ops.definition import Definition
from afield_service.worker.state.store import Store

# Spans are not charged to the memory limit, so both their number and their size are bounded.
_MOST_SPANS = 200_000
_MOST_BYTES = 32 * limits.MiB
_PAGE_BYTES = limits.MiB
_SITE_LIMIT = 1000
# A shorter gap between two batches is only the cost of fetching the next.
_SHORTEST_IDLE_NS = 100_000


class Timeline:
    """The spans of time that a context records for a profile, each from `begin` until it is added.

    Only afield-executor writes it.
    """

    def __init__(self, store: Store) -> None:
        self.is_on = False
        self._store = store
        self._spans: deque[bytes] = deque()
        self._bytes = self._dropped = self._began_ns = 0

    def switch(self, on: int) -> None:
        if on and not self.is_on:
            self._spans.clear()
            self._bytes = self._dropped = 0
        self.is_on = bool(on)
        self.begin()

    def begin(self) -> None:
        self._began_ns = time.perf_counter_ns()

    def add_idle(self) -> None:
        if time.perf_counter_ns() - self._began_ns > _SHORTEST_IDLE_NS:
            self._add(time.perf_counter_ns(), pb.Span(kind=pb.Span.IDLE))

    def add_op(self, definition: Definition, arguments: list[int]) -> None:
        end_ns = time.perf_counter_ns()
        span = pb.Span(op=definition.op.name, site=definition.site[:_SITE_LIMIT])
        results = arguments[: definition.results]
        self._add(end_ns, span, map(self._store.get, results))

    def add_chain(self, steps: list[Definition], kept_ids: Iterable[int]) -> None:
        end_ns = time.perf_counter_ns()
        span = pb.Span(op=steps[-1].op.name, site=steps[-1].site[:_SITE_LIMIT])
        if len(steps) > 1:
            span.fused = "\n".join(f"{step.op.name} {step.site[:_SITE_LIMIT]}" for step in steps)
        self._add(end_ns, span, map(self._store.get, kept_ids))

    def add_transfer(
        self, kind: "pb.Span.Kind", transfer_id: int, peer: int, outcome: Outcome
    ) -> None:
        end_ns = time.perf_counter_ns()
        self._add(end_ns, pb.Span(kind=kind, transfer=transfer_id, peer=peer), [outcome])

    def collect(self) -> pb.Timeline:
        page, size = pb.Timeline(dropped=self._dropped), 0
        while self._spans and size < _PAGE_BYTES:
            size += page.spans.add().MergeFromString(self._spans.popleft())
        page.clock_ns = time.perf_counter_ns()
        return page

    def _add(self, end_ns: int, span: pb.Span, outcomes: Iterable[Outcome] = ()) -> None:
        if len(self._spans) >= _MOST_SPANS or self._bytes >= _MOST_BYTES:
            self._dropped += 1
            return
        span.start_ns, span.end_ns = self._began_ns, end_ns
        for outcome in outcomes:
            if isinstance(outcome, Failure):
                span.failure = outcome.kind.rpartition(".")[2][:_SITE_LIMIT]
            else:
                span.bytes += outcome.nbytes
        self._spans.append(packed := span.SerializeToString())
        self._bytes += len(packed)
