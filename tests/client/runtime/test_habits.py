"""Costly habits are named once, at the user's line, and innocent programs are not."""

import concurrent.futures
import statistics
import sys
import warnings
import weakref

import numpy as np
import pytest

import afield as af
from afield._runtime import habits
from proxy import Proxy

MiB = 2**20


@pytest.fixture(autouse=True)
def named():
    habits._named.clear()
    habits._tallies.__init__()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", af.PerformanceWarning)
        yield caught


@pytest.fixture
def few_reads(monkeypatch):
    monkeypatch.setattr(habits, "_MANY_READS", 100)
    monkeypatch.setattr(habits, "_LONG_S", 0.05)


def until(condition, step):
    """On a loaded machine, a line may be judged several times before it is named."""
    while not condition():
        step()


def place(warning):
    return warning.filename, warning.lineno


def line_of(function):
    return __file__, function.__code__.co_firstlineno


def test_a_tight_loop_of_reads_is_named_once_with_its_count(ctx, named):
    x = af.arange(3.0)
    until(lambda: named, step := lambda: float(x[1] + 1))
    for _ in range(2500):
        step()
    assert [place(each) for each in named] == [line_of(step)]
    assert " reads, " in str(named[0].message) and ".numpy()" in str(named[0].message)


def test_each_line_of_a_loop_that_reads_on_several_is_named(ctx, named, few_reads):
    x = af.ones(())
    while len(named) < 3:
        float(x)
        bool(x < 2)
        x.item()
    assert len(set(map(place, named))) == 3


def test_some_tens_of_reads_from_a_far_worker_are_named(daemons, named):
    address = daemons.up().address
    with (
        Proxy(address, delay_s=0.02) as proxy,
        af.connect(proxy.address, shared_memory=False),
    ):
        x = af.ones(())
        until(lambda: named, lambda: bool(x < 2))
    assert 20 <= int(str(named[0].message).split("about ")[1].split()[0]) <= 25


def test_reads_that_wait_for_a_busy_worker_are_not_named(ctx, named, few_reads):
    w = af.ones((700, 700))
    for _ in range(45):
        loss = (w @ w).sum()
        float(loss)
        float(loss + 1)
    assert not named


def test_explicit_reads_are_not_named(ctx, named, few_reads):
    x = af.ones(())
    for _ in range(500):
        x.numpy()
        x.wait()
    af.ones(4 * MiB).numpy()
    assert not named


def test_a_large_implicit_download_is_named_at_the_line_that_called_the_library(ctx, named):
    np.asarray(af.ones(MiB))
    assert not named
    x = af.ones(3 * MiB)
    for _ in range(2):
        (in_numpy := lambda: np.ma.asarray(x))()
    (in_python := lambda: statistics.median(map(np.asarray, [x])))()
    assert list(map(place, named)) == [line_of(in_numpy), line_of(in_python)]
    assert "24 MiB" in str(named[0].message)


@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w[::-1]])
def test_an_array_that_is_uploaded_again_and_again_is_named_and_not_kept(ctx, named, view):
    x, w = af.ones(1024, dtype="float32"), np.ones((1024, 1024), "float32")
    for _ in range(40):
        x @ view(w)
    assert list(map(place, named)) == [(__file__, sys._getframe().f_lineno - 1)]
    assert "17 times, and sent 64 MiB" in str(named[0].message)
    reference = weakref.ref(w)
    del w
    assert reference() is None


def test_the_layers_of_a_model_are_named_by_its_third_token(ctx, named):
    x, layers = af.ones(512), np.random.default_rng(0).random((20, 512, 512))
    for _ in range(3):
        for w in layers:
            x @ w
    assert len(named) == 1


def test_uploads_of_other_data_are_not_named(ctx, named):
    buffer, rows = np.zeros(MiB // 2), np.zeros((40, MiB // 2))
    for step in range(40):
        buffer[1] = step
        af.asarray(buffer)
        af.asarray(np.ones(MiB // 2))
        af.asarray(rows[step])
    assert not named


def test_an_array_can_be_resized_after_an_upload(ctx):
    w = np.ones(MiB)
    af.asarray(w)
    w.resize(3)


def test_the_tallies_stay_bounded(ctx, monkeypatch):
    monkeypatch.setattr(habits, "_MOST_ARRAYS", 4)
    for step in range(10):
        af.asarray(np.full(MiB // 4, step))
    assert 0 < len(habits._tallies.uploads) <= 4


def test_threads_on_one_line_get_one_warning(ctx, named):
    x = af.ones(2 * MiB)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: np.asarray(x).size, range(8)))
    assert len(named) == 1


def test_as_an_error_it_is_raised_once_and_the_context_goes_on(ctx, few_reads):
    warnings.simplefilter("error")
    x, w, large = af.ones(()), np.ones(MiB), af.ones(2 * MiB)
    for step in (
        lambda: str(x),
        lambda: x + w,
        lambda: np.asarray(large),
    ):
        with pytest.raises(af.PerformanceWarning):
            until(lambda: False, step)
        step()
    ctx.sync()
    assert x.item() == 1
