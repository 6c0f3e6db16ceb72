import time

import numpy as np
import psutil
import pytest

import afield as af
from daemons import until
from usage import family, until_busy, until_idle


def _random(*shape):
    return af.random.default_rng(0).random(shape)


def _endless(*shape):
    return af.broadcast_to(_random(shape[-1]), shape)


def _spinner():
    # A top-level function would travel by name, and no worker can import this module.
    def spin(x):
        while True:
            pass

    return af.py_function(spin, shape=(), dtype="float64")


# Each takes at least ten seconds.
LONG_KERNELS = {
    "matmul": (lambda: af.astype(_random(3000, 3000) * 9, af.int64), lambda x: x @ x),
    "sum": (lambda: _endless(10**7, 10**5), af.sum),
    "std": (lambda: _endless(10**7, 10**5), lambda x: af.std(x, axis=0)),
    "argmax": (lambda: _endless(10**7, 10**5), af.argmax),
    "elementwise": (lambda: _endless(4000, 10**4) * 1j, lambda x: af.tan(x**x) ** af.acosh(x) ** x),
    "svd": (lambda: _random(3500, 3500), lambda x: af.linalg.svd(x).S),
    "eigh": (lambda: _random(5000, 5000), lambda x: af.linalg.eigh(x).eigenvalues),
    "einsum": (lambda: _random(400, 400), lambda x: af.einsum("ab,bc,cd,da,ac,bd->", *[x] * 6)),
    "sort": (lambda: _random(4 * 10**7) * 1j, lambda x: af.argsort(x, stable=True)),
    "python": (lambda: _random(3), _spinner()),
}


@pytest.mark.parametrize("name", LONG_KERNELS)
def test_a_cancel_stops_a_running_kernel_and_keeps_the_tensors(ctx, name):
    make, kernel = LONG_KERNELS[name]
    pid, kept = ctx.workers[0].pid, af.arange(5)
    operand = make().wait()
    until_idle(pid)
    with af.CancellationManager() as manager:
        result = kernel(operand)
    until_busy(pid)

    manager.cancel("enough of that")

    assert until_idle(pid) < 1
    with pytest.raises(af.CancelledError, match="enough of that"):
        result.numpy()
    assert (kept + 1).tolist() == [1, 2, 3, 4, 5]
    assert operand.wait() is operand


def test_a_cancelled_write_in_place_fails_its_target_until_it_is_overwritten(ctx):
    x = _random(2 * 10**7) * 1j
    x.wait()
    with af.CancellationManager() as manager:
        for _ in range(50):
            x **= x
    until_busy(ctx.workers[0].pid)
    manager.cancel()

    with pytest.raises(af.CancelledError):
        x[:3].numpy()
    x[...] = 2
    assert x[-1].item() == 2


@pytest.mark.parametrize("how", ["indices", "reshape"])
def test_a_cancel_stops_a_scattered_write_and_a_reshape_that_copies(ctx, how):
    x, positions = af.zeros(10), af.broadcast_to(af.arange(10), (10**10, 10))
    repeated = af.broadcast_to(af.ones(2, dtype="int8"), (2**29, 2)).wait()
    with af.CancellationManager(timeout=0.1):
        if how == "indices":
            x[positions] = 1
        else:
            x = af.reshape(repeated, (-1,))
    with pytest.raises(af.DeadlineExceededError):
        x.wait(30)


