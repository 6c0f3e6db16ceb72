"""Tracks the workers that the cluster has lost and not replaced, for its health."""

from collections.abc import Sized
from typing import NamedTuple

from afield_proto.v1.cluster_pb2 import Absence, WorkerInfo, WorkerStatus

SHUT_DOWN = "it was shut down"
# After this, the cluster is taken to be meant to go on without the worker.
MISSED_S = 600.0
_REMEMBERED = 1024


class _MissingWorker(NamedTuple):
    """A worker that has left, with why and when."""

    info: WorkerInfo
    reason: str
    at: float


class MissingWorkers:
    """The workers that are gone, and whose place no other has taken.

    It does no I/O: its Membership passes in the events and the time.
    """

    def __init__(self, members: Sized, now: float) -> None:
        # How many there should be, if anyone has said.
        self.expected = 0
        self._members, self._now = members, now
        # By name, oldest first.
        self._missing: dict[str, _MissingWorker] = {}

    def add(self, info: WorkerInfo, reason: str) -> None:
        if reason != SHUT_DOWN or self._is_short:
            self._missing[info.name] = _MissingWorker(info, reason, self._now)
            if len(self._missing) > _REMEMBERED:
                del self._missing[next(iter(self._missing))]

    def note_joined(self, newcomer: WorkerInfo) -> None:
        """A restarted worker may have another name, as one that is named after its process does."""
        if not self._missing.pop(newcomer.name, None) and self._missing:
            alike = [key for key, x in self._missing.items() if x.info.address == newcomer.address]
            del self._missing[next(iter(alike or self._missing))]

    def tick(self, now: float) -> None:
        self._now = now
        for name, worker in list(self._missing.items()):
            if now - worker.at >= MISSED_S and self._clears_by_itself(worker):
                self.expected -= self._is_short
                del self._missing[name]

    def describe(self) -> list[Absence]:
        return [
            Absence(
                worker=WorkerStatus(info=worker.info),
                reason=worker.reason,
                age_s=(age_s := self._now - worker.at),
                clears_in_s=max(0, MISSED_S - age_s) if self._clears_by_itself(worker) else None,
            )
            for worker in self._missing.values()
        ]

    @property
    def _is_short(self) -> bool:
        return len(self._members) < self.expected

    def _clears_by_itself(self, worker: _MissingWorker) -> bool:
        return worker.reason == SHUT_DOWN or not self._is_short
