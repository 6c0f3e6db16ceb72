"""Slow lines behind a relay that takes all that it is given, with one queue for all connections."""

import concurrent.futures
import contextlib
import contextvars
import math

import numpy as np
import pytest

import afield as af
from daemons import until
from proxy import Bottleneck
from rig import Rig
from scenes import in_thread

MiB = 2**20
VALUES = np.random.default_rng(0).integers(256, size=32 * MiB, dtype=np.uint8)
MBIT_BYTES = 125_000


@pytest.fixture(scope="module")
def rig(module_daemons):
    return Rig(module_daemons, workers=1, worker_flags=["--allow-code"])


@contextlib.contextmanager
def behind(rig, line, *, direct, **options):
    proxies = [rig.front, *(worker.inward for worker in rig.workers.values() if direct)]
    for proxy in proxies:
        proxy.bottleneck = line
    try:
        with rig.connect(direct=direct, shared_memory=False, **options) as context:
            yield context
    finally:
        for proxy in proxies:
            proxy.bottleneck = None


def reads_at_once(x):
    parts = [x[start : start + 100_000] for start in range(80)]
    for read in [in_thread(contextvars.copy_context().run, part.numpy) for part in parts]:
        read.result()


def chain(x):
    for _ in range(100_000):
        x = x[:1] + 1


# Each takes a tensor of 8 MiB, and would fill a line of 1 Mbit/s for a minute or so.
WORK = {
    "an upload": lambda x: af.asarray(VALUES[: 8 * MiB]),
    "a read": lambda x: x.numpy(),
    "uploads of 250 kB": lambda x: [af.asarray(VALUES[:250_000]) for _ in range(40)],
    "uploads of 1 kB": lambda x: [af.asarray(VALUES[:1000]) for _ in range(10_000)],
    "operands of 4 kB": lambda x: [x[:4000] + VALUES[n : n + 4000] for n in range(2000)],
    "reads of 100 kB": reads_at_once,
    "ops": chain,
}


@pytest.mark.parametrize(
    ("name", "direct"),
    [
        pytest.param(name, direct, marks=[pytest.mark.script] * (name != "an upload" or direct))
        for name in WORK
        for direct in (False, True)
        if not direct or name in ("an upload", "a read")
    ],
)
def test_a_cancel_waits_behind_less_than_five_seconds_of_a_slow_line(rig, name, direct):
    line = Bottleneck(1e6)
    with behind(rig, line, direct=direct):
        x, manager = af.ones(8 * MiB, dtype=af.uint8).wait(), af.CancellationManager()

        def work():
            with manager:
                WORK[name](x)

        working = in_thread(work)
        until(lambda: line.passed_bytes > MBIT_BYTES)
        before = line.passed_bytes
        manager.cancel()
        assert int(x[0] + 1) == 2
        assert line.passed_bytes - before < 4 * MBIT_BYTES
        assert isinstance(working.exception(60), af.CancelledError | None)


def test_a_cancel_takes_only_its_own_arrays_out_of_the_queue(rig):
    with behind(rig, Bottleneck(), direct=False) as context:
        af.zeros(1).wait()
        manager, doomed, spared = af.CancellationManager(), [], []
        with rig.front.stalled():
            for start in range(100):
                spared.append(af.asarray(VALUES[start : start + 1000]))
                with manager:
                    doomed.append(af.asarray(VALUES[:1000]))
            manager.cancel("enough")
        for start, x in enumerate(spared):
            np.testing.assert_array_equal(x.numpy(), VALUES[start : start + 1000])
        with pytest.raises(af.CancelledError, match="enough"):
            doomed[-1].numpy()
        context.sync()


@pytest.mark.parametrize("is_packed", [False, True], ids=["queued", "packed for Ctrl-C"])
def test_a_cancel_takes_only_its_own_numpy_operands_out_of_the_queue(rig, is_packed):
    line = Bottleneck()
    with behind(rig, line, direct=False) as context:
        x, target = af.zeros(4000, af.uint8), af.zeros(4000, af.uint8).wait()
        manager, doomed, spared, before = af.CancellationManager(), [], {}, line.passed_bytes
        with rig.front.stalled():
            for start in range(100):
                operand = VALUES[start : start + 4000]
                with manager:
                    doomed.append(x + operand)
                    target[:] = operand
                if start % 50 == 49:
                    spared[start] = x + operand
            if is_packed:
                packed = context._session.workers.streams[0].force_flush()
                until(lambda: packed.is_done)
            manager.cancel("enough")
        for start, result in spared.items():
            np.testing.assert_array_equal(result.numpy(), VALUES[start : start + 4000])
        assert line.passed_bytes - before < 100_000
        for lost in (doomed[-1], target):
            with pytest.raises(af.CancelledError, match="enough"):
                lost.numpy()
        context.sync()


def test_uploads_that_wait_for_a_stalled_line_take_at_most_half_a_window(rig):
    with behind(rig, Bottleneck(), direct=False) as context:
        af.zeros(1).wait()
        manager, issued = af.CancellationManager(), []
        stream = context._session.workers.streams[0]

        def upload():
            with manager:
                for _ in range(1000):
                    issued.append(af.asarray(VALUES[:250_000]).nbytes)

        with rig.front.stalled():
            uploading = in_thread(upload)
            until(lambda: stream._unpaced_bytes > 32 * MiB)
            manager.cancel()
            assert isinstance(uploading.exception(60), af.CancelledError)
        assert sum(issued) < 34 * MiB


