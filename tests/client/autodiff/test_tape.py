import dataclasses
import inspect

import numpy as np
import pytest

import afield as af
from afield._autodiff import graph
from afield_core.ops.elementwise import TANH


def here(offset=0):
    return rf"test_tape.py:{inspect.currentframe().f_back.f_lineno + offset} "


def test_sources_may_be_nested_and_variables_are_watched_unasked(ctx):
    x, w, unused = af.asarray([1.0, 2.0]), af.Variable([3.0, 4.0]), af.ones(1)
    with af.GradientTape(persistent=True) as tape:
        tape.watch({"x": x, "unused": unused})
        product = x * w
        y = af.sum(product * x)
    found = tape.gradient(y, {"x": x, "rest": [w, product, unused]})
    assert found["x"].tolist() == [6, 16]
    assert [found["rest"][0].tolist(), found["rest"][1].tolist(), found["rest"][2]] == [
        [1, 4],
        [1, 2],
        None,
    ]
    assert tape.gradient(y, unused, unconnected="zero").tolist() == [0]
    assert tape.gradient(product, x, output_gradients=[1, 10]).tolist() == [3, 40]


def test_nested_tapes_give_higher_derivatives(ctx):
    cube = af.grad(af.grad(lambda x: x * x * x))
    assert (cube(2.0).item(), af.grad(cube)(2.0).item()) == (12, 6)


def test_nested_derivatives_do_not_confuse_their_variables(ctx):
    assert af.grad(lambda x: x * af.grad(lambda y: x + y)(x))(af.asarray(5.0)).item() == 1


def test_value_and_grad_takes_several_arguments_and_passes_more_on(ctx):
    both = af.value_and_grad(lambda a, b: (af.sum(a["w"] * b), "note"), (0, 1), has_aux=True)
    (value, note), (for_a, for_b) = both({"w": np.array([1.0, 2.0])}, 3.0)
    assert (value.item(), note, for_a["w"].tolist(), for_b.item()) == (9, "note", [3, 3], 3)
    with pytest.raises(ValueError, match="must return a scalar"):
        af.grad(af.tanh)(af.ones(2))


def test_a_gradient_crosses_workers_and_has_its_sources_dtype_and_device(ctx):
    x = af.ones(3, "float32")
    with af.GradientTape() as tape:
        tape.watch(x)
        with af.device(ctx.devices[1]):
            y = af.sum(x * np.arange(6.0).reshape(2, 3))
    found = tape.gradient(y, x)
    assert (found.tolist(), found.dtype, found.device) == ([3, 5, 7], af.float32, ctx.devices[0])


def test_gradients_share_no_memory(ctx):
    a, b, seed = af.ones(2), af.ones(2), af.ones(2)
    with af.GradientTape() as tape:
        tape.watch([a, b])
        y = a + b
    for_a, for_b = tape.gradient(y, [a, b], seed)
    for_a *= 5
    assert (for_b.tolist(), seed.tolist()) == ([1, 1], [1, 1])


def test_a_single_use_tape_frees_what_it_saved_and_refuses_a_second_use(ctx):
    x = af.ones(3)
    before = ctx.stats().live_tensors
    with af.GradientTape() as tape:
        tape.watch(x)
        y = af.sum(af.tanh(af.tanh(x)))
    assert ctx.stats().live_tensors == before + 3
    tape.gradient(y, x)
    assert ctx.stats().live_tensors == before + 1
    with pytest.raises(af.GradientError, match="persistent=True"):
        tape.gradient(y, x)


def test_ops_that_do_not_lead_from_a_source_to_the_target_cost_nothing(ctx):
    def backward_ops(detours):
        x, other = af.ones(3), af.ones(3)
        with af.GradientTape() as tape:
            tape.watch([x, other])
            for _ in range(detours):
                af.tanh(x)
                other = af.tanh(other)
            y = af.sum(x * other)
        before = ctx.stats().ops
        tape.gradient(y, x)
        return ctx.stats().ops - before

    assert backward_ops(0) == backward_ops(10)


def test_an_integer_source_is_refused(ctx):
    with pytest.raises(TypeError, match=r"not int64.*astype"):
        af.grad(af.sum)(af.arange(3))


