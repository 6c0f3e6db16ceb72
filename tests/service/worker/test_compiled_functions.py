"""A traced function's quick ops run as compiled Python, and behave as they do one by one."""

import contextlib
import functools
import gc
import itertools
import json
import operator
import weakref

import numpy as np
import pytest

import afield as af
from afield_core.ops.variables import COMMIT, Cell
from afield_proto.v1 import stream_pb2 as pb
from afield_service.config.settings import WorkerSettings
from afield_service.worker.execution.compiling import Step, stretches
from afield_service.worker.ops.definition import UNCHECKED_BYTES, Definition
from afield_service.worker.state.store import Store
from daemons import status
from scenes import failing, minutes_of_work


def op(name, result, *operands, result_bytes=64, **fields):
    message = pb.Definition(
        op=name, results=1, operands=len(operands), result_bytes=result_bytes, **fields
    )
    return Definition(message, WorkerSettings()), [result], operands, ()


def release(tensor_id):
    return None, (), (), [tensor_id]


def stretches_of(*instructions, constants=()):
    return stretches([Step(at, at + 1, *each) for at, each in enumerate(instructions)], constants)


def additions(count):
    return [op("add", n + 2, n + 1, 1) for n in range(count)]


def test_the_source_is_the_same_whatever_the_client_has_named_and_numbered():
    def code_for(first, site, constant):
        [stretch] = stretches_of(
            op("add", first + 1, first, 0, site=site),
            op("negative", first + 2, first + 1, site=site),
            release(first + 1),
            constants=[constant],
        )
        assert stretch.run(np.ones(2))[0].tolist() == [-1 - constant] * 2
        return stretch.run.__code__

    assert code_for(1, "a.py:1", 5) == code_for(2**62, '"""\nraise SystemExit', 0.25)