def test_a_cancel_stops_the_assignment_of_an_array_through_a_mask(ctx):
    x = af.zeros((2**15, 2**14), dtype="int8")
    mask = af.broadcast_to(af.arange(2**14) % 2 == 0, x.shape)
    values = af.broadcast_to(af.ones(1), (x.size // 2,)).wait()
    with af.CancellationManager(timeout=0.2):
        x[mask] = values
    with pytest.raises(af.DeadlineExceededError):
        x.wait(30)


def test_a_repeat_that_only_its_counts_make_long_is_stopped(ctx):
    pid, x, counts = ctx.workers[0].pid, af.ones(2, dtype="int8"), af.full(2, 2**29).wait()
    af.linalg.svdvals(af.eye(700)).wait()
    before = set(family(pid))
    with pytest.raises(af.DeadlineExceededError), af.CancellationManager(timeout=0.2):
        af.repeat(x, counts)
    until(lambda: before - set(family(pid)), 10)


def test_a_deadline_stops_a_kernel(ctx):
    with pytest.raises(af.DeadlineExceededError), af.CancellationManager(timeout=0.2):
        af.sum(_endless(10**7, 10**5)).item()
    assert until_idle(ctx.workers[0].pid) < 1


def test_cancelling_one_context_leaves_anothers_kernel_in_its_helper_running(ctx, daemons):
    matrix = np.random.default_rng(0).random((900, 900))
    spared = af.linalg.svdvals(af.asarray(matrix))
    with af.connect(ctx.address):
        with af.CancellationManager() as manager:
            doomed = af.linalg.svdvals(_random(3500, 3500))
        until_busy(ctx.workers[0].pid, 0.1)
        manager.cancel()
        with pytest.raises(af.CancelledError):
            doomed.wait()
    np.testing.assert_allclose(spared.numpy(), np.linalg.svdvals(matrix), atol=1e-9)


def test_a_killed_kernel_helper_fails_one_op_and_is_replaced(daemons):
    ctx = daemons.connect()
    pid, x = ctx.workers[0].pid, _random(3500, 3500).wait()
    result = af.linalg.svdvals(x)
    helper = until(lambda: [p for p in family(pid)[2:] if p.cpu_times().user > 0.1])[0]
    helper.kill()

    with pytest.raises(af.RemoteError, match="killed by signal 9"):
        result.numpy()
    assert af.linalg.svdvals(af.eye(900))[0].item() == 1


@pytest.mark.parametrize("cancels", [48, pytest.param(200, marks=pytest.mark.slow)])
def test_many_cancelled_kernels_leak_nothing(daemons, cancels):
    ctx = daemons.connect()
    worker, x = psutil.Process(ctx.workers[0].pid), _random(1200, 1200)
    integers = af.astype(x * 9, af.int64)
    kernels = [lambda: af.linalg.svdvals(x), lambda: integers @ integers]

    def cancel_kernels(count):
        for index in range(count):
            ctx.sync()
            with af.CancellationManager(timeout=0.01 + 0.002 * (index % 8)):
                try:
                    kernels[index % 2]().wait()
                except af.DeadlineExceededError:
                    continue
            pytest.fail("the kernel ran to its end")

    def held():
        return np.array([worker.num_threads(), worker.num_fds()])

    af.linalg.svdvals(x[:800, :800]).wait()
    cancel_kernels(10)
    before, resident = held(), worker.memory_info().rss
    cancel_kernels(cancels)
    until(lambda: (held() <= before + np.array([2, 4])).all())
    # The worker, its fork server and the helper that stands by.
    until(lambda: len(family(worker.pid)) == 3)
    until(lambda: worker.memory_info().rss < resident + 50e6)
    assert ctx.stats().live_tensors == 2


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_cancel_stops_a_transfer_on_both_ends(ctx, shared_memory):
    with af.connect(ctx.address, shared_memory=shared_memory) as own:
        huge = af.zeros(2**28).wait()
        with af.CancellationManager(timeout=0.05):
            copied = huge.to_device(own.devices[1])
        with pytest.raises(af.DeadlineExceededError):
            copied.wait()
        with pytest.raises(af.DeadlineExceededError), af.CancellationManager(timeout=0.05):
            huge.numpy()
        with pytest.raises(af.DeadlineExceededError), af.CancellationManager(timeout=0.05):
            af.asarray(np.zeros(2**28)).wait()
        assert own.stats().live_bytes == huge.nbytes
        assert huge[:2].to_device(own.devices[1]).tolist() == [0, 0]


def test_fail_fast_stops_a_kernel_on_another_worker(ctx):
    with af.CancellationManager(fail_fast=True) as manager:
        with af.device(ctx.devices[1]):
            endless = af.sum(_endless(10**7, 10**5))
        af.arange(3)[af.asarray([7])]

    with pytest.raises(af.CancelledError, match="IndexError"):
        endless.wait()
    assert isinstance(manager.reason.__cause__, IndexError)
    assert until_idle(ctx.workers[1].pid) < 1


@pytest.mark.script
def test_a_deadline_holds_while_the_client_is_suspended(ctx, daemons):
    client = daemons.script(
        """
        import sys
        import afield as af

        ctx = af.connect()
        with af.CancellationManager(timeout=2):
            endless = af.sum(af.broadcast_to(af.ones(10**5), (10**7, 10**5)))
        print("worker", ctx.workers[0].pid)
        input()
        try:
            endless.wait()
        except af.DeadlineExceededError:
            print("expired")
        """
    )
    pid = int(client.expect(r"worker (\d+)")[1])
    until_busy(pid, 0.1)
    psutil.Process(client.pid).suspend()
    until_idle(pid)
    psutil.Process(client.pid).resume()
    client.tell()
    client.expect("expired")


def test_a_blocking_call_is_cancelled(ctx, tmp_path):
    @af.py_function(shape=(), dtype="int64")
    def block(marker):
        marker.touch()
        time.sleep(1000)

    with af.CancellationManager() as manager:
        block(tmp_path / "started")
    until((tmp_path / "started").exists)
    manager.cancel()
    assert af.py_function(lambda: 7)().item() == 7
