"""`WorkerStream`, the client's end of the stream to one worker."""

from __future__ import annotations

import _thread
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from afield._runtime.context_failures import ContextFailures
from afield._runtime.device import Worker
from afield._runtime.stream.entries import Entry, Instruction
from afield._runtime.stream.freeing import when_freed
from afield._runtime.stream.pacer import Pacer
from afield._runtime.stream.packer import Packer
from afield._runtime.stream.sender import Sender
from afield._runtime.waiting import Request
from afield_core.errors import AfieldError, ProtocolError
from afield_core.failure import Failure
from afield_proto import limits
from afield_proto.encoding import codec
from afield_proto.encoding.codec import Outcome
from afield_proto.shm import pool
from afield_proto.shm.sharing import Sharing
from afield_proto.stream.inbox import Inbox
from afield_proto.transports.stream_driver import StreamDriver
from afield_proto.v1 import stream_pb2 as pb
from afield_proto.v1.cluster_pb2 import Lease, WorkerInfo

if TYPE_CHECKING:
    from afield._array.tensor import Tensor
    from afield._runtime.cancel_scope import CancelScope, ContextScopes

# A producer that has queued this many entries waits for them to be packed.
_QUEUED_ENTRIES = 2048
# Before that, it hands the GIL to the sender, which would otherwise get it only every 5 ms. After a
# question the worker is idle, so the first batch is small, and each next one twice as large.
_FIRST_ENTRIES, _BATCH_ENTRIES = 128, 1024
# The questions about one tensor, whose answer the program waits for.
_AWAITED = frozenset({pb.READ, pb.DESCRIBE})


class StreamOwner(Protocol):
    """What a stream needs of the context that it belongs to."""

    lease: Lease
    scopes: ContextScopes
    failures: ContextFailures
    # Whether this process may use the workers' sockets and shared memory, where it can reach them.
    may_share: bool

    def running_streams(self) -> list[WorkerStream]:
        """Those of the context that have been used, and have not failed."""

    def on_start(self, stream: WorkerStream) -> None:
        """Called on the user's thread, before the stream's first op is queued."""

    def keep_connected(self, stream: WorkerStream) -> None:
        """Receive on the stream's driver for as long as that can be done."""

    def on_envelope(self, stream: WorkerStream, envelope: pb.Envelope) -> None:
        """Act on all but the answers, which the stream takes afterwards."""

    def end(self, why: AfieldError) -> None:
        """The stream has met a fault that the context cannot outlive."""


