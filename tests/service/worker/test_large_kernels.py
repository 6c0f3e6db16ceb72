"""With the thresholds turned down, small arrays take the ways that large ones do."""

import json
import time

import numpy as np
import pytest

import afield as af
from afield._runtime import open_contexts
from differential.programs import run_program


@pytest.fixture(scope="module")
def tiny_steps_context():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AFIELD_FUSE_ABOVE", "24")
        patch.setenv("AFIELD_KERNEL_STEP", "0.2us")
        context = af.connect(workers=2, threads=2)
    with context:
        yield context


@pytest.fixture
def tiny(tiny_steps_context):
    assert open_contexts.in_force() is tiny_steps_context
    return tiny_steps_context


def layouts(*shape, dtype="float64"):
    values = np.random.default_rng(0).integers(-4, 9, shape) + 0.25 * (
        dtype not in ("int8", "bool")
    )
    values = (values * (1 + 0.5j) if dtype == "complex128" else values).astype(dtype)
    shuffled = np.moveaxis(np.ascontiguousarray(np.moveaxis(values, 0, -1)), -1, 0)
    return [values, np.asfortranarray(values), shuffled]


def assert_same(tensor, expected):
    expected, got = np.asarray(expected), tensor.numpy()
    tolerance = 2e-2 if expected.dtype == np.float16 else 1e-5
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance, strict=True)
    assert (got.flags.c_contiguous, got.flags.f_contiguous) == (
        expected.flags.c_contiguous,
        expected.flags.f_contiguous,
    )


@pytest.mark.parametrize("seed", range(25))
def test_a_random_program_matches_numpy_with_fusion_and_splitting_forced_on(tiny, seed):
    run_program(tiny, 1000 + seed)


@pytest.mark.parametrize("dtype", ["float64", "float16", "int8", "bool", "complex128"])
@pytest.mark.parametrize(
    "name", ["sum", "max", "min", "all", "any", "count_nonzero", "mean", "var", "std", "argmax"]
)
def test_a_reduction_in_blocks_matches_numpy(tiny, name, dtype):
    for values in layouts(7, 9, 11, dtype=dtype):
        x = af.asarray(values)
        for axis in (None, 0, 1, -1, (0, 2))[: 4 if name == "argmax" else 5]:
            keepdims = axis == 1
            expected = getattr(np, name)(values, axis=axis, keepdims=keepdims)
            assert_same(getattr(af, name)(x, axis=axis, keepdims=keepdims), expected)


@pytest.mark.parametrize("name", ["argmax", "argmin", "max", "min"])
def test_the_first_nan_wins_across_blocks(tiny, name):
    values = np.arange(300.0)
    values[[100, 250]] = np.nan
    assert_same(getattr(af, name)(af.asarray(values)), getattr(np, name)(values))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "bool", "complex128"])
@pytest.mark.parametrize(
    "shapes",
    [
        ((37, 41), (41, 29)),
        ((900,), (900,)),
        ((60,), (3, 60, 20)),
        ((2, 30, 50), (50,)),
        ((4, 1, 13, 17), (3, 17, 19)),
        ((300, 2, 2), (2, 2)),
    ],
)
def test_a_product_in_tiles_matches_numpy(tiny, shapes, dtype):
    for a, b in zip(*(layouts(*shape, dtype=dtype) for shape in shapes), strict=True):
        assert_same(af.asarray(a) @ af.asarray(b), a @ b)


def test_a_matrix_times_its_transpose_is_exactly_symmetric(tiny):
    values = np.random.default_rng(0).normal(size=(70, 53))
    x = af.asarray(values)
    for product, expected in ((x @ x.T, values @ values.T), (x.T @ x, values.T @ values)):
        assert_same(product, expected)
        assert af.all(product == product.T)


def test_fused_ops_give_the_bits_of_unfused_ones(tiny):
    def program(xp, a, b, row):
        t = a * b
        kept = t + row
        t = xp.where(kept > 1, kept, -t)
        t *= 0.3
        t = xp.astype(t, xp.float32) / 7
        return kept, xp.sqrt(xp.abs(t)) + t

    for a in layouts(6, 5, 4):
        for b in layouts(6, 5, 4):
            arrays = a, b, np.arange(4)
            results = program(af, *map(af.asarray, arrays))
            for got, expected in zip(results, program(np, *arrays), strict=True):
                assert_same(got, expected)
                assert got.numpy().tobytes() == expected.tobytes()


def test_the_last_block_of_any_length_gives_numpys_bits(tiny):
    def program(a, b):
        t = a * b
        t = t * b
        t *= a
        return t * t

    rng = np.random.default_rng(0)
    for length in range(20, 200):
        a, b = rng.normal(size=(2, 2 * length)).view(np.complex128)
        got = program(af.asarray(a), af.asarray(b))
        assert got.numpy().tobytes() == program(a, b).tobytes()


