"""Fit an SIR model to the case counts of an outbreak and ask what vaccination would change."""

from collections import namedtuple

import numpy as np
from numpy.polynomial import Polynomial
from numpy.polynomial.legendre import leggauss
from scipy.integrate import odeint, quad, solve_ivp
from scipy.optimize import brentq, curve_fit, minimize

Rates = namedtuple("Rates", "beta gamma")
POPULATION = 800
TRUTH = Rates(1.4, 0.45)
days = np.arange(15.0)
y0 = np.array([POPULATION - 2, 2, 0], dtype=np.double)


def sir(t, y, beta, gamma):
    s, i, _ = y
    new = beta * s * i / POPULATION
    return np.array([-new, new - gamma * i, gamma * i])


def rk4(f, y, ts, *args):
    ys = [y]
    for t, h in zip(ts, np.diff(ts), strict=False):
        k1 = f(t, y, *args)
        k2 = f(t + h / 2, y + h / 2 * k1, *args)
        k3 = f(t + h / 2, y + h / 2 * k2, *args)
        k4 = f(t + h, y + h * k3, *args)
        y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        ys.append(y)
    return np.asarray(ys)


def bump(t, height, centre, width):
    return height / np.cosh((t - centre) / width) ** 2


@np.vectorize
def final_size(r0):
    if r0 <= 1:
        return 0.0
    return brentq(lambda z: z + np.expm1(-r0 * z), 1e-6, 1)


print("== solvers ==")
sol = solve_ivp(sir, (0, days[-1]), y0, args=TRUTH, t_eval=days, rtol=1e-7, dense_output=True)
lsoda = odeint(sir, y0, days, args=TRUTH, tfirst=True)
print(sol.success, sol.y.shape, np.allclose(sol.y.T, lsoda, rtol=1e-4))
errors = [np.abs(rk4(sir, y0, np.linspace(0, 14, n + 1), *TRUTH)[-1] - lsoda[-1]) for n in (14, 28)]
print("order of RK4:", np.log2(np.divide(*np.amax(errors, axis=1))).round(2))
nodes, weights = leggauss(12)
print("days in bed:", np.round(7 * np.inner(weights, sol.sol(7 * (nodes + 1))[1]), 1))

print("== fit ==")
cases = np.random.default_rng(42).poisson(sol.y[1])
print("cases:", cases)
growth = Polynomial.fit(days[:5], np.log(np.maximum(cases[:5], 1)), deg=1).convert()
print(f"doubling time {np.log(2) / growth.coef[1]:.3f} days")
popt, pcov = curve_fit(bump, days, cases, p0=[cases.max(), days[cases.argmax()], 2])
for name, value, err in zip(["height", "centre", "width"], popt, np.diag(pcov) ** 0.5, strict=True):
    print(f"{name:>8} = {value:8.2f} +/- {err:.2f}")
print("area:", round(quad(bump, -40, 60, args=tuple(popt))[0], 1))


def deviance(log_rates):
    expected = rk4(sir, y0, days, *np.exp(log_rates))[:, 1]
    return np.sum(expected - cases * np.log(expected))


result = minimize(deviance, np.log([1.3, 0.5]), method="Nelder-Mead", tol=0.02)
fit = Rates(*np.exp(result.x).round(3))
print(fit, result.success, np.isscalar(result.fun))

print("== vaccination ==")
cover = np.mgrid[0:0.8:5j]
r_eff = fit.beta / fit.gamma * (1 - cover)
print(np.transpose([cover, r_eff, final_size(r_eff)]).round(3))
print("severity:", np.piecewise(r_eff, [r_eff < 1, r_eff > 2], [0, 2, lambda r: r - 1]).round(2))
jacobian = [[0, -fit.beta], [0, fit.beta - fit.gamma]]
print("eigenvalues at the start:", np.sort(np.linalg.eigvals(jacobian)))
