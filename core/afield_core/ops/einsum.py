"""Einstein summation."""

import math
from types import ModuleType
from typing import Any

import numpy as np

from afield_core.op import Effect, Op
from afield_core.ops.probing import probed_op
from afield_core.spec import Array, Shape, Spec

_MULTIPLY_ADD_NS = 0.4


def split_subscripts(subscripts: str) -> tuple[list[str], str]:
    """The term of each operand and of the result, with `.` for an ellipsis."""
    inputs, arrow, output = subscripts.replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        free = sorted(label for label in inputs if label.isalpha() and inputs.count(label) == 1)
        output = "." * ("." in inputs) + "".join(free)
    return inputs.split(","), output


def _lengths(terms: list[str], operands: tuple[Spec, ...]) -> dict[str, Shape]:
    """The axes that each label stands for, broadcast over the operands."""
    lengths: dict[str, Shape] = {}
    for term, operand in zip(terms, operands, strict=True):
        own: dict[str, Shape] = {}
        start = 0
        for label in term:
            stop = start + (operand.ndim - len(term) + 1 if label == "." else 1)
            axes, start = operand.shape[start:stop], stop
            if own.setdefault(label, axes) != axes:
                raise ValueError(
                    f"einsum's label {label!r} is on axes of unequal length in {operand.shape}"
                )
            try:
                lengths[label] = np.broadcast_shapes(lengths.get(label, ()), axes)
            except ValueError:
                raise ValueError(
                    f"einsum's label {label!r} stands for both {lengths[label]} and {axes}"
                ) from None
    return lengths


def _shape(*operands: Spec, subscripts: str, optimize: bool | str) -> Shape:
    terms, output = split_subscripts(subscripts)
    lengths = _lengths(terms, operands)
    return tuple(length for label in output for length in lengths.get(label, ()))


def _einsum_ns(*operands: Spec, subscripts: str, optimize: bool | str) -> float:
    """One loop over all labels, which is an upper bound when the order is optimized."""
    lengths = _lengths(split_subscripts(subscripts)[0], operands)
    return _MULTIPLY_ADD_NS * len(operands) * math.prod(map(math.prod, lengths.values()))


def _einsum(xp: ModuleType, *operands: Array, subscripts: str, optimize: bool | str) -> Any:
    result = xp.einsum(subscripts, *operands, optimize=optimize)
    if any(xp.may_share_memory(result, operand) for operand in operands):
        return xp.copy(result)
    return result


EINSUM = probed_op("einsum", _einsum, _shape, _einsum_ns)


def only_rearranges(subscripts: str) -> bool:
    """Whether there is one operand and nothing to sum, so that NumPy gives a view."""
    terms, output = split_subscripts(subscripts)
    return len(terms) == 1 and set(terms[0]) <= set(output)


def _einsum_view(xp: ModuleType, x: Array, *, subscripts: str) -> Any:
    return xp.einsum(subscripts, x)


def _infer_view(x: Spec, *, subscripts: str) -> Spec:
    if not only_rearranges(subscripts):
        raise ValueError(f"einsum {subscripts!r} gives no view")
    return x._replace(shape=_einsum_view(np, x.stand_in(), subscripts=subscripts).shape)


EINSUM_VIEW = Op("einsum_view", _infer_view, _einsum_view, effect=Effect.VIEW)
