"""One end of a stream, as a state machine without I/O: numbering, acknowledgements and epochs."""

import struct
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

from google.protobuf.message import DecodeError

from afield_core.errors import ProtocolError
from afield_proto import limits
from afield_proto.stream.congestion_window import CongestionWindow, OpenWindow
from afield_proto.v1 import stream_pb2 as pb
from afield_proto.v1.stream_pb2 import ACK, HELLO, MOVING, PART, TIMED, Hello

Body: TypeAlias = bytes | memoryview
# Gives the kind and the body of what is to leave next, of about this size.
Source: TypeAlias = Callable[[int], tuple[int, Body] | None]

KIND_BITS = MOVING - 1
_KINDS = frozenset({pb.BATCH, pb.ARRAYS, ACK, pb.ENVELOPE, pb.CHUNK, pb.END, PART})
_HEADER = struct.Struct("<BQQ")
# Acknowledgements ride on other frames. They go alone if asked for, or after this much traffic.
_ACK_AFTER_BYTES = 4 * limits.MiB
# What keeping a frame costs beside its bytes, so that tiny frames are bounded too.
_FRAME_OVERHEAD_BYTES = 4096
# What gRPC, HTTP/2 and TLS add to a frame.
_WRAPPING_BYTES = 40
# From this much in flight, a stream counts as moving data. Even the least window holds that.
_MOVING_BYTES = 2 * 1024


def _split(frame: bytes) -> tuple[int, int, int, memoryview]:
    if len(frame) < _HEADER.size:
        raise ProtocolError(f"a frame of {len(frame)} bytes is shorter than its header")
    kind, number, ack = _HEADER.unpack_from(frame)
    return kind, number, ack, memoryview(frame)[_HEADER.size :]


def read_hello(frame: bytes) -> Hello:
    kind, _, _, body = _split(frame)
    try:
        if kind == HELLO:
            return Hello.FromString(bytes(body))
    except DecodeError:
        pass
    raise ProtocolError("a stream must begin with a Hello")


