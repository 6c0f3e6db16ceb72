import os
import signal
import time

import numpy as np
import pytest

import afield as af
from afield._distributed import collectives
from contexts import out_of_sight

REDUCTIONS = {"sum": np.sum, "mean": np.mean, "prod": np.prod, "min": np.min, "max": np.max}


@pytest.fixture(scope="module")
def four_workers():
    with af.connect(workers=4, memory_limit="256MiB") as context, out_of_sight(context):
        yield context


@pytest.fixture
def devices(four_workers, monkeypatch):
    """Four of them, with pieces so small that a little array takes the way of a large one."""
    monkeypatch.setattr(collectives, "_LEAST_PIECE_BYTES", 64)
    return four_workers.devices


def spread(arrays, devices):
    return [af.asarray(array, device=to) for array, to in zip(arrays, devices, strict=True)]


def assert_parts(parts, expected, devices):
    assert [part.device for part in parts] == list(devices)
    for part, array in zip(parts, expected, strict=True):
        np.testing.assert_array_equal(part.numpy(), array, strict=True)


@pytest.mark.parametrize("count", [1, 3, 4])
@pytest.mark.parametrize(("shape", "axis"), [((10, 3), 0), ((5, 2), -1), ((0, 2), 0), ((3, 0), 0)])
def test_uneven_and_empty_shards_join_up_again(devices, count, shape, axis):
    array, devices = np.arange(np.prod(shape), dtype=np.float32).reshape(shape), devices[:count]
    for whole in (array, af.asarray(array, device=devices[-1])):
        parts = af.shard(whole, devices, axis)
        assert_parts(parts, np.array_split(array, count, axis), devices)
        assert_parts([af.gather(parts, axis)], [array], devices[:1])
        assert_parts(af.all_gather(parts, axis), [array] * count, devices)
        assert_parts(af.replicate(whole, devices), [array] * count, devices)


@pytest.mark.parametrize("op", REDUCTIONS)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 9), (7, 11)])
def test_reductions_give_numpys_values(devices, op, shape):
    arrays = np.random.default_rng(0).integers(-9, 9, (4, *shape))
    expected = REDUCTIONS[op](arrays, axis=0)
    parts = spread(arrays, devices)
    assert_parts(af.all_reduce(parts, op), [expected] * 4, devices)
    if shape:
        assert_parts(af.reduce_scatter(parts, op), np.array_split(expected, 4), devices)


def test_a_reduced_scalar_is_rebound_by_an_in_place_operator(devices):
    first = total = af.all_reduce([af.ones(2, device=each).sum() for each in devices[:2]])[0]
    total += 1
    assert (first.item(), total.item()) == (4, 5)


def test_every_member_gets_the_same_bits(devices):
    rng = np.random.default_rng(1)
    arrays = (rng.normal(size=(4, 999)) * 10.0 ** rng.integers(-4, 4, (4, 999))).astype("float32")
    totals = af.all_reduce(spread(arrays, devices))
    assert len({total.tobytes() for total in totals}) == 1
    np.testing.assert_allclose(totals[0].numpy(), arrays.sum(0, float), atol=2e-3)


@pytest.mark.parametrize("count", [1, 2])
def test_results_are_new_tensors_whatever_device_encloses_the_call(devices, count):
    members = devices[:count]
    parts = spread(np.ones((count, 4)), members)
    with af.device(devices[3]):
        outcomes = [af.shard(parts[0], members), af.replicate(parts[0], members)]
        outcomes += [af.all_reduce(parts), af.all_gather(parts), af.reduce_scatter(parts)]
        assert af.gather(parts).device is devices[3]
    for results in outcomes:
        assert [result.device for result in results] == members
        for result in results:
            result += 1
    assert_parts(parts, np.ones((count, 4)), members)


