"""What is dropped is freed."""

import gc
import os

import numpy as np
import psutil
import pytest

import afield as af
from afield._runtime.cancel_scope import CancelScope
from daemons import status, until
from scenes import failing

MB = 10**6


@pytest.fixture
def processes(cluster):
    pids = [os.getpid(), cluster.pid, *(w["pid"] for w in status(cluster.address)["workers"])]
    return [psutil.Process(pid) for pid in pids]


def growth(processes, before=None):
    now = [process.memory_info().rss for process in processes]
    return [after - start for after, start in zip(now, before or [0] * len(now), strict=True)]


def test_shared_storage_counts_once_and_lives_until_its_last_view_is_dropped(client):
    x = af.zeros(1000)
    view, failed = x[:1], failing()
    with pytest.raises(IndexError):
        failed.wait()
    assert (client.stats().live_tensors, client.stats().live_bytes) == (3, 8000)
    del x, failed
    gc.collect()
    assert (client.stats().live_tensors, client.stats().live_bytes) == (1, 8000)
    del view
    assert (client.stats().live_tensors, client.stats().live_bytes) == (0, 0)


def test_an_idle_client_still_sends_its_releases(cluster, client):
    def live_tensors():
        contexts = status(cluster.address)["contexts"]
        return next(c["live_tensors"] for c in contexts if int(c["id"], 16) == client.id)

    x = af.ones(3).wait()
    assert live_tensors() == 1
    del x
    until(lambda: live_tensors() == 0)


def test_dropped_tensors_that_lie_under_a_live_one_leave_the_heap():
    with af.connect(shared_memory=False) as context:
        worker = psutil.Process(context.workers[0].pid)
        x = af.asarray(np.ones(2 * MB, np.uint8))
        held = [(x + 1).wait() for _ in range(150)]
        while_held = worker.memory_info().rss
        del held[:-1]
        until(lambda: worker.memory_info().rss < while_held - 270 * MB, 15)


def test_a_closed_context_frees_its_memory(client):
    worker = psutil.Process(client.workers[0].pid)
    held = [af.ones(10_000) for _ in range(2000)]
    held.append(af.ones(40 * MB).wait())
    while_open = worker.memory_info().rss
    client.close()
    until(lambda: worker.memory_info().rss < while_open - 300 * MB)


@pytest.mark.parametrize(
    "step",
    [lambda x, n: x + 1, lambda x, n: x + (n + 0.5), lambda x, n: af.full(2, n + 0.5)],
    ids=["same op", "new scalar", "new attribute"],
)
@pytest.mark.parametrize("ops", [20_000, pytest.param(10**6, marks=pytest.mark.slow)])
@pytest.mark.timeout(600)
def test_a_long_loop_leaves_no_tensor_and_grows_no_process(client, processes, step, ops):
    x = af.zeros(2)
    before, rss = client.stats(), growth(processes)
    for n in range(ops):
        x = step(x, n)
    after = client.stats()
    assert (after.live_tensors, after.ops) == (before.live_tensors, before.ops + ops)
    assert max(growth(processes, rss)) < 50 * MB


def test_ten_thousand_managers_leak_nothing(client, processes):
    def churn(count):
        for n in range(count):
            with af.CancellationManager(timeout=3600 if n % 3 else None) as manager:
                manager.register_callback(lambda reason: None)
                x + 1
            if n % 2:
                manager.cancel("r" * 2000)
        client.sync()

    def managers():
        gc.collect()
        return sum(type(each) is CancelScope for each in gc.get_objects())

    x = af.zeros(1)
    churn(2000)
    rss, known = growth(processes), managers()
    threads, descriptors = zip(*[(p.num_threads(), p.num_fds()) for p in processes], strict=True)
    churn(10_000)
    until(lambda: client.stats().live_tensors == 1 and managers() <= known)
    # A worker that kept the managers would hold 10 MB in their reasons alone. What a burst of
    # cancels has freed stays resident until the worker next trims its heap.
    until(lambda: max(growth(processes, rss)[1:]) < 10 * MB)
    assert sum(p.num_threads() for p in processes) < sum(threads) + 20
    assert sum(p.num_fds() for p in processes) < sum(descriptors) + 20
