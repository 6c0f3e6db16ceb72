"""Everything that one context has on one worker."""

import logging
import threading
from collections.abc import Callable

import numpy as np

from afield_core.errors import AfieldError, CancelledError, ContextLostError, ProtocolError
from afield_proto.encoding.bodies import Batch
from afield_proto.transports.transport import Transport
from afield_proto.v1 import stream_pb2 as pb
from afield_proto.v1.cluster_pb2 import Lease, QueuedWork, SurveyRequest
from afield_service.config.logs import ContextLog
from afield_service.worker.execution.batch_queue import BatchQueue
from afield_service.worker.execution.cancel_cost import CancelCost
from afield_service.worker.execution.executor import Executor
from afield_service.worker.execution.kept_work import KeptWork
from afield_service.worker.execution.run_state import RunState
from afield_service.worker.execution.worker_runtime import WorkerRuntime
from afield_service.worker.processes.user_python import UserPython
from afield_service.worker.state.kept_tensors import KeptTensors
from afield_service.worker.state.memory import Account
from afield_service.worker.state.scopes import Scopes
from afield_service.worker.state.store import Store
from afield_service.worker.transfer.context_streams import CLIENT, ContextStreams, DialPeer

_log = logging.getLogger("afield.worker")
_FREEING_S = 5.0


