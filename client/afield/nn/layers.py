"""Activations, normalization, embedding, dropout and the loss."""

import math

from afield import _standard as xp
from afield import special
from afield._arguments import Integers, integers, number
from afield._dispatch import apply
from afield._tensor import Operand, Tensor
from afield.random import Generator
from afield_core.ops import activations as ops


def relu(x: Operand, /) -> Tensor:
    """`maximum(x, 0)`, with the slope 0 at zero."""
    return apply(ops.RELU, x)


def sigmoid(x: Operand, /) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return apply(ops.SIGMOID, x)


def gelu(x: Operand, /, *, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function of `x`.

    That needs SciPy on the worker. The approximation by `tanh` does not.
    """
    x = xp.asarray(x)
    if approximate:
        return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x * xp.astype(special.ndtr(x), xp.result_type(x, 1.0), copy=False)


def softmax(x: Operand, /, axis: Integers = -1) -> Tensor:
    """`exp(x)`, scaled so that it sums to one along `axis`."""
    return apply(ops.SOFTMAX, xp.asarray(x), axis=integers(axis))


def log_softmax(x: Operand, /, axis: Integers = -1) -> Tensor:
    """The logarithm of `softmax`, accurate where that underflows."""
    return apply(ops.LOG_SOFTMAX, xp.asarray(x), axis=integers(axis))


def sparse_softmax_cross_entropy(logits: Operand, labels: Operand) -> Tensor:
    """The loss for each row of `logits`, whose last axis is the classes, given its class number."""
    return apply(ops.CROSS_ENTROPY, logits, labels)


def layer_norm(
    x: Operand,
    /,
    scale: Operand | None = None,
    offset: Operand | None = None,
    *,
    axis: Integers = -1,
    epsilon: float = 1e-5,
) -> Tensor:
    """`x` brought to mean 0 and variance 1 along `axis`, times `scale`, plus `offset`."""
    x, axes = xp.asarray(x), integers(axis)
    # Squares overflow float16 from 256 up.
    wide = xp.astype(x, xp.result_type(x, xp.float32), copy=False)
    centred = wide - xp.mean(wide, axis=axes, keepdims=True)
    variance = xp.mean(xp.square(centred), axis=axes, keepdims=True)
    result = xp.astype(centred / xp.sqrt(variance + epsilon), xp.result_type(x, 1.0), copy=False)
    if scale is not None:
        result = result * scale
    return result if offset is None else result + offset


def embedding(table: Operand, ids: Operand) -> Tensor:
    """The row of `table` for each id. As in indexing, a negative one counts from the end."""
    return xp.take(table, ids, axis=0)


def dropout(x: Operand, /, rate: float, rng: Generator, *, training: bool = True) -> Tensor:
    """Zeroes each element with probability `rate`, and scales the others up to keep the mean."""
    rate = float(number(rate))
    if not 0 <= rate < 1:
        raise ValueError(f"the share to drop must be at least 0 and below 1, not {rate}")
    if not isinstance(rng, Generator):
        raise TypeError("dropout draws on the worker. Pass it an af.random.default_rng(seed).")
    x = xp.asarray(x)
    if not training or rate == 0:
        return x
    return xp.where(rng.random(x.shape, xp.float32) < rate, 0, x / (1 - rate))
