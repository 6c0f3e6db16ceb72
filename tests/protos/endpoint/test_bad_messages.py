"""Seeded fuzzing. AFIELD_TEST_FUZZ multiplies the number of cases."""

import contextlib
import inspect
import os
import random
import resource
import struct

import grpc
import numpy as np
import pytest
from google.protobuf.message import DecodeError

import afield as af
from afield_core.errors import ProtocolError
from afield_proto import limits
from afield_proto.encoding import bodies, codec
from afield_proto.shm.sharing import Sharing
from afield_proto.stream.inbox import Inbox
from afield_proto.stream.link import Link
from afield_proto.stream.outbox import write_payload
from afield_proto.v1 import stream_pb2 as pb
from core.array_ops import ARRAY_OPS
from raw import SLOT, RawClient, batch, frame
from rig import TOKEN

SCALE = int(os.environ.get("AFIELD_TEST_FUZZ", "1"))
EDGES = [0, 1, -1, 2, 3, 7, 64, -(2**63), 2**63 - 1, 2**40, -(2**40)]
LEAVES = [*EDGES, None, True, False, 0.5, float("nan"), 2**200, 1j, ..., np.float32(2)]
LEAVES += ["", "O", "V8", "empty", "wrap", "F", np.dtype("int8"), np.dtype("complex128")]


def any_value(draw, depth=0):
    if depth < 2 and draw.random() < 0.3:
        items = [any_value(draw, depth + 1) for _ in range(draw.randrange(4))]
        return slice(*items) if len(items) == 3 and draw.random() < 0.5 else tuple(items)
    return draw.choice(LEAVES)


def mutated(draw, data):
    data = bytearray(data)
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(len(data) + 1)
        data[at : at + draw.choice([0, 1, 1, 1, 8])] = draw.choice(
            [b"", draw.randbytes(1), draw.randbytes(1), struct.pack("<q", draw.choice(EDGES))]
        )
    return bytes(data)


def test_a_value_comes_back_as_it_was_and_a_damaged_one_is_a_value_or_refused():
    draw, refused = random.Random(0), 0
    for _ in range(3000 * SCALE):
        value, message = any_value(draw), pb.Value()
        codec.write_value(value, message)
        assert repr(codec.read_value(message)) == repr(value)
        try:
            damaged = pb.Value.FromString(mutated(draw, message.SerializeToString()))
            codec.write_value(codec.read_value(damaged), pb.Value())
        except (DecodeError, ProtocolError):
            refused += 1
    assert 0 < refused < 3000 * SCALE


def test_a_damaged_frame_gives_a_whole_array_or_is_refused():
    draw, arrays = random.Random(0), []

    def allocate(_, spec):
        if spec.nbytes > limits.MiB:
            raise MemoryError
        return np.empty(spec.shape, spec.dtype)

    for _ in range(3000 * SCALE):
        message, shape = pb.Envelope(), [draw.randrange(4) for _ in range(draw.randrange(4))]
        write_payload(1, np.ones(shape, draw.choice("?hfD")).T, message.payloads.add())
        sharing = Sharing(lambda envelope: None, lambda: None, is_allowed=False)
        inbox = Inbox(lambda envelope: None, lambda _, x: arrays.append(x), sharing, allocate)
        sent = frame(pb.ENVELOPE, 1, message.SerializeToString())
        with contextlib.suppress(ProtocolError):
            if fresh := Link().accept(mutated(draw, sent), 0):
                inbox(*fresh)
    assert arrays
    assert all(x.dtype.kind in "biufc" for x in arrays if isinstance(x, np.ndarray))


