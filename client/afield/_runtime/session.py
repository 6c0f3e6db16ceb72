"""A context's ties to its cluster: the workers that it knows, the streams to them, and its end."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from typing import TYPE_CHECKING, Any, NoReturn

from afield._runtime import progress, waiting
from afield._runtime.cancellation import CancellationManager
from afield._runtime.canceller import Canceller
from afield._runtime.context_failures import ContextFailures
from afield._runtime.coordinator_watch import CoordinatorWatch
from afield._runtime.interrupts import Interrupts
from afield._runtime.route import Route
from afield._runtime.stream.entries import Instruction
from afield._runtime.stream.worker_stream import WorkerStream
from afield_core.errors import (
    AfieldError,
    CancelledError,
    ClusterUnreachableError,
    ContextLostError,
    ProtocolError,
    ResourceExhaustedError,
    WorkerLostError,
)
from afield_core.failure import Failure
from afield_proto.encoding import codec
from afield_proto.transports import rpc
from afield_proto.transports.pipe import Pipe
from afield_proto.v1 import cluster_pb2 as pb
from afield_proto.v1 import stream_pb2

if TYPE_CHECKING:
    from afield._profile.profiler import Profiler


class Session:
    def __init__(self, route: Route, coordinator: rpc.Stub, grant: pb.ContextGrant) -> None:
        self.route, self.lease, self._coordinator = route, grant.lease, coordinator
        self.name = f"{self.lease.context_id:016x}"
        self.ending: Failure | None = None
        self.failures = ContextFailures(self.tell_raised)
        # Set while a profile is being taken.
        self.profiler: Profiler | None = None
        self.managers: weakref.WeakValueDictionary[int, CancellationManager] = (
            weakref.WeakValueDictionary()
        )
        # The traced functions that have programs here.
        self.functions: weakref.WeakSet[Any] = weakref.WeakSet()
        self.root = CancellationManager._root(self)
        # For what must arrive whatever is cancelled. Workers know it from the start.
        self.steady = CancellationManager._root(self)
        self.steady._id = 0
        # By incarnation: the live workers, and the lost ones that it used. A loss is final.
        self._streams: dict[int, WorkerStream] = {}
        self.live_streams: list[WorkerStream] = []
        self.view = grant.view
        self.next_view = waiting.Request()
        # Only afield's own threads and `end` take this.
        self._lock = threading.RLock()
        self._has_ended = threading.Event()
        self.canceller = Canceller(coordinator, self.lease, self._has_ended)
        self.interrupts = Interrupts(self, coordinator)
        self.take_view(grant.view)
        self._watch = CoordinatorWatch(self, coordinator, self._has_ended)
        threading.Thread(target=self._watch.run, name="afield-watch", daemon=True).start()

    @property
    def streams(self) -> list[WorkerStream]:
        return list(self._streams.values())

    @property
    def running_streams(self) -> list[WorkerStream]:
        return [stream for stream in self.live_streams if stream.is_started]

    @property
    def outliving_work(self) -> list[waiting.Request]:
        """Answered once the unfinished ops whose effects outlive the context are done."""
        syncs = (stream.outliving_work for stream in self.streams)
        return [sync for sync in syncs if sync and not sync.is_done]

    def require_open(self) -> None:
        if self.ending:
            self.failures.raise_(self.ending)

    def raise_cancelled(self, manager: CancellationManager) -> NoReturn:
        self.require_open()
        manager._raise()

    def replace_root(self, cancelled: CancellationManager) -> None:
        if self.root is cancelled:
            self.root = CancellationManager._root(self)

    def tell_raised(self, raised_id: int) -> None:
        """The program has this failure or cancel, so tensors whose writes it skipped are usable."""
        for stream in self.running_streams:
            if not stream.failure:
                stream.put(Instruction((stream_pb2.RAISED, raised_id)))

    def settle(self, timeout_s: float | None) -> bool:
        """Let the queued work finish, for so long, whatever comes of it."""
        syncs = [stream.ask(stream_pb2.SYNC) for stream in self.running_streams]
        return waiting.block(syncs, (), timeout_s)

    def cancel_all(self, why: str) -> None:
        root, reason = self.root, CancelledError(why)
        self.replace_root(root)
        for manager in [root, *self._known_managers()]:
            if manager is not self.root:
                manager.cancel(reason)

    def close(self, timeout_s: float) -> None:
        was_open = self.ending is None
        self._end(ContextLostError(f"context {self.name} was closed. Call af.connect() again."))
        if was_open and timeout_s:
            # If the coordinator cannot be told, the lease runs out instead.
            with contextlib.suppress(AfieldError):
                self._coordinator.insist("CloseContext", self.lease, timeout_s)
        self._coordinator.close()

    def disable_after_fork(self) -> None:
        """In a forked child: refuse all use, and touch neither gRPC nor a lock."""
        self.ending = Failure.of(
            ContextLostError(
                f"context {self.name} was opened before this process was forked, and gRPC does "
                'not survive a fork. Start the process with the "spawn" method and connect there.'
            )
        )
        for stream in self.streams:
            stream.failure, stream.queue_limit = self.ending, -1

    def carry(self, stream: WorkerStream, pipe: Pipe) -> None:
        """Keep a stream connected, for as long as it can be."""
        route = self.route
        hello = stream_pb2.Hello(
            context_id=self.lease.context_id,
            context_key=self.lease.context_key,
            worker=stream.info.incarnation,
        )
        try:
            with contextlib.closing(route.stub_to(stream.info, self.name)) as stub:
                stub.was_reached = not route.direct
                while True:
                    error = pipe.keep_dialling(stub, hello, route.transport_deadline_s)
                    # A coordinator's silence must not be blamed on a worker. The watch judges that.
                    is_silence = isinstance(error, ClusterUnreachableError)
                    if not is_silence or self._watch.may_blame(stream.info):
                        break
        except Exception as unexpected:
            error = ProtocolError(f"the stream to {stream.info.name} failed: {unexpected!r}")
        if isinstance(error, WorkerLostError | ClusterUnreachableError):
            self._lose(stream, str(error))
        elif isinstance(error, ResourceExhaustedError):
            self._lose(stream, f"its stream was refused: {error}".rstrip("."), type(error))
        elif error:
            self.end(error)

    def take_news(self, stream: WorkerStream, envelope: stream_pb2.Envelope) -> None:
        """What a worker tells without being asked."""
        for incident in envelope.incidents:
            failure = codec.read_failure(incident.failure)
            if incident.first_hand:
                self.failures.add(failure)
            for manager in filter(None, map(self.managers.get, incident.scopes)):
                manager._note_failure(failure, self)
        for scope in envelope.scopes:
            if cancelled := self.managers.get(scope.id):
                cancelled._cancel(codec.read_reason(scope.reason), borrow_thread=False)
        for abandoned in envelope.abandoned:
            if peer := self._streams.get(abandoned.worker):
                peer.abandon(abandoned.tensor)
        for output in envelope.outputs:
            with contextlib.suppress(Exception):
                progress.erase_bar()
                file = sys.stderr if output.is_error else sys.stdout
                # On Windows, a pipe or a file takes only the characters of one code page.
                encoding = getattr(file, "encoding", None) or "utf-8"
                text = output.text.encode(encoding, "backslashreplace").decode(encoding)
                print(text, end="", file=file, flush=True)
        for loss in envelope.losses:
            if peer := self._streams.get(loss.incarnation):
                reason = f"worker {stream.info.name} cannot reach {peer.info.name}: {loss.reason}"
                peer.send_ahead(_loss_of(stream, reason))

    def _known_managers(self) -> list[CancellationManager]:
        return list(filter(None, (known() for known in self.managers.valuerefs())))

    def end(self, why: AfieldError) -> None:
        """The context is lost."""
        with self._lock:
            if not self.ending:
                self.ending = Failure.of(why)
                if self.outliving_work:
                    self.failures.add(self.ending)
            self._end(why)

    def _end(self, why: AfieldError) -> None:
        with self._lock:
            self.ending = self.ending or Failure.of(why)
            self._has_ended.set()
            self.canceller.stop()
            for stream in self.streams:
                stream.fail(self.ending)
            self.next_view.resolve()

    def _lose(
        self, stream: WorkerStream, reason: str, kind: type[AfieldError] = WorkerLostError
    ) -> None:
        with self._lock:
            if stream.failure:
                return
            message = (
                f"worker {stream.info.name} (process {stream.info.pid} on {stream.info.host}) is "
                f"lost: {reason}. Its tensors are gone; create them again on another device."
            )
            failure = Failure.of(kind(message), worker=stream.info.name)
            self.live_streams = [other for other in self.live_streams if other is not stream]
            if stream.is_started:
                self.failures.add(failure, is_harmless=not stream.may_have_ops_left)
            for manager in self._known_managers():
                sync = manager._syncs.get(stream)
                if stream in manager._streams and not (sync and sync.is_done):
                    manager._note_failure(failure, self)
            stream.fail(failure)
            # Only now is it certain that no thread starts the stream and issues a copy from it.
            if stream.is_started:
                for other in self.live_streams:
                    other.send_ahead(_loss_of(stream, message))
            else:
                del self._streams[stream.info.incarnation]

    def take_view(self, view: pb.View) -> None:
        with self._lock:
            if self.ending:
                return
            present = {info.incarnation for info in view.workers}
            reasons = {loss.incarnation: loss.reason for loss in view.losses}
            for stream in self.live_streams:
                incarnation = stream.info.incarnation
                if incarnation in reasons or (view.complete and incarnation not in present):
                    self._lose(stream, reasons.get(incarnation, "it is no longer in the cluster"))
            joined = [info for info in view.workers if info.incarnation not in self._streams]
            fresh = [
                WorkerStream(self, info) for info in sorted(joined, key=lambda info: info.name)
            ]
            self._streams |= {stream.info.incarnation: stream for stream in fresh}
            self.live_streams = self.live_streams + fresh
            self.view = view
            awaited, self.next_view = self.next_view, waiting.Request()
            awaited.resolve()

    def sort_workers(self) -> None:
        """Put the workers that are there by now in the order of their names."""
        with self._lock:
            self.live_streams = sorted(self.live_streams, key=lambda stream: stream.info.name)


def _loss_of(stream: WorkerStream, reason: str) -> stream_pb2.Envelope:
    loss = stream_pb2.Loss(incarnation=stream.info.incarnation, reason=reason)
    return stream_pb2.Envelope(losses=[loss])
