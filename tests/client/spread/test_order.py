"""A tensor's order in memory, and the views that depend on it."""

import itertools
import os
import signal

import numpy as np
import pytest

import afield as af
import afield.numpy as anp
from scenes import failing

F = np.asfortranarray(np.arange(36.0).reshape(6, 6))


def assert_lies_as(x, values):
    # An axis of length 1 may have any stride.
    matter = np.greater(values.shape, 1)
    assert (x.strides * matter).tolist() == (values.strides * matter).tolist()
    assert x.ravel("K").tolist() == values.ravel("K").tolist()


def with_a_failed_piece(values, trio):
    """The first of three, which is the one that is asked for the order."""
    x = af.spread(values)
    first, *others = x.pieces
    with af.device(None):
        return af.from_pieces([first * failing(trio.devices[0]).sum(), *others])


@pytest.mark.parametrize("seed", range(40))
def test_a_view_of_the_pieces_that_have_not_failed_has_numpys_strides(trio, seed):
    rng = np.random.default_rng(seed)
    shape = np.array([21, *rng.permutation([2, 3, 4, 5])[: rng.integers(1, 5)]])
    order = rng.permutation(len(shape))
    values = rng.normal(size=shape[order]).transpose(np.argsort(order))
    others = [1, slice(None), slice(None, None, -2), slice(1, 2)]
    key = [rng.choice([9, slice(8, None), slice(20, 7, -7)]), *rng.choice(others, len(shape) - 1)]
    view = with_a_failed_piece(values, trio)[(*key, ...)].T
    assert_lies_as(view, values[(*key, ...)].T)
    with pytest.raises(IndexError):
        trio.sync()


def test_ravel_takes_the_axes_that_are_broadcast_in_numpys_order(group):
    values = np.arange(12.0).reshape(4, 3, 1)
    x, wide = (xp.broadcast_to(xp.asarray(values), (2, 4, 3, 2)) for xp in (af, np))
    for axes in itertools.permutations(range(4)):
        assert x.transpose(axes).ravel("K").tolist() == wide.transpose(axes).ravel("K").tolist()


def test_a_view_of_many_axes_has_its_order_too(trio):
    order = np.random.default_rng(0).permutation(10)
    values = np.arange(6 * 2.0**9).reshape(np.array([6] + [2] * 9)[order])
    values = values.transpose(np.argsort(order))
    assert_lies_as(with_a_failed_piece(values, trio)[2:], values[2:])
    with pytest.raises(IndexError):
        trio.sync()


def test_a_view_has_its_order_though_the_worker_that_was_asked_for_it_has_died():
    with af.connect(workers=3, threads=1) as context:
        x, victim = af.spread(F).wait(), context.workers[0].pid
        os.kill(victim, signal.SIGSTOP)
        try:
            tail = x[4:]
        finally:
            os.kill(victim, signal.SIGKILL)
        with pytest.raises(af.WorkerLostError):
            x.numpy()
        del x
        assert_lies_as(tail, F[4:])


@pytest.mark.parametrize("is_spread", [False, True])
def test_a_poisoned_tensor_has_its_strides_and_then_its_values_again(trio, group, is_spread):
    x = af.asarray(F, device=group if is_spread else trio.devices[0]).wait()
    with af.device(None):
        x += failing()
    turned = x.T
    assert (turned.strides, x.strides) == (F.T.strides, F.strides)
    with pytest.raises(IndexError, match="skipped"):
        x.numpy()
    x.reshape(-1)[0] = 99
    assert_lies_as(x, F)


@pytest.mark.parametrize(
    "code",
    [
        "x.reshape(-1)",
        "x.ravel()",
        "x.T.reshape(4, 9)",
        "np.lib.stride_tricks.sliding_window_view(x, 3, 0)",
        "x.T.view('complex128')",
    ],
)
def test_a_view_that_needs_a_copy_does_not_bring_back_an_error_that_was_raised(group, code):
    x = af.asarray(F).wait()
    with af.device(None):
        x += failing()
    with pytest.raises(IndexError, match="skipped"):
        x.numpy()
    assert eval(code, {"np": anp, "x": x}).tolist() == eval(code, {"np": np, "x": F}).tolist()
    assert x.tolist() == F.tolist()
