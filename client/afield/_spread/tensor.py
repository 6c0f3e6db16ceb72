"""`SpreadTensor`: one axis, and a list of ordinary tensors that are joined along it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from afield._array.tensor import Tensor
from afield._dispatch import apply, planning
from afield._dispatch.handle import Handle, PlacedSpec, placed_spec
from afield._dispatch.recording import storage_of
from afield._runtime import ambient_state, waiting
from afield._runtime.device import Device, DeviceGroup
from afield._spread import picture, queueing
from afield._spread.memory import Memory, Stride
from afield_core.ops.creation import ZEROS
from afield_core.ops.rules.inference import with_length
from afield_core.spec import Array, Spec
from afield_proto.v1 import stream_pb2 as pb

_new = object.__new__
_AS_IT_IS = contextlib.nullcontext()


class Cut(NamedTuple):
    """A range along an axis, and the device that has it or is to have it."""

    start: int
    stop: int
    device: Device

    @property
    def length(self) -> int:
        return self.stop - self.start


def cuts_of(lengths: Iterable[int], devices: Iterable[Device]) -> list[Cut]:
    """Ranges of these lengths, one after another."""
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [Cut(*ends, device) for ends, device in zip(bounds, devices, strict=True)]


class Layout(PlacedSpec):
    """A spread tensor's spec and cuts. Equal ones are mostly one object, which keys its plans."""

    __slots__ = ("axis", "cuts")
    device: DeviceGroup

    def __init__(
        self, spec: Spec, group: Device, axis: int | None, pieces: Sequence[Tensor]
    ) -> None:
        super().__init__(spec.shape, placed_spec(spec, group).reshaped)
        # None for a single piece, which has no cuts.
        self.axis = axis
        self.cuts: tuple[Cut, ...] = ()
        if axis is not None:
            self.cuts = tuple(cuts_of((x.shape[axis] for x in pieces), (x.device for x in pieces)))


# Gives the values of a view's source from those of the view.
Inverse: TypeAlias = Callable[[Tensor], Tensor]


@dataclass
class Mirror:
    """Makes a copy act as a view, where no view of the pieces can be had."""

    source: SpreadTensor
    # Gives the pieces and `inverse` anew, as the source now has the values.
    take: Callable[[], tuple[SpreadTensor, Inverse | None]]
    # None if it is read-only, or a view of a mirror.
    inverse: Inverse | None
    taken_at: int
    # The context's, when it was taken. A cancel or a failure since may have hit the copy.
    epoch: int
    # The latest, which all handles of it come to hold.
    taken: SpreadTensor | None = None


class SpreadTensor(Tensor):
    """A tensor on a group that has more than one piece, or a view that lies on some member."""

    __slots__ = ("_memory", "_mirror", "_pieces", "_shown", "_strides")
    _is_spread = True
    _placed: Layout
    # None of them is empty, unless it is the only one.
    _pieces: list[Tensor]
    # The axis and the pieces as a user gave them, if the two above leave any out.
    _shown: tuple[int, list[Tensor]] | None
    # None until it is viewed or written.
    _memory: Memory | None
    # None for the owner of its memory.
    _strides: tuple[Stride, ...] | None
    _mirror: Mirror | None

    @property
    def spread_axis(self) -> int | None:
        return self._shown[0] if self._shown else self._placed.axis

    def numpy(self) -> Array:
        """Its values, in a new NumPy array."""
        parts, axis = self._ask_pieces(pb.READ), self._placed.axis
        if axis is None:
            return parts[0]  # type: ignore[no-any-return]
        values: Array = np.empty_like(max(parts, key=np.size), shape=self.shape)
        # Each is dropped as it is copied, so that the client needs little more than the result.
        for cut in reversed(self._placed.cuts):
            values[along(axis, cut.start, cut.stop)] = parts.pop()
        return values

    def wait(self, timeout: float | str | None = None) -> Self:
        """Wait until every piece is computed, or raise its failure."""
        self._ask_pieces(pb.DESCRIBE, waiting.checked_timeout(timeout))
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        import asyncio

        async def all_pieces() -> None:
            await asyncio.gather(*self._pieces, return_exceptions=True)

        yield from all_pieces().__await__()
        return self.wait()

    def _repr_html_(self) -> str | None:
        return None if self.spread_axis is None else picture.as_html(self, self._shown_pieces)

    @property
    def _shown_pieces(self) -> list[Tensor]:
        return self._shown[1] if self._shown else self._pieces

    def _ask_pieces(self, opcode: int, timeout_s: float | None = None) -> list[Any]:
        self._audit(timeout_s)
        return queueing.ask_all(opcode, self._pieces, timeout_s)

    def _audit(self, timeout_s: float | None = None) -> None:
        """Before a read: a write may have failed on a piece that the read does not touch."""
        if self._mirror:
            self._mirror.source._audit(timeout_s)
        elif self._memory:
            self._memory.audit(timeout_s)
        self._refresh()

    def _refresh(self) -> None:
        """Before any use of its values."""
        if mirror := self._mirror:
            mirror.source._refresh()
            storage = mirror.source._storage
            scopes, epoch = self._placed.stream.scopes, self._placed.stream.failures.epoch
            is_stale = storage and max(storage.written_at, storage.touched_at) > mirror.taken_at
            if is_stale or epoch != mirror.epoch:
                scopes.in_force().watch_cancel()
                taken_at = waiting.next_id()
                with unseen():
                    mirror.taken, mirror.inverse = mirror.take()
                mirror.taken_at, mirror.epoch = taken_at, epoch
            if mirror.taken is not None and mirror.taken._pieces is not self._pieces:
                self._hold(mirror.taken)
        elif self._memory:
            self._memory.audit_if_due()

    def _hold(self, other: SpreadTensor) -> None:
        """Take the other's pieces for its own."""
        layout = layout_of(self._spec, self.device, other._placed.axis, other._pieces)
        self._pieces, self._placed, self._shown = other._pieces, layout, None

    def _twin(self) -> SpreadTensor:
        """Another handle on the same values."""
        twin = new_spread(self._placed, self._pieces)
        twin._storage, twin._strides = storage_of(self), self._strides
        twin._memory, twin._mirror = self._own_memory(), self._mirror
        twin._memory.views[id(twin)] = twin
        return twin

    def _set_spec(self, spec: Spec, device: Device | None = None) -> None:
        self._placed = layout_of(spec, device or self.device, self._placed.axis, self._pieces)

    def _own_memory(self) -> Memory:
        if self._memory is None:
            memory = Memory(self, self._placed.axis, self._placed.stream.failures)
            memory.views[id(self)] = self
            self._memory = self._memory or memory
        return self._memory

    def _viewed_memory(self) -> Memory:
        """With its order asked for, while the owner is still there."""
        memory = self._own_memory()
        if self._strides is None:
            memory.ask_order(self._pieces)
        return memory

    @property
    def _steps(self) -> tuple[Stride, ...]:
        return self._strides or tuple((axis, 1) for axis in range(self.ndim))


