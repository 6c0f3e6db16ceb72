"""Every op has a gradient that matches finite differences, or says why it has none."""

import numpy as np
import pytest

import afield as af
from afield._autodiff import graph
from afield.testing import check_gradients
from afield_core.op import NotDifferentiable
from afield_core.ops import table
from client.autodiff.gradient_cases import CASES, COMPOSED, UNTRACEABLE

pytestmark = pytest.mark.usefixtures("ctx")


def gradient(fn, *values, argnums=0):
    arrays = [af.asarray(each, af.float64) for each in values]
    return af.grad(lambda *given: af.sum(fn(*given)), argnums)(*arrays).numpy()


def test_every_op_has_a_rule_or_a_reason():
    stated = {
        name
        for name, op in table().items()
        if callable(op.gradient)
        or (isinstance(op.gradient, NotDifferentiable) and op.gradient.reason)
    }
    assert stated == table().keys()


def test_every_rule_has_a_case():
    on_arrays = [op for op in table().values() if not (op.is_stateful or op.on_variables)]
    assert CASES.keys() == {op.name for op in on_arrays if callable(op.gradient)}


@pytest.mark.parametrize("traces_all", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", sorted(CASES))
def test_a_rule_matches_finite_differences_to_second_order(name, traces_all, monkeypatch):
    op, calls, is_traceable = table()[name], [], name not in UNTRACEABLE

    def counted(*arguments):
        calls.append(name)
        return op.gradient(*arguments)

    monkeypatch.setitem(graph.registered_rules, op, counted)
    for number, (fn, *args) in enumerate(CASES[name]):
        calls.clear()
        try:
            check_gradients(fn, *args, traced=is_traceable and traces_all)
            if is_traceable and not traces_all and number == 0:
                check_gradients(fn, *args, order=1)
        except Exception as failure:
            failure.add_note(f"in case {number}")
            raise
        assert calls, f"case {number} never reached the rule"


@pytest.mark.parametrize("name", sorted(COMPOSED))
def test_a_function_composed_of_ops_is_differentiable(name):
    check_gradients(*COMPOSED[name])


@pytest.mark.parametrize(
    ("fn", "x", "expected"),
    [
        (af.max, [1, 3, 3], [0, 0.5, 0.5]),
        (af.nanmin, [np.nan, 1, 1], [0, 0.5, 0.5]),
        (lambda x: af.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
        (lambda x: af.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (
            lambda x: af.nn.max_pool2d(x.reshape(1, 2, 2, 1), 2),
            [2, 2, 1, 2],
            [1 / 3, 1 / 3, 0, 1 / 3],
        ),
        (af.abs, [-2, 0], [-1, 0]),
        (af.nn.relu, [-1, 0, 1], [0, 0, 1]),
        (af.linalg.vector_norm, [0, 0], [0, 0]),
        (lambda x: af.hypot(x, 0), [0], [0]),
        (af.std, [2, 2], [0, 0]),
        (af.prod, [2, 0, 3], [0, 6, 0]),
        (af.prod, [2, 0, 0], [0, 0, 0]),
        (lambda x: 0**x, [2], [0]),
        (af.linalg.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        (af.linalg.eigvalsh, np.eye(2), np.eye(2)),
        (af.special.sinc, [0], [0]),
        (af.special.j1, [0], [0.5]),
        (af.special.spence, [1], [-1]),
        (lambda x: af.special.xlogy(0, x), [0], [0]),
        (af.nn.sigmoid, [-1e4, 1e4], [0, 0]),
        (lambda x: x[x > 0] ** 2, [-1, 2, 3], [0, 4, 6]),
        (af.mean, np.zeros((0, 2)), np.zeros((0, 2))),
        (af.prod, np.zeros((0, 2)), np.zeros((0, 2))),
    ],
)
def test_ties_kinks_and_zeros_get_their_stated_gradient(fn, x, expected):
    np.testing.assert_allclose(gradient(fn, x), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (af.unique, "through unique at .*test_rules.py.*Use sort"),
        (lambda x: abs(af.fft.rfft(x)), "through abs.*complex"),
        (lambda x: (x * 1j).imag, "through imag.*complex"),
        (af.fft.irfft, "through irfft.*complex"),
        (lambda x: af.special.gammainc(x, 1.0), "special.gammainc.*stop_gradient"),
        (af.special.ellipk, "special.ellipk.*custom_gradient"),
        (lambda x: af.linalg.svd(x).U, "svd.*full_matrices=False"),
        (lambda x: af.linalg.qr(x, mode="complete").Q, "qr.*mode='reduced'"),
        (lambda x: af.linalg.pinv(x, rtol=0.5), "pinv.*cut-off"),
        (lambda x: af.pad(x, 1, "median"), "pad.*only constant"),
        (lambda x: af.ravel(x, "K"), "ravel.*memory layout"),
        (lambda x: af.quantile(x, x[0, 0]), "quantile.*levels"),
        (lambda x: af.random.default_rng(0).gamma(x), "random.gamma.*stop_gradient"),
    ],
)
def test_a_missing_gradient_names_the_op_and_the_way_out(fn, message):
    with pytest.raises(af.GradientError, match=message):
        gradient(fn, [[0.1, 0.2], [0.3, 0.5], [0.9, 0.7]])


@pytest.mark.filterwarnings("error")
def test_arange_follows_its_start_and_its_step(ctx):
    bounds = 0.5, 2.1, 0.25
    assert [gradient(af.arange, *bounds, argnums=each) for each in range(3)] == [7, 0, 21]
    check_gradients(lambda *given: af.arange(*given) ** 2, *bounds, traced=False)

    start = af.Variable(np.float32(-0.0))
    with af.GradientTape() as tape:
        values = af.arange(start, 1, 0.1, dtype=af.float16, device=ctx.devices[1])
    assert values.tobytes() == np.arange(-0.0, 1, 0.1, np.float16).tobytes()
    assert values.device == ctx.devices[1] and tape.gradient(values, start).item() == 10


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: af.nan_to_num([np.nan], nan=x),
        lambda x: af.interp([-1], [0, 1], [0, 1], left=x),
        lambda x: af.linalg.vector_norm([1, 2], ord=x),
        lambda x: af.nanvar([1, 2], ddof=x),
        lambda x: af.nn.dropout([1.0], x, af.random.default_rng(0)),
    ],
)
def test_a_taped_tensor_that_is_read_as_a_plain_number_is_refused(fn):
    gradient(lambda x: fn(af.stop_gradient(x)), 0.5)
    with pytest.raises(af.GradientError, match="plain number"):
        gradient(fn, 0.5)


def test_rules_keep_to_the_device_and_the_dtype_of_their_operands(ctx):
    x = af.asarray(np.linspace(0.1, 0.9, 9).reshape(3, 3), af.float32, device=ctx.devices[1])

    def loss(x):
        mixed = (
            af.sort(2.0**x) + af.special.gammainc(2.0, x) + af.pad(x[1:], ((1, 0), (0, 0)), "edge")
        )
        return af.trace(mixed) + af.median(x) + af.sum(af.linalg.eigh(x)[1] ** 4)

    before = ctx.stats().bytes_copied
    found = af.grad(loss)(x)
    assert (found.dtype, found.device) == (x.dtype, x.device)
    assert ctx.stats().bytes_copied == before


@pytest.mark.parametrize("scale", [0.0, 1e-9, 2.0])
@pytest.mark.parametrize("name", ["normal", "laplace", "logistic", "gumbel", "uniform", "gamma"])
def test_the_gradient_for_a_draws_scale_is_the_standard_draw_at_any_shift(ctx, name, scale):
    first, standard = (3.0, 3.0) if name == "gamma" else (1e12, 0.0)

    def total(scale):
        rng = af.random.default_rng(0)
        second = first + scale if name == "uniform" else scale
        return af.sum(getattr(rng, name)(first, second, size=4) + rng.random())

    expected = getattr(np.random.default_rng(0), name)(standard, 1.0, size=4).sum()
    assert float(af.grad(total)(scale)) == pytest.approx(expected, rel=1e-12)
