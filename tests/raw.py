"""A client whose frames a test writes itself."""

import queue
import struct

from afield_proto.encoding import bodies
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.stream.link import KIND_BITS
from afield_proto.stream.outbox import write_payload
from afield_proto.transports import rpc
from afield_proto.v1 import cluster_pb2
from afield_proto.v1 import stream_pb2 as pb

HEADER = struct.Struct("<BQQ")
SLOT = pb.FIRST_SLOT


def frame(kind, number, body=b""):
    return HEADER.pack(kind, number, 0) + body


def envelope(number=1, **fields):
    return frame(pb.ENVELOPE, number, pb.Envelope(**fields).SerializeToString())


def batch(*words, number=1, **fields):
    packed = struct.pack(f"<{len(words)}q", *words)
    return envelope(number, batches=[pb.Batch(words=packed, **fields)])


def _envelopes(replies, send):
    """A frame is acknowledged only once the next is asked for."""
    body = b""
    for reply in replies:
        flags, number, _ = HEADER.unpack_from(reply)
        kind, body = flags & KIND_BITS, body + reply[HEADER.size :]
        if kind in (pb.ENVELOPE, pb.ARRAYS):
            yield _as_envelope(kind, body)
        if kind not in (pb.PART, pb.ACK):
            body = b""
        if flags & pb.TIMED:
            send(HEADER.pack(pb.ACK, 0, number))


def _as_envelope(kind, body):
    if kind == pb.ENVELOPE:
        return pb.Envelope.FromString(body)
    arrays = pb.Envelope()
    while body:
        array_id, array, body = bodies.read_array(body)
        write_payload(array_id, array, arrays.payloads.add())
    return arrays


class RawClient:
    def __init__(self, address, token=None, **request):
        self.stub = rpc.Stub(
            rpc.COORDINATOR, Address.parse(address), Access(token).or_default_token()
        )
        self.grant = self.stub.call(
            "CreateContext", cluster_pb2.CreateContextRequest(**request), 30
        )
        self._outgoing = []

    def dial(self, *frames, **overrides):
        """Opens a stream to the first worker, sends the frames, and gives the envelopes back."""
        lease = self.grant.lease
        worker = min(self.grant.view.workers, key=lambda info: info.name).incarnation
        fields = {"context_id": lease.context_id, "context_key": lease.context_key, "epoch": 1}
        hello = pb.Hello(worker=worker, **fields | overrides)
        self._outgoing.append(outgoing := queue.SimpleQueue())
        for each in (frame(pb.HELLO, 0, hello.SerializeToString()), *frames):
            outgoing.put(each)
        replies = self.stub.start("Stream", iter(outgoing.get, None), 30)
        return _envelopes(replies, outgoing.put)

    def close(self):
        for outgoing in self._outgoing:
            outgoing.put(None)
        self.stub.call("CloseContext", self.grant.lease, 30)
        self.stub.close()
