"""The workers that a context knows, and what happens when one is lost."""

import threading
from collections.abc import Callable, Iterator

from afield._runtime import waiting
from afield._runtime.context_failures import ContextFailures
from afield._runtime.stream.entries import Instruction
from afield._runtime.stream.worker_stream import WorkerStream
from afield_core import awake
from afield_core.errors import AfieldError, WorkerLostError
from afield_core.failure import Failure
from afield_proto.v1 import stream_pb2 as pb
from afield_proto.v1.cluster_pb2 import View, WorkerInfo


class WorkerTable:
    """A context's streams, one for each worker, kept in step with the coordinator's view.

    It is changed under the session's lock: by afield-watch for a view, by a receiving thread for a
    loss, and by `connect`. Readers take no lock, since `live` is replaced and never altered.
    """

    view: View

    def __init__(
        self,
        new_stream: Callable[[WorkerInfo], WorkerStream],
        failures: ContextFailures,
        lock: "threading.RLock",
    ) -> None:
        self._new_stream, self._failures, self._lock = new_stream, failures, lock
        # By incarnation: the live workers, and the lost ones that it used. A loss is final.
        self._streams: dict[int, WorkerStream] = {}
        self.find = self._streams.get
        self.live: list[WorkerStream] = []
        self._next_view = waiting.Request()

    @property
    def streams(self) -> list[WorkerStream]:
        return list(self._streams.values())

    @property
    def running(self) -> list[WorkerStream]:
        return [stream for stream in self.live if stream.is_started]

    @property
    def outliving_work(self) -> list[waiting.Request]:
        """Answered once the unfinished ops whose effects outlive the context are done."""
        syncs = (stream.outliving_work for stream in self.streams)
        return [sync for sync in syncs if sync and not sync.is_done]

    def ask_all(self, opcode: int) -> list[waiting.Request]:
        return [stream.ask(opcode) for stream in self.running]

    def settle(self, timeout_s: float | None) -> bool:
        """Let the queued work finish, for so long, whatever comes of it."""
        return waiting.block(self.ask_all(pb.SYNC), (), timeout_s)

    def tell_raised(self, raised_id: int) -> None:
        """The program has this failure or cancel, so tensors whose writes it skipped are usable."""
        for stream in self.running:
            if not stream.failure:
                stream.put(Instruction((pb.RAISED, raised_id)))

    def views(self, timeout_s: float) -> Iterator[View]:
        """The present view, and each new one until the time is up. Raises if the context ends."""
        give_up_at = awake.now() + timeout_s
        while True:
            changed = self._next_view
            self._failures.require_open()
            yield self.view
            if not waiting.block([changed], (), give_up_at - awake.now()):
                return

    def take_view(self, view: View) -> None:
        with self._lock:
            if self._failures.ending:
                return
            present = {info.incarnation for info in view.workers}
            reasons = {loss.incarnation: loss.reason for loss in view.losses}
            for stream in self.live:
                incarnation = stream.info.incarnation
                if incarnation in reasons or (view.complete and incarnation not in present):
                    self.lose(stream, reasons.get(incarnation, "it is no longer in the cluster"))
            joined = [info for info in view.workers if info.incarnation not in self._streams]
            fresh = [self._new_stream(info) for info in sorted(joined, key=lambda info: info.name)]
            self._streams |= {stream.info.incarnation: stream for stream in fresh}
            self.live, self.view = self.live + fresh, view
            awaited, self._next_view = self._next_view, waiting.Request()
            awaited.resolve()

    def sort(self) -> None:
        """Put the workers that are there by now in the order of their names."""
        with self._lock:
            self.live = sorted(self.live, key=lambda stream: stream.info.name)

    def lose(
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
            self.live = [other for other in self.live if other is not stream]
            if stream.is_started:
                self._failures.add(failure, is_harmless=not stream.may_have_ops_left)
            for scope in stream.scopes.known():
                if scope.may_have_ops_on(stream):
                    scope.note_failure(failure, self._failures)
            stream.fail(failure)
            # Only now is it certain that no thread starts the stream and issues a copy from it.
            if stream.is_started:
                for other in self.live:
                    other.tell_loss(stream, message)
            else:
                del self._streams[stream.info.incarnation]

    def fail_all(self, ending: Failure) -> None:
        """The caller holds the lock."""
        for stream in self.streams:
            stream.fail(ending)
        self._next_view.resolve()
