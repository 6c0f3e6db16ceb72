"""Decides where the pieces of a result begin and end, and on which devices. It moves nothing."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

from afield._runtime.device import Device, DeviceGroup
from afield._spread.tensor import Cut, axis_of
from afield_core.spec import Shape

# Where operands are shifted by up to so many rows, the rows between them become one seam.
_THIN_ROWS = 32
# A seam gets these on either side, so that later shifts cut only the seam. A cut through the result
# of a large op would keep the worker from fusing it with the next.
_SPARE_ROWS = 4
_LEAST_ROWS_TO_SPARE = 64


def members(group: DeviceGroup) -> Sequence[Device]:
    """Those that can take a new piece."""
    return [each for each in group._devices if not each._stream.failure] or group._devices


def even(length: int, devices: Sequence[Device], unit: int = 1) -> list[Cut]:
    """As `numpy.array_split` cuts runs of `unit`. A short axis leaves some empty."""
    each, more = divmod(length // unit, len(devices))
    bounds = [unit * (each * n + min(n, more)) for n in range(len(devices) + 1)]
    return list(map(Cut, bounds, bounds[1:], devices))


def divided(cut: Cut, count: int) -> list[Cut]:
    """On its own device."""
    parts = even(cut.length, [cut.device] * count)
    return [Cut(cut.start + start, cut.start + stop, device) for start, stop, device in parts]


def shares(length: int, group: DeviceGroup, unit: int = 1) -> list[Cut]:
    return [cut for cut in even(length, members(group), unit) if cut.length]


def best_axis(shape: Shape, group: DeviceGroup) -> int:
    """The first that gives each device something, or else the longest."""
    return max(range(len(shape)), key=lambda axis: min(shape[axis], len(group._devices)))


def axis_for(x: Any, shape: Shape, group: DeviceGroup) -> int:
    """For a result of that shape: the axis that `x` is cut along, if it has one."""
    return own if (own := axis_of(x)) is not None else best_axis(shape, group)


def first_axis(shape: Shape) -> int:
    """The one along which pieces follow each other in C order."""
    return next((axis for axis, length in enumerate(shape) if length != 1), 0)


def aligned(operands: Sequence[tuple[Any, int]], length: int, group: DeviceGroup) -> list[Cut]:
    """For operands, each with its axis of that length: cuts at the union of their bounds."""
    known = set(group._devices)
    leads = [
        x
        for x, axis in operands
        if axis_of(x) == axis and known.issuperset(cut.device for cut in x._placed.cuts)
    ]
    if not leads:
        return shares(length, group)
    leads.sort(key=lambda x: -x.nbytes)
    layouts = [x._placed.cuts for x in leads]
    if all(cuts == layouts[0] for cuts in layouts):
        return list(layouts[0])
    bounds = _with_seams(layouts, length)
    return [
        Cut(start, stop, _holder(leads, start, stop)) for start, stop in itertools.pairwise(bounds)
    ]


def _with_seams(layouts: Sequence[Sequence[Cut]], length: int) -> list[int]:
    """The union of the bounds, in which those that lie close together make one seam."""
    thin = min(_THIN_ROWS, length // (8 * min(map(len, layouts))))
    stops = [[cut.stop for cut in cuts] for cuts in layouts]
    runs = [[0]]
    for stop in sorted({*itertools.chain(*stops)}):
        if stop - runs[-1][-1] > thin:
            runs.append([])
        runs[-1].append(stop)
    bounds: list[int] = []
    for place, run in enumerate(runs):
        first, last = run[0], run[-1]
        before = runs[place - 1][-1] if place else first
        after = runs[place + 1][0] if runs[place + 1 :] else last
        # An operand may have that seam already.
        if own := next((each for each in stops if {first, last} <= {0, *each}), None):
            bounds += [first, *(stop for stop in own if first < stop <= last)]
        elif min(first - before, after - last) >= _LEAST_ROWS_TO_SPARE:
            # Each worker takes the half on its side, so that only the shifted rows move.
            bounds += first - _SPARE_ROWS, (first + last) // 2, last + _SPARE_ROWS
        else:
            bounds += first, last
    return bounds


def overlapping(cuts: Sequence[Cut], start: int, stop: int) -> range:
    """The places of the cuts that reach into that range."""
    first = bisect.bisect_right(cuts, start, key=lambda cut: cut.stop)
    return range(first, bisect.bisect_left(cuts, stop, key=lambda cut: cut.start))


def _holder(leads: Sequence[Any], start: int, stop: int) -> Device:
    """The device that has the most of that range."""
    held: dict[Device, float] = {}
    for x in leads:
        cuts = x._placed.cuts
        for cut in map(cuts.__getitem__, overlapping(cuts, start, stop)):
            rows = min(stop, cut.stop) - max(start, cut.start)
            held[cut.device] = held.get(cut.device, 0) + rows * x.nbytes
    return max(held, key=held.__getitem__)
