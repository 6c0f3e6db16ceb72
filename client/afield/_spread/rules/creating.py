"""New tensors, of which each worker makes its own piece."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from afield import _standard as xp
from afield._array.tensor import Tensor
from afield._dispatch.planning import scalar_key
from afield._spread import cutting, moving
from afield._spread.call import Call, Rule
from afield._spread.tensor import Cut, joined
from afield._spread.writing import broadcast_axis
from afield_core.ops.rules.inference import with_length

_BLOCKS = 32


def _fill(call: Call) -> Any:
    shape = call.spec.shape
    axis = cutting.best_axis(shape, call.group)
    cuts = cutting.shares(shape[axis], call.group)
    fills = [moving.parts(x, broadcast_axis(x, len(shape), axis), cuts) for x in call.operands]
    pieces = [
        call.on(*fill, device=cut.device, shape=with_length(shape, axis, cut.length))
        for cut, *fill in zip(cuts, *fills, strict=True)
    ]
    return joined(pieces, axis, call.group)


def _eye(call: Call) -> Any:
    shape, k = call.spec.shape, call.attributes["k"]
    pieces = [
        call.on(device=cut.device, shape=(cut.length, shape[1]), k=k + cut.start)
        for cut in cutting.shares(shape[0], call.group)
    ]
    return joined(pieces, 0, call.group)


def _triangle(call: Call) -> Any:
    (x,) = call.operands
    x = xp.broadcast_to(x, call.spec.shape) if x.ndim == 1 else x
    axis = cutting.axis_for(x, x.shape, call.group)
    cuts = cutting.aligned([(x, axis)], x.shape[axis], call.group)
    way = {x.ndim - 2: 1, x.ndim - 1: -1}.get(axis, 0)
    pieces = [
        call.on(part, k=call.attributes["k"] + way * cut.start)
        for part, cut in zip(moving.parts(x, axis, cuts), cuts, strict=True)
    ]
    return joined(pieces, axis, call.group)


def _by_position(
    call: Call, values_at: Callable[[Tensor], Tensor], special: tuple[int, Any]
) -> Any:
    """`special` is a position whose value NumPy does not work out, and that value."""

    def piece(cut: Cut) -> Tensor:
        # The positions take more room than narrow values do.
        is_narrow = call.spec.dtype.itemsize < 8 and cut.length * 8 > moving.LITTLE_BYTES
        if is_narrow:
            return moving.concat([*map(block, cutting.divided(cut, _BLOCKS))], 0)
        return block(cut)

    def block(cut: Cut) -> Tensor:
        values = values_at(xp.arange(cut.start, cut.stop, device=cut.device))
        values = xp.astype(values, call.spec.dtype, copy=False)
        place, value = special
        if cut.start <= place < cut.stop:
            is_it = xp.arange(cut.start, cut.stop, device=cut.device) == place
            return xp.where(is_it, value, values)
        return values

    with np.errstate(all="ignore"):
        return joined([*map(piece, cutting.shares(call.spec.size, call.group))], 0, call.group)


def _arange(call: Call) -> Any:
    """NumPy sets the first two values, and goes on in steps of their difference."""
    start, step, dtype = call.attributes["start"], call.attributes["step"], call.spec.dtype
    if call.spec.size < 3 or (start == 0 and np.signbit(float(start))):
        return NotImplemented
    working = np.dtype(np.float32) if dtype == np.float16 else dtype
    with np.errstate(all="ignore"):
        first, second = np.array([start, start + step], dtype)
        delta = working.type(second) - working.type(first)
    return _by_position(
        call, lambda n: xp.astype(n, working, copy=False) * delta + working.type(first), (1, second)
    )


def _linspace(call: Call) -> Any:
    """With NumPy's own steps, for its last bits."""
    (start, stop), (num, dtype) = call.operands, (call.spec.shape[0], call.spec.dtype)
    if num < 2:
        return NotImplemented
    if any(np.ndim(x) for x in call.operands):
        return _between_arrays(call)
    start, stop = (
        x if scalar_key(x) is not None else np.array(x.tolist(), x.dtype) for x in call.operands
    )
    endpoint = call.attributes["endpoint"]
    with np.errstate(all="ignore"):
        ends = np.linspace(start, stop, 2)
        delta, parts = np.subtract(stop, start, dtype=ends.dtype), num - endpoint
        first, step = ends.dtype.type(start), delta / parts
        last = np.linspace(start, stop, 2, dtype=dtype)[1]

    def values_at(positions: Tensor) -> Tensor:
        counts = xp.astype(positions, ends.dtype)
        values = (counts * step if step else counts / parts * delta) + first
        return xp.floor(values) if dtype.kind in "iu" else values

    return _by_position(call, values_at, (num - 1 if endpoint else -1, last))


def _between_arrays(call: Call) -> Any:
    """`linspace` from and to arrays, along a new first axis."""
    (num, *rest), dtype, endpoint = call.spec.shape, call.spec.dtype, call.attributes["endpoint"]
    working = np.result_type(*(getattr(x, "dtype", x) for x in call.operands), 1.0)
    start, stop = (xp.asarray(x, working, device=call.group) for x in call.operands)
    positions = xp.arange(num, device=call.group).reshape(-1, *[1] * len(rest))
    with np.errstate(all="ignore"):
        counts = xp.astype(positions, working)
        delta, parts = stop - start, num - endpoint
        step = delta / parts
        values = (counts / parts * delta if xp.any(step == 0) else counts * step) + start
        values = xp.where(positions == num - 1, stop, values) if endpoint else values
        return xp.astype(xp.floor(values) if dtype.kind in "iu" else values, dtype, copy=False)


RULES: dict[str, Rule] = {
    "arange": _arange,
    "eye": _eye,
    "fill": _fill,
    "linspace": _linspace,
    "triangle": _triangle,
}