def test_a_failure_in_a_fused_chain_names_its_own_line_and_spares_the_rest(tiny):
    x = af.arange(100)
    before = x + 1
    failed = before ** (before - 50)
    after, independent = failed * 2, before * 2
    line = test_a_failure_in_a_fused_chain_names_its_own_line_and_spares_the_rest.__code__
    with pytest.raises(ValueError, match=rf"(?s)op pow.*py:{line.co_firstlineno + 3} "):
        after.numpy()
    assert independent[-1].item() == 200


def test_a_write_between_elementwise_ops_is_seen_only_by_the_later_ones(tiny):
    x = af.arange(100.0)
    before = x * 2
    x[1:] += x[:-1]
    assert_same(before + x, np.arange(100.0) * 2 + np.maximum(2 * np.arange(100.0) - 1, 0))


def test_a_fused_chain_builds_no_temporary(tmp_path):
    go = tmp_path / "go"

    @af.py_function(shape=[], dtype=[])
    def hold_the_worker():
        while not go.exists():
            time.sleep(0.001)

    with af.connect(memory_limit="100MiB"):
        x = af.ones(5 * 2**20)
        hold_the_worker()
        # Unfused, x and three temporaries of 40 MiB would be alive at once.
        total = af.sum((x + 1) * (x + 2) + (x + 3) * (x + 4))
        with pytest.raises(TimeoutError):
            total.wait(0.1)
        go.touch()
        assert total.item() == 26 * x.size


def kernels_run_by(function, x, tmp_path):
    """Their names, in order. A traced function's ops reach the worker all at once."""
    with af.profile(tmp_path / "trace.json"):
        af.function(function)(x)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel"]
    return [event["name"] for event in sorted(kernels, key=lambda event: event["ts"])]


@pytest.mark.parametrize("name", ["sum", "mean", "max", "any", "count_nonzero"])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_reduction_of_a_temporary_has_the_bits_of_one_of_a_kept_result(tiny, name, axis):
    values = np.random.default_rng(0).normal(size=(37, 29))
    for x in map(af.asarray, (values, values.astype("f4"), values.T)):
        kept = (x * 3 - x[:1]).wait()
        fused = getattr(af, name)(x * 3 - x[:1], axis=axis)
        np.testing.assert_array_equal(fused, getattr(af, name)(kept, axis=axis), strict=True)


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "ihfft"])
def test_a_transform_in_blocks_gives_numpys_bits_and_order(ctx, name):
    values = np.random.default_rng(0).normal(size=(1001, 2048)).astype("f4")
    for x, options in ((values, {"n": 2400}), (values.T, {"axis": 0, "norm": "ortho"})):
        expected = getattr(np.fft, name)(x, **options)
        actual = getattr(af.fft, name)(af.asarray(x), **options).numpy()
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert actual.strides == expected.strides


def test_taking_views_between_the_ops_does_not_end_a_chain(ctx, tmp_path):
    def smooth(x):
        return x[2:] * 0.25 + x[1:-1] * 0.5 + x[:-2] * 0.25

    values = np.random.default_rng(0).random(2**20)
    x = af.asarray(values)
    assert "5 fused ops" in kernels_run_by(smooth, x, tmp_path)
    np.testing.assert_array_equal(smooth(x).numpy(), smooth(values))


def test_a_stream_of_small_ops_does_not_hold_a_chain_back_to_its_end(ctx, tmp_path):
    def large_then_small(x):
        small, large = x[0], af.negative(x)
        for _ in range(1000):
            small = small + 1
        return small, large

    assert kernels_run_by(large_then_small, af.ones(2**20), tmp_path).index("negative") < 500


def test_fused_rounding_gives_numpys_memory_order(tiny):
    for values in layouts(7, 9, 11):
        x = af.asarray(values)
        assert_same(af.round(x, 1), np.round(values, 1))
        assert_same(af.round(x[1:], 1), np.round(values[1:], 1))
        assert_same(af.round(x * 3, 1), np.round(values * 3, 1))


