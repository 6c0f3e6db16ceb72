"""scikit-learn on tensors against scikit-learn on NumPy arrays, with its bundled data sets."""

import contextlib
import re

import numpy as np
import pytest
from sklearn import datasets, metrics, preprocessing
from sklearn.base import clone, is_regressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import (
    LogisticRegression,
    PoissonRegressor,
    Ridge,
    RidgeClassifier,
    RidgeClassifierCV,
    RidgeCV,
)
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import (
    GridSearchCV,
    RandomizedSearchCV,
    cross_val_predict,
    cross_validate,
    train_test_split,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import afield as af
from differential.agreement import assert_same, evaluate, lines

pytestmark = pytest.mark.usefixtures("dispatch")

RAW_WINE, CULTIVARS = datasets.load_wine(return_X_y=True)
WINE = StandardScaler().fit_transform(RAW_WINE)
DIABETES, PROGRESSION = datasets.load_diabetes(return_X_y=True)
METHODS = ("transform", "predict", "predict_proba", "decision_function", "score_samples")


def mixture(covariance_type):
    # A `reg_covar` this large shows whether the write through a view of the diagonal landed.
    return GaussianMixture(
        2, covariance_type=covariance_type, reg_covar=0.5, init_params="random_from_data"
    )


ESTIMATORS = {
    "PCA full": PCA(3, svd_solver="full", whiten=True),
    "PCA covariance": PCA(0.9, svd_solver="covariance_eigh"),
    "PCA randomized": PCA(3, svd_solver="randomized", power_iteration_normalizer="QR"),
    "Ridge": Ridge(solver="svd"),
    "RidgeCV": RidgeCV(),
    "RidgeClassifier": RidgeClassifier(solver="svd"),
    "RidgeClassifierCV": RidgeClassifierCV(),
    "LinearDiscriminantAnalysis": LinearDiscriminantAnalysis(),
    "LogisticRegression": LogisticRegression(),
    "PoissonRegressor": PoissonRegressor(),
    "GaussianNB": GaussianNB(),
    **{f"GaussianMixture {kind}": mixture(kind) for kind in ("full", "tied", "diag", "spherical")},
    "Nystroem": Nystroem(n_components=20),
    "StandardScaler": StandardScaler(),
    "MinMaxScaler": MinMaxScaler(clip=True),
    "MaxAbsScaler": preprocessing.MaxAbsScaler(),
    "Normalizer": preprocessing.Normalizer(),
    "Binarizer": preprocessing.Binarizer(),
    "PolynomialFeatures": preprocessing.PolynomialFeatures(),
    "FeatureUnion": make_union(StandardScaler(), MinMaxScaler()),
    "CalibratedClassifierCV": CalibratedClassifierCV(
        LinearDiscriminantAnalysis(), method="temperature", cv=2
    ),
    "GridSearchCV": GridSearchCV(Ridge(solver="svd"), {"alpha": [0.01, 1]}, cv=2),
    "RandomizedSearchCV": RandomizedSearchCV(
        Ridge(solver="svd"), {"alpha": [0.01, 0.1, 1]}, n_iter=2, cv=2
    ),
}
# scikit-learn brings labels to NumPy in these, or a gradient for SciPy's optimizer.
DOWNLOADING = re.compile(
    "RidgeClassifier|Logistic|Poisson|Calibrated|LabelBinarizer|stratify|brier|log_loss"
    r"|balanced_accuracy|cohen_kappa|\.confusion_matrix"
)
# The counts in docs/libraries.md.
READS = {
    "PCA full": 1,
    "PCA covariance": 7,
    "Ridge": 5,
    "RidgeCV": 6,
    "LinearDiscriminantAnalysis": 19,
    "GaussianNB": 16,
    "StandardScaler": 4,
    "MinMaxScaler": 3,
}


def only_known_downloads(name):
    return contextlib.nullcontext() if DOWNLOADING.search(name) else af.forbid_downloads()


def fitted(name, xp, dtype=np.float64):
    """The fitted estimator, and the data that it saw."""
    estimator = clone(ESTIMATORS[name])
    if "random_state" in estimator.get_params():
        estimator.set_params(random_state=0)
    x, y = (DIABETES, PROGRESSION.astype(dtype)) if is_regressor(estimator) else (WINE, CULTIVARS)
    x, y = xp.asarray(x.astype(dtype)), xp.asarray(y)
    return estimator.fit(x, y), x


def outputs(estimator, x):
    return {name: getattr(estimator, name)(x) for name in METHODS if hasattr(estimator, name)}


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(np.float64, 1e-6), pytest.param(np.float32, 5e-3, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimator_learns_and_answers_as_on_numpy(name, dtype, tolerance):
    local, local_x = fitted(name, np, dtype)
    with only_known_downloads(name):
        remote, remote_x = fitted(name, af, dtype)
        answers = outputs(remote, remote_x)
    assert_same(answers, outputs(local, local_x), tolerance=tolerance)
    # The means of standardized data are rounding noise, so both sides are shifted off zero.
    for key, value in vars(local).items():
        if key.endswith("_") and isinstance(value, np.ndarray):
            assert_same(getattr(remote, key) + 1, value + 1, tolerance=tolerance, remote=False)


@pytest.mark.parametrize("name", list(filter(DOWNLOADING.search, ESTIMATORS)))
def test_a_fit_that_downloads_leaves_the_features_on_the_worker(ctx, name):
    before = ctx.stats()
    _, x = fitted(name, af)
    after = ctx.stats()
    assert after.bytes_received - before.bytes_received < x.nbytes / 2


@pytest.mark.parametrize("name", READS)
def test_a_fit_costs_no_more_reads_than_documented(ctx, name):
    before = ctx.stats().reads
    fitted(name, af)
    assert ctx.stats().reads - before <= READS[name]


def test_a_pipeline_under_cross_validation_scores_as_on_numpy():
    pipeline = make_pipeline(StandardScaler(), PCA(5), LogisticRegression())
    remote, local = (
        cross_validate(pipeline, xp.asarray(RAW_WINE), xp.asarray(CULTIVARS), cv=3)["test_score"]
        for xp in (af, np)
    )
    assert_same(remote, local, remote=False)
    assert local.min() > 0.9


def test_a_fit_stays_on_the_device_of_its_data(ctx):
    x = af.asarray(WINE, device=ctx.devices[1])
    copied = ctx.stats().bytes_copied
    assert PCA(2).fit(x).components_.device == x.device
    assert ctx.stats().bytes_copied == copied


CANCER, MALIGNANT = datasets.load_breast_cancer(return_X_y=True)
RISK = GaussianNB().fit(CANCER[:, :2], MALIGNANT).predict_proba(CANCER[:, :2])[:, 1]
CHANCES = GaussianNB().fit(WINE[:, :2], CULTIVARS).predict_proba(WINE[:, :2])
ARRAYS = {
    "x": RAW_WINE[::6] / RAW_WINE.max(axis=0),
    "wine": WINE,
    "classes": CULTIVARS,
    "guesses": CHANCES.argmax(axis=1),
    "chances": CHANCES,
    "weights": RAW_WINE[:, 1],
    "binary": MALIGNANT,
    "risk": RISK,
    "target": PROGRESSION,
    "estimate": Ridge().fit(DIABETES, PROGRESSION).predict(DIABETES),
}
# The names of metrics, by their arguments.
METRICS = {
    "classes, guesses, sample_weight=weights": """accuracy_score balanced_accuracy_score
        cohen_kappa_score confusion_matrix hamming_loss multilabel_confusion_matrix
        zero_one_loss""",
    "classes, guesses, average=None": """f1_score jaccard_score precision_score recall_score
        precision_recall_fscore_support""",
    "classes, guesses, beta=2, average='macro'": "fbeta_score",
    "classes, chances": "brier_score_loss d2_brier_score d2_log_loss_score log_loss",
    "binary, risk": "average_precision_score det_curve precision_recall_curve roc_curve",
    "target, estimate": """d2_absolute_error_score d2_pinball_score d2_tweedie_score
        explained_variance_score max_error mean_absolute_error mean_absolute_percentage_error
        mean_gamma_deviance mean_pinball_loss mean_poisson_deviance mean_squared_error
        mean_squared_log_error mean_tweedie_deviance median_absolute_error r2_score
        root_mean_squared_error root_mean_squared_log_error""",
    "wine, classes": "calinski_harabasz_score",
    "x[:15], x[15:]": """pairwise_distances pairwise_distances_argmin pairwise_kernels
        pairwise.additive_chi2_kernel pairwise.chi2_kernel pairwise.cosine_distances
        pairwise.cosine_similarity pairwise.euclidean_distances pairwise.laplacian_kernel
        pairwise.linear_kernel pairwise.manhattan_distances pairwise.paired_cosine_distances
        pairwise.paired_euclidean_distances pairwise.paired_manhattan_distances
        pairwise.polynomial_kernel pairwise.rbf_kernel pairwise.sigmoid_kernel""",
}
CALLS = [
    f"metrics.{name}({arguments})" for arguments, names in METRICS.items() for name in names.split()
] + lines("""
    preprocessing.normalize(x, copy=False), x
    preprocessing.normalize(x, "l1", axis=0, copy=False), x
    preprocessing.StandardScaler(copy=False).fit_transform(x), x
    preprocessing.KernelCenterer().fit_transform(x @ x.T)
    preprocessing.LabelEncoder().fit_transform(7 - 2 * classes)
    preprocessing.LabelBinarizer().fit_transform(classes)
    train_test_split(wine, classes, stratify=classes, random_state=0)
    cross_val_predict(Ridge(solver="svd"), wine, weights, cv=3)
""")
NAMES = {
    "metrics": metrics,
    "preprocessing": preprocessing,
    **{each.__name__: each for each in (Ridge, cross_val_predict, train_test_split)},
}


@pytest.mark.parametrize("call", CALLS)
def test_a_function_answers_as_on_numpy(call):
    with only_known_downloads(call):
        actual = evaluate(call, af, ARRAYS, **NAMES)
    assert_same(actual, evaluate(call, np, ARRAYS, **NAMES), remote=False)
