"""Parcels and arrays on their way into and out of a stream."""

import queue
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from afield_core import blocks, dtypes
from afield_core.errors import ProtocolError, ResourceExhaustedError, WorkerLostError
from afield_core.failure import Failure
from afield_core.spec import Array, Spec
from afield_proto import codec, limits
from afield_proto.link import Body
from afield_proto.sharing import Sharing
from afield_proto.v1 import stream_pb2 as pb

Outcome: TypeAlias = Array | Failure
# What keeping a parcel costs beside its bytes, so that tiny ones are bounded too.
_PARCEL_OVERHEAD_BYTES = 128


def _bytes_of(contiguous: Array) -> memoryview:
    return contiguous.reshape(-1).view(np.uint8).data


class Bulk:
    """A large array that leaves chunk by chunk, straight from its own memory."""

    def __init__(self, data: memoryview) -> None:
        self.unsent, self.nbytes = data, len(data)
        # Asked between chunks. Once it has given a failure, the receiver drops what it has.
        self.obstacle: Callable[[], Failure | None] = lambda: None
        self.on_finished: Callable[[], object] = lambda: None


def write_payload(payload_id: int, outcome: Outcome, out: pb.Payload) -> Bulk | None:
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
        return Bulk(_bytes_of(array))
    out.data = array.tobytes()
    return None


class Outbox:
    """Parcels waiting for a stream. Those that wait together leave as one frame."""

    def __init__(self, on_taken: Callable[[], object] = lambda: None) -> None:
        self._waiting: deque[tuple[bytes, Bulk | None]] = deque()
        self._bulk: Bulk | None = None
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._posted_bytes = 0
        self._taken_bytes = 0
        self._on_taken = on_taken

    @property
    def backlog_bytes(self) -> int:
        return self._posted_bytes - self._taken_bytes + _PARCEL_OVERHEAD_BYTES * len(self._waiting)

    @property
    def progress(self) -> tuple[int, int]:
        """The bytes that have left of the array that is leaving in chunks, and all of its bytes."""
        bulk = self._bulk
        return (bulk.nbytes - len(bulk.unsent), bulk.nbytes) if bulk else (0, 0)

    def add(self, parcel: pb.Parcel, bulk: Bulk | None = None) -> None:
        body = parcel.SerializeToString()
        self._posted_bytes += len(body)
        self._waiting.append((body, bulk))

    def post(self, parcel: pb.Parcel, bulk: Bulk | None = None) -> None:
        self.add(parcel, bulk)
        self.wake()

    def wake(self) -> None:
        if self._bell.empty():
            self._bell.put(None)

    def take(self) -> tuple[int, Body] | None:
        if frame := self.poll():
            return frame
        self._bell.get()
        return self.poll()

    def poll(self) -> tuple[int, Body] | None:
        if bulk := self._bulk:
            failure = bulk.obstacle()
            if bulk.unsent and not failure:
                chunk = bulk.unsent[: limits.CHUNK_BYTES]
                bulk.unsent = bulk.unsent[limits.CHUNK_BYTES :]
                return pb.CHUNK, chunk
            self._bulk, bulk.unsent = None, memoryview(b"")
            bulk.on_finished()
            return pb.END, codec.write_failure(failure).SerializeToString() if failure else b""
        bodies, size = [], 0
        while self._waiting and size < limits.PARCEL_BYTES and not self._bulk:
            body, self._bulk = self._waiting.popleft()
            bodies.append(body)
            size += len(body)
        if not bodies:
            return None
        self._taken_bytes += size
        self._on_taken()
        return pb.PARCEL, b"".join(bodies)