def test_the_number_of_threads_changes_no_bit_of_a_reduction():
    values, found = np.random.default_rng(0).normal(size=(2**20, 4)), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AFIELD_KERNEL_STEP", "10us")
        patch.setenv("AFIELD_FUSE_ABOVE", "8KiB")
        for threads in (1, 4):
            with af.connect(threads=threads):
                x = af.asarray(values)
                found.append([af.sum(x).tolist(), af.var(x, axis=0).tolist()])
    assert found[0] == found[1]
    assert found[0][0] == pytest.approx(values.sum(), rel=1e-10)


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_kernel_in_a_helper_gives_numpys_values_and_order(ctx, order):
    values = np.random.default_rng(0).random((3000, 1500)).copy(order)
    x = af.asarray(values)
    first, second = af.sort(x, axis=0), af.sort(-x, axis=0)
    assert_same(first, np.sort(values, axis=0))
    assert_same(second, np.sort(-values, axis=0))
    assert_same(af.fft.fft(x[:2000]), np.fft.fft(values[:2000]))
    first[0] = 7
    assert first[0, 0].item() == 7


def test_large_fills_and_assignments_match_numpy(tiny):
    for values in layouts(7, 9, 11):
        x = af.asarray(values)
        assert_same(af.full_like(x, 3.5, dtype="int8"), np.full_like(values, 3.5, "int8"))
        assert_same(af.full((9, 4, 11), x[0, 0]), np.full((9, 4, 11), values[0, 0]))
        x[::2, :, 1:] = x[1, :, 0:1] * 2
        values[::2, :, 1:] = values[1, :, 0:1] * 2
        assert_same(x, values)


def test_a_zero_in_a_product_outweighs_a_later_overflow(tiny):
    assert af.prod(af.arange(1000.0) * 1e30).item() == 0


def test_a_single_precision_sum_in_blocks_keeps_its_digits(tiny):
    values = np.full(10**5, 0.1, np.float32)
    assert af.sum(af.asarray(values)).item() == pytest.approx(values.sum(), rel=1e-6)


def test_leading_nans_do_not_fail_nanargmax(tiny):
    values = np.random.default_rng(0).random((50, 8))
    values[:, :2] = np.nan
    assert_same(af.nanargmax(af.asarray(values), axis=1), np.nanargmax(values, axis=1))


def test_a_reshape_that_copies_and_an_overlapping_write_match_numpy(tiny):
    for values in layouts(7, 9, 11):
        x = af.asarray(values)
        assert_same(af.reshape(x[:, 1:], (8, -1)), values[:, 1:].reshape(8, -1))
        for order in "CFK":
            assert_same(x.ravel(order), values.ravel(order))
        for each in (x, values):
            each += each[::-1]
            each[1:] = each[:-1, ::-1]
        assert_same(x, values)


def test_assignment_through_arrays_in_blocks_matches_numpy(tiny):
    rng = np.random.default_rng(0)
    rows, columns, mask = rng.integers(-7, 7, 40), rng.integers(0, 9, 40), rng.random((7, 9)) < 0.5
    everywhere = np.asfortranarray(rng.random((7, 9, 11)) < 0.5)
    for values in layouts(7, 9, 11):
        x = af.asarray(values)
        for key, value in [
            (rows, rng.random((40, 9, 11))),
            ((rows[:5, None], columns), rng.random((40, 1))),
            ((rows[:3], ...), 2.5),
            (mask, -1),
            (mask, rng.random((mask.sum(), 11))),
            (mask, rng.random((mask.sum(), 1))),
            (mask, rng.random((1, 11))),
            (mask, rng.random(11)),
            (mask, rng.random((1, mask.sum(), 11))),
            (everywhere, rng.random(everywhere.sum())),
            (everywhere, rng.random(1)),
            ((slice(None), columns), rng.random((40, 11))),
            (rows[:7], x),
        ]:
            values[key] = values.copy() if value is x else value
            x[key] = value
            assert_same(x, values)


@pytest.mark.parametrize("count", [49, 51])
def test_a_mask_refuses_too_few_values_and_too_many(tiny, count):
    x = af.zeros(100)
    x[af.arange(100) % 2 == 0] = af.ones(count)
    with pytest.raises(ValueError, match=f"cannot assign {count} input values to the 50"):
        x.numpy()


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_large_concat_matches_numpy(tiny, axis):
    for values in layouts(7, 9, 11):
        parts = [values, np.take(values, [], axis), values.astype("int8", order="K")]
        assert_same(af.concat(list(map(af.asarray, parts)), axis=axis), np.concat(parts, axis))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_large_stack_matches_numpy(tiny, axis):
    for values in layouts(7, 9, 11):
        parts = [values, values.astype("int8", order="K")]
        assert_same(af.stack(list(map(af.asarray, parts)), axis=axis), np.stack(parts, axis))


@pytest.mark.parametrize("dtype", ["bool", "float32", "complex128"])
def test_a_large_eye_matches_numpy(tiny, dtype):
    for shape in [(20, 20), (70, 3), (3, 70), (1, 200), (200, 1)]:
        for k in (0, 2, -2, 500, -500):
            assert_same(af.eye(*shape, k=k, dtype=dtype), np.eye(*shape, k=k, dtype=dtype))
