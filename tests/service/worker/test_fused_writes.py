"""Chains that end in a write, on a few blocks, give NumPy's bits and keep every promise."""

import asyncio
import contextlib
import operator
import time

import numpy as np
import pytest

import afield as af
import usage
from contexts import out_of_sight
from daemons import until
from differential.draws import chance, integer, pick
from differential.programs import run_program
from rig import frozen
from scenes import failing, minutes_of_work

DTYPES = ["float64", "float64", "float32", "float16", "int64", "uint8", "complex128"]
# Each is cut into several blocks, and the last has rows that are longer than one.
SHAPES = [(150_000,), (410, 330), (3000, 50), (90, 40, 40), (2, 70_000)]


def assert_identical(tensor, expected):
    got = tensor.numpy()
    np.testing.assert_array_equal(got, expected, strict=True)
    if expected.base is None:
        assert (got.flags.c_contiguous, got.flags.f_contiguous) == (
            expected.flags.c_contiguous,
            expected.flags.f_contiguous,
        )


def grid(rng, shape, dtype):
    values = rng.uniform(1, 9, shape)
    if dtype == "complex128":
        values = values + 1j * rng.normal(size=shape)
    return values.astype(dtype, order=pick(rng, "CCF"))


def window(rng, shape, margin):
    """The key of a view of `shape`, in an array that is `margin` longer on each axis."""
    starts = [integer(rng, 0, margin) for _ in shape]
    key = [slice(start, start + length) for start, length in zip(starts, shape, strict=True)]
    return tuple(key)


def term(rng, shape, margin):
    """A function of the two grids, which gives a view that broadcasts to `shape`."""
    source, key = integer(rng, 0, 1), window(rng, shape, margin)
    if chance(rng, 0.15):
        axis = integer(rng, 0, len(shape) - 1)
        key = (*key[:axis], slice(1, 2), *key[axis + 1 :])
    elif chance(rng, 0.1):
        key = (1, *key[1:-1], key[-1] if len(key) > 1 else None)
    if chance(rng, 0.1):
        return lambda grids: grids[source][key][::-1]
    return lambda grids: grids[source][key]


def statement(rng, shape, margin):
    first, *terms = (term(rng, shape, margin) for _ in range(integer(rng, 1, 4)))
    joins = [pick(rng, [operator.add, operator.add, operator.sub, operator.mul]) for _ in terms]
    last = pick(
        rng,
        [
            lambda xp, x: x * 3,
            lambda xp, x: x / 4,
            lambda xp, x: x / 4,
            lambda xp, x: x,
            lambda xp, x: xp.sin(x),
            lambda xp, x: xp.where(x.real > 5, x, 1),
            lambda xp, x: xp.abs(x).astype(xp.float32),
        ],
    )
    key, keeps = window(rng, shape, margin), chance(rng, 0.3)
    update = pick(rng, [None, None, operator.iadd, operator.isub, operator.imul])

    def run(xp, grids):
        value = first(grids)
        for join, other in zip(joins, terms, strict=True):
            # With a name for it, NumPy does not reuse the temporary, nor so its memory order.
            operand = other(grids)
            value = join(value, operand)
        value = last(xp, value)
        if not np.can_cast(value.dtype, grids[0].dtype, "same_kind"):
            value = (value.real > 4) * xp.ones((), dtype=grids[0].dtype)
        grids[0][key] = update(grids[0][key], value) if update else value
        return value if keeps else None

    return run


@pytest.mark.parametrize("seed", range(60))
def test_random_stencils_give_numpys_bits(ctx, seed):
    rng = np.random.default_rng(seed)
    shape, margin = SHAPES[seed % len(SHAPES)], pick(rng, [1, 2, 2, 5])
    dtype = pick(rng, DTYPES)
    local = [grid(rng, [n + margin for n in shape], d) for d in (dtype, pick(rng, [dtype, "int8"]))]
    remote = [af.asarray(x) for x in local]
    for _ in range(3):
        statements = [statement(rng, shape, margin) for _ in range(2)]
        with np.errstate(all="ignore"):
            expected = [run(np, local) for run in statements]
        kept = [run(af, remote) for run in statements]
        for got, wanted in zip([*kept, *remote], [*expected, *local], strict=True):
            if wanted is not None:
                assert_identical(got, wanted)


