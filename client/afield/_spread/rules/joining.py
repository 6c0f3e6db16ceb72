"""Ops that copy elements into a new arrangement, along the spread axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from afield import _standard as xp
from afield._array.tensor import Tensor
from afield._dispatch import apply, as_tensor
from afield._dispatch.handle import Handle
from afield._spread import cutting, moving
from afield._spread.call import MOST_PIECES, Call, Rule
from afield._spread.rules.reshaping import in_c_order
from afield._spread.tensor import along, axis_of, held, joined
from afield_core.ops.linalg import einsum
from afield_core.ops.manipulation import CONCAT
from afield_core.ops.rules.inference import with_length

_COPYING_MODES = ("edge", "reflect", "symmetric", "wrap")


def _tensors(call: Call) -> list[Tensor]:
    return [x if isinstance(x, Handle) else as_tensor(x, device=call.group) for x in call.operands]  # type: ignore[misc]


def _concat(call: Call) -> Any:
    tensors, axis = [x for x in _tensors(call) if x.size], call.attributes["axis"]
    if axis is None:
        return _chained([piece for x in tensors for piece in in_c_order(x, call)], 0, call)
    axis = normalize_axis_index(axis, call.spec.ndim)
    across = sum(x.nbytes for x in tensors if axis_of(x) not in (None, axis))
    is_short = (
        call.spec.shape[axis] < len(call.group._devices) and call.spec.size > call.spec.shape[axis]
    )
    if is_short or 2 * across > sum(x.nbytes for x in tensors):
        return NotImplemented
    pieces: list[Tensor] = []
    for x in tensors:
        is_across = axis_of(x) not in (None, axis)
        is_heavy = axis_of(x) is None and not moving.is_little(
            x.nbytes, call.spec.nbytes, call.group
        )
        cuts = cutting.shares(x.shape[axis], call.group)
        pieces += moving.parts(x, axis, cuts) if is_across or is_heavy else held(x)
    return _chained(pieces, axis, call)


def _chained(pieces: Sequence[Tensor], axis: int, call: Call) -> Tensor:
    """Copies of the pieces, where they are unless that gives a worker far more than its share."""
    dtype, load = call.spec.dtype, dict[Any, int]()
    for piece in pieces:
        load[piece.device] = load.get(piece.device, 0) + piece.shape[axis]
    length, count = call.spec.shape[axis], len(call.group._devices)
    is_fair = max(load.values()) <= 1.5 * length / count and load.keys() <= {*call.group._devices}
    if is_fair and len(pieces) <= MOST_PIECES * count:
        return joined([xp.astype(piece, dtype) for piece in pieces], axis, call.group)
    whole = joined([xp.astype(piece, dtype, copy=False) for piece in pieces], axis, call.group)
    return moving.recut(whole, axis, cutting.shares(length, call.group), call.group)


def _stack(call: Call) -> Any:
    axis = normalize_axis_index(call.attributes["axis"], call.spec.ndim)
    if call.spec.ndim == 1:
        return NotImplemented
    layers = [xp.expand_dims(x, axis=axis) for x in _tensors(call)]
    return apply(CONCAT, *layers, axis=axis, device=call.group)


def _roll(call: Call) -> Any:
    (x,), shifts, axes = _tensors(call), call.attributes["shift"], call.attributes["axis"]
    if (own := axis_of(x)) is None:
        return NotImplemented
    if axes is None:
        return xp.roll(x.reshape(-1), shifts, axis=0).reshape(x.shape)
    pairs = [(int(shift), int(axis) % x.ndim) for shift, axis in np.broadcast(shifts, axes)]
    length, cuts = x.shape[own], x._placed.cuts  # type: ignore[attr-defined]
    shift = sum(shift for shift, axis in pairs if axis == own) % length
    ends = x[along(own, length - shift, None)], x[along(own, None, length - shift)]
    turned = joined([piece for end in ends for piece in held(end)], own, call.group)
    if not (others := [pair for pair in pairs if pair[1] != own]):
        return moving.recut(turned, own, cuts, call.group)
    shifts, axes = zip(*others, strict=True)
    pieces = [call.on(part, shift=shifts, axis=axes) for part in moving.parts(turned, own, cuts)]
    return joined(pieces, own, call.group)


def _diff(call: Call) -> Any:
    (x,) = call.operands
    if (axis := axis_of(x)) is None or call.attributes["axis"] % x.ndim != axis:
        return NotImplemented
    length, reach = call.spec.shape[axis], call.attributes["n"]
    cuts = [
        cut._replace(stop=min(cut.stop, length) + reach)
        for cut in x._placed.cuts
        if cut.start < length
    ]
    return joined([call.on(part) for part in moving.parts(x, axis, cuts)], axis, call.group)


def _tile(call: Call) -> Any:
    (x,), shape = _tensors(call), call.spec.shape
    x = x[(None,) * (len(shape) - x.ndim)]
    axis = cutting.axis_for(x, shape, call.group)
    counts = tuple(after // before for before, after in zip(x.shape, shape, strict=True))
    if counts[axis] > 1:
        x = xp.take(x, xp.arange(shape[axis], device=call.group) % x.shape[axis], axis)
    cuts = cutting.aligned([(x, axis)], shape[axis], call.group)
    repetitions = with_length(counts, axis, 1)
    pieces = [call.on(part, repetitions=repetitions) for part in moving.parts(x, axis, cuts)]
    return joined(pieces, axis, call.group)


def _pad(call: Call) -> Any:
    """The spread axis first, and then the others on each piece."""
    (x, *values), widths, mode = call.operands, call.attributes["widths"], call.attributes["mode"]
    if (axis := axis_of(x)) is None or not any(widths[axis]):
        return NotImplemented
    (before, after), length = widths[axis], x.shape[axis]
    if mode in ("constant", "empty") and not any(map(np.ndim, values)):
        fill = values[0] if values else 0
        ends = [
            xp.full(with_length(x.shape, axis, n), fill, x.dtype, device=call.group)
            for n in (before, after)
        ]
    elif mode in _COPYING_MODES and call.attributes.get("reflect_type") != "odd":
        # Padding the positions near either end tells where each new row comes from.
        near = min(max(before, after) + 1, length)
        rows = np.pad(np.union1d(range(near), range(length - near, length)), (before, after), mode)
        ends = [xp.take(x, each, axis) for each in (rows[:before], rows[len(rows) - after :])]
    else:
        return NotImplemented
    longer = xp.concat([ends[0], x, ends[1]], axis=axis)
    others = tuple((0, 0) if n == axis else pair for n, pair in enumerate(widths))
    if not any(map(any, others)):
        return longer
    cuts = cutting.aligned([(longer, axis)], longer.shape[axis], call.group)
    columns = [moving.parts(longer, axis, cuts), *(moving.parts(v, None, cuts) for v in values)]
    return joined(
        [call.on(*row, widths=others) for row in zip(*columns, strict=True)], axis, call.group
    )


def _overlap_add(call: Call) -> Any:
    (x,), shape = call.operands, call.spec.shape
    cuts = cutting.aligned([(x, 0)], shape[0], call.group)
    pieces = [call.on(part, shape=(len(part), *shape[1:])) for part in moving.parts(x, 0, cuts)]
    return joined(pieces, 0, call.group)


def _einsum(call: Call) -> Any:
    """Diagonals are taken first, so that no operand has a label twice."""
    terms, output = einsum.split_subscripts(call.attributes["subscripts"])
    distinct = ["".join(dict.fromkeys(term)) for term in terms]
    if distinct == terms:
        return NotImplemented
    operands = [
        x if a == b else apply(einsum.EINSUM_VIEW, x, subscripts=f"{a}->{b}".replace(".", "..."))
        for x, a, b in zip(_tensors(call), terms, distinct, strict=True)
    ]
    subscripts = f"{','.join(distinct)}->{output}".replace(".", "...")
    return call.on(*operands, subscripts=subscripts, device=call.group)


RULES: dict[str, Rule] = {
    "concat": _concat,
    "diff": _diff,
    "einsum": _einsum,
    "overlap_add": _overlap_add,
    "pad": _pad,
    "roll": _roll,
    "stack": _stack,
    "tile": _tile,
}
