"""Runs a large matrix product in tiles, with a check for a cancel between them.

The tiles depend on shapes alone, so every run gives the same bits.
"""

import itertools
import math
from collections.abc import Callable

import numpy as np

from afield_core import blocks
from afield_core.ops.linalg.products import MATMUL
from afield_core.spec import Array, Spec
from afield_service.worker.ops.kernel_env import KernelEnv


def matmul(x1: Array, x2: Array, env: KernelEnv) -> Array:
    spec = MATMUL.infer(Spec(x1.shape, x1.dtype), Spec(x2.shape, x2.dtype))
    assert isinstance(spec, Spec)
    sample = np.asarray(np.matmul(blocks.corner(x1), blocks.corner(x2)))
    result = env.memory.empty(spec, blocks.order_of(sample))

    out = result
    if x2.ndim == 1:
        x2, out = x2[:, None], out[..., None]
    if x1.ndim == 1:
        x1, out = x1[None], out[..., None, :]
    stack = out.shape[:-2]
    x1, x2 = (np.broadcast_to(x, stack + x.shape[-2:]) for x in (x1, x2))

    def cost_ns(rows: int, columns: int, inner: int) -> float:
        operands = [Spec((rows, inner), x1.dtype), Spec((inner, columns), x2.dtype)]
        return MATMUL.estimate_ns(operands, {}, spec)

    lengths = (*out.shape[-2:], x1.shape[-1])
    # A small product costs more in overhead than in arithmetic.
    at_once = int(env.step_ns / (cost_ns(*lengths) + 100))
    if at_once or not all(lengths):
        for block in blocks.cut(stack, max(at_once, 1)):
            env.check()
            np.matmul(x1[block], x2[block], out=out[block])
        return result
    # Partial sums in float16 would lose what NumPy keeps in float32.
    tile = _tile(lengths, cost_ns, env.step_ns, splits_inner=spec.dtype != np.float16)
    for index in np.ndindex(stack):
        _product(x1[index], x2[index], out[index], tile, env)
    return result


def _tile(
    lengths: tuple[int, ...], cost_ns: Callable[..., float], step_ns: float, *, splits_inner: bool
) -> list[int]:
    """Close to a cube, which packs the least for its arithmetic, but twice as deep as wide."""
    parts, tile = [1, 1, 1], list(lengths)
    while cost_ns(*tile) > step_ns:
        reach = [tile[0], tile[1], tile[2] / 2 if splits_inner else 0]
        longest = reach.index(max(reach))
        if tile[longest] == 1:
            break
        parts[longest] += math.ceil(parts[longest] / 8)
        tile[longest] = math.ceil(lengths[longest] / parts[longest])
    return tile


def _product(x1: Array, x2: Array, out: Array, tile: list[int], env: KernelEnv) -> None:
    # NumPy does half the work for a matrix times its own transpose, and so must the tiles.
    is_symmetric = x1.__array_interface__ == x2.T.__array_interface__
    height, width, depth = tile
    if is_symmetric:
        height = width = math.isqrt(height * width)
    partial = np.empty((height, width), out.dtype) if depth < len(x2) else None
    for top, left in itertools.product(range(0, len(x1), height), range(0, out.shape[1], width)):
        rows, columns = slice(top, top + height), slice(left, left + width)
        target = out[rows, columns]
        if is_symmetric and left < top:
            env.check()
            target[...] = out[columns, rows].T
            continue
        for start in range(0, len(x2), depth):
            env.check()
            factors = x1[rows, start : start + depth], x2[start : start + depth, columns]
            if partial is None or not start:
                np.matmul(*factors, out=target)
            else:
                target += np.matmul(*factors, out=partial[: len(target), : target.shape[1]])
