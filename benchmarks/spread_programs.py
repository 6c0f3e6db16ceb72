"""The programs that `spread.py` holds against Dask, in plain NumPy, as afield runs them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

STENCIL_STEPS = 10
CLUSTERS, LLOYD_STEPS = 16, 5


def small_ops(xp, x):
    for _ in range(100):
        x = x + 1.0
    return [np.asarray(x)]


def arithmetic(xp, x):
    return [np.asarray((((x * 2.0 + 1.0) * x - 3.0) / 4.0).sum())]


def relax(u):
    u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


def stencil(xp, u):
    for _ in range(STENCIL_STEPS):
        relax(u)
    return [u]


def svd(xp, x):
    return xp.linalg.svd(x, full_matrices=False)


def memberships(xp, x, centres):
    """For each row, 1 in the column of its nearest centre and 0 in the others."""
    nearest = ((centres**2).sum(axis=1) - 2.0 * (x @ centres.T)).argmin(axis=1)
    return (nearest[:, None] == xp.arange(CLUSTERS)).astype(x.dtype)


def k_means(xp, x):
    centres = x[:CLUSTERS]
    for _ in range(LLOYD_STEPS):
        members = memberships(xp, x, centres)
        centres = members.T @ x / members.sum(axis=0)[:, None]
    return [np.asarray(centres)]


def fft(xp, x):
    return [xp.fft.fft2(x)]


def matmul(xp, a, b):
    return [a @ b]


class Workload(NamedTuple):
    label: str
    # It returns a list of arrays. The large ones stay on the workers.
    program: Callable
    shapes: list[tuple[int, ...]]
    least_speed: float
    # The program is timed this often in each round.
    calls: int = 1
    # For `DeviceGroup`, if the inputs are too small to be spread by default.
    spread_above: int | None = None
    # The part of a result on which all correct answers agree.
    comparable: Callable = np.asarray

    def inputs(self, scale):
        rng = np.random.default_rng(0)
        return [rng.standard_normal(_scaled(shape, scale)) for shape in self.shapes]


def _scaled(shape, scale):
    """With about `scale` times the elements. A square stays one, and others lose rows."""
    if len(shape) == 2 and shape[0] == shape[1]:
        return (round(shape[0] * scale**0.5),) * 2
    return (max(round(shape[0] * scale), 1000), *shape[1:])


SQUARE = (4096, 4096)
WORKLOADS = {
    workload.program.__name__: workload
    for workload in [
        Workload("100 small ops on two pieces", small_ops, [(1000,)], 25, calls=10, spread_above=0),
        Workload("five arithmetic ops and a sum, 512 MiB", arithmetic, [(2**26,)], 4, calls=5),
        Workload("10 steps of a stencil, 4096 x 4096", stencil, [SQUARE], 4),
        # The sign of a singular vector is arbitrary.
        Workload("SVD, 400,000 x 50", svd, [(400_000, 50)], 1, comparable=np.abs),
        Workload("k-means, 1,000,000 x 32", k_means, [(1_000_000, 32)], 1.5),
        Workload("2-D FFT, 4096 x 4096", fft, [SQUARE], 1.5),
        Workload("matmul, 4096 x 4096", matmul, [SQUARE, SQUARE], 0.9),
    ]
}
