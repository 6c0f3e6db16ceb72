"""Keeps each worker's copy of the table of named variables and resources up to date."""

import itertools
import time
from collections.abc import Callable

from afield_proto.v1.cluster_pb2 import Holding, NameNews
from afield_service.config.settings import CoordinatorSettings
from afield_service.coordinator.membership import Membership
from afield_service.coordinator.name_table import NameTable
from afield_service.coordinator.worker_connection import WorkerConnection
from afield_service.coordinator.worker_registry import WorkerRegistry

# On loopback, a live worker or client of an earlier coordinator redials within 0.7 s.
_REDIAL_S = 2.0


class NameService:
    """Owns the NameTable, and sends its changes to the workers.

    Only the coordinator's event loop uses it, so it has no lock.
    """

    def __init__(
        self, settings: CoordinatorSettings, membership: Membership, registry: WorkerRegistry
    ) -> None:
        self._listen, self._membership = settings.listen, membership
        self._workers = registry.workers
        self._started_at = time.monotonic()
        self.on_change: Callable[[], object] = tuple
        self.table = NameTable(
            membership,
            # A worker gives the whole table back in one message.
            settings.message_bytes // 2,
            self._tell,
            self.may_lack_names,
        )

    def register(self, worker: WorkerConnection, report: NameNews) -> None:
        refused = self.table.register(worker.info.incarnation, report.held, report.heard)
        worker.name_news = NameNews(heard=list(self.table), is_whole=True, refused=refused)

    def describe(self, most: int | None = None) -> list[Holding]:
        """Oldest first, each with its loss."""
        described = NameNews(heard=itertools.islice(self.table, most)).heard
        for holding in described:
            holding.loss = self.table.loss_of(holding)
        return list(described)

    def may_lack_names(self) -> bool:
        """Whether a worker of an earlier coordinator may yet bring some."""
        # Nobody can be waiting for a coordinator at a port that it has only just picked.
        if self._membership.is_complete or not self._listen.port:
            return False
        if self._membership.has_predecessor or not self._listen.is_loopback:
            return True
        return time.monotonic() - self._started_at < _REDIAL_S

    def _tell(self, change: Holding) -> None:
        for worker in self._workers.values():
            worker.name_news.heard.append(change)
            worker.wakeup.set()
        self.on_change()
