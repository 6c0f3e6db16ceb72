"""Each limit refuses what passes it, says so, and leaves everything else running."""

import contextlib
import itertools

import grpc
import numpy as np
import pytest

import afield as af
from afield_proto import limits
from afield_proto.encoding import bodies
from afield_proto.v1 import stream_pb2 as pb
from afield_service.worker.state.capacity import default_limit, memories
from daemons import afield, until
from raw import RawClient, batch, envelope, frame
from rig import TOKEN, Rig, frozen
from scenes import in_thread

MiB = 2**20


@pytest.fixture(scope="module")
def rig(module_daemons):
    flags = "--max-rank", "4", "--max-definitions", "2", "--max-queued", "1 MiB"
    memory = "--memory-limit", "96MiB", "--context-memory-limit", "64 MiB"
    flags += "--max-message-size", "4mib"
    return Rig(module_daemons, *flags, worker_flags=memory, is_local=True)


@pytest.fixture
def context(rig):
    with rig.connect() as opened:
        yield opened
    rig.until_empty()


@pytest.fixture
def raw(rig):
    with contextlib.closing(RawClient(rig.address, TOKEN)) as client:
        yield client


def mebibytes(count, **options):
    return af.ones(count * MiB, dtype=af.uint8, **options)


def test_an_op_past_a_contexts_limit_names_its_size_and_views_count_once(context):
    held = mebibytes(40)
    views = [held[start:] for start in range(5)]
    told = r"30 MiB more .* 64 MiB \(--context-memory-limit\): this context holds 40 MiB in 6"
    with pytest.raises(af.ResourceExhaustedError, match=told):
        mebibytes(30).wait()
    assert int(views[4][0]) == 1
    del held, views
    assert int(af.sum(mebibytes(60)[:5])) == 5


def test_an_op_past_the_workers_limit_names_who_holds_the_rest(rig, context):
    held = mebibytes(60).wait()
    told = rf"96 MiB \(--memory-limit\).* context {context.id} 60 MiB"
    with rig.connect(), pytest.raises(af.ResourceExhaustedError, match=told):
        mebibytes(50).wait()
    assert int(held[0]) == 1


def wide():
    return af.broadcast_to(af.arange(2**14), (2**14, 2**14))


TOO_LARGE = {
    "zeros": lambda: af.zeros((10**6, 10**6)),
    "a broadcast sum": lambda: wide() + 1,
    "a reshape that has to copy": lambda: af.reshape(wide(), (-1,)),
    "a read of a broadcast": wide,
    "a copy of a broadcast": lambda: wide().to_device(af.__array_namespace_info__().devices()[1]),
    "repeats in a tensor": lambda: af.repeat(af.arange(2), af.asarray([2**27, 2**27])),
    "counts of a large value": lambda: af.bincount(af.asarray([2**28])),
    "an upload": lambda: af.asarray(np.ones(65 * MiB, np.uint8)),
}


def peak_bytes(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_result_past_the_limit_is_refused_before_it_is_made(context, name):
    with pytest.raises(af.ResourceExhaustedError, match="memory limit"):
        TOO_LARGE[name]().numpy()
    assert peak_bytes(context.workers[0].pid) < 1024 * MiB
    assert int(af.sum(af.arange(4))) == 6


def test_small_tensors_reach_the_limit_too(context):
    held = [af.ones(2**13) for _ in range(1100)]
    with pytest.raises(af.ResourceExhaustedError):
        held[-1].wait()
    assert 60 * MiB < context.stats().live_bytes <= 65 * MiB
    for tensor in held[1000:]:
        with contextlib.suppress(af.ResourceExhaustedError):
            tensor.wait()


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/a/b", "a/memory.max"), ("4:memory:/a", "memory/a/memory.limit_in_bytes")],
)
def test_the_default_limit_follows_the_tightest_cgroup(tmp_path, line, file):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f"{1000 * MiB}\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "own").write_text(line + "\n")
    sizes = memories(tmp_path, tmp_path / "own")
    host, cgroup = sizes
    assert default_limit(sizes, {}) == 800 * MiB
    assert default_limit(sizes, {host: 2, cgroup: 1}) == 800 * MiB
    assert default_limit(sizes, {host: 2, cgroup: 2}) == 400 * MiB
    assert default_limit(sizes, {host: 10**4, cgroup: 1}) == int(0.8 * (sizes[host] / 10**4))


def test_a_rank_past_the_limit_is_refused_at_the_call(context):
    x, deep = af.zeros(1), np.zeros((1,) * 5)
    for make in (
        lambda: af.zeros(deep.shape),
        lambda: af.asarray(deep),
        lambda: x.__setitem__(..., deep),
    ):
        with pytest.raises(af.ResourceExhaustedError, match=r"at most 4 axes .*--max-rank"):
            make()


def test_ops_stay_right_when_only_two_fit_the_table(context):
    x = af.arange(4)
    for _ in range(20):
        x = af.roll(af.abs(-x), 1) + 1
    assert x.tolist() == [20, 21, 22, 23]


def test_a_producer_waits_for_a_worker_that_lags(context):
    # Over gRPC, a line that has carried little would hold the ops back before the window does.
    af.asarray(np.ones(2**14)).wait()
    x, issued = af.zeros(()).wait(), itertools.count()

    def produce(counter):
        for _ in range(50_000):
            counter += 1
            next(issued)

    stream = context._session.workers.streams[0]
    with frozen(context.workers[0].pid):
        producer = in_thread(produce, x)
        until(lambda: stream._sender.weight >= MiB and stream.queue_length() > stream.queue_limit)
        assert next(issued) < 15_000
    producer.result(60)
    assert float(x) == 50_000


