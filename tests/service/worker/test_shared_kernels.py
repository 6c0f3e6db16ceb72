"""Histograms, masks and reductions of rows are shared out among threads, and give NumPy's bits."""

import threading

import numpy as np
import pytest

import afield as af
from afield_service.worker.ops.crew import Crew
from daemons import until


def assert_identical(tensor, expected):
    np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "int64", "int8"])
@pytest.mark.parametrize("bounds", [None, (-20, 35.5), (3, 3)])
def test_a_large_histogram_matches_numpy(ctx, dtype, bounds):
    rng = np.random.default_rng(0)
    values = (30 * rng.normal(size=(401, 500))).astype(dtype)
    noise = rng.normal(size=values.shape)
    for weights in (None, noise, noise.astype("float32"), noise * 1j, noise.astype("int8")):
        for density in (False, True):
            with np.errstate(all="ignore"):
                expected = np.histogram(values, 37, bounds, density, weights)
            got = af.histogram(af.asarray(values), 37, bounds, density, weights)
            for tensor, array in zip(got, expected, strict=True):
                assert_identical(tensor, array)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("seed", range(20))
def test_values_at_and_beside_the_edges_fall_into_numpys_bins(ctx, dtype, seed):
    rng = np.random.default_rng(seed)
    scale, bins = 10.0 ** rng.integers(-30, 30), int(2 ** rng.uniform(0, 12))
    first = scale * rng.normal() * 10 ** rng.uniform(-2, 2)
    kind = [float, np.float32, np.float64][seed % 3]
    bounds = kind(first), kind(first + scale * rng.uniform(1, 9))
    values = rng.uniform(first - scale, bounds[1] + scale, 150_000).astype(dtype)
    edges = np.histogram_bin_edges(values, bins, bounds)
    odd = [
        edges,
        np.nextafter(edges, np.inf),
        np.nextafter(edges, -np.inf),
        [np.nan, np.inf, -np.inf],
    ]
    odd = np.concat(odd)
    values[rng.choice(values.size, odd.size, replace=False)] = odd
    for weights in (None, rng.normal(size=values.size)):
        counts, _ = af.histogram(values, bins, bounds, weights=weights)
        assert_identical(counts, np.histogram(values, bins, bounds, weights=weights)[0])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64"])
def test_the_bounds_of_a_histogram_have_their_say_in_its_edges(ctx, dtype):
    values = (30 * np.random.default_rng(0).normal(size=500)).astype(dtype)
    x = af.asarray(values)
    pairs = [((values.min(), values.max()), (x.min(), x.max()))]
    for kind in (int, np.int8, np.int16, np.int32, np.int64, np.float32, np.array):
        pairs += [[(kind(-7), kind(50))] * 2, [(kind(0), kind(0))] * 2]
    for local, remote in pairs:
        for pair in zip(af.histogram(x, 37, remote), np.histogram(values, 37, local), strict=True):
            assert_identical(*pair)


def test_whether_a_histogram_has_too_many_bins_depends_on_the_datas_range(ctx):
    values = (np.random.default_rng(0).random(1000) * 100).astype("float16")
    assert_identical(af.histogram(af.asarray(values), 1100)[0], np.histogram(values, 1100)[0])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_histogram_finds_no_range_for_values_that_are_not_finite(ctx, bad):
    values = np.arange(200_000.0)
    values[150_000] = bad
    with pytest.raises(ValueError, match="autodetected range"):
        af.histogram(af.asarray(values))
    assert_identical(af.histogram(values, 5, (0, 10**6))[0], np.histogram(values, 5, (0, 10**6))[0])


def test_a_histogram_with_a_range_waits_for_nothing_and_still_raises_at_the_call(ctx):
    x = af.arange(10.0)
    before = ctx.stats().reads
    counts, edges = af.histogram(x, 4, (0, 8))
    assert (counts.shape, edges.shape, ctx.stats().reads) == ((4,), (5,), before)
    af.histogram(x, 4)
    assert ctx.stats().reads == before + 1
    for bins, bounds, weights in [(0, (0, 1), None), (4, (1, 0), None), (4, (0, 1), x[1:])]:
        with pytest.raises(ValueError):
            af.histogram(x, bins, bounds, weights=weights)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 1])
@pytest.mark.parametrize("shape", [(1_100_001,), (901, 800), (3, 200_000)])
def test_reads_and_writes_through_a_large_mask_match_numpy(ctx, shape, share):
    rng = np.random.default_rng(0)
    for order in "CF":
        values, picks = rng.random(shape).copy(order), rng.random(shape) < share
        x, mask = af.asarray(values), af.asarray(picks)
        assert_identical(x[mask], values[picks])
        for a, m in ((values, picks), (x, mask)):
            a[m] = a[m] * 2 + a[::-1][m]
            a[~m] = -1
        assert_identical(x, values)


@pytest.mark.parametrize("name", ["sum", "mean", "var", "max", "argmin", "prod", "nansum"])
@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128"])
def test_a_reduction_of_many_rows_gives_numpys_bits(ctx, name, dtype):
    rng = np.random.default_rng(0)
    for shape, axis in [((70_001, 16), 1), ((5, 220_000), -1), ((301, 40, 90), (1, 2))]:
        values = rng.uniform(0.999, 1.001, shape).astype(dtype)
        axis, keepdims = -1 if name == "argmin" else axis, len(shape) == 3
        expected = getattr(np, name)(values, axis=axis, keepdims=keepdims)
        assert_identical(
            getattr(af, name)(af.asarray(values), axis=axis, keepdims=keepdims), expected
        )


def test_a_crew_does_each_part_once_on_several_threads():
    done, both_began = [], threading.Barrier(2, timeout=30)

    def work(parts):
        both_began.wait()
        done.extend(parts)

    Crew().share(range(3000), work, 2)
    assert sorted(done) == list(range(3000))


def test_a_helpers_error_stops_the_work_and_reaches_the_caller():
    caller, done, failing = threading.get_ident(), [], threading.Event()

    def work(parts):
        if threading.get_ident() != caller:
            failing.set()
            raise KeyError("in a helper")
        assert failing.wait(30)
        done.extend(parts)

    with pytest.raises(KeyError, match="in a helper"):
        Crew().share(range(10**9), work, 2)
    assert len(done) < 10**4


def test_idle_helpers_end_and_others_take_their_place():
    crew, helpers = Crew(), []

    def work(parts):
        helpers.append(threading.get_native_id())
        both_began.wait()
        list(parts)

    for _ in range(2):
        both_began = threading.Barrier(2, timeout=30)
        crew.share(range(2), work, 2)
        until(lambda: not crew._helpers)
    assert len(set(helpers)) == 3
