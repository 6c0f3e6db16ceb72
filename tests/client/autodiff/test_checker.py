"""`check_gradients` passes what is right and catches what is wrong."""

import numpy as np
import pytest

import afield as af
from afield._autodiff import graph
from afield.testing import check_gradients
from afield_core.ops import table

pytestmark = pytest.mark.usefixtures("ctx")
X = np.linspace(0.2, 1.7, 6).reshape(2, 3)


@pytest.fixture
def rule_for(monkeypatch):
    return lambda name, rule: monkeypatch.setitem(graph.registered_rules, table()[name], rule)


@pytest.mark.parametrize(
    ("dtype", "factor"), [("float64", 1.001), ("float32", 1.1), ("float16", -1.0)]
)
def test_a_rule_that_is_off_by_more_than_the_dtype_explains_is_caught(rule_for, dtype, factor):
    check_gradients(af.exp, X.astype(dtype))
    rule_for("exp", lambda xp, at, g, index: factor * g * at.result())
    with pytest.raises(AssertionError, match=r"derivative 1 for args\[0\], eagerly"):
        check_gradients(af.exp, X.astype(dtype))


def test_a_rule_that_is_right_only_to_first_order_is_caught(rule_for):
    rule_for("sin", lambda xp, at, g, index: g * xp.stop_gradient(xp.cos(at.operand(0))))
    check_gradients(af.sin, X, order=1)
    with pytest.raises(AssertionError, match="derivative 2"):
        check_gradients(af.sin, X)


@pytest.mark.parametrize("wrong", [lambda g: None, lambda g: g * np.nan, lambda g: g[::-1]])
def test_a_missing_undefined_or_misplaced_gradient_is_caught(rule_for, wrong):
    rule_for("positive", lambda xp, at, g, index: wrong(g))
    with pytest.raises(AssertionError, match="predicts a change"):
        check_gradients(af.positive, X)


def test_a_rule_that_is_wrong_only_when_traced_is_caught(rule_for):
    rule_for("positive", lambda xp, at, g, index: g if type(g) is af.Tensor else 2 * g)
    check_gradients(lambda x: af.sin(+x), X, traced=False)
    with pytest.raises(AssertionError, match=r"inside af\.function"):
        check_gradients(lambda x: af.sin(+x), X)


def test_the_failure_names_the_nested_argument_though_its_effect_is_small():
    def fn(weights, power):
        return weights["a"] ** power + 1e-2 * af.stop_gradient(weights["b"][0])

    with pytest.raises(AssertionError, match=r"args\[0\]\['b'\]\[0\]"):
        check_gradients(fn, {"a": X, "b": [X]}, 2)


def test_the_step_follows_the_size_of_the_argument():
    check_gradients(af.log, X * 1e-9)
    check_gradients(af.log, X * 1e12)


def test_a_check_with_nothing_to_check_is_refused():
    with pytest.raises(TypeError, match="no real floating argument"):
        check_gradients(af.square, np.arange(3))
    with pytest.raises(TypeError, match="returns no real floating tensor"):
        check_gradients(af.argmax, X)
    with pytest.raises(ValueError, match="at least 1"):
        check_gradients(af.sin, X, order=0)
