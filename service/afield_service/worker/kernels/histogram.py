"""A histogram with bins of one width, counted in blocks on several threads."""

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
    if (size := operands[0].size) <= _BLOCK_SIZE:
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
        counts, *others = _each(
            size,
            env,
            lambda block: np.histogram(x[block], bins, bounds, False, *[w[block] for w in weights])[
                0
            ],
        )
        for more in others:
            counts += more
        if density:
            counts = counts / np.diff(edges).astype(float) / counts.sum()
        return [counts, edges]

    return count


def _each(size: int, env: KernelEnv, find: Callable[[slice], _Found]) -> list[_Found]:
    """What is found in each block, in their order."""
    starts, found = range(0, size, _BLOCK_SIZE), {}

    def work(share: Iterator[int]) -> None:
        for start in share:
            env.check()
            found[start] = find(slice(start, start + _BLOCK_SIZE))

    env.crew.share(starts, work, env.block_threads)
    return [found[start] for start in starts]