@pytest.mark.parametrize("shift", [1, 3, 700, 40_000, 100_000])
@pytest.mark.parametrize("step", [1, -1])
def test_a_stencil_in_place_reads_only_old_values(ctx, shift, step):
    values = np.random.default_rng(0).random(500_000)
    x = af.asarray(values)
    for u in (values[::step], x[::step]):
        u[shift:-shift] = u[: -2 * shift] - u[2 * shift :] * 0.5
        u[shift:] += u[:-shift] * 2
        u[:-shift] -= u[shift:]
    assert_identical(x, values)


def test_a_write_whose_target_is_its_only_input_gives_numpys_values(ctx):
    values = np.random.default_rng(0).random((500, 500))
    x = af.asarray(values)
    for a in (values, x):
        a[...] = a * a + a
        a[...] = a.T * 2 + a
        a[1:, 1:] -= a[1:, :1] * a[:1, 1:]
        a /= a[0, 0, ...]
    assert_identical(x, values)


def test_one_line_gives_each_dtype_and_order_its_own_result(ctx):
    rng = np.random.default_rng(0)
    for _ in range(40):
        shape = pick(rng, [(300, 500), (500, 300), (150_000, 1), (1, 150_000)])
        a, b = (grid(rng, shape, pick(rng, DTYPES)) for _ in range(2))
        b, scale = pick(rng, [b, b[:1], b[:, :1], b[0]]), pick(rng, [2, 2.5, 1j, np.float32(3)])
        product = a * scale
        assert_identical(af.asarray(a) * scale + af.asarray(b), product + b)


def test_operands_for_which_numpy_has_loops_of_their_own_give_its_bits():
    """Four threads cut five rows so that one is alone, and NumPy would not buffer that one."""
    a = np.random.default_rng(0).random((5, 4000))
    powers = np.array([[2], [-1], [0.5], [2], [-1]])
    with af.connect(threads=4):
        x = af.asarray(a)
        assert_identical(af.acos(x[:, ::-1]), np.acos(a[:, ::-1]))
        assert_identical(x ** af.asarray(powers), a**powers)


ROUNDED_OR_SIGNED = {
    **dict.fromkeys(["maximum", "minimum", "multiply", "divide", "copysign", "atan2", "pow"], 2),
    **dict.fromkeys(["sqrt", "sign", "abs", "square", "exp", "log", "sin", "acos"], 1),
    "clip": 3,
}


@pytest.mark.parametrize("name", ROUNDED_OR_SIGNED)
def test_an_op_in_blocks_gives_numpys_bits_and_zeros_for_any_strides(ctx, name):
    rng = np.random.default_rng(0)
    views = [np.s_[1:, 1:], np.s_[1:, :0:-1], np.s_[1:, :1], np.s_[:1, 1:], np.s_[:0:-1, 1:]]
    for _ in range(12):
        shape, dtype = pick(rng, [(200, 701), (34, 4100), (14_000, 10)]), pick(rng, DTYPES[1:3])
        pool = [0.0, -0.0, 0.5, 2, -1, np.inf, *rng.normal(size=6)]
        arrays = [rng.choice(pool, shape).astype(dtype) for _ in range(ROUNDED_OR_SIGNED[name])]
        keys = [pick(rng, views[:2]), pick(rng, views), pick(rng, views)]
        with np.errstate(all="ignore"):
            expected, got = (
                np.asarray(getattr(xp, name)(*map(operator.getitem, map(xp.asarray, arrays), keys)))
                for xp in (np, af)
            )
        is_number = ~np.isnan(expected)
        assert got[is_number].tobytes() == expected[is_number].tobytes()