class Inbox:
    """Turns frames back into parcels and arrays. It trusts none of them."""

    def __init__(
        self,
        on_parcel: Callable[[pb.Parcel], None],
        on_payload: Callable[[int, Outcome], None],
        sharing: Sharing,
        allocate: Callable[[int, Spec], Array],
        *,
        adopts: bool = False,
    ) -> None:
        """One that `adopts` gives a large array in the shared segment that it came in."""
        self._sharing, self._adopts = sharing, adopts
        self._on_parcel, self._on_payload, self._allocate = on_parcel, on_payload, allocate
        self._open: tuple[int, Outcome] | None = None
        self._unfilled = memoryview(b"")

    @property
    def progress(self) -> tuple[int, int]:
        """The bytes that have come of the array that is coming in chunks, and all of its bytes."""
        opened, missing = self._open, len(self._unfilled)
        if not (opened and missing) or isinstance(opened[1], Failure):
            return 0, 0
        return max(0, opened[1].nbytes - missing), opened[1].nbytes

    def __call__(self, kind: int, body: memoryview) -> None:
        if (kind == pb.PARCEL) != (self._open is None):
            raise ProtocolError("chunks must follow the parcel that announces them, and then end")
        try:
            if kind == pb.PARCEL:
                self._read_parcel(pb.Parcel.FromString(bytes(body)))
            elif kind == pb.CHUNK:
                self._read_chunk(body)
            else:
                self._close(
                    codec.read_failure(pb.Failure.FromString(bytes(body))) if body else None
                )
        except DecodeError as error:
            raise ProtocolError(f"a malformed frame: {error}") from None

    def _read_parcel(self, parcel: pb.Parcel) -> None:
        # Looking at an empty field takes time, and the two parcels of a round trip have one each.
        fields = parcel.ListFields()
        only = fields[0][0].number if len(fields) == 1 else None
        if only != pb.Parcel.PAYLOADS_FIELD_NUMBER:
            self._on_parcel(parcel)
            if only == pb.Parcel.BATCHES_FIELD_NUMBER:
                return
            self._sharing.read(parcel)
        for payload in parcel.payloads[:]:
            if self._open:
                raise ProtocolError("an open payload must come last in its parcel")
            content = payload.WhichOneof("content")
            if content == "failure":
                self._on_payload(payload.id, codec.read_failure(payload.failure))
                continue
            outcome = self._make_room(payload, content)
            if content:
                self._on_payload(payload.id, outcome)
            else:
                self._open = payload.id, outcome

    def _make_room(self, payload: pb.Payload, content: str | None) -> Outcome:
        spec, order = codec.read_spec(payload.spec), payload.order[:]
        if order:
            if sorted(order) != list(range(spec.ndim)):
                raise ProtocolError("a payload's order must name each of its axes once")
            spec = Spec(tuple(spec.shape[axis] for axis in order), spec.dtype)
        try:
            if content == "data":
                array = _inline(payload.data, spec)
            elif content == "segment":
                array = self._take_shared(payload, spec)
            else:
                array = self._allocate(payload.id, spec)
                self._unfilled = _bytes_of(array)
        except (MemoryError, OSError, ResourceExhaustedError, WorkerLostError) as error:
            return Failure.of(error)
        return array.transpose(np.argsort(order)) if order else array

    def _take_shared(self, payload: pb.Payload, spec: Spec) -> Array:
        shared = self._sharing.borrow(payload.segment, spec).reshape(spec.shape)
        if self._adopts and spec.nbytes >= limits.ADOPTED_BYTES:
            return shared
        array = self._allocate(payload.id, spec)
        blocks.copy(array, shared)
        return array

    def _read_chunk(self, chunk: Body) -> None:
        if not chunk or (self._open and isinstance(self._open[1], Failure)):
            return
        if len(chunk) > len(self._unfilled):
            raise ProtocolError("a payload has more bytes than its shape holds")
        self._unfilled[: len(chunk)] = chunk
        self._unfilled = self._unfilled[len(chunk) :]

    def _close(self, failure: Failure | None) -> None:
        assert self._open
        if self._unfilled and not failure:
            raise ProtocolError("a payload has fewer bytes than its shape holds")
        (payload_id, outcome), self._open, self._unfilled = self._open, None, memoryview(b"")
        self._on_payload(payload_id, failure or outcome)


def _inline(data: bytes, spec: Spec) -> Array:
    if len(data) != spec.nbytes:
        more = "more" if len(data) > spec.nbytes else "fewer"
        raise ProtocolError(f"a payload has {more} bytes than its shape holds")
    if len(data) > limits.INLINE_BYTES:
        raise ProtocolError(f"a payload of {len(data)} bytes must come in chunks")
    return np.ndarray(spec.shape, spec.dtype, data).copy()
