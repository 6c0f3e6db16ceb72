"""Carries a stream's frames on a streaming gRPC call."""

import _thread
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from afield_core.errors import ClusterUnreachableError
from afield_proto.transports.rpc import Stub
from afield_proto.transports.transport import Listener, Transport


class _CallEnd(Transport):
    """One end of a call. Any thread hands a frame through a queue to the one that gRPC draws on."""

    def __init__(self) -> None:
        super().__init__()
        # A frame to write, an error to end the call with, or the end.
        self._outgoing: queue.SimpleQueue[bytes | Exception | None] = queue.SimpleQueue()

    def write(self, frame: bytes) -> bool:
        self._outgoing.put(frame)
        return False

    def close(self) -> None:
        self._outgoing.put(None)

    def _written_frames(self) -> Iterator[bytes]:
        """gRPC asks for the next frame once it has written the last."""
        while (item := self._outgoing.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
            self._note_written()


class CallingEnd(_CallEnd):
    """The end that makes the call. A thread of gRPC's writes its frames."""

    def __init__(self, stub: Stub) -> None:
        super().__init__()
        try:
            # A call whose threads cannot start is left half made, and its channel never closes.
            _thread.start_new_thread(tuple, ())
        except RuntimeError as error:
            raise ClusterUnreachableError(
                f"a call to {stub.address} needs a thread: {error}"
            ) from None
        self._call = stub.start("Stream", self._written_frames())

    def listen(self, listener: Listener) -> None:
        """Raises an RpcError unless the call ended well."""
        try:
            for frame in self._call:
                # gRPC may give a proxy's error page as an empty message, before its status.
                if frame:
                    listener(frame)
        finally:
            self.close()

    def close(self) -> None:
        super().close()
        # An interceptor may give a plain generator. The other end then ends the call, since this
        # one has no more to send.
        if cancel := getattr(self._call, "cancel", None):
            cancel()


class ServingEnd(_CallEnd):
    """The end that serves the call. Its afield-call thread writes, and afield-stream listens."""

    def __init__(self, frames: Iterator[bytes], call: Any) -> None:
        super().__init__()
        self._frames, self._call = frames, call

    def responses(self, carry: Callable[[], object]) -> Iterator[bytes]:
        """The frames that are written while `carry` listens. It raises what `carry` does."""

        def listen() -> None:
            try:
                carry()
            except Exception as error:
                self._outgoing.put(error)
            self.close()

        if self._call.add_callback(self.close):
            threading.Thread(target=listen, name="afield-stream", daemon=True).start()
            yield from self._written_frames()

    def listen(self, listener: Listener) -> None:
        while (frame := self._next_frame()) is not None:
            listener(frame)

    def _next_frame(self) -> bytes | None:
        try:
            return next(self._frames, None)
        except grpc.RpcError:
            return None