@pytest.mark.parametrize(
    ("fields", "lengths"),
    [
        ({}, [10]),
        ({"cost_ns": 240_000}, [4, 4, 2]),
        ({"result_bytes": UNCHECKED_BYTES // 4}, [3, 3, 3]),
        ({"cost_ns": 2e6}, []),
        ({"result_bytes": UNCHECKED_BYTES}, []),
    ],
)
def test_a_stretch_is_bounded_in_time_and_in_memory(fields, lengths):
    products = [op("matmul", n + 2, n + 1, 1, **fields) for n in range(10)]
    assert [len(each.definitions) for each in stretches_of(*products)] == lengths


@pytest.mark.parametrize("left", [op("add", 9, 1, -3), op("add", 0, 1, 1)])
def test_a_malformed_op_is_left_to_the_runner(left):
    found = stretches_of(*additions(2), left, *additions(2), constants=[1.0])
    assert [(each.start, each.end) for each in found] == [(0, 2), (3, 5)]


def test_no_stretch_comes_between_the_ops_of_a_chain():
    large = {"result_bytes": 2**26}
    found = stretches_of(
        *additions(2),
        op("add", 11, 10, 10, **large),
        *additions(2),
        op("add", 12, 11, 3, **large),
        op("sum", 13, 12, cost_ns=1e7),
        *additions(2),
    )
    assert [(each.start, each.end) for each in found] == [(0, 2), (7, 9)]


def test_after_an_error_the_store_is_as_if_the_ops_had_run_one_by_one():
    [stretch] = stretches_of(
        op("negative", 3, 1),
        release(1),
        op("square", 4, 3),
        release(3),
        op("add", 5, 4, 2),
        op("negative", 6, 5),
    )
    store = Store()
    store.arrays |= {1: np.full(2, 3), 2: np.ones(5)}
    with pytest.raises(ValueError, match="broadcast") as raised:
        stretch.run(*map(store.get, stretch.takes))
    assert stretch.recover(raised.value, store).start == 4
    assert {n: x.tolist() for n, x in store.arrays.items()} == {2: [1] * 5, 4: [9, 9]}


def test_compiled_code_goes_with_its_stretch_and_needs_no_collection():
    [stretch] = stretches_of(*additions(2))
    gc.disable()
    try:
        watch = weakref.ref(stretch.run)
        del stretch
        assert watch() is None
    finally:
        gc.enable()


def test_a_write_that_fails_half_way_is_not_run_again_and_nor_are_those_before_it(client):
    @af.function
    def step(count, base, exponent):
        count += 1
        base **= exponent
        count += 10

    count, base = af.zeros(1), af.full(3, 2)
    step(count, base, af.asarray([2, -1, 2]))
    assert count.tolist() == [11]
    for _ in range(2):
        with pytest.raises(ValueError, match=r"(?s)pow_in_place.* called at.*<traced function>"):
            base.numpy()


def test_a_failed_argument_fails_the_call_only_if_it_is_used(client):
    total = af.Variable(0.0)

    @af.function
    def step(x, unused):
        total.assign_add(af.sum(x))
        return x + 1

    failed = failing()
    assert step(af.ones(1), failed).tolist() == [2]
    with pytest.raises(IndexError):
        step(failed, af.ones(1)).numpy()
    assert total.item() == 1


def test_each_result_of_a_call_goes_to_its_place(client):
    @af.function
    def step(x, y):
        first, second, third = y + 1, x + 2, y - x
        return third, first, second

    for x, y in [(1, 10), (2, 30), (5, 50)]:
        assert [z.item() for z in step(af.asarray(x), af.asarray(y))] == [y - x, y + 1, x + 2]


def test_a_brief_call_is_skipped_in_a_cancelled_scope(client):
    steps, x = af.Variable(0.0), af.ones(())
    step = af.function(lambda x: steps.assign_add(x + 1) + 0)
    with af.CancellationManager() as manager:
        assert step(x).item() == 2
        blocker, result = minutes_of_work(), step(x)
    manager.cancel()
    for each in (blocker, result):
        with pytest.raises(af.CancelledError):
            each.wait()
    assert steps.item() == 2


def test_a_brief_call_does_not_read_a_target_whose_write_has_failed(client):
    step, x = af.function(lambda x: x * 2 + 1), af.zeros(2)
    step(x)
    x[af.asarray([9])] = 1
    with pytest.raises(IndexError):
        step(x).wait()
    assert step(x).tolist() == [1, 1]


def test_a_profile_has_each_op_of_a_function_that_is_compiled(client, tmp_path):
    step, x = af.function(lambda x: af.tanh(af.exp(x))), af.zeros(2)
    step(x).wait()
    with af.profile(tmp_path / "profile.json"):
        step(x)
    events = json.loads((tmp_path / "profile.json").read_text())["traceEvents"]
    assert {"exp", "tanh"} <= {event["name"] for event in events}


@pytest.mark.parametrize("seed", range(20))
def test_the_quick_commit_does_what_the_general_one_does(seed):
    rng = np.random.default_rng(seed)
    modes = rng.choice(["=", "+", "-"], rng.integers(1, 4))
    olds = [rng.normal(size=(2, 3)).astype(rng.choice(["f2", "f4", "f8"])).T for _ in modes]
    choices = [0.5, np.float64(3), rng.normal(size=(3, 2)), np.ones(5)]
    values = [choices[n] for n in rng.choice(4, len(modes), p=[0.3, 0.3, 0.3, 0.1])]

    def outcome(commit):
        cells = [Cell.holding(old) for old in olds]
        with contextlib.suppress(ValueError):
            commit(*itertools.chain(*zip(map(np.asarray, cells), values, strict=True)))
        held = [cell.value for cell in cells]
        return [(x.tolist(), x.dtype, x.strides, x.flags.writeable) for x in held]

    general = functools.partial(COMMIT.kernel, np, modes=",".join(modes))
    assert outcome(COMMIT.bind(modes=",".join(modes))) == outcome(general)


def _returns_a_number(x):
    return af.ones(()) + 1, x + 1


def _returns_a_view_of_a_number(x):
    return af.ones(())[None], x + 1


def _writes_to_a_number(x):
    total = af.ones(())
    total[None][...] += x
    return total + x, x + 1


def _views_a_number_at_a_place(x):
    return af.ones(2)[af.astype(x[0], int), None], x + 1


@pytest.mark.parametrize(
    "fn",
    [
        _returns_a_number,
        _returns_a_view_of_a_number,
        _writes_to_a_number,
        _views_a_number_at_a_place,
    ],
)
def test_no_call_sees_what_became_of_the_numbers_that_an_earlier_one_made(client, fn):
    def history(function):
        seen = []
        for _ in range(3):
            result, _ = function(af.ones(1))
            seen.append(result.tolist())
            result += 100
        return seen

    assert history(af.function(fn)) == history(fn)


def test_a_cancel_stops_a_long_function_of_quick_ops_before_its_assignment(client):
    steps, x = af.Variable(0), af.eye(120, dtype="complex128")

    @af.function
    def step(x):
        steps.assign_add(1)
        return functools.reduce(operator.matmul, [x] * 6000)

    with af.CancellationManager() as manager:
        result = step(x)
    with pytest.raises(TimeoutError):
        result.wait(0.2)
    manager.cancel()
    with pytest.raises(af.CancelledError, match="matmul"):
        result.wait()
    assert steps.item() == 0


def test_the_small_tensors_that_a_function_holds_count_against_the_limit(daemons):
    cluster = daemons.up("--context-memory-limit", "8MiB", workers=1)
    with af.connect(cluster.address):
        x = af.ones(2**13)

        @af.function
        def step(x, count):
            return sum([x + n for n in range(count)])

        for _ in range(20):
            assert step(x, 50)[0].item() == sum(range(51))
        with pytest.raises(af.ResourceExhaustedError, match=r"(?s)op add.* called at"):
            step(x, 200).wait()


def test_the_status_counts_each_op_of_a_function(cluster, client):
    def ops():
        client.sync()
        return sum(worker["ops"] for worker in status(cluster.address)["workers"])

    step, x = af.function(lambda x, index: af.tanh(x + 1)[index] * 2), af.ones(2)
    good, bad = af.asarray([0]), af.asarray([5])
    step(x, good)
    before = ops()
    step(x, good)
    with pytest.raises(IndexError):
        step(x, bad).wait()
    assert ops() - before == 8
