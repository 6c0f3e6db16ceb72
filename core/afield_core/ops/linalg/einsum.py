"""Einstein summation."""

import math
import string
from types import ModuleType
from typing import Any

import numpy as np

from afield_core.op import Effect, Labels, Op, Recorded, Spreading, Term
from afield_core.ops.indexing import ARRAY, SCATTER_ADD, grid_line
from afield_core.ops.rules.inference import shape_of
from afield_core.ops.rules.probing import probed_op
from afield_core.ops.rules.spreading import trailing
from afield_core.ops.rules.widening import summing_dtype
from afield_core.spec import Array, Scalar, Shape, Spec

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


def einsum_labels(*operands: Spec | Scalar, subscripts: str, **_: Any) -> Labels:
    def spelled(term: str, spare: int) -> Term:
        before, ellipsis, after = term.partition(".")
        return (*before, *trailing(spare if ellipsis else 0), *after)

    terms, output = split_subscripts(subscripts)
    spares = [
        len(shape_of(x)) - len(term) + 1 if "." in term else 0
        for term, x in zip(terms, operands, strict=True)
    ]
    return Labels([*map(spelled, terms, spares)], spelled(output, max(spares)))


def _einsum_ns(*operands: Spec, subscripts: str, optimize: bool | str) -> float:
    """One loop over all labels, which is an upper bound when the order is optimized."""
    lengths = _lengths(split_subscripts(subscripts)[0], operands)
    return _MULTIPLY_ADD_NS * len(operands) * math.prod(map(math.prod, lengths.values()))


def _einsum(xp: ModuleType, *operands: Array, subscripts: str, optimize: bool | str) -> Any:
    result = xp.einsum(subscripts, *operands, optimize=optimize)
    if any(xp.may_share_memory(result, operand) for operand in operands):
        return xp.copy(result)
    return result


def _spelled_out(at: Recorded, result_rank: int) -> list[str]:
    """The terms of the operands and then of the result, with letters for each ellipsis."""
    subscripts = at.attributes["subscripts"]
    terms, output = split_subscripts(subscripts)
    ranks = [*(len(at.shape(each)) for each in range(at.count)), result_rank]
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    return [
        term.replace(".", spare[: rank - len(term) + 1][::-1])
        for term, rank in zip([*terms, output], ranks, strict=True)
    ]


def _gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    terms, shape = _spelled_out(at, g.ndim), at.shape(index)
    own = terms.pop(index)
    lengths = dict(zip(own, shape, strict=True))
    # An axis of length 1 may have been broadcast, so it is summed. An axis that only this operand
    # has was summed, so it is broadcast.
    kept = "".join(label for label in lengths if lengths[label] != 1 and label in "".join(terms))
    others = [at.operand(each) for each in range(at.count) if each != index]
    optimize = at.attributes.get("optimize", False)
    if not optimize:
        # NumPy then adds the terms one by one.
        summed: dict[str, int] = {}
        for term, x in zip(terms, [*others, g], strict=True):
            for label, length in zip(term, getattr(x, "shape", ()), strict=True):
                summed[label] = 1 if label in kept else max(length, summed.get(label, 1))
        g = xp.asarray(g, summing_dtype(g.dtype, math.prod(summed.values())))
    g = xp.einsum(f"{','.join(terms)}->{kept}", *others, g, optimize=optimize)
    if g.shape == shape:
        return g
    g = g[tuple(slice(None) if label in kept else None for label in lengths)]
    g = xp.broadcast_to(g, tuple(lengths.values()))
    if len(lengths) == len(own):
        return g
    lines = {label: grid_line(xp, g, axis, lengths[label]) for axis, label in enumerate(lengths)}
    diagonal = [lines[label] for label in own]
    return at.issue(SCATTER_ADD, g, *diagonal, pattern=(ARRAY,) * len(own), shape=shape)


EINSUM = probed_op(
    "einsum",
    _einsum,
    _shape,
    _einsum_ns,
    gradient=_gradient,
    spreading=Spreading(einsum_labels, "einsum"),
)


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


EINSUM_VIEW = Op(
    "einsum_view",
    _infer_view,
    _einsum_view,
    effect=Effect.VIEW,
    gradient=_gradient,
    spreading=Spreading(rule="diagonal"),
)