@pytest.mark.parametrize("declared", [{}, {"shape": (), "dtype": "float64"}])
def test_a_missing_gradient_is_an_error_that_names_the_op(ctx, declared):
    with pytest.raises(af.GradientError, match=r"py_function.*custom_gradient"):
        af.grad(af.py_function(np.sin, **declared))(1.0)


def test_complex_values_on_the_way_are_refused(ctx):
    with pytest.raises(af.GradientError, match="complex"):
        af.grad(lambda x: af.abs(x * 1j))(1.0)


def test_accumulating_in_place_is_differentiated(ctx):
    def total(x):
        loss = af.zeros(())
        loss += x * x
        loss -= x
        loss *= 3
        loss /= 2
        return loss

    assert af.grad(total)(4.0).item() == 1.5 * 7


def test_overwriting_a_saved_tensor_is_refused_with_both_lines(ctx):
    x, factor = af.ones(2), af.ones(4)
    with af.GradientTape() as tape:
        tape.watch(x)
        y = af.sum(x * factor[:2])
    factor[1:][0] = 5
    with pytest.raises(af.GradientError, match=f"{here(-2)}.*{here(-1)}"):
        tape.gradient(y, x)


def test_a_write_through_a_view_of_a_watched_tensor_is_refused_with_both_lines(ctx):
    x = af.ones(2)
    with af.GradientTape() as tape:
        tape.watch(x)
        x[:1] *= 2
        y = af.sum(x)
    with pytest.raises(af.GradientError, match=f"{here(-2)}.*{here(-3)}"):
        tape.gradient(y, x)


def test_a_watched_value_that_is_assigned_into_a_buffer_is_not_lost_silently(ctx):
    def through_buffer(x):
        buffer = af.zeros(2)
        earlier_view = buffer[:]
        buffer[0] = x
        return af.sum(earlier_view)

    with pytest.raises(af.GradientError, match="write in place"):
        af.grad(through_buffer)(1.0)


def test_stop_gradient_makes_a_constant(ctx):
    assert af.grad(lambda x: x * af.stop_gradient(x))(3.0).item() == 3


def test_a_custom_gradient_goes_round_a_py_function(ctx):
    sine = af.py_function(np.sin, shape=(), dtype="float64")

    @af.custom_gradient
    def scaled_sine(x, scale):
        return scale * sine(x), lambda gradient: gradient * scale * af.cos(x)

    assert af.grad(scaled_sine)(0.5, 2).item() == pytest.approx(2 * np.cos(0.5))


def test_a_custom_gradient_has_a_right_second_derivative(ctx):
    @af.custom_gradient
    def softplus(x):
        grown = af.exp(x)
        return af.log1p(grown), lambda gradient: gradient * grown / (1 + grown)

    assert af.grad(af.grad(softplus))(0.0).item() == 0.25


def test_a_custom_gradient_that_would_leave_a_variable_out_is_refused(ctx):
    w = af.Variable(2.0)
    scaled = af.custom_gradient(lambda x: (x * w, lambda gradient: gradient * w))
    assert af.grad(scaled)(1.0).item() == 2
    with af.GradientTape() as tape:
        y = scaled(af.asarray(1.0))
    with pytest.raises(af.GradientError, match="not among its positional arguments"):
        tape.gradient(y, w)


def test_a_rule_can_be_registered_for_an_op(ctx):
    ruleless = dataclasses.replace(TANH, gradient=None)
    tanh = af.plugins.function_of(ruleless)
    with pytest.raises(af.GradientError, match=r"tanh.*no gradient rule"):
        af.grad(tanh)(0.0)
    try:
        af.register_gradient(ruleless, lambda xp, at, gradient, index: gradient * 7)
        af.register_gradient("round")(lambda xp, at, gradient, index: gradient)
        assert af.grad(lambda x: af.round(tanh(x)))(0.0).item() == 7
        af.register_gradient("pow", lambda xp, at, gradient, index: gradient * 9)
        assert af.grad(lambda x: (x**2).sum())(af.ones(2)).tolist() == [9, 9]
    finally:
        graph.registered_rules.clear()


