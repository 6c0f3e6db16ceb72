"""`Canceller`, which sends a context's cancels to its workers."""

import queue
import threading
from typing import TypeAlias

from afield._runtime.cancel_scope import CancelScope
from afield._runtime.stream.worker_stream import WorkerStream
from afield_core.background import ErrorGuard
from afield_core.errors import AfieldError, ClusterUnreachableError
from afield_core.failure import Failure
from afield_proto.encoding import codec
from afield_proto.transports.rpc import Stub
from afield_proto.v1 import stream_pb2
from afield_proto.v1.cluster_pb2 import CancelRequest, Lease

# The scope rides along so that no worker is told to retire it before the cancel has arrived.
_Cancel: TypeAlias = tuple[CancelScope, stream_pb2.Scope]
_CALL_TIMEOUT_S = 3.0
_RETRY_S = 0.1
_CANCELS_IN_A_CALL = 256


class Canceller:
    """Sends each cancel twice: ahead of a stream's queue, and by a call that no data holds up.

    Any thread may call `send`, which takes no lock. afield-canceller sorts the cancels by worker,
    and starts an afield-cancel thread for each worker that is owed some, so that a frozen one keeps
    no other waiting. Those threads share `_undelivered` under `_lock`.
    """

    def __init__(self, coordinator: Stub, lease: Lease, has_ended: threading.Event) -> None:
        self._coordinator, self._lease, self._has_ended = coordinator, lease, has_ended
        self._waiting: queue.SimpleQueue[tuple[_Cancel, list[WorkerStream]] | None] = (
            queue.SimpleQueue()
        )
        # A stream has a thread for as long as it is in here.
        self._undelivered: dict[WorkerStream, list[_Cancel]] = {}
        self._lock = threading.Lock()
        self._guard = ErrorGuard("send a cancel")
        threading.Thread(target=self._run, name="afield-canceller", daemon=True).start()

    def send(self, scope: CancelScope, streams: list[WorkerStream]) -> None:
        if scope.reason is None or self._has_ended.is_set():
            return
        reason = codec.write_failure(Failure.of(scope.reason))
        message = stream_pb2.Scope(id=scope.id, reason=reason)
        self._waiting.put(((scope, message), streams))
        for stream in streams:
            stream.send_ahead(stream_pb2.Envelope(scopes=[message]))

    def stop(self) -> None:
        self._waiting.put(None)

    def _run(self) -> None:
        while not self._has_ended.is_set():
            with self._guard:
                self._hand_out()

    def _hand_out(self) -> None:
        if (waiting := self._waiting.get()) is None:
            return
        cancel, streams = waiting
        with self._lock:
            for stream in streams:
                if stream not in self._undelivered:
                    threading.Thread(
                        target=self._serve, args=(stream,), name="afield-cancel", daemon=True
                    ).start()
                self._undelivered.setdefault(stream, []).append(cancel)

    def _serve(self, stream: WorkerStream) -> None:
        while True:
            with self._lock:
                cancels = self._undelivered[stream]
                if not cancels or stream.failure:
                    del self._undelivered[stream]
                    return
                scopes = [message for _, message in cancels[:_CANCELS_IN_A_CALL]]
            with self._guard:
                if self._deliver(stream, scopes):
                    del cancels[: len(scopes)]
                    continue
            self._has_ended.wait(_RETRY_S)

    def _deliver(self, stream: WorkerStream, scopes: list[stream_pb2.Scope]) -> bool:
        request = CancelRequest(
            context_id=self._lease.context_id,
            context_key=self._lease.context_key,
            scopes=scopes,
            workers=[stream.info.incarnation],
        )
        try:
            self._coordinator.call("Cancel", request, _CALL_TIMEOUT_S)
        except AfieldError as error:
            return not isinstance(error, ClusterUnreachableError)
        return True
