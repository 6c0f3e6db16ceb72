"""Ties the table of names to the workers, which each keep a copy of it."""

import itertools
from collections.abc import AsyncIterator, Callable, Mapping

from afield_core.errors import WorkerLostError
from afield_proto.v1.cluster_pb2 import Holding, NameNews
from afield_service.coordinator.membership import Membership
from afield_service.coordinator.names import Names
from afield_service.coordinator.worker_line import WorkerLine
from afield_service.settings import CoordinatorSettings


class NameService:
    def __init__(
        self, settings: CoordinatorSettings, membership: Membership, lines: Mapping[int, WorkerLine]
    ) -> None:
        self._lines = lines
        self.on_change: Callable[[], object] = tuple
        self.table = Names(
            membership,
            # A worker gives the whole table back in one message.
            settings.message_bytes // 2,
            self._tell,
            # Nobody can be waiting for a coordinator at a port that it has only just picked.
            may_be_restarted=bool(settings.listen.port),
        )

    def register(self, line: WorkerLine, report: NameNews) -> None:
        refused = self.table.register(line.info.incarnation, report.held, report.heard)
        line.name_news = NameNews(heard=list(self.table), is_whole=True, refused=refused)

    def describe(self, most: int | None = None) -> list[Holding]:
        """Oldest first, each with its loss."""
        described = NameNews(heard=itertools.islice(self.table, most)).heard
        for holding in described:
            holding.loss = self.table.loss_of(holding)
        return list(described)

    def export(self, worker: int, holdings: list[Holding]) -> AsyncIterator[bytes]:
        if worker not in self._lines:
            raise WorkerLostError(f"worker {holdings[0].worker_name} is lost")
        return self._lines[worker].export(holdings)

    def _tell(self, change: Holding) -> None:
        for line in self._lines.values():
            line.name_news.heard.append(change)
            line.bell.set()
        self.on_change()