class WorkerStream:
    """The queue of instructions for one worker, and the requests that await its answers.

    The user's threads only append to the queue, which takes no lock and cannot be left half done by
    an interrupt. The first instruction starts the receiving thread, which has no name: it dials the
    worker and resolves requests. That starts afield-sender, which packs the queue. They share
    `_pending` by single dict operations. `fail` is called under the session's lock.
    """

    def __init__(self, owner: StreamOwner, info: WorkerInfo) -> None:
        self._owner, self.info = owner, info
        self.scopes, self.failures, self.limits = owner.scopes, owner.failures, owner.lease.limits
        self.worker = Worker(info.name, info.host, info.pid, devices=[])
        self.failure: Failure | None = None
        self.is_started = False

        self._packer = Packer(self.limits.definitions, self.scopes.lineage_of)
        self.counters = self._packer.counters
        self._window = self.limits.queued_bytes
        self._sender = Sender(self._packer, self._window, self.new_request)
        self.put: Callable[[Entry], None] = self._sender.entries.put
        self.flush, self.force_flush = self._sender.flush, self._sender.force_flush
        self.queue_length = self._sender.entries.qsize
        # A producer waits for room when the queue is longer than this. It is negative while the
        # stream is not running, so that one comparison covers both.
        self.queue_limit = -1
        # Of the arrays that have been queued since the program last waited for all to be packed.
        self._unpaced_bytes = 0
        self.pacer = Pacer(self, owner.running_streams) if owner.lease.run else None

        self._pending: dict[int, Request] = {}
        # Answered once it is known whether the worker can map this process's memory.
        self.sharing_settled = Request()
        self.sharing = Sharing(
            self.send_ahead, self.sharing_settled.resolve, owner.may_share, when_freed
        )
        self._arrays = pool.ArrayPool(when_freed)
        self._inbox = Inbox(
            self._on_envelope,
            self._on_payload,
            self.sharing,
            lambda _, x: self._arrays.empty(x),
            most_adopted=limits.LENT_TO_CLIENT // 2,
        )
        self.driver = StreamDriver(self._sender.outbox, self._inbox)
        # The worker's answer to the last inquiry.
        self.activity: pb.Activity | None = None
        self._inquiry = Request()
        # Users' functions that the worker has, by digest.
        self.code: dict[str, Tensor] = {}
        # Answered once the last op whose effects outlive the context is done.
        self.outliving_work: Request | None = None
        self._running = threading.Lock()

    def prepare(self, array_bytes: int = 0) -> CancelScope:
        """Wait for room, and give the scope that the next instruction belongs to."""
        scope = self.scopes.in_force()
        if self._unpaced_bytes > self._window // 2:
            self._wait_for_room(scope, is_ahead=True)
        elif self.queue_length() > self.queue_limit:
            self._wait_for_room(scope, is_ahead=False)
        self._unpaced_bytes += array_bytes
        if self not in scope.open_streams:
            if self.pacer and scope.root_of:
                self.pacer.wait()
            scope.attach(self)
        return scope

    def _wait_for_room(self, scope: CancelScope, *, is_ahead: bool) -> None:
        self.require_usable()
        if not self.is_started:
            # Unlike `Thread.start`, this is one step, which an interrupt cannot split.
            _thread.start_new_thread(self._receive, ())
            self.is_started = True
            self._owner.on_start(self)
        if self.queue_limit < 0:
            self.queue_limit = _BATCH_ENTRIES
        else:
            self._set_queue_limit(min(2 * self.queue_limit, _BATCH_ENTRIES))
            packed = self.new_request()
            is_full = is_ahead or self.queue_length() > _QUEUED_ENTRIES
            if is_full:
                self.put(packed)
                self.flush()
            else:
                # There is room, so a stalled line must not hold the program up yet.
                self._sender.give_turn(packed)
            try:
                self.scopes.wait((packed,), scope)
            finally:
                self._pending.pop(packed.id, None)
            if is_full:
                self._unpaced_bytes = 0
        self.require_usable()

    def _set_queue_limit(self, entries: int) -> None:
        self.queue_limit = entries
        if self.failure:
            self.queue_limit = -1

    def require_usable(self) -> None:
        if self.failure:
            self.queue_limit = -1
            self.failures.raise_(self.failures.ending or self.failure)

    def new_request(self) -> Request:
        """A request that fails if the stream does."""
        request = Request()
        self._pending[request.id] = request
        if self.failure:
            self.resolve(request.id, self.failure)
        return request

    def resolve(self, request_id: int, outcome: Any = None) -> None:
        if request := self._pending.pop(request_id, None):
            request.resolve(outcome)

    def ask(
        self,
        opcode: int,
        *arguments: int,
        scope: CancelScope | None = None,
        flush: bool = True,
        is_counted: bool = True,
    ) -> Request:
        request = self.new_request()
        if is_counted and opcode in _AWAITED:
            self.counters.reads += 1
        if not request.is_done:
            self.put(((opcode, request.id, *arguments), scope))
            if self.queue_limit > _FIRST_ENTRIES:
                self._set_queue_limit(_FIRST_ENTRIES)
            if flush:
                self.flush()
        return request

    def ask_receipt(self, *, is_forced: bool = False) -> Request:
        """Answered once the worker has all that is queued here, whether it has run that or not."""
        request = self.new_request()
        self.put(Instruction((), envelope=pb.Envelope(receipts=[request.id])))
        if is_forced:
            self.force_flush()
        self.flush()
        return request

    def outcome_of(self, request: Request) -> Any:
        """Its answer. A failure is raised."""
        if isinstance(request.outcome, Failure):
            self.failures.raise_(request.outcome)
        return request.outcome

    def send_ahead(self, envelope: pb.Envelope) -> None:
        """Send this ahead of the queue."""
        if not self.failure:
            self._sender.outbox.add(pb.ENVELOPE, envelope.SerializeToString())
            self._sender.wake()

    def is_pending(self, request: Request) -> bool:
        return request.id in self._pending

    @property
    def may_have_ops_left(self) -> bool:
        return self._packer.needs_confirmation or self._packer.confirmation_id in self._pending

    def transfers(self) -> dict[str, tuple[int, int]]:
        """The progress, each way, of the array that is moving in chunks."""
        return {"sending to": self._sender.outbox.progress, "reading from": self._inbox.progress}

    def ask_activity(self) -> Request:
        """The next activity answers the latest request alone, so wait with a timeout."""
        self._inquiry = inquiry = Request()
        self.send_ahead(pb.Envelope(inquiries=[True]))
        return inquiry

    def tell_loss(self, peer: WorkerStream, reason: str) -> None:
        loss = pb.Loss(incarnation=peer.info.incarnation, reason=reason)
        self.send_ahead(pb.Envelope(losses=[loss]))

    def abandon(self, tensor_id: int) -> None:
        """Stop the ops that lead to the tensor: those that have left, and then the rest."""
        envelope = pb.Envelope(abandoned=[pb.Abandoned(tensor=tensor_id)])
        self.send_ahead(envelope)
        self.put(Instruction((), envelope=envelope))
        self.flush()

    def fail(self, failure: Failure) -> None:
        self.failure, self.queue_limit = self.failure or failure, -1
        self.driver.close()
        self.sharing.close()
        self._arrays.close()
        self.code.clear()
        for request_id in list(self._pending):
            self.resolve(request_id, self.failure)
        with contextlib.suppress(queue.Empty):
            while True:
                self._sender.entries.get_nowait()
        self._sender.wake()

    def _receive(self) -> None:
        if self._running.acquire(blocking=False):
            # First, so that the verdict is in by the time of any answer.
            try:
                self.sharing.offer()
                threading.Thread(target=self._send, name="afield-sender", daemon=True).start()
                self._owner.keep_connected(self)
            except Exception as error:
                self._owner.end(ProtocolError(f"the stream to {self.info.name} failed: {error!r}"))

    def _send(self) -> None:
        try:
            while not self.failure:
                self.driver.flush()
                self._sender.step()
        except Exception as error:
            # Whoever waits for these entries would otherwise wait for ever.
            if not self.failure:
                self._owner.end(ProtocolError(f"the client could not send its work: {error!r}"))

    def _on_envelope(self, envelope: pb.Envelope) -> None:
        self._owner.on_envelope(self, envelope)
        for activity in envelope.activities:
            self.activity = activity
            self._inquiry.resolve()
        for answer in envelope.answers:
            match answer.WhichOneof("content"):
                case "spec":
                    self.resolve(answer.request, codec.read_spec(answer.spec))
                case "failure":
                    self.resolve(answer.request, codec.read_failure(answer.failure))
                case "usage" | "timeline" | "lost_writes" as field:
                    self.resolve(answer.request, getattr(answer, field))
                case _:
                    for told in answer.skipping:
                        self.failures.count_skipped(told)
                    self.resolve(answer.request)

    def _on_payload(self, request_id: int, outcome: Outcome) -> None:
        if not isinstance(outcome, Failure):
            self.counters.bytes_received += outcome.nbytes
        self.resolve(request_id, outcome)
