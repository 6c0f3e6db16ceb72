"""The receiving side of a stream, which decodes its frames."""

import math
from collections.abc import Callable

import numpy as np
from google.protobuf.message import DecodeError

from afield_core import blocks
from afield_core.errors import ProtocolError, ResourceExhaustedError, WorkerLostError
from afield_core.failure import Failure
from afield_core.spec import Array, Spec
from afield_proto import limits
from afield_proto.encoding import bodies, codec
from afield_proto.encoding.codec import Outcome
from afield_proto.shm import heap
from afield_proto.shm.sharing import Sharing
from afield_proto.stream.link import Body
from afield_proto.v1 import stream_pb2 as pb


class Inbox:
    """Decodes a stream's frames into batches, envelopes and arrays, and passes each to a callback.

    It trusts no frame. One receiving thread at a time calls it, under its driver's `_delivering`
    lock. Any thread may read `progress`.
    """

    def __init__(
        self,
        on_envelope: Callable[[pb.Envelope], None],
        on_payload: Callable[[int, Outcome], None],
        sharing: Sharing,
        allocate: Callable[[int, Spec], Array],
        *,
        most_adopted: float = math.inf,
        on_batch: Callable[[bodies.Batch], None] = lambda batch: None,
        after_payloads: Callable[[pb.Envelope], None] = lambda envelope: None,
    ) -> None:
        """A large array stays in the segment that it came in, up to `most_adopted` a process."""
        self._after_payloads = after_payloads
        self._sharing, self._most_adopted, self._on_batch = sharing, most_adopted, on_batch
        self._on_envelope, self._on_payload, self._allocate = on_envelope, on_payload, allocate
        self._open: tuple[int, Outcome] | None = None
        self._unfilled = memoryview(b"")

    @property
    def progress(self) -> tuple[int, int]:
        """The bytes that have come of the array that is coming in chunks, and all of its bytes."""
        opened, missing = self._open, len(self._unfilled)
        if not (opened and missing) or isinstance(opened[1], Failure):
            return 0, 0
        return max(0, opened[1].nbytes - missing), opened[1].nbytes

    def clear(self) -> None:
        """Let go of an array that will not be completed."""
        self._open, self._unfilled = None, memoryview(b"")

    def __call__(self, kind: int, body: memoryview) -> None:
        if (kind in (pb.CHUNK, pb.END)) == (self._open is None):
            raise ProtocolError("chunks must follow the envelope that announces them, and then end")
        try:
            if kind == pb.BATCH:
                self._on_batch(bodies.read_batch(body))
            elif kind == pb.ARRAYS:
                while body:
                    array_id, array, body = bodies.read_array(body)
                    self._on_payload(array_id, array)
            elif kind == pb.ENVELOPE:
                self._read_envelope(pb.Envelope.FromString(bytes(body)))
            elif kind == pb.CHUNK:
                self._read_chunk(body)
            else:
                self._close(
                    codec.read_failure(pb.Failure.FromString(bytes(body))) if body else None
                )
        except DecodeError as error:
            raise ProtocolError(f"a malformed frame: {error}") from None

    def _read_envelope(self, envelope: pb.Envelope) -> None:
        self._sharing.read(envelope)
        self._on_envelope(envelope)
        for payload in envelope.payloads[:]:
            if self._open:
                raise ProtocolError("an open payload must come last in its envelope")
            content = payload.WhichOneof("content")
            if content == "failure":
                self._on_payload(payload.id, codec.read_failure(payload.failure))
                continue
            outcome = self._make_room(payload, content)
            if content:
                self._on_payload(payload.id, outcome)
            else:
                heap.keep_freed_chunks()
                self._open = payload.id, outcome
        self._after_payloads(envelope)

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
                self._unfilled = codec.bytes_of(array)
        except (MemoryError, OSError, ResourceExhaustedError, WorkerLostError) as error:
            return Failure.of(error)
        return array.transpose(np.argsort(order)) if order else array

    def _take_shared(self, payload: pb.Payload, spec: Spec) -> Array:
        shared = self._sharing.borrow(payload.segment, spec).reshape(spec.shape)
        if spec.nbytes >= limits.ADOPTED_BYTES and Sharing.may_keep(self._most_adopted):
            if self._most_adopted == math.inf:
                Sharing.keep_oldest()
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
    bodies.require_inline(len(data))
    return np.ndarray(spec.shape, spec.dtype, data).copy()
