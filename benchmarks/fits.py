"""Times scikit-learn's fits on data that is already on a worker, against local NumPy.

Both sides run with `array_api_dispatch=True` and the same solver. They take turns, so that a
change in the machine's load falls on both.
"""

import argparse
import os
import statistics
import time

# SciPy reads this when it is imported, and scikit-learn's dispatch needs it.
os.environ["SCIPY_ARRAY_API"] = "1"

import numpy as np
import sklearn
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

import afield as af

FITS = {
    "pca-covariance": lambda x, y: PCA(10, svd_solver="covariance_eigh").fit(x).components_,
    "pca-svd": lambda x, y: PCA(10, svd_solver="full").fit(x).components_,
    "ridge-svd": lambda x, y: Ridge(solver="svd").fit(x, y).coef_,
}
# OpenBLAS's threads spin for a while after a call, which would take cores from the other side.
SETTLE_S = 0.3


def problem(xp, rows, columns):
    """Both namespaces draw the same numbers from the same seed."""
    rng = xp.random.default_rng(0)
    x = rng.standard_normal((rows, columns)) * xp.linspace(1, 5, columns)
    return x, x @ rng.standard_normal(columns) + rng.standard_normal(rows)


def timed(fit, data, finish):
    time.sleep(SETTLE_S)
    start = time.perf_counter()
    learned = np.asarray(fit(*data))
    finish()
    return time.perf_counter() - start, learned


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--columns", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3, help="after one that warms up")
    parser.add_argument("--fits", nargs="+", choices=FITS, default=list(FITS))
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    sklearn.set_config(array_api_dispatch=True)

    with af.connect() as ctx:
        local, remote = (problem(xp, options.rows, options.columns) for xp in (np, af))
        print(f"{options.rows} x {options.columns} float64, medians of {options.rounds} rounds")
        print(f"{'fit':22}{'NumPy s':>9}{'afield s':>10}{'ratio':>7}{'range':>12}{'reads':>7}")
        for name in options.fits:
            fit, pairs = FITS[name], []
            for _ in range(1 + options.rounds):
                reads_before = ctx.stats().reads
                local_s, expected = timed(fit, local, lambda: None)
                remote_s, learned = timed(fit, remote, ctx.sync)
                np.testing.assert_allclose(learned, expected, atol=1e-6)
                pairs.append((local_s, remote_s))
            # Fetching the result and the sync after it are two more.
            reads = ctx.stats().reads - reads_before - 2
            local_s, remote_s = map(statistics.median, zip(*pairs[1:], strict=True))
            ratios = [afield_s / numpy_s for numpy_s, afield_s in pairs[1:]]
            spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
            print(
                f"{name:22}{local_s:9.3f}{remote_s:10.3f}"
                f"{statistics.median(ratios):7.2f}{spread:>12}{reads:7}"
            )


if __name__ == "__main__":
    main()