def test_damaged_frames_of_a_round_trip_give_whole_arrays_and_batches_or_are_refused():
    draw, arrays, batches, refused = random.Random(0), [], [], 0
    sharing = Sharing(lambda envelope: None, lambda: None, is_allowed=False)
    inbox = Inbox(None, lambda *each: arrays.append(each), sharing, None, on_batch=batches.append)
    sent = [np.arange(6, dtype="f").reshape(2, 3), np.array(True), np.zeros((0, 2), "D")]
    whole = {
        pb.ARRAYS: b"".join(bodies.write_array(*each) for each in enumerate(sent)),
        pb.BATCH: bodies.write_batch([SLOT, 2, 1, 0], pb.Batch(constants=[{"real": 1.5}])),
    }
    for kind, body in whole.items():
        inbox(kind, memoryview(body))
    for (array_id, array), expected in zip(arrays, enumerate(sent), strict=True):
        assert array_id == expected[0] and array.flags.writeable
        np.testing.assert_array_equal(array, expected[1], strict=True)
    assert (batches[0].packed.tolist(), batches[0].constants()) == ([SLOT, 2, 1, 0], [1.5])

    for kind, body in [*whole.items()] * 1500 * SCALE:
        try:
            inbox(kind, memoryview(mutated(draw, body)))
        except ProtocolError:
            refused += 1
    assert 0 < refused < 3000 * SCALE
    assert all(array.dtype.kind in "biufc" and array.flags.owndata for _, array in arrays)


@pytest.fixture(scope="module")
def worker(rig):
    """Afterwards it still works, as the same process, and has met nothing unexpected."""
    process = rig.workers["a"].process
    # These ops state no size, so only the system can refuse a large one.
    resource.prlimit(process.pid, resource.RLIMIT_DATA, (2**31, 2**31))
    with rig.connect():
        kept = af.arange(3).wait()
        yield process
        assert kept.tolist() == [0, 1, 2]
    rig.until_empty()
    assert "Traceback" not in process.log + rig.coordinator.log


def outcome_of(rig, *frames):
    """The payloads that come before the answer to a last SYNC, or else the stream's error."""
    with contextlib.closing(RawClient(rig.address, TOKEN)) as raw:
        payloads = []
        try:
            for reply in raw.dial(*frames, batch(pb.SYNC, 999, number=len(frames) + 1)):
                payloads += reply.payloads
                if any(answer.request == 999 for answer in reply.answers):
                    return payloads
        except grpc.RpcError as failed:
            return raw.stub.explain(failed)


def operands():
    """Tensors 1 to 4, and the words that receive them."""
    message = pb.Envelope()
    arrays = np.eye(3), np.array([2, 0, 1]), np.array([2**40, -(2**40), 3]), np.ones(3, bool)
    for tensor_id, array in enumerate(arrays, 1):
        write_payload(tensor_id, array, message.payloads.add())
    words = [word for tensor_id in range(1, 5) for word in (pb.RECEIVE, tensor_id, 0)]
    return frame(pb.ENVELOPE, 1, message.SerializeToString()), words


def definition(op, operand_count, results=1, **attributes):
    message = pb.Definition(op=op, operands=operand_count, results=results, result_bytes=8)
    for name, value in attributes.items():
        codec.write_value(value, message.attributes[name])
    return message


def test_a_damaged_batch_runs_or_ends_its_own_stream(rig, worker):
    upload, receives = operands()
    words = [pb.DEFINE, SLOT, 0, pb.DEFINE, SLOT + 1, 1, pb.ENTER, 5, SLOT, 6, 1, 0]
    words += [SLOT + 1, 7, 6, -6, pb.DESCRIBE, 1, 7, pb.MEASURE, 2, pb.READ, 3, 7, pb.RETIRE, 5]
    definitions = [definition("add", 2), definition("sum", 1, axis=(0,), keepdims=True, dtype=None)]
    kinds = set()
    for seed in range(150 * SCALE):
        draw, changed = random.Random(seed), list(words)
        if seed % 2:
            # A RECEIVE is left out, since waiting for ever on one is the client's own right.
            changed[draw.randrange(len(words))] = draw.choice([*EDGES, *range(pb.RECEIVE), SLOT])
        sent = pb.Batch(
            words=struct.pack(f"<{len(receives + words)}q", *receives, *changed),
            constants=[pb.Value(real=1.5)],
        ).SerializeToString()
        rest = pb.Batch(definitions=definitions).SerializeToString()
        body = pb.Envelope(scopes=[{"id": 5}]).SerializeToString()
        sent += rest if seed % 2 else mutated(draw, rest)
        # The length of a batch, as two bytes of a varint.
        body += bytes([0x12, len(sent) & 127 | 128, len(sent) >> 7]) + sent
        outcome = outcome_of(rig, upload, frame(pb.ENVELOPE, 2, body))
        assert isinstance(outcome, list | ProtocolError), f"seed {seed}: {outcome!r}"
        kinds.add(type(outcome))
    assert kinds == {list, ProtocolError}


