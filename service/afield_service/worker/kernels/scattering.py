"""Assignment through index arrays or a mask, in blocks."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from afield_core import blocks
from afield_core.ops import indexing
from afield_core.spec import Array
from afield_service.worker.kernels.job import Job


def in_blocks(
    target: Array, value: Any, indices: list[Any], pattern: indexing.Pattern, job: Job
) -> Callable[[], None] | None:
    """How to do `target[indices] = value`, if the arrays index the leading axes."""
    count = pattern.count(indexing.ARRAY)
    if not count or any(entry not in (indexing.WHOLE, Ellipsis) for entry in pattern[count:]):
        return None
    if any(np.may_share_memory(target, operand) for operand in (value, *indices)):
        return None
    if all(index.dtype.kind in "iu" for index in indices):
        indices = list(np.broadcast_arrays(*indices))
        rest = target.shape[count:]
        if np.ndim(value) > indices[0].ndim + len(rest):
            return None
        if np.ndim(value):
            value = np.broadcast_to(value, indices[0].shape + rest)

        def assign(block: blocks.Block) -> None:
            part = value[block] if np.ndim(value) else value
            target[tuple(index[block] for index in indices)] = part

    elif count == 1 and not np.ndim(value) and indices[0].shape == target.shape[: indices[0].ndim]:
        rest = target.shape[indices[0].ndim :]

        def assign(block: blocks.Block) -> None:
            target[block][indices[0][block]] = value

    else:
        return None

    def run() -> None:
        # On one thread and in order, so that of two writes to one place the later one stays.
        for block in blocks.cut(indices[0].shape, job.block_size // (math.prod(rest) or 1) or 1):
            job.check()
            assign(block)

    return run if indices[0].ndim else None
