"""QR, the SVD and least squares of a tall matrix, by TSQR: a QR of each block of rows first.

The blocks' triangles go under the matrix's own first rows. Householder's reflections depend only on
those rows and on the inner products of the rest, so that small matrix has LAPACK's signs too.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from afield import _standard as xp
from afield._array.tensor import Tensor
from afield._beyond import linalg
from afield._spread import cutting, moving
from afield._spread.call import Call, Rule
from afield._spread.tensor import axis_of, joined
from afield_core.ops.linalg import decompositions
from afield_proto.limits import MiB

# A block that fits in a core's cache is factored several times as fast, for its size.
_BLOCK_BYTES = MiB
# The least rows that a block has for each column, so that the triangles are small beside it.
_TALLNESS = 16


class _Reduced:
    """A tall matrix as `Q @ stack`, where Q is block diagonal and `stack` has few rows."""

    def __init__(self, x: Tensor, call: Call, *, keeps_q: bool) -> None:
        self._group, columns = call.group, x.shape[1]
        self._cuts = cutting.aligned([(x, 0)], len(x), call.group)
        rows = max(
            _BLOCK_BYTES // (columns * x.itemsize), columns * max(_TALLNESS, len(self._cuts))
        )
        # For each piece and each of its blocks: Q, or None for a unit matrix, and the rows of R.
        self._factors: list[list[tuple[Tensor | None, int]]] = []
        stacks = []
        for part, cut in zip(moving.parts(x, 0, self._cuts), self._cuts, strict=True):
            factors, triangles = [], []
            for block in _blocks(part, max(columns - cut.start, 0), rows):
                q, r = linalg.qr(block) if len(block) > columns else (None, block)
                factors.append((q if keeps_q else None, len(r)))
                triangles.append(r)
            self._factors.append(factors)
            stacks.append(moving.concat(triangles, 0))
        self.stack = moving.collected(stacks, 0, call.group)

    def expanded(self, small: Tensor) -> Tensor:
        """`Q @ small`. It frees Q as it goes."""
        cuts, start = [], 0
        for factors, cut in zip(self._factors, self._cuts, strict=True):
            cuts.append(
                cut._replace(start=start, stop=(start := start + sum(n for _, n in factors)))
            )
        pieces = []
        for part, factors in zip(moving.parts(small, 0, cuts), self._factors, strict=True):
            blocks, start = [], 0
            while factors:
                q, count = factors.pop(0)
                rows = part[start : (start := start + count)]
                blocks.append(rows if q is None else q @ rows)
            pieces.append(moving.concat(blocks, 0))
        return joined(pieces, 0, self._group)


def _blocks(part: Tensor, kept: int, rows: int) -> Iterator[Tensor]:
    """Its first `kept` rows, and then the rest in blocks of about `rows`."""
    if kept:
        yield part[:kept]
    if (left := len(part) - kept) > 0:
        rows = -(-left // max(left // rows, 1))
        yield from (part[start : start + rows] for start in range(kept, len(part), rows))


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
