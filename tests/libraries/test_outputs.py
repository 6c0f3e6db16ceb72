"""SciPy's output arguments, and its and scikit-learn's use of a download as scratch."""

import inspect
import os
import subprocess
import sys

import numpy as np
from scipy import ndimage, signal, sparse, special, stats
from scipy.spatial import distance, transform
from sklearn.cluster import KMeans

import afield as af

IMAGE = np.random.default_rng(0).integers(0, 3, (4, 4)).astype(float)
REQUIRED = {
    "weights": np.ones((2, 2)),
    "sigma": 1,
    "size": 2,
    "rank": 1,
    "percentile": 50,
    "angle": 90,
    "shift": 1,
    "zoom": 1,
    "matrix": np.eye(2),
    "coordinates": np.indices((4, 4)),
    "mapping": tuple,
    "function": np.mean,
}


def writers():
    """Each is a name, and a function of an input and an output."""
    for name in ndimage.__all__:
        function = getattr(ndimage, name)
        parameters = inspect.signature(function).parameters
        given = {key: REQUIRED[key] for key in parameters.keys() & REQUIRED.keys()}
        given |= {"weights": [1, 2]} if "weights" in given and name.endswith("1d") else {}
        for key in parameters.keys() & {"output", "distances"}:
            yield name, lambda x, out, f=function, key=key, given=given: f(x, **given, **{key: out})
    yield "erf", lambda x, out: special.erf(x, out=out)
    yield "cbrt", lambda x, out: special.cbrt(x, out)
    yield "zeta", lambda x, out: special.zeta(x + 2, out=out)
    yield "cdist", lambda x, out: distance.cdist(x, x, out=out)
    yield "cosine", lambda x, out: distance.cdist(x, x, "cosine", out=out)
    yield "callable", lambda x, out: distance.cdist(x, x, np.dot, out=out)
    yield "pdist", lambda x, out: distance.pdist(x[:2], out=out[0, :1])
    yield "toarray", lambda x, out: sparse.csr_array(IMAGE).toarray(out=out)
    yield "sum", lambda x, out: sparse.csr_array(IMAGE).sum(0, out=out[0])
    yield "mean", lambda x, out: sparse.coo_array(IMAGE).mean(0, out=out[0])


def check_outputs():
    tried, lost = 0, []
    for name, write in writers():
        expected = np.full((4, 4), 9.0)
        try:
            write(IMAGE, expected)
        except (TypeError, ValueError, RuntimeError):
            continue
        tried += 1
        for x in (IMAGE, af.asarray(IMAGE)):
            out = af.full((4, 4), 9.0)
            try:
                write(x, out)
            except (TypeError, ValueError, AttributeError):
                continue
            if not np.allclose(out.numpy(), expected):
                lost.append((name, type(x)))
    assert tried > 50 and not lost, (tried, lost)


def check_scratch():
    points = np.random.default_rng(0).normal(size=(20, 3))
    for use in (
        lambda x, xp: KMeans(2, random_state=0, copy_x=False).fit(x).cluster_centers_,
        lambda x, xp: signal.sosfilt(xp.asarray(signal.butter(2, 0.2, output="sos")), x),
        lambda x, xp: transform.Rotation.from_rotvec(x).apply(x),
        lambda x, xp: stats.gaussian_kde(x.T, weights=x[:, 0] ** 2)(x.T),
        lambda x, xp: ndimage.gaussian_filter(x, 1, output=np.float32),
    ):
        expected = use(points.copy(), np)
        np.testing.assert_allclose(np.asarray(use(af.asarray(points), af)), expected)


def test_scipy_writes_to_an_output_tensor_or_raises(ctx):
    check_outputs()


def test_compiled_code_may_use_a_download_as_scratch(ctx):
    check_scratch()


def test_both_hold_without_scipys_array_api_support():
    environment = {name: value for name, value in os.environ.items() if name != "SCIPY_ARRAY_API"}
    subprocess.run([sys.executable, __file__], env=environment, check=True, timeout=100)


if __name__ == "__main__":
    with af.connect(workers=1):
        check_outputs()
        check_scratch()