@pytest.fixture(scope="module")
def one_thread():
    with af.connect(workers=2, threads=1) as context, out_of_sight(context):
        yield context


@contextlib.contextmanager
def worker_held(folder, devices=(None,)):
    """So that the ops in the block, and their releases, reach the worker before it runs any."""
    go = folder / "go"
    go.unlink(missing_ok=True)

    @af.py_function(shape=(), dtype="int64")
    def hold():
        while not go.exists():
            time.sleep(0.001)
        return 0

    for device in devices:
        with af.device(device):
            hold()
    yield
    with pytest.raises(TimeoutError):
        af.zeros(1).wait(0.1)
    go.touch()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_large_sum_and_a_stencil_build_no_temporary_also_on_pieces(
    tmp_path, monkeypatch, workers
):
    monkeypatch.setenv("AFIELD_KERNEL_STEP", "20ms")
    with af.connect(workers=workers, threads=1, spread=True, memory_limit="120MiB") as context:
        x = af.ones((workers * 5200, 4000), "f4").wait()
        with worker_held(tmp_path, context.devices):
            total = ((x + 1) * x).mean()
            x[1:-1] = x[:-2] + x[2:]
        assert (total.item(), x[1:-1].min().item(), x.max().item()) == (2, 2, 2)


def test_a_value_that_is_asked_for_before_its_release_is_built(ctx, tmp_path):
    x = af.ones((4000, 3000), device=ctx.group).wait()
    with worker_held(tmp_path, ctx.devices):
        x[...] = value = x * 2 + 1
        with pytest.raises(TimeoutError):
            value.wait(0)
        del value
    assert x.min().item() == 3


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_a_stencil_on_one_thread_reads_only_old_values_also_across_pieces(one_thread, rows):
    values = np.random.default_rng(rows).random((3001, 300))
    for device in (one_thread.devices[0], one_thread.group):
        expected, x = values.copy(), af.asarray(values, device=device)
        for u in (expected, x, expected[::-1], x[::-1]):
            u[rows:-rows, 1:] = u[: -2 * rows, 1:] - u[2 * rows :, :-1] * 0.5 + u[rows:-rows, :-1]
            u[1:] = (u[:-1] + u[1:]) / 2
        assert_identical(x, expected)


def test_a_stencil_in_place_builds_no_temporary(tmp_path):
    with af.connect(memory_limit="60MiB"):
        u = af.ones(5 * 2**20)
        with worker_held(tmp_path):
            u[1:-1] = u[:-2] + u[2:]
        assert u.sum().item() == 2 * u.size - 2


