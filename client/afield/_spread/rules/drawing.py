"""Random draws. The generator's state goes from piece to piece, which gives NumPy's numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from afield._array.tensor import Tensor
from afield._dispatch import apply_many
from afield._spread import cutting, moving
from afield._spread.call import Call, Rule
from afield._spread.tensor import along, joined
from afield._spread.writing import broadcast_axis
from afield_core.ops import random as ops
from afield_core.ops.rules.inference import with_length
from afield_core.spec import Shape

# For each parameter, how many of its last axes belong to one sample. Others have none.
_CORES: dict[Any, Shape] = {
    ops.CHOICE: (1,),
    ops.DIRICHLET: (1,),
    ops.MULTINOMIAL: (0, 1),
    ops.MULTIVARIATE_NORMAL: (1, 2),
}
# A number of theirs takes one word of the stream, so a piece can jump to where it starts.
_ONE_WORD = (ops.RANDOM, ops.UNIFORM)
_CAN_JUMP = (("PCG64", False), ("PCG64DXSM", False))
_MOST_ROWS = 64


def _draw(call: Call) -> Any:
    (state, *parameters), spec = call.operands, call.spec
    if call.attributes.get("has_out"):
        return _draw_like(call)
    # NumPy cuts small integers from a word that it keeps only within one call.
    is_buffered = call.op is ops.INTEGERS and spec.dtype.itemsize < 4
    is_one_choice = call.attributes.get("replace") is False
    rank = spec.ndim - (call.op in _CORES and call.op is not ops.CHOICE)
    if is_buffered or is_one_choice or call.op is ops.MULTIVARIATE_HYPERGEOMETRIC or not rank:
        return NotImplemented
    size = spec.shape[:rank]
    axis = cutting.best_axis(size, call.group)
    if math.prod(size[:axis]) > _MOST_ROWS:
        axis = cutting.first_axis(size)
    cuts = cutting.shares(size[axis], call.group)
    cores = _CORES.get(call.op) or (0,) * len(parameters)
    columns = [
        moving.parts(x, broadcast_axis(x, rank + core, axis), cuts)
        for x, core in zip(parameters, cores, strict=False)
    ]
    source = call.attributes.get("source", _CAN_JUMP[0])
    jumps = call.op in _ONE_WORD and spec.dtype == np.float64 and source in _CAN_JUMP
    starts = moving.parts(state, None, cuts if jumps else cuts[:1])
    state, drawn, states = starts[0], 0, []
    blocks: list[list[Tensor]] = [[] for _ in cuts]
    # With too few rows for the devices, each row is drawn in pieces before the next.
    for row in np.ndindex(size[:axis]):
        for n, cut in enumerate(cuts):
            shape = (1,) * axis + with_length(size, axis, cut.length)[axis:]
            given = [
                _in_row(each[n], core, rank, row)
                for each, core in zip(columns, cores, strict=False)
            ]
            if jumps:
                sample, state = call.on(starts[n], *given, size=shape, skip=drawn)
            else:
                (state,) = moving.moved([(state, cut.device)])
                sample, state = call.on(state, *given, size=shape, device=cut.device)
            blocks[n].append(sample)
            states.append(state[None])
            drawn += sample.size
    if jumps:
        # The stream moves on only if every piece has been drawn.
        state = moving.collected(states, 0, call.group)[-1].copy()
    pieces = [
        _joined_rows(blocks.pop(0), with_length(spec.shape, axis, cut.length)) for cut in cuts
    ]
    return [joined(pieces, axis, call.group), state]


def _in_row(x: Any, core: int, rank: int, row: Shape) -> Any:
    for axis, place in enumerate(row):
        if (own := broadcast_axis(x, rank + core, axis)) is not None:
            x = x[along(own, place, place + 1)]
    return x


def _joined_rows(blocks: list[Tensor], shape: Shape) -> Tensor:
    return blocks[0] if len(blocks) == 1 else moving.concat(blocks, 0).reshape(shape)


def _draw_like(call: Call) -> Any:
    """NumPy fills an `out` in the order of its memory."""
    *operands, out = call.operands
    if len(operands) > 1 and out.flags.fnc:
        return NotImplemented
    attributes = {name: value for name, value in call.attributes.items() if name != "has_out"}
    shape = out.shape[::-1] if (is_reversed := out.flags.fnc) else out.shape
    sample, state = apply_many(
        call.op, *operands, device=call.group, **attributes | {"size": shape}
    )
    return [sample.T if is_reversed else sample, state]


RULES: dict[str, Rule] = {"draw": _draw}
