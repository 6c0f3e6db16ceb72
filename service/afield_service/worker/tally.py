"""What a worker's contexts have done. Each counts for itself, and sums are made on request."""

import logging
import threading

from afield_core.failure import Failure
from afield_proto.v1.cluster_pb2 import Totals
from afield_service.mishaps import Mishaps

_log = logging.getLogger("afield.worker")
_COUNTS = ("ops", "failures", "sent_bytes", "received_bytes")


class Tally:
    """One context's counts. Only its executor writes them, so they need no lock."""

    __slots__ = (*_COUNTS, "_context_id", "_mishaps")

    def __init__(self, context_id: int, mishaps: Mishaps) -> None:
        self._context_id, self._mishaps = context_id, mishaps
        self.ops = self.failures = self.sent_bytes = self.received_bytes = 0

    def add_failure(self, failure: Failure) -> None:
        self.failures += 1
        _, kind, message, op, site, worker, *_ = failure
        if self._mishaps.add(kind, message, self._context_id, worker=worker, op=op, site=site):
            _log.info(
                "context %016x: %s failed at %.400s: %.100s: %.400s",
                *(self._context_id, op, site, kind.rpartition(".")[2], message),
            )


class Ledger:
    """The whole worker's counts, which never fall: those of ended contexts stay in them."""

    def __init__(self) -> None:
        self.mishaps = Mishaps()
        self._ended = Tally(0, self.mishaps)
        self._open: set[Tally] = set()
        self._lock = threading.Lock()

    def open(self, context_id: int) -> Tally:
        with self._lock:
            self._open.add(tally := Tally(context_id, self.mishaps))
        return tally

    def close(self, tally: Tally) -> None:
        with self._lock:
            self._open.remove(tally)
            for name in _COUNTS:
                setattr(self._ended, name, getattr(self._ended, name) + getattr(tally, name))

    def totals(self) -> Totals:
        with self._lock:
            tallies = [self._ended, *self._open]
            return Totals(**{name: sum(getattr(t, name) for t in tallies) for name in _COUNTS})
