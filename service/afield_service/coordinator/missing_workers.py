"""The workers that the cluster is short of. No I/O: events and the time go in."""

from collections.abc import Sized
from typing import NamedTuple

from afield_proto.v1.cluster_pb2 import Absence, WorkerInfo, WorkerStatus

SHUT_DOWN = "it was shut down"
# After this, the cluster is taken to be meant to go on without the worker.
MISSED_S = 600.0
_REMEMBERED = 1024


class _MissingWorker(NamedTuple):
    info: WorkerInfo
    reason: str
    at: float


class MissingWorkers:
    """The workers that are gone, and whose place no other has taken."""

    def __init__(self, members: Sized, now: float) -> None:
        # How many there should be, if anyone has said.
        self.expected = 0
        self._members, self._now = members, now
        # By name, oldest first.
        self._by_name: dict[str, _MissingWorker] = {}

    def add(self, info: WorkerInfo, reason: str) -> None:
        if reason != SHUT_DOWN or self._is_short:
            self._by_name[info.name] = _MissingWorker(info, reason, self._now)
            if len(self._by_name) > _REMEMBERED:
                del self._by_name[next(iter(self._by_name))]

    def replace_with(self, newcomer: WorkerInfo) -> None:
        """A restarted worker may have another name, as one that is named after its process does."""
        if not self._by_name.pop(newcomer.name, None) and self._by_name:
            alike = [
                name for name, x in self._by_name.items() if x.info.address == newcomer.address
            ]
            del self._by_name[next(iter(alike or self._by_name))]

    def tick(self, now: float) -> None:
        self._now = now
        for name, gone in list(self._by_name.items()):
            if now - gone.at >= MISSED_S and self._clears_by_itself(gone):
                self.expected -= self._is_short
                del self._by_name[name]

    def describe(self) -> list[Absence]:
        return [
            Absence(
                worker=WorkerStatus(info=gone.info),
                reason=gone.reason,
                age_s=(age_s := self._now - gone.at),
                clears_in_s=max(0, MISSED_S - age_s) if self._clears_by_itself(gone) else None,
            )
            for gone in self._by_name.values()
        ]

    @property
    def _is_short(self) -> bool:
        return len(self._members) < self.expected

    def _clears_by_itself(self, gone: _MissingWorker) -> bool:
        return gone.reason == SHUT_DOWN or not self._is_short
