"""Collectives over one tensor for each device.

They are made of ordinary ops and copies, so the tape differentiates them and a cancel stops them.
Values travel round a ring, where a member's traffic does not depend on how many there are.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, SupportsIndex, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from afield import _standard as xp
from afield._array.tensor import Operand, Tensor
from afield._beyond import array_split
from afield._dispatch import placement
from afield._runtime import ambient_state
from afield._runtime.device import Device, DeviceGroup, require_device
from afield_core.masks import unmasked

Reduction: TypeAlias = Literal["sum", "mean", "prod", "min", "max"]
_Combine: TypeAlias = Callable[[Tensor, Tensor], Tensor]

# A piece costs two copies for each member, which a smaller one does not earn back.
_LEAST_PIECE_BYTES = 2**20
_COMBINERS = {"sum": "add", "mean": "add", "prod": "multiply", "min": "minimum", "max": "maximum"}


def shard(x: Operand, devices: Sequence[Device], axis: SupportsIndex = 0) -> list[Tensor]:
    """Cut `x` along `axis` into a part for each device, as `numpy.array_split` does."""
    devices = _distinct(devices)
    whole = _tensor_or_array(x)
    with ambient_state.device(None):
        pieces = zip(_cut(whole, len(devices), axis), devices, strict=True)
        return _together([xp.asarray(piece, device=to, copy=True) for piece, to in pieces])


def replicate(x: Operand, devices: Sequence[Device]) -> list[Tensor]:
    """A copy of `x` on each device."""
    devices = _distinct(devices)
    whole = _tensor_or_array(x)
    with ambient_state.device(None):
        source = whole if isinstance(whole, Tensor) else xp.asarray(whole, device=devices[0])
        held: dict[Device, list[Tensor]] = {device: [] for device in devices}
        # Each device passes one piece on while the next is on its way.
        for piece in _flat_pieces(source, len(devices)):
            for device in sorted(devices, key=lambda device: device is not source.device):
                held[device].append(piece := piece.to_device(device))
        return _together([xp.concat(held[device]).reshape(source.shape) for device in devices])


def gather(parts: Sequence[Tensor], axis: SupportsIndex = 0) -> Tensor:
    """Join the parts along `axis`, on the enclosing `device` or else on the first part's."""
    parts = _tensors(parts)
    _require_alike(parts, but_for=axis)
    with ambient_state.device(ambient_state.current.get().device or parts[0].device):
        return xp.concat(parts, axis=operator.index(axis))


def all_gather(parts: Sequence[Tensor], axis: SupportsIndex = 0) -> list[Tensor]:
    """The parts joined along `axis`, on each part's device."""
    parts, ring = _members(parts)
    _require_alike(parts, but_for=axis)
    with ambient_state.device(None):
        copies = _circulate(parts, ring)
        return _together([xp.concat(each, axis=operator.index(axis)) for each in copies])


def all_reduce(parts: Sequence[Tensor], op: Reduction = "sum") -> list[Tensor]:
    """The elementwise `op` of the parts, on each part's device, with the same bits on all."""
    parts, ring = _members(parts)
    _require_alike(parts)
    with ambient_state.device(None):
        totals = _reduce([_flat_pieces(part, len(ring)) for part in parts], ring, op)
        copies = _circulate(totals, ring)
        results = _together([xp.concat(each).reshape(parts[0].shape) for each in copies])
        # As from `a + b`, a result without axes stands for a scalar.
        return results if parts[0].shape else [each[()] for each in results]


def reduce_scatter(
    parts: Sequence[Tensor], op: Reduction = "sum", axis: SupportsIndex = 0
) -> list[Tensor]:
    """The elementwise `op` of the parts, cut along `axis` over their devices as `shard` cuts."""
    parts, ring = _members(parts)
    _require_alike(parts)
    with ambient_state.device(None):
        totals = _reduce([_cut(part, len(ring), axis) for part in parts], ring, op)
        return _together(totals if len(ring) > 1 else [totals[0].copy()])


