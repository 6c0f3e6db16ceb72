import gc
import inspect

import numpy as np
import pytest

import afield as af


def here(offset=0):
    return rf"test_function.py:{inspect.currentframe().f_back.f_lineno + offset} "


def test_it_traces_once_for_each_signature_and_a_call_is_one_instruction(ctx):
    traces = []

    @af.function
    def affine(x, parts, scale=1):
        traces.append(x.shape)
        return {"y": scale * af.tanh(x) @ parts["w"] + np.arange(2.0), "same": x, "note": "text"}

    x, parts = af.ones(3), {"w": af.ones((3, 2))}
    affine(x, parts)
    gc.collect()
    before = ctx.stats()
    result = affine(x, parts)
    after = ctx.stats()
    assert (after.ops - before.ops, after.live_tensors - before.live_tensors) == (1, 1)
    assert result["same"] is x and result["note"] == "text"
    np.testing.assert_allclose(result["y"].numpy(), 3 * np.tanh(1) + np.arange(2))
    affine(np.zeros(3), parts)
    affine(af.ones((4, 3)), parts)
    affine(x, parts, scale=1.0)
    assert traces == [(3,), (4, 3), (3,)]


def _views_and_writes(x, y):
    scratch = af.asarray([1.0, 2.0])
    scratch += x[:2]
    x[1:] *= y[0]
    return scratch, x.T, af.zeros(2)


def _draws(x, y):
    return af.random.default_rng(3).normal(size=2) + x[0], af.linalg.inv(af.eye(2) + y[0])


def _tape_inside(x, y):
    return af.value_and_grad(lambda a: af.sum(af.function(af.tanh)(a) * y))(x)


def _python_inside(x, y):
    return (af.py_function(np.cumsum, shape=3, dtype="float64")(x) * y,)


@pytest.mark.parametrize("is_passed_twice", [False, True])
@pytest.mark.parametrize("fn", [_views_and_writes, _draws, _tape_inside, _python_inside])
def test_the_same_python_gives_the_same_eagerly_and_traced(ctx, fn, is_passed_twice):
    def history(function):
        x = af.asarray([2.0, 3.0, 4.0])
        y = x if is_passed_twice else x + 1
        results = [result for _ in range(3) for result in function(x, y)]
        results[-1] += 100
        return [each.tolist() for each in (*results, x, y)]

    assert history(af.function(fn)) == history(fn)


def test_random_numbers_are_fresh_on_each_call(ctx):
    rng, twin = af.random.default_rng(0), np.random.default_rng(0)
    draw = af.function(lambda: rng.random(2))
    assert [draw().tolist() for _ in range(3)] == twin.random((3, 2)).tolist()
    unseeded = af.function(lambda: af.random.default_rng().random())
    assert unseeded().item() != unseeded().item()


def test_assignments_are_seen_inside_as_they_are_eagerly(ctx):
    def history(wrap):
        v, w = af.Variable([1.0, 2.0]), af.Variable(np.uint8(5))

        @wrap
        def step(x):
            seen = [v + 0]
            v.assign_sub(x)
            x += 1
            seen.append(v + 0)
            v.assign_add(0.5)
            w.assign(w * 2)
            w.assign_sub(1)
            return *seen, v + w

        return [y.tolist() for _ in range(2) for y in step(af.ones(2))], v.tolist(), w.item()

    assert history(af.function) == history(lambda fn: fn)


def test_a_failure_names_both_lines_and_no_assignment_takes_effect(ctx):
    first, second = af.Variable(0.0), af.Variable(0.0)

    @af.function
    def step(index):
        first.assign_add(1)
        picked = af.arange(3.0)[index]
        second.assign(2)
        return picked

    step(af.asarray([0]))
    gc.collect()
    live = ctx.stats().live_tensors
    with pytest.raises(IndexError, match=f"{here(-7)}.*called at .*{here(1)}"):
        step(af.asarray([7])).numpy()
    assert (first.item(), second.item(), ctx.stats().live_tensors) == (1, 2, live)


def test_a_cancelled_step_leaves_no_half_model(ctx):
    first, second = af.Variable(0.0), af.Variable(0.0)

    @af.function
    def step():
        first.assign_add(1)
        second.assign(af.sum(af.broadcast_to(af.ones(10**5), (10**7, 10**5))))

    with pytest.raises(af.DeadlineExceededError), af.CancellationManager(timeout=0.2):
        step()
        ctx.sync()
    assert (first.item(), second.item()) == (0, 0)


def test_a_call_can_be_differentiated_twice_with_its_variables_and_its_own_gradient(ctx):
    w, traces = af.Variable(3.0), []

    @af.custom_gradient
    def square(x):
        twice = 2 * x
        return x * x, lambda gradient: 10 * gradient * twice

    @af.function
    def model(x):
        traces.append(1)
        return w * square(x)

    for value in (2.0, 5.0):
        x = af.asarray(value)
        with af.GradientTape() as outer:
            outer.watch(x)
            with af.GradientTape() as inner:
                inner.watch(x)
                y = model(x)
            for_x, for_w = inner.gradient(y, [x, w])
        assert (for_x.item(), for_w.item()) == (60 * value, value**2)
        assert outer.gradient(for_x, x).item() == 60
    assert len(traces) == 1


