"""Reductions and scans across the spread axis: of each piece, and then combined in their order."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from afield import _standard as xp
from afield._array.tensor import Tensor
from afield._beyond import linalg
from afield._dispatch import apply
from afield._spread import moving
from afield._spread.call import Call, Rule
from afield._spread.tensor import SpreadTensor, along, axis_of, joined
from afield_core.op import Op
from afield_core.ops import reductions as ops
from afield_core.ops import statistics
from afield_core.ops.linalg.products import VECTOR_NORM
from afield_core.ops.special.functions import LOGSUMEXP
from afield_core.spec import Shape
from afield_proto.limits import MiB

# What is as large as a piece and only a step on the way is built in blocks, to take little memory.
_BLOCK_BYTES, _MOST_BLOCKS = 8 * MiB, 64


class _Reduction:
    """One call, whose axes include the spread one."""

    def __init__(self, call: Call, axes: Shape) -> None:
        self.call, self.axes, self.x = call, axes, call.operands[0]
        self.axis: int = self.x._placed.axis
        self.count = math.prod(self.x.shape[each] for each in axes)
        self.options = {k: v for k, v in call.attributes.items() if k not in ("axis", "keepdims")}

    def partials(self, op: Op, pieces: Any = None, **options: Any) -> Tensor:
        """The op's result for each piece, joined on the first device along the spread axis."""
        each = [
            apply(op, piece, axis=self.axes, keepdims=True, **options)
            for piece in (self.x._pieces if pieces is None else pieces)
        ]
        return moving.collected(each, self.axis, self.call.group)

    def combined(self, op: Op, partials: Tensor, **options: Any) -> Tensor:
        return apply(op, partials, axis=self.axes, keepdims=True, **options)

    def total(self, op: Op, pieces: Any, dtype: Any) -> Tensor:
        return self.combined(ops.SUM, self.partials(op, pieces, dtype=dtype), dtype=dtype)

    def blocks(self, piece: Tensor, itemsize: int) -> list[Tensor]:
        length = piece.shape[self.axis]
        rows = -(-length // min(-(-piece.size * itemsize // _BLOCK_BYTES), _MOST_BLOCKS))
        return [piece[along(self.axis, start, start + rows)] for start in range(0, length, rows)]

    def working_dtype(self, *, divides: bool = False) -> Any:
        dtype = self.options.get("dtype") or (self.x.dtype if divides else self.call.spec.dtype)
        if divides and dtype.kind in "biu" and not self.options.get("dtype"):
            return np.dtype(float)
        return np.dtype(np.float32) if dtype == np.float16 else dtype


def _twice(second: Op | None = None) -> Callable[[_Reduction], Tensor]:
    def way(r: _Reduction) -> Tensor:
        options = r.options | ({"dtype": r.working_dtype()} if "dtype" in r.options else {})
        partials = r.partials(r.call.op, **options)
        if second or options.get("ord") == 0:
            return r.combined(second or ops.SUM, partials, dtype=partials.dtype)
        return r.combined(r.call.op, partials, **options)

    return way


def _product(r: _Reduction) -> Tensor:
    """Each worker goes on from the one before: a piece's own product may overflow."""
    if (dtype := r.working_dtype()).kind not in "fc":
        return _twice(ops.PROD)(r)
    axes = sorted(r.axes)
    carried: list[Tensor] = []
    for piece in r.x._pieces:
        carried = moving.moved([(each, piece.device) for each in carried])
        for block in r.blocks(piece, dtype.itemsize):
            factors = xp.where(xp.isnan(block), 1, block) if _skips_nan(r) else block
            factors = xp.moveaxis(xp.astype(factors, dtype, copy=False), axes, range(len(axes)))
            rows = factors.reshape(-1, *factors.shape[len(axes) :])
            carried = [xp.prod(moving.concat([*carried, rows], 0), axis=0, keepdims=True)]
    return carried[0]


def _skips_nan(r: _Reduction) -> bool:
    return r.call.op.name.startswith("nan") and r.x.dtype.kind in "fc"


def _count(r: _Reduction) -> Any:
    if not _skips_nan(r):
        return r.count
    return r.total(ops.SUM, (~xp.isnan(piece) for piece in r.x._pieces), np.dtype(np.intp))


def _mean(r: _Reduction, count: Any = None) -> Tensor:
    op = statistics.NANSUM if _skips_nan(r) else ops.SUM
    total = r.total(op, None, r.working_dtype(divides=True))
    with np.errstate(invalid="ignore"):
        return xp.astype(total / (_count(r) if count is None else count), total.dtype, copy=False)


def _variance(r: _Reduction) -> Tensor:
    """In two passes, as in NumPy: a sum of squares would lose the digits that the mean takes."""
    count, cuts = _count(r), r.x._placed.cuts
    mean = _mean(r, count)
    dtype, sums = np.zeros((), mean.dtype).real.dtype, []
    for piece, here in zip(r.x._pieces, moving.parts(mean, None, cuts), strict=True):
        blocks = r.blocks(piece, mean.itemsize)
        each = [r.combined(ops.SUM, _squares(r, block, here), dtype=dtype) for block in blocks]
        sums.append(sum(each[1:], each[0]))
    squares = r.combined(ops.SUM, moving.collected(sums, r.axis, r.call.group), dtype=dtype)
    freedom = count - r.options.get("correction", r.options.get("ddof", 0))
    if _skips_nan(r):
        variance = squares / xp.where(freedom > 0, freedom, np.nan)
    else:
        variance = squares / max(freedom, 0)
    return xp.sqrt(variance) if r.call.op.name.endswith("std") else variance


def _squares(r: _Reduction, block: Tensor, mean: Tensor) -> Tensor:
    deviations = xp.where(xp.isnan(block), 0, block - mean) if _skips_nan(r) else block - mean
    if deviations.dtype.kind == "c":
        return deviations.real * deviations.real + deviations.imag * deviations.imag
    return deviations * deviations


def _position(extreme: Op, plain: Op, absent: float = 0) -> Callable[..., Tensor]:
    """Of equal extremes, and of NaNs, the first in C order wins."""

    def way(r: _Reduction) -> Tensor:
        axis, pieces, found = r.call.attributes["axis"], r.x._pieces, []
        skips = _skips_nan(r)
        if skips:
            pieces = [xp.where(xp.isnan(piece), absent, piece) for piece in pieces]
        inner = math.prod(r.x.shape[r.axis + 1 :]) if axis is None else 1
        for piece, cut in zip(pieces, r.x._placed.cuts, strict=True):
            place = apply(plain, piece, axis=axis, keepdims=True)
            if axis is None:
                place = place + place // (cut.length * inner) * (
                    (r.x.shape[r.axis] - cut.length) * inner
                )
            found.append(place + cut.start * inner)
        places, values = moving.collected(found, r.axis, r.call.group), r.partials(extreme, pieces)
        wins = (values == r.combined(extreme, values)) | (values != values)
        first = r.combined(ops.MIN, xp.where(wins, places, r.x.size))
        if not skips:
            return first
        # This fails as NumPy does, where a slice has only NaN.
        missing = r.combined(ops.ALL, r.partials(ops.ALL, map(xp.isnan, r.x._pieces)))
        zeros: Tensor = r.call.on(xp.where(missing, np.nan, 0.0)[None], axis=0, keepdims=False)
        return first + zeros

    return way


