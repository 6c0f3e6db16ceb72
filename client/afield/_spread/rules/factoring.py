"""QR, the SVD and least squares of a tall matrix, by TSQR: a QR of each block of rows first.

The blocks' triangles go under the matrix's own first rows. Householder's reflections depend only on
those rows and on the inner products of the rest, so that small matrix has LAPACK's signs too.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from afield import _standard as xp
from afield._array.tensor import Tensor
from afield._beyond import linalg
from afield._spread import cutting, moving, writing
from afield._spread.call import Call, Rule
from afield._spread.tensor import Cut, axis_of, cuts_of, joined
from afield_core.ops.linalg import decompositions
from afield_proto.limits import MiB

# A block that fits in a core's cache is factored several times as fast, for its size.
_BLOCK_BYTES = MiB
# The least rows that a block has for each column, so that the triangles are small beside it.
_TALLNESS = 16


class _Reduced:
    """A tall matrix as `Q @ stack`, where Q is block diagonal and `stack` has few rows.

    Q's blocks lie in a tensor of the matrix's shape, which `expanded` overwrites. So a worker needs
    room for just one more of its share.
    """

    def __init__(self, x: Tensor, call: Call, *, keeps_q: bool) -> None:
        self._group, columns = call.group, x.shape[1]
        self._cuts = cutting.aligned([(x, 0)], len(x), call.group)
        tallness = max(_TALLNESS, len(self._cuts))
        rows = max(_BLOCK_BYTES // (columns * x.itemsize), columns * tallness)
        self._blocks = [_blocks(cut, columns, rows) for cut in self._cuts]
        self._pieces: list[Tensor] = []
        stacks = []
        for part, blocks in zip(moving.parts(x, 0, self._cuts), self._blocks, strict=True):
            if keeps_q:
                self._pieces.append(xp.zeros(part.shape, x.dtype, device=part.device))
            triangles = []
            for block in blocks:
                q, r = linalg.qr(part[block]) if _is_tall(block, columns) else (None, part[block])
                triangles.append(r)
                if keeps_q and q is not None:
                    writing.fill(self._pieces[-1][block], q)
            stacks.append(moving.concat(triangles, 0))
        self._heights = list(map(len, stacks))
        self.stack = moving.collected(stacks, 0, call.group)

    def expanded(self, small: Tensor) -> Tensor:
        """`Q @ small`, for a matrix of the stack's shape."""
        cuts = cuts_of(self._heights, (cut.device for cut in self._cuts))
        columns = small.shape[1]
        for part, piece, blocks in zip(
            moving.parts(small, 0, cuts), self._pieces, self._blocks, strict=True
        ):
            start = 0
            for block in blocks:
                q = piece[block]
                rows = part[start : (start := start + min(len(q), columns))]
                writing.fill(q, q @ rows if _is_tall(block, columns) else rows)
        return joined(self._pieces, 0, self._group)


def _blocks(cut: Cut, columns: int, rows: int) -> list[slice]:
    """Those of a piece: what it has of the matrix's first rows, and then about `rows` each."""
    kept = min(max(columns - cut.start, 0), cut.length)
    count = max((cut.length - kept) // rows, 1)
    bounds = [0, *(kept + (cut.length - kept) * n // count for n in range(count + 1))]
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds) if start < stop]


def _is_tall(block: slice, columns: int) -> bool:
    """If not, it goes into the stack as it is."""
    return bool(block.stop - block.start > columns)


def _floating(x: Any, call: Call) -> Tensor:
    return xp.asarray(x, None if x.dtype.kind in "fc" else xp.float64, device=call.group)


def _factor(call: Call) -> Any:
    (x,), op = call.operands, call.op
    is_square = call.attributes.get("full_matrices") or call.attributes.get("mode") == "complete"
    if axis_of(x) is None or x.ndim != 2 or is_square:
        return NotImplemented
    is_wide = op is not decompositions.QR and x.shape[0] < x.shape[1]
    tall = x.T if is_wide else x
    if tall.shape[0] < 2 * tall.shape[1]:
        return NotImplemented
    reduced = _Reduced(_floating(tall, call), call, keeps_q=op is not decompositions.SVDVALS)
    results = call.on(reduced.stack.T if is_wide else reduced.stack)
    if is_wide and op is decompositions.SVD:
        results[2] = reduced.expanded(results[2].T).T
    elif op is not decompositions.SVDVALS:
        results[0] = reduced.expanded(results[0])
    return results


def _lstsq(call: Call) -> Any:
    a, b, *rcond = call.operands
    columns = a.shape[1]
    if not (a.size and b.size) or len(a) < 2 * (columns + b.size // len(a)):
        return NotImplemented
    both = xp.concat([_floating(a, call), _floating(b, call).reshape(len(a), -1)], axis=1)
    stack = _Reduced(both, call, keeps_q=False).stack
    # NumPy's default counts the rows.
    cutoff = moving.whole(rcond[0], stack.device) if rcond else float(np.finfo(float).eps * len(a))
    return call.on(stack[:, :columns], stack[:, columns:] if b.ndim > 1 else stack[:, -1], cutoff)


RULES: dict[str, Rule] = {"factor": _factor, "lstsq": _lstsq}
