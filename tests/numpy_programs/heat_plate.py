"""Heat spreading through a metal plate with a hot spot, by explicit finite differences."""

import matplotlib
import matplotlib.pyplot as plt
import numpy as np

matplotlib.use("Agg")

# ---------------- parameters ----------------
Lx, Ly = 1.0, 0.6  # m
nx, ny = 41, 25
alpha = 1.1e-4  # copper, m^2/s
nsteps = 240

x, dx = np.linspace(0, Lx, nx, retstep=True)
y, dy = np.linspace(0, Ly, ny, retstep=True)
X, Y = np.meshgrid(x, y, indexing="ij")
dt = 0.2 * min(dx, dy) ** 2 / alpha
print("dx =", dx, "dy =", dy, "dt =", round(dt, 4))
assert np.isclose(dx, dy), "the grid must be square"

# ---------------- initial state ----------------
T = np.full((nx, ny), 20.0)
spot = np.hypot(X - 0.3, Y - 0.27) < 0.11
T[spot] = 400
T[-1, :] = 20 + 30 * np.sin(np.pi * y / Ly)
T0 = T.copy()
print("cells in the hot spot:", np.count_nonzero(spot), "of", T.size)

inner = T[1:-1, 1:-1]  # a view, so updating it updates T
probes = {"spot": (12, 11), "middle": (nx // 2, ny // 2), "far": (35, 5)}
history = {name: [] for name in probes}
energy = np.zeros(nsteps)

# ---------------- time loop ----------------
for n in range(nsteps):
    lap = (T[2:, 1:-1] + T[:-2, 1:-1] + T[1:-1, 2:] + T[1:-1, :-2] - 4 * inner) / dx**2
    inner += alpha * dt * lap
    T[:, 0] = T[:, 1]  # insulated sides
    T[:, -1] = T[:, -2]
    energy[n] = np.trapezoid(np.trapezoid(T, y, axis=1), x)
    for name, ij in probes.items():
        history[name].append(T[ij])
    if n % 40 == 0:
        print(f"step {n:4d}  t = {n * dt:7.2f} s  Tmax = {T.max():8.3f}  E = {energy[n]:.5f}")
    if not np.all(np.isfinite(T)):
        raise SystemExit("blew up!")

# ---------------- analysis ----------------
i, j = np.unravel_index(np.argmax(T), T.shape)
print("hottest cell", (i, j), "at", x[i].round(3), y[j].round(3))
for name, h in history.items():
    print(name, "peaks at step", np.argmax(h), "with", np.round(max(h), 3))

qx, qy = np.gradient(-401 * T, dx, dy)
flux = np.sqrt(qx**2 + qy**2)
print(f"largest flux {flux.max():.4e} W/m^2, through the left edge {qx[0].sum() * dy:.2f} W/m")
print("centre of heat:", [round(float(np.average(c, weights=T - 20)), 4) for c in (X, Y)])
print("energy falls after step 100:", (np.diff(energy[100:]) < 0).all())

t = np.arange(1, nsteps + 1) * dt
slope, intercept = np.polyfit(np.log(t[60:]), np.log(np.array(history["spot"][60:]) - 20), 1)
print(f"late decay goes as t^{slope:.3f}")

np.set_printoptions(precision=2, suppress=True, linewidth=100)
print(T[::8, ::4])
print("centre line:", np.interp([0.11, 0.33, 0.77], x, T[:, ny // 2]))
print(T)
np.savez("plate.npz", T=T, x=x, y=y)
with np.load("plate.npz") as saved:
    print(sorted(saved.files), np.array_equal(saved["T"], T))

# ---------------- plot ----------------
fig, ax = plt.subplots(1, 2, figsize=(8, 3))
ax[0].imshow(T0.T, origin="lower", extent=[x.min(), x.max(), y.min(), y.max()])
cs = ax[1].contourf(X, Y, T, levels=8)
ax[1].quiver(X[::4, ::4], Y[::4, ::4], qx[::4, ::4], qy[::4, ::4])
fig.savefig("plate.png", dpi=50)
print("contour levels:", cs.levels)