def test_every_op_survives_wild_operands_and_attributes(rig, worker):
    upload, receives = operands()
    computed = 0
    for seed in range(6 * SCALE):
        draw, words, definitions = random.Random(seed), list(receives), []
        for result, (name, op) in enumerate(sorted(ARRAY_OPS.items()), 10):
            parameters = list(inspect.signature(op.kernel).parameters.values())[1:]
            count = sum(each.kind < each.KEYWORD_ONLY for each in parameters)
            attributes = {
                each.name: np.dtype("int16") if each.name == "dtype" else any_value(draw)
                for each in parameters
                if each.kind is each.KEYWORD_ONLY
            }
            # The worker would rightly spend for ever on a huge count.
            if "1099511627776" in repr(attributes) or "9223372036854775807" in repr(attributes):
                attributes = dict.fromkeys(attributes.keys() - {"dtype"}, -(2**40))
            is_write = op.effect.name in ("UPDATE", "ASSIGN")
            words += [pb.DEFINE, SLOT, len(definitions), SLOT, *[result] * (not is_write)]
            words += [draw.randint(1, 4) for _ in range(count)]
            words += [] if is_write else [pb.READ, result, result]
            definitions.append(definition(name, count, int(not is_write), **attributes))
        outcome = outcome_of(rig, upload, batch(*words, number=2, definitions=definitions))
        assert isinstance(outcome, list), f"seed {seed}: {outcome!r}"
        computed += sum(not payload.HasField("failure") for payload in outcome)
    assert computed > 50 * SCALE


@pytest.mark.parametrize("dtype", ["O", "V64", "U9", ("V", 64)], ids=str)
def test_no_attribute_makes_an_array_of_objects_or_raw_bytes(rig, worker, dtype):
    zeros = definition("zeros", 0, shape=(2,), dtype=dtype)
    outcome = outcome_of(rig, batch(pb.DEFINE, SLOT, 0, SLOT, 1, definitions=[zeros]))
    assert isinstance(outcome, ProtocolError)


def test_no_attribute_or_index_reads_memory_outside_a_tensor(rig, worker):
    upload, receives = operands()
    attempts = [
        # NumPy would leave the result of each of these two as it found that memory.
        (definition("negative", 1, where=False), [1]),
        (definition("pad", 1, widths=((0, 500),), mode="empty"), [2]),
        (definition("take", 2, axis=0), [2, 3]),
        (definition("reshape", 1, shape=(500,)), [2]),
        (definition("broadcast_to", 1, shape=(500,)), [2]),
    ]
    words = list(receives)
    for index, (_, ids) in enumerate(attempts):
        words += [pb.DEFINE, SLOT, index, SLOT, 10 + index, *ids, pb.READ, index, 10 + index]
    work = batch(*words, number=2, definitions=[each for each, _ in attempts])
    data = [payload.data for payload in outcome_of(rig, upload, work)]
    assert data == [b"", np.pad([2, 0, 1], (0, 500)).tobytes(), b"", b"", b""]


def test_without_allow_code_nothing_is_unpickled(rig, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

        def __call__(self, *arguments):
            return None

    with rig.connect():
        with pytest.raises(af.AuthenticationError, match="--allow-code"):
            af.py_function(MakesAFolder())(af.ones(1))
        with pytest.raises(af.AuthenticationError, match="--allow-code"):
            af.resource("r", MakesAFolder())
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("kind", ["builtins.eval", "builtins.SystemExit", "os.system", "afield.x"])
def test_a_workers_failure_names_only_exception_classes(kind):
    error = codec.read_failure(pb.Failure(kind=kind, message="1")).to_exception()
    assert type(error) is af.RemoteError


@pytest.mark.script
def test_a_worker_sends_to_no_peer_that_the_coordinator_did_not_list(rig):
    upload, receives = operands()
    with contextlib.closing(RawClient(rig.address, TOKEN)) as raw:
        replies = raw.dial(upload, batch(*receives, pb.SEND, 9, 1, 12345, number=2))
        loss = next(loss for reply in replies for loss in reply.losses)
    assert (loss.incarnation, loss.reason) == (12345, "it is no longer in the cluster")
