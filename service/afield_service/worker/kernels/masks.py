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


def read(x: Array, mask: Array, env: KernelEnv) -> Array:
    """`x[mask]`, for a mask of the same shape."""
    parts = _counted(mask, 1, env)
    spec = Spec((parts[-1][1].stop,), x.dtype)
    env.memory.require(spec.nbytes)
    picked = env.memory.empty(spec)

    def work(share: Iterator[_Part]) -> None:
        for block, place in share:
            env.check()
            picked[place] = x[block][mask[block]]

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
