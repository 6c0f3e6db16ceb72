"""No data moves without showing in `ctx.stats()`."""

import dataclasses
import gc
import pickle

import numpy as np
import pytest

import afield as af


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


@pytest.mark.parametrize("download", [np.asarray, np.from_dlpack, np.cbrt, pickle.dumps])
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
