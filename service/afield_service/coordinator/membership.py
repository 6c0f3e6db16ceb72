"""Decides which workers belong to the cluster."""

import math
from collections import Counter
from collections.abc import KeysView
from dataclasses import dataclass

from afield_core.errors import ClusterUnreachableError, WorkerLostError
from afield_proto.v1.cluster_pb2 import View, WorkerInfo
from afield_proto.v1.stream_pb2 import Loss
from afield_service.coordinator.missing_workers import MissingWorkers

_REMEMBERED_LOSSES = 1024
_LOSSES_IN_A_VIEW = 64
# Registering again takes about so many round trips: for TCP, TLS, HTTP/2 and the call.
_TRIPS_TO_REGISTER = 6
# A longer wait is more likely for an end that is busy or frozen.
_LONGEST_DELAY_S = 5.0


@dataclass
class _Member:
    """A worker in the cluster, with its open Register calls and when it was last heard of."""

    info: WorkerInfo
    connections: int = 0
    silent_since: float = 0.0
    seen_at: float = -math.inf
    held_up_at: float = -math.inf


def _claims_of(info: WorkerInfo) -> tuple[tuple[str, str], ...]:
    return ("name", info.name), ("address", info.address)


def _shared_by(info: WorkerInfo) -> set[str]:
    return {info.cores, *info.memories}


class Membership:
    """The cluster's current workers, and the rules for when one has joined or is lost.

    A worker is known by its incarnation, a random number for one life of it. A view is a numbered
    snapshot of the members. It does no I/O: its caller passes in the events and the time. Only the
    coordinator's event loop uses it, so it has no lock.
    """

    def __init__(self, incarnation: int, now: float, grace_s: float, settle_s: float) -> None:
        """A worker has `grace_s` to come back after a break, and `settle_s` after our own start."""
        self.incarnation = incarnation
        self.view_id = 0
        self._grace_s = grace_s
        # The longest wait on any line of late, and until when that counts.
        self._delay_s, self._delayed_until = 0.0, -math.inf
        # When a worker's own calls last failed behind its data.
        self._held_up_at = -math.inf
        self._complete_at = now + settle_s
        self.is_complete = False
        # Whether someone has seen a view of an earlier coordinator.
        self.has_predecessor = False
        self._members: dict[int, _Member] = {}
        self.missing = MissingWorkers(self._members, now)
        self._losses: dict[int, str] = {}
        self._sharers: Counter[str] = Counter()
        # Who has each name and each address.
        self._claims: dict[tuple[str, str], WorkerInfo] = {}

    def __contains__(self, incarnation: int) -> bool:
        return incarnation in self._members

    @property
    def incarnations(self) -> KeysView[int]:
        return self._members.keys()

    @property
    def workers(self) -> list[WorkerInfo]:
        return [member.info for member in self._members.values()]

    def find(self, incarnation: int) -> WorkerInfo:
        if incarnation in self._members:
            return self._members[incarnation].info
        if self.has_lost(incarnation):
            raise WorkerLostError(self.loss_of(incarnation))
        raise ClusterUnreachableError("the worker has not registered again since a restart")

    def has_lost(self, incarnation: int) -> bool:
        """False for one that may yet register again."""
        return incarnation not in self._members and (
            incarnation in self._losses or self.is_complete
        )

    def loss_of(self, incarnation: int) -> str:
        return self._losses.get(incarnation, "it is no longer in the cluster")

    def rivals(self, info: WorkerInfo) -> list[WorkerInfo]:
        """The members that `info` would replace."""
        holders = filter(None, map(self._claims.get, _claims_of(info)))
        others = {other.incarnation: other for other in holders}
        others.pop(info.incarnation, None)
        return list(others.values())

    def is_connected(self, incarnation: int) -> bool:
        return incarnation in self._members and self._members[incarnation].connections > 0

    def disconnected_at(self, incarnation: int) -> float | None:
        member = self._members.get(incarnation)
        return member.silent_since if member and not member.connections else None

    def sharers_with(self, info: WorkerInfo) -> dict[str, int]:
        """How many members draw on its cores, and on each of its memories."""
        return {name: self._sharers[name] for name in _shared_by(info)}

    def join(self, info: WorkerInfo) -> None:
        if info.incarnation in self._losses:
            raise WorkerLostError(self._losses[info.incarnation])
        if info.incarnation not in self._members:
            for rival in self.rivals(info):
                self.lose(rival.incarnation, "it was restarted")
            self._members[info.incarnation] = _Member(info)
            self.missing.note_joined(info)
            self._claims |= dict.fromkeys(_claims_of(info), info)
            self._sharers.update(_shared_by(info))
            self.view_id += 1
        self._members[info.incarnation].connections += 1

    def disconnect(self, incarnation: int, now: float) -> None:
        if member := self._members.get(incarnation):
            member.connections -= 1
            member.silent_since = now

    def note_seen(self, incarnation: int, at: float) -> None:
        """Someone was moving data with it, behind which its own calls may be waiting."""
        if member := self._members.get(incarnation):
            member.seen_at = max(member.seen_at, at)
            if not member.connections:
                member.held_up_at = member.seen_at
                self._held_up_at = max(self._held_up_at, member.seen_at)

    def note_delay(self, delay_s: float, now: float) -> None:
        """Someone's data waits so long on a line, which an idle worker may share."""
        if delay_s >= self._delay_at(now):
            self._delay_s = min(delay_s, _LONGEST_DELAY_S)
            self._delayed_until = now + 2 * self._grace_s + _TRIPS_TO_REGISTER * self._delay_s

    def _delay_at(self, now: float) -> float:
        return self._delay_s if now < self._delayed_until else 0.0

    def locate(self, incarnation: int, now: float) -> WorkerInfo:
        info = WorkerInfo()
        info.CopyFrom(self.find(incarnation))
        info.is_held_up = now - self._members[incarnation].held_up_at < 3 * self._grace_s
        return info

    def lose(self, incarnation: int, reason: str) -> None:
        if member := self._members.pop(incarnation, None):
            for claim in _claims_of(member.info):
                del self._claims[claim]
            self._sharers -= Counter(_shared_by(member.info))
            self.missing.add(member.info, reason)
            self._losses[incarnation] = reason
            if len(self._losses) > _REMEMBERED_LOSSES:
                del self._losses[next(iter(self._losses))]
            self.view_id += 1

    def advance_past(self, view_id: int) -> None:
        """Rise above a view ID that someone saw before this coordinator started."""
        self.view_id = max(self.view_id, view_id + 1)
        self.has_predecessor |= view_id > 0

    def tick(self, now: float) -> None:
        self.is_complete = now >= self._complete_at
        self.missing.tick(now)
        grace_s = self._grace_s + _TRIPS_TO_REGISTER * self._delay_at(now)
        for incarnation, member in list(self._members.items()):
            # Its own call would have lasted for one more grace. It may share another's full line.
            seen_at = max(member.seen_at, self._held_up_at)
            silent_since = max(member.silent_since, seen_at + self._grace_s)
            if not member.connections and now - silent_since >= grace_s:
                self.lose(incarnation, "it stopped answering")

    @property
    def revision(self) -> tuple[int, bool]:
        """Changes whenever `view()` does."""
        return self.view_id, self.is_complete

    def view(self) -> View:
        recent = list(self._losses.items())[-_LOSSES_IN_A_VIEW:]
        return View(
            id=self.view_id,
            workers=self.workers,
            losses=[Loss(incarnation=lost, reason=reason) for lost, reason in recent],
            complete=self.is_complete,
            coordinator=self.incarnation,
        )