@pytest.mark.parametrize("start", [lambda x: af.zeros(2), lambda x: x * 2])
def test_watching_a_tensor_does_not_hide_what_was_written_to_it(ctx, start):
    x = af.ones(2)
    with af.GradientTape(persistent=True) as tape:
        tape.watch(x)
        buffer = start(x)
        buffer[0] = x[1]
        tape.watch(buffer)
        y = af.sum(buffer * 3)
    assert tape.gradient(y, buffer).tolist() == [3, 3]
    with pytest.raises(af.GradientError, match="write in place"):
        tape.gradient(y, x)


def test_stop_gradient_makes_a_constant_of_a_buffer_too(ctx):
    def scaled(x):
        buffer = af.zeros(1)
        buffer[0] = x
        return af.sum(x * af.stop_gradient(buffer))

    assert af.grad(scaled)(3.0).item() == 3


@pytest.mark.parametrize("wrap", [lambda fn: fn, af.function])
def test_a_gradient_through_an_assignment_is_refused_with_its_line(ctx, wrap):
    v = af.Variable(0.0)

    def through(x):
        v.assign(x * x)
        v.assign_add(1)
        return v * x

    def around(x):
        before = v * x
        v.assign(x * x)
        v.assign(af.stop_gradient(x))
        return before + v * x

    with pytest.raises(af.GradientError, match=f"assignment at .*{here(-10)}.*stop_gradient"):
        af.grad(wrap(through))(3.0)
    assert af.grad(wrap(around))(3.0).item() == 10 + 3


def test_a_variable_may_be_its_own_target(ctx):
    assert af.grad(lambda v: v)(af.Variable(2.0)).item() == 1


@pytest.mark.parametrize("wrap", [lambda fn: fn, af.function])
def test_a_gradient_function_may_write_to_the_gradient_that_it_is_given(ctx, wrap):
    @af.custom_gradient
    def halved(x):
        def backward(gradient):
            gradient *= 0.5
            return gradient

        return x.copy(), backward

    assert af.grad(wrap(lambda x: x + halved(x)))(1.0).item() == 1.5


@pytest.mark.parametrize("wrap", [lambda fn: fn, af.function])
def test_overwriting_what_a_gradient_function_closes_over_is_refused(ctx, wrap):
    @af.custom_gradient
    def exp(x):
        grown = af.exp(x)
        return grown, lambda gradient: gradient * grown

    x = af.ones(2)
    with af.GradientTape() as tape:
        tape.watch(x)
        y = wrap(lambda x: exp(x))(x)
        loss = af.sum(y)
    y[...] = 0
    with pytest.raises(af.GradientError, match=f"{here(-3)}.*overwritten at .*{here(-1)}"):
        tape.gradient(loss, x)


def test_a_custom_gradient_of_a_crossed_shape_is_refused(ctx):
    column = af.custom_gradient(lambda x: (x + 1, lambda gradient: gradient[:, None]))
    with pytest.raises(af.GradientError, match=r"shape \(3, 1\) for .* shape \(3,\)"):
        af.grad(lambda x: af.sum(column(x)))(af.ones(3))


def test_a_custom_gradient_that_returns_a_tensor_it_was_not_given_is_refused(ctx):
    with pytest.raises(af.GradientError, match="not among its positional arguments"):
        af.grad(lambda x: af.custom_gradient(lambda: (x, lambda gradient: ()))())(1.0)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_tensor_times_itself_has_both_halves_of_its_gradient(ctx, dtype):
    x = af.asarray([1, -2, 3], dtype)
    first = af.grad(lambda x: af.sum(x * x * x + x))
    assert first(x).tolist() == [4, 13, 28]
    assert af.grad(lambda x: af.sum(first(x)))(x).tolist() == [6, -12, 18]


def test_a_tensor_times_itself_takes_one_product_less_than_two_tensors_do(ctx):
    def ops_for(other):
        x = af.ones(3)
        with af.GradientTape() as tape:
            tape.watch(x)
            product = x * other(x)
        before = ctx.stats().ops
        assert tape.gradient(product, x).tolist() == [2, 2, 2]
        return ctx.stats().ops - before

    assert ops_for(lambda x: x) == ops_for(lambda x: +x) - 1