def _reduce(pieces: list[list[Tensor]], ring: list[Device], op: Reduction) -> list[Tensor]:
    """Piece `i` goes round the ring, takes up each member's own, and ends on member `i`."""
    if op not in _COMBINERS:
        raise ValueError(f"op is one of {', '.join(map(repr, _COMBINERS))}, not {op!r:.80}")
    if op == "mean" and pieces[0][0].dtype.kind in "biu":
        pieces = [[piece.astype(xp.float64) for piece in own] for own in pieces]
    if op == "mean" and pieces[0][0].dtype == xp.float16:
        # As in NumPy: the sum could overflow where the mean does not.
        wide = [[piece.astype(xp.float32) for piece in own] for own in pieces]
        return [mean.astype(xp.float16) for mean in _reduce(wide, ring, op)]
    combine: _Combine = getattr(xp, _COMBINERS[op])
    size, indices = len(ring), range(len(pieces[0]))
    totals = [pieces[(index + 1) % size][index] for index in indices]
    for step in range(2, size + 1):
        totals = _pass_on(totals, ring, step)
        totals = [combine(totals[i], pieces[(i + step) % size][i]) for i in indices]
    return [total / size for total in totals] if op == "mean" else totals


def _circulate(pieces: list[Tensor], ring: list[Device]) -> list[list[Tensor]]:
    """For each member, every piece. Piece `i` starts on member `i`."""
    stages = [pieces]
    for step in range(1, len(ring)):
        stages.append(_pass_on(stages[-1], ring, step))
    return [
        [stages[(member - index) % len(ring)][index] for index in range(len(pieces))]
        for member in range(len(ring))
    ]


def _pass_on(pieces: list[Tensor], ring: list[Device], step: int) -> list[Tensor]:
    # Against the ring's direction, so that a member sends before it waits for what it is sent.
    backwards = reversed(range(len(pieces)))
    return [pieces[i].to_device(ring[(i + step) % len(ring)]) for i in backwards][::-1]


def _together(results: list[Tensor]) -> list[Tensor]:
    """Views of the results that all fail if one has: an empty tensor carries a failure round."""
    ring = [result.device for result in results]
    lifted = [result[None] for result in results]
    tokens = [[xp.zeros_like(each[:0].reshape(0), xp.int64)] for each in lifted]
    verdicts = _circulate(_reduce(tokens, ring, "sum"), ring)
    return [each[verdict.sum(), ...] for each, [verdict] in zip(lifted, verdicts, strict=True)]


def _cut(whole: Any, count: int, axis: SupportsIndex) -> list[Any]:
    index = normalize_axis_index(operator.index(axis), whole.ndim)
    split: Any = array_split if isinstance(whole, Tensor) else np.array_split
    return list(split(whole, count, index))


def _flat_pieces(x: Tensor, most: int) -> list[Tensor]:
    return _cut(x.reshape(x.size), max(1, min(most, x.nbytes // _LEAST_PIECE_BYTES)), 0)


def _tensor_or_array(x: Any) -> Any:
    return x if isinstance(x, Tensor) else np.asarray(unmasked(x))


def _distinct(devices: Iterable[Device]) -> list[Device]:
    if isinstance(devices, DeviceGroup):
        devices = [devices]
    if isinstance(devices, Device) or not (devices := list(map(require_device, devices))):
        raise ValueError("a collective needs a list of devices, such as ctx.devices")
    if groups := [device for device in devices if type(device) is DeviceGroup]:
        raise ValueError(
            f"a collective has one tensor on each of several single devices, not on {groups[0]}. "
            "Pass the group's .devices, or a tensor's .pieces."
        )
    if len(set(devices)) < len(devices):
        raise ValueError(f"a collective has one tensor on each device, but these repeat: {devices}")
    placement.require_one_context(devices)
    return devices


def _tensors(parts: Iterable[Tensor]) -> list[Tensor]:
    listed = [] if hasattr(parts, "shape") else list(parts)
    if not listed or not all(isinstance(part, Tensor) for part in listed):
        raise TypeError("parts is a list of tensors, one on each device, such as af.shard gives")
    return listed


def _members(parts: Iterable[Tensor]) -> tuple[list[Tensor], list[Device]]:
    tensors = _tensors(parts)
    return tensors, _distinct(part.device for part in tensors)


def _require_alike(parts: list[Tensor], but_for: SupportsIndex | None = None) -> None:
    first = parts[0]
    axis = None if but_for is None else normalize_axis_index(operator.index(but_for), first.ndim)

    def outline(part: Tensor) -> object:
        return part.dtype, [None if i == axis else length for i, length in enumerate(part.shape)]

    for part in parts:
        if outline(part) != outline(first):
            raise ValueError(
                f"the parts must have one dtype and one shape"
                f"{'' if axis is None else f' but for axis {axis}'}: {first.device} has "
                f"{first.dtype} of shape {first.shape}, {part.device} {part.dtype} of {part.shape}"
            )
