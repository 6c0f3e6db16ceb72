"""The optimizers, against their formulas in NumPy."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import afield as af
from afield import nn

pytestmark = pytest.mark.usefixtures("ctx")
START = np.array([1.0, -2.0, 0.5])
RATES = [0.1, 0.1, 0.05, 0.02, 0.01]


def sgd(momentum):
    w, velocity = START, 0
    for rate in RATES:
        velocity = momentum * velocity + w**3
        w = w - rate * velocity
    return w


def adam():
    w, m, v = START, 0, 0
    for t, rate in enumerate(RATES, 1):
        m, v = 0.8 * m + 0.2 * w**3, 0.9 * v + 0.1 * w**6
        w = w - rate * (m / (1 - 0.8**t)) / (np.sqrt(v / (1 - 0.9**t)) + 0.01)
    return w


KINDS = {
    "sgd": (nn.SGD, sgd(0)),
    "momentum": (partial(nn.SGD, momentum=0.7), sgd(0.7)),
    "adam": (partial(nn.Adam, beta1=0.8, beta2=0.9, epsilon=0.01), adam()),
}


class Model:
    def __init__(self, make, devices=(None, None)):
        self.parts = [
            af.Variable(START[:2].astype(np.float32), device=devices[0]),
            af.Variable(START[2], device=devices[1]),
        ]
        self.weights = {"b": self.parts[0], "a": [self.parts[1]]}
        self.optimizer = make(self.weights, RATES[0])
        self.state = {"weights": self.weights, "optimizer": self.optimizer.state}

    def step(self, rate=None):
        with af.GradientTape() as tape:
            loss = sum(af.sum(w**4) / 4 for w in self.parts)
        self.optimizer.step(tape.gradient(loss, self.weights), learning_rate=rate)

    def values(self):
        return np.hstack([w.numpy() for w in self.parts])


@pytest.mark.parametrize("kind", KINDS)
def test_eager_steps_follow_the_formula_across_devices(ctx, kind):
    model = Model(KINDS[kind][0], ctx.devices)
    for rate in [None, *RATES[1:]]:
        model.step(rate)
    assert_allclose(model.values(), KINDS[kind][1], rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_traced_steps_follow_the_formula_and_a_schedule(ctx, kind):
    model = Model(KINDS[kind][0], [ctx.devices[1]] * 2)
    step = af.function(model.step)
    for rate in RATES:
        step(af.asarray(rate))
    assert_allclose(model.values(), KINDS[kind][1], rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_restored_optimizer_takes_the_same_next_step(kind, tmp_path):
    first, second = Model(KINDS[kind][0]), Model(KINDS[kind][0])
    first.step()
    first.step()
    af.save(tmp_path / "state", first.state)
    af.load(tmp_path / "state", into=second.state)
    first.step()
    second.step()
    assert_array_equal(second.values(), first.values())


@pytest.mark.parametrize("kind", KINDS)
def test_setting_the_state_reaches_a_step_that_was_traced_before(kind, tmp_path):
    first, second = Model(KINDS[kind][0]), Model(KINDS[kind][0])
    step = af.function(second.step)
    step()
    for _ in range(3):
        first.step()
    af.save(tmp_path / "state", first.state)
    loaded = af.load(tmp_path / "state", into={"weights": second.weights})
    second.optimizer.state = loaded["optimizer"]
    first.step()
    step()
    assert_array_equal(second.values(), first.values())


def test_a_state_that_does_not_fit_or_has_failed_changes_nothing():
    optimizer = nn.Adam(af.Variable(START))
    good = {"steps": 5, "mean": START, "square": af.ones(3)}
    for state, error, message in [
        (good | {"square": af.ones(2)}, ValueError, r"\['square'\] is float64 of shape \(2,\)"),
        (good | {"steps": 0.5}, ValueError, "its variable is int64"),
        (good | {"velocity": START}, ValueError, r"an extra value at \['velocity'\]"),
        ({"optimizer": good}, ValueError, r"no value at \['mean'\]"),
        (good | {"square": af.ones(3)[af.asarray([0, 1, 7])]}, IndexError, "7"),
    ]:
        with pytest.raises(error, match=message):
            optimizer.state = state
    assert not any(af.any(each) for each in optimizer.state.values())


def test_the_state_may_be_set_from_its_own_variables():
    optimizer = nn.Adam(af.Variable(0.0))
    optimizer.state = {"steps": 1, "mean": 2, "square": 3}
    state = optimizer.state
    optimizer.state = state | {"mean": state["square"], "square": state["mean"]}
    assert [each.item() for each in state.values()] == [1, 3, 2]


def test_an_edit_of_the_states_dict_is_not_ignored():
    optimizer = nn.Adam(af.Variable(0.0))
    optimizer.state["steps"] = af.asarray(5)
    with pytest.raises(ValueError, match="was replaced"):
        optimizer.step(1.0)
    optimizer.state |= {"steps": 7}
    optimizer.step(1.0)
    assert int(optimizer.state["steps"]) == 8


def test_a_setting_can_be_read_and_not_changed():
    w = af.Variable(START)
    settings = {"beta1": 0.1, "beta2": 0.2, "epsilon": 0.3}
    for make, given in [(nn.Adam, settings), (nn.SGD, {"momentum": 0.5})]:
        optimizer = make(w, **given)
        for name, value in given.items():
            with pytest.raises(AttributeError, match=name):
                setattr(optimizer, name, 0.9)
            assert getattr(optimizer, name) == value


def test_adam_moves_half_precision_weights_by_its_rate_whatever_the_gradient():
    w = af.Variable(np.zeros(3, np.float16))
    nn.Adam(w, 0.5).step(np.array([1e-4, 0, 1e3], np.float16))
    assert_allclose(w.numpy(), [-0.5, 0, -0.5], rtol=1e-3)


@pytest.mark.parametrize(
    ("gradients", "message"),
    [
        ({"b": np.ones(2), "a": [None]}, 'unconnected="zero"'),
        ({"b": np.ones(2), "c": [1.0]}, "nested as"),
        ({"b": np.ones(3), "a": [1.0]}, r"\['b'\] has shape \(3,\)"),
    ],
)
def test_gradients_that_do_not_fit_change_nothing(gradients, message):
    model = Model(nn.Adam)
    with pytest.raises(ValueError, match=message):
        model.optimizer.step(gradients)
    assert_array_equal(model.values(), START)
    assert int(model.optimizer.state["steps"]) == 0


def test_an_optimizer_refuses_what_it_could_not_train():
    w = af.Variable(START)
    with pytest.raises(TypeError, match=r"af\.Variable"):
        nn.SGD([af.asarray(START)])
    with pytest.raises(ValueError, match="just once"):
        nn.SGD([w, w])
    with pytest.raises(ValueError, match="beta2 must be"):
        nn.Adam(w, beta2=1)
    with pytest.raises(TypeError, match="schedule"):
        nn.SGD(w, af.Variable(0.1))
