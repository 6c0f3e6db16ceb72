"""The threads' side of a Link: it joins a source and a sink to one gRPC call after another."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import grpc

from afield_core.errors import AfieldError, ClusterUnreachableError
from afield_proto.link import Body, Link
from afield_proto.rpc import Stub
from afield_proto.v1.stream_pb2 import Hello

_LONGEST_PAUSE_S = 0.2


class Source(Protocol):
    def take(self) -> tuple[int, Body] | None:
        """Wait for the kind and body of a frame to send. None after a `wake`."""

    def wake(self) -> None: ...


class Pipe:
    """gRPC's sending thread asks the source itself, which saves a hand-off on every round trip."""

    def __init__(self, source: Source, sink: Callable[[int, memoryview], None]) -> None:
        self._source, self._sink = source, sink
        self._link = Link()
        self._changed = threading.Condition(threading.Lock())
        # The threads of a fenced epoch may still be at work, so these two admit one at a time.
        self._taking = False
        self._waiting = 0
        self._delivering = threading.Lock()
        self._closed = threading.Event()
        self._call: Any = None

    def answer(self, hello_frame: bytes) -> int | None:
        """Accept a dial, and give its epoch, or None if a later one has fenced it."""
        with self._changed:
            if self._closed.is_set() or not self._link.answer(hello_frame):
                return None
            self._stir()
            return self._link.epoch

    def keep_dialling(self, stub: Stub, hello: Hello, deadline_s: float) -> AfieldError | None:
        """Carry the stream until it is closed, refused, or stuck for `deadline_s`."""
        down_since, pause_s = time.monotonic(), 0.0
        while not self._closed.wait(pause_s):
            with self._changed:
                greeting = self._link.dial(hello)
                self._stir()
            epoch, heard, progress = hello.epoch, False, self._link.progress
            error: AfieldError = ClusterUnreachableError(f"{stub.address} ended the stream")
            try:
                self._call = stub.start("Stream", self.outgoing(epoch, greeting))
                if self._closed.is_set():
                    break
                first = next(self._call, None)
                if heard := first is not None:
                    self.deliver(epoch, [first])
                    # Frames that waited for this answer may go now, but the sender is in `take`.
                    self._source.wake()
                    self.deliver(epoch, self._call)
            except grpc.RpcError as failed:
                error = stub.explain(failed)
            except AfieldError as failed:
                error = failed
            finally:
                self.hang_up(epoch)
                if self._call is not None:
                    self._call.cancel()
            if heard and (self._link.progress > progress or not self._link.is_behind):
                down_since, pause_s = time.monotonic() - stub.silence_before(error), 0.0
            else:
                pause_s = min(2 * pause_s + 0.005, _LONGEST_PAUSE_S)
            transient = isinstance(error, ClusterUnreachableError)
            if not transient or time.monotonic() - down_since > deadline_s:
                if transient:
                    error = ClusterUnreachableError(
                        f"nothing got through for {deadline_s:g} s: {error}"
                    )
                return None if self._closed.is_set() else error
        return None

    def outgoing(self, epoch: int, greeting: bytes | None = None) -> Iterator[bytes]:
        if greeting:
            yield greeting
        while frame := self._next_frame(epoch):
            yield frame

    def deliver(self, epoch: int, frames: Iterable[bytes]) -> None:
        """Hand what arrives to the sink, until the frames or the epoch end."""
        link = self._link
        for frame in frames:
            with self._delivering:
                with self._changed:
                    if not link.is_current(epoch):
                        return
                    fresh = link.accept(frame)
                    if self._waiting:
                        self._changed.notify_all()
                    if link.owes_ack:
                        self._source.wake()
                if fresh:
                    self._sink(*fresh)

    def hang_up(self, epoch: int) -> None:
        with self._changed:
            self._link.hang_up(epoch)
            self._stir()

    def close(self) -> None:
        self._closed.set()
        self.hang_up(self._link.epoch)
        if self._call is not None:
            self._call.cancel()

    def _stir(self) -> None:
        self._changed.notify_all()
        self._source.wake()

    def _next_frame(self, epoch: int) -> bytes | None:
        link = self._link
        with self._changed:
            while link.is_current(epoch) and not self._closed.is_set():
                if frame := link.pull():
                    return frame
                if self._taking or not link.has_room:
                    self._waiting += 1
                    self._changed.wait()
                    self._waiting -= 1
                    continue
                self._taking = True
                self._changed.release()
                try:
                    taken = self._source.take()
                finally:
                    self._changed.acquire()
                    self._taking = False
                    if self._waiting:
                        self._changed.notify_all()
                if taken:
                    link.push(*taken)
        return None