def test_a_tape_notices_a_write_that_a_later_call_makes(ctx):
    x, factor = af.ones(2), af.ones(2)
    with af.GradientTape() as tape:
        tape.watch(x)
        y = af.sum(x * factor)
    af.function(lambda target: target.fill(0))(af.function(lambda a: a[:1])(factor))
    with pytest.raises(af.GradientError, match="overwritten"):
        tape.gradient(y, x)


def test_it_runs_where_its_variables_are(ctx):
    here, there = (af.Variable(1.0, device=device) for device in ctx.devices)
    result = af.function(lambda x: there.assign_add(x) * 2)(af.asarray(1.0))
    assert (result.item(), result.device, there.item()) == (4, ctx.devices[1], 2)
    with pytest.raises(af.TracingError, match="one device"):
        af.function(lambda: here + there)()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "cannot be read"),
        (lambda x: x.numpy(), "cannot be read"),
        (lambda x: x[x > 0], "depends on the values"),
        (af.Variable, "Create it outside"),
    ],
)
def test_what_cannot_be_traced_says_so(ctx, misuse, message):
    with pytest.raises(af.TracingError, match=message):
        af.function(misuse)(af.ones(2))


def test_a_tensor_that_leaks_out_of_a_trace_says_where_it_came_from(ctx):
    leaked = []
    af.function(lambda x: leaked.append(x + 1))(af.ones(2))
    for use in (af.sum, np.asarray, af.function(af.sum), lambda x: af.function(lambda: x)()):
        with pytest.raises(af.TracingError, match=f"{here(-2)}.*leaked"):
            use(leaked[0])


def test_retracing_on_every_call_warns_and_the_cache_is_bounded(ctx):
    scale, x = af.function(lambda x, rate: x * rate), af.ones(2)
    gc.collect()
    before = ctx.stats().live_tensors
    with pytest.warns(af.RetracingWarning, match="as tensors"):
        for rate in range(200):
            scale(x, rate / 10)
    assert ctx.stats().live_tensors <= before + 64


def test_the_cache_goes_with_its_context(ctx):
    traces = []
    double = af.function(lambda x: traces.append(1) or x * 2)
    for _ in range(2):
        with af.connect(ctx.address):
            assert double(af.ones(1)).item() == 2
        assert not double._programs
    assert len(traces) == 2


def test_the_order_of_a_dict_is_part_of_the_signature(ctx):
    joined, a, b = af.function(lambda parts: af.concat([*parts.values()])), af.ones(1), af.zeros(1)
    assert joined({"a": a, "b": b}).tolist() == [1, 0]
    assert joined({"b": b, "a": a}).tolist() == [0, 1]


@pytest.mark.parametrize(
    "change",
    [
        lambda state, array: state.update(w=state["w"] - 1),
        lambda state, array: state["seen"].append(1),
        lambda state, array: array.fill(0),
    ],
)
def test_a_change_to_an_argument_that_the_caller_would_not_see_is_refused(ctx, change):
    with pytest.raises(af.TracingError, match="caller"):
        af.function(change)({"w": af.ones(1), "seen": []}, np.ones(1))


def test_a_move_to_another_device_is_a_copy_as_it_is_eagerly(ctx):
    outer = af.ones(1)

    @af.function
    def bumped(x):
        inner = x * 2
        for each in (inner, outer):
            moved = each.to_device(ctx.devices[1])
            moved += 1
        return inner

    assert (bumped(af.ones(1)).item(), outer.item()) == (2, 1)


def test_two_handles_on_a_shared_variable_are_one_variable(ctx):
    first, second = (af.Variable(0.0, "twice", "handles") for _ in range(2))
    seen = af.function(lambda: (first.assign_add(1), second.assign_add(10))[0] + 0)()
    assert (seen.item(), first.item()) == (11, 11)
    first.delete()


def test_a_tape_inside_is_not_fooled_by_arguments_that_share_memory(ctx):
    @af.function
    def step(x, factor, scratch):
        with af.GradientTape() as tape:
            tape.watch(x)
            y = af.sum(x * factor)
        scratch[...] = 0
        return tape.gradient(y, x)

    x, factor = af.ones(1), af.full(1, 3.0)
    assert step(x, factor, af.ones(1)).item() == 3
    with pytest.raises(af.GradientError, match=f"{here(-5)}.*shares memory"):
        step(x, factor, factor[:])


def test_a_traced_gradient_function_sees_the_tensors_of_each_call(ctx):
    @af.custom_gradient
    def double_square(x):
        slope = 4 * x
        return 2 * x * x, af.function(lambda gradient: gradient * slope)

    slope_at = af.grad(af.function(double_square))
    assert [slope_at(x).item() for x in (1.0, 2.0)] == [4, 8]


def test_arguments_that_are_nested_differently_get_their_own_traces(ctx):
    x = af.ones(2)
    described = af.function(lambda *args, **kwargs: (x + 1, repr(type(args[0])), len(kwargs)))
    calls = [((x,), {}), (([x],), {}), ((None, x), {}), ((x,), {"extra": None})]
    for args, kwargs in 2 * calls:
        _, kind, count = described(*args, **kwargs)
        assert count == len(kwargs)
        assert ("Traced" in kind) if args[0] is x else (kind == repr(type(args[0])))


def test_a_tensor_that_is_returned_twice_is_one_tensor(ctx):
    twice = af.function(lambda x: (y := x + 1, y, x * 3))
    for _ in range(2):
        first, second, third = twice(af.ones(2))
        assert first is second and (first.tolist(), third.tolist()) == ([2, 2], [3, 3])
