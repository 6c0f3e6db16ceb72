"""The coordinator's gRPC service."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from afield_core.background import ErrorGuard
from afield_core.errors import ClusterUnreachableError, ContextLostError, ResourceExhaustedError
from afield_core.failure import random_id
from afield_proto.stream.link import read_hello
from afield_proto.v1 import cluster_pb2 as pb
from afield_service.config.logs import ContextLog
from afield_service.config.settings import CoordinatorSettings
from afield_service.coordinator.leases import Leases, OpenContext
from afield_service.coordinator.membership import Membership
from afield_service.coordinator.missing_workers import SHUT_DOWN
from afield_service.coordinator.name_service import NameService
from afield_service.coordinator.named_contexts import NamedContexts
from afield_service.coordinator.relay import relay
from afield_service.coordinator.silent_clients import SilentClients
from afield_service.coordinator.status_poller import StatusPoller
from afield_service.coordinator.worker_registry import WorkerRegistry
from afield_service.serving.recent_failures import RecentFailures
from afield_service.serving.slots import TaskSlots

_log = logging.getLogger("afield.coordinator")
_TICK_S = 0.25
_CLIENT_LENGTH = 200
_REASON_LENGTH = 400


class Coordinator:
    """Serves the coordinator's calls, with one method for each `rpc` in cluster.proto.

    Each call is a task on the one event loop, as is `run_timers`, so it has no lock.
    """

    def __init__(self, settings: CoordinatorSettings) -> None:
        self._settings = settings
        # Two pings and the grace take four fifths of the timeout; the rest is for telling clients.
        self.ping_interval_s = settings.liveness_timeout_s / 5
        self.membership = Membership(
            random_id(),
            time.monotonic(),
            grace_s=2 * self.ping_interval_s,
            settle_s=settings.liveness_timeout_s,
        )
        self._leases = Leases()
        self._recent_failures = RecentFailures(self._leases.client_of)
        self.registry = WorkerRegistry(settings, self.membership, self._recent_failures)
        self._silent_clients = SilentClients(
            self._leases, self.registry, self._recent_failures, self._tell_ended
        )
        self._status_poller = StatusPoller(self.membership, self.registry)
        self.names = NameService(settings, self.membership, self.registry)
        self.named_contexts = NamedContexts(
            settings,
            self._leases,
            self.membership,
            self.registry,
            self.names,
            self._silent_clients.end,
        )
        self._slots = TaskSlots(
            settings.max_requests, settings.queue_timeout_s, "requests", "--max-requests"
        )
        self._context_ended = asyncio.Event()
        self._last_used_at = time.monotonic()

    @property
    def idle_s(self) -> float:
        """How long it has had no context."""
        return 0.0 if len(self._leases) else time.monotonic() - self._last_used_at

    async def run_timers(self) -> None:
        """Give up silent workers and let leases expire, for as long as the coordinator runs."""
        of_workers = ErrorGuard("give up silent workers")
        of_clients = ErrorGuard("let leases expire")
        while True:
            await asyncio.sleep(_TICK_S)
            with of_workers:
                self.membership.tick(time.monotonic())
                self.names.table.prune()
                self.registry.announce()
            with of_clients:
                self._silent_clients.tick()

    async def until_joined(self, count: int) -> None:
        """From here on, the status counts it as a fault if there are fewer."""
        self.membership.missing.expected = count
        with self.registry.watching(0) as wakeup:
            while len(self.registry.workers) < count:
                await wakeup.wait()
                wakeup.clear()

    async def Greet(self, request: pb.Empty, _: Any) -> pb.Empty:
        return request

    async def CreateContext(self, request: pb.CreateContextRequest, _: Any) -> pb.ContextGrant:
        request.client = request.client[:_CLIENT_LENGTH]
        if not request.name:
            return await self._grant(request, 0)
        taking = self.named_contexts.taking(request.name, request.client, request.run)
        async with taking as (generation, parts):
            grant = await self._grant(request, generation)
        for part in parts:
            grant.kept.extend(part.tensors)
        return grant

    async def _grant(self, request: pb.CreateContextRequest, generation: int) -> pb.ContextGrant:
        settings = self._settings
        async with self._slots:
            await self._until_a_context_fits()
        self._refuse_if_stopping()
        given_s = request.lease_s if request.lease_s > 0 else settings.lease_s
        lease = pb.Lease(
            context_id=secrets.randbits(64),
            context_key=secrets.token_bytes(16),
            duration_s=given_s or settings.silent_after_s,
            retention_s=0 if given_s else settings.retention_s,
            process=request.process,
            client=request.client,
            name=request.name,
            generation=generation,
            run=request.run,
            shared_memory=request.shared_memory,
            limits=pb.Limits(
                message_bytes=settings.message_bytes,
                queued_bytes=settings.queued_bytes,
                rank=settings.rank,
                definitions=settings.definitions,
            ),
        )
        self._leases.adopt(lease, time.monotonic())
        ContextLog(_log, lease.context_id).info("opened by %r", lease.client)
        return pb.ContextGrant(lease=lease, view=self.membership.view())

    async def Watch(self, renewals: AsyncIterator[pb.Renewal], call: Any) -> None:
        if (first := await anext(aiter(renewals), None)) is None:
            return
        lease = first.lease
        if first.coordinator != self.membership.incarnation:
            self._adopt(lease)
            self.membership.advance_past(first.view_id)
            self.registry.announce()
        context = self._leases.find(lease.context_id, lease.context_key)

        async def renew() -> None:
            guard = ErrorGuard("renew a lease")
            with guard:
                self._silent_clients.renew(context)
            async for renewal in renewals:
                with guard:
                    self._silent_clients.renew(context)
                    self._note_liveness(renewal.liveness)

        renewing = asyncio.create_task(renew())
        context.watches += 1
        context.was_watched = True
        try:
            with self.registry.watching(lease.context_id) as wakeup:
                while True:
                    self._refuse_if_stopping()
                    self._leases.find(lease.context_id, None)
                    await call.write(self.membership.view())
                    await wakeup.wait()
                    wakeup.clear()
        finally:
            context.watches -= 1
            renewing.cancel()

    async def Stream(self, frames: AsyncIterator[bytes], call: Any) -> None:
        if (first := await anext(aiter(frames), None)) is not None:
            hello = read_hello(first)
            # A stream that resumes fences its last epoch. Refusing it would lose its tensors.
            async with contextlib.nullcontext() if hello.resume else self._slots:
                info = self.membership.find(hello.worker)
                await relay(first, call, self.registry.workers[info.incarnation].streams)

    async def Cancel(self, request: pb.CancelRequest, _: Any) -> pb.CancelReply:
        """Pass a cancel on to the workers that hold the context. It takes no slot."""
        key = request.context_key if request.scopes else None
        holders = self._leases.find(request.context_id, key).holders
        if not request.HasField("interrupt"):
            holders = holders.intersection(request.workers)
        else:
            ContextLog(_log, request.context_id).info("%.400s", request.interrupt.message)
            self._recent_failures.add(
                "CancelledError", request.interrupt.message, request.context_id
            )
        await self.registry.cancel(request, holders)
        return pb.CancelReply()

    async def Survey(self, request: pb.SurveyRequest, _: Any) -> pb.SurveyReply:
        context = self._leases.find(request.lease.context_id, request.lease.context_key)
        return await self._silent_clients.survey(context, request.then, request.workers)

    async def CloseContext(self, lease: pb.Lease, _: Any) -> pb.Empty:
        context = self._leases.find(lease.context_id, lease.context_key)
        try:
            # First, since a name with no holder and no report counts as gone.
            await self.registry.until_reported(context.holders if context.lease.name else ())
        finally:
            # Also if its client has given up waiting, but not if it has ended meanwhile.
            self._leases.find(lease.context_id, None)
            self._tell_ended(self._leases.end(lease.context_id, "it was closed"))
            self.named_contexts.end_outdated([context.lease.name])
        ContextLog(_log, lease.context_id).info("closed")
        return pb.Empty()

    async def Unkeep(self, request: pb.UnkeepRequest, _: Any) -> pb.Empty:
        await self.named_contexts.unkeep(self._resumed(request.lease).lease, request.tensors)
        return pb.Empty()

    async def Status(self, request: pb.Empty, _: Any) -> pb.ClusterStatus:
        membership, workers = self.membership, await self._status_poller.take()
        holders = self.named_contexts.holders
        return pb.ClusterStatus(
            recent_failures=self._recent_failures.describe(),
            named=self.names.describe(),
            lost_named_contexts=[part for name in holders.names for part in holders.lost(name)],
            view_id=membership.view_id,
            workers=workers,
            absences=self._status_poller.absences(),
            expected_workers=membership.missing.expected,
            is_settling=membership.has_predecessor and not membership.is_complete,
            contexts=map(self._silent_clients.describe, self._leases),
        )

    async def ListContexts(self, request: pb.Empty, _: Any) -> pb.ClusterStatus:
        return pb.ClusterStatus(contexts=map(self._silent_clients.describe, self._leases))

    async def Evict(self, request: pb.EvictRequest, _: Any) -> pb.EvictReply:
        context = self._leases.find(request.context_id, None)
        reason = request.reason[:_REASON_LENGTH]
        why = "an operator closed it with `afield close`" + (f" ({reason})" if reason else "")
        self._silent_clients.end(context, why)
        unconfirmed = await self._status_poller.until_dropped(request.context_id, context.holders)
        return pb.EvictReply(unconfirmed=unconfirmed)

    async def Order(self, order: pb.NameOrder, _: Any) -> pb.OrderReply:
        reply = await self.named_contexts.order(order)
        if order.action == pb.NameOrder.CANCEL and (reply.parts or reply.context_id):
            self._recent_failures.add("CancelledError", order.reason, reply.context_id)
        return reply

    async def StartRun(self, request: pb.RunRequest, _: Any) -> pb.Run:
        self._refuse_if_stopping()
        request.run.client = request.run.client[:_CLIENT_LENGTH]
        self._last_used_at = time.monotonic()
        return await self.named_contexts.start_run(request)

    async def ReadRun(self, query: pb.RunQuery, _: Any) -> pb.RunOutput:
        self._last_used_at = time.monotonic()
        return await self.named_contexts.read_run(query)

    async def Register(self, reports: AsyncIterator[pb.WorkerReport], call: Any) -> None:
        if (first := await anext(aiter(reports), None)) is None:
            return
        worker = await self.registry.join(first, call.peer())
        info = worker.info
        self.names.register(worker, first.names)
        for lease in first.contexts:
            try:
                self._leases.adopt(lease, time.monotonic()).holders.add(info.incarnation)
            except ContextLostError:
                worker.ended_contexts.append(lease.context_id)
        self.named_contexts.holders.register(info.incarnation, first.named_contexts, first.fences)
        self.named_contexts.end_outdated(list(self._leases.by_name))
        self.registry.announce()

        async def listen() -> None:
            guard = ErrorGuard("take a worker's report")
            async for report in reports:
                with guard:
                    self._note_liveness(report.liveness)
                    for context_id in report.evicted_contexts:
                        self._silent_clients.note_evicted(context_id)
                    if report.HasField("named_context"):
                        self.named_contexts.note(info.incarnation, report.named_context)
                    worker.answered_roll_call = max(worker.answered_roll_call, report.roll_call)
                    if report.leaving:
                        self.registry.lose(info.incarnation, SHUT_DOWN)

        listening = asyncio.create_task(listen())
        wakeup = worker.take_wakeup()
        try:
            told = None
            while True:
                self._refuse_if_stopping()
                self.membership.find(info.incarnation)
                if worker.wakeup is not wakeup:
                    raise ClusterUnreachableError("another call has registered this worker")
                # Each view ID is told, since a restarted coordinator must rise above them all.
                dormant = self._silent_clients.dormant_on(info.incarnation)
                news = self.membership.view_id, dormant, worker.roll_call
                if worker.ended_contexts or told != news or worker.has_name_news:
                    told = news
                    ended, worker.ended_contexts = worker.ended_contexts, []
                    await call.write(
                        pb.Directive(
                            view_id=self.membership.view_id,
                            ended_contexts={each: self._leases.why_gone(each) for each in ended},
                            sharers=self.membership.sharers_with(info),
                            dormant_contexts=dormant,
                            roll_call=worker.roll_call,
                            names=worker.take_name_news(),
                        )
                    )
                await wakeup.wait()
                wakeup.clear()
        finally:
            listening.cancel()
            self.registry.disconnect(worker)

    async def Admit(self, request: pb.AdmitRequest, _: Any) -> pb.Lease:
        context = self._resumed(request.lease)
        if context.lease.name and self.names.may_lack_names():
            raise ClusterUnreachableError("a worker may yet tell that its name has been taken")
        context.holders.add(request.worker)
        return context.lease

    async def Locate(self, request: pb.WorkerInfo, _: Any) -> pb.WorkerInfo:
        return self.membership.locate(request.incarnation, time.monotonic())

    async def Name(self, request: pb.NameRequest, _: Any) -> pb.NameReply:
        self._refuse_if_stopping()
        return self.names.table.answer(request)

    async def _until_a_context_fits(self) -> None:
        most, timeout_s = self._settings.max_contexts, self._settings.queue_timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                while len(self._leases) >= most and not self._silent_clients.evict_one():
                    self._context_ended.clear()
                    await self._context_ended.wait()
        except TimeoutError:
            raise ResourceExhaustedError(
                f"the cluster has had its limit of {most} open context(s) for {timeout_s:g} s. "
                "Close one, or raise --max-contexts."
            ) from None

    def _resumed(self, lease: pb.Lease) -> OpenContext:
        if self._leases.is_unknown(lease.context_id) and not self.membership.is_complete:
            raise ClusterUnreachableError("the context has not resumed since a restart")
        return self._leases.find(lease.context_id, lease.context_key)

    def _adopt(self, lease: pb.Lease) -> None:
        """Take over a context that its client says an earlier coordinator granted."""
        most = self._settings.max_contexts
        if self._leases.is_unknown(lease.context_id) and len(self._leases) >= most:
            raise ClusterUnreachableError(f"it has its limit of {most} contexts (--max-contexts)")
        lease.client = lease.client[:_CLIENT_LENGTH]
        self._leases.adopt(lease, time.monotonic())
        self.named_contexts.end_outdated([lease.name])

    def _note_liveness(self, report: pb.LivenessReport) -> None:
        """Count workers and clients as alive because the reporter is moving data with them."""
        now = time.monotonic()
        self.membership.note_delay(report.delay_s, now)
        for incarnation, silent_s in report.workers.items():
            if silent_s >= 0:
                self.membership.note_seen(incarnation, now - silent_s)
        for context_id, silent_s in report.contexts.items():
            if silent_s >= 0:
                self._leases.note_seen(context_id, now - silent_s)

    def _tell_ended(self, context: OpenContext) -> None:
        self._context_ended.set()
        self._last_used_at = time.monotonic()
        self.registry.tell_ended(context.lease.context_id, context.holders)

    def _refuse_if_stopping(self) -> None:
        if self.registry.is_stopping:
            raise ClusterUnreachableError("the coordinator was shut down")
