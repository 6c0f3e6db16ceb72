"""The tape, variables and `af.function` on a group."""

import numpy as np
import pytest

import afield as af

RNG = np.random.default_rng(0)
X, LABELS = RNG.normal(size=(90, 6)), RNG.integers(0, 3, 90)
START = RNG.normal(size=(6, 3)), np.zeros(3)


def trained(device, home, wrap=lambda step: step):
    x, labels = af.asarray(X, device=device), af.asarray(LABELS, device=device)
    w, b = (af.Variable(each, device=home) for each in START)
    optimizer = af.nn.Adam([w, b], 0.1)

    @wrap
    def step(x):
        with af.GradientTape() as tape:
            hidden = af.tanh(x - x.mean(0))[::-1][::-1] @ w + b
            loss = af.nn.sparse_softmax_cross_entropy(hidden, labels).mean()
        optimizer.step(tape.gradient(loss, [w, b]))
        return loss

    return [step(x).item() for _ in range(3)], w.numpy()


@pytest.mark.parametrize("wrap", [lambda step: step, af.function])
@pytest.mark.parametrize("on_group", [True, False])
def test_a_loss_over_a_spread_batch_trains_as_on_one_worker(trio, on_group, wrap):
    one, group = trio.devices[1], af.DeviceGroup(trio.devices, spread_above=1000)
    with af.forbid_gathers():
        losses, weights = trained(group, group if on_group else one, wrap)
    expected = trained(one, one)
    np.testing.assert_allclose(losses, expected[0], rtol=1e-12)
    np.testing.assert_allclose(weights, expected[1], rtol=1e-9)


def test_a_traced_function_that_meets_a_spread_tensor_runs_op_by_op(trio):
    x = af.spread(np.arange(6.0))
    weighted = af.function(lambda w: (x * w).sum())
    assert [weighted(af.asarray(w)).item() for w in (1.0, 2.0)] == [15, 30]


def test_the_python_of_a_function_that_meets_a_group_runs_once_for_each_call(trio):
    x, rng = af.spread(np.ones(6)), np.random.default_rng(0)
    drawn = af.function(lambda: rng.random() * x.max())
    assert [drawn().item() for _ in range(3)] == np.random.default_rng(0).random(3).tolist()


def test_a_function_that_uses_no_group_is_still_traced(trio):
    af.spread(np.ones(6))
    doubled, one = af.function(lambda w: w * 2), af.ones(1)
    assert [doubled(one).item() for _ in range(2)] == [2, 2]
    assert len(doubled._programs) == 1


def test_a_trace_that_meets_a_group_after_all_says_what_to_do(trio):
    x, use = af.spread(np.ones(6)), {"x": False}
    step = af.function(lambda w: w * x.sum() if use["x"] else w * 2)
    assert step(af.ones(1)).item() == 2
    use["x"] = True
    with pytest.raises(af.TracingError, match="Pass it a tensor that is on the group"):
        step(af.ones(1))
    with af.device(trio.group):
        assert step(af.ones(1)).item() == 6


def test_a_function_on_a_group_refuses_a_write_to_a_numpy_argument(group):
    with pytest.raises(ValueError, match="read-only"):
        af.function(lambda x: x.fill(1))(np.zeros(3))


def test_a_gradient_passes_through_pieces_and_from_pieces(trio):
    parts = af.shard(np.arange(6.0), trio.devices)
    with af.GradientTape() as tape:
        tape.watch(parts)
        squares = af.from_pieces(parts) ** 2
        total = sum(n * piece.sum() for n, piece in enumerate(af.spread(squares).pieces) if n)
    gradients = tape.gradient(total, parts)
    assert [each.tolist() for each in gradients] == [[0, 0], [4, 6], [16, 20]]
    assert [each.device for each in gradients] == trio.devices


def test_a_tape_refuses_a_tensor_that_was_overwritten_through_a_piece(trio):
    parts = af.shard(np.arange(6.0), trio.devices)
    x = af.from_pieces(parts)
    with af.GradientTape() as tape:
        tape.watch(x)
        total = (x * x).sum()
    parts[2][0] = 0
    with pytest.raises(af.GradientError, match="overwritten"):
        tape.gradient(total, x)


def test_the_gradient_of_rows_by_index_needs_no_gather(trio, group):
    table, rows = af.ones((9, 2)), af.asarray(LABELS)
    with af.forbid_gathers():
        gradient = af.grad(lambda table: (table[rows] * 2).sum() + table[3:].sum())(table)
    expected = 2 * np.bincount(LABELS, minlength=9) + (np.arange(9) >= 3)
    assert gradient[:, 1].tolist() == expected.tolist()
