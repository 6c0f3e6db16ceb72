"""Ops, placement and printing."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import afield as af
from rig import frozen
from scenes import failing, in_thread

DTYPES = [np.dtype(code) for code in "?bhiqBHIQefdFD"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_computes_as_in_numpy(ctx, dtype):
    def program(x):
        square = x.reshape(3, 4) @ x.reshape(3, 4).T
        return [x + x, x * x, x == x[::-1], square, square.sum(axis=0), x[1::3]]

    values = (np.arange(12) % 5).astype(dtype)
    for remote, local in zip(program(af.asarray(values)), program(values), strict=True):
        assert_array_equal(remote.numpy(), local, strict=True)


def test_shape_dtype_and_device_are_known_while_the_worker_stands_still(routed):
    with frozen(routed.workers[1].pid), af.device(routed.devices[1]):
        y = (af.ones((2, 3), dtype=af.float32) @ af.ones((3, 5))).T.sum(axis=1)
        assert (y.shape, y.dtype, y.device) == ((5,), af.float64, routed.devices[1])
    assert y.tolist() == [6] * 5


def test_a_wait_that_times_out_cancels_nothing(routed):
    with frozen(routed.workers[0].pid):
        x = af.arange(3) * 2
        with pytest.raises(TimeoutError):
            x.wait(timeout=0.02)
    assert x.wait() is x
    assert x.tolist() == [0, 2, 4]


def test_an_op_runs_on_the_enclosing_device_or_else_where_its_operands_are(client):
    first, second = client.devices
    x = af.ones(10, device=second)
    assert (af.ones(1).device, (x + 1).device) == (first, second)
    assert client.stats().bytes_copied == 0
    with af.device(first):
        y = x + x
    assert (y.device, y.tolist()) == (first, [2] * 10)
    assert client.stats().bytes_copied == x.nbytes


def test_views_and_writes_run_where_their_target_is(ctx):
    first, second = ctx.devices
    x = af.zeros(4, device=second)
    with af.device(first):
        view = x[::2]
        view += af.ones(2)
    assert (view.device, x.tolist()) == (second, [1, 0, 1, 0])


def test_scalars_that_compare_equal_stay_apart_on_one_line(ctx):
    values = np.array([1, 2], np.int8)
    x, scalars = af.asarray(values), [1, 1.0, True, 0.0, -0.0, 0, np.float32(1), 1 + 0j]
    for results, expected in [
        ([x * s for s in scalars], [values * s for s in scalars]),
        ([af.full(2, s) for s in scalars], [np.full(2, s) for s in scalars]),
    ]:
        for result, wanted in zip(results, expected, strict=True):
            assert (result.dtype, result.tobytes()) == (wanted.dtype, wanted.tobytes())


def test_more_distinct_ops_than_the_stream_interns_stay_right(client):
    x = af.arange(6000)
    for _ in range(2):
        total = af.zeros((), dtype=af.int64)
        for index in range(6000):
            total = total + x[index]
        assert int(total) == sum(range(6000))


@pytest.mark.parametrize("other", [2, np.float32(2), np.array([2.0, 3.0]), [2, 3]], ids=repr)
def test_local_operands_are_accepted_on_either_side(ctx, other):
    values = np.array([5.0, 7.0])
    x = af.asarray(values)
    for op in (operator.sub, operator.lt):
        assert_array_equal(op(x, other).numpy(), op(values, other), strict=True)
        assert_array_equal(op(other, x).numpy(), op(other, values), strict=True)


def test_printing_a_huge_tensor_fetches_only_its_edges(client):
    text = repr(af.broadcast_to(af.arange(100_000), (100_000, 100_000)))
    assert "99999" in text and "..." in text and "shape=(100000, 100000)" in text
    assert client.stats().bytes_received < 1000


def test_printing_a_failed_tensor_shows_its_failure(client):
    assert "IndexError" in repr(failing())


def test_threads_share_a_context_and_each_keeps_its_own_device(routed):
    shared = af.zeros((), dtype=af.int64)

    def count(step):
        device = routed.devices[step % 2]
        with af.device(device):
            x = af.zeros(2)
            for done in range(1, 1501):
                x = x + step
                operator.iadd(shared, 1)
                if done % 100 == 0:
                    assert (x.device, x.tolist()) == (device, [done * step] * 2)

    for future in [in_thread(count, step) for step in range(1, 7)]:
        future.result()
    assert int(shared) == 6 * 1500
