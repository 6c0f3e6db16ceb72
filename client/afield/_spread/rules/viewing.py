"""Views of a spread tensor. Each is made of views of its pieces, or else mirrors it in a copy."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from afield import _standard as xp
from afield._array.tensor import Tensor
from afield._dispatch import apply
from afield._runtime.waiting import next_id
from afield._spread import cutting, moving
from afield._spread.call import Call, Rule, gathered
from afield._spread.memory import BYTES, Memory, Stride
from afield._spread.ordering import byte_strides
from afield._spread.tensor import Cut, Inverse, Mirror, SpreadTensor, axis_of, held, joined
from afield_core.ops import indexing, layout, views
from afield_core.ops.linalg import einsum, products
from afield_core.ops.rules.inference import with_length
from afield_core.spec import Shape, Spec

STILL: Stride = (BYTES, 0)


class View(NamedTuple):
    """Views of the operand's pieces."""

    pieces: Sequence[Tensor]
    axis: int | None
    strides: Sequence[Stride]


class Copy(NamedTuple):
    """The values of a view that no views of the pieces can make up."""

    values: Tensor
    strides: Sequence[Stride]
    # Gives the operand's values from the view's. Without it the view is read-only.
    inverse: Inverse | None = None


def view(call: Call, rule: Rule) -> Tensor:
    """A rule gives a `View`, a `Copy`, or the finished result."""
    x, taken_at = call.operands[0], next_id()
    epoch = x._placed.stream.failures.epoch
    found = _found(call, rule)
    if isinstance(found, Tensor):
        return found
    result, inverse = _tensor_of(found, call)
    if type(found) is View:
        memory = result._memory = _memory_of(x)
        memory.views[id(result)], result._strides = result, tuple(found.strides)
    else:
        result._strides = tuple((BYTES, _memory_of(x).bytes_of(each)) for each in found.strides)
    if type(found) is Copy or getattr(x, "_mirror", None):
        # The program may give `x` itself another shape.
        again = replace(call, operands=[source := x._twin(), *call.operands[1:]])
        result._mirror = Mirror(
            source, lambda: _tensor_of(_found(again, rule), again), inverse, taken_at, epoch
        )
        x._placed.stream.scopes.in_force().watch_cancel()
    return result


def _found(call: Call, rule: Rule) -> Any:
    x = call.operands[0]
    if not x.size:
        return View([call.on(*held(x), *call.operands[1:])], None, [STILL] * call.spec.ndim)
    found = rule(call)
    return _by_address(call) if found is NotImplemented else found


def _tensor_of(found: View | Copy, call: Call) -> tuple[SpreadTensor, Inverse | None]:
    if isinstance(found, View):
        (result := joined(found.pieces, found.axis, call.group))._set_spec(call.spec)
        return result, None
    result = joined(held(found.values), axis_of(found.values), call.group)
    result._set_spec(call.spec._replace(readonly=call.spec.readonly or not found.inverse))
    return result, found.inverse


def write_back(x: SpreadTensor) -> None:
    """After a write to a mirror, or to a view of one."""
    while mirror := x._mirror:
        if mirror.inverse:
            mirror.source[...] = mirror.inverse(joined(x._pieces, x._placed.axis, x.device))
            return
        x = mirror.source


def _memory_of(x: Tensor) -> Memory:
    if type(x) is SpreadTensor:
        return x._viewed_memory()
    (memory := Memory(x, None, x._placed.stream.failures)).ask_order(held(x))
    return memory


