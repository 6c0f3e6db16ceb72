"""What a layout allows: a view in the place of a copy, or a write in parts. No element is read."""

import numpy as np

from afield_core.spec import Array, Shape


def reshapes_in_place(x: Array, shape: Shape) -> bool:
    try:
        np.reshape(x, shape, copy=False)
    except ValueError:
        return False
    return True


def ravels_in_place(x: Array, order: str | None) -> bool:
    by_order = {"C": x.flags.c_contiguous, "F": x.flags.f_contiguous}
    return by_order.get((order or "C").upper(), x.flags.forc)


def may_overlap_itself(x: Array) -> bool:
    """Only a view from `as_strided` can. A write to it must run whole, as NumPy's does."""
    if x.flags.forc:
        return False
    extent = x.itemsize
    for step, length in sorted(zip(map(abs, x.strides), x.shape, strict=True)):
        if length > 1 and step < extent:
            return True
        extent += step * (length - 1)
    return False
