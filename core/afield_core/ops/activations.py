"""The activations and the loss of neural networks. They need no SciPy."""

from collections.abc import Callable
from typing import Any

from afield_core.op import Gradient, Op, Recorded
from afield_core.ops.chain_rule import by_result
from afield_core.ops.elementwise import elementwise
from afield_core.ops.inference import require_floating, spec_of
from afield_core.ops.probing import probed_op
from afield_core.spec import Array, Scalar, Shape, Spec


def _sigmoid(xp: Any, x: Array | Scalar) -> Any:
    # Far below zero the exponential overflows, and the quotient is rightly 0.
    return 1 / (1 + xp.exp(-1.0 * x))


RELU = elementwise(
    "nn.relu",
    lambda xp, x: xp.maximum(x, 0),
    gradient=lambda xp, at, g, index: g * (at.result() > 0),
)
SIGMOID = elementwise("nn.sigmoid", _sigmoid, cost=8, gradient=by_result(lambda xp, y: y * (1 - y)))


def _shifted(xp: Any, x: Array, axis: int | Shape) -> Any:
    """So that no exponential overflows. It is in at least single precision, for the sum's sake."""
    x = xp.asarray(x, dtype=xp.result_type(x.dtype, xp.float32))
    return x - xp.max(x, axis=axis, keepdims=True)


def _softmax(xp: Any, x: Array, *, axis: int | Shape) -> Any:
    weights = xp.exp(_shifted(xp, x, axis))
    weights /= xp.sum(weights, axis=axis, keepdims=True)
    return xp.asarray(weights, dtype=x.dtype)


def _log_softmax(xp: Any, x: Array, *, axis: int | Shape) -> Any:
    shifted = _shifted(xp, x, axis)
    shifted -= xp.log(xp.sum(xp.exp(shifted), axis=axis, keepdims=True))
    return xp.asarray(shifted, dtype=x.dtype)


def softmax_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    y = at.result()
    return y * (g - xp.sum(g * y, axis=at.attributes["axis"], keepdims=True))


def log_softmax_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return g - xp.exp(at.result()) * xp.sum(g, axis=at.attributes["axis"], keepdims=True)


def _normalizing(name: str, kernel: Callable[..., Any], gradient: Gradient) -> Op:
    def shape(x: Spec, *, axis: int | Shape) -> Shape:
        require_floating(name, x)
        return x.shape

    return probed_op(f"nn.{name}", kernel, shape, 12.0, gradient=gradient)


SOFTMAX = _normalizing("softmax", _softmax, softmax_gradient)
LOG_SOFTMAX = _normalizing("log_softmax", _log_softmax, log_softmax_gradient)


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


def _cross_entropy(xp: Any, logits: Array, labels: Array | Scalar) -> Any:
    labels, classes = xp.asarray(labels), logits.shape[-1]
    # A negative index would count from the end.
    if xp.any(wrong := (labels < 0) | (labels >= classes)):
        raise IndexError(f"labels must lie from 0 to {classes - 1}, unlike {labels[wrong][0]}")
    positions = xp.astype(labels, xp.int64)[..., None]
    return -xp.take_along_axis(_log_softmax(xp, logits, axis=-1), positions, axis=-1)[..., 0]


def _cross_entropy_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    logits = at.operand(0)
    labels = xp.asarray(at.operand(1), device=g.device)
    is_label = labels[..., None] == xp.arange(logits.shape[-1], device=g.device)
    return g[..., None] * (at.issue(SOFTMAX, logits, axis=-1) - is_label)


CROSS_ENTROPY = Op(
    "nn.sparse_softmax_cross_entropy",
    _infer_cross_entropy,
    _cross_entropy,
    gradient=_cross_entropy_gradient,
    cost=14.0,
)
