"""A line that runs again takes a shorter way, and still does what NumPy does with new input."""

import _thread
import gc
import operator
import pickle
import queue
import warnings
import weakref

import numpy as np
import pytest

import afield as af
from afield_proto.v1.stream_pb2 import Definition
from daemons import until
from differential.agreement import assert_same, lines
from differential.refusals import builtin_class
from scenes import failing


def outcome(function, *arguments):
    try:
        with warnings.catch_warnings(action="ignore"):
            return function(*arguments)
    except Exception as error:
        return error


def agree(function, on_numpy, on_afield):
    """Gives both results, or None where both raise, which afield must do at the call."""
    expected, actual = outcome(function, *on_numpy), outcome(function, *on_afield)
    if isinstance(expected, Exception):
        assert isinstance(actual, builtin_class(expected)), (on_numpy, actual, expected)
        return None
    assert not isinstance(actual, Exception), (on_numpy, actual)
    assert_same(actual, expected)
    return expected, actual


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_key(rng):
    def bound():
        return pick(rng, [None, None, int(rng.integers(-7, 7)), np.int8(2), 10**30, -(10**30)])

    def part():
        step = pick(rng, [None, None, None, 1, 2, -1, -2, 10**30, -(10**30)])
        position = int(rng.integers(-5, 5))
        usual = [slice(bound(), bound(), step), position] * 4
        return pick(rng, [*usual, None, ..., True, np.int64(position), 1.0])

    several = tuple(part() for _ in range(rng.integers(4)))
    return pick(rng, [part()] * 6 + [several] * 13 + [slice(1.0, 2)])


def random_array(rng, lengths=(0, 1, 2, 3, 4, 5)):
    shape = [pick(rng, lengths) for _ in range(pick(rng, [0, 1, 1, 2, 2, 2, 3]))]
    return rng.integers(1, 100, shape).astype(pick(rng, ["float64", "float64", "int16"]))


def test_one_line_reads_through_any_basic_index(ctx):
    rng, views = np.random.default_rng(0), 0
    for _ in range(1500):
        array, key = random_array(rng), random_key(rng)
        x = af.asarray(array)
        if both := agree(lambda x, key: x[key], (array, key), (x, key)):
            views += isinstance(both[0], np.ndarray)
            for selected in both:
                selected += 1
            assert_same(x, array)
    assert views > 300


def test_one_line_writes_any_value_through_any_basic_index(ctx):
    def assign(x, key, value):
        x[key] = value
        return x

    rng, written = np.random.default_rng(1), 0
    for _ in range(2000):
        array, key = random_array(rng), random_key(rng)
        fitting = np.full(np.shape(outcome(array.__getitem__, key)), 7.0)
        scalar = pick(rng, [2.5, 3, True, -4, 2**20, np.float32(1.5), float("nan")])
        value = pick(rng, [scalar, fitting, fitting, random_array(rng, (1, 2, 3))])
        if not array.ndim and "True" in repr(key):
            # NumPy takes the bool for a mask, and refuses a misfit with another class of error.
            value = scalar
        is_uploaded = isinstance(value, np.ndarray) and rng.random() < 0.6
        if isinstance(outcome(array.__getitem__, key), Exception) and value is scalar:
            # Of two mistakes, either may be named.
            value = 1
        remote = af.asarray(array), key, af.asarray(value) if is_uploaded else value
        written += bool(agree(assign, (array, key, value), remote))
    assert written > 400


WITH_ANY_LENGTHS = """
    x + y; y - x; x @ y; y @ x; x.__iadd__(y) if x.ndim else x; xp.where(x > 50, x, y)
    x.sum(); x.max(); x.max(axis=0, keepdims=True); x.argmin(axis=-1); x.T; -x; xp.sqrt(x)
    xp.vecdot(x, y) if x.ndim and y.ndim else x; xp.expand_dims(x, axis=1); x ** 2
"""


@pytest.mark.parametrize("expression", lines(WITH_ANY_LENGTHS))
def test_one_line_takes_operands_of_any_lengths(ctx, expression):
    rng, function = np.random.default_rng(2), eval(f"lambda xp, x, y: {expression}")
    for _ in range(400):
        lengths = [pick(rng, [0, 1, 2, 3, 4, 5, 9, 17, 70]) for _ in range(2)]
        x, y = (rng.random([pick(rng, lengths) for _ in range(rng.integers(1, 3))]) for _ in "xy")
        agree(function, (np, x, y), (af, af.asarray(x), pick(rng, [y, af.asarray(y)])))


