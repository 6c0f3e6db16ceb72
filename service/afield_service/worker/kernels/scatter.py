"""Assignment through index arrays or a mask, in blocks.

Those of index arrays run on one thread and in order, so that of two writes to one place the later
one stays.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from afield_core import blocks
from afield_core.ops import indexing
from afield_core.spec import Array, Shape
from afield_service.worker.kernels import masks
from afield_service.worker.ops.kernel_env import KernelEnv

Assignment: TypeAlias = Callable[[], None]


def in_blocks(
    target: Array, value: Any, indices: list[Any], pattern: indexing.Pattern, env: KernelEnv
) -> Assignment | None:
    """How to do `target[indices] = value`, if the arrays index the leading axes."""
    count = pattern.count(indexing.ARRAY)
    if not count or any(entry not in (indexing.WHOLE, Ellipsis) for entry in pattern[count:]):
        return None
    if any(np.may_share_memory(target, operand) for operand in (value, *indices)):
        return None
    if not any(index.ndim for index in indices):
        return None
    if all(index.dtype.kind in "iu" for index in indices):
        return _through_positions(target, value, list(np.broadcast_arrays(*indices)), env)
    if count == 1 and indices[0].size and indices[0].shape == target.shape[: indices[0].ndim]:
        return masks.write(target, value, indices[0], env)
    return None


def _through_positions(
    target: Array, value: Any, indices: list[Array], env: KernelEnv
) -> Assignment | None:
    shape, rest = indices[0].shape, target.shape[len(indices) :]
    if np.ndim(value) > len(shape + rest):
        return None
    if np.ndim(value):
        value = np.broadcast_to(value, shape + rest)
    for index, length in zip(indices, target.shape, strict=False):
        for block in _checked_blocks(shape, (), env):
            if index.size and not -length <= index[block].min() <= index[block].max() < length:
                # NumPy words the refusal, and writes nothing before it.
                return None

    def assign() -> None:
        for block in _checked_blocks(shape, rest, env):
            part = value[block] if np.ndim(value) else value
            target[tuple(index[block] for index in indices)] = part

    return assign


def _checked_blocks(shape: Shape, rest: Shape, env: KernelEnv) -> Iterator[blocks.Block]:
    """Blocks of an index, each element of which selects an array of the shape `rest`."""
    for block in blocks.cut(shape, env.block_size // (math.prod(rest) or 1) or 1):
        env.check()
        yield block
