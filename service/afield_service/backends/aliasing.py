"""Whether NumPy gives a view of an array, or has to copy it. No element is read."""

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
