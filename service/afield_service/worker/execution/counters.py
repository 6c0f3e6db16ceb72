"""Counts the ops, failures and bytes of each context, and sums them for the worker."""

import logging
import threading

from afield_core.failure import Failure
from afield_proto.v1.cluster_pb2 import Lease, Totals
from afield_service.config.logs import ContextLog
from afield_service.serving.recent_failures import RecentFailures

_log = logging.getLogger("afield.worker")
_COUNTS = ("ops", "failures", "sent_bytes", "received_bytes")


class ContextCounters:
    """One context's counts of ops, failures and bytes.

    Only the thread that holds the executor's lock writes them. Other threads read them without it.
    """

    __slots__ = (*_COUNTS, "_lease", "_recent_failures")

    def __init__(self, lease: Lease, recent_failures: RecentFailures) -> None:
        self._lease, self._recent_failures = lease, recent_failures
        self.ops = self.failures = self.sent_bytes = self.received_bytes = 0

    def add_failure(self, failure: Failure) -> None:
        self.failures += 1
        _, kind, message, op, site, worker, *_ = failure
        context_id, client = self._lease.context_id, self._lease.client
        where = {"worker": worker, "op": op, "site": site, "client": client}
        if self._recent_failures.add(kind, message, context_id, **where):
            ContextLog(_log, context_id).info(
                "%s failed at %.400s: %.100s: %.400s",
                *(op, site, kind.rpartition(".")[2], message),
            )


class WorkerCounters:
    """The whole worker's counts, which never fall: those of ended contexts stay in them.

    afield-call threads and each afield-executor use it, under `_lock`.
    """

    def __init__(self) -> None:
        self.recent_failures = RecentFailures()
        self._ended = ContextCounters(Lease(), self.recent_failures)
        self._open: set[ContextCounters] = set()
        self._lock = threading.Lock()

    def open(self, lease: Lease) -> ContextCounters:
        with self._lock:
            self._open.add(counters := ContextCounters(lease, self.recent_failures))
        return counters

    def close(self, counters: ContextCounters) -> None:
        with self._lock:
            self._open.remove(counters)
            for name in _COUNTS:
                setattr(self._ended, name, getattr(self._ended, name) + getattr(counters, name))

    def totals(self) -> Totals:
        with self._lock:
            counted = [self._ended, *self._open]
            return Totals(**{name: sum(getattr(t, name) for t in counted) for name in _COUNTS})
