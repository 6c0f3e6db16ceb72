"""Which clients and peers this worker is moving data with, and so knows to be there."""

import math
import queue
import time
from collections.abc import Callable, Iterable, Iterator

from afield_proto import limits
from afield_proto.v1.cluster_pb2 import LivenessReport, WorkerReport
from afield_service.worker.context import WorkerContext
from afield_service.worker.transfer.context_streams import CLIENT


def with_liveness(
    reports: queue.SimpleQueue[WorkerReport | None], contexts: Callable[[], Iterable[WorkerContext]]
) -> Iterator[WorkerReport]:
    """The reports up to a None, and liveness reports in the pauses between them."""
    while True:
        try:
            if (report := reports.get(timeout=limits.BEAT_S)) is None:
                return
            yield report
        except queue.Empty:
            if (seen := _liveness(contexts())).ByteSize():
                yield WorkerReport(liveness=seen)


def last_moved_at(contexts: Iterable[WorkerContext]) -> float:
    """Until then, the coordinator's answers may have been waiting behind data."""
    silences = (pipe.silent_s for context in contexts for _, pipe in context.moving())
    return time.monotonic() - min(silences, default=math.inf)


def _liveness(contexts: Iterable[WorkerContext]) -> LivenessReport:
    seen = LivenessReport()
    for context in contexts:
        for peer, pipe in context.moving():
            seen.delay_s = max(seen.delay_s, pipe.delay_s)
            silent_s = pipe.silent_s
            if peer == CLIENT:
                seen.contexts[context.lease.context_id] = silent_s
            else:
                seen.workers[peer] = min(silent_s, seen.workers.get(peer, silent_s))
    return seen
