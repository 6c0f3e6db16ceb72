"""A failure reaches what depends on it, and nothing else."""

import inspect
import os
import signal
import warnings

import numpy as np
import pytest

import afield as af
import usage
from daemons import until
from routes import ROUTES
from scenes import failing, in_thread, minutes_of_work


def test_a_bad_shape_raises_at_the_call_and_sends_nothing(client):
    x = af.ones((2, 3))
    before = client.stats()
    for mistake in (lambda: x @ x, lambda: x + np.ones(4), lambda: x.reshape(5)):
        with pytest.raises(ValueError):
            mistake()
    assert client.stats() == before
    client.sync()


def test_a_failure_names_its_op_its_line_and_its_worker(routed):
    with af.device(routed.devices[1]):
        x, index = af.zeros(3), af.asarray([99])
        bad, line = x[index], inspect.currentframe().f_lineno
    with pytest.raises(IndexError, match="index 99 is out of bounds") as raised:
        (bad + 1).to_device(routed.devices[0]).sum().numpy()
    for detail in (f"{__file__}:{line} ", routed.workers[1].name, "Traceback", raised.value.op):
        assert detail and detail in str(raised.value)


def test_other_work_goes_on_and_each_read_of_the_failure_raises(client):
    before = af.ones(1)
    bad = failing()
    dependent, independent = bad + before, before + 1
    assert independent.tolist() == [2]
    for read in (bad.numpy, bad.wait, dependent.numpy, dependent[:1].numpy, bad.numpy):
        with pytest.raises(IndexError):
            read()
    assert before.tolist() == [1]


def test_numpys_own_error_class_is_kept(client):
    with pytest.raises(np.linalg.LinAlgError):
        af.linalg.inv(af.zeros((2, 2)))
    client.sync()


def test_sync_raises_a_failure_once_however_far_it_spread(routed):
    failing().to_device(routed.devices[1]) + 1
    with pytest.raises(IndexError):
        routed.sync()
    routed.sync()


def test_sync_raises_unseen_failures_in_order_and_skips_those_that_were_read(client):
    read = failing()
    af.arange(3) ** af.asarray([-1])
    failing()
    with pytest.raises(IndexError):
        read.numpy()
    for expected in (ValueError, IndexError):
        with pytest.raises(expected):
            client.sync()
    client.sync()


def test_close_is_silent_about_seen_failures_and_cancels(client):
    with pytest.raises(IndexError):
        failing().numpy()
    with af.CancellationManager() as manager:
        minutes_of_work()
    manager.cancel()
    with warnings.catch_warnings(action="error"):
        client.close()


def poisoned():
    """The target of a write that has failed half-way."""
    x = af.ones((2, 3), dtype=af.int64)
    break_off_a_write(x)
    return x


def break_off_a_write(x):
    x **= af.asarray([1, -1, 1])


def is_failed(x):
    try:
        x.wait()
    except (ValueError, af.CancelledError):
        return True
    return False


def test_a_write_that_had_begun_fails_every_alias_for_good_but_no_earlier_copy(client):
    x = af.ones((2, 3), dtype=af.int64)
    older_alias, earlier_copy = x[1], x + 0
    break_off_a_write(x[0])
    later = [x.T, x.T.reshape(-1), x + 1, x.to_device(client.devices[1])]
    assert all(map(is_failed, [x, older_alias, *later, x]))
    assert earlier_copy.tolist() == [[1] * 3] * 2


def test_a_write_that_was_cancelled_half_way_is_mended_by_its_two_parts(client):
    x = af.full(2**22, 1 + 0j).wait()

    def is_broken_off():
        nonlocal x
        with af.CancellationManager() as manager:
            for _ in range(3000):
                x **= 1.5
        usage.until_busy(client.workers[0].pid, 0.05)
        manager.cancel()
        # The cancel may fall between two writes.
        return is_failed(x) and is_failed(x)

    until(is_broken_off)
    x.real[...] = 2
    assert is_failed(x)
    x.imag[...] = 3
    assert bool(af.all(x == 2 + 3j))


def test_overwriting_all_of_a_poisoned_storage_mends_every_alias(client):
    x = poisoned()
    alias, computed_meanwhile = x.T, x + 1
    x[...] = 4
    assert alias.tolist() == [[4, 4]] * 3
    assert is_failed(computed_meanwhile)


@pytest.mark.parametrize(
    "pieces",
    [
        lambda x: [x[0], x[1]],
        lambda x: [x.T[::-2], x[:, 1]],
        lambda x: [x[0], x[0], x[1, :2], x[1, 2:]],
    ],
)
def test_a_poisoned_storage_is_mended_by_the_last_of_its_pieces(client, pieces):
    x = poisoned()
    for piece in pieces(x):
        assert is_failed(x)
        piece[...] = 0
    assert x.tolist() == [[0] * 3] * 2


def test_an_update_or_a_write_from_itself_mends_nothing(client):
    x = poisoned()
    x *= 0
    assert is_failed(x)
    x[...] = x[::-1]
    assert is_failed(x)


def test_a_second_failed_write_undoes_the_mending_so_far(client):
    x = poisoned()
    x[0] = 1
    x[0] = failing().astype(af.int64)
    x[1] = 1
    assert is_failed(x)
    x[0] = 1
    assert x.tolist() == [[1] * 3] * 2
    with pytest.raises(IndexError):
        client.sync()


def test_a_dropped_poisoned_storage_does_not_haunt_new_tensors(client):
    for _ in range(20):
        assert is_failed(poisoned())
        assert af.zeros((2, 3)).tolist() == [[0] * 3] * 2


@pytest.mark.parametrize("route", ROUTES)
def test_a_killed_worker_fails_all_that_waits_on_it_and_spares_the_other(route):
    with af.connect(workers=2, **ROUTES[route]) as context:
        survivor, victim = context.workers
        view_id = context.view_id
        kept, held = af.ones(2), af.ones(2, device=victim.devices[0]).wait()
        with af.CancellationManager() as manager:
            unfinished = minutes_of_work(victim.devices[0])
        copied = unfinished.to_device(survivor.devices[0])
        waits = [in_thread(wait) for wait in (unfinished.numpy, copied.numpy, manager.wait)]
        os.kill(victim.pid, signal.SIGKILL)
        for use in [*(wait.result for wait in waits), held.numpy, lambda: held + 1]:
            with pytest.raises(af.WorkerLostError, match=victim.name):
                use()
        assert (kept + 1).tolist() == [2, 2]
        assert context.workers == [survivor]
        until(lambda: context.view_id > view_id)
        context.sync()
