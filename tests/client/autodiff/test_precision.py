"""Gradients and layers at the ends of each dtype and at large counts, against exact values."""

import math
from functools import partial

import numpy as np
import pytest
from numpy import inf
from numpy.testing import assert_allclose, assert_array_equal

import afield as af
from afield import linalg, nn, special

pytestmark = pytest.mark.usefixtures("ctx")
RTOL = {"float16": 1e-3, "float32": 1e-5, "float64": 1e-11}
each_dtype = pytest.mark.parametrize("dtype", RTOL)
ROOT_HALF = math.sqrt(0.5)
approximate_gelu = partial(nn.gelu, approximate=True)


def gradient(fn, x, dtype):
    found = af.grad(lambda x: af.sum(fn(x)))(af.asarray(x, dtype))
    assert found.dtype == dtype
    return found.numpy()


def of_pair(fn):
    return lambda x: fn(x[0], x[1])


def norm(order):
    return partial(linalg.vector_norm, ord=order)


def sizes(dtype):
    """Five times each is within the dtype, and its square is not."""
    limits = np.finfo(dtype)
    return float(limits.smallest_subnormal) * 4, float(limits.tiny), 2.0 ** (limits.maxexp - 3)


@each_dtype
@pytest.mark.parametrize(
    ("fn", "x", "expected"),
    [
        (of_pair(af.hypot), [3, 4], [0.6, 0.8]),
        (of_pair(af.logaddexp), [-5, -5], [0.5, 0.5]),
        (special.logsumexp, [5, 5], [0.5, 0.5]),
        (norm(2), [3, -4], [0.6, -0.8]),
        (norm(3), [1, -2, 0], np.array([1, -4, 0]) / 9 ** (2 / 3)),
        (norm(0.5), [1, 4], [3, 1.5]),
        (norm(-1), [1, 3], [9 / 16, 1 / 16]),
        (norm(-1), [0, 0, 2], [0, 0, 0]),
        (linalg.matrix_norm, [[3, 0], [0, 4]], [[0.6, 0], [0, 0.8]]),
        (af.std, [-5, 5], [-0.5, 0.5]),
        (af.std, [5, 5, 5], [0, 0, 0]),
        (af.var, [5, 5, 5], [0, 0, 0]),
        (af.nanstd, [5, np.nan, 4], [0.5, 0, -0.5]),
    ],
)
def test_a_gradient_that_does_not_depend_on_the_scale_holds_at_every_scale(fn, x, expected, dtype):
    for size in sizes(dtype):
        assert_allclose(gradient(fn, size * np.array(x), dtype), expected, RTOL[dtype])


@each_dtype
@pytest.mark.parametrize(
    ("fn", "x", "expected"),
    [
        (of_pair(af.logaddexp), [1, inf], [0, 1]),
        (of_pair(af.logaddexp), [-inf, -inf], [0.5, 0.5]),
        (of_pair(af.hypot), [-inf, 1], [-1, 0]),
        (of_pair(af.atan2), [inf, 1], [0, 0]),
        (of_pair(af.pow), [0.5, inf], [0, 0]),
        (special.logsumexp, [inf, 1, inf], [0.5, 0, 0.5]),
        (norm(2), [inf, 1, -inf], [ROOT_HALF, 0, -ROOT_HALF]),
        (norm(3), [inf, 1], [1, 0]),
        (norm(-1), [inf, 1], [0, 1]),
        (af.tanh, [-inf, inf], [0, 0]),
        (nn.sigmoid, [-inf, inf], [0, 0]),
        (nn.gelu, [-inf, -1300, 1300, inf], [0, 0, 1, 1]),
        (approximate_gelu, [-inf, -1300, 1300, inf], [0, 0, 1, 1]),
        (partial(nn.sparse_softmax_cross_entropy, labels=1), [inf, 0, -inf], [1, -1, 0]),
        (lambda x: af.sqrt(nn.relu(x)), [-1, 4], [0, 0.25]),
        (lambda x: af.sqrt(af.max(x)), [-1, 0], [0, inf]),
        (lambda x: nn.max_pool2d(x[None, None, :, None], 3, padding=1), [-inf, -inf], [0.5, 0.5]),
        (partial(special.gammainc, 2), [inf], [0]),
        (partial(special.fdtr, 3, 4), [inf], [0]),
        (special.exprel, [-inf], [0]),
        (special.rgamma, [0, -1, -3, inf], [1, -1, -6, 0]),
        (of_pair(special.binom), [2, 4], [-1 / 12, 1 / 12]),
        (of_pair(special.poch), [0, 3], [2, 0]),
    ],
)
def test_a_gradient_has_its_limit_at_infinities_and_zeros(fn, x, expected, dtype):
    assert_allclose(gradient(fn, x, dtype), expected, RTOL[dtype])