@pytest.mark.parametrize(
    ("collective", "most"),
    [
        (af.all_reduce, 2),
        (af.reduce_scatter, 1),
        (lambda parts: af.replicate(parts[0], [part.device for part in parts]), 1),
        (lambda parts: af.all_gather([part[: 1200 // len(parts)] for part in parts]), 1),
    ],
)
def test_a_members_traffic_is_bounded_and_none_passes_the_client(
    four_workers, devices, monkeypatch, collective, most
):
    parts = [af.ones(1200, device=device) for device in devices]
    sent, received = dict.fromkeys(devices, 0), dict.fromkeys(devices, 0)
    to_device = af.Tensor.to_device

    def counted(x, device):
        if device is not x.device:
            sent[x.device] += x.nbytes
            received[device] += x.nbytes
        return to_device(x, device)

    monkeypatch.setattr(af.Tensor, "to_device", counted)
    before = four_workers.stats()
    collective(parts)
    after = four_workers.stats()
    assert after.bytes_copied - before.bytes_copied == sum(sent.values()) > 0
    assert after.reads == before.reads
    assert max(*sent.values(), *received.values()) <= most * parts[0].nbytes


def test_gradients_pass_through_every_collective(devices):
    rng = np.random.default_rng(2)
    array, weights = rng.normal(size=(6, 5)), rng.normal(size=(4, 6, 5))
    x = af.asarray(array, device=devices[2])
    with af.GradientTape() as tape:
        tape.watch(x)
        copies = af.all_gather(af.shard(x, devices))
        scaled = [each * w for each, w in zip(copies, spread(weights, devices), strict=True)]
        products = zip(af.all_reduce(scaled, "mean"), af.replicate(x, devices), strict=True)
        loss = af.gather(af.reduce_scatter([mean * each for mean, each in products])).sum()
    np.testing.assert_allclose(tape.gradient(loss, x).numpy(), 2 * array * weights.sum(0))


@pytest.mark.parametrize("collective", [af.all_reduce, af.all_gather, af.reduce_scatter])
def test_one_failed_part_fails_every_member(devices, collective):
    parts = spread(np.ones((4, 3)), devices)
    parts[2] = parts[2][af.asarray([0, 1, 9], device=devices[2])]
    for result in collective(parts):
        with pytest.raises(IndexError):
            result.wait()


def test_a_member_that_runs_out_of_memory_at_the_end_fails_the_others(devices):
    ballast = af.zeros(250 * 2**20, af.uint8, device=devices[3]).wait()
    for result in af.all_gather([af.ones(2**20, af.uint8, device=device) for device in devices]):
        with pytest.raises(af.ResourceExhaustedError, match="worker-3"):
            result.wait()
    del ballast


def stuck_part(device):
    with af.device(device):
        return af.py_function(lambda: time.sleep(600), shape=3, dtype=af.float64)()


def test_a_cancel_aborts_every_member_and_the_next_collective_works(devices):
    parts = spread(np.ones((4, 3)), devices)
    with af.CancellationManager() as manager:
        results = af.all_reduce([*parts[:3], stuck_part(devices[3])])
    manager.cancel()
    for result in results:
        with pytest.raises(af.CancelledError):
            result.wait()
    assert_parts(af.all_reduce(parts), np.full((4, 3), 4.0), devices)


def test_a_dead_member_aborts_the_others_who_go_on_without_it():
    with af.connect(workers=3) as ctx:
        *survivors, doomed = ctx.devices
        parts = spread(np.ones((2, 3)), survivors)
        results = af.all_reduce([*parts, stuck_part(doomed)])
        os.kill(ctx.workers[2].pid, signal.SIGKILL)
        for result in results:
            with pytest.raises(af.WorkerLostError, match="worker-2"):
                result.wait()
        assert_parts(af.all_reduce(parts), np.full((2, 3), 2.0), survivors)


def test_bad_input_is_named_at_the_call(devices):
    first, second = spread([np.ones((2, 3)), np.ones((4, 3))], devices[:2])
    for call, error, message in [
        (lambda: af.all_reduce([first, second]), ValueError, r"worker-1/cpu float64 of \(4, 3\)"),
        (lambda: af.all_gather([first, second], 1), ValueError, "but for axis 1"),
        (lambda: af.gather([first, second.astype("int8")]), ValueError, "one dtype"),
        (lambda: af.all_reduce([first, first]), ValueError, "these repeat"),
        (lambda: af.all_reduce([first], "median"), ValueError, "one of 'sum'"),
        (lambda: af.all_reduce(first), TypeError, "list of tensors"),
        (lambda: af.all_gather([]), TypeError, "list of tensors"),
        (lambda: af.shard(first, []), ValueError, "list of devices"),
        (lambda: af.replicate(first, devices[0]), ValueError, "list of devices"),
        (lambda: af.shard(first, devices, axis=2), np.exceptions.AxisError, "axis 2"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_32_workers_agree():
    with af.connect(workers=32, timeout=400) as ctx:
        assert len({worker.pid for worker in ctx.workers}) == 32
        array = np.random.default_rng(3).normal(size=(70, 2**17))
        parts = af.shard(array, ctx.devices)
        gathered = af.all_gather([part[:, :5] for part in parts])
        assert_parts(gathered, [array[:, :5]] * 32, ctx.devices)
        totals = af.all_reduce([af.tile(part.sum(axis=0), (4,)) for part in parts])
        assert len({total.tobytes() for total in totals}) == 1
        np.testing.assert_allclose(totals[0].numpy(), np.tile(array.sum(axis=0), 4), atol=1e-12)


def test_a_float16_mean_does_not_overflow_on_the_way(ctx):
    means = af.all_reduce(af.replicate(np.full(2, 40_000, np.float16), ctx.devices), "mean")
    assert [(mean.dtype, mean.tolist()) for mean in means] == [(af.float16, [40_000] * 2)] * 2
