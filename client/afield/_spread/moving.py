"""Brings parts of a tensor to the devices that need them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from afield._array.tensor import Tensor
from afield._dispatch import apply, transfer
from afield._dispatch.handle import Handle
from afield._runtime.device import Device, DeviceGroup
from afield._spread import cutting, ordering, queueing
from afield._spread.tensor import Cut, SpreadTensor, along, axis_of, held, joined
from afield_core.ops.manipulation import CONCAT
from afield_core.ops.views import BROADCAST_TO
from afield_proto.limits import MiB

# Below this, a worker does better to wait for a transfer than to end a chain of fused ops for it.
_BRIEF_BYTES = MiB
# An amount that no worker minds holding beside its share.
LITTLE_BYTES = 4 * MiB


def is_little(nbytes: float, beside: int, group: DeviceGroup) -> bool:
    """Whether one worker may hold that much, in an op on a tensor of `beside` bytes."""
    return nbytes <= max(LITTLE_BYTES, beside / len(group._devices))


def moved(moves: Sequence[tuple[Tensor, Device]], why: str = "") -> list[Tensor]:
    """Each ordinary tensor on its device: itself, or a copy."""
    far = [(x, device) for x, device in moves if x.device is not device]
    if not far:
        return [x for x, _ in moves]
    is_brief = all(x.nbytes < _BRIEF_BYTES for x, _ in far)
    copies = iter(transfer.copy_all(far, overtakes=is_brief, why=why))
    return [x if x.device is device else next(copies) for x, device in moves]


def parts(
    x: Any, axis: int | None, cuts: Sequence[Cut], *, is_fresh: bool = False, why: str = ""
) -> list[Any]:
    """For each cut, that range of `x` on its device. With no axis, all of `x` on each device.

    `x` may be a scalar or NumPy's array. Unless `is_fresh`, a part may be a view of it.
    """
    if (
        axis is None
        and not is_fresh
        and len(devices := {cut.device: 0 for cut in cuts}) < len(cuts)
    ):
        once = parts(x, None, [Cut(0, 0, device) for device in devices], why=why)
        by_device = dict(zip(devices, once, strict=True))
        return [by_device[cut.device] for cut in cuts]
    if isinstance(x, np.ndarray):
        return [transfer.upload_whole(_span(x, axis, *cut[:2]), cut.device) for cut in cuts]
    if not isinstance(x, Handle):
        return [x] * len(cuts)
    chunks = [_chunks(x, axis, cut) for cut in cuts]
    moves = [(chunk, cut.device) for each, cut in zip(chunks, cuts, strict=True) for chunk in each]
    arrived = iter(_moved_compactly(moves, _stretched(x), why))
    results = []
    for each in chunks:
        here = [next(arrived) for _ in each]
        if len(here) > 1:
            part = concat(here, own := axis_of(x) or 0, why)
            is_hidden = len(here) == part.shape[own] < part.size
            results.append(ordering.like(part, x) if is_hidden else part)
        elif is_fresh and (here[0] is each[0] or here[0]._storage):
            results.append(here[0].copy("K"))
        else:
            results.append(here[0])
    return results


def concat(pieces: Sequence[Tensor], axis: int, why: str = "") -> Tensor:
    return queueing.enqueue(queueing.plan(CONCAT, pieces, {"axis": axis}, why=why), pieces)[0]


def _span(x: Any, axis: int | None, start: int, stop: int) -> Any:
    is_all = axis is None or (start <= 0 and stop >= x.shape[axis])
    return x if is_all else x[along(axis or 0, max(start, 0), stop)]


def _chunks(x: Handle, axis: int | None, cut: Cut) -> list[Tensor]:
    if axis is None or axis != axis_of(x):
        return [_span(piece, axis, cut.start, cut.stop) for piece in held(x)]
    assert type(x) is SpreadTensor
    own = x._placed.cuts
    return [
        _span(x._pieces[n], axis, cut.start - own[n].start, cut.stop - own[n].start)
        for n in cutting.overlapping(own, cut.start, cut.stop)
    ]


def _stretched(x: Handle) -> list[bool]:
    """For each axis, whether it is broadcast. Empty if none is."""
    if type(x) is not SpreadTensor or not x._strides:
        return []
    flags = [
        length > 1 and not steps for length, (_, steps) in zip(x.shape, x._strides, strict=True)
    ]
    return flags if any(flags) else []


def _moved_compactly(
    moves: Sequence[tuple[Tensor, Device]], stretched: list[bool], why: str
) -> list[Tensor]:
    """A worker would write a broadcast out in order to send it."""
    if not stretched:
        return moved(moves, why)
    key = tuple(slice(1 if each else None) for each in stretched)
    cores = moved([(x if x.device is to else x[key], to) for x, to in moves], why)
    return [
        x if core is x else apply(BROADCAST_TO, core, shape=x.shape)
        for core, (x, _) in zip(cores, moves, strict=True)
    ]


def whole(x: Any, device: Device, *, is_fresh: bool = False, why: str = "") -> Any:
    return parts(x, None, [Cut(0, 0, device)], is_fresh=is_fresh, why=why)[0]


def recut(x: Any, axis: int, cuts: Sequence[Cut], group: DeviceGroup) -> SpreadTensor:
    """A copy with those cuts."""
    return joined(parts(x, axis, cuts, is_fresh=True), axis, group)


def collected(pieces: Sequence[Tensor], axis: int, group: DeviceGroup) -> Tensor:
    """Small results of the pieces, joined on the first device."""
    device = cutting.members(group)[0]
    here = moved([(piece, device) for piece in pieces])
    return here[0] if len(here) == 1 else concat(here, axis)


def summed(partials: list[Tensor], group: DeviceGroup) -> Tensor:
    """In their order, on the first device. It empties the list, so as to free each in turn."""
    device = cutting.members(group)[0]
    if partials[0].nbytes * len(partials) <= LITTLE_BYTES:
        partials[:] = moved([(each, device) for each in partials])
    (total,) = moved([(partials.pop(0), device)])
    while partials:
        total = total + moved([(partials.pop(0), device)])[0]
    return total
