"""The fits that `spread.py` times on two workers and on one. Each gives what it has learned."""

import contextlib
import os
import warnings

# SciPy reads this when it is imported, and scikit-learn's dispatch needs it.
os.environ["SCIPY_ARRAY_API"] = "1"

import numpy as np
import sklearn
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

ROWS, COLUMNS, CLASSES = 600_000, 50, 4


def mixture():
    """With no tolerance, it takes all of its steps."""
    return GaussianMixture(
        CLASSES, init_params="random_from_data", max_iter=3, tol=0, random_state=0
    )


FITS = {
    "StandardScaler": lambda x, y, labels: StandardScaler().fit(x).scale_,
    "PCA": lambda x, y, labels: PCA(10, svd_solver="full").fit(x).components_,
    "Ridge": lambda x, y, labels: Ridge(solver="svd").fit(x, y).coef_,
    "LogisticRegression": lambda x, y, labels: LogisticRegression(max_iter=10).fit(x, labels).coef_,
    "LinearDiscriminantAnalysis": lambda x, y, labels: (
        LinearDiscriminantAnalysis().fit(x, labels).coef_
    ),
    "GaussianMixture": lambda x, y, labels: mixture().fit(x).means_,
}


def problem(scale):
    """Classes that overlap, and a noisy linear target."""
    rng, rows = np.random.default_rng(0), max(round(ROWS * scale), 1000)
    labels = rng.integers(CLASSES, size=rows)
    x = rng.standard_normal((rows, COLUMNS)) * np.linspace(1, 5, COLUMNS)
    x += rng.standard_normal((CLASSES, COLUMNS))[labels] / 2
    return x, x @ rng.standard_normal(COLUMNS) + rng.standard_normal(rows), labels


@contextlib.contextmanager
def dispatching():
    """After each step of SciPy's optimizer, the client's BLAS threads would spin on the cores."""
    dispatch = sklearn.config_context(array_api_dispatch=True)
    with dispatch, threadpool_limits(1), warnings.catch_warnings():
        # The iterative fits stop after a set number of steps, so that both sides do equal work.
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield
