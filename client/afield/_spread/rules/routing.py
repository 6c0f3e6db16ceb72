"""Sorts integer indices by the piece that owns the rows which they name."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from afield import _standard as xp
from afield._array.tensor import Tensor
from afield._dispatch import subscripts
from afield._dispatch.handle import Handle
from afield._spread import moving, queueing
from afield._spread.tensor import Cut, along, axis_of, held
from afield._spread.writing import broadcast_axis
from afield_core.ops.rules.inference import with_length
from afield_core.spec import Shape


class Batch(NamedTuple):
    """The picks of one chunk that lie in one piece."""

    piece: Tensor
    # Where they are in the chunk's `order`.
    span: slice
    # The index into the piece, on its device.
    indices: list[Any]


class Route(NamedTuple):
    """One chunk of the picks."""

    cut: Cut
    shape: Shape
    # Its picks in the order of their pieces, on its device. None if they are in that order.
    order: Tensor | None
    batches: list[Batch]


def routes(
    x: Tensor, indices: Sequence[Any], shape: Shape, axis: int, cuts: Sequence[Cut]
) -> list[Route]:
    """`indices` are for the first axes of `x`, and broadcast to `shape`, which `cuts` cut.

    It waits once, unless all are NumPy's arrays, and raises for one that is out of bounds.
    """
    own, pieces = axis_of(x) or 0, held(x)
    starts = np.cumsum([0, *(piece.shape[own] for piece in pieces)])
    shapes = [with_length(shape, axis, cut.length) for cut in cuts]
    chunks = zip(
        *[_index_parts(index, shape, axis, cuts, indices) for index in indices], strict=True
    )
    sortings = [
        _sorted(chunk, each, x.shape, own, starts)
        for chunk, each in zip(chunks, shapes, strict=True)
    ]
    found = []
    summaries = queueing.read_all([summary for _, _, summary in sortings])
    for (flat, order, _), summary, cut, each in zip(sortings, summaries, cuts, shapes, strict=True):
        for n, extremes in enumerate(summary[len(starts) :].reshape(-1, 2)):
            subscripts.require_all_within(extremes, n, x.shape[n])
        spans = [*map(slice, summary[: len(pieces)].tolist(), summary[1 : len(starts)].tolist())]
        used = [n for n, span in enumerate(spans) if span.stop > span.start]
        if len(used) > 1:
            flat = [index[order] for index in flat]
        batches = [Batch(pieces[n], spans[n], [index[spans[n]] for index in flat]) for n in used]
        for batch, n in zip(batches, used, strict=True):
            batch.indices[own] = batch.indices[own] - int(starts[n])
        found.append(
            Route(cut, each, moving.whole(order, cut.device) if len(used) > 1 else None, batches)
        )
    _deliver([batch for route in found for batch in route.batches])
    return found


def _index_parts(
    index: Any, shape: Shape, axis: int, cuts: Sequence[Cut], others: Sequence[Any]
) -> list[Any]:
    own = broadcast_axis(index, len(shape), axis)
    if any(isinstance(each, Handle) for each in others):
        return moving.parts(index, own, cuts)
    return [index if own is None else index[along(own, cut.start, cut.stop)] for cut in cuts]


def _sorted(
    chunk: Sequence[Any], shape: Shape, lengths: Shape, own: int, starts: Any
) -> tuple[list[Any], Any, Any]:
    """The flat indices, their order, and in one vector where each piece's begin and extremes."""
    lib: Any = xp if isinstance(chunk[0], Handle) else np
    flat = [
        lib.broadcast_to(index, shape).astype(np.intp, order="C").reshape(-1) for index in chunk
    ]
    extremes = [lib.stack([index.min(), index.max()]) for index in flat]
    rows = flat[own] = lib.where(flat[own] < 0, flat[own] + lengths[own], flat[own])
    # NumPy's stable sort of 16 bits is a radix sort.
    owners = lib.searchsorted(starts[1:-1], rows, side="right").astype(np.int16)
    order = lib.argsort(owners, stable=True)
    begins = lib.searchsorted(owners[order], np.arange(len(starts), dtype=np.int16))
    return flat, order, lib.concat([begins, *extremes])


def _deliver(batches: Sequence[Batch]) -> None:
    """Put each index on its piece's device."""
    places = [(batch, n) for batch in batches for n in range(len(batch.indices))]
    moves = [(batch.indices[n], batch.piece.device) for batch, n in places]
    if isinstance(moves[0][0], Handle):
        arrived = moving.moved(moves)
    else:
        arrived = list(itertools.starmap(moving.whole, moves))
    for (batch, n), index in zip(places, arrived, strict=True):
        batch.indices[n] = index
