"""Passes a named context from one holder to the next, and carries out orders and runs on it."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence

from afield_core.errors import (
    AfieldError,
    ClusterUnreachableError,
    NameInUseError,
    ProtocolError,
    ResourceExhaustedError,
    WorkerLostError,
)
from afield_proto import limits, runs
from afield_proto.v1 import cluster_pb2 as pb
from afield_proto.v1.stream_pb2 import KeptTensor
from afield_service.config.settings import CoordinatorSettings
from afield_service.coordinator.leases import Leases, OpenContext
from afield_service.coordinator.membership import Membership
from afield_service.coordinator.name_holders import NameHolders
from afield_service.coordinator.name_service import NameService
from afield_service.coordinator.worker_registry import WorkerRegistry

# A holder that has not answered in this time is silent.
_ANSWER_S = 2.0
# Beyond the time in which a silent worker is given up.
_FENCING_MARGIN_S = 10.0
_ORDER_PATIENCE_S = 4.0
_CALL_TIMEOUT_S = 8.0
_POLL_S = 0.01
_RETRY_S = 0.1
_REASON_LENGTH = 400


class NamedContexts:
    """Does the I/O for `NameHolders`. It asks every worker, since only they know what they keep.

    Only the coordinator's event loop uses it. A lock for each name lets one task at a time take it.
    """

    def __init__(
        self,
        settings: CoordinatorSettings,
        leases: Leases,
        membership: Membership,
        registry: WorkerRegistry,
        containers: NameService,
        end: Callable[[OpenContext, str], None],
    ) -> None:
        self._settings, self._membership, self._registry = settings, membership, registry
        self._leases, self._containers, self._end = leases, containers, end
        self.holders = NameHolders(leases, membership)
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()

    @property
    def is_taking(self) -> bool:
        """Whether a name is changing hands. A new one is among the holders' only afterwards."""
        return any(lock.locked() for lock in self._locks.values())

    def note(self, worker: int, part: pb.NamedContext) -> None:
        self.holders.note(worker, part)
        self.end_outdated([part.name])

    def end_outdated(self, names: Iterable[str]) -> None:
        names = list(filter(None, names))
        for name in names:
            for context, why in self.holders.outdated(name):
                self._end(context, why)
        if names:
            self._containers.on_change()

    @contextlib.asynccontextmanager
    async def taking(
        self, name: str, taker: str, run_id: int = 0
    ) -> AsyncIterator[tuple[int, list[pb.NamedContext]]]:
        """Gives a new generation and the name's parts, once no earlier holder can change those."""
        patience_s = self._settings.liveness_timeout_s + _FENCING_MARGIN_S
        async with self._locked(name):
            await self._until_known()
            await self._require_room(name)
            parts = await self._ask_all(pb.NameOrder(name=name), patience_s)
            if (run := runs.latest(parts)) and run.state == pb.Run.RUNNING and run.id != run_id:
                raise NameInUseError(
                    f"the name {name!r} is held by a run of {run.script!r}, which {run.client} "
                    f"started. Follow it with `afield logs`, or stop it with `afield cancel`."
                )
            if (holder := self.holders.holder(name)) and await self._answers(holder):
                raise NameInUseError(
                    f"the name {name!r} is held by {holder.lease.client}. Close its context there, "
                    "or choose another name."
                )
            why = f"its client was silent, and {taker} took its name, {name!r}"
            generation = self._begin_generation(name, parts, why)
            fence = pb.NameOrder(name=name, action=pb.NameOrder.FENCE, generation=generation)
            fence.reason = f"the context is gone: {why}. Connect again."
            yield generation, await self._ask_all(fence, patience_s)

    async def order(self, order: pb.NameOrder) -> pb.OrderReply:
        name, action = order.name, order.action
        if action in (pb.NameOrder.FENCE, pb.NameOrder.UNKEEP):
            raise ProtocolError("only the coordinator gives this order")
        order.reason = order.reason[:_REASON_LENGTH]
        reply = await self._gather(pb.NameOrder(name=name), _ORDER_PATIENCE_S)
        is_complete = reply.parts and action != pb.NameOrder.DISCARD
        if not is_complete and self._containers.may_lack_names():
            await self._until_known()
            reply = await self._gather(pb.NameOrder(name=name), _ORDER_PATIENCE_S)
        if holder := self.holders.holder(name):
            reply.context_id = holder.lease.context_id
        if action == pb.NameOrder.DISCARD:
            async with self._locked(name):
                order.generation = self._begin_generation(name, reply.parts, order.reason)
                order.reason = f"context {name!r} is gone: {order.reason}. Connect again."
                reply.unconfirmed[:] = (await self._gather(order, _ORDER_PATIENCE_S)).unconfirmed
                await self._registry.until_reported(self._registry.workers)
                self.holders.forget_lost(name)
            self._containers.on_change()
        elif action != pb.NameOrder.LOOK:
            among = (
                [x.run.worker for x in reply.parts if x.run.id == order.run] if order.run else None
            )
            told = await self._gather(order, _ORDER_PATIENCE_S, among)
            reply.unconfirmed[:] = told.unconfirmed
        return reply

    async def unkeep(self, lease: pb.Lease, entries: Sequence[KeptTensor]) -> None:
        name, workers = lease.name, {entry.worker for entry in entries}
        for worker in workers:
            # This raises for one that may yet register again.
            with contextlib.suppress(WorkerLostError):
                self._membership.find(worker)
        order = pb.NameOrder(name=name, action=pb.NameOrder.UNKEEP, tensors=entries)
        order.generation = lease.generation
        await self._ask_all(order, _ORDER_PATIENCE_S, workers)
        # Workers ignore a holder that has been replaced meanwhile.
        self._leases.find(lease.context_id, None)
        self.holders.forget_lost(name, entries)

    async def start_run(self, request: pb.RunRequest) -> pb.Run:
        run = request.run
        await self._until_known()
        # Before the name is taken from anyone.
        self._runner([])
        async with self.taking(run.name, run.client) as (run.generation, parts):
            info = self._runner(parts)
            run.worker, run.worker_name = info.incarnation, info.name
            worker = self._registry.workers[info.incarnation]
            started: pb.Run = await worker.ask("StartRun", request, _CALL_TIMEOUT_S)
            await self._registry.until_reported([info.incarnation])
            return started

    async def read_run(self, query: pb.RunQuery) -> pb.RunOutput:
        if self._membership.has_lost(query.worker):
            lost = pb.Run(state=pb.Run.LOST, reason=self._membership.loss_of(query.worker))
            return pb.RunOutput(run=lost, offset=query.offset)
        worker = self._registry.workers[self._membership.find(query.worker).incarnation]
        output: pb.RunOutput = await worker.ask("ReadRun", query, _CALL_TIMEOUT_S)
        if query.is_last or not output.has_more:
            await self._registry.until_reported([query.worker])
        return output

    def _runner(self, parts: Iterable[pb.NamedContext]) -> pb.WorkerInfo:
        """The worker of the name's last run, whose output this replaces, or else the first."""
        earlier = runs.latest(parts) or pb.Run()
        willing = [info for info in self._membership.workers if info.allows_code]
        if not self._membership.workers:
            raise ResourceExhaustedError("the cluster has no worker. See `afield status`.")
        if not willing:
            raise ResourceExhaustedError(
                "no worker of this cluster runs its clients' Python. Start one with --allow-code."
            )
        return min(willing, key=lambda info: (info.incarnation != earlier.worker, info.name))

    def _locked(self, name: str) -> asyncio.Lock:
        if not limits.is_context_name(name):
            raise ProtocolError(f"a name is {limits.CONTEXT_NAME_RULE}")
        return self._locks.setdefault(name, asyncio.Lock())

    def _begin_generation(self, name: str, parts: Iterable[pb.NamedContext], why: str) -> int:
        generation = self.holders.begin_generation(name, parts, time.time_ns())
        for context, _ in self.holders.outdated(name):
            self._end(context, why)
        return generation

    async def _until_known(self) -> None:
        while self._containers.may_lack_names():
            await asyncio.sleep(_RETRY_S)

    async def _require_room(self, name: str) -> None:
        names, most = self.holders.names, self._settings.max_contexts
        if name not in names and len(names) >= most:
            raise ResourceExhaustedError(
                f"the cluster has its limit of {most} named context(s). End one with "
                "`afield close NAME`, or raise --max-contexts."
            )
        while not self._containers.table.may_grow():
            await asyncio.sleep(_RETRY_S)

    async def _answers(self, holder: OpenContext) -> bool:
        """The client of a named context renews its lease whenever it is sent a view."""
        asked_at = time.monotonic()
        self._registry.wake_watchers(holder.lease.context_id)
        while time.monotonic() - asked_at < _ANSWER_S:
            if self.holders.holder(holder.lease.name) is not holder:
                return False
            if holder.was_watched and not holder.watches:
                return False
            if holder.renewed_at > asked_at:
                return True
            await asyncio.sleep(_POLL_S)
        return False

    async def _ask_all(
        self, order: pb.NameOrder, patience_s: float, among: Collection[int] | None = None
    ) -> list[pb.NamedContext]:
        reply = await self._gather(order, patience_s, among)
        if reply.unconfirmed:
            raise ClusterUnreachableError(
                f"worker {reply.unconfirmed[0]!r} does not answer, and may have a part of "
                f"{order.name!r}"
            )
        return list(reply.parts)

    async def _gather(
        self, order: pb.NameOrder, patience_s: float, among: Collection[int] | None = None
    ) -> pb.OrderReply:
        """Each worker is asked until it answers or is lost. A discard goes on after the wait."""
        workers, parts = self._registry.workers, list[pb.NamedContext]()
        waiting = {key for key in workers if among is None or key in among}

        async def ask(key: int) -> None:
            while key in workers and not self._registry.is_stopping:
                with contextlib.suppress(AfieldError):
                    parts.append(await workers[key].ask("Order", order, _CALL_TIMEOUT_S))
                    break
                await asyncio.sleep(_RETRY_S)
            waiting.remove(key)

        tasks = [self._registry.spawn(ask(key)) for key in list(waiting)]
        try:
            if tasks:
                await asyncio.wait(tasks, timeout=patience_s)
        finally:
            for task in () if order.action == pb.NameOrder.DISCARD else tasks:
                task.cancel()
        return pb.OrderReply(
            parts=[part for part in parts if part.generation] + self.holders.lost(order.name),
            unconfirmed=sorted(workers[key].info.name for key in waiting if key in workers),
        )