HOLDERS = {
    "a name": lambda x: x,
    "a view": lambda x: x[:],
    "a row": lambda x: x[3],
    "a reshape": lambda x: x.reshape(-1),
    "a variable": lambda x: af.Variable(x),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("side", [400, 1000])
def test_a_result_takes_over_no_memory_that_something_else_holds(ctx, hold, side):
    values = np.random.default_rng(0).random((side, side))
    x, expected = (af.asarray(values) + 0).wait(), values
    held = hold(x)
    before = held.numpy()
    for _ in range(2):
        expected = expected * 0.9 + expected[:, 2:3] - expected[1]
        x = x * 0.9 + x[:, 2:3] - x[1]
        x.wait()
    assert_identical(x, expected)
    np.testing.assert_array_equal(held.numpy(), before)


def test_a_result_takes_over_no_input_that_a_later_op_reads(ctx):
    def step(x, y):
        return x + y, x * y, x - 1, y.T + 1

    local = list(np.random.default_rng(0).random((2, 500, 500)))
    remote = [(af.asarray(x) + 0).wait() for x in local]
    for _ in range(3):
        local, remote = step(*local[-2:]), step(*remote[-2:])
        for got, expected in zip(remote, local, strict=True):
            np.testing.assert_array_equal(got.numpy(), expected)


def test_a_loop_on_one_array_needs_room_for_no_second_one(tmp_path):
    with af.connect(memory_limit="60MiB"):
        x = af.ones(5 * 2**20)
        with worker_held(tmp_path):
            x = x * 3 - 1
        assert x.sum().item() == 2 * x.size


def test_a_line_whose_chains_are_too_cheap_to_pay_goes_back_to_the_hot_loop(ctx, tmp_path):
    def chains_in_ten_turns(size):
        x = af.ones(size)
        with af.profile(tmp_path / "trace.json"), worker_held(tmp_path):
            totals = [(x * 2 + 1).sum() for _ in range(10)]
        assert [total.item() for total in totals] == [3 * size] * 10
        return (tmp_path / "trace.json").read_text().count("2 fused ops")

    assert (chains_in_ten_turns(20_000), chains_in_ten_turns(500_000)) == (2, 10)


def test_a_failure_before_the_write_leaves_the_target_its_old_values(client):
    u, exponents = af.arange(200_000), af.ones(200_000, dtype=af.int64)
    exponents[-1] = -1
    before = u + 1
    u[...] = before**exponents * 2
    with pytest.raises(ValueError, match=r"(?s)op pow.*1 write was skipped|1 write was.*op pow"):
        u.numpy()
    assert_identical(u, np.arange(200_000))
    assert_identical(before, np.arange(200_000) + 1)


def test_a_failed_operand_skips_the_write_and_spares_the_chain(client):
    u = af.ones(200_000)
    doubled = u * 2
    u += doubled * failing()[0]
    with pytest.raises(IndexError, match="skipped"):
        u.numpy()
    assert (u.sum().item(), doubled.sum().item()) == (200_000, 400_000)


def test_a_write_that_fails_half_way_poisons_its_target(client):
    u, exponents = af.full(200_000, 2), af.ones(200_000, dtype=af.int64)
    exponents[-1] = -2
    u **= exponents + 1
    for _ in range(2):
        with pytest.raises(ValueError, match="negative integer powers"):
            u.numpy()
    u[...] = exponents * 0 + 7
    assert u.sum().item() == 7 * u.size


def test_a_cancel_skips_a_queued_stencil(client):
    u = af.ones(200_000).wait()
    with af.CancellationManager() as manager:
        blocker = minutes_of_work()
        u[1:-1] = u[:-2] + u[2:]
    manager.cancel()
    with pytest.raises(af.CancelledError):
        manager.wait()
    assert u.sum().item() == u.size
    del blocker


@pytest.mark.parametrize("timeout_s", [0.01, 0.023, 0.04])
def test_a_cancel_lands_between_two_stencils_and_never_inside_one(client, timeout_s):
    u = af.zeros(10**6).wait()
    with (
        pytest.raises(af.DeadlineExceededError),
        af.CancellationManager(timeout=timeout_s) as manager,
    ):
        for _ in range(3000):
            u[...] = (u + 2) * 1 - 1
        manager.wait()
    client.stats()
    with contextlib.suppress(af.DeadlineExceededError):
        u.wait()
    assert u.min().item() == u.max().item() < 3000


BRIEF_WRITES = {
    "a chain": lambda u, n, index: u.__setitem__(..., (u + 2) * 1 - 1),
    "an update": lambda u, n, index: u.__iadd__(1),
    "a fill": lambda u, n, index: u.__setitem__(..., n),
    "a mask": lambda u, n, index: u.__setitem__(index["mask"], n),
    "an index": lambda u, n, index: u.__setitem__(index["places"], n),
}


@pytest.mark.parametrize("is_paused", [False, True], ids=["running", "kept from its core"])
@pytest.mark.parametrize("write", BRIEF_WRITES.values(), ids=BRIEF_WRITES)
def test_a_cancel_lands_between_two_brief_writes_and_never_inside_one(client, write, is_paused):
    u, pid = af.full(600_000, 0.5), client.workers[0].pid
    mask = af.arange(u.size) % 2 == 0
    index = {"mask": mask, "places": af.nonzero(mask)[0]}
    for _ in range(3):
        with af.CancellationManager() as manager:
            for n in range(5000):
                write(u, n, index)
        usage.until_busy(pid, 0.03)
        with frozen(pid) if is_paused else contextlib.nullcontext():
            manager.cancel()
            with contextlib.suppress(TimeoutError):
                af.zeros(1).wait(0.05)
        client.stats()
        with contextlib.suppress(af.CancelledError):
            u.wait()
        assert u[::2].min().item() == u[::2].max().item()


@pytest.mark.parametrize("overwrites", ["its target", "a dying input"])
def test_giving_up_on_one_result_of_a_slow_chain_spares_the_others(overwrites):
    # The remainder of these takes a hundred times its estimate.
    huge, tiny = np.full(200_000, 1.2345e308), np.full(200_000, 3.3e-308)
    with af.connect(threads=1):
        u, divisor = af.asarray(huge) + 0, af.asarray(tiny)
        u.wait()
        side = divisor * 2
        if overwrites == "its target":
            u %= divisor + 0
        else:
            u = (u + 0) % divisor
        with contextlib.suppress(TimeoutError):
            asyncio.run(asyncio.wait_for(side, 0.01))
        assert_identical(u, huge % tiny)


@pytest.mark.parametrize("write", [operator.iadd, lambda u, value: u.__setitem__(..., value)])
def test_a_cancel_while_values_slow_a_writes_operand_leaves_its_target_whole(write):
    with af.connect(threads=1):
        u, huge, tiny = (af.full(200_000, x).wait() for x in (1.0, 1.2345e308, 3.3e-308))
        with contextlib.suppress(af.CancelledError), af.CancellationManager(timeout=0.02):
            write(u, huge % tiny)
            u.wait()
        with contextlib.suppress(af.CancelledError):
            u.wait()
        assert u.min().item() == u.max().item()


def test_a_cancel_during_a_long_chain_leaves_its_target_whole(client):
    u = (af.arange(4 * 10**6) * 1j).wait()
    with af.CancellationManager(timeout=0.05) as manager:
        u[...] = af.tan(u**u) ** af.acosh(u) ** u
    with pytest.raises(af.DeadlineExceededError):
        manager.wait()
    assert_identical(u, np.arange(4 * 10**6) * 1j)


@pytest.fixture(scope="module")
def every_op_fused():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AFIELD_FUSE_ABOVE", "1")
        context = af.connect(workers=2, threads=2)
    with context:
        yield context


@pytest.mark.parametrize("seed", range(25))
def test_a_random_program_matches_numpy_with_its_writes_fused(every_op_fused, seed):
    run_program(every_op_fused, 2000 + seed)


def test_a_write_that_its_values_make_slow_is_stopped_and_never_read_half_done(monkeypatch):
    monkeypatch.setenv("AFIELD_KERNEL_STEP", "1s")
    with af.connect() as context:
        u, stream = af.full(12_000_000, 1e300).wait(), context.devices[0]._stream

        def is_running():
            stream.ask_activity()
            return stream.activity and stream.activity.op == "remainder_in_place"

        with af.CancellationManager() as manager:
            u %= 1e-300
        until(lambda: is_running() and stream.activity.running_s > 0.05)
        manager.cancel()
        for _ in range(2):
            with pytest.raises(af.CancelledError):
                u[:1].numpy()
        u[...] = 1
        assert float(u.sum()) == u.size


def test_no_large_op_runs_ahead_of_the_release_that_makes_room_for_it():
    with af.connect(memory_limit="12MiB"):
        x = af.ones(2**20).wait()
        positive = x > 0
        del x
        assert float(af.zeros(2**20).sum()) == 0 and bool(positive.all())


def test_the_blocks_of_a_long_vector_leave_no_mark_in_its_nans(ctx):
    nans = np.full(1_000_003, np.nan)
    x = af.asarray(nans)
    assert (x + -x).tobytes() == (nans + -nans).tobytes()
