"""Everything that one context has on one worker."""

import logging
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from afield_core.errors import AfieldError, CancelledError, ContextLostError, ProtocolError
from afield_proto.bodies import Batch
from afield_proto.pipe import Pipe
from afield_proto.v1 import stream_pb2 as pb
from afield_proto.v1.cluster_pb2 import Lease, Stake, SurveyRequest
from afield_service.worker.backlog import Backlog
from afield_service.worker.exchange import Exchange
from afield_service.worker.executor import Executor
from afield_service.worker.host import Host
from afield_service.worker.memory import Account
from afield_service.worker.processes.user_python import UserPython
from afield_service.worker.runner import Runner
from afield_service.worker.scopes import Scopes
from afield_service.worker.stakes import Stakes
from afield_service.worker.store import Store

_log = logging.getLogger("afield.worker")
_FREEING_S = 5.0


class HostedContext:
    def __init__(
        self, lease: Lease, host: Host, dial_peer: Callable[[int, Pipe], AfieldError | None]
    ) -> None:
        self.lease = lease
        self.ending: AfieldError | None = None
        self.store = Store()
        self.account = Account(host.memory, self.store, f"context {lease.context_id:016x}")
        self._backlog = Backlog(lease.limits)
        exchange = self._exchange = Exchange(
            self.account,
            dial_peer,
            self._take_parcel,
            lambda batch: self._executor.take(batch),
            may_share=lease.shared_memory,
            queued_bytes=lease.limits.queued_bytes,
        )
        self.moving = exchange.moving
        self.scopes = Scopes(exchange.wake, exchange.client.post)
        self._user_python = UserPython(host.containers, exchange.client)
        self.runner = Runner(
            host,
            self.account,
            exchange,
            self.scopes[0],
            self._backlog.abandoned,
            host.shared_resources.around(self._user_python.kernels)
            | {"read": host.reader.read}
            | host.shared_variables.kernels,
            host.ledger.open(lease),
        )
        self._executor: Executor = Executor(
            self.runner, self.scopes, exchange, self._backlog, lease.limits
        )
        self._lock = threading.Lock()
        self.has_lapsed = False
        self._thread = threading.Thread(target=self._execute, name="afield-executor", daemon=True)
        self._thread.start()

    def serve(self, hello: pb.Hello, hello_frame: bytes, call: Any) -> None:
        """Carry one epoch of the stream from the client or from a peer."""
        pipe = self._exchange.route_from(hello.peer).pipe
        try:
            pipe.answer(hello_frame, call)
        except Exception as error:
            self._fail(error)
        if self.ending:
            raise self.ending.anew()

    def activity(self) -> pb.Activity:
        return self._executor.activity()

    def survey(self, then: int) -> Stake:
        """What is queued, and whether the program needs it."""
        executor, in_force = self._executor, self.runner.scope
        stake = Stake(arrived_words=executor.arrived_words)
        cancelled, arrays = self.scopes.cancelled_ids(), self.store.arrays.copy()
        unfinished, running = executor.unfinished(), self.runner.host.running.get(self.runner)
        if then == SurveyRequest.END:
            self.end(ContextLostError("its client was interrupted"))
        live = [
            each
            for each in unfinished
            if each.released
            or (in_force.id if each.scope_id is None else each.scope_id) not in cancelled
        ]
        ops = [each.outline for each in live if each.outline]
        # An assignment that has begun finishes.
        finishing = running[0].outline.shared_assignments if running else 0
        stake.ops = len(ops)
        stake.shared_assignments = max(0, sum(op.shared_assignments for op in ops) - finishing)
        stake.is_needed = Stakes(live, arrays, executor.last_wait).are_needed()
        if then == SurveyRequest.ABANDON and not stake.is_needed:
            why = f"the client was silent for its lease of {self.lease.duration_s:g} s"
            self._backlog.abandon({result for each in live for result in each.results}, why)
            self._exchange.wake()
        return stake

    def lapse(self) -> None:
        """Its lease has run out with no coordinator there, to ask its other workers."""
        if not (self.has_lapsed or self._exchange.has_sent_to_peers):
            self.survey(SurveyRequest.ABANDON)
        self.has_lapsed = True

    def until_freed(self) -> None:
        self._thread.join(_FREEING_S)

    def end(self, why: AfieldError) -> None:
        """Stop its work and free its tensors."""
        with self._lock:
            if self.ending:
                return
            self.ending = why.anew()
        self._exchange.close()
        reason = CancelledError("the context has ended")
        self.scopes.cancel_all(reason)
        self.scopes[0].cancel(reason)
        self._backlog.close()

    def _take_parcel(self, parcel: pb.Parcel) -> None:
        client = self._exchange.client
        client.require_reader()
        for scope in parcel.scopes:
            self.scopes.update(scope)
        for loss in parcel.losses:
            self._exchange.lose(loss.incarnation, loss.reason)
        for batch in parcel.batches:
            self._executor.take(Batch.of(batch))
        if parcel.inquiries and client.has_room:
            client.post(pb.Parcel(activities=[self.activity()]))
        if parcel.abandoned:
            tensor_ids = {each.tensor for each in parcel.abandoned}
            why = "the task that awaited this work was cancelled"
            elsewhere = self._backlog.abandon(tensor_ids, why)
            client.post(pb.Parcel(abandoned=elsewhere))
            self._exchange.wake()

    def _execute(self) -> None:
        np.seterr(all="ignore")
        try:
            self._executor.serve()
        except Exception as error:
            self._fail(error)
        finally:
            self._executor.clear()
            self.account.close()
            self.runner.host.ledger.close(self.runner.tally)
            self._user_python.close()

    def _fail(self, error: Exception) -> None:
        if not self.ending:
            is_expected = isinstance(error, AfieldError)
            _log.warning(
                "context %016x: %s", self.lease.context_id, error, exc_info=not is_expected
            )
            self.end(ProtocolError(f"the worker ended the stream: {error}"))