SMALL = math.exp(-40)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("fn", "x", "expected"),
    [
        (af.tanh, 20, 4 * SMALL),
        (nn.sigmoid, 40, SMALL),
        (special.expit, 40, SMALL),
        (lambda x: nn.softmax(x)[0], [40, 0], [SMALL, -SMALL]),
        (lambda x: nn.log_softmax(x)[0], [40, 0], [SMALL, -SMALL]),
        (lambda x: special.log_softmax(x)[0], [40, 0], [SMALL, -SMALL]),
        (partial(nn.sparse_softmax_cross_entropy, labels=0), [40, 0], [-SMALL, SMALL]),
        (af.var, 2**23 + np.array([0, 1, 1]), [-4 / 9, 2 / 9, 2 / 9]),
        (special.erfcx, 2**30, -(2**-60) / math.sqrt(math.pi)),
        (special.i0e, 2**60, -(2**-91) / math.sqrt(2 * math.pi)),
        (special.k1e, 2**60, -(2**-91) * math.sqrt(math.pi / 2)),
        (special.log_ndtr, -(2**40), 2**40),
        (lambda x: special.betaln(x, 2), 2.0**60, -(2**-59)),
        (lambda x: special.poch(x, 1), 2.0**60, 1),
        (of_pair(special.pseudo_huber), [1, 2**-25], [2**-102, 2**-25]),
        (of_pair(special.inv_boxcox), [2**-50, 1], [1, -(2**-101)]),
    ],
)
def test_a_small_gradient_is_not_lost_in_a_difference(fn, x, expected, dtype):
    assert_allclose(gradient(fn, x, dtype), expected, RTOL[dtype])


@each_dtype
def test_products_and_quotients_on_the_way_do_not_leave_the_range(dtype):
    _, tiny, huge = sizes(dtype)
    assert_array_equal(gradient(af.prod, [0, 1, huge, huge], dtype), [inf, 0, 0, 0])
    assert gradient(af.prod, [tiny, 1, huge, huge], dtype)[1] == tiny * huge * huge
    assert_array_equal(gradient(af.cumulative_prod, [0, 1, huge, huge], dtype), [inf, 0, 0, 0])
    assert_allclose(
        gradient(lambda x: x * af.log(x), tiny / 64, dtype), math.log(tiny / 64) + 1, 1e-3
    )
    found = gradient(of_pair(af.atan2), [tiny, tiny], dtype)
    assert_allclose(found, [0.5 / tiny, -0.5 / tiny], RTOL[dtype])


COUNT = 100_000


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    "spread",
    [
        lambda b: nn.bias_add(af.zeros((COUNT, 2), b.dtype), b),
        lambda b: af.broadcast_to(b[None], (COUNT, 2)),
        lambda b: af.tile(b, (COUNT, 1)),
        lambda b: af.repeat(b[None], COUNT, axis=0),
        lambda b: af.repeat(b[None], [COUNT], axis=0),
        lambda b: nn.embedding(b[None], af.zeros(COUNT, int)),
        lambda b: b[None][af.zeros(COUNT, int)],
        lambda b: af.take_along_axis(b[None], af.zeros((COUNT, 2), int), axis=0),
        lambda b: af.pad(b[None], ((0, COUNT - 1), (0, 0)), "edge"),
        lambda b: af.cumulative_sum(af.pad(b[None], ((0, COUNT - 1), (0, 0))), axis=0),
        lambda b: af.einsum("ni,i->ni", af.ones((COUNT, 2), b.dtype), b),
        lambda b: nn.layer_norm(af.zeros((COUNT, 2), b.dtype), offset=b),
    ],
)
def test_many_small_shares_add_up_to_the_whole(spread, dtype):
    found = gradient(lambda b: af.mean(spread(b)), [1, 2], dtype)
    assert_allclose(found, [0.5, 0.5], rtol=1e-6)


@pytest.mark.parametrize("product", [af.matmul, af.vecdot, partial(af.tensordot, axes=1)])
@pytest.mark.parametrize("length", [1, 3])
def test_a_float16_product_over_many_rows_gets_its_whole_gradient(product, length):
    rows = af.ones((COUNT, length), af.float16)
    assert_allclose(gradient(lambda w: af.mean(product(rows, w)), [1] * length, "float16"), 1, 2e-3)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_gradients_of_many_uses_add_up(dtype):
    assert_allclose(gradient(lambda x: af.mean(af.stack([x] * 5000)), 0, dtype), 1, 3e-5)


@pytest.mark.parametrize("extreme", [af.max, af.nanmin, norm(inf), af.median, af.nanmean])
def test_more_ties_than_float16_can_count_share_one_gradient(extreme):
    assert gradient(lambda x: extreme(af.broadcast_to(x, (COUNT,))), 1, "float16") == 1


