"""Activations, normalization, embedding, dropout and the loss."""

from __future__ import annotations

import math

from afield import _standard as xp
from afield import special
from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply, as_operand
from afield._dispatch.arguments import Integers, integers, number
from afield._dispatch.late_bound import namespace
from afield.random import Generator
from afield_core.dtypes import DType
from afield_core.ops.nn import activations as ops
from afield_core.ops.rules.scaling import deviations
from afield_core.ops.rules.widening import count_along, total, working_dtype

# Beyond it either form of `gelu` is `relu`, to the last digit of float64.
_GELU_REACH = 40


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
    wide, dtype = _widened(x)
    near = xp.where(abs(wide) > _GELU_REACH, 0, wide)
    if approximate:
        # This is `(1 + tanh(u)) / 2`, which would cancel below zero.
        share = sigmoid(math.sqrt(8 / math.pi) * near * (1 + 0.044715 * xp.square(near)))
    else:
        share = special.ndtr(near)
    return xp.asarray(xp.where(wide > _GELU_REACH, wide, near * share), dtype)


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
    (wide, dtype), axes = _widened(x), integers(axis)
    centred, unit = deviations(namespace, wide, axes, least_unit=abs(epsilon) ** 0.5)
    variance = total(namespace, xp.square(centred), axes) / count_along(wide.shape, axes)
    result = centred / xp.sqrt(variance + epsilon / unit / unit)
    for combine, given in ((xp.multiply, scale), (xp.add, offset)):
        if given is not None:
            operand = as_operand(given)
            result, dtype = combine(result, operand), xp.result_type(dtype, operand)
    return xp.asarray(result, dtype)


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
    wide, dtype = _widened(x)
    return xp.asarray(xp.where(rng.random(x.shape, xp.float32) < rate, 0, wide / (1 - rate)), dtype)


def _widened(x: Operand) -> tuple[Tensor, DType]:
    """`x` in the dtype to compute in, and the dtype of the result."""
    x = xp.asarray(x)
    dtype = xp.result_type(x, 1.0)
    return xp.asarray(x, working_dtype(dtype)), dtype