def test_one_line_checks_each_value_against_a_slice_beside_an_index_array(ctx):
    def put(x, rows, value):
        x[rows, 0:3] = value
        return x

    for n, length in [(10, 3), (11, 3), (11, 2), (12, 3), (12, 4)]:
        local = np.zeros((n, n)), np.array([0]), np.ones(length)
        agree(put, local, [af.asarray(each) for each in local])


SLICED_BY_A_TENSOR = (
    "m[k:]; m[k::2]; m[k:, -1]; m[0, :k]; m[:, k:]; m[k:, [0]]; m.__setitem__(s_[k:], 1)"
)


@pytest.mark.parametrize("expression", lines(SLICED_BY_A_TENSOR))
def test_a_tensor_in_a_slice_is_read_once_and_its_failure_is_raised(client, expression):
    function = eval(f"lambda m, k: {expression}", {"s_": np.s_})
    m, k, reads = af.eye(4), af.asarray(2), client.stats().reads
    result = function(m, k)
    assert client.stats().reads == reads + 1
    assert_same(result, function(np.eye(4), 2))
    k[...] = failing()[0]
    with pytest.raises(IndexError, match="1 write was skipped"):
        function(m, k)


def test_a_closed_context_is_not_kept_by_its_shared_plans(cluster):
    def use_a_context():
        with af.connect(cluster.address) as context:
            x = af.ones(30)
            assert [float((x[:i] + x[:i]).sum()) for i in range(30)] == list(range(0, 60, 2))
            return weakref.ref(context.devices[0]._stream)

    # The latest one is remembered, for the error that its use would raise.
    stream, _ = use_a_context(), use_a_context()
    until(lambda: gc.collect() >= 0 and stream() is None)


@pytest.mark.parametrize("name", ["__getitem__", "__setitem__", "__neg__", "__add__", "sum"])
def test_a_bound_method_keeps_its_name_and_can_be_pickled(ctx, name):
    method = pickle.loads(pickle.dumps(getattr(af.arange(3), name)))
    assert (method.__name__, method.__self__.tolist()) == (name, [0, 1, 2])


def test_a_loop_of_new_lengths_needs_few_definitions(client):
    def solve(x, lower):
        for i in range(1, 600):
            x[i] -= lower[i, :i] @ x[:i]
            x[:i] *= (x[:i] * 0).sum() + 1
        return x

    lower, packer = (
        np.random.default_rng(3).random((600, 600)) / 600,
        client.devices[0]._stream._packer,
    )
    assert_same(solve(af.ones(600), af.asarray(lower)), solve(np.ones(600), lower))
    assert 10 < packer._defined < 150


@pytest.mark.parametrize("op", [operator.add, operator.iadd, operator.lt, operator.pow])
def test_one_line_tells_scalars_apart(ctx, op):
    scalars = [1, 1.0, True, 127, 128, 2, 2.0, np.int16(1), np.float32(1), 1j, "a", None]
    for dtype in ("int8", "float32", "complex64"):
        for scalar in scalars * 2:
            array = np.arange(1, 2).astype(dtype)
            if isinstance(scalar, str) and not isinstance(outcome(op, array, scalar), TypeError):
                continue
            agree(lambda x, y: op(x, y), (array.copy(), scalar), (af.asarray(array), scalar))


def test_equal_scalars_of_one_batch_keep_their_type_and_sign(ctx):
    x, scalars = (
        af.ones(1, "int8"),
        [float(text) for text in ["1", "0", "-0", "1", "nan"]] + [1, True],
    )
    products = [x * scalar for scalar in scalars * 2]
    assert [repr(each.item()) for each in products] == [repr(1 * each) for each in scalars * 2]


def test_a_complex_square_has_numpys_bits(ctx):
    z = np.random.default_rng(4).normal(size=(500, 2)) @ [1, 1j]
    np.testing.assert_array_equal((af.asarray(z) ** 2).numpy(), z**2, strict=True)


