"""Cancels, failed writes, lost workers and memory limits."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import afield as af
import afield.numpy as anp
from daemons import until
from scenes import failing, minutes_of_work

MiB = 2**20


def assert_all_of_it_fails(x, error):
    for _ in range(2):
        for part in (x[:1], x[-1:], x[3:5], x, x + 1):
            with pytest.raises(error):
                part.numpy()
        with pytest.raises(error):
            x[0].item()


def held_up(*devices):
    """A manager whose later ops wait on these devices, and run at once on the others."""
    with (manager := af.CancellationManager()):
        for device in devices:
            with af.device(device):
                minutes_of_work(products=500)
    return manager


def test_a_write_that_is_cancelled_after_it_has_run_on_one_piece_fails_its_whole_target(
    trio, group
):
    x = af.zeros(9).wait()
    first = x.pieces[0]
    with (manager := held_up(trio.devices[2])):
        x += 1
    assert first.tolist() == [1, 1, 1]
    manager.cancel()
    assert_all_of_it_fails(x, af.CancelledError)
    x[:4] = 2
    x[4:] = 3
    assert x.tolist() == [2] * 4 + [3] * 5


def test_a_write_that_is_cancelled_before_it_has_begun_leaves_the_old_values(trio, group):
    x = af.zeros(9)
    x += 1
    x.wait()
    with (manager := held_up(*trio.devices)):
        for _ in range(3):
            x += 1
        x[2:5] = 7
    manager.cancel()
    with pytest.raises(af.CancelledError):
        x.sum().item()
    x += 1
    assert x.tolist() == [2] * 9


def test_a_write_that_is_skipped_on_its_only_piece_costs_no_later_write_elsewhere(trio, group):
    x, c = af.zeros(9), trio.devices[2]
    with af.device(None):
        value = failing(c).sum()
    x[-1] = value
    x[0] = 1
    with pytest.raises(IndexError):
        x.numpy()
    assert x.tolist() == [1] + [0] * 8


def test_a_cancelled_loop_over_slices_keeps_the_slices_that_it_has_written(trio, group):
    x = af.zeros(9).wait()
    first, second, _ = x.pieces
    with (manager := held_up(trio.devices[2])):
        for start in (0, 3, 6):
            x[start : start + 3] = 1
    assert first.tolist() == second.tolist() == [1] * 3
    manager.cancel()
    with pytest.raises(af.CancelledError):
        x.numpy()
    assert x.tolist() == [1] * 6 + [0] * 3


def test_a_torn_write_through_another_tensor_of_the_same_pieces_is_not_lifted(trio, group):
    x = af.zeros(9).wait()
    pieces = x.pieces
    other = af.from_pieces(pieces)
    x[6:] = 0
    with (manager := held_up(trio.devices[2])):
        other += 1
    assert pieces[0].tolist() == [1] * 3
    manager.cancel()
    assert_all_of_it_fails(x, af.CancelledError)
    assert_all_of_it_fails(other, af.CancelledError)


def test_a_view_that_outlives_its_tensor_does_not_hide_a_torn_write(trio, group):
    x = af.zeros(9).wait()
    first, last = x.pieces[0], x[6:]
    with (manager := held_up(*trio.devices[1:])):
        x += 1
    assert first.tolist() == [1] * 3
    manager.cancel()
    del x
    assert_all_of_it_fails(last, af.CancelledError)


def test_any_number_of_skipped_writes_leaves_the_old_values(trio, group):
    x = af.zeros(6).wait()
    with (manager := held_up(*trio.devices)):
        for _ in range(500):
            x[:4] = 1
            x[2:] = 2
    manager.cancel()
    with pytest.raises(af.CancelledError):
        x.numpy()
    assert x.tolist() == [0] * 6


def test_a_piece_whose_tensor_is_gone_can_be_overwritten(trio, group):
    x = af.zeros(9).wait()
    last = x.pieces[2]
    with (manager := held_up(*trio.devices)):
        x += 1
    manager.cancel()
    del x
    with pytest.raises(af.CancelledError):
        last.numpy()
    last[...] = 5
    assert last.tolist() == [5] * 3


@pytest.mark.parametrize("is_made_in_it", [False, True])
def test_a_view_that_is_held_as_a_copy_outlives_a_cancel(trio, group, is_made_in_it):
    x, windows = af.arange(9), anp.lib.stride_tricks.sliding_window_view
    view = windows(x, 3)
    x += 1
    x.wait()
    with (manager := held_up(*trio.devices)):
        view = windows(x, 3) if is_made_in_it else view
        view.sum()
    manager.cancel()
    assert view.tolist() == [[n, n + 1, n + 2] for n in range(1, 8)]


def test_a_cancel_does_not_make_a_tensor_forget_its_order(trio, group):
    values = np.asfortranarray(np.arange(36.0).reshape(6, 6))
    x = af.asarray(values).wait()
    with (manager := held_up(*trio.devices)):
        x[1:]
    manager.cancel()
    assert (x.strides, x.ravel("K").tolist()) == (values.strides, values.ravel("K").tolist())


def test_neither_another_cancel_nor_another_threads_read_holds_up_a_write(trio, group):
    x = af.zeros(9).wait()
    manager = held_up(trio.devices[2])
    x += 1
    with (other := af.CancellationManager()):
        af.ones(3)
    other.cancel()
    with ThreadPoolExecutor(1) as pool:
        try:
            asked = len(trio.devices[2]._stream._pending)
            read = pool.submit(x.numpy)
            until(lambda: len(trio.devices[2]._stream._pending) > asked)
            x += 1
        finally:
            manager.cancel()
        read.result()
    assert x.tolist() == [2] * 9


def test_a_dropped_manager_that_fails_fast_still_stops_the_other_workers(trio):
    a, b, _ = trio.devices
    gate = held_up(a)
    with af.CancellationManager(fail_fast=True):
        failing(a)
        with af.device(b):
            minutes_of_work(products=500)
    gate.cancel()
    assert af.ones(2, device=b).tolist() == [1, 1]


def test_a_product_overflows_only_where_numpys_does(group):
    for values in ([0.0, 1, 1, 1e200, 1e200, 1e200], [1e-300, 1, 1e200, 1e200, 1, 2]):
        for each in (np.array(values), np.stack([values, values], 1), np.array(values) + 0j):
            assert anp.prod(af.asarray(each), 0).tolist() == np.prod(each, 0).tolist()
            assert anp.nanprod(af.asarray(each), 0).tolist() == np.prod(each, 0).tolist()
            for options in ({"initial": 2}, {"where": each != 1}):
                for name in ("prod", "nanprod"):
                    found = getattr(anp, name)(af.asarray(each), 0, **options)
                    assert found.tolist() == np.prod(each, 0, **options).tolist()


def test_a_write_that_fails_half_way_on_one_piece_fails_its_whole_target(group):
    x = af.arange(9)
    x **= af.asarray([2] * 8 + [-1])
    assert_all_of_it_fails(x, ValueError)


def test_a_write_whose_value_has_failed_on_one_piece_fails_its_whole_target(trio, group):
    x, a, b, c = af.zeros(9), *trio.devices
    with af.device(None):
        value = af.from_pieces(
            [af.ones(3, device=a), af.ones(3, device=b) * failing(b), af.ones(3, device=c)]
        )
    x[...] = value
    assert_all_of_it_fails(x, IndexError)


def test_a_write_whose_value_has_failed_altogether_is_skipped_and_raises_once(trio, group):
    x = af.arange(9.0)
    with af.device(None):
        bad = failing(trio.devices[1])
    x += bad
    x[0] = 5
    with pytest.raises(IndexError, match="skipped"):
        x.numpy()
    assert x.tolist() == [*range(9)]


def test_an_index_out_of_bounds_raises_at_the_call_and_writes_nothing(group):
    x = af.zeros((9, 2))
    for key in (af.asarray([0, 9]), (af.asarray([0, 8]), af.asarray([0, 2]))):
        with pytest.raises(IndexError, match="out of bounds"):
            x[key] = 1
    assert not x.any()


def test_an_op_that_fails_on_every_piece_is_one_failure_that_names_its_line(trio, group):
    total = (af.arange(9) ** af.full(9, -1)).sum()
    with pytest.raises(ValueError, match=r"(?s)negative.*op pow on worker-.*test_promises\.py"):
        total.item()
    trio.sync()


def test_under_errstate_a_write_reaches_every_piece_and_then_raises(group):
    x = af.ones(6)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        x /= af.arange(6.0)
    assert x[[0, 5]].tolist() == [np.inf, 0.2]


def test_a_cancel_stops_every_piece(trio, group):
    with af.CancellationManager() as manager:
        x = identity = af.zeros((24, 600, 600))
        for _ in range(1500):
            x = x @ identity
    manager.cancel()
    for piece in x.pieces:
        with pytest.raises(af.CancelledError):
            piece.wait()
    # Minutes of work would be ahead of this.
    assert af.arange(9).sum().item() == 36


@pytest.mark.parametrize("victim", [0, 2])
def test_after_a_workers_death_slices_that_lie_elsewhere_still_read(victim):
    with af.connect(workers=3, threads=1, spread=True) as context:
        x = af.arange(3.0 * MiB // 4)
        x += 1
        context.sync()
        os.kill(context.workers[victim].pid, signal.SIGKILL)
        until(lambda: len(context.workers) == 2)
        for use in (x.numpy, lambda: x.sum().item(), lambda: x.__iadd__(1)):
            with pytest.raises(af.WorkerLostError):
                use()
        middle = x[MiB // 4 : MiB // 2]
        assert (middle[:2].tolist(), middle.min().item()) == (
            [MiB // 4 + 1, MiB // 4 + 2],
            MiB // 4 + 1,
        )
        assert (middle * 2)[-1].item() == MiB
        assert len(af.ones(MiB).pieces) == len(af.spread(np.ones(6)).wait().pieces) == 2


@pytest.mark.script
@pytest.mark.filterwarnings("ignore::afield.PerformanceWarning")
def test_no_worker_needs_much_more_than_its_share():
    """The matrix takes 96 MiB, so a worker's share of it and of one result is 48 MiB."""
    codes = """x - x.mean(0); x.std(0); x.cumsum(0); x.T @ x; x[x[:, 0] > -9]; np.roll(x, 999, 0)
    x[np.random.default_rng(0).permutation(len(x))]; np.sort(x, 0); np.fft.rfft(x, axis=0)
    np.linalg.svd(x, full_matrices=False)[0]; np.linalg.lstsq(x, x[:, 0])[0]; np.cov(x.T)
    np.unique(x); np.histogram(x)[0]; x.reshape(-1, 96) + 1; np.median(x, 0); x[1:] + x[:-1]
    np.concatenate([x[::2], x[1::2]]); x.T.reshape(-1); x.argmax()
    x.reshape(3072, -1)[:, :3072] @ x.reshape(-1, 4096)[:, :1024]
    af.grad(lambda x: (x * x).sum())(x); np.random.default_rng(0).random(x.shape)
    x[np.arange(len(x)) // 4]; x.reshape(2, -1) * 2; np.arange(x.size * 4, dtype='i2'); x.prod(0)
    [y := np.zeros(x.shape), y.__setitem__(np.arange(len(x)), x[:, :1])].pop(0)
    np.linspace(x[0], x[1], len(x)); x.reshape(4, -1) @ x.reshape(4, -1).T"""
    with af.connect(workers=4, threads=1, spread=True, memory_limit="95MiB") as context:
        x = anp.random.default_rng(0).normal(size=(MiB // 4, 48))
        for code in codes.replace("\n", ";").split(";"):
            with af.forbid_gathers():
                assert eval(code.strip(), {"af": af, "np": anp, "x": x}).wait().size, code
        with pytest.raises(af.ResourceExhaustedError, match="to gather a spread tensor for sort"):
            anp.sort(x, None).wait()
        assert x.sum().item() == pytest.approx(0, abs=1e5)
        context.sync()


def test_a_factor_whose_block_has_failed_never_reads_as_zeros(trio, group):
    a, b, c = trio.devices
    with af.device(None):
        pieces = [
            af.eye(9, 2, device=a),
            af.eye(9, 2, device=b) * failing(b),
            af.eye(9, 2, device=c),
        ]
    q = af.linalg.qr(af.from_pieces(pieces)).Q
    assert_all_of_it_fails(q[:, 0], IndexError)


def test_a_gradient_that_has_failed_never_reads_as_the_zeros_that_it_was_built_on(trio, group):
    with af.device(None):
        failed = failing(trio.devices[0]).sum()
    x = af.ones(9)
    with af.GradientTape() as tape:
        tape.watch(x)
        loss = (x[1:] * failed).sum()
    gradient = tape.gradient(loss, x)
    gradient *= 2
    assert_all_of_it_fails(gradient, IndexError)
