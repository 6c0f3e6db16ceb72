"""No data moves, and no call waits for a worker, without showing in `ctx.stats()`."""

import asyncio
import dataclasses
import gc
import pickle

import numpy as np
import pytest

import afield as af
from scenes import failing


def changes(ctx, action):
    gc.collect()
    before = dataclasses.asdict(ctx.stats())
    kept = action()
    after = dataclasses.asdict(ctx.stats())
    del kept
    return {name: after[name] - before[name] for name in before if after[name] != before[name]}


def test_stats_count_uploads_ops_views_copies_and_reads(ctx):
    x = af.zeros(100)
    one_more = {"live_tensors": 1, "live_bytes": 800}
    assert changes(ctx, lambda: af.asarray(np.ones(100))) == {**one_more, "bytes_sent": 800}
    assert changes(ctx, lambda: x + 1) == {**one_more, "ops": 1}
    assert changes(ctx, lambda: x[::2]) == {"live_tensors": 1, "ops": 1}
    assert changes(ctx, lambda: x.to_device(ctx.devices[1])) == {**one_more, "bytes_copied": 800}
    assert changes(ctx, x.numpy) == {"reads": 1, "bytes_received": 800}
    assert changes(ctx, lambda: (x.shape, x.dtype, x.size, len(x))) == {}


async def awaited(x):
    await x


def wait_for_two_workers(ctx):
    with af.CancellationManager() as manager:
        for device in ctx.devices:
            af.ones(1, device=device)
    manager.wait()


def read_a_failure():
    with pytest.raises(IndexError):
        failing().numpy()


WAITS = {
    "a mask": lambda ctx, x: x[x > 0],
    "nonzero": lambda ctx, x: af.nonzero(x[0]),
    "several shapes": lambda ctx, x: af.unique_all(x),
    "a checked op": lambda ctx, x: af.linalg.inv(x),
    "wait": lambda ctx, x: x.wait(),
    "await": lambda ctx, x: asyncio.run(awaited(x)),
    "sync": lambda ctx, x: ctx.sync(),
    "a manager's wait": lambda ctx, x: wait_for_two_workers(ctx),
    "a read that fails": lambda ctx, x: read_a_failure(),
}


@pytest.mark.parametrize("name", WAITS)
def test_each_wait_counts_as_one_read_though_no_values_move(ctx, name):
    x, _ = (af.eye(2, device=device) for device in ctx.devices)
    changed = changes(ctx, lambda: [WAITS[name](ctx, x) for _ in range(5)])
    assert changed["reads"] == 5 and "bytes_received" not in changed


def test_fifty_steps_with_masks_and_a_result_are_fifty_one_reads(ctx):
    def run():
        x, total = af.arange(100), 0
        for step in range(50):
            total = total + x[x < step].sum()
        return int(total)

    assert changes(ctx, run)["reads"] == 51


def test_work_that_nothing_waits_for_is_no_read(ctx):
    def run():
        with af.CancellationManager():
            x = af.zeros(3)
            for _ in range(10_000):
                x = x + 1
        return af.py_function(abs, shape=(3,), dtype="float64")(x.to_device(ctx.devices[1]))

    assert "reads" not in changes(ctx, run)


@pytest.mark.parametrize("download", [np.asarray, np.from_dlpack, np.emath.sqrt, pickle.dumps])
def test_an_implicit_download_is_refused_only_inside_forbid_downloads(ctx, download):
    x = af.zeros(100)
    reads = ctx.stats().reads
    with af.forbid_downloads(), pytest.raises(af.DownloadForbiddenError, match=r"\(100,\)"):
        download(x)
    assert ctx.stats().reads == reads
    download(x)
    assert ctx.stats().reads == reads + 1


def test_reads_by_name_are_allowed_inside_forbid_downloads(ctx):
    x = af.ones(1)
    with af.forbid_downloads():
        assert x.numpy()[0] == x.item() == x.tolist()[0] == float(x[0]) == 1
