"""Gathers the workers' parts of the cluster's status."""

import asyncio
import time
from collections.abc import Collection

from afield_proto.v1 import cluster_pb2 as pb
from afield_service.coordinator.membership import Membership
from afield_service.coordinator.worker_connection import WorkerConnection
from afield_service.coordinator.worker_registry import WorkerRegistry

# A worker that is known to be silent holds up a status for no longer than this.
_SECOND_CHANCE_S = 0.2
_DROPPING_S = 3.0
_RETRY_S = 0.02


class StatusPoller:
    """Asks the workers for their status, and remembers the last answer of one that goes silent.

    Only the coordinator's event loop uses it, so it has no lock.
    """

    def __init__(self, membership: Membership, registry: WorkerRegistry) -> None:
        self._membership, self._registry, self._workers = membership, registry, registry.workers
        # By incarnation: the last answer and its time, and when a question first went unanswered.
        self._answers: dict[int, tuple[pb.WorkerStatus, float]] = {}
        self._unanswered_at: dict[int, float] = {}

    async def take(self, among: Collection[int] | None = None) -> list[pb.WorkerStatus]:
        """Of all members, or of those among these incarnations, in the order of their names."""
        asked_at = time.monotonic()
        workers = {key: x for key, x in self._workers.items() if among is None or key in among}
        await asyncio.gather(*(self._wait_for(worker, len(workers)) for worker in workers.values()))
        self._forget_the_departed()
        members = [worker.info for key, worker in workers.items() if key in self._membership]
        return [self._status_of(info, asked_at) for info in sorted(members, key=lambda x: x.name)]

    def absences(self) -> list[pb.Absence]:
        absences = self._membership.missing.describe()
        for absence in absences:
            self._add_last_answer(absence.worker)
        return absences

    async def until_dropped(self, context_id: int, holders: Collection[int]) -> list[str]:
        """Gives the names of those that have not said that they are rid of the context."""
        give_up_at = time.monotonic() + _DROPPING_S
        while True:
            left = [
                x for x in await self.take(holders) if context_id in x.contexts or not x.answered
            ]
            if not any(worker.answered for worker in left) or time.monotonic() > give_up_at:
                return [worker.info.name for worker in left]
            await asyncio.sleep(_RETRY_S)

    async def _wait_for(self, worker: WorkerConnection, among: int) -> None:
        """The question outlasts the wait, so a worker that is only slow is heard of again."""
        is_silent = self._silent_since(worker.info.incarnation) is not None
        question = self._registry.spawn(self._ask(worker, among))
        await asyncio.wait([question], timeout=_SECOND_CHANCE_S if is_silent else None)

    async def _ask(self, worker: WorkerConnection, among: int) -> None:
        key, asked_at = worker.info.incarnation, time.monotonic()
        status = await worker.status(among)
        if status.answered:
            # A worker that listens on every interface does not know where it is reached.
            status.info.address = worker.info.address
            self._answers[key] = status, time.monotonic()
            self._unanswered_at.pop(key, None)
        elif not self._answer_since(key, asked_at):
            self._unanswered_at.setdefault(key, asked_at)

    def _answer_since(self, key: int, since: float) -> pb.WorkerStatus | None:
        answer = self._answers.get(key)
        return answer[0] if answer and answer[1] >= since else None

    def _silent_since(self, key: int) -> float | None:
        signs = self._unanswered_at.get(key), self._membership.disconnected_at(key)
        return min((at for at in signs if at is not None), default=None)

    def _status_of(self, info: pb.WorkerInfo, asked_at: float) -> pb.WorkerStatus:
        if answer := self._answer_since(info.incarnation, asked_at):
            return answer
        silent_s = time.monotonic() - (self._silent_since(info.incarnation) or asked_at)
        self._add_last_answer(status := pb.WorkerStatus(info=info, silent_s=silent_s))
        return status

    def _add_last_answer(self, worker: pb.WorkerStatus) -> None:
        if answer := self._answers.get(worker.info.incarnation):
            worker.last_answer.CopyFrom(answer[0])
            worker.last_answer_age_s = time.monotonic() - answer[1]

    def _forget_the_departed(self) -> None:
        missed = (each.worker.info.incarnation for each in self._membership.missing.describe())
        known = {*self._membership.incarnations, *missed}
        for table in (self._answers, self._unanswered_at):
            for key in table.keys() - known:
                del table[key]