def is_contiguous(shape: Shape, strides: Sequence[int], itemsize: int) -> bool:
    """In C order."""
    dense = [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return 0 in shape or all(
        n == 1 or a == b for n, a, b in zip(shape, strides, dense, strict=True)
    )


def _layout(call: Call) -> Any:
    (x,) = call.operands
    if type(x) is not SpreadTensor:
        return NotImplemented
    strides = byte_strides(x)
    flags = [is_contiguous(x.shape[::way], strides[::way], x.itemsize) for way in (1, -1)]
    told = np.array([*flags, 0, x.nbytes, *strides], np.int64)
    # The group's first device may be lost.
    return xp.asarray(told, device=cutting.members(call.group)[0])


def _by_address(call: Call) -> View | Copy:
    """For a view that needs its operand in one block of memory."""
    x, device = call.operands[0], held(call.operands[0])[0].device
    if axis_of(x) is not None and call.op is layout.AS_STRIDED and not x.flags.forc:
        raise ValueError("as_strided needs a spread tensor to be contiguous. Copy it first.")
    whole, *others = gathered(call.op.name, call.operands, device)
    if axis_of(x) is not None:
        whole = whole.copy("F" if x.flags.fnc else "C")
    viewed = call.on(whole, *others)
    strides = [(BYTES, step) for step in viewed.strides]
    if axis_of(x) is None:
        return View([viewed], None, strides)
    return Copy(viewed, strides, lambda _: whole)


def spelled_out(key: Sequence[Any], rank: int) -> list[Any]:
    """The index with a slice for each axis that it leaves to an ellipsis, or leaves out."""
    entries = [*key] if any(each is ... for each in key) else [*key, ...]
    place = next(n for n, each in enumerate(entries) if each is ...)
    entries[place : place + 1] = [slice(None)] * (rank - sum(map(axes_taken, entries)))
    return entries


def axes_taken(entry: Any) -> int:
    if entry is None or entry is ... or type(entry) is bool:
        return 0
    return int(entry.ndim) if getattr(entry, "dtype", None) == bool else 1  # noqa: E721


def _slice(call: Call) -> View | Tensor:
    x, *index = call.operands
    if bool in map(type, call.attributes["pattern"]):
        # A gradient rule asks for this, of which NumPy gives a copy.
        return apply(indexing.GATHER, *call.operands, **call.attributes)
    key = spelled_out(indexing.key_of(call.attributes["pattern"], index), x.ndim)
    axes = iter(range(x.ndim))
    strides: list[Stride] = []
    # The entry of the spread axis, and the axis of the view that it gives.
    place, axis = -1, None
    for at, entry in enumerate(key):
        if entry is None:
            strides.append(STILL)
            continue
        own = next(axes)
        if own == x._placed.axis:
            place, axis = at, len(strides) if type(entry) is slice else None
        if type(entry) is slice:
            strides.append((x._steps[own][0], x._steps[own][1] * (entry.step or 1)))
        elif not -x.shape[own] <= entry < x.shape[own]:
            raise IndexError(
                f"index {entry} is out of bounds for axis {own} with size {x.shape[own]}"
            )
    if place < 0:
        return View([x._pieces[0][(*key, ...)]], None, strides)
    pieces = [
        x._pieces[n][(*key[:place], entry, *key[place + 1 :], ...)]
        for n, entry in _within_pieces(key[place], x._placed.cuts)
    ]
    return View(pieces, axis, strides)


def _within_pieces(entry: slice | int, cuts: Sequence[Cut]) -> list[tuple[int, Any]]:
    """The pieces that an entry selects from, in its order, each with the entry for that piece."""
    chosen = range(cuts[-1].stop)[entry]
    if isinstance(chosen, int):
        (n,) = cutting.overlapping(cuts, chosen, chosen + 1)
        return [(n, chosen - cuts[n].start)]
    if not chosen:
        return [(0, slice(0))]
    way = 1 if chosen.step > 0 else -1
    rising, found = chosen[::way], []
    for n in cutting.overlapping(cuts, rising[0], rising[-1] + 1)[::way]:
        start, stop, _ = cuts[n]
        if here := rising[bisect.bisect_left(rising, start) : bisect.bisect_left(rising, stop)][
            ::way
        ]:
            end = here[-1] - start + way
            found.append((n, slice(here[0] - start, end if end >= 0 else None, chosen.step)))
    return found


def _flip(call: Call) -> Tensor:
    (x,), axis = call.operands, call.attributes["axis"]
    flipped = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    key = [slice(None, None, -1 if each in flipped else 1) for each in range(x.ndim)]
    return x[(*key, ...)]  # type: ignore[no-any-return]


def _rearrange(call: Call) -> View:
    """The op shows on a model, whose axes all differ in length, where it puts each of them."""
    (x,) = call.operands
    model = Spec(tuple(1 if n == 1 else axis + 2 for axis, n in enumerate(x.shape)), x.dtype)
    origins = [n - 2 for n in call.op.kernel(np, model.stand_in(), **call.attributes).shape]
    axis = None if x._placed.axis is None else origins.index(x._placed.axis)
    strides = [STILL if origin < 0 else x._steps[origin] for origin in origins]
    # Left to itself, a squeeze would also drop the spread axis of a piece with one row.
    dropped = {"axis": tuple(n for n in range(x.ndim) if x.shape[n] == 1)}
    named = dropped if call.op is views.SQUEEZE and call.attributes["axis"] is None else {}
    return View([call.on(piece, **named) for piece in x._pieces], axis, strides)


def _broadcast(call: Call) -> View:
    (x,), shape = call.operands, call.spec.shape
    added, own = len(shape) - x.ndim, axis_of(x)
    steps = x._steps if type(x) is SpreadTensor else [(axis, 1) for axis in range(x.ndim)]
    strides = [STILL] * added + [
        STILL if n == 1 else s for n, s in zip(x.shape, steps, strict=True)
    ]
    if own is None:
        return View([call.on(*held(x))], None, strides)
    pieces = [call.on(p, shape=with_length(shape, own + added, p.shape[own])) for p in x._pieces]
    return View(pieces, own + added, strides)


def _diagonal(call: Call) -> View | Tensor:
    """For `diagonal`, and for an `einsum` that sums nothing."""
    (x,) = call.operands
    if call.op is products.DIAGONAL:
        offset, length = call.attributes["offset"], call.spec.shape[-1]
        square = x[..., max(-offset, 0) :, max(offset, 0) :][..., :length, :length]
        result = apply(einsum.EINSUM_VIEW, square, subscripts="...ii->...i")
        result._set_spec(call.spec)
        return result
    (term,), output = einsum.einsum_labels(x._spec, **call.attributes)
    strides: list[Stride] = []
    for label in output:
        steps = [step for each, step in zip(term, x._steps, strict=True) if each == label]
        bytes_of = x._viewed_memory().bytes_of
        strides.append((BYTES, sum(map(bytes_of, steps))) if steps[1:] else steps[0])
    if (own := x._placed.axis) is None:
        return View([call.on(*x._pieces)], None, strides)
    twins = [label == term[own] and axis != own for axis, label in enumerate(term)]
    pieces = [
        call.on(piece[tuple(slice(*cut[:2]) if each else slice(None) for each in twins)])
        for piece, cut in zip(x._pieces, x._placed.cuts, strict=True)
    ]
    return View(pieces, output.index(term[own]), strides)


def _windows(call: Call) -> Any:
    (x,), axes = call.operands, call.attributes["axis"]
    axes = range(x.ndim) if axes is None else normalize_axis_tuple(axes, x.ndim, "", True)
    own, strides = x._placed.axis, [*x._steps, *(x._steps[axis] for axis in axes)]
    if own is None or not (reach := x.shape[own] - call.spec.shape[own]):
        return View([call.on(piece) for piece in x._pieces], own, strides)
    if not call.spec.readonly:
        return NotImplemented
    cuts = [
        Cut(start, min(stop + reach, x.shape[own]), device)
        for start, stop, device in x._placed.cuts
        if start + reach < x.shape[own]
    ]
    pieces = [call.on(part) for part in moving.parts(x, own, cuts, is_fresh=True)]
    return Copy(joined(pieces, own, call.group), strides)


def _view(call: Call) -> View | Copy:
    (x,), dtype = call.operands, call.attributes["dtype"]
    strides, own = list(x._steps), x._placed.axis
    if dtype.itemsize != x.itemsize:
        if x.shape[-1] != 1 and byte_strides(x)[-1] != x.itemsize:
            raise ValueError("for a dtype of another size, the last axis must be contiguous")
        strides[-1] = BYTES, dtype.itemsize
    unit = max(dtype.itemsize // x.itemsize, 1)
    if own != x.ndim - 1 or not any(cut.stop % unit for cut in x._placed.cuts):
        return View([call.on(piece) for piece in x._pieces], own, strides)
    parts = moving.parts(x, own, cutting.shares(x.shape[own], call.group, unit))
    values = joined([call.on(part.copy()) for part in parts], own, call.group)
    return Copy(values, strides, lambda changed: changed.view(x.dtype))


# The others may give a `Copy`, or a new tensor.
NEVER_COPY = frozenset({"broadcast", "diagonal", "flip", "rearrange", "slice"})
RULES: dict[str, Rule] = {
    "broadcast": _broadcast,
    "diagonal": _diagonal,
    "flip": _flip,
    "layout": _layout,
    "rearrange": _rearrange,
    "slice": _slice,
    "view": _view,
    "windows": _windows,
}
