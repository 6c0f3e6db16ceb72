"""Runs a large reduction in blocks, with a check for a cancel between them.

Ops go by name here, since each kind combines its blocks by an algorithm of its own. Only built-in
ops are sent here, so no plugin's name can be mistaken for one.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from afield_core import blocks
from afield_core.blocks import Block
from afield_core.ops.reductions import reduced_shape
from afield_core.spec import Array, Spec
from afield_service.worker.ops.definition import Definition
from afield_service.worker.ops.kernel_env import KernelEnv

_COMBINED_BY: dict[str, np.ufunc] = {
    "all": np.logical_and,
    "any": np.logical_or,
    "count_nonzero": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "prod": np.multiply,
    "sum": np.add,
}
# A reduction builds little, so its blocks can be larger than elementwise ones.
_BLOCKS_IN_ONE = 2
_BLOCKS_IN_A_ROUND = 256
# So that a thread which starts late leaves little for the others to wait for.
_PARTS_FOR_A_THREAD = 2


def by_rows(definition: Definition, x: Array, env: KernelEnv) -> Callable[[], Array] | None:
    """How to share out a reduction of the last axes. Each row is reduced whole, as NumPy does."""
    axis, threads = definition.attributes["axis"], env.block_threads
    if axis is None or threads == 1 or x.ndim < 2 or not (x.size and x.flags.c_contiguous):
        return None
    # Other dtypes go through NumPy's buffers, whose ends decide how a sum is rounded.
    if x.dtype.char not in "fdFD" or definition.attributes.get("dtype") is not None:
        return None
    axes = sorted(normalize_axis_tuple(axis, x.ndim))
    if not axes or not axes[0] or axes != list(range(axes[0], x.ndim)):
        return None
    # NumPy drops an axis of one element, and may then choose another loop.
    count = min(_PARTS_FOR_A_THREAD * threads, len(x) // 2)
    if count < 2:
        return None
    parts = np.array_split(x, count)

    def work(share: Iterator[int]) -> None:
        for number in share:
            env.check()
            parts[number] = definition.kernel(parts[number])

    def run() -> Array:
        env.crew.share(range(count), work, threads)
        return np.concat(parts)

    return run


class Reduction:
    """One reduction of one array, cut into blocks.

    It runs on afield-kernel. The threads that work on its blocks each write keys of their own, so
    there is no lock.
    """

    def __init__(self, definition: Definition, x: Array, env: KernelEnv) -> None:
        self._definition, self._x, self._env = definition, x, env
        self._axis = definition.attributes["axis"]
        every = range(x.ndim)
        self._axes = normalize_axis_tuple(every if self._axis is None else self._axis, x.ndim)
        self._count = math.prod(x.shape[axis] for axis in self._axes)
        self._most = env.block_size * _BLOCKS_IN_ONE

    @property
    def filler(self) -> Callable[[Array], None] | None:
        """How to fill the result, if it can be done in blocks."""
        name, x, options = self._definition.op.name, self._x, self._definition.attributes
        if not x.size:
            return None
        if name in ("argmax", "argmin"):
            return self._find
        # A zero in one block and an overflow in another would make NaN, where NumPy keeps the zero.
        can_overflow = name == "prod" and np.dtype(options.get("dtype") or x.dtype).kind in "fc"
        # Partial results in float16, or in a dtype of the caller's, could round differently.
        if x.dtype != np.float16 and (options.get("dtype") is None or name in ("sum", "prod")):
            if name in _COMBINED_BY and options.get("dtype") != np.float16 and not can_overflow:
                combine = _COMBINED_BY[name]
                return lambda out: self._combine(out, lambda block: self._kernel(x[block]), combine)
            if name == "mean":
                return self._mean
            if name in ("var", "std"):
                return self._spread
        is_small = self._count * self._definition.cost_ns / x.size <= self._env.step_ns
        return self._each_whole if is_small else None

    def run(self) -> Array:
        corner, fill = blocks.corner(self._x), self.filler
        try:
            sample = self._kernel(corner)
        except ValueError:
            # nanargmax refuses a corner that is all NaN, which says nothing of the whole.
            sample = self._kernel(np.ones_like(corner))
        assert fill
        spec = Spec(reduced_shape(self._x.shape, self._axes, keepdims=True), sample.dtype)
        out = self._env.memory.empty(spec, blocks.order_of(sample))
        fill(out)
        return out if self._definition.attributes["keepdims"] else out.squeeze(self._axes)

    def _kernel(self, part: Array) -> Array:
        return np.asarray(self._definition.kernel(part, keepdims=True))

    def _blocks(self, order: blocks.Order, most: int) -> Iterator[tuple[Block, Block, bool]]:
        """Each block, its place in the result, and whether it is the first for that place."""
        for cut in blocks.cut(tuple(self._x.shape[axis] for axis in order), most):
            self._env.check()
            block = tuple(cut[order.index(axis)] for axis in range(len(cut)))
            place = tuple(slice(1) if at in self._axes else part for at, part in enumerate(block))
            yield block, place, not any(block[axis].start for axis in self._axes)

    def _combine(self, out: Array, partial: Callable[[Block], Any], combine: np.ufunc) -> None:
        total = out
        if combine is np.add and out.dtype in (np.float32, np.complex64) and out.size <= self._most:
            # Added one by one in single precision, the blocks would lose what NumPy's pairs keep.
            total = np.empty_like(out, np.promote_types(out.dtype, np.float64))
        for place, is_first, part in self._partials(partial, out.size):
            if is_first:
                total[place] = part
            else:
                combine(total[place], part, out=total[place])
        if total is not out:
            out[...] = total

    def _partials(
        self, partial: Callable[[Block], Any], size: int
    ) -> Iterator[tuple[Block, bool, Any]]:
        """In the blocks' order, so that the number of threads changes no bit of the result."""
        env, found = self._env, {}

        def work(share: Iterator[tuple[int, tuple[Block, Block, bool]]]) -> None:
            for number, (block, place, is_first) in share:
                env.check()
                found[number] = place, is_first, partial(block)

        # A round's partial results together are no larger than a block.
        per_round = min(max(self._most // size, 1), _BLOCKS_IN_A_ROUND)
        remaining = self._blocks(blocks.order_of(self._x), self._most)
        while taken := list(itertools.islice(remaining, per_round)):
            env.crew.share(enumerate(taken), work, env.block_threads)
            yield from map(found.pop, range(len(taken)))

    def _each_whole(self, out: Array) -> None:
        order = sorted(blocks.order_of(self._x), key=self._axes.__contains__)
        for block, place, _ in self._blocks(order, max(self._most, self._count)):
            out[place] = self._kernel(self._x[block])

    def _mean(self, out: Array) -> None:
        x, axes = self._x, self._axes
        self._combine(out, lambda block: x[block].sum(axes, out.dtype, keepdims=True), np.add)
        out /= self._count

    def _spread(self, out: Array) -> None:
        x, axes = self._x, self._axes
        mean = np.empty_like(out, x.dtype if x.dtype.kind == "c" else out.dtype)
        self._mean(mean)
        centre = np.broadcast_to(mean, x.shape)

        def squares(block: Block) -> Any:
            deviation = x[block] - centre[block]
            deviation *= deviation.conj()
            return deviation.real.sum(axes, keepdims=True)

        self._combine(out, squares, np.add)
        out /= max(self._count - self._definition.attributes["correction"], 0)
        if self._definition.op.name == "std":
            np.sqrt(out, out=out)

    def _find(self, out: Array) -> None:
        """Blocks come in C order, and a later one wins only where NumPy would pick it."""
        x, axis = self._x, self._axis
        best = np.empty(out.shape, x.dtype)
        for block, place, is_first in self._blocks(range(x.ndim), self._most):
            part = x[block]
            found = self._kernel(part)
            if axis is None:
                values = part.flat[found]
                found += np.ravel_multi_index([cut.start for cut in block], x.shape)
            else:
                values = np.take_along_axis(part, found, axis)
                found += block[axis].start
            if not is_first:
                pair = np.stack([best[place], values])
                wins = getattr(pair, self._definition.op.name)(axis=0) == 1
                values = np.where(wins, values, best[place])
                found = np.where(wins, found, out[place])
            best[place], out[place] = values, found
