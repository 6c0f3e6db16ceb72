"""Reads and writes through an index.

Every position is checked first. On CUDA one out of range would trip an assertion on the device,
after which the process could use that GPU no more.
"""

import math
from typing import Any

import numpy as np
import torch

from afield_core import blocks
from afield_core.ops.indexing import ARRAY, SLICE, Pattern
from afield_core.ops.rules.inference import require_assignable, with_length
from afield_core.spec import Shape, Spec
from afield_service.backends.resident import Resident, dense_layout
from afield_service.backends.torch import tensors
from afield_service.backends.torch.arranging import without_spare_axes
from afield_service.backends.torch.tensors import INDEX
from afield_service.backends.torch.torch_call import Kernel, Ordered, TorchCall, require

_ALL = slice(None)


def within(positions: torch.Tensor, length: int, axis: int) -> torch.Tensor:
    """Counted from the start."""
    low, high = torch.stack(torch.aminmax(positions)).tolist()
    if low < -length or high >= length:
        wrong = high if high >= length else low
        raise IndexError(f"index {wrong} is out of bounds for axis {axis} with size {length}")
    return torch.where(positions < 0, positions + length, positions) if low < 0 else positions


def _key(pattern: Pattern, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    require(not any(isinstance(entry, bool) for entry in pattern))
    key: tuple[Any, ...] = SLICE.kernel(np, np.s_, *operands, pattern=pattern)
    return key


def _axes_taken(part: Any) -> int:
    if type(part) is Resident and part.dtype.kind == "b":
        return int(part.ndim)
    return int(part is not None and part is not ...)


class _Selection:
    """The elements that a key with index arrays picks from a tensor.

    Its slices make a view, and its other parts pick from that.
    """

    def __init__(self, call: TorchCall, x: Resident, key: tuple[Any, ...]) -> None:
        basic: list[Any] = []
        # By the axis of the view.
        picks: dict[int, torch.Tensor] = {}
        # The same key for a corner of the view, which shows the memory order of NumPy's result.
        self._sample_key: list[Any] = []
        places, axis, viewed = [], 0, 0
        for place, part in enumerate(key):
            taken = x.ndim - sum(map(_axes_taken, key)) if part is ... else _axes_taken(part)
            if part is None or part is ... or isinstance(part, slice):
                basic.append(part)
                self._sample_key.append(... if part is ... else _ALL)
            else:
                places.append(place)
                basic += [_ALL] * taken
                picks |= dict(enumerate(self._positions(call, part, x.shape, axis), viewed))
            axis, viewed = axis + taken, viewed + taken + (part is None)
        self._view = view = x[tuple(basic)]
        require(view.size)
        others = [each for each in range(view.ndim) if each not in picks]
        picked = np.broadcast_shapes(*(each.shape for each in picks.values()))
        # As in NumPy, picks that are apart put their axes first.
        first = min(picks) if places[-1] - places[0] < len(places) else 0
        rest = [view.shape[each] for each in others]
        self.shape = (*rest[:first], *picked, *rest[first:])
        self._in_front = tuple(range(len(picked)))
        self._in_place = tuple(range(first, first + len(picked)))
        self.is_one_mask = len(places) == 1 and key[places[0]].dtype.kind == "b"

        values, backwards = tensors.forward(view)
        # These three see the view forwards, with the picked axes in front.
        self.values = tensors.spread(values, view.shape).permute(*picks, *others)
        self.index = tuple(
            (view.shape[each] - 1 - at if each in backwards else at).expand(picked)
            for each, at in picks.items()
        )
        self._backwards = [n for n, each in enumerate(others, len(picked)) if each in backwards]

    def _positions(self, call: TorchCall, part: Any, shape: Shape, axis: int) -> list[torch.Tensor]:
        if type(part) is Resident and part.dtype.kind == "b":
            require(part.ndim and part.shape == shape[axis : axis + part.ndim])
            found = list(call.numbers(part).nonzero(as_tuple=True))
            require(len(found[0]))
            self._sample_key += [np.zeros(min(len(found[0]), 2), INDEX)] * part.ndim
            return found
        self._sample_key.append(blocks.corner(part.layout) if type(part) is Resident else 0)
        return [within(call.numbers(part, INDEX), shape[axis], axis)]

    def read(self) -> Ordered:
        values = tensors.flipped(self._picked(), self._backwards)
        sample = np.asarray(blocks.corner(self._view.layout)[tuple(self._sample_key)])
        return Ordered(values.movedim(self._in_front, self._in_place), blocks.order_of(sample))

    def arranged(self, values: torch.Tensor) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
        """A flat index into `self.values`, with what belongs at each of its positions."""
        require_assignable(tuple(values.shape), self.shape)
        values = without_spare_axes(values, len(self.shape)).expand(self.shape)
        values = tensors.flipped(values.movedim(self._in_place, self._in_front), self._backwards)
        index = tuple(each.reshape(-1) for each in self.index)
        return index, values.reshape(-1, *self.values.shape[len(index) :])

    def _picked(self) -> torch.Tensor:
        # PyTorch would take 0-d tensors for integers, one by one.
        return self.values[tuple(each[None] for each in self.index)][0]


def _getitem(call: TorchCall, x: Resident, *operands: Any, pattern: Pattern) -> Ordered:
    key = _key(pattern, operands)
    if ARRAY not in pattern:
        require(not call.shape)
        return Ordered(tensors.values_of(x[key]))
    selection = _Selection(call, x, key)
    call.found_spec = Spec(selection.shape, x.dtype)
    return selection.read()


def _setitem(
    call: TorchCall, target: Resident, value: Any, *operands: Any, pattern: Pattern
) -> Any:
    key, values = _key(pattern, operands), call.bits(value, target.dtype)
    if type(value) is Resident and value.base is target.base:
        values = values.clone()
    if ARRAY not in pattern:
        if (view := target[key]).size:
            tensors.write(view, without_spare_axes(values, view.ndim))
        return []
    selection = _Selection(call, target, key)
    index, values = selection.arranged(values)
    if not selection.is_one_mask:
        kept = _last_of_each(index, selection.values.shape)
        index, values = tuple(each[kept] for each in index), values[kept]
    selection.values.index_put_(index, values)
    return []


def _last_of_each(index: tuple[torch.Tensor, ...], lengths: Shape) -> torch.Tensor:
    """Of several writes to one element NumPy keeps the last, and PyTorch any."""
    flat = index[0]
    for positions, length in zip(index[1:], lengths[1:], strict=False):
        flat = flat * length + positions
    ordered, order = flat.sort(stable=True)
    return torch.cat([order[:-1][ordered[:-1] != ordered[1:]], order[-1:]])


def _scatter_add(
    call: TorchCall, values: Any, *operands: Any, pattern: Pattern, shape: Shape
) -> Ordered:
    addends, key = call.numbers(values, kinds="iuf"), _key(pattern, operands)
    zeros = call.empty((math.prod(shape),), call.dtype).zero_()
    layout = dense_layout(Spec(shape, call.dtype))
    total = Resident.over(zeros.view(torch.uint8), layout, values.base.owner)
    if ARRAY in pattern:
        selection = _Selection(call, total, key)
        selection.values.index_put_(*selection.arranged(addends), accumulate=True)
    else:
        tensors.write(total[key], addends)
    return Ordered(zeros.view(shape))


def _take(call: TorchCall, x: Resident, indices: Any, *, axis: int | None) -> Ordered:
    require(x.ndim)
    values = call.bits(x, x.dtype)
    values, axis = (values.reshape(-1), 0) if axis is None else (values, axis % x.ndim)
    positions = within(call.numbers(indices, INDEX), values.shape[axis], axis)
    return Ordered(values.index_select(axis, positions.reshape(-1)).reshape(call.shape))


def _take_along_axis(call: TorchCall, x: Resident, indices: Resident, *, axis: int | None) -> Any:
    values = call.bits(x, x.dtype)
    values, axis = (values.reshape(-1), 0) if axis is None else (values, axis % x.ndim)
    positions = within(call.numbers(indices, INDEX), values.shape[axis], axis)
    values = values.expand(with_length(call.shape, axis, values.shape[axis]))
    return values.gather(axis, positions.expand(call.shape))


KERNELS: dict[str, Kernel] = {
    "getitem": _getitem,
    "scatter_add": _scatter_add,
    "setitem": _setitem,
    "take": _take,
    "take_along_axis": _take_along_axis,
}