_WAYS: dict[Op, Callable[[_Reduction], Tensor]] = {
    **dict.fromkeys((ops.ALL, ops.ANY, ops.MAX, ops.MIN, ops.SUM), _twice()),
    **dict.fromkeys((statistics.NANMAX, statistics.NANMIN, VECTOR_NORM, LOGSUMEXP), _twice()),
    **dict.fromkeys((ops.COUNT_NONZERO, statistics.NANSUM), _twice(ops.SUM)),
    **dict.fromkeys((ops.PROD, statistics.NANPROD), _product),
    **dict.fromkeys((ops.MEAN, statistics.NANMEAN), _mean),
    **dict.fromkeys((ops.STD, ops.VAR, statistics.NANSTD, statistics.NANVAR), _variance),
    ops.ARGMAX: _position(ops.MAX, ops.ARGMAX),
    ops.ARGMIN: _position(ops.MIN, ops.ARGMIN),
    statistics.NANARGMAX: _position(ops.MAX, ops.ARGMAX, -np.inf),
    statistics.NANARGMIN: _position(ops.MIN, ops.ARGMIN, np.inf),
}


def _reduce(call: Call) -> Any:
    (x,), axis = call.operands, call.attributes["axis"]
    if axis_of(x) is None:
        return NotImplemented
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    # With few rows, the pieces' results are nearly as large as the pieces.
    is_light = moving.is_little(call.spec.nbytes * len(x._pieces), x.nbytes, call.group)
    if x._placed.axis not in axes or not (is_light or call.spec.size == 1):
        return NotImplemented
    return _WAYS[call.op](_Reduction(call, axes)).reshape(call.spec.shape)


def _matrix_norm(call: Call) -> Any:
    (x,), order = call.operands, call.attributes["ord"]
    if axis_of(x) is None or x._placed.axis < x.ndim - 2:
        return NotImplemented
    if order in ("fro", None):
        norms = linalg.vector_norm(x, axis=(-2, -1))
    elif order == "nuc":
        norms = linalg.svdvals(x).sum(-1)
    else:
        axis = -2 if abs(order) == 1 else -1
        lines = linalg.svdvals(x) if abs(order) == 2 else linalg.vector_norm(x, axis=axis, ord=1)
        norms = lines.max(-1) if order > 0 else lines.min(-1)
    return norms.reshape(call.spec.shape)


def _scan(call: Call) -> Any:
    (x,) = call.operands
    if (axis := axis_of(x)) is None or (call.attributes["axis"] or 0) % x.ndim != axis:
        return NotImplemented
    if call.op is not ops.CUMULATIVE_SUM or call.spec.dtype == np.float16:
        # A piece's own product may overflow where the whole does not.
        initial = call.attributes["include_initial"]
        return in_turn(
            lambda rows, first: call.on(rows, include_initial=initial and first), x, axis
        )
    first, last = call.on(x._pieces[0]), along(axis, -1, None)
    later = [call.on(piece, include_initial=False) for piece in x._pieces[1:]]
    carries = [first[last]]
    for scan in later:
        (carries[-1],) = moving.moved([(carries[-1], scan.device)])
        carries.append(carries[-1] + scan[last])
    return joined([first, *(later.pop(0) + carry for carry in carries[:-1])], axis, call.group)


def in_turn(scan: Callable[[Tensor, bool], Tensor], x: SpreadTensor, axis: int) -> Tensor:
    """Each worker goes on from the last row of the one before. `scan` is told who is first."""
    scans = [scan(x._pieces[0], True)]
    for piece in x._pieces[1:]:
        (carry,) = moving.moved([(scans[-1][along(axis, -1, None)], piece.device)])
        rows = moving.concat([carry, xp.astype(piece, carry.dtype, copy=False)], axis)
        scans.append(scan(rows, False)[along(axis, 1, None)].copy("K"))
    return joined(scans, axis, x.device)


RULES: dict[str, Rule] = {"matrix_norm": _matrix_norm, "reduce": _reduce, "scan": _scan}