@pytest.mark.script
def test_at_256_kbit_a_large_function_arrives_with_no_break_in_the_connection(rig):
    table = VALUES[:300_000].tobytes()
    with behind(rig, Bottleneck(256e3), direct=False):
        connections = rig.front.connections
        x = af.py_function(lambda x: x + table[-1])(af.zeros(1))
        assert x.tolist() == [table[-1]]
        assert rig.front.connections == connections + 1


# Each is longer than two pings, and shorter than the 18 s for which the queue stays in the way.
DEADLINES = {"cluster_deadline": 10, "transport_deadline": 10}
FLAGS = "--lease", "10s", "--liveness-timeout", "12s"
IN_THE_WAY_BYTES = 18 * 32_000
# Whose line it is, whether the client's streams are direct, and what moves to or from worker b.
DROPS = [
    ("client", False, "upload"),
    ("client", True, "read"),
    ("worker", False, "read"),
    ("worker", False, "copy"),
]
NEIGHBOURS = ["a drop", "many streams"]


def put_behind(worker, line):
    worker.outward.bottleneck, worker.inward.bottleneck = line, line.reversed()
    worker.outward.cut_all()
    worker.inward.cut_all()


def guard_the_queue(line, moving):
    until(lambda: line.bits_per_s == 256e3)
    enough = line.passed_bytes + IN_THE_WAY_BYTES
    until(lambda: line.passed_bytes > enough or moving.done(), 60)
    line.bits_per_s = math.inf


def live_through_a_drop(rig, whose, direct, transfer):
    line, b, values = Bottleneck(), rig.workers["b"], VALUES[: 16 * MiB]
    if whose == "worker":
        put_behind(b, line)
    with behind(rig, line if whose == "client" else None, direct=direct, **DEADLINES) as context:
        near, far = context.devices
        kept = [af.arange(3, device=device).wait() for device in (near, far)]
        source = af.asarray(values, device=near if transfer == "copy" else far).wait()
        line.bits_per_s, line.drop = 16e6, (IN_THE_WAY_BYTES + 100_000, 256e3)
        moving = in_thread(
            {
                "upload": lambda: af.asarray(values, device=far).wait(),
                "read": source.numpy,
                "copy": lambda: source.to_device(far).wait(),
            }[transfer]
        )
        guard_the_queue(line, moving)
        np.testing.assert_array_equal(np.asarray(moving.result(60)), values)
        assert [x.tolist() for x in kept] == [[0, 1, 2]] * 2


def stay_idle_beside(rig, what):
    """Both workers are behind one line, which reads from worker a fill."""
    line, is_drop = Bottleneck(), what == "a drop"
    for worker in rig.workers.values():
        put_behind(worker, line)
    with contextlib.ExitStack() as stack:
        contexts = [stack.enter_context(rig.connect(shared_memory=False)) for _ in range(24)]
        kept = af.arange(3, device=contexts[0].devices[1]).wait()
        readers, nbytes = (contexts[:1], 32 * MiB) if is_drop else (contexts, MiB)
        sources = [af.ones(nbytes, af.uint8, device=each.devices[0]).wait() for each in readers]
        if is_drop:
            line.bits_per_s, line.drop = 16e6, (IN_THE_WAY_BYTES + 100_000, 256e3)
        else:
            line.bits_per_s = 256e3
        reads = [in_thread(source.numpy) for source in sources]
        guard_the_queue(line, reads[0])
        assert all(read.result(60).all() for read in reads)
        assert kept.tolist() == [0, 1, 2]


@pytest.fixture(scope="module")
def drops(module_daemons):
    """They mostly wait, so they run side by side."""
    rigs = {drop: Rig(module_daemons, *FLAGS) for drop in DROPS}
    crowded = {what: Rig(module_daemons) for what in NEIGHBOURS}
    scenes = {drop: in_thread(live_through_a_drop, rig, *drop) for drop, rig in rigs.items()}
    scenes |= {what: in_thread(stay_idle_beside, rig, what) for what, rig in crowded.items()}
    concurrent.futures.wait(scenes.values(), 100)
    return scenes


@pytest.mark.script
@pytest.mark.timeout(240)
@pytest.mark.parametrize("drop", DROPS, ids=str)
def test_nothing_is_lost_when_a_drop_in_the_rate_holds_every_call_up_past_its_deadline(drops, drop):
    drops[drop].result(0)


@pytest.mark.script
@pytest.mark.timeout(240)
@pytest.mark.parametrize("what", NEIGHBOURS)
def test_an_idle_worker_is_not_lost_on_a_line_that_another_fills(drops, what):
    drops[what].result(0)


@pytest.mark.script
def test_a_line_that_dies_within_a_transfer_is_given_up_at_the_deadline(rig):
    line = Bottleneck(10e6)
    with behind(rig, line, direct=False, cluster_deadline=3, transport_deadline=3):
        x = af.asarray(VALUES)
        until(lambda: line.passed_bytes > MiB // 2)
        with rig.front.stalled(), pytest.raises(af.ContextLostError, match="deadline of 3 s"):
            x.wait(timeout=15)
