"""Scientific kernels in plain NumPy style. Each takes the namespace to run on, and then its inputs.

`PROGRAMS` gives each one's inputs at the two sizes. The loops that go element by element have only
the small size: on larger arrays they would issue the same small ops, and only more of them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


def jacobi_1d(xp, u, steps):
    for _ in range(steps):
        u[1:-1] = (u[:-2] + u[1:-1] + u[2:]) / 3
    return u


def jacobi_2d(xp, a, steps):
    b = a.copy()
    for _ in range(steps // 2):
        b[1:-1, 1:-1] = 0.25 * (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:])
        a[1:-1, 1:-1] = 0.25 * (b[:-2, 1:-1] + b[2:, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:])
    return a


def heat_3d(xp, u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1, 1:-1] += 0.1 * (
            u[2:, 1:-1, 1:-1]
            + u[:-2, 1:-1, 1:-1]
            + u[1:-1, 2:, 1:-1]
            + u[1:-1, :-2, 1:-1]
            + u[1:-1, 1:-1, 2:]
            + u[1:-1, 1:-1, :-2]
            - 6 * u[1:-1, 1:-1, 1:-1]
        )
    return u


def maxwell_2d(xp, hz, steps):
    ex, ey = xp.zeros_like(hz), xp.zeros_like(hz)
    for step in range(steps):
        ey[0, :] = np.sin(0.1 * step)
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])
    return hz


def life(xp, field, steps):
    cells = (field > 0.7).astype(xp.uint8)
    for _ in range(steps):
        columns = cells + xp.roll(cells, 1, axis=0) + xp.roll(cells, -1, axis=0)
        around = columns + xp.roll(columns, 1, axis=1) + xp.roll(columns, -1, axis=1) - cells
        cells = ((around == 3) | ((cells == 1) & (around == 2))).astype(xp.uint8)
    return cells


def cavity_flow(xp, n, steps):
    """Navier-Stokes in a box whose lid moves, with ten sweeps a step for the pressure."""
    u, v, p = xp.zeros((n, n)), xp.zeros((n, n)), xp.zeros((n, n))
    h, viscosity = 1 / (n - 1), 0.1
    dt = h * h

    def ddx(f):
        return (f[1:-1, 2:] - f[1:-1, :-2]) / (2 * h)

    def ddy(f):
        return (f[2:, 1:-1] - f[:-2, 1:-1]) / (2 * h)

    def around(f):
        return f[1:-1, 2:] + f[1:-1, :-2] + f[2:, 1:-1] + f[:-2, 1:-1]

    def change(f):
        diffusion = viscosity * (around(f) - 4 * f[1:-1, 1:-1]) / h**2
        return diffusion - u[1:-1, 1:-1] * ddx(f) - v[1:-1, 1:-1] * ddy(f)

    for _ in range(steps):
        source = (ddx(u) + ddy(v)) / dt - ddx(u) ** 2 - 2 * ddy(u) * ddx(v) - ddy(v) ** 2
        for _ in range(10):
            p[1:-1, 1:-1] = (around(p) - h**2 * source) / 4
            p[:, -1], p[:, 0] = p[:, -2], p[:, 1]
            p[0, :], p[-1, :] = p[1, :], 0
        du, dv = change(u) - ddx(p), change(v) - ddy(p)
        u[1:-1, 1:-1] += dt * du
        v[1:-1, 1:-1] += dt * dv
        u[-1, :] = 1
    return u, v, p


def gauss_seidel(xp, u, steps):
    rows, columns = u.shape
    for _ in range(steps):
        for i in range(1, rows - 1):
            for j in range(1, columns - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])
    return u


def lu_by_rows(xp, a):
    for k in range(a.shape[0] - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= xp.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a


def lu_by_elements(xp, a):
    n = a.shape[0]
    for i in range(n):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[:j, j]) / a[j, j]
        for j in range(i, n):
            a[i, j] -= a[i, :i] @ a[:i, j]
    return a


def cholesky(xp, a):
    for j in range(a.shape[0]):
        a[j:, j] -= a[j:, :j] @ a[j, :j]
        a[j:, j] /= xp.sqrt(a[j, j])
    return xp.tril(a)


def gram_schmidt(xp, q):
    for k in range(q.shape[0]):
        q[k] /= xp.sqrt(q[k] @ q[k])
        q[k + 1 :] -= (q[k + 1 :] @ q[k])[:, None] * q[k]
    return q


def forward_substitution(xp, lower, b):
    x = xp.zeros_like(b)
    for i in range(b.shape[0]):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


def tridiagonal(xp, diagonal, d):
    """The Thomas algorithm, with -1 beside the diagonal. Each column is a system of its own."""
    n = d.shape[0]
    for i in range(1, n):
        w = 1 / diagonal[i - 1]
        diagonal[i] -= w
        d[i] += w * d[i - 1]
    d[-1] /= diagonal[-1]
    for i in range(n - 2, -1, -1):
        d[i] = (d[i] + d[i + 1]) / diagonal[i]
    return d


def lorenz_ensemble(xp, state, steps):
    x, y, z = state[0], state[1], state[2]
    dt = 0.002
    for _ in range(steps):
        x, y, z = (
            x + dt * 10 * (y - x),
            y + dt * (x * (28 - z) - y),
            z + dt * (x * y - 8 / 3 * z),
        )
    return x, y, z


def shortest_paths(xp, distance):
    for k in range(distance.shape[0]):
        distance = xp.minimum(distance, distance[:, k, None] + distance[k])
    return distance


def n_body(xp, position, steps):
    velocity = xp.zeros_like(position)
    x, y, z = position[0], position[1], position[2]
    for _ in range(steps):
        dx, dy, dz = x - x[:, None], y - y[:, None], z - z[:, None]
        pull = (dx**2 + dy**2 + dz**2 + 0.01) ** -1.5
        for axis, offset in enumerate((dx, dy, dz)):
            velocity[axis] += 1e-3 * (offset * pull).mean(axis=1)
        position += 1e-3 * velocity
    return position


def conjugate_gradient(xp, a, b, steps):
    x, r, p = xp.zeros_like(b), b.copy(), b.copy()
    squared = r @ r
    for _ in range(steps):
        ap = a @ p
        alpha = squared / (p @ ap)
        x += alpha * p
        r -= alpha * ap
        squared, before = r @ r, squared
        p = r + squared / before * p
    return x


def power_iteration(xp, a, steps):
    v = xp.ones(a.shape[1])
    for _ in range(steps):
        v = a.T @ (a @ v)
        v /= xp.linalg.norm(v)
    return v


def radial_profile(xp, image, steps):
    n = image.shape[0]
    offsets = xp.arange(n) - n / 2
    profile = xp.zeros(64)
    for step in range(steps):
        radius = xp.sqrt((offsets[:, None] - step) ** 2 + offsets**2)
        counts, _ = xp.histogram(radius, 64)
        totals, _ = xp.histogram(radius, 64, weights=image)
        profile += totals / xp.maximum(counts, 1)
    return profile


def random_walk_histogram(xp, kicks, steps):
    x, counts = xp.zeros_like(kicks[0]), xp.zeros(100, dtype=xp.int64)
    for step in range(steps):
        x = 0.9 * x + kicks[step % kicks.shape[0]] - 0.5
        counts += xp.histogram(x, bins=100, range=(-3, 3))[0]
    return counts


def network(xp, x, w1, w2, steps):
    """Trains one hidden layer to tell which of the first features is the largest."""
    classes = w2.shape[1]
    wanted = x[:, :classes] == x[:, :classes].max(axis=1, keepdims=True)
    for _ in range(steps):
        hidden = xp.maximum((x - 0.5) @ w1, 0)
        scores = hidden @ w2
        odds = xp.exp(scores - scores.max(axis=1, keepdims=True))
        error = (odds / odds.sum(axis=1, keepdims=True) - wanted) / x.shape[0]
        back = (error @ w2.T) * (hidden > 0)
        w2 -= 0.01 * (hidden.T @ error)
        w1 -= 0.01 * ((x - 0.5).T @ back)
    return w1, w2


def k_means(xp, points, k, steps):
    centres = points[:k].copy()
    for _ in range(steps):
        nearest = ((points[:, None, :] - centres) ** 2).sum(axis=2).argmin(axis=1)
        members = (nearest == xp.arange(k)[:, None]).astype(xp.float64)
        centres = members @ points / members.sum(axis=1, keepdims=True)
    return centres


def mandelbrot(xp, n, steps):
    c = xp.linspace(-2, 0.6, n) + 1j * xp.linspace(-1.3, 1.3, n)[:, None]
    z, counts = xp.zeros_like(c), xp.zeros(c.shape, dtype=xp.int64)
    for step in range(steps):
        m = xp.abs(z) < 2
        counts[m] = step
        z[m] = z[m] ** 2 + c[m]
    return counts


def uniform(*shape, low=0.0, high=1.0):
    return np.random.default_rng(shape).uniform(low, high, shape)


def dominant(n):
    """A symmetric, positive definite matrix that needs no pivoting."""
    a = uniform(n, n)
    return a + a.T + n * np.eye(n)


def laplacian(n):
    """A dense matrix on which conjugate gradients take `n` steps."""
    return 2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1)


def layers(rows, features, hidden):
    weights = [uniform(*shape, low=-0.1, high=0.1) for shape in ((features, hidden), (hidden, 10))]
    return uniform(rows, features), *weights


class Program(NamedTuple):
    """A kernel, and what makes its inputs at each size."""

    kernel: Callable
    small: Callable[[], tuple]
    large: Callable[[], tuple] | None = None


PROGRAMS = [
    Program(jacobi_1d, lambda: (uniform(2_000), 1_500), lambda: (uniform(100_000), 400)),
    Program(jacobi_2d, lambda: (uniform(64, 64), 500), lambda: (uniform(700, 700), 40)),
    Program(heat_3d, lambda: (uniform(20, 20, 20), 160), lambda: (uniform(128, 128, 128), 4)),
    Program(maxwell_2d, lambda: (uniform(60, 80), 200), lambda: (uniform(400, 500), 50)),
    Program(life, lambda: (uniform(100, 100), 200), lambda: (uniform(1_500, 1_500), 25)),
    Program(cavity_flow, lambda: (41, 32), lambda: (256, 15)),
    Program(gauss_seidel, lambda: (uniform(40, 40), 10)),
    Program(lu_by_rows, lambda: (dominant(240),), lambda: (dominant(500),)),
    Program(lu_by_elements, lambda: (dominant(75),)),
    Program(cholesky, lambda: (dominant(650),), lambda: (dominant(1_500),)),
    Program(gram_schmidt, lambda: (uniform(180, 400),), lambda: (uniform(100, 10_000),)),
    Program(
        forward_substitution,
        lambda: (np.tril(dominant(3_000)), uniform(3_000)),
        lambda: (np.tril(dominant(1_000)), uniform(1_000, 1_000)),
    ),
    Program(
        tridiagonal,
        lambda: (uniform(12_000, low=3, high=4), uniform(12_000)),
        lambda: (uniform(1_000, 16_000, low=3, high=4), uniform(1_000, 16_000)),
    ),
    Program(lorenz_ensemble, lambda: (uniform(3, 1_000), 800), lambda: (uniform(3, 20_000), 600)),
    Program(shortest_paths, lambda: (uniform(190, 190),), lambda: (uniform(400, 400),)),
    Program(n_body, lambda: (uniform(3, 64), 130), lambda: (uniform(3, 1_000), 4)),
    Program(
        conjugate_gradient,
        lambda: (laplacian(400), uniform(400), 300),
        lambda: (laplacian(2_000), uniform(2_000), 100),
    ),
    Program(
        power_iteration,
        lambda: (uniform(200, 150), 600),
        lambda: (uniform(2_000, 1_000), 100),
    ),
    Program(radial_profile, lambda: (uniform(100, 100), 35), lambda: (uniform(1_000, 1_000), 4)),
    Program(
        random_walk_histogram,
        lambda: (uniform(7, 2_000), 120),
        lambda: (uniform(7, 200_000), 40),
    ),
    Program(network, lambda: (*layers(64, 32, 64), 150), lambda: (*layers(2_000, 256, 256), 8)),
    Program(k_means, lambda: (uniform(500, 4), 8, 50), lambda: (uniform(20_000, 16), 10, 6)),
    Program(mandelbrot, lambda: (140, 100), lambda: (600, 40)),
]
