"""The values of `af.nn`, against SciPy and plain loops."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, special, stats

import afield as af
from afield import nn

pytestmark = pytest.mark.usefixtures("ctx")
RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(2, 7, 6, 3))
LOGITS = np.array([[-1000, -3, 0, 0.5, 2], [1000, 999, -np.inf, 0, 1]])


def in_format(x, data_format):
    return x.transpose(0, 3, 1, 2) if data_format == "NCHW" else x


@pytest.mark.parametrize(
    ("dtype", "rtol"), [("float16", 2e-2), ("float32", 1e-5), ("float64", 1e-12)]
)
@pytest.mark.parametrize(
    ("layer", "reference"),
    [
        (nn.relu, lambda x: np.where(x > 0, x, 0)),
        (nn.sigmoid, special.expit),
        (nn.gelu, lambda x: x * stats.norm.cdf(x)),
        (nn.softmax, lambda x: special.softmax(x, axis=-1)),
        (nn.log_softmax, lambda x: special.log_softmax(x, axis=-1)),
        (lambda x: nn.softmax(x, axis=0), lambda x: special.softmax(x, axis=0)),
        (lambda x: nn.layer_norm(x, epsilon=0), lambda x: stats.zscore(x, axis=-1)),
    ],
)
def test_a_layer_keeps_its_dtype_and_does_not_overflow(layer, reference, dtype, rtol):
    x = np.nan_to_num(LOGITS, neginf=-900)
    found = layer(x.astype(dtype)).numpy()
    assert found.dtype == dtype
    assert_allclose(found, reference(x), rtol=rtol, atol=rtol * 1e-3)


def test_the_approximate_gelu_is_close_to_the_exact_one():
    x = np.linspace(-6, 6, 50)
    assert_allclose(nn.gelu(x, approximate=True).numpy(), x * stats.norm.cdf(x), atol=5e-4)


def test_layer_norm_scales_and_offsets():
    scale, offset = RNG.normal(size=(2, 6, 3))
    mean, variance = (f(IMAGES, axis=(2, 3), keepdims=True) for f in (np.mean, np.var))
    found = nn.layer_norm(IMAGES, scale, offset, axis=(2, 3), epsilon=0.1)
    assert_allclose(found.numpy(), (IMAGES - mean) / np.sqrt(variance + 0.1) * scale + offset)


def test_cross_entropy_and_its_gradient_hold_for_extreme_and_masked_logits():
    labels = np.array([0, 1])
    losses = nn.sparse_softmax_cross_entropy(LOGITS, labels)
    assert_allclose(losses.numpy(), special.logsumexp(LOGITS, axis=1) - LOGITS[[0, 1], labels])
    gradient = af.grad(lambda x: nn.sparse_softmax_cross_entropy(x, labels).sum())(LOGITS)
    assert_allclose(gradient.numpy(), special.softmax(LOGITS, axis=1) - np.eye(5)[labels])


@pytest.mark.parametrize("label", [-1, 5])
def test_a_label_that_is_no_class_fails_the_loss(label):
    with pytest.raises(IndexError, match=f"from 0 to 4, unlike {label}"):
        nn.sparse_softmax_cross_entropy(LOGITS, [0, label]).numpy()


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
@pytest.mark.parametrize(
    ("strides", "dilations", "padding", "sides"),
    [
        ((1, 1), (1, 1), "valid", ((0, 0), (0, 0))),
        ((1, 1), (1, 1), "SAME", ((1, 1), (0, 1))),
        ((2, 3), (1, 1), " same ", ((1, 1), (0, 0))),
        ((1, 2), (2, 3), "same", ((2, 2), (1, 1))),
        ((2, 1), (1, 2), 2, ((2, 2), (2, 2))),
        ((1, 1), (1, 1), (0, 1), ((0, 0), (1, 1))),
        ((1, 1), (1, 1), [[3, 0], [1, 2]], ((3, 0), (1, 2))),
    ],
)
def test_conv2d_is_scipys_correlation(strides, dilations, padding, sides, data_format):
    filters = RNG.normal(size=(3, 2, 3, 4))
    spread = np.zeros((2 * dilations[0] + 1, dilations[1] + 1, 3, 4))
    spread[:: dilations[0], :: dilations[1]] = filters
    padded = np.pad(IMAGES, ((0, 0), *sides, (0, 0)))
    planes = [signal.correlate(padded, spread[None, ..., n], "valid") for n in range(4)]
    expected = np.concat(planes, axis=3)[:, :: strides[0], :: strides[1]]
    x = in_format(IMAGES, data_format)
    found = nn.conv2d(x, filters, strides, padding, data_format, dilations)
    assert_allclose(found.numpy(), in_format(expected, data_format), atol=1e-12)


def test_a_batch_that_is_convolved_in_parts_is_whole():
    x, filters = RNG.normal(size=(37, 30, 30, 4)), RNG.normal(size=(3, 3, 4, 1))
    expected = signal.correlate(x, filters[None, ..., 0], "valid")
    assert_allclose(nn.conv2d(x, filters).numpy(), expected, atol=1e-10)


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
@pytest.mark.parametrize(("pool", "reduce"), [(nn.max_pool2d, np.max), (nn.avg_pool2d, np.mean)])
@pytest.mark.parametrize(
    ("window", "strides", "padding", "tops", "lefts"),
    [
        (2, None, "valid", [0, 2, 4], [0, 2, 4]),
        (3, 2, "same", [-1, 1, 3, 5], [0, 2, 4]),
        (3, (4, 3), 1, [-1, 3], [-1, 2]),
    ],
)
def test_pooling_ignores_padding(pool, reduce, window, strides, padding, tops, lefts, data_format):
    x = IMAGES - 10
    expected = np.empty((2, len(tops), len(lefts), 3))
    for row, top in enumerate(tops):
        for column, left in enumerate(lefts):
            pixels = x[:, max(top, 0) : top + window, max(left, 0) : left + window]
            expected[:, row, column] = reduce(pixels, axis=(1, 2))
    found = pool(in_format(x, data_format), window, strides, padding, data_format)
    assert_allclose(found.numpy(), in_format(expected, data_format))


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
def test_a_bias_goes_to_the_channels_when_all_axes_are_as_long(data_format):
    x, bias = RNG.normal(size=(3, 3, 3, 3)), np.array([1.0, 10, 100])
    found = nn.bias_add(in_format(x, data_format), bias, data_format.lower())
    assert_array_equal(found.numpy(), in_format(x + bias, data_format))


def test_embedding_looks_up_rows():
    table, ids = RNG.normal(size=(5, 3)), np.array([[4, 0], [4, 1]])
    assert_array_equal(nn.embedding(table, ids).numpy(), table[ids])


@pytest.mark.parametrize("wrap", [lambda fn: fn, af.function], ids=["eager", "traced"])
def test_dropout_draws_a_new_mask_on_each_call_and_its_gradient_uses_it(wrap):
    rng, reference = af.random.default_rng(7), np.random.default_rng(7)

    @wrap
    def dropped(x):
        with af.GradientTape() as tape:
            tape.watch(x)
            y = nn.dropout(x, 0.75, rng)
        return y, tape.gradient(y, x)

    for _ in range(3):
        y, gradient = dropped(af.full(50, 2, af.float32))
        kept = reference.random(50, np.float32) >= 0.75
        assert y.dtype == af.float32
        assert_array_equal(y.numpy(), 8 * kept)
        assert_array_equal(gradient.numpy(), 4 * kept)
    assert nn.dropout(y, 0.75, rng, training=False) is y


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.conv2d(IMAGES[0], np.ones((1, 1, 3, 1))), ValueError, "four axes NHWC"),
        (lambda: nn.conv2d(IMAGES, np.ones((1, 1, 7, 1))), ValueError, "3 channels.*data_format"),
        (lambda: nn.conv2d(IMAGES, np.ones((3, 3))), ValueError, "height, width, channels"),
        (lambda: nn.max_pool2d(IMAGES, 8), ValueError, "does not fit"),
        (lambda: nn.max_pool2d(IMAGES, 2, 0), ValueError, "strides must be"),
        (lambda: nn.max_pool2d(IMAGES, 2, padding="full"), ValueError, '"valid", "same"'),
        (lambda: nn.max_pool2d(IMAGES, 2, padding=-1), ValueError, "padding must be"),
        (lambda: nn.avg_pool2d(IMAGES, 2, padding=2), ValueError, "hold no pixel"),
        (lambda: nn.avg_pool2d(IMAGES.astype(int), 2), TypeError, "astype"),
        (lambda: nn.softmax(np.arange(3)), TypeError, "astype"),
        (lambda: nn.bias_add(IMAGES, np.ones(3), "NCHW"), ValueError, "Check data_format"),
        (lambda: nn.bias_add(IMAGES, np.ones(3), "CHWN"), ValueError, '"NHWC" or "NCHW"'),
        (lambda: nn.sparse_softmax_cross_entropy([0, 1], LOGITS), TypeError, "logits first"),
        (lambda: nn.sparse_softmax_cross_entropy(LOGITS, [[0], [1]]), ValueError, "each row"),
        (lambda: nn.dropout(LOGITS, 1, af.random.default_rng(0)), ValueError, "below 1"),
        (lambda: nn.dropout(LOGITS, 0.5, RNG), TypeError, "af.random.default_rng"),
    ],
)
def test_a_mistake_raises_at_the_call(call, error, message):
    with pytest.raises(error, match=message):
        call()
