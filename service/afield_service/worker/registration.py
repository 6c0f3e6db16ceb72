"""Keeps a worker registered with its coordinator, across breaks and restarts."""

import itertools
import logging
import math
import queue
import threading
import time
from collections.abc import Iterable, Iterator

import grpc
from grpc_health.v1.health import HealthServicer
from grpc_health.v1.health_pb2 import HealthCheckResponse

from afield_core.errors import (
    AfieldError,
    ClusterUnreachableError,
    ContextLostError,
    WorkerLostError,
)
from afield_proto import limits
from afield_proto.transports.error_text import Cause
from afield_proto.transports.tls_mismatch import TlsDiagnosis
from afield_proto.v1 import cluster_pb2 as pb
from afield_service.serving.health import READY
from afield_service.worker.context import WorkerContext
from afield_service.worker.service import Worker
from afield_service.worker.transfer.context_streams import CLIENT

_log = logging.getLogger("afield.worker")
_RETRY_S = 0.1
_LOOK_UP_EVERY_S = 1.0
# Text is the name of a context that has changed, and None ends the call.
_Report = pb.WorkerReport | str | None


class Registration:
    """The worker's long call to its coordinator: it sends reports, and obeys directives.

    It runs on afield-registration. Other threads reach it only through an event and the queue of
    reports, so there is no lock.
    """

    def __init__(self, worker: Worker, health: HealthServicer) -> None:
        self._worker, self._health = worker, health
        health.set(READY, HealthCheckResponse.NOT_SERVING)
        self._reports: queue.SimpleQueue[_Report] = queue.SimpleQueue()
        self._is_leaving = threading.Event()
        self._is_registered = False
        self._view_id = 0
        worker.named_contexts.on_change = lambda name: self._reports.put(name)
        self._alone_since = time.monotonic()

    def maintain(self) -> None:
        """Returns after `leave`. Raises if the coordinator refuses the worker for good."""
        worker, complaint = self._worker, ""
        diagnosis: TlsDiagnosis | None = TlsDiagnosis()
        while not self._is_leaving.is_set():
            error = self._register()
            if self._is_registered:
                self._is_registered, complaint, diagnosis = False, "", None
                self._health.set(READY, HealthCheckResponse.NOT_SERVING)
                self._alone_since = time.monotonic()
            if self._is_leaving.is_set():
                return
            if diagnosis:
                error = diagnosis.of(worker.coordinator, error)
            if isinstance(error, WorkerLostError):
                _log.warning("the cluster gave this worker up (%s); joining anew", error)
                worker.reincarnate(str(error))
            elif not isinstance(error, ClusterUnreachableError):
                raise error
            else:
                if complaint != (complaint := str(error).partition("(")[0]):
                    _log.warning("waiting to join: %s", error)
                if Cause.UNRESOLVED_NAME.found_in(error):
                    self._look_up_again()
                if not Cause.REFUSED.found_in(error):
                    self._alone_since = max(self._alone_since, _last_moved_at(worker.contexts()))
                worker.expire_leases(time.monotonic() - self._alone_since)
                self._is_leaving.wait(_RETRY_S)

    def leave(self) -> None:
        self._is_leaving.set()
        self._reports.put(pb.WorkerReport(leaving=True))

    def _register(self) -> AfieldError:
        worker, runtime = self._worker, self._worker.runtime
        reports = self._reports = queue.SimpleQueue()
        first = pb.WorkerReport(
            info=worker.info, contexts=worker.report_leases(), view_id=self._view_id
        )
        first.names.CopyFrom(worker.names.report())
        first.named_contexts.extend(worker.named_contexts.report_anew())
        first.fences.update(worker.named_contexts.fences.copy())
        roll_call = 0
        try:
            outgoing = itertools.chain([first], _with_liveness(reports, worker))
            for directive in worker.coordinator.stream_answers("Register", outgoing):
                if not self._is_registered:
                    self._is_registered = worker.coordinator.was_reached = True
                    self._health.set(READY, HealthCheckResponse.SERVING)
                    _log.info("%r registered with %s", worker.info.name, worker.coordinator.address)
                self._view_id = directive.view_id
                runtime.thread_share.divide_among(directive.sharers.get(worker.info.cores, 1))
                runtime.memory.divide_among(directive.sharers)
                worker.note_dormant(directive.dormant_contexts, self._report_evicted)
                worker.names.apply_news(directive.names)
                for context_id, why in directive.ended_contexts.items():
                    worker.drop(context_id, ContextLostError(why))
                if roll_call != (roll_call := directive.roll_call):
                    reports.put(pb.WorkerReport(roll_call=roll_call))
        except grpc.RpcError as failed:
            return worker.coordinator.explain(failed)
        except ClusterUnreachableError as error:
            return error
        finally:
            reports.put(None)
        return ClusterUnreachableError("the coordinator ended the call")

    def _look_up_again(self) -> None:
        """On one channel, gRPC's pauses between failed look-ups grow to two minutes."""
        self._is_leaving.wait(_LOOK_UP_EVERY_S)
        self._worker.redial_coordinator()

    def _report_evicted(self, context_id: int) -> None:
        self._reports.put(pb.WorkerReport(evicted_contexts=[context_id]))


def _with_liveness(
    reports: queue.SimpleQueue[_Report], worker: Worker
) -> Iterator[pb.WorkerReport]:
    """The reports up to a None, and liveness reports in the pauses between them."""
    while True:
        try:
            if (report := reports.get(timeout=limits.BEAT_S)) is None:
                return
            if isinstance(report, str):
                report = pb.WorkerReport(named_context=worker.named_contexts.report(report))
            yield report
        except queue.Empty:
            if (seen := _liveness(worker.contexts())).ByteSize():
                yield pb.WorkerReport(liveness=seen)


def _last_moved_at(contexts: Iterable[WorkerContext]) -> float:
    """Until then, the coordinator's answers may have been waiting behind data."""
    silences = (driver.silent_s for context in contexts for _, driver in context.moving())
    return time.monotonic() - min(silences, default=math.inf)


def _liveness(contexts: Iterable[WorkerContext]) -> pb.LivenessReport:
    """The clients and peers that this worker is moving data with, and so knows to be there."""
    seen = pb.LivenessReport()
    for context in contexts:
        for peer, driver in context.moving():
            seen.delay_s = max(seen.delay_s, driver.delay_s)
            silent_s = driver.silent_s
            if peer == CLIENT:
                seen.contexts[context.lease.context_id] = silent_s
            else:
                seen.workers[peer] = min(silent_s, seen.workers.get(peer, silent_s))
    return seen
