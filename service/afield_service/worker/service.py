"""The worker's gRPC service, and the table of its contexts."""

import contextlib
import functools
import hmac
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from afield_core.errors import (
    AfieldError,
    ClusterUnreachableError,
    ContextLostError,
    ProtocolError,
    WorkerLostError,
)
from afield_core.failure import random_id
from afield_proto.encoding import codec
from afield_proto.endpoint.address import Address
from afield_proto.stream.link import read_hello
from afield_proto.transports import rpc
from afield_proto.transports.grpc_calls import ServingEnd
from afield_proto.transports.stream_driver import StreamDriver
from afield_proto.transports.transport import Transport
from afield_proto.transports.unix_socket import SocketEnd
from afield_proto.v1 import cluster_pb2 as pb
from afield_proto.v1.stream_pb2 import Hello
from afield_service.config.settings import WorkerSettings
from afield_service.serving.slots import ThreadSlots
from afield_service.worker.context import WorkerContext
from afield_service.worker.execution.worker_runtime import WorkerRuntime
from afield_service.worker.named_contexts import NamedContexts
from afield_service.worker.state import cores
from afield_service.worker.state.held_names import HeldNames

_REMEMBERED_ENDINGS = 10_000


class Worker:
    """Answers the worker's gRPC calls (the capitalized methods), and admits and drops contexts.

    afield-call, afield-stream, afield-registration and any thread that evicts a context change its
    tables under `_lock`. Reading them needs no lock.
    """

    def __init__(self, settings: WorkerSettings) -> None:
        self.settings = settings
        self.coordinator = rpc.Stub(rpc.COORDINATOR, settings.coordinator, settings.access)
        self.info = pb.WorkerInfo(
            incarnation=random_id(),
            host=socket.gethostname(),
            pid=os.getpid(),
            cores=cores.fingerprint(),
            allows_code=settings.allow_code,
        )
        self.names = HeldNames(self.info, self._ask_about_name, settings.cluster_deadline_s)
        self.runtime = WorkerRuntime(settings, self.names)
        self.info.name = self.runtime.name
        self.info.devices.extend(device.name for device in self.runtime.devices)
        self.info.memories.extend(self.runtime.memory.sizes)
        self.named_contexts = NamedContexts(self.runtime, self.drop, self._forget)
        self._slots = ThreadSlots(
            settings.max_requests, settings.queue_timeout_s, "a worker's streams", "--max-requests"
        )
        self._contexts: dict[int, WorkerContext] = {}
        # For a client that was away when its context ended.
        self._endings: dict[int, AfieldError] = {}
        # By thread: the context that it is asking the coordinator about. What would outdate the
        # answer takes the entry out, and the thread then asks again.
        self._admitting: dict[int, int] = {}
        self._lock = threading.Lock()

    def report_leases(self) -> list[pb.Lease]:
        """The coordinator may be a new one, so a context that is not among them must ask it."""
        with self._lock:
            self._admitting.clear()
            return [context.lease for context in self._contexts.values() if not context.dismissal]

    def contexts(self) -> list[WorkerContext]:
        return list(self._contexts.values())

    def redial_coordinator(self) -> None:
        old = self.coordinator
        self.coordinator = rpc.Stub(rpc.COORDINATOR, old.address, self.settings.access)
        self.coordinator.was_reached = old.was_reached
        old.close()

    def drop(self, context_id: int, why: AfieldError) -> None:
        with self._lock:
            self._admitting = {t: each for t, each in self._admitting.items() if each != context_id}
            context = self._contexts.get(context_id)
            self._endings.setdefault(context_id, why)
            if len(self._endings) > _REMEMBERED_ENDINGS:
                del self._endings[next(iter(self._endings))]
        if context and context.lease.name:
            # Its peers and its kept tensors need it until its work is done.
            context.dismiss_client(why)
            self.named_contexts.note_change(context.lease.name)
        elif context:
            context.end(why)
        if context and context.ending:
            self._forget(context)

    def _forget(self, context: WorkerContext) -> None:
        """One that has ended by a fault stays until it is dropped, to tell its client why."""
        with self._lock:
            if context.lease.context_id in self._endings:
                self._contexts.pop(context.lease.context_id, None)
            cores.set_switch_interval(len(self._contexts))

    def expire_leases(self, alone_s: float) -> None:
        """Without a coordinator, no client can renew."""
        for context in self.contexts():
            lease = context.lease
            if alone_s > lease.duration_s + lease.retention_s:
                self.drop(lease.context_id, _gone(lease.context_id))
            elif alone_s > lease.duration_s:
                context.lapse()

    def note_dormant(self, context_ids: Iterable[int], on_evicted: Callable[[int], None]) -> None:
        """These contexts, and no others, give way when their memory is needed."""

        def evict(context: WorkerContext) -> None:
            on_evicted(context_id := context.lease.context_id)
            self.drop(context_id, _gone(context_id))
            context.until_freed()

        self.runtime.memory.evictable = {
            context.account: functools.partial(evict, context)
            for context in filter(None, map(self._contexts.get, context_ids))
        }

    def reincarnate(self, reason: str) -> None:
        """Give up every context: the cluster has told the clients that it is lost."""
        self.info.incarnation = random_id()
        self.named_contexts.discard_all(WorkerLostError(reason))
        for lease in self.report_leases():
            self.drop(lease.context_id, WorkerLostError(reason))

    def serve_socket(self, end: SocketEnd) -> None:
        """Carry a stream on a connection to the local socket. It raises why that was refused."""
        if (first := end.read()) is not None:
            with self._admitted(first) as carry:
                carry(end)

    def Stream(self, frames: Iterator[bytes], call: Any) -> Iterator[bytes]:
        if (first := next(frames, None)) is not None:
            with self._admitted(first) as carry:
                end = ServingEnd(frames, call)
                yield from end.responses(functools.partial(carry, end))

    def Cancel(self, request: pb.CancelRequest, _: Any) -> pb.CancelReply:
        if context := self._contexts.get(request.context_id):
            if request.scopes:
                _check_key(context, request.context_key)
            for scope in request.scopes:
                context.scopes.update(scope)
            if request.HasField("interrupt"):
                context.scopes.cancel_all(codec.read_reason(request.interrupt))
        return pb.CancelReply()

    def Survey(self, request: pb.SurveyRequest, _: Any) -> pb.QueuedWork:
        if context := self._contexts.get(request.lease.context_id):
            _check_key(context, request.lease.context_key)
            return context.survey(request.then)
        return pb.QueuedWork()

    def Status(self, request: pb.Empty, _: Any) -> pb.WorkerStatus:
        contexts = self._contexts.copy().items()
        # What has no client is counted under its name.
        in_use = [(key, held) for key, held in contexts if not held.dismissal]
        return pb.WorkerStatus(
            info=self.info,
            answered=True,
            threads=self.runtime.thread_share.threads,
            contexts={key: held.usage() for key, held in in_use},
            activities={key: held.activity() for key, held in contexts},
            totals=self.runtime.counters.totals(),
            recent_failures=self.runtime.counters.recent_failures.describe(),
            memory_limit_bytes=self.runtime.memory.limit,
            cpu_s=time.process_time(),
            container_bytes=self.names.container_bytes(),
            reserved_bytes={key: int(held.account.reserved) for key, held in in_use},
            named_contexts=self.named_contexts.statuses(),
        )

    def Export(self, holdings: Iterator[pb.Holding], _: Any) -> Iterator[pb.Values]:
        return self.runtime.shared_variables.export([holding.instance for holding in holdings])

    def ExportKept(self, parts: Iterator[pb.NamedContext], _: Any) -> Iterator[pb.Values]:
        for part in parts:
            yield from self.named_contexts.export(part)

    def Order(self, order: pb.NameOrder, _: Any) -> pb.NamedContext:
        if order.action in (pb.NameOrder.FENCE, pb.NameOrder.DISCARD):
            # An earlier holder may be about to get in, on an answer from before its end.
            with self._lock:
                self._admitting.clear()
        return self.named_contexts.obey(order)

    def StartRun(self, request: pb.RunRequest, _: Any) -> pb.Run:
        return self.named_contexts.start_run(request)

    def ReadRun(self, query: pb.RunQuery, _: Any) -> pb.RunOutput:
        return self.named_contexts.read_run(query)

    def _ask_about_name(self, request: pb.NameRequest, timeout_s: float) -> pb.NameReply:
        reply: pb.NameReply = self.coordinator.call("Name", request, timeout_s)
        return reply

    @contextlib.contextmanager
    def _admitted(self, hello_frame: bytes) -> Iterator[Callable[[Transport], None]]:
        """Gives what carries the stream that begins so, and afterwards raises its context's end."""
        hello = read_hello(hello_frame)
        self._require_meant(hello)
        # A stream that resumes fences its last epoch. Refusing it would lose its tensors.
        with contextlib.nullcontext() if hello.resume else self._slots.one():
            context = self._admit(hello)
            yield functools.partial(context.serve, hello, hello_frame)
        context.require_open(hello.peer)

    def _require_meant(self, hello: Hello) -> None:
        if hello.worker != self.info.incarnation:
            raise WorkerLostError("it was restarted")

    def _admit(self, hello: Hello) -> WorkerContext:
        while (context := self._contexts.get(hello.context_id)) is None:
            if hello.resume:
                raise self._endings.get(hello.context_id, _gone(hello.context_id)).anew()
            self._ask_to_admit(hello)
        _check_key(context, hello.context_key)
        return context

    def _ask_to_admit(self, hello: Hello) -> None:
        thread, lease = threading.get_ident(), None
        claim = pb.Lease(context_id=hello.context_id, context_key=hello.context_key)
        request = pb.AdmitRequest(lease=claim, worker=hello.worker)
        with self._lock:
            self._require_meant(hello)
            self._admitting[thread] = hello.context_id
        try:
            lease = self.coordinator.call("Admit", request, self.settings.cluster_deadline_s)
        finally:
            with self._lock:
                is_current = self._admitting.pop(thread, None) is not None
                if lease and is_current and lease.context_id not in self._contexts:
                    self._add_context(lease)

    def _add_context(self, lease: pb.Lease) -> None:
        dial_peer = functools.partial(self._dial_peer, lease)
        self._contexts[lease.context_id] = (
            self.named_contexts.open(lease, dial_peer)
            if lease.name
            else WorkerContext(lease, self.runtime, dial_peer)
        )
        self.runtime.warm_up()
        cores.set_switch_interval(len(self._contexts))

    def _dial_peer(self, lease: pb.Lease, peer: int, driver: StreamDriver) -> AfieldError | None:
        deadline_s = self.settings.transport_deadline_s
        hello = Hello(
            context_id=lease.context_id,
            context_key=lease.context_key,
            worker=peer,
            peer=self.info.incarnation,
        )
        try:
            found = self._locate(peer, deadline_s)
            nearby = found.socket if lease.shared_memory else None
            address = Address.parse(found.address).seen_through(self.settings.coordinator)
            stub = rpc.Stub(rpc.WORKER, address, self.settings.access, patience_s=deadline_s)
            with contextlib.closing(stub):
                while True:
                    error = driver.keep_dialling(stub, nearby, hello, deadline_s)
                    if not (isinstance(error, ClusterUnreachableError) and self._is_held_up(peer)):
                        return error
        except AfieldError as failed:
            return failed
        except Exception as unexpected:
            # The peer would otherwise wait for its copies for ever.
            return ProtocolError(f"the stream failed: {unexpected!r}")

    def _is_held_up(self, peer: int) -> bool:
        """Whether other data fills the line to the peer."""
        with contextlib.suppress(AfieldError):
            return self._locate(peer, 0).is_held_up
        return False

    def _locate(self, peer: int, deadline_s: float) -> pb.WorkerInfo:
        give_up_at, wanted = time.monotonic() + deadline_s, pb.WorkerInfo(incarnation=peer)
        while True:
            try:
                found: pb.WorkerInfo = self.coordinator.call(
                    "Locate", wanted, self.settings.cluster_deadline_s
                )
                return found
            except ClusterUnreachableError:
                if time.monotonic() > give_up_at:
                    raise
                time.sleep(0.1)


def _gone(context_id: int) -> ContextLostError:
    return ContextLostError(
        f"context {context_id:016x} is gone: its lease expired, and its time was up or another "
        "context needed its memory. Connect again."
    )


def _check_key(context: WorkerContext, key: bytes) -> None:
    if not hmac.compare_digest(key, context.lease.context_key):
        raise ContextLostError(f"context {context.lease.context_id:016x} has another key")
