"""An op that NumPy lacks: how many steps each point takes to leave the Mandelbrot set."""

from typing import Any

import numpy as np

from afield.plugins import Family, Op, Spec, function_of


def _infer(points: Spec, *, steps: int = 100) -> Spec:
    if points.dtype.kind != "c":
        raise TypeError(f"escape_time needs complex points, not {points.dtype}")
    return Spec(points.shape, np.dtype(np.int32))


def _kernel(xp: Any, points: Any, *, steps: int = 100) -> Any:
    orbit = xp.zeros_like(points)
    taken = xp.zeros_like(points, dtype=xp.int32)
    for _ in range(steps):
        is_inside = xp.abs(orbit) <= 2
        orbit = xp.where(is_inside, orbit * orbit + points, orbit)
        taken += is_inside
    return taken


# Being elementwise, it runs in blocks when it is large, and a cancel stops it between them.
ESCAPE_TIME = Op(
    "mandelbrot.escape_time",
    _infer,
    _kernel,
    family=Family.ELEMENTWISE,
    cost=lambda points, *, steps=100: 15.0 * steps * points.size,
)
escape_time = function_of(ESCAPE_TIME)