def layout_of(spec: Spec, group: Device, axis: int | None, pieces: Sequence[Tensor]) -> Layout:
    key = spec, group, axis, *[piece._placed for piece in pieces]
    layout: Layout | None = planning.spread_plans.get(key)
    if layout is None:
        planning.remember(planning.spread_plans, key, layout := Layout(spec, group, axis, pieces))
    return layout


def new_spread(layout: Layout, pieces: list[Tensor]) -> SpreadTensor:
    x = _new(SpreadTensor)
    x._placed, x._pieces, x._id = layout, pieces, waiting.next_id()
    x._storage = x._origin = x._memory = x._strides = x._mirror = x._shown = None
    x.__del__ = tuple  # type: ignore[assignment]
    return x


def joined(
    pieces: Sequence[Tensor], axis: int | None, group: Device, *, readonly: bool = False
) -> SpreadTensor:
    """The tensor of these ordinary ones, which are not copied."""
    first, filled = pieces[0], list(pieces)
    shape = first.shape
    if axis is not None:
        filled = [piece for piece in pieces if piece.shape[axis]] or [first]
        shape = with_length(shape, axis, sum(piece.shape[axis] for piece in filled))
    if len(filled) > 1 and 0 in shape:
        filled = [apply(ZEROS, shape=shape, dtype=first.dtype, device=first.device)]
    spec = Spec(shape, first.dtype, readonly)
    return new_spread(layout_of(spec, group, axis if len(filled) > 1 else None, filled), filled)


def as_given(
    pieces: list[Tensor], axis: int | None, group: Device, *, readonly: bool = False
) -> SpreadTensor:
    """`joined`, but it shows the user all of these pieces, empty ones too."""
    x = joined(pieces, axis, group, readonly=readonly)
    if axis is not None and (x._placed.axis is None or len(x._pieces) < len(pieces)):
        x._shown = axis, pieces
    return x


def along(axis: int, start: int | None, stop: int | None) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))


def axis_of(x: Any) -> int | None:
    """None for anything that is in one piece."""
    return x._placed.axis if type(x) is SpreadTensor else None


def held(x: Handle) -> list[Tensor]:
    """Its pieces, for ops that no tape is to see and that leave no mark on it."""
    if type(x) is SpreadTensor:
        return x._pieces
    device = x.device._devices[0] if type(x.device) is DeviceGroup else x.device
    piece = _new(Tensor)
    piece._placed, piece._id = placed_spec(x._spec, device), x._id
    piece._storage = piece._origin = None
    # This keeps `x`, and so the id, alive, and does nothing when it is called.
    piece.__del__ = x.__sizeof__  # type: ignore[assignment]
    return [piece]


def unseen() -> contextlib.AbstractContextManager[None]:
    """For the ops on pieces: no tape hears of them, and each runs where its operands are."""
    ambient = ambient_state.current.get()
    if ambient.tapes or ambient.device:
        return ambient_state.changed(tapes=(), device=None)
    return _AS_IT_IS
