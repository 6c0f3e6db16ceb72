"""Runs an op along one of the labels that its record gives: elementwise ops, products and more."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from afield._array.tensor import Tensor
from afield._spread import cutting, moving, queueing
from afield._spread.call import Call, count_gather
from afield._spread.tensor import Cut, along, axis_of, joined
from afield_core.op import Labels, Term
from afield_core.ops.rules.spreading import spreading_of
from afield_core.spec import Spec

_ROUNDS = 4


def by_labels(call: Call) -> Any:
    """NotImplemented if the op needs every axis whole."""
    if not (labels_of := spreading_of(call.op).labels):
        return NotImplemented
    specs = [Spec(x.shape, x.dtype) if _has_axes(x) else x for x in call.operands]
    labels = labels_of(*specs, **call.attributes)
    lengths: dict[Hashable, int] = {}
    for x, term in zip(call.operands, labels.operands, strict=True):
        for label, length in zip(term, np.shape(x) if term else (), strict=True):
            if label is not None and length != 1:
                lengths[label] = length
    if 0 in lengths.values() or not lengths:
        return NotImplemented
    # A tie goes to the result's first axis.
    ordered = sorted(lengths, key=lambda label: (*labels.results, label).index(label))
    label = min(ordered, key=lambda label: _cost(call, labels, label, lengths[label]))
    axes = [_axis(x, term, label) for x, term in zip(call.operands, labels.operands, strict=True)]
    cuts = _cuts(call, axes, lengths[label])
    if label not in labels.results:
        partials = (
            _on_pieces(call, labels, axes, some).pop() for some in _rounds(call, axes, cuts)
        )
        return functools.reduce(operator.add, (moving.summed(x, call.group) for x in partials))
    results = _on_pieces(call, labels, axes, cuts)
    return [joined(pieces, labels.results.index(label), call.group) for pieces in results]


def _rounds(call: Call, axes: Sequence[int | None], cuts: Sequence[Cut]) -> list[Sequence[Cut]]:
    """An operand that has to be cut another way is summed over a part at a time."""
    pairs = zip(call.operands, axes, strict=True)
    recut = sum(
        x.nbytes for x, axis in pairs if axis is not None and axis_of(x) not in (None, axis)
    )
    if recut <= moving.LITTLE_BYTES * len(cuts) or min(cut.length for cut in cuts) < _ROUNDS:
        return [cuts]
    return list(zip(*(cutting.divided(cut, _ROUNDS) for cut in cuts), strict=True))


def _has_axes(x: Any) -> bool:
    return isinstance(x, Tensor | np.ndarray)


def _axis(x: Any, term: Term, label: Hashable) -> int | None:
    """None if all of the operand goes with each piece."""
    return term.index(label) if label in term and x.shape[term.index(label)] != 1 else None


def _result_bytes(call: Call) -> int:
    return sum(spec.nbytes for spec in call.specs or ())


def _cost(call: Call, labels: Labels, label: Hashable, length: int) -> tuple[bool, int, float]:
    """Whether a worker gets too much, how many workers idle, and the bytes that move."""
    count, nbytes = len(call.group._devices), 0.0
    sizes = [x.nbytes for x in call.operands if _has_axes(x)]
    is_kept = False
    for x, term in zip(call.operands, labels.operands, strict=True):
        if axis_of(x) is None:
            continue
        axis = _axis(x, term, label)
        is_kept |= axis == axis_of(x)
        nbytes += 0 if axis == axis_of(x) else x.nbytes * (count - 1 if axis is None else 1)
    is_heavy = False
    if label not in labels.results:
        nbytes += _result_bytes(call) * count
        is_heavy = not moving.is_little(_result_bytes(call), max(sizes), call.group)
    # Where the operands are cut already, a result of their size gains nothing by more workers.
    is_fine = is_kept and _result_bytes(call) <= 4 * sum(sizes)
    return is_heavy, 0 if is_fine else max(count - length, 0), nbytes


def _cuts(call: Call, axes: Sequence[int | None], length: int) -> list[Cut]:
    cut = [(x, axis) for x, axis in zip(call.operands, axes, strict=True) if axis is not None]
    cuts = cutting.aligned(cut, length, call.group)
    # Uneven operands must not make a far larger result uneven too.
    longest, nbytes = max(each.length for each in cuts), _result_bytes(call)
    is_uneven = not moving.is_little(nbytes * longest / length / 2, nbytes, call.group)
    if is_uneven and nbytes > 2 * sum(x.nbytes for x, _ in cut):
        return cutting.shares(length, call.group)
    return cuts


def _on_pieces(
    call: Call, labels: Labels, axes: Sequence[int | None], cuts: Sequence[Cut]
) -> list[list[Tensor]]:
    """For each result, its pieces."""
    streamed = _streamed(call, labels, axes, len(cuts))
    keys = [(id(x), axis) for x, axis in zip(call.operands, axes, strict=True)]
    columns = {} if streamed is None else {keys[streamed]: [None] * len(cuts)}
    for x, key in zip(call.operands, keys, strict=True):
        if key not in columns:
            columns[key] = moving.parts(x, key[1], cuts)
    rows = [[columns[key][n] for key in keys] for n in range(len(cuts))]
    if streamed is not None:
        return [_streaming(call, labels, streamed, rows, cuts)]
    return [list(pieces) for pieces in zip(*_run(call, rows, cuts), strict=True)]


def _streamed(call: Call, labels: Labels, axes: Sequence[int | None], count: int) -> int | None:
    """Of the operands that every worker needs all of, the one that is too large for that."""
    most = max(_result_bytes(call), *(x.nbytes for x in call.operands if _has_axes(x)))
    everywhere = [x for x, axis in zip(call.operands, axes, strict=True) if axis is None]
    streamed = None
    for place, (x, axis) in enumerate(zip(call.operands, axes, strict=True)):
        if axis is not None or (own := axis_of(x)) is None or x.nbytes <= most / count:
            continue
        if labels.operands[place][own] is None:
            count_gather(call.op.name, [x])
        elif len(call.specs or ()) == 1 and not moving.is_little(x.nbytes, most, call.group):
            streamed = place if sum(y is x for y in everywhere) == 1 else streamed
    return streamed


def _run(call: Call, rows: list[list[Any]], cuts: Sequence[Cut]) -> list[list[Tensor]]:
    if call.specs is None or call.op.checked:
        return queueing.together(call.op, rows, **call.attributes)
    results = [call.on(*row, device=cut.device) for row, cut in zip(rows, cuts, strict=True)]
    return [each if type(each) is list else [each] for each in results]


def _streaming(
    call: Call, labels: Labels, place: int, rows: list[list[Any]], cuts: Sequence[Cut]
) -> list[Tensor]:
    """A second large operand comes to each worker one piece at a time."""
    x = call.operands[place]
    label = labels.operands[place][x._placed.axis]
    axes = [_axis(y, term, label) for y, term in zip(call.operands, labels.operands, strict=True)]
    blocks: list[list[Tensor]] = [[] for _ in cuts]
    for piece, (start, stop, _) in zip(x._pieces, x._placed.cuts, strict=True):
        copies = moving.parts(piece, None, cuts)
        for row, done in zip(rows, blocks, strict=True):
            operands = [
                y if axis is None or n == place else y[along(axis, start, stop)]
                for n, (y, axis) in enumerate(zip(row, axes, strict=True))
            ]
            operands[place] = copies.pop(0)
            block = call.on(*operands)
            done.append(block if label in labels.results or not done else done.pop() + block)
            del operands, block
    if label in labels.results:
        return [moving.concat(blocks.pop(0), labels.results.index(label)) for _ in cuts]
    return [total for (total,) in blocks]
