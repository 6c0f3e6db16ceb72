"""Reads and writes through one mask, in blocks on several threads."""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from afield_core import blocks
from afield_core.blocks import Block
from afield_core.spec import Array, Spec
from afield_service.worker.ops.kernel_env import KernelEnv

# A block of the mask, and where the elements that it picks lie among all that are picked.
_Part: TypeAlias = tuple[Block, slice]

# A prime, so that the sample meets every column.
_SAMPLED_ONE_IN = 251
_SHORT_RUN = 16


def is_ragged(mask: Array) -> bool:
    """Whether it changes often. NumPy copies runs of elements, and is slow if they are short."""
    if not mask.flags.c_contiguous:
        return True
    flat = mask.reshape(-1)
    changes = flat[:-1:_SAMPLED_ONE_IN] != flat[1::_SAMPLED_ONE_IN]
    return bool(np.count_nonzero(changes) * _SHORT_RUN > changes.size)


def read(x: Array, mask: Array, env: KernelEnv) -> Array:
    """`x[mask]`, for a mask of the same shape."""
    parts = _counted(mask, 1, env)
    spec = Spec((parts[-1][1].stop,), x.dtype)
    env.memory.require(spec.nbytes)
    picked = env.memory.empty(spec)

    def work(share: Iterator[_Part]) -> None:
        for block, place in share:
            env.check()
            part, picks = x[block], mask[block]
            if part.flags.c_contiguous and is_ragged(picks):
                # The other modes fill a buffer first.
                part.take(np.flatnonzero(picks), out=picked[place], mode="clip")
            else:
                picked[place] = part[picks]

    env.crew.share(parts, work, env.block_threads)
    return picked


def write(target: Array, value: Any, mask: Array, env: KernelEnv) -> Callable[[], None] | None:
    """How to do `target[mask] = value`, for a mask of the leading axes."""
    rest = target.shape[mask.ndim :]
    if np.ndim(value) > 1 + len(rest):
        return None
    has_a_row_each = np.ndim(value) > len(rest) and len(value) != 1
    parts = _counted(mask, math.prod(rest), env)
    if has_a_row_each and parts[-1][1].stop != len(value):
        # NumPy words the refusal.
        return None

    def work(share: Iterator[_Part]) -> None:
        for block, place in share:
            env.check()
            target[block][mask[block]] = value[place] if has_a_row_each else value

    return lambda: env.crew.share(parts, work, env.block_threads)


def _counted(mask: Array, row_size: int, env: KernelEnv) -> list[_Part]:
    """Each element of the mask stands for `row_size` of the array's."""
    most = env.block_size // (row_size or 1) or 1
    parts, stop = [], 0
    for block in blocks.cut_evenly(mask.shape, most, env.block_threads):
        env.check()
        start, stop = stop, stop + int(np.count_nonzero(mask[block]))
        parts.append((block, slice(start, stop)))
    return parts
