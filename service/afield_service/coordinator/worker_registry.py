"""Acts on the membership: admits workers, probes silent ones, and sends out changes and cancels."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from typing import Any

from afield_core.errors import AfieldError, ClusterUnreachableError, ResourceExhaustedError
from afield_proto.v1 import cluster_pb2 as pb
from afield_service.config.settings import CoordinatorSettings
from afield_service.coordinator.membership import Membership
from afield_service.coordinator.worker_connection import WorkerConnection, address_of
from afield_service.serving.recent_failures import RecentFailures

_log = logging.getLogger("afield.coordinator")
_PROBE_INTERVAL_S = 0.1
# Within the time that `afield cancel` gives its own call.
_CANCEL_PATIENCE_S = 4.0
# Within the time that a client gives `close`.
_ROLL_CALL_PATIENCE_S = 1.0
_ROLL_CALL_POLL_S = 0.002
# News of a change waits this long for each listener, so that a burst of changes is told once.
_NEWS_DELAY_S = 0.001
_LONGEST_CLIENT_DELAY_S = 0.25


class WorkerRegistry:
    """The connections to all workers, and the events that wake the calls of workers and clients.

    Membership decides who belongs, and this does the I/O for that. Only the coordinator's event
    loop uses it, so it has no lock.
    """

    def __init__(
        self, settings: CoordinatorSettings, membership: Membership, recent_failures: RecentFailures
    ) -> None:
        self._settings, self._membership = settings, membership
        self._recent_failures = recent_failures
        self.workers: dict[int, WorkerConnection] = {}
        self.is_stopping = False
        # By context: an event for each Watch call of its client.
        self._watchers: dict[int, set[asyncio.Event]] = {}
        self._wakes_due: set[Callable[[], None]] = set()
        self._announced = membership.revision
        self._tasks: set[asyncio.Task[None]] = set()

    async def join(self, report: pb.WorkerReport, peer: str) -> WorkerConnection:
        """Admit a worker that can be reached. The caller then calls `announce`."""
        info = report.info
        info.address = str(address_of(info, peer))
        worker = self.workers.get(info.incarnation) or WorkerConnection(info, self._settings.access)
        try:
            if is_new := info.incarnation not in self.workers:
                await worker.require_reachable(self._settings.cluster_deadline_s)
            await self._require_no_rival(info)
            self._membership.join(info)
        finally:
            if info.incarnation not in self._membership:
                self.spawn(worker.close())
        if self.workers.setdefault(info.incarnation, worker) is not worker:
            self.spawn(worker.close())
            worker = self.workers[info.incarnation]
        if is_new:
            self._membership.advance_past(report.view_id)
            _log.info("worker %r joined from %s", info.name, info.address)
        return worker

    def disconnect(self, worker: WorkerConnection) -> None:
        self._membership.disconnect(worker.info.incarnation, time.monotonic())
        self.spawn(self._probe(worker))

    def lose(self, incarnation: int, reason: str) -> None:
        self._membership.lose(incarnation, reason)
        self.announce()

    def announce(self) -> None:
        """Tell clients and workers of any change to the membership."""
        if self._announced == self._membership.revision:
            return
        self._announced = self._membership.revision
        # A client is sent the whole view, and a worker a few numbers.
        workers_s = _NEWS_DELAY_S * len(self.workers)
        clients_s = min(workers_s * len(self._watchers) / 10, _LONGEST_CLIENT_DELAY_S)
        self._wake_after(clients_s, self._wake_clients)
        self._wake_after(workers_s, self._wake_workers)
        for incarnation in self.workers.keys() - self._membership.incarnations:
            worker = self.workers.pop(incarnation)
            worker.wakeup.set()
            why = self._membership.loss_of(incarnation)
            _log.info("worker %r left: %s", worker.info.name, why)
            self._recent_failures.add("WorkerLostError", why, worker=worker.info.name)
            self.spawn(worker.close())

    async def cancel(self, request: pb.CancelRequest, holders: set[int]) -> None:
        """Send it to these workers at once. If one is slow this raises, but its call goes on."""
        workers = [self.workers[holder] for holder in holders & self.workers.keys()]
        unanswered, refusals = {worker.info.name for worker in workers}, list[AfieldError]()

        async def tell(worker: WorkerConnection) -> None:
            try:
                await worker.ask("Cancel", request, self._settings.cluster_deadline_s)
                unanswered.discard(worker.info.name)
            except ClusterUnreachableError:
                pass
            except AfieldError as error:
                refusals.append(error)

        if calls := [self.spawn(tell(worker)) for worker in workers]:
            await asyncio.wait(calls, timeout=_CANCEL_PATIENCE_S)
        if refusals:
            raise refusals[0]
        if names := ", ".join(map(repr, sorted(unanswered))):
            raise ClusterUnreachableError(
                f"the cancel has no answer yet from worker {names}, so the work may go on there. "
                "Any other worker has stopped it. See `afield status`."
            )

    async def until_reported(self, among: Iterable[int]) -> None:
        """Wait, briefly, until these workers' reports have told of all their changes so far.

        Reports take another way than calls and streams do. So a change can be confirmed before the
        coordinator knows of it, and its worker's death would then undo it in silence.
        """
        asked = {}
        for key in self.workers.keys() & among:
            self.workers[key].roll_call += 1
            asked[key] = self.workers[key].roll_call
        self.wake(set(asked))
        give_up_at = time.monotonic() + _ROLL_CALL_PATIENCE_S
        for key, number in asked.items():
            while key in self.workers and self.workers[key].answered_roll_call < number:
                if time.monotonic() > give_up_at:
                    return
                await asyncio.sleep(_ROLL_CALL_POLL_S)

    def tell_ended(self, context_id: int, holders: set[int]) -> None:
        self.wake_watchers(context_id)
        for holder in holders & self.workers.keys():
            self.workers[holder].ended_contexts.append(context_id)
        self.wake(holders)

    def wake(self, incarnations: set[int]) -> None:
        """Have these workers' Register calls send whatever is new."""
        for incarnation in incarnations & self.workers.keys():
            self.workers[incarnation].wakeup.set()

    @contextlib.contextmanager
    def watching(self, context_id: int) -> Iterator[asyncio.Event]:
        """An event that is set when the view changes, or the context ends."""
        wakeup, wakeups = asyncio.Event(), self._watchers.setdefault(context_id, set())
        wakeups.add(wakeup)
        try:
            yield wakeup
        finally:
            wakeups.remove(wakeup)
            if not wakeups:
                del self._watchers[context_id]

    def begin_to_stop(self) -> None:
        self.is_stopping = True
        self._wake_clients()
        self._wake_workers()
        for worker in self.workers.values():
            self.spawn(worker.streams.close())

    async def _require_no_rival(self, info: pb.WorkerInfo) -> None:
        for rival in self._membership.rivals(info):
            worker = self.workers.get(rival.incarnation)
            # The newcomer has just answered at its address, so nobody else lives there.
            if worker is None or rival.address == info.address:
                continue
            if (await worker.status()).answered:
                raise ResourceExhaustedError(
                    f"the name {info.name!r} is taken by a live worker, process {rival.pid} on "
                    f"{rival.host}. Choose another with --name."
                )
            if self._membership.is_connected(rival.incarnation):
                raise ClusterUnreachableError(
                    f"the name {info.name!r} is held by process {rival.pid} on {rival.host}, "
                    "which is busy or has only just gone silent"
                )

    async def _probe(self, worker: WorkerConnection) -> None:
        """A refused connection proves a worker dead, without waiting out its grace."""
        incarnation, membership = worker.info.incarnation, self._membership
        while incarnation in membership and not membership.is_connected(incarnation):
            if self.is_stopping:
                return
            if await worker.refuses_connections() and not membership.is_connected(incarnation):
                self.lose(incarnation, "its process has ended")
            await asyncio.sleep(_PROBE_INTERVAL_S)

    def _wake_after(self, delay_s: float, wake: Callable[[], None]) -> None:
        if wake not in self._wakes_due:
            self._wakes_due.add(wake)
            asyncio.get_running_loop().call_later(delay_s, wake)

    def _wake_clients(self) -> None:
        self._wakes_due.discard(self._wake_clients)
        for context_id in self._watchers:
            self.wake_watchers(context_id)

    def wake_watchers(self, context_id: int) -> None:
        for wakeup in self._watchers.get(context_id, ()):
            wakeup.set()

    def _wake_workers(self) -> None:
        self._wakes_due.discard(self._wake_workers)
        for worker in self.workers.values():
            worker.wakeup.set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task, and keep it alive: the event loop holds only a weak reference."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
