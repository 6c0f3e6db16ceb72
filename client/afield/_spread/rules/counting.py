"""`nonzero`, `bincount`, `histogram` and `unique`: of each piece, with one wait for all."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from afield import _standard as xp
from afield._array.tensor import Tensor
from afield._dispatch import apply
from afield._spread import cutting, moving, queueing
from afield._spread.call import Call, Rule
from afield._spread.rules.reshaping import in_c_order
from afield._spread.tensor import Cut, axis_of, held, joined
from afield_core.ops import counting, indexing, sorting

# Whether each wants the first indices, the inverse and the counts.
_WANTED = {
    sorting.UNIQUE_ALL: (True, True, True),
    sorting.UNIQUE_COUNTS: (False, False, True),
    sorting.UNIQUE_INVERSE: (False, True, False),
    sorting.UNIQUE_VALUES: (False, False, False),
}
_SAMPLES_A_DEVICE = 32


def _nonzero(call: Call) -> Any:
    (x,) = call.operands
    axis = cutting.first_axis(x.shape)
    cuts = cutting.aligned([(x, axis)], x.shape[axis], call.group)
    found = queueing.together(call.op, [[part] for part in moving.parts(x, axis, cuts)])
    for positions, cut in zip(found, cuts, strict=True):
        positions[axis] = positions[axis] + cut.start
    return [joined(pieces, 0, call.group) for pieces in zip(*found, strict=True)]


def _paired(x: Any, weights: Sequence[Any], call: Call) -> tuple[list[Cut], list[list[Any]]]:
    """The cuts, and for each the parts of the values and of any weights."""
    axis = next(own for own in map(axis_of, (x, *weights)) if own is not None)
    cuts = cutting.aligned([(each, axis) for each in (x, *weights)], x.shape[axis], call.group)
    return cuts, [
        *map(list, zip(*[moving.parts(each, axis, cuts) for each in (x, *weights)], strict=True))
    ]


def _bincount(call: Call) -> Any:
    x, *weights = call.operands
    length = max(int(x.max()) + 1, call.attributes["minlength"])
    found = queueing.together(call.op, _paired(x, weights, call)[1], minlength=length)
    return moving.summed([counts for (counts,) in found], call.group)


def _histogram(call: Call) -> Any:
    (x, *weights), bins, bounds = call.operands, call.attributes["bins"], call.attributes["range"]
    edges = [weights.pop(0)] if bins is None else []
    is_plain = all(isinstance(w, Tensor | np.ndarray) and w.shape == np.shape(x) for w in weights)
    if (
        isinstance(bins, str)
        or not is_plain
        or all(axis_of(each) is None for each in (x, *weights))
    ):
        return NotImplemented
    if bins is not None and bounds is None:
        ends = xp.stack([xp.min(x), xp.max(x)])
        # It raises NumPy's error for a range that is not finite.
        call.on(moving.whole(ends, cutting.members(call.group)[0]), density=False)
        bounds = tuple(ends.numpy().astype(np.uint8 if x.dtype.kind == "b" else x.dtype))
    cuts, rows = _paired(x, weights, call)
    for each in edges:
        for row, part in zip(rows, moving.parts(each, None, cuts), strict=True):
            row.insert(1, part)
    found = queueing.together(call.op, rows, bins=bins, range=bounds, density=False)
    counts = moving.summed([each for each, _ in found], call.group)
    edges = moving.moved([(found[0][1], counts.device)])
    if call.attributes["density"]:
        with np.errstate(all="ignore"):
            counts = counts / xp.astype(xp.diff(edges[0]), xp.float64) / counts.sum()
    return [counts, *edges]


def _unique(call: Call) -> Any:
    """Each piece's distinct values go to the worker that has their range, which merges them."""
    (x,) = call.operands
    if call.attributes.get("axis") is not None and x.ndim > 1:
        return NotImplemented
    wanted = _WANTED.get(call.op) or call.attributes["wanted"]
    has_index, has_inverse, has_counts = wanted
    options = {"axis": None, "equal_nan": call.attributes.get("equal_nan", False)}
    pieces = in_c_order(x, call) if has_index or has_inverse else held(x)
    local = _uniques(pieces, wanted, options)
    devices, bounds = _ranges([each[0] for each in local], call)

    def by_range(arrays: Sequence[Tensor]) -> list[Tensor]:
        parts = [
            (array[ends[n] : ends[n + 1]], device)
            for n, device in enumerate(devices)
            for array, ends in zip(arrays, bounds, strict=True)
        ]
        here, count = moving.moved(parts), len(arrays)
        return [moving.concat(here[at : at + count], 0) for at in range(0, len(here), count)]

    values = by_range([each[0] for each in local])
    for each in local:
        # Their memory is needed for the merge.
        each[0] = None
    merged = _uniques(values, (has_index, has_inverse or has_counts, False), options)
    del values
    results: list[Tensor] = [joined([each[0] for each in merged], 0, call.group)]
    if has_index:
        starts = itertools.accumulate((piece.size for piece in pieces), initial=0)
        firsts = by_range([each[1] + start for each, start in zip(local, starts, strict=False)])
        results.append(
            joined([a[b[1]] for a, b in zip(firsts, merged, strict=True)], 0, call.group)
        )
    if has_inverse:
        results.append(_inverse(local, merged, bounds, call).reshape(x.shape))
    if has_counts:
        counts = [
            apply(indexing.SCATTER_ADD, each, b[2], pattern=(indexing.ARRAY,), shape=b[0].shape)
            for each, b in zip(by_range([each[3] for each in local]), merged, strict=True)
        ]
        results.append(joined(counts, 0, call.group))
    return results