def test_a_numpy_operand_counts_as_it_was_at_the_call(ctx):
    x, local, sent = af.zeros(3), np.zeros(3), ctx.stats().bytes_sent
    sums = []
    for step in range(200):
        local[:] = step // 2
        sums.append(x + local)
    assert af.stack(sums)[:, 0].tolist() == [step // 2 for step in range(200)]
    assert ctx.stats().bytes_sent - sent == 200 * local.nbytes


def test_a_numpy_operand_keeps_its_memory_order_and_its_byte_order(ctx):
    table = np.arange(6.0).reshape(2, 3)
    for local in [table, table.T.copy().T, table.astype(">f8"), table[:, ::-1], table[0, ::-1]] * 2:
        expected, actual = np.ones(()) + local, af.ones(()) + local
        assert_same(actual.ravel("K"), expected.ravel("K"))


def test_a_line_that_has_run_outside_a_tape_is_recorded_inside_one(ctx):
    def loss(x):
        return (-x[1:] * x[0]).sum()

    x = af.arange(3.0)
    for _ in range(2):
        assert float(loss(x)) == float(af.function(loss)(x)) == 0
        with af.GradientTape() as tape:
            tape.watch(x)
            result = loss(x)
        assert tape.gradient(result, x).tolist() == [-3, 0, 0]


def test_one_line_runs_on_the_device_that_is_named(ctx):
    x = af.arange(3.0)
    for device in [None, *ctx.devices, None] * 2:
        with af.device(device):
            made, view = [x + x, x.sum(), x[1]], x[1:]
        assert {each.device for each in made} == {device or x.device}
        assert view.device is x.device


def test_a_transpose_is_a_view_each_time(ctx):
    x = af.ones((2, 3))
    for step in range(3):
        for view in (x.T, x.mT):
            view[2, 0] = step
            assert x[0, 2].item() == step and view._storage is x._storage


def test_a_line_that_waits_does_so_each_time(ctx):
    for solve in (af.linalg.inv, lambda m: af.linalg.solve(m, m)):
        raised = [type(outcome(solve, af.eye(2) * scale)) for scale in (1, 0, 1, 0)]
        assert raised == [af.Tensor, np.linalg.LinAlgError] * 2


def test_an_op_needs_no_python_caller(ctx):
    x, results = af.arange(3.0), queue.SimpleQueue()
    for call in [(operator.neg, [x]), (operator.add, [x], [x]), (operator.getitem, [x], [2])]:
        _thread.start_new_thread(list, (map(results.put, map(*call)),))
        assert abs(float(results.get(timeout=30).sum())) in (2, 3, 6)


def test_a_mask_is_counted_once(ctx):
    z, c = af.arange(6.0), af.ones((6, 2))
    m, reads = z > 2, ctx.stats().reads
    z[m] = z[m] ** 2 + c[m][:, 0] + c[m, :].sum(axis=1)
    assert ctx.stats().reads == reads + 1
    assert z.tolist() == [0, 1, 2, 12, 19, 28]


def through_a_view(m):
    m[:2][0] = True


CHANGES = {
    "an element": lambda m: m.__setitem__(0, True),
    "a view": through_a_view,
    "an operator": lambda m: m.__ior__(np.arange(4) == 0),
    "positions": lambda m: m.__setitem__([0], True),
    "out": lambda m: np.logical_or(m, np.arange(4) == 0, out=m),
    "a traced function": af.function(through_a_view),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_mask_is_counted_again_after_a_write(ctx, change):
    x = af.arange(4)
    for _ in range(3):
        m = x > 2
        assert x[m].tolist() == [3]
        change(m)
        assert x[m].tolist() == [0, 3]


def test_an_interrupt_just_after_a_write_is_queued_leaves_no_old_count(client, monkeypatch):
    def interrupted(entry):
        role = type(entry) is list and entry[0].definition.role
        put(entry)
        if role in (Definition.WRITES, Definition.ASSIGNS):
            raise KeyboardInterrupt

    stream = client.devices[0]._stream
    x, put = af.arange(4), stream.put
    for change in [*CHANGES.values(), af.function(lambda m: through_a_view(m) or m.sum())] * 2:
        m = x > 2
        assert x[m].tolist() == [3]
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(stream, "put", interrupted)
            change(m)
        assert x[m].tolist() == [0, 3]


def test_a_variable_that_serves_as_a_mask_is_counted_each_time(ctx):
    x, m = af.arange(3), af.Variable([True, False, False])
    assert x[m].tolist() == [0]
    m[2] = True
    assert x[m].tolist() == [0, 2]
