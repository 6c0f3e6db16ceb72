"""Ops that count values. Where the values decide the shapes, the caller waits."""

from types import ModuleType
from typing import Any

from afield_core.op import DataDependent, NotDifferentiable, Op, Recorded, Spreading, ZeroD
from afield_core.ops.rules.inference import probe, spec_of
from afield_core.ops.sorting import MERGES
from afield_core.spec import Array, Scalar, Spec

_MOST_BINS_TRIED = 2**16


def _bincount(xp: ModuleType, x: Array, weights: Array | None = None, *, minlength: int) -> Any:
    return xp.bincount(x, weights=weights, minlength=minlength)


def _infer_bincount(x: Spec | Scalar, *weights: Spec | Scalar, minlength: int) -> DataDependent:
    probe(_bincount, x, *weights, minlength=min(minlength, 1))
    if any(spec_of(each).shape != spec_of(x).shape for each in weights):
        raise ValueError("bincount needs one weight for each value")
    return DataDependent()


def _bincount_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return xp.take(g, at.operand(0))


BINCOUNT = Op(
    "bincount",
    _infer_bincount,
    _bincount,
    cost=2.0,
    gradient=_bincount_gradient,
    spreading=Spreading(rule="bincount"),
)


def _histogram(
    xp: ModuleType, x: Array, *rest: Array, bins: int | str | None, range: Any, density: bool
) -> Any:
    """The operands after `x` are the edges if `bins` is None, and then any weights."""
    edges, *weights = rest if bins is None else (bins, *rest)
    counts, found = xp.histogram(x, edges, range, density, *weights)
    return [counts, xp.copy(found)]


def _infer_histogram(
    x: Spec | Scalar, *rest: Spec, bins: int | str | None, range: Any, density: bool
) -> list[Spec] | DataDependent:
    """A count of bins and a range decide the shapes and errors. Otherwise the caller waits."""
    # Of any other operands, the kernel's own checks are to reach the caller.
    is_plain = all(isinstance(each, Spec) and each.shape == spec_of(x).shape for each in (x, *rest))
    has_fixed_bins = range is not None and type(bins) is int and bins <= _MOST_BINS_TRIED
    if not (has_fixed_bins and is_plain and spec_of(x).dtype.kind in "iuf"):
        return DataDependent(2)
    tried = probe(_histogram, x, *rest, bins=bins, range=range, density=density)
    return [Spec(each.shape, each.dtype) for each in tried]


def _histogram_ns(*operands: Spec | Scalar, bins: int | str | None, **_: object) -> float:
    edges = max(bins, 0) if isinstance(bins, int) else 0
    return 8.0 * (edges + sum(spec_of(x).size for x in operands))


HISTOGRAM = Op(
    "histogram",
    _infer_histogram,
    _histogram,
    cost=_histogram_ns,
    typed_attributes=("range",),
    gradient=NotDifferentiable("it counts. For a weighted sum in each bin, use bincount"),
    spreading=Spreading(rule="histogram"),
)


def _unique(xp: ModuleType, x: Array, *, wanted: tuple[bool, bool, bool], **options: Any) -> Any:
    """`wanted` asks for the first indices, the inverse and the counts."""
    return xp.unique(x, *wanted, **options)


def _infer_unique(x: Spec | Scalar, *, wanted: tuple[bool, ...], **options: Any) -> DataDependent:
    probe(_unique, x, wanted=wanted, **options)
    return DataDependent(1 + sum(wanted))


UNIQUE = Op(
    "unique",
    _infer_unique,
    _unique,
    cost=60.0,
    gradient=MERGES,
    zero_d=ZeroD.ARRAY,
    spreading=Spreading(rule="unique"),
)