def _uniques(pieces: Sequence[Tensor], wanted: Any, options: dict[str, Any]) -> list[list[Any]]:
    """For each piece: its values, first indices, inverse and counts, or None for each unwanted."""
    found = queueing.together(counting.UNIQUE, [[x] for x in pieces], wanted=wanted, **options)
    return [[each.pop(0) if is_wanted else None for is_wanted in (True, *wanted)] for each in found]


def _ranges(values: Sequence[Tensor], call: Call) -> tuple[Sequence[Any], list[list[int]]]:
    """The devices that merge, and where each one's range begins and ends in each sorted vector."""
    devices, count = cutting.members(call.group), sum(each.size for each in values)
    if moving.is_little(count * values[0].itemsize, 0, call.group):
        return devices[:1], [[0, each.size] for each in values]
    step = max(count // (_SAMPLES_A_DEVICE * len(devices)), 1)
    samples = np.sort(np.concatenate(queueing.read_all([each[::step] for each in values])))
    # NaNs all go last, where they can be merged.
    samples = samples[samples == samples]
    picks = np.arange(1, len(devices)) * len(samples) // len(devices)
    splitters = samples[picks if len(samples) else []]
    places = queueing.read_all([xp.searchsorted(each, splitters) for each in values])
    bounds = [[0, *at.tolist(), each.size] for at, each in zip(places, values, strict=True)]
    return devices[: len(splitters) + 1], bounds


def _inverse(local: list[Any], merged: list[Any], bounds: list[list[int]], call: Call) -> Tensor:
    starts = itertools.accumulate((each[0].size for each in merged), initial=0)
    ranks = [each[2] + start for each, start in zip(merged, starts, strict=False)]
    taken, pieces = [0] * len(merged), []
    for (_, _, inverse, _), ends in zip(local, bounds, strict=True):
        own = []
        for n, (start, stop) in enumerate(itertools.pairwise(ends)):
            own.append((ranks[n][taken[n] : taken[n] + stop - start], inverse.device))
            taken[n] += stop - start
        pieces.append(moving.concat(moving.moved(own), 0)[inverse])
    return joined(pieces, 0, call.group)


RULES: dict[str, Rule] = {
    "bincount": _bincount,
    "histogram": _histogram,
    "nonzero": _nonzero,
    "unique": _unique,
}
