"""A star and three planets, integrated with the leapfrog method."""

from dataclasses import dataclass, field

import matplotlib.pyplot as plt
import numpy as np
from numpy import cos, pi, sin, sqrt
from numpy.linalg import norm
from numpy.typing import NDArray

plt.switch_backend("Agg")

G = 4 * pi**2  # AU, years, solar masses


@dataclass
class Body:
    name: str
    mass: float
    r: np.ndarray = field(default_factory=lambda: np.zeros(3))
    v: np.ndarray = field(default_factory=lambda: np.zeros(3))

    @classmethod
    def at_perihelion(cls, name: str, mass: float, a: float, e: float, tilt: float) -> "Body":
        i = np.deg2rad(tilt)
        rotation = np.array([[1, 0, 0], [0, cos(i), -sin(i)], [0, sin(i), cos(i)]])
        speed = sqrt(G / a * (1 + e) / (1 - e))
        return cls(name, mass, np.r_[a * (1 - e), 0, 0], rotation @ [0, speed, 0])


class System:
    def __init__(self, bodies: list[Body]) -> None:
        self.m = np.fromiter((b.mass for b in bodies), dtype=float)
        self.r = np.vstack([b.r for b in bodies])
        self.v = np.stack([b.v for b in bodies])
        self.v -= np.average(self.v, axis=0, weights=self.m)

    def acceleration(self) -> NDArray[np.float64]:
        d = self.r[np.newaxis, :, :] - self.r[:, np.newaxis, :]
        dist = norm(d, axis=-1)
        np.fill_diagonal(dist, np.inf)
        return G * np.einsum("j,ijk,ij->ik", self.m, d, dist**-3)

    def energy(self) -> float:
        i, j = np.triu_indices(len(self.m), k=1)
        potential = -G * np.sum(np.outer(self.m, self.m)[i, j] / norm(self.r[i] - self.r[j], 2, 1))
        return 0.5 * self.m.dot(np.square(self.v).sum(1)) + potential

    def spin(self) -> NDArray[np.float64]:
        return (self.m[:, None] * np.cross(self.r, self.v)).sum(axis=0)

    def run(self, dt: float, steps: int) -> NDArray[np.float64]:
        track = np.empty((steps, *self.r.shape))
        a = self.acceleration()
        for frame in track:
            self.v += dt / 2 * a
            self.r += dt * self.v
            a = self.acceleration()
            self.v += dt / 2 * a
            frame[...] = self.r
        return track


def main() -> None:
    bodies = [
        Body("Star", 1.0),
        Body.at_perihelion("Ash", 3e-6, 0.7, 0.2, 7),
        Body.at_perihelion("Birch", 9e-6, 1.0, 0.05, 1.5),
        Body.at_perihelion("Cedar", 1e-3, 1.6, 0.1, 3),
    ]
    system = System(bodies)
    dt, e0, l0 = 0.006, system.energy(), system.spin()
    print(bodies[0])
    track = system.run(dt, 350)
    print(f"energy {e0:.6e}, drift {abs(system.energy() / e0 - 1):.1e}, {isinstance(e0, float)}")
    np.testing.assert_allclose(system.spin(), l0, atol=1e-12)

    relative = np.moveaxis(track - track[:, :1], 1, 0)
    for body, path in zip(bodies[1:], relative[1:], strict=True):
        px, py, pz = path.T
        r = norm(path, axis=1)
        turns = np.unwrap(np.arctan2(py, px))[-1] / (2 * pi)
        crossings = np.flatnonzero(np.diff(np.signbit(py)))
        print(f"{body.name:>6}: {turns:.3f} turns, e = {np.ptp(r) / (r.max() + r.min()):.4f}")
        print("        tilt", np.degrees(np.arcsin(pz / r)).max().round(2), "nodes", crossings)
        plt.plot(px, py, label=body.name)

    with np.printoptions(formatter={"float": "{:+.4f}".format}):
        print(np.c_[system.r, system.v])
    plt.legend()
    plt.savefig("orbits.png", dpi=50)


if __name__ == "__main__":
    main()
