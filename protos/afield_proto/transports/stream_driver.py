"""Runs a stream over a Unix socket or gRPC, and reconnects it when its connection breaks."""

import functools
import math
import threading
import time

import grpc

from afield_core import alarms, awake
from afield_core.errors import AfieldError, ClusterUnreachableError
from afield_proto import limits
from afield_proto.stream.inbox import Inbox
from afield_proto.stream.link import Link
from afield_proto.stream.outbox import Outbox
from afield_proto.transports import local
from afield_proto.transports.grpc_calls import CallingEnd
from afield_proto.transports.rpc import Stub
from afield_proto.transports.transport import Transport
from afield_proto.v1.cluster_pb2 import LocalSocket
from afield_proto.v1.stream_pb2 import ENVELOPE, Hello

_LONGEST_PAUSE_S = 0.2
# The largest frame takes 33 s at 256 kbit/s.
_LONGEST_FRAME_S = 45.0


class StreamDriver:
    """A running stream: it joins an Outbox and an Inbox, through a Link, to the current Transport.

    It starts no thread. A frame is written by whichever thread calls `flush`, or learns that the
    last write has ended. Frames are received on the thread in `keep_dialling` or `answer`. The
    alarm thread sends heartbeats.

    `_lock` guards the link, the transport and taking from the outbox. `_delivering` lets one thread
    at a time into the inbox.
    """

    def __init__(self, outbox: Outbox, inbox: Inbox) -> None:
        self._outbox, self._inbox = outbox, inbox
        self._link = Link()
        self._transport: Transport | None = None
        # `flush` never waits for it, so each holder flushes once it has let go.
        self._lock = threading.Lock()
        self._needs_flush = False
        # The thread of a fenced epoch may still be at work in the inbox.
        self._delivering = threading.Lock()
        self._heard_epoch = 0
        self._heard_at = -math.inf
        self._closed = threading.Event()
        # The first alarm may have to start a thread, which `flush` must not.
        self._is_beating = True
        alarms.call_at(0, self._beat)

    @property
    def silent_s(self) -> float:
        """The longest that the other end may have been gone. Infinite unless data is moving."""
        if not self._link.is_moving:
            return math.inf
        silent_s = time.monotonic() - self._heard_at
        if self._link.is_current(self._heard_epoch) and silent_s < _LONGEST_FRAME_S:
            # Only gRPC sees the bytes of an unfinished frame. Without any, it would end the call.
            return min(silent_s, 2 * limits.PING_INTERVAL_S)
        return silent_s

    @property
    def delay_s(self) -> float:
        return self._link.delay_s

    def flush(self) -> None:
        """Write the next frame if that can be done now. It never waits, so a finalizer may call."""
        self._needs_flush = True
        while self._needs_flush and self._lock.acquire(blocking=False):
            try:
                self._needs_flush, transport, frame = False, self._transport, None
                if transport and not transport.is_busy:
                    frame = self._link.pull(self._outbox.poll, time.monotonic())
                    transport.is_busy = frame is not None
                if self._link.is_moving and transport and not self._is_beating:
                    self._is_beating = True
                    alarms.call_at(time.monotonic() + limits.BEAT_S, self._beat)
            finally:
                self._lock.release()
            if transport and frame and transport.write(frame):
                transport.is_busy = False
                if self._link.has_more or self._outbox.has_more:
                    self._needs_flush = True

    def answer(self, hello_frame: bytes, transport: Transport) -> None:
        """Carry the stream on a connection that has come in, until it ends or is fenced."""
        with self._lock:
            is_wanted = not self._closed.is_set() and self._link.answer(
                hello_frame, is_local=transport.is_local
            )
            if is_wanted:
                self._replace_transport(transport)
            epoch = self._link.epoch
        self.flush()
        if is_wanted:
            self._listen(transport, epoch)

    def keep_dialling(
        self, stub: Stub, nearby: LocalSocket | None, hello: Hello, deadline_s: float
    ) -> AfieldError | None:
        """Carry the stream until it is closed, refused, or stuck for `deadline_s`.

        Each try goes to the worker's socket if this process can use that, and else through `stub`.
        """
        down_since, pause_s = awake.now(), 0.0
        while not self._closed.wait(pause_s):
            progress, epoch = self._link.progress, self._link.epoch
            error: AfieldError = ClusterUnreachableError(f"{stub.address} ended the stream")
            try:
                self._dial(stub, nearby, hello)
            except grpc.RpcError as failed:
                error = stub.explain(failed)
            except AfieldError as failed:
                error = failed
            is_heard = self._heard_epoch > epoch
            stub.was_reached |= is_heard
            if is_heard and (self._link.progress > progress or not self._link.is_behind):
                down_since, pause_s = awake.now() - stub.silence_before(error), 0.0
            else:
                pause_s = min(2 * pause_s + 0.005, _LONGEST_PAUSE_S)
            if isinstance(error, ClusterUnreachableError):
                if awake.now() - down_since <= deadline_s:
                    continue
                stuck = f"nothing got through for {deadline_s:g} s: {error}"
                error = ClusterUnreachableError(stuck)
            return None if self._closed.is_set() else error
        return None

    def close(self) -> None:
        """Also frees what was on its way, since a closed driver may be referred to for long."""
        self._closed.set()
        with self._lock:
            self._link.hang_up(self._link.epoch)
            self._replace_transport(None)
            self._link.forget_frames()
            self._outbox.clear()
        self._clear_inbox()

    def until_delivered(self) -> None:
        """After `close`, on another thread than the receiving one: wait for its last frame."""
        with self._delivering:
            self._inbox.clear()

    def _clear_inbox(self) -> None:
        # A thread that is at work in the inbox comes here when it is done.
        if self._delivering.acquire(blocking=False):
            self._inbox.clear()
            self._delivering.release()

    def _dial(self, stub: Stub, nearby: LocalSocket | None, hello: Hello) -> None:
        end = nearby and local.dial(nearby, stub.access, stub.ping_interval_s, self._closed.is_set)
        if not end:
            self._greet_and_listen(CallingEnd(stub), hello)
            return
        try:
            self._greet_and_listen(end, hello)
        finally:
            end.release()

    def _greet_and_listen(self, transport: Transport, hello: Hello) -> None:
        transport.is_busy = True
        with self._lock:
            greeting = self._link.dial(hello, is_local=transport.is_local)
            self._replace_transport(transport)
        if self._closed.is_set():
            self.close()
        if transport.write(greeting):
            transport.is_busy = False
            self.flush()
        self._listen(transport, hello.epoch)

    def _replace_transport(self, transport: Transport | None) -> None:
        if self._transport:
            self._transport.close()
        self._transport = transport
        if transport:
            transport.on_written = self.flush

    def _listen(self, transport: Transport, epoch: int) -> None:
        try:
            transport.listen(functools.partial(self._deliver, epoch))
        finally:
            with self._lock:
                self._link.hang_up(epoch)
                if self._transport is transport:
                    self._transport = None
            self.flush()

    def _deliver(self, epoch: int, frame: bytes) -> None:
        try:
            with self._delivering:
                now = self._heard_at = time.monotonic()
                with self._lock:
                    fresh = self._link.is_current(epoch) and self._link.accept(frame, now)
                self._heard_epoch = epoch
                # An envelope's array may wait for room, and what the frame has let go must not.
                if self._needs_flush or (fresh and fresh[0] == ENVELOPE):
                    self.flush()
                if fresh:
                    self._inbox(*fresh)
        finally:
            if self._closed.is_set():
                self._clear_inbox()
        if self._link.has_more or self._outbox.has_more:
            self.flush()

    def _beat(self) -> None:
        """gRPC pings a silent connection, and ends it if the answer is stuck behind data."""
        with self._lock:
            self._is_beating = False
            self._link.beat()
        self.flush()
