"""One end of a stream, as a state machine without I/O: numbering, acknowledgements and epochs."""

import struct
from collections import deque
from typing import TypeAlias

from google.protobuf.message import DecodeError

from afield_core.errors import ProtocolError
from afield_proto import limits
from afield_proto.v1.stream_pb2 import ACK, ARRAYS, BATCH, CHUNK, END, HELLO, PARCEL, Hello

Body: TypeAlias = bytes | memoryview

_HEADER = struct.Struct("<BQQ")
# Acknowledgements ride on other frames, and go alone only after this much one-way traffic.
_ACK_AFTER_BYTES = 4 * limits.MiB
# What keeping a frame costs beside its bytes, so that tiny frames are bounded too.
_FRAME_OVERHEAD_BYTES = 4096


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
    """Delivers each frame once and in order, however often the connection under it is replaced."""

    def __init__(self, window_bytes: int = limits.UNACKNOWLEDGED_BYTES) -> None:
        self.epoch = 0
        self.was_answered = False
        self._window_bytes = window_bytes
        self._ack_after_bytes = min(_ACK_AFTER_BYTES, window_bytes // 2)
        self._connected = False
        self._may_send = False
        self._kept: deque[bytes] = deque()
        self._kept_bytes = 0
        self._acknowledged = 0
        self._sent = 0
        self._received = 0
        self._unacknowledged_bytes = 0
        self._must_greet = False
        self._due = 0

    def dial(self, hello: Hello) -> bytes:
        """Begin a new epoch, and give its first frame."""
        # After a break, wait to hear what arrived, or a bad line might only ever carry repeats.
        self._begin(self.epoch + 1, may_send=self.epoch == 0)
        hello.epoch, hello.resume = self.epoch, self.was_answered
        return _HEADER.pack(HELLO, 0, self._received) + hello.SerializeToString()

    def answer(self, hello_frame: bytes) -> bool:
        """Take up the dialler's epoch. False if a later one has fenced it."""
        epoch = read_hello(hello_frame).epoch
        if epoch <= self.epoch:
            return False
        self._note_ack(_split(hello_frame)[2])
        self._begin(epoch, may_send=True)
        self._must_greet = True
        return True

    def hang_up(self, epoch: int) -> None:
        if epoch == self.epoch:
            self._connected = False

    def forget_frames(self) -> None:
        """For a stream that has ended for good."""
        self._note_ack(self._acknowledged + len(self._kept))

    def is_current(self, epoch: int) -> bool:
        return self._connected and epoch == self.epoch

    @property
    def has_room(self) -> bool:
        """Never before a redial is answered: a sender that waited for more would miss that."""
        return self._may_send and self._kept_bytes < self._window_bytes

    @property
    def wants_more(self) -> bool:
        """Whether it has room, and has sent all that it keeps."""
        return self._sent - self._acknowledged == len(self._kept) and self.has_room

    @property
    def progress(self) -> int:
        """The frames that are known to have arrived, at either end."""
        return self._acknowledged + self._received

    @property
    def is_behind(self) -> bool:
        """Whether a frame was still on its way when this epoch was answered."""
        return self.progress < self._due

    def push(self, kind: int, body: Body) -> None:
        """Number a frame and keep it. This is the one copy that bulk data gets on its way out."""
        number = self._acknowledged + len(self._kept) + 1
        self._kept.append(b"".join((_HEADER.pack(kind, number, self._received), body)))
        self._kept_bytes += len(self._kept[-1]) + _FRAME_OVERHEAD_BYTES
        if not self._must_greet and self._connected and number == self._sent + 1:
            self._unacknowledged_bytes = 0

    def pull(self) -> bytes | None:
        """The next frame to send in this epoch."""
        if self._must_greet or self._unacknowledged_bytes >= self._ack_after_bytes:
            self._must_greet, self._unacknowledged_bytes = False, 0
            return _HEADER.pack(ACK, self._acknowledged + len(self._kept), self._received)
        index = self._sent - self._acknowledged
        if not self._may_send or index == len(self._kept):
            return None
        self._sent += 1
        return self._kept[index]

    def accept(self, frame: bytes) -> tuple[int, memoryview] | None:
        """The kind and body of a frame from the current epoch, if it brings something new."""
        kind, number, ack, body = _split(frame)
        if kind not in (BATCH, ARRAYS, ACK, PARCEL, CHUNK, END):
            raise ProtocolError(f"unexpected frame of kind {kind}")
        self._note_ack(ack)
        if not self._may_send:
            self._due = self._acknowledged + len(self._kept) + number
        self.was_answered = self._may_send = True
        if kind == ACK or number <= self._received:
            return None
        if number != self._received + 1:
            raise ProtocolError(f"frame {number} arrived where {self._received + 1} was due")
        self._received = number
        self._unacknowledged_bytes += len(frame) + _FRAME_OVERHEAD_BYTES
        return kind, body

    def _begin(self, epoch: int, *, may_send: bool) -> None:
        self.epoch, self._connected, self._may_send = epoch, True, may_send
        self._sent = self._acknowledged

    def _note_ack(self, ack: int) -> None:
        if ack > self._acknowledged + len(self._kept):
            raise ProtocolError(f"frame {ack} was acknowledged but never sent")
        while self._acknowledged < ack:
            self._kept_bytes -= len(self._kept.popleft()) + _FRAME_OVERHEAD_BYTES
            self._acknowledged += 1
        self._sent = max(self._sent, self._acknowledged)