@pytest.mark.parametrize("operands", [1, 2, 4])
def test_a_full_queue_of_numpy_operands_that_ctrl_c_sends_at_once_is_accepted(context, operands):
    x, manager = af.zeros((2,) * operands).wait(), af.CancellationManager()
    indices = np.random.default_rng(0).integers(2, size=(3000, operands, 512))
    stream = context._session.workers.streams[0]

    def produce():
        with manager:
            af.sum(af.broadcast_to(af.ones(10**5), (10**7, 10**5)))
            for index in indices:
                x[tuple(index)] = 1.0

    producer = in_thread(produce)
    until(lambda: stream._sender.weight >= MiB)
    until(lambda: stream.queue_length() > 2048 or stream._unpaced_bytes > MiB // 2)
    packed = stream.force_flush()
    until(lambda: packed.is_done and stream._sender.outbox.is_empty)
    manager.cancel()
    assert isinstance(producer.exception(60), af.CancelledError | None)
    assert int(af.sum(af.arange(4))) == 6


def test_numpy_operands_take_no_more_of_the_window_than_uploads(context):
    """Or the program would wait for the long op, and never come to its cancel."""
    x = af.ones(512).wait()
    with af.CancellationManager(timeout=10) as manager:
        af.sum(af.broadcast_to(af.ones(10**5), (10**7, 10**5)))
        for step in range(100):
            x + np.full(512, step)
        manager.cancel("in time")
    assert "in time" in str(manager.reason)


def test_a_message_past_the_limit_ends_its_stream(context, raw):
    with pytest.raises(grpc.RpcError, match="larger than max"):
        list(raw.dial(frame(pb.ENVELOPE, 1, bytes(5 * MiB))))
    assert af.asarray(np.ones(MiB)).numpy().sum() == MiB


def _payloads(number):
    spec = {"dtype": "uint8", "shape": [limits.INLINE_BYTES]}
    data = bytes(limits.INLINE_BYTES)
    return [pb.Payload(id=8 * number + n, spec=spec, data=data) for n in range(8)]


def _operands():
    spec = bodies.packed_spec((4096,), np.dtype("uint8"))
    return [{"array": {"spec": spec, "data": bytes(4096)}}] * 256


# A message that nothing answers, how often it takes to pass its bound, and what is said then.
FLOODS = {
    "batches behind a wait": (
        lambda n: batch(pb.RECEIVE, 1, 0, *[-2] * 2**17, number=n),
        12,
        "queued more work",
    ),
    "operands behind a wait": (
        lambda n: batch(pb.RECEIVE, 1, 0, number=n, constants=_operands()),
        12,
        "queued more work",
    ),
    "arrays": (lambda n: envelope(n, payloads=_payloads(n)), 40, "no instruction receives"),
    "lost peers": (
        lambda n: envelope(n, losses=[{"incarnation": k + 1} for k in range(limits.PEERS + 1)]),
        1,
        "lost peers",
    ),
    "abandoned tensors": (
        lambda n: envelope(n, abandoned=[{"tensor": k} for k in range(limits.TABLE_ENTRIES)]),
        2,
        "abandoned tensors",
    ),
    "managers": (
        lambda n: envelope(n, scopes=[{"id": k + 1} for k in range(limits.TABLE_ENTRIES)]),
        1,
        "live managers",
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "managers")) for name in FLOODS]
)
def test_a_flood_ends_its_own_context_at_a_bound(context, raw, name):
    make, count, told = FLOODS[name]
    with pytest.raises(grpc.RpcError, match=told):
        list(raw.dial(*map(make, range(1, count + 1))))
    assert int(af.sum(af.arange(4))) == 6


def test_a_client_that_stops_reading_holds_up_nobody_else(rig, context, raw):
    spec = {"dtype": "uint8", "shape": [limits.INLINE_BYTES]}
    upload = envelope(payloads=[pb.Payload(id=1, spec=spec, data=bytes(limits.INLINE_BYTES))])
    reads = [word for request in range(20_000) for word in (pb.READ, request, 1)]
    unread = raw.dial(upload, batch(pb.RECEIVE, 1, 0, *reads, number=2))
    assert any(reply.payloads for reply in unread)
    values = np.arange(MiB)
    with rig.connect(shared_memory=False):
        for _ in range(5):
            np.testing.assert_array_equal(af.asarray(values).numpy(), values)
    assert peak_bytes(context.workers[0].pid) < 1024 * MiB


def test_a_context_waits_for_a_place_and_is_refused_in_the_end(daemons):
    address = daemons.coordinator("--max-contexts", "1", "--queue-timeout", "1s").address
    first = af.connect(address, workers=0)
    with pytest.raises(af.ResourceExhaustedError, match=r"1 open context.* 1 s.*--max-contexts"):
        af.connect(address, workers=0)
    second = in_thread(lambda: af.connect(address, workers=0))
    first.close()
    second.result(30).close()


@pytest.mark.parametrize("daemon", ["coordinator", "worker"])
def test_with_every_slot_taken_a_new_stream_is_refused_and_cancels_and_resumes_pass(
    daemons, daemon
):
    flags = "--max-requests", "1", "--queue-timeout", "200ms"
    given = {"coordinator": (), "worker": (), daemon: flags}
    rig = Rig(daemons, *given["coordinator"], workers=1, worker_flags=given["worker"])
    holder, other = rig.connect(), rig.connect()
    x = af.arange(3, device=holder.devices[0]).wait()
    with pytest.raises(af.ResourceExhaustedError, match=r"slot.*--max-requests"):
        af.arange(3, device=other.devices[0]).wait()
    rig.front.cut_all()
    assert x.tolist() == [0, 1, 2]
    done = afield("cancel", holder.id, "--address", rig.address, env={"AFIELD_TOKEN": TOKEN})
    assert done.returncode == 0, done.stderr
