"""Handles the contexts whose clients have stopped renewing their leases."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable

from afield_core.errors import AfieldError
from afield_proto.endpoint import identity
from afield_proto.v1 import cluster_pb2 as pb
from afield_service.config.logs import ContextLog
from afield_service.coordinator.leases import Leases, OpenContext
from afield_service.coordinator.worker_registry import WorkerRegistry
from afield_service.serving.recent_failures import RecentFailures

_log = logging.getLogger("afield.coordinator")
# Within the time that a client gives its own call.
_SURVEY_TIMEOUT_S = 4.0
_ASK_AGAIN_S = 1.0


class SilentClients:
    """Cancels the work that a silent client's tensors do not need, and later ends its context.

    Only the coordinator's event loop uses it, so it has no lock.
    """

    def __init__(
        self,
        leases: Leases,
        registry: WorkerRegistry,
        recent_failures: RecentFailures,
        tell_ended: Callable[[OpenContext], None],
    ) -> None:
        self._leases, self._registry, self._recent_failures = leases, registry, recent_failures
        self._tell_ended = tell_ended

    def tick(self) -> None:
        leases = self._leases
        for context in leases:
            lease = context.lease
            if lease.retention_s and not context.watches and identity.has_exited(lease.process):
                self.end(context, "its client has exited")
        for context in leases.expire(time.monotonic()):
            ContextLog(_log, context.lease.context_id).warning("the lease expired")
            self._note_end(context, "the context's lease expired")
        for context in leases.lapse(time.monotonic()):
            ContextLog(_log, context.lease.context_id).info("its client is silent")
            self._registry.wake(context.holders)
            self._registry.spawn(self._stop_needless_work(context))

    def renew(self, context: OpenContext) -> None:
        if self._leases.renew(context, time.monotonic()):
            self._registry.wake(context.holders)

    def dormant_on(self, incarnation: int) -> list[int]:
        return [key for key, each in self._leases.dormant.items() if incarnation in each.holders]

    def describe(self, context: OpenContext) -> pb.ContextStatus:
        lease = context.lease
        told = pb.ContextStatus(id=lease.context_id, client=lease.client, lease_s=lease.duration_s)
        told.name = lease.name
        told.workers.extend(context.holders)
        if lease.context_id in self._leases.dormant:
            told.silent_s = time.monotonic() - context.renewed_at
        return told

    def note_evicted(self, context_id: int) -> None:
        """A worker has taken its memory, and the rest of the context goes with that part."""
        with contextlib.suppress(AfieldError):
            context = self._leases.find(context_id, None)
            self.end(context, "its lease expired, and then another context needed its memory")

    def evict_one(self) -> bool:
        """End the longest silent context, if there is one, to make room for another."""
        if context := next(iter(self._leases.dormant.values()), None):
            self.end(context, "its lease expired, and then another context needed its place")
        return context is not None

    async def survey(
        self, context: OpenContext, then: pb.SurveyRequest.Then, workers: Iterable[int]
    ) -> pb.SurveyReply:
        request = pb.SurveyRequest(lease=context.lease, then=then)
        reply, connected = pb.SurveyReply(complete=True), self._registry.workers

        async def ask(holder: int) -> None:
            try:
                queued = await connected[holder].ask("Survey", request, _SURVEY_TIMEOUT_S)
                reply.by_worker[holder].CopyFrom(queued)
            except (AfieldError, KeyError):
                reply.complete = False

        await asyncio.gather(*map(ask, context.holders.intersection(connected, workers)))
        return reply

    async def _stop_needless_work(self, context: OpenContext) -> None:
        """Cancel all of its queued work or none, since one worker's op may feed another's write."""
        dormant, key = self._leases.dormant, context.lease.context_id
        while key in dormant:
            reply = await self.survey(context, pb.SurveyRequest.NOTHING, context.holders)
            if reply.complete:
                if key in dormant and not any(x.is_needed for x in reply.by_worker.values()):
                    await self.survey(context, pb.SurveyRequest.ABANDON, context.holders)
                return
            # A worker that does not answer either comes back or is given up.
            await asyncio.sleep(_ASK_AGAIN_S)

    def end(self, context: OpenContext, why: str) -> None:
        """End a context that its client has not closed, and list that as a failure."""
        ContextLog(_log, context.lease.context_id).warning("%s", why)
        self._leases.end(context.lease.context_id, why)
        self._note_end(context, f"the context ended: {why}")

    def _note_end(self, context: OpenContext, why: str) -> None:
        lease = context.lease
        self._recent_failures.add("ContextLostError", why, lease.context_id, client=lease.client)
        self._tell_ended(context)
