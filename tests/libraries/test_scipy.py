"""SciPy on tensors against SciPy on NumPy arrays, with scikit-learn's bundled data sets."""

import numpy as np
import pytest
import scipy.optimize.elementwise
from sklearn import datasets

import afield as af
from differential.agreement import assert_same, evaluate, lines

DIABETES, PROGRESSION = datasets.load_diabetes(return_X_y=True, scaled=False)
ARRAYS = {
    "a": DIABETES[:40, 2],
    "b": DIABETES[40:80, 2],
    "c": DIABETES[80:120, 2],
    "table": DIABETES[:30, 2:6],
    "series": PROGRESSION[:256],
    "image": datasets.load_digits().images[0],
    "t": np.linspace(0, 1, 40),
}


def calls(module, written_out="", **names_by_arguments):
    """A keyword such as `a_b` lists the functions that are called with `(a, b)`."""
    plain = [
        f"{name}({arguments.replace('_', ', ')})"
        for arguments, names in names_by_arguments.items()
        for name in names.split()
    ]
    return [f"{module}.{call}" for call in plain + lines(written_out)]


# These compute on the worker alone.
REMOTE = [
    *calls(
        "fft",
        "fftfreq(8, xp=xp); rfftfreq(8, xp=xp); fht(a, 0.1, 0.0); ifht(a, 0.1, 0.0)",
        series="fft ifft rfft irfft hfft ihfft fftshift ifftshift",
        image="fft2 ifft2 fftn ifftn rfft2 irfft2 rfftn irfftn hfftn ihfftn",
    ),
    *calls(
        "stats",
        """
        boxcox_llf(0.5, a); yeojohnson_llf(0.5, a); moment(table, 3); pmean(table, 2)
        quantile(a, t); trim_mean(table, 0.1); ttest_1samp(table, 26.0); combine_pvalues(a / 50)
        false_discovery_control(a / 500); lmoment(a)
        ttest_ind(a, b).confidence_interval(); directional_stats(table).mean_direction
        alexandergovern(a, b, c).pvalue; rankdata(table, axis=0)
        """,
        table="""circmean circstd circvar describe differential_entropy entropy gmean gstd gzscore
            hmean iqr jarque_bera kstat kstatvar kurtosis kurtosistest median_abs_deviation mode
            normaltest sem sigmaclip skew skewtest tmax tmean tmin tsem tstd tvar variation
            zscore""",
        a="chisquare power_divergence",
        a_b="""ansari brunnermunzel chatterjeexi epps_singleton_2samp mannwhitneyu mood pearsonr
            spearmanrho ttest_ind ttest_rel wilcoxon zmap""",
        a_b_c="bartlett f_oneway fligner friedmanchisquare kruskal levene",
    ),
    *calls(
        "integrate",
        """
        romb(series[:129]); cubature(xp.cos, t[:2], t[-2:]).estimate
        tanhsinh(xp.exp, 0.0, t[1:4]).integral; nsum(lambda k: k**-2, t[-1], xp.inf).sum
        """,
        a_t="cumulative_trapezoid trapezoid",
        a="cumulative_simpson",
    ),
    *calls(
        "signal",
        """
        get_window("hann", 16, xp=xp); windows.tukey(9, xp=xp); windows.kaiser(9, 4, xp=xp)
        resample(series, 100); freqz(a, worN=16); firwin(9, t[10:11]); savgol_coeffs(5, 2, xp=xp)
        """,
        series="envelope hilbert",
        series_a="fftconvolve oaconvolve",
        image="hilbert2",
    ),
    *calls("special", table="logsumexp softmax log_softmax"),
    *calls(
        "linalg", "orthogonal_procrustes(table, table**2)", table_image="block_diag", a="fiedler"
    ),
    *calls(
        "optimize",
        """
        elementwise.find_root(xp.cos, (t[:3], t[:3] + 2)).x
        elementwise.find_minimum(xp.cos, (t[:3] + 2, t[:3] + 3, t[:3] + 5)).f_x
        """,
        t="rosen rosen_der rosen_hess",
    ),
    "differentiate.derivative(xp.sin, t).df",
    "constants.convert_temperature(a, 'C', 'K')",
    "cluster.vq.whiten(table)",
    "spatial.transform.Rotation.from_quat(table).as_matrix()",
]
# SciPy converts to NumPy for these, runs its compiled code on the client, and converts back.
THROUGH_NUMPY = [
    *calls("fft", image="dct idct dst idst dctn idctn dstn idstn"),
    *calls(
        "stats",
        """
        ks_1samp(a / 30, special.ndtr); cramervonmises(a / 30, special.ndtr).pvalue
        cramervonmises_2samp(a, b).pvalue
        """,
    ),
    *calls(
        "signal",
        """
        sosfiltfilt(signal.butter(4, t[10], output="sos"), series); lfilter(t[1:5], a[:2], series)
        savgol_filter(series, 9, 2); resample_poly(series, 2, 3); welch(series, nperseg=64)
        convolve2d(image, image[:3, :3]); filtfilt(*signal.butter(2, t[10]), series)
        """,
        series="detrend medfilt wiener",
        series_a="convolve correlate",
    ),
    *calls("ndimage", "gaussian_filter(image, 1); zoom(image, 2)", image="label laplace sobel"),
    *calls(
        "interpolate",
        "CubicSpline(t, a)(t / 2); PchipInterpolator(t, a)(t / 2); make_interp_spline(t, a)(t / 2)",
    ),
    *calls("cluster", "vq.vq(table, table[:3]); hierarchy.ward(table)"),
]


def run(call, xp):
    used = compile(call, "<table>", "eval").co_names
    modules = {name: getattr(scipy, name) for name in used if name in scipy.submodules}
    return evaluate(call, xp, ARRAYS, **modules)


@pytest.mark.parametrize("call", REMOTE)
def test_it_answers_as_on_numpy_without_a_download(ctx, call):
    with af.forbid_downloads():
        actual = run(call, af)
    assert_same(actual, run(call, np), remote=False)


@pytest.mark.parametrize("call", THROUGH_NUMPY)
def test_compiled_code_answers_as_on_numpy_and_its_download_can_be_forbidden(ctx, call):
    assert_same(run(call, af), run(call, np), remote=False)
    with af.forbid_downloads(), pytest.raises(af.DownloadForbiddenError):
        run(call, af)
