"""The daemons, as a program in another language would meet them."""

import contextlib

import grpc
import pytest

import afield as af
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.transports import rpc
from afield_proto.v1 import cluster_pb2
from afield_proto.v1 import stream_pb2 as pb
from daemons import status
from raw import SLOT, RawClient, batch, envelope, frame

ADD = pb.Definition(op="add", operands=2, results=1)
INDEXED = pb.Definition(op="getitem", operands=1, integers=1, results=1)
NINE_BYTES = pb.Spec(dtype="int8", shape=[9]).SerializeToString()


@pytest.fixture
def raw(cluster):
    with contextlib.closing(RawClient(cluster.address)) as client:
        yield client


@pytest.fixture(scope="module")
def worker_address(cluster):
    return status(cluster.address)["workers"][0]["address"]


def test_a_version_mismatch_names_both_versions(cluster, worker_address, monkeypatch):
    both = f"version {rpc.PROTOCOL_VERSION} .*version 999"
    monkeypatch.setattr(rpc, "PROTOCOL_VERSION", 999)
    with pytest.raises(af.ProtocolError, match=both):
        af.connect(cluster.address)
    worker = rpc.Stub(rpc.WORKER, Address.parse(worker_address), Access().or_default_token())
    with contextlib.closing(worker), pytest.raises(af.ProtocolError, match=both):
        worker.call("Status", cluster_pb2.Empty(), 30)


def test_connecting_to_a_worker_says_that_it_is_no_coordinator(worker_address):
    with pytest.raises(af.ProtocolError, match="not an afield coordinator"):
        af.connect(worker_address)


def test_a_batch_sent_again_under_a_new_epoch_runs_once(raw):
    first, second = batch(pb.SYNC, 7), batch(pb.SYNC, 8, number=2)
    assert next(raw.dial(first)).answers[0].request == 7
    answered = []
    for reply in raw.dial(first, second, epoch=2, resume=True):
        answered += [answer.request for answer in reply.answers]
        if 8 in answered:
            break
    # The first answer comes again because it was never acknowledged; a second run would add one.
    assert answered == [7, 8]


MALFORMED = {
    "short frame": b"\x03",
    "unknown kind of frame": frame(99, 1),
    "gap in the numbers": batch(pb.SYNC, 1, number=5),
    "not protobuf": frame(pb.ENVELOPE, 1, b"\xff" * 9),
    "chunk of nothing": frame(pb.CHUNK, 1, b"data"),
    "half a word": envelope(batches=[pb.Batch(words=b"1234")]),
    "unknown opcode": batch(31),
    "undefined slot": batch(SLOT, 1, 2),
    "cut short": batch(pb.READ, 1),
    "missing definition": batch(pb.DEFINE, SLOT, 3),
    "missing constant": batch(pb.DEFINE, SLOT, 0, SLOT, 1, 0, -1, definitions=[ADD]),
    "missing tensor": batch(pb.READ, 1, 12345),
    "missing manager": batch(pb.ENTER, 12345),
    "text operand": batch(constants=[pb.Value(text="x")]),
    "short array operand": batch(constants=[pb.Value(array={"spec": NINE_BYTES, "data": b"1"})]),
    "array operand with no spec": batch(constants=[pb.Value(array={"spec": b"\xff"})]),
    "missing integer": batch(pb.DEFINE, SLOT, 0, SLOT, 1, 2, definitions=[INDEXED]),
    "missing constant beside an integer": batch(
        pb.DEFINE, SLOT, 0, SLOT, 1, -3, 7, definitions=[INDEXED]
    ),
    "object dtype": envelope(payloads=[pb.Payload(id=1, spec={"dtype": "object"}, data=bytes(8))]),
    "too little data": envelope(
        payloads=[pb.Payload(id=1, spec={"dtype": "int8", "shape": [9]}, data=b"1")]
    ),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_message_ends_its_stream_and_other_contexts_go_on(client, raw, name):
    x = af.arange(3).wait()
    with pytest.raises(grpc.RpcError) as raised:
        list(raw.dial(MALFORMED[name]))
    assert isinstance(raw.stub.explain(raised.value), af.ProtocolError)
    assert (x + 1).tolist() == [1, 2, 3]


def test_an_op_that_the_worker_lacks_fails_its_result_alone(raw):
    unknown = pb.Definition(op="teleport", results=1)
    replies = raw.dial(batch(pb.DEFINE, SLOT, 0, SLOT, 1, pb.DESCRIBE, 2, 1, definitions=[unknown]))
    answer = next(answer for reply in replies for answer in reply.answers)
    assert "teleport" in answer.failure.message


def test_the_id_of_another_context_reaches_none_of_its_tensors(client, raw):
    x = af.arange(3).wait()
    with pytest.raises(grpc.RpcError) as raised:
        list(raw.dial(context_id=client.id, epoch=9))
    assert isinstance(raw.stub.explain(raised.value), af.ContextLostError)
    assert x.tolist() == [0, 1, 2]
