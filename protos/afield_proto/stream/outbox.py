"""The sending side of a stream, which queues messages until they can leave as frames."""

from collections import deque
from collections.abc import Callable
from typing import TypeAlias

from afield_core import blocks, dtypes
from afield_core.failure import Failure
from afield_proto import limits
from afield_proto.encoding import codec
from afield_proto.encoding.codec import Outcome
from afield_proto.shm import heap
from afield_proto.stream.congestion_window import FIRST_FRAME_BYTES
from afield_proto.stream.link import Body
from afield_proto.v1 import stream_pb2 as pb

# What keeping an envelope costs beside its bytes, so that tiny ones are bounded too.
_ENVELOPE_OVERHEAD_BYTES = 128
# Rewrites a body just before it is sent.
Revise: TypeAlias = Callable[[bytes], bytes]


class BulkTransfer:
    """A large array that leaves chunk by chunk, straight from its own memory.

    Once it is in the outbox, only the thread that holds the driver's `_lock` uses it.
    """

    def __init__(self, data: memoryview) -> None:
        heap.keep_freed_chunks()
        self.unsent, self.nbytes = data, len(data)
        # Asked between chunks. Once it has given a failure, the receiver drops what it has.
        self.cancel_check: Callable[[], Failure | None] = lambda: None
        self.on_finished: Callable[[], object] = lambda: None


def write_payload(payload_id: int, outcome: Outcome, out: pb.Payload) -> BulkTransfer | None:
    """Describe an array. A small one is copied in; a large one is returned, to follow in chunks."""
    out.id = payload_id
    if isinstance(outcome, Failure):
        out.failure.CopyFrom(codec.write_failure(outcome))
        return None
    array = outcome
    codec.write_spec(array.shape, array.dtype, out.spec)
    if not (array.dtype.isnative and array.flags.forc):
        array = array.astype(dtypes.canonical(array.dtype), order="K")
    if not array.flags.c_contiguous:
        order = blocks.order_of(array)
        out.order.extend(order)
        array = array.transpose(order)
    if array.nbytes > limits.INLINE_BYTES:
        return BulkTransfer(codec.bytes_of(array))
    out.data = array.tobytes()
    return None


class Outbox:
    """The queue of batches, envelopes and arrays that wait to be sent on a stream.

    Envelopes that wait together leave as one frame, as do arrays. Any thread may `add`, without a
    lock, since a deque's append is atomic. `poll` and `clear` run under its StreamDriver's `_lock`.
    """

    def __init__(self, on_taken: Callable[[], object] = lambda: None) -> None:
        self._waiting: deque[tuple[int, bytes, BulkTransfer | None, Revise | None]] = deque()
        self._bulk: BulkTransfer | None = None
        self._posted_bytes = 0
        self._taken_bytes = 0
        # The last body that was taken, if it is leaving in parts.
        self._leaving_bytes = 0
        self._on_taken = on_taken
        # What the line took in one frame, when it last asked.
        self.frame_bytes = FIRST_FRAME_BYTES

    @property
    def backlog_bytes(self) -> int:
        nbytes = self._posted_bytes - self._taken_bytes + self._leaving_bytes
        return nbytes + _ENVELOPE_OVERHEAD_BYTES * len(self._waiting)

    @property
    def progress(self) -> tuple[int, int]:
        """The bytes that have left of the array that is leaving in chunks, and all of its bytes."""
        bulk = self._bulk
        return (bulk.nbytes - len(bulk.unsent), bulk.nbytes) if bulk else (0, 0)

    @property
    def is_empty(self) -> bool:
        return not (self._waiting or self._bulk)

    @property
    def has_more(self) -> bool:
        """Whether `poll` has anything to do."""
        return bool(self._waiting or self._bulk or self._leaving_bytes)

    def add(
        self, kind: int, body: bytes, bulk: BulkTransfer | None = None, revise: Revise | None = None
    ) -> None:
        # With no call between its read and its write, no other thread can come between them.
        nbytes = len(body)
        self._posted_bytes += nbytes
        self._waiting.append((kind, body, bulk, revise))

    def clear(self) -> None:
        """Let go of what will not be sent."""
        self._waiting.clear()
        self._bulk = None

    def poll(self, frame_bytes: int) -> tuple[int, Body] | None:
        self.frame_bytes = frame_bytes
        if self._leaving_bytes:
            self._leaving_bytes = 0
            self._on_taken()
        if bulk := self._bulk:
            failure = bulk.cancel_check()
            if bulk.unsent and not failure:
                chunk, bulk.unsent = bulk.unsent[:frame_bytes], bulk.unsent[frame_bytes:]
                return pb.CHUNK, chunk
            self._bulk, bulk.unsent = None, memoryview(b"")
            bulk.on_finished()
            self._on_taken()
            return pb.END, codec.write_failure(failure).SerializeToString() if failure else b""
        if not (waiting := self._waiting):
            return None
        kind, body = self._take()
        if waiting and kind != pb.BATCH:
            bodies, size = [body], len(body)
            while waiting and waiting[0][0] == kind and not self._bulk:
                if size + len(waiting[0][1]) > frame_bytes:
                    break
                bodies.append(self._take()[1])
                size += len(bodies[-1])
            body = b"".join(bodies)
        if len(body) > frame_bytes:
            self._leaving_bytes = len(body)
        self._on_taken()
        return kind, body

    def _take(self) -> tuple[int, bytes]:
        kind, body, self._bulk, revise = self._waiting.popleft()
        self._taken_bytes += len(body)
        return kind, revise(body) if revise else body
