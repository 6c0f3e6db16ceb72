"""The labels that families of ops share, which tell along what axes they can run in pieces."""

from collections.abc import Callable
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from afield_core.op import Family, Labels, Op, Spreading, Term
from afield_core.ops.rules.inference import shape_of
from afield_core.spec import Scalar, Spec


def whole(operand: Spec | Scalar) -> Term:
    return (None,) * len(shape_of(operand))


def trailing(rank: int) -> Term:
    """Counted from the last axis, as broadcasting pairs them."""
    return tuple(range(-rank, 0))


def free_but(x: Spec | Scalar, axis: Any) -> Term:
    """A label for each axis but those named. None names all of them."""
    rank = len(shape_of(x))
    needed = range(rank) if axis is None or not rank else normalize_axis_tuple(axis, rank, "", True)
    return tuple(None if each in needed else each for each in range(rank))


def along_labels(*operands: Spec | Scalar, axis: Any, **_: Any) -> Labels:
    """Each line along `axis` is worked on by itself. Only the first operand has lines."""
    term = free_but(operands[0], axis)
    return Labels([term, *map(whole, operands[1:])], term)


def reduced_labels(
    x: Spec | Scalar, *levels: Spec | Scalar, axis: Any, keepdims: bool, **_: Any
) -> Labels:
    """A second operand holds quantiles, whose axes lead."""
    term, others = free_but(x, axis), [*map(whole, levels)]
    kept = term if keepdims else tuple(label for label in term if label is not None)
    return Labels([term, *others], sum(others, ()) + kept)


def stacked_labels(*cores: int) -> Callable[..., Labels]:
    """Operands end in so many axes that are needed whole, and those before broadcast."""

    def labels(*operands: Spec | Scalar, **_: Any) -> Labels:
        ranks = [len(shape_of(x)) for x in operands]
        stacks = [max(rank - core, 0) for rank, core in zip(ranks, cores + (0,) * len(ranks))]  # noqa: B905
        terms = [trailing(n) + (None,) * (rank - n) for n, rank in zip(stacks, ranks, strict=True)]
        return Labels(terms, trailing(max(stacks)))

    return labels


def each_of(place: int) -> Spreading:
    """One operand's elements are worked on one by one, and the others are needed whole."""

    def labels(*operands: Spec | Scalar, **_: Any) -> Labels:
        term = trailing(len(shape_of(operands[place])))
        return Labels([term if n == place else whole(x) for n, x in enumerate(operands)], term)

    return Spreading(labels)


ELEMENTWISE = Spreading(stacked_labels())
ALONG = Spreading(along_labels)
REDUCED = Spreading(reduced_labels)
COMBINED = Spreading(reduced_labels, "reduce")
MATRICES = Spreading(stacked_labels(2))
_BY_FAMILY = {Family.ELEMENTWISE: ELEMENTWISE, Family.REDUCTION: REDUCED}


def spreading_of(op: Op) -> Spreading:
    return op.spreading or _BY_FAMILY.get(op.family) or Spreading()
