"""scikit-learn, unchanged, on a matrix that fits no one worker."""

import numpy as np
import pytest
import sklearn
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import StandardScaler

import afield as af

pytestmark = [pytest.mark.script, pytest.mark.filterwarnings("ignore::UserWarning")]
# 61 MiB.
ROWS, COLUMNS, LIMIT = 200_000, 40, "60MiB"
ESTIMATORS = [
    StandardScaler(),
    PCA(3),
    PCA(3, svd_solver="full"),
    Ridge(solver="svd"),
    LogisticRegression(max_iter=5),
    LinearDiscriminantAnalysis(),
    GaussianMixture(2, init_params="random_from_data", max_iter=2, random_state=0),
]


@pytest.fixture(scope="module")
def problem():
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=ROWS)
    x = rng.normal(size=(ROWS, COLUMNS)) + rng.normal(size=(3, COLUMNS))[labels] / 2
    with af.connect(workers=8, threads=1, memory_limit=LIMIT) as context:
        with pytest.raises(af.ResourceExhaustedError):
            af.asarray(x).wait()
        group = af.DeviceGroup(context.devices, spread_above="1MiB")
        yield context, (x, labels), [af.asarray(each, device=group) for each in (x, labels)]


def outputs(estimator, x, y):
    fitted = clone(estimator).fit(x, y)
    names = "transform", "predict_proba", "predict"
    return next(getattr(fitted, name) for name in names if hasattr(fitted, name))(x)[::97]


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda each: type(each).__name__)
def test_an_estimator_gives_numpys_results_with_no_gather(problem, estimator):
    context, arrays, tensors = problem
    before = context.stats()
    with sklearn.config_context(array_api_dispatch=True):
        expected = outputs(estimator, *arrays)
        with af.forbid_gathers():
            actual = outputs(estimator, *tensors).numpy()
    np.testing.assert_allclose(actual, expected, atol=1e-7)
    assert context.stats().bytes_received - before.bytes_received < arrays[0].nbytes / 50
