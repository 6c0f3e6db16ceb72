"""The activations and the loss of neural networks. They need no SciPy."""

from collections.abc import Callable
from typing import Any

from afield_core.op import Gradient, Op, Recorded, Spreading
from afield_core.ops.elementwise import TANH_GRADIENT, elementwise
from afield_core.ops.rules.chain_rule import operand_or, reduced_axes
from afield_core.ops.rules.inference import require_floating, spec_of
from afield_core.ops.rules.probing import probed_op
from afield_core.ops.rules.spreading import ALONG, stacked_labels
from afield_core.ops.rules.widening import HALF, SINGLE, total, working_dtype
from afield_core.spec import Array, Scalar, Shape, Spec


def sigmoid_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    """A sigmoid is `(1 + tanh(x / 2)) / 2`."""
    x = operand_or(at, lambda y: xp.log(y) - xp.log1p(-y))
    return 0.25 * at.issue(TANH_GRADIENT, g, 0.5 * x)


def _sigmoid(xp: Any, x: Array | Scalar) -> Any:
    if getattr(x, "dtype", None) == HALF:
        return xp.asarray(_sigmoid(xp, xp.asarray(x, SINGLE)), HALF)
    # Far below zero the exponential overflows, and the quotient is rightly 0.
    return 1 / (1 + xp.exp(-1.0 * x))


def _gate(xp: Any, g: Array | Scalar, is_open: Array | Scalar) -> Any:
    """`where(is_open, g, 0)`. A product is several times as fast, but infinity times 0 is NaN."""
    is_open = xp.asarray(is_open, bool)
    passed = g * is_open
    return xp.where(is_open, passed, False) if xp.isnan(passed).any() else passed


def _gate_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return None if index else at.issue(GATE, g, at.operand(1))


GATE = elementwise("nn.gate", _gate, cost=2, gradient=_gate_gradient)
RELU = elementwise(
    "nn.relu",
    lambda xp, x: xp.maximum(x, 0),
    gradient=lambda xp, at, g, index: at.issue(GATE, g, at.result() > 0),
)
SIGMOID = elementwise("nn.sigmoid", _sigmoid, cost=8, gradient=sigmoid_gradient)


def _shifted(xp: Any, x: Array, axis: int | Shape) -> Any:
    """So that no exponential overflows. It is in at least single precision, for the sum's sake."""
    x = xp.asarray(x, dtype=xp.result_type(x.dtype, xp.float32))
    top = xp.max(x, axis=axis, keepdims=True)
    if xp.isinf(top).any():
        # Elements at plus infinity share all the weight.
        return xp.where(x == xp.inf, 0, x - top)
    return x - top


def _softmax(xp: Any, x: Array, *, axis: int | Shape) -> Any:
    weights = xp.exp(_shifted(xp, x, axis))
    weights /= total(xp, weights, axis)
    return xp.asarray(weights, dtype=x.dtype)


def _log_softmax(xp: Any, x: Array, *, axis: int | Shape) -> Any:
    shifted = _shifted(xp, x, axis)
    # The largest weight is 1, and stays out of the sum: it would round the small ones away.
    is_top = shifted == 0
    ties = xp.sum(is_top, axis=axis, dtype=xp.intp, keepdims=True) - 1
    shifted -= xp.log1p(total(xp, xp.exp(shifted) - is_top, axis) + xp.astype(ties, shifted.dtype))
    return xp.asarray(shifted, dtype=x.dtype)


def _through_softmax(xp: Any, y: Any, g: Any, axis: int | Shape) -> Any:
    # Where one weight is nearly 1, the first difference cancels and the second restores it.
    for _ in range(2):
        g = g - total(xp, g * y, axis)
    return y * g


def softmax_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return _through_softmax(xp, at.result(), g, reduced_axes(at))


def through_log_softmax(xp: Any, y: Any, g: Any, axis: int | Shape) -> Any:
    """`g - exp(y) * sum(g)`, in a form that holds where a weight is nearly 1."""
    return xp.exp(y) * (g - total(xp, g, axis)) - g * xp.expm1(y)


def _log_softmax_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return through_log_softmax(xp, at.result(), g, reduced_axes(at))


def _normalizing(name: str, kernel: Callable[..., Any], gradient: Gradient) -> Op:
    def shape(x: Spec, *, axis: int | Shape) -> Shape:
        require_floating(name, x)
        return x.shape

    return probed_op(f"nn.{name}", kernel, shape, 12.0, gradient=gradient, spreading=ALONG)


SOFTMAX = _normalizing("softmax", _softmax, softmax_gradient)
LOG_SOFTMAX = _normalizing("log_softmax", _log_softmax, _log_softmax_gradient)


def _infer_cross_entropy(first: Spec | Scalar, second: Spec | Scalar) -> Spec:
    logits, labels = spec_of(first), spec_of(second)
    if labels.dtype.kind not in "iu":
        raise TypeError(
            f"labels are class numbers, not {labels.dtype}. Pass the logits first, and take "
            "argmax of one-hot labels."
        )
    require_floating("cross-entropy", logits)
    if not logits.ndim or not logits.shape[-1] or labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"logits of shape {logits.shape} need classes on their last axis, and a label for "
            f"each row, not labels of shape {labels.shape}"
        )
    return Spec(labels.shape, logits.dtype)


def _positions(xp: Any, labels: Any, classes: int) -> Any:
    labels = xp.asarray(labels)
    # A negative index would count from the end.
    if xp.any(wrong := (labels < 0) | (labels >= classes)):
        raise IndexError(f"labels must lie from 0 to {classes - 1}, unlike {labels[wrong][0]}")
    return xp.astype(labels, xp.int64)[..., None]


def _cross_entropy(xp: Any, logits: Array, labels: Array | Scalar) -> Any:
    positions = _positions(xp, labels, logits.shape[-1])
    return -xp.take_along_axis(_log_softmax(xp, logits, axis=-1), positions, axis=-1)[..., 0]


def _infer_cross_entropy_slope(logits: Spec | Scalar, labels: Spec | Scalar) -> Spec:
    return Spec(spec_of(logits).shape, _infer_cross_entropy(logits, labels).dtype)


def _cross_entropy_slope(xp: Any, logits: Array, labels: Array | Scalar) -> Any:
    """The softmax, less 1 at the label. That is minus the other weights, which does not cancel."""
    positions = _positions(xp, labels, logits.shape[-1])
    slope = _softmax(xp, xp.asarray(logits, working_dtype(logits.dtype)), axis=-1)
    xp.put_along_axis(slope, positions, 0, axis=-1)
    xp.put_along_axis(slope, positions, -total(xp, slope, -1), axis=-1)
    return xp.asarray(slope, logits.dtype)


def _cross_entropy_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return g[..., None] * at.issue(CROSS_ENTROPY_SLOPE, at.operand(0), at.operand(1))


def _cross_entropy_second_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return _through_softmax(xp, at.issue(SOFTMAX, at.operand(0), axis=-1), g, -1)


CROSS_ENTROPY = Op(
    "nn.sparse_softmax_cross_entropy",
    _infer_cross_entropy,
    _cross_entropy,
    gradient=_cross_entropy_gradient,
    cost=14.0,
    spreading=Spreading(stacked_labels(1)),
)
CROSS_ENTROPY_SLOPE = Op(
    "nn.cross_entropy_slope",
    _infer_cross_entropy_slope,
    _cross_entropy_slope,
    gradient=_cross_entropy_second_gradient,
    cost=14.0,
    spreading=Spreading(stacked_labels(1)),
)
