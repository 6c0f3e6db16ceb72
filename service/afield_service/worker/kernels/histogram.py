"""A histogram with bins of one width, counted in blocks on several threads."""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from afield_core.spec import Array
from afield_service.worker.ops.kernel_env import KernelEnv

_Found = TypeVar("_Found")

# NumPy adds weights up in blocks of this size too, so the sums have its bits.
_BLOCK_SIZE = 2**16
# With more, the blocks' counts would take much memory, and long to add up.
_MOST_BINS = 4096
# For fewer values, NumPy is done before this is set up.
_LEAST_SIZE = 2**15
_WIDEST_MARGIN = 0.01
_NEAR_AT_MOST_ONE_IN = 8


def in_blocks(
    operands: list[Any], env: KernelEnv, *, bins: Any, range: Any, density: bool
) -> Callable[[], list[Array]] | None:
    """How to count it, if the operands are values and their weights, without gaps."""
    if type(bins) is not int or not 0 < bins <= _MOST_BINS:
        return None
    if not all(type(x) is np.ndarray and x.flags.c_contiguous for x in operands):
        return None
    if operands[0].dtype.kind not in "iuf" or operands[-1].shape != operands[0].shape:
        return None
    if (size := operands[0].size) < _LEAST_SIZE:
        return None
    x, *weights = (each.reshape(-1) for each in operands)

    def count() -> list[Array]:
        bounds = range
        if bounds is None:
            ends = np.array(_each(size, env, lambda block: (x[block].min(), x[block].max())))
            bounds = ends.min(), ends.max()
            if not np.isfinite(bounds).all():
                # NumPy words the refusal.
                np.histogram(ends, bins)
        edges = np.histogram_bin_edges(x[:1], bins, bounds)
        is_plain = x.dtype == edges.dtype and operands[-1].dtype.kind != "c"
        margin = _margin(edges) if is_plain else math.inf

        def count_in(block: slice) -> Array:
            values, weight = x[block], weights[0][block] if weights else None
            places = _places(values, edges, margin) if margin < _WIDEST_MARGIN else None
            if places is None:
                return np.histogram(values, bins, bounds, weights=weight)[0]
            found = np.bincount(places, weight, minlength=bins + 2)[1:-1]
            return found if weight is None else found.astype(weight.dtype)

        counts, *others = _each(size, env, count_in)
        for more in others:
            counts += more
        if density:
            counts = counts / np.diff(edges).astype(float) / counts.sum()
        return [counts, edges]

    return count


def _margin(edges: Array) -> float:
    """In bins: more than rounding has moved an edge, and can move a value's place among them."""
    limits, bins = np.finfo(edges.dtype), len(edges) - 1
    width = (float(edges[-1]) - float(edges[0])) / bins
    if not float(limits.tiny / limits.eps) < width < float(limits.max) / len(edges):
        return math.inf
    moved = np.abs((edges - edges[0]) / width - np.arange(bins + 1)).max()
    return float(moved) + 16 * float(limits.eps) * len(edges)


def _places(values: Array, edges: Array, margin: float) -> Array | None:
    """Each value's bin, counted from 1, with one more at each end for those outside, and for NaN.

    NumPy compares each value with two edges, which is most of its time. Only one that is within
    `margin` of an edge needs that. None if many are, as rounded values can be.
    """
    bins = len(edges) - 1
    scaled = values - edges[0]
    scaled *= bins / (float(edges[-1]) - float(edges[0]))
    scaled += 1 + margin
    scaled.clip(0.5, bins + 1.5, out=scaled)
    if np.isnan(scaled.max()):
        scaled[np.isnan(scaled)] = 0.5
    whole = np.floor(scaled)
    scaled -= whole
    places: Array = whole.astype(np.intp)
    (near,) = (scaled < 2 * margin).nonzero()
    if near.size > values.size // _NEAR_AT_MOST_ONE_IN:
        return None
    if near.size:
        # The last bin has its upper edge too.
        places[near] = edges.searchsorted(values[near], "right") - (values[near] == edges[-1])
    return places


def _each(size: int, env: KernelEnv, find: Callable[[slice], _Found]) -> list[_Found]:
    """What is found in each block, in their order."""
    starts, found = range(0, size, _BLOCK_SIZE), {}

    def work(share: Iterator[int]) -> None:
        for start in share:
            env.check()
            found[start] = find(slice(start, start + _BLOCK_SIZE))

    env.crew.share(starts, work, env.block_threads)
    return [found[start] for start in starts]