class Link:
    """One end of a stream, which delivers each frame once and in order over any reconnections.

    Each connection is an epoch, and a later epoch fences the earlier ones. It does no I/O and has
    no lock: its driver changes it under the driver's `_lock`, and reads its properties without.
    """

    def __init__(self, window_bytes: int = limits.UNACKNOWLEDGED_BYTES) -> None:
        self.epoch = 0
        self.was_answered = False
        self._window_bytes = window_bytes
        self._ack_after_bytes = min(_ACK_AFTER_BYTES, window_bytes // 2)
        self._connected = False
        self._may_send = False
        # With no network to fill, it times no frame and never counts as moving data.
        self._is_local = False
        self._congestion: CongestionWindow | OpenWindow = CongestionWindow()
        # Sent in this epoch and not acknowledged, and then what is to leave before anything new.
        self._kept: deque[bytes] = deque()
        self._unsent: deque[tuple[int, Body]] = deque()
        self._kept_bytes = 0
        self._acknowledged = 0
        self._received = 0
        self._parts = bytearray()
        self._unacknowledged_bytes = 0
        self._must_greet = self._must_ack = False
        self._due = 0
        # The MOVING flag of each end, and whether this one has earned its own since the last beat.
        self._moving = self._other_moving = 0
        self._has_moved = False

    def dial(self, hello: Hello, *, is_local: bool = False) -> bytes:
        """Begin a new epoch, and give its first frame."""
        # After a break, wait to hear what arrived, or a bad line might only ever carry repeats.
        self._begin(self.epoch + 1, is_local)
        if self.epoch == 1:
            self._resume(0)
        hello.epoch, hello.resume = self.epoch, self.was_answered
        return _HEADER.pack(HELLO, 0, self._received) + hello.SerializeToString()

    def answer(self, hello_frame: bytes, *, is_local: bool = False) -> bool:
        """Take up the dialler's epoch. False if a later one has fenced it."""
        epoch = read_hello(hello_frame).epoch
        if epoch <= self.epoch:
            return False
        self._begin(epoch, is_local)
        self._resume(_split(hello_frame)[2])
        self._must_greet = True
        return True

    def hang_up(self, epoch: int) -> None:
        if epoch == self.epoch:
            self._connected = False

    def forget_frames(self) -> None:
        """For a stream that has ended for good."""
        self._resume(self._acknowledged + len(self._kept))
        self._unsent.clear()
        self._parts = bytearray()
        self._moving = self._other_moving = 0

    def is_current(self, epoch: int) -> bool:
        return self._connected and epoch == self.epoch

    @property
    def is_moving(self) -> bool:
        """Whether much data may be on its way, in either direction."""
        return bool(self._moving or self._other_moving)

    @property
    def has_more(self) -> bool:
        """Whether `pull` may have a frame of its own to give, or its heartbeats must go on."""
        return bool(self._unsent or self._must_ack or self._must_greet or self._other_moving)

    @property
    def delay_s(self) -> float:
        """How long this end's data waits on the line, while it is moving any."""
        return self._congestion.delay_s if self._moving else 0.0

    @property
    def progress(self) -> int:
        """The frames that are known to have arrived, at either end."""
        return self._acknowledged + self._received

    @property
    def is_behind(self) -> bool:
        """Whether a frame was still on its way when this epoch was answered."""
        return self.progress < self._due

    def beat(self) -> None:
        """Call twice a second while it is moving data, and then `pull`."""
        is_drained = self._congestion.flight_bytes < _MOVING_BYTES
        if is_done := self._moving and not self._has_moved and is_drained:
            self._moving = 0
        self._must_ack |= bool(is_done or self._other_moving)
        self._has_moved = False

    def pull(self, source: Source, now: float) -> bytes | None:
        """The next frame to send in this epoch."""
        may_send = self._may_send and not self._must_greet and self._kept_bytes < self._window_bytes
        most = may_send and self._congestion.allowance(now)
        if most and (taken := self._unsent.popleft() if self._unsent else source(most)):
            kind, body = taken
            if len(body) > most:
                body = memoryview(body)
                self._unsent.appendleft((kind, body[most:]))
                kind, body = PART, body[:most]
            if self._is_local or self._moving or len(body) < _MOVING_BYTES:
                return self._number(kind, body, now)
            # The flag goes ahead, since a large frame may be long in arriving.
            self._unsent.appendleft((kind, body))
            self._moving, self._has_moved, self._must_ack = MOVING, True, True
        if self._must_greet or (self._must_ack and self._may_send):
            self._must_greet, self._must_ack, self._unacknowledged_bytes = False, False, 0
            return _HEADER.pack(ACK | self._moving, self._last_number, self._received)
        return None

    def accept(self, frame: bytes, now: float) -> tuple[int, memoryview] | None:
        """The kind and the whole body that a frame of the current epoch brings, if they are new."""
        flags, number, ack, body = _split(frame)
        if (kind := flags & KIND_BITS) not in _KINDS:
            raise ProtocolError(f"unexpected frame of kind {kind}")
        if not self._may_send:
            self._resume(ack)
            self._due = self._last_number + number
        elif ack != self._acknowledged:
            self._forget_through(ack, now)
        self.was_answered, self._other_moving = True, flags & MOVING
        if kind == ACK or number <= self._received:
            return None
        if number != self._received + 1:
            raise ProtocolError(f"frame {number} arrived where {self._received + 1} was due")
        self._received = number
        self._unacknowledged_bytes += len(frame) + _FRAME_OVERHEAD_BYTES
        if flags & TIMED or self._unacknowledged_bytes >= self._ack_after_bytes:
            self._must_ack = True
        return self._join(kind, body) if kind == PART or self._parts else (kind, body)

    @property
    def _last_number(self) -> int:
        """The least that the last of the frames that it holds will have."""
        return self._acknowledged + len(self._kept) + len(self._unsent)

    def _number(self, kind: int, body: Body, now: float) -> bytes:
        """Make a frame and keep it. This is the one copy that bulk data gets on its way out."""
        if self._congestion.note_sent(_WRAPPING_BYTES + _HEADER.size + len(body), now):
            kind |= TIMED
        if self._congestion.flight_bytes >= _MOVING_BYTES:
            self._moving, self._has_moved = MOVING, True
        number = self._acknowledged + len(self._kept) + 1
        frame = b"".join((_HEADER.pack(kind | self._moving, number, self._received), body))
        self._kept.append(frame)
        self._kept_bytes += len(frame) + _FRAME_OVERHEAD_BYTES
        self._must_ack, self._unacknowledged_bytes = False, 0
        return frame

    def _join(self, kind: int, part: memoryview) -> tuple[int, memoryview] | None:
        if len(self._parts) + len(part) > limits.BODY_BYTES:
            raise ProtocolError(f"the parts of one body pass {limits.BODY_BYTES} bytes")
        self._parts += part
        if kind == PART:
            return None
        whole, self._parts = self._parts, bytearray()
        return kind, memoryview(whole)

    def _begin(self, epoch: int, is_local: bool) -> None:
        self.epoch, self._connected, self._may_send, self._is_local = epoch, True, False, is_local

    def _resume(self, ack: int) -> None:
        """Nothing after `ack` can arrive any more, so it is cut anew for a line yet to be timed."""
        self._forget_through(ack, None)
        while self._kept:
            flags, _, _, body = _split(self._kept.pop())
            self._unsent.appendleft((flags & KIND_BITS, body))
        self._kept_bytes, self._may_send = 0, True
        is_after_break = self._acknowledged > 0 or bool(self._unsent)
        self._congestion = (
            OpenWindow() if self._is_local else CongestionWindow(is_after_break=is_after_break)
        )

    def _forget_through(self, ack: int, now: float | None) -> None:
        """`now` times the frames, unless they were sent on an earlier connection."""
        if ack - self._acknowledged > len(self._kept):
            raise ProtocolError(f"frame {ack} was acknowledged but never sent")
        while self._acknowledged < ack:
            self._kept_bytes -= len(self._kept.popleft()) + _FRAME_OVERHEAD_BYTES
            self._acknowledged += 1
            if now is not None:
                self._congestion.note_acknowledged(now)