class WorkerContext:
    """One client's context on this worker: its tensors, streams, scopes and executor thread.

    It starts afield-executor. afield-stream, afield-call and afield-registration call the rest, and
    `_lock` lets the first `end` or `dismiss_client` win, and orders that against the hand-over.
    """

    def __init__(
        self,
        lease: Lease,
        runtime: WorkerRuntime,
        dial_peer: DialPeer,
        kept: KeptTensors | None = None,
        predecessor: "WorkerContext | None" = None,
        on_finished: Callable[["WorkerContext"], None] = lambda _: None,
    ) -> None:
        """A named context takes over the store of `kept`, once its `predecessor` has finished."""
        self.lease, self._runtime = lease, runtime
        self.ending: AfieldError | None = None
        # Why its client is turned away. The context itself may still be at work.
        self.dismissal: AfieldError | None = None
        self._kept, self._predecessor, self._on_finished = kept, predecessor, on_finished
        self._inherited_ids = kept.ids if kept else set()
        # Set once the next context may change `kept`.
        self._bequeathed_ids: set[int] | None = None
        name = f"context {lease.context_id:016x}"
        self.account = Account(runtime.memory, Store(), name) if kept is None else kept.account
        self.store = self.account.store
        self._batches = BatchQueue(lease.limits)
        streams = self._streams = ContextStreams(
            lease, self.account, dial_peer, self._take_envelope, lambda b: self._executor.take(b)
        )
        self.moving = streams.moving
        self.scopes = Scopes(streams.wake, streams.client.post)
        self._user_python = UserPython(runtime.containers, streams.client)
        kernels = runtime.shared_resources.wrap_kernels(self._user_python.kernels) | runtime.kernels
        counters, abandoned = runtime.counters.open(lease), self._batches.abandoned
        self._state = RunState(self.account, counters, streams, self.scopes, abandoned)
        self._executor = Executor(runtime, self._state, self._batches, kernels, lease.limits)
        self._lock = threading.Lock()
        self._has_lapsed = False
        self._thread = threading.Thread(target=self._execute, name="afield-executor", daemon=True)
        self._thread.start()

    def serve(self, hello: pb.Hello, hello_frame: bytes, transport: Transport) -> None:
        """Carry one epoch of the stream from the client or from a peer."""
        driver = self._streams.stream_from(hello.peer).driver
        try:
            driver.answer(hello_frame, transport)
        except Exception as error:
            self._fail(error)

    def require_open(self, peer: int) -> None:
        if why := (peer == CLIENT and self.dismissal) or self.ending:
            raise why.anew()

    def activity(self) -> pb.Activity:
        predecessor = self._predecessor
        return predecessor.activity() if predecessor else self._executor.activity()

    def usage(self) -> pb.Usage:
        """While it has a client, each kept tensor or piece has two ids."""
        usage = self.store.usage()
        usage.live_tensors = max(0, usage.live_tensors - len(self._kept or ()))
        return usage

    def survey(self, then: int) -> QueuedWork:
        """What is queued, and whether the program needs it."""
        executor, in_force = self._executor, self._state.scope
        queued = QueuedWork(arrived_words=executor.arrived_words)
        cancelled, arrays = self.scopes.cancelled_ids(), self.store.arrays.copy()
        unfinished, running = executor.unfinished(), executor.running_op
        if then == SurveyRequest.END:
            self.end(ContextLostError("its client was interrupted"))
        live = [
            each
            for each in unfinished
            if each.released
            or (in_force.id if each.scope_id is None else each.scope_id) not in cancelled
        ]
        ops = [each.summary for each in live if each.summary]
        # An assignment that has begun finishes.
        finishing = running.shared_assignments if running else 0
        queued.ops = len(ops)
        queued.shared_assignments = max(0, sum(op.shared_assignments for op in ops) - finishing)
        queued.is_needed = CancelCost(live, arrays, executor.last_wait).loses_a_tensor()
        if self._kept and not queued.is_needed:
            queued.is_needed = KeptWork(live, arrays, self._kept.ids).has_ops
        if predecessor := self._predecessor:
            queued.ops += predecessor.survey(SurveyRequest.NOTHING).ops
            queued.is_needed = True
        if then == SurveyRequest.ABANDON and not queued.is_needed:
            why = f"the client was silent for its lease of {self.lease.duration_s:g} s"
            self._batches.abandon({result for each in live for result in each.results}, why)
            self._streams.wake()
        return queued

    def lapse(self) -> None:
        """Its lease has run out with no coordinator there, to ask its other workers."""
        if not (self._has_lapsed or self._streams.has_sent_to_peers):
            self.survey(SurveyRequest.ABANDON)
        self._has_lapsed = True

    def until_freed(self) -> None:
        self._thread.join(_FREEING_S)

    def dismiss_client(self, why: AfieldError) -> None:
        """For a named context: finish the work for its kept tensors, and then free the rest."""
        assert self._kept is not None
        with self._lock:
            if self.dismissal:
                return
            self.dismissal = why.anew()
            self._streams.lose_client()
            self._bequeathed_ids = self._kept.ids
            if not self._predecessor:
                self._skip_needless_work()
        self._batches.close()

    def _skip_needless_work(self) -> None:
        """Only once the store is its own: an earlier client has used the same ids."""
        # In this order, an op that ends meanwhile is in both and not in neither.
        unfinished, arrays = list(self._executor.unfinished()), self.store.arrays.copy()
        work = KeptWork(unfinished, arrays, self._bequeathed_ids or ())
        reason = "its client was gone, and it was not kept"
        if work.has_ops:
            self._batches.abandoned.update(dict.fromkeys(work.needless, reason))
            self._streams.wake()
        else:
            self.scopes.cancel_all(CancelledError(reason))

    def end(self, why: AfieldError) -> None:
        """Stop its work, and free the tensors that are not kept."""
        with self._lock:
            if self.ending:
                return
            self.ending = why.anew()
        self._streams.close()
        reason = CancelledError("the context has ended")
        self.scopes.cancel_all(reason)
        self.scopes[0].cancel(reason)
        self._batches.close()

    def _take_envelope(self, envelope: pb.Envelope) -> None:
        client = self._streams.client
        client.require_reader()
        for scope in envelope.scopes:
            self.scopes.update(scope)
        for loss in envelope.losses:
            self._streams.lose(loss.incarnation, loss.reason)
        kept, writes = self._kept, envelope.kept_writes
        if envelope.kept_tensors:
            if kept is None:
                raise ProtocolError("only a named context keeps tensors")
            kept.change(envelope.kept_tensors)
        if kept and writes and not self.dismissal:
            kept.note_writes(writes, have_arrived=False)
        for batch in envelope.batches:
            self._executor.take(Batch.of(batch))
        # Batches that come after a dismissal are dropped.
        if kept and writes and not (self.dismissal or self.ending):
            kept.note_writes(writes, have_arrived=True)
        if envelope.inquiries and client.has_room:
            client.post(pb.Envelope(activities=[self.activity()]))
        if envelope.abandoned:
            tensor_ids = {each.tensor for each in envelope.abandoned}
            why = "the task that awaited this work was cancelled"
            elsewhere = self._batches.abandon(tensor_ids, why)
            client.post(pb.Envelope(abandoned=elsewhere))
            self._streams.wake()

    def _execute(self) -> None:
        np.seterr(all="ignore")
        try:
            if self._predecessor:
                self._predecessor._thread.join()
            with self._lock:
                self.store.keep_only(self._inherited_ids)
                if self._predecessor and self.dismissal:
                    self._skip_needless_work()
                self._predecessor = None
            self._executor.serve()
            self._streams.take_leave()
        except Exception as error:
            self._fail(error)
        finally:
            self.end(self.dismissal or ContextLostError("the context has ended"))
            self._executor.clear()
            self._free()
            self._runtime.counters.close(self._state.counters)
            self._on_finished(self)
            self._user_python.close()

    def _free(self) -> None:
        if self._kept is None:
            self.store.keep_only(set())
            self.account.close()
            return
        with self._lock:
            ids = self._kept.ids if self._bequeathed_ids is None else self._bequeathed_ids
        self.store.keep_only(ids)
        self.account.settle()

    def _fail(self, error: Exception) -> None:
        if not self.ending:
            is_expected = isinstance(error, AfieldError)
            ContextLog(_log, self.lease.context_id).warning("%s", error, exc_info=not is_expected)
            self.end(ProtocolError(f"the worker ended the stream: {error}"))
