"""Reads and writes the frames of one streaming call, driven by gRPC's completion events.

grpcio's iterators put two more threads between a socket and whoever uses it, and waking them takes
a third of an echo's time. So this module, and no other, uses the layer under them. That layer is
private to grpcio: `make test-lower-bounds` tries it on the oldest release.
"""

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import grpc
from grpc._cython import cygrpc as _cygrpc  # type: ignore[attr-defined]

_core: Any = _cygrpc
# What a server's polling thread takes from a callback that does not end its call.
_CALL_GOES_ON = None, ()


# Takes a frame, and whether it may wait. It gives False if it would have had to.
Listener: TypeAlias = Callable[[bytes, bool], bool]


class Transport:
    """One end of a streaming gRPC call, which writes frames and listens for them.

    One thread listens, and any may write, under `_lock`. gRPC takes one write at a time, so whoever
    is about to write sets `is_busy`, under its StreamDriver's lock.
    """

    def __init__(self, on_written: Callable[[], object]) -> None:
        self.is_busy = False
        self._on_written = on_written
        self._is_over = False
        # Keeps a write from following the end of the call. A finalizer may write, on any thread.
        self._lock = threading.RLock()

    def write(self, frame: bytes) -> None:
        """Returns at once."""
        with self._lock:
            if not self._is_over:
                self._start(_core.SendMessageOperation(frame, 0), self._note_written)

    def listen(self, listener: Listener) -> None:
        """Returns when the call has ended."""
        raise NotImplementedError

    def close(self) -> None:
        """Make `listen` end."""
        raise NotImplementedError

    def _start(self, operation: Any, on_done: Callable[[Any], Any]) -> None:
        raise NotImplementedError

    def _note_written(self, event: Any) -> Any:
        if event.success:
            self.is_busy = False
            self._on_written()
        return _CALL_GOES_ON


class ClientTransport(Transport):
    """The end of a streaming call that made the call.

    The thread that listens takes all of the channel's events, so nothing else may use the channel.
    """

    def __init__(
        self,
        channel: Any,
        method: str,
        metadata: Sequence[tuple[str, Any]],
        on_written: Callable[[], object],
    ) -> None:
        super().__init__(on_written)
        self._channel = channel._channel
        self._status: Any = None
        self._arrival: Any = None
        first = [
            ((_core.SendInitialMetadataOperation(metadata, 0),), id),
            ((_core.ReceiveInitialMetadataOperation(0),), id),
            ((_core.ReceiveStatusOnClientOperation(0),), self._note_status),
        ]
        self._call = self._channel.integrated_call(
            _core.PropagationConstants.GRPC_PROPAGATE_DEFAULTS,
            *(method.encode(), None, None, metadata, None, first),
        )
        # One for each operation whose event is yet to be taken.
        self._due = [None] * len(first)

    def listen(self, listener: Listener) -> None:
        """Raises an RpcError unless the call ended well."""
        try:
            self._receive()
            while self._status is None or self._due:
                self._take_event()
                if arrival := self._arrival:
                    self._arrival = None
                    if (frame := arrival.message()) is not None:
                        # gRPC may give a proxy's error page as an empty message, before its status.
                        if frame:
                            listener(frame, True)
                        self._receive()
        finally:
            with self._lock:
                self._is_over = True
            self.close()
            while self._due:
                self._take_event()
        status = self._status
        if status.code() != _core.StatusCode.ok:
            code = next((c for c in grpc.StatusCode if c.value[0] == status.code()), None)
            trailing = grpc.aio.Metadata(*status.trailing_metadata() or ())
            raise grpc.aio.AioRpcError(
                code or grpc.StatusCode.UNKNOWN, grpc.aio.Metadata(), trailing, status.details()
            )

    def close(self) -> None:
        self._call.cancel(_core.StatusCode.cancelled, "the stream was closed")

    def _start(self, operation: Any, on_done: Callable[[Any], Any]) -> None:
        if self._call.operate((operation,), on_done):
            self._due.append(None)

    def _receive(self) -> None:
        self._start(_core.ReceiveMessageOperation(0), self._note_arrival)

    def _take_event(self) -> None:
        event = self._channel.next_call_event()
        if event.tag:
            with self._lock:
                self._due.pop()
            event.tag(event)

    def _note_arrival(self, event: Any) -> None:
        self._arrival = event.batch_operations[0]

    def _note_status(self, event: Any) -> None:
        self._status = event.batch_operations[0]


class ServerTransport(Transport):
    """The end of a streaming call that serves it.

    A frame is offered first on the server's one polling thread, which must never wait. If it would
    have to, it hands the frame through a queue to the call's own thread, which is in `listen`.
    """

    def __init__(self, context: Any, on_written: Callable[[], object]) -> None:
        super().__init__(on_written)
        self._call = context._rpc_event.call
        self._listener: Listener | None = None
        # For the call's own thread: a frame to take, an error to raise, or the end.
        self._handed_over: queue.SimpleQueue[bytes | Exception | None] = queue.SimpleQueue()
        with contextlib.suppress(grpc.RpcError):
            context.send_initial_metadata(())
        if not (context.add_callback(self.close) and context.is_active()):
            self._is_over = True
            self.close()

    def listen(self, listener: Listener) -> None:
        """Raises what the listener does."""
        self._listener = listener
        try:
            self._receive()
            while (item := self._handed_over.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                listener(item, True)
                self._receive()
        finally:
            with self._lock:
                self._is_over, self._listener = True, None

    def close(self) -> None:
        self._handed_over.put(None)

    def _start(self, operation: Any, on_done: Callable[[Any], Any]) -> None:
        self._call.start_server_batch((operation,), on_done)

    def _receive(self) -> None:
        self._start(_core.ReceiveMessageOperation(0), self._note_arrival)

    def _note_arrival(self, event: Any) -> Any:
        try:
            frame, listener = event.batch_operations[0].message(), self._listener
            if frame is not None and listener and listener(frame, False):
                self._receive()
            else:
                self._handed_over.put(frame)
        except Exception as error:
            self._handed_over.put(error)
        return _CALL_GOES_ON

    def _note_written(self, event: Any) -> Any:
        try:
            super()._note_written(event)
        except Exception as error:
            self._handed_over.put(error)
        return _CALL_GOES_ON