def test_float16_gradients_are_the_same_traced_and_can_be_differentiated_again():
    x = af.asarray([300, 400], af.float16)
    expected = np.array([0.6, 0.8], np.float16)
    assert_array_equal(af.function(af.grad(linalg.vector_norm))(x).numpy(), expected)
    assert_array_equal(af.grad(af.function(linalg.vector_norm))(x).numpy(), expected)
    second = gradient(lambda x: af.grad(linalg.vector_norm)(x)[0], x, "float16")
    assert_allclose(second, [0.64 / 500, -0.48 / 500], 1e-3)


def test_a_float16_variable_gets_a_float16_gradient_from_another_worker(ctx):
    bias = af.Variable(np.zeros(2, np.float16), device=ctx.devices[0])
    with af.GradientTape() as tape:
        y = af.zeros((5000, 2), af.float16, device=ctx.devices[1]) + bias
    found = tape.gradient(y, bias)
    assert (found.dtype, found.device, found.tolist()) == (af.float16, bias.device, [5000, 5000])


def test_a_custom_gradient_gets_the_dtype_of_its_result():
    seen = []

    @af.custom_gradient
    def same(x):
        return x, lambda g: seen.append(g.dtype) or g

    assert gradient(lambda x: 3 * same(x), 1, "float16") == 3
    assert seen == [af.float16]


def test_a_float16_value_at_a_bound_that_was_rounded_gets_the_gradient():
    assert gradient(lambda x: af.clip(x, 0, 0.3), 0.3, "float16") == 1


@each_dtype
@pytest.mark.parametrize("fn", [af.tanh, nn.sigmoid, af.exp])
def test_a_rule_falls_back_on_the_result_if_the_operand_was_overwritten(fn, dtype):
    def overwriting(x):
        hidden = x + 0
        y = fn(hidden)
        hidden += 1
        return y

    assert_allclose(gradient(overwriting, 0.5, dtype), gradient(fn, 0.5, dtype), 2 * RTOL[dtype])


@each_dtype
def test_the_mean_of_a_large_window_is_exact(dtype):
    image = np.random.default_rng(0).random((1, 56, 56, 1)).astype(dtype)
    assert_allclose(nn.avg_pool2d(image, 56).item(), image.mean(dtype=float), RTOL[dtype])
    assert_allclose(gradient(partial(nn.avg_pool2d, window=56), image, dtype), 56**-2, RTOL[dtype])


@each_dtype
def test_layers_hold_at_the_ends_of_the_dtype(dtype):
    for size in sizes(dtype):
        image = np.full((1, 3, 3, 1), 4 * size, dtype)
        assert_array_equal(nn.avg_pool2d(image, 2, 1, "same").numpy(), image)
        row = np.array([-5 * size, 5 * size, 5 * size, -5 * size], dtype)
        assert_allclose(nn.layer_norm(row, epsilon=0).numpy(), [-1, 1, 1, -1], RTOL[dtype])
        assert_array_equal(nn.layer_norm(abs(row)).numpy(), 0)
        slopes = gradient(lambda x: nn.layer_norm(x, epsilon=0.25)[0], abs(row), dtype)
        assert_allclose(slopes, [1.5, -0.5, -0.5, -0.5], RTOL[dtype])
    ends = np.array([-inf, -np.finfo(dtype).max, np.finfo(dtype).max, inf], dtype)
    for gelu in (nn.gelu, approximate_gelu):
        assert_array_equal(gelu(ends).numpy(), np.maximum(ends, 0))
    assert_array_equal(nn.softmax(ends).numpy(), [0, 0, 0, 1])
    assert_array_equal(nn.log_softmax(ends).numpy(), [-inf, -inf, -inf, 0])


def test_layers_keep_small_values():
    assert nn.sigmoid(af.asarray(-12, af.float16)).item() == np.float16(1 / (1 + math.exp(12)))
    loss = nn.sparse_softmax_cross_entropy(np.float32([40, 0]), 0)
    assert_allclose(loss.item(), SMALL, 1e-5)
    assert_allclose(approximate_gelu(np.float32(-6)).item(), -8.4396e-11, 1e-4)


def test_float16_layers_count_past_the_largest_float16():
    zeros = af.zeros((COUNT, 2), af.float16)
    assert_array_equal(nn.softmax(zeros, axis=0).numpy(), np.float16(1 / COUNT))
    assert_array_equal(nn.log_softmax(zeros, axis=0).numpy(), np.float16(-math.log(COUNT)))
    images, filters = af.ones((1, 1, 1, 5000), af.float16), af.ones((1, 1, 5000, 1), af.float16)
    assert nn.conv2d(images, filters).item() == 5000
    images = af.ones((1, 300, 300, 1), af.float16)
    found = gradient(lambda f: af.mean(nn.conv2d(images, f)), [[[[1]]]], "float16")
    assert_allclose(found, 1, 2e-3)
