"""Each function of linalg, fft and beyond the standard, on a worker and in NumPy."""

import re

import numpy as np
import pytest

import afield as af
from afield import _beyond
from differential.agreement import assert_same, evaluate, lines
from differential.refusals import builtin_class

rng = np.random.default_rng(0)
square = rng.normal(size=(2, 4, 4))
ARRAYS = {
    "v": rng.normal(size=7),
    "w": rng.uniform(0.1, 0.9, size=7),
    "m": rng.normal(size=(5, 3)),
    "cube": rng.normal(size=(3, 4, 5)),
    "single": rng.normal(size=(4, 4)).astype(np.float32),
    "z": rng.normal(size=(4, 4)) + 1j * rng.normal(size=(4, 4)),
    "square": square,
    "spd": square @ square.mT + np.eye(4),
    "k": np.array([3, 0, 1, 3, 5, 1, 3]),
    "ints": np.array([[2, 1, 0], [1, 3, 1], [2, 1, 0]], dtype=np.int16),
    "gaps": np.array([[1.0, np.nan, 3.0, -2.0], [np.nan, 5.0, 0.5, 4.0], [7.0, 2.0, np.nan, 1.0]]),
    "empty": np.zeros((0, 3)),
    "point": np.array(0.25),
}

LINALG = lines("""
    cholesky(spd); cholesky(spd, upper=True); cross(m, m[::-1]); cross(m.T, m[:1].T, axis=-2)
    det(square); det(ints); diagonal(cube, offset=1); eig(z); eigh(spd); eigvals(z); eigvalsh(spd)
    inv(square); inv(single); inv(z); lstsq(m, v[:5]); lstsq(ints, m.T, rcond=1e-8)
    matmul(square, single); matrix_norm(cube); matrix_norm(z, ord="nuc", keepdims=True)
    matrix_norm(m, ord=-xp.inf); matrix_power(ints, 3); matrix_power(square, -2)
    matrix_power(z, 0); matrix_rank(ints); matrix_rank(square, rtol=point); matrix_transpose(cube)
    norm(cube); norm(v, 1); norm(m, 2); norm(m, axis=0); norm(cube, 1, (2, 0), True)
    norm(k, xp.inf); norm(m, "fro"); norm(point); outer(v, k); pinv(m); pinv(cube, rtol=0.3)
    qr(m); qr(cube, mode="complete"); slogdet(square); slogdet(z); solve(square, v[:4])
    solve(single, square); svd(m); svd(cube, full_matrices=False); svdvals(z); svdvals(empty)
    tensordot(cube, m, axes=1); tensordot(cube, m, axes=([0, 2], [1, 0])); tensordot(v, k, axes=0)
    trace(cube, offset=-1); trace(ints, dtype=xp.float32); vecdot(z, square); vecdot(m, m, axis=0)
    vector_norm(cube, axis=(0, 2), ord=3); vector_norm(z, keepdims=True); vector_norm(k, ord=0)
""")
FFT = lines("""
    fft(v); fft(k, n=10); fft(single, axis=0, norm="ortho"); ifft(z, 3); rfft(m, axis=0); irfft(z)
    irfft(z, n=7, norm="forward"); hfft(z); ihfft(v); fftn(cube); fftn(cube, (2, 6), (2, 0))
    ifftn(z, norm="ortho"); rfftn(cube); rfftn(cube, (4, 3), (2, 0)); irfftn(z)
    irfftn(z, (3, 5), (0, 1)); fft2(cube); ifft2(cube, s=(-1, 3)); rfft2(single); irfft2(z)
    fftfreq(7); fftfreq(6, d=0.1); rfftfreq(7, 2); fftshift(cube); fftshift(m, axes=0)
    ifftshift(cube, axes=(0, 2))
""")
BEYOND = lines("""
    absolute(z); amax(m, axis=0); amin(m); arccos(w); arccosh(w + 1); arcsin(w); arcsinh(v)
    arctan(v); arctan2(v, w); arctanh(w); conjugate(z); invert(k); left_shift(k, 2)
    right_shift(k, 1); mod(k, 2); power(w, k); true_divide(k, 2)
    bincount(k); bincount(k, w, minlength=9); histogram(v); histogram(v, "auto")
    histogram(v, 3, (-1, 1), True); histogram(v, [-2, 0, 0.5, 2], weights=w); unique(k)
    unique(gaps); unique(gaps, equal_nan=False); unique(ints, True, True, True, axis=0)
    unique(k, return_counts=True); isclose(v, v + 1e-3, atol=w / 500); isclose(gaps, gaps)
    allclose(v, v + 1e-10); allclose(gaps, gaps); allclose(gaps, gaps, equal_nan=True)
    array_equal(k, k); array_equal(k, m); array_equal(gaps, gaps, equal_nan=True)
    nan_to_num(gaps); nan_to_num(gaps, nan=-1); interp(v, xp.sort(w), k, left=-1)
    interp(0.5, [0, 1], [2, 4]); convolve(v, k[:3]); convolve(k[:3], k, "same"); correlate(v, w)
    correlate(z[0], z[1], "full"); einsum("ij,kj->ik", m, m); einsum("...ii", square)
    einsum("ii->i", z); einsum("ijk,kl,l", cube, m, v[:3], optimize=True); einsum("i,->i", v, 2)
    dot(v, w); dot(m.T, m); dot(cube, m); dot(cube.mT, square); dot(2, v); inner(m, ints)
    vdot(z, z.T); outer(m, k); kron(m, ints); kron(k, cube); diagonal(cube, 1, 2, 0)
    trace(cube, 1); diag(k); diag(v, -2); diag(m, 1); cross(m, ints[0]); array([[1, 2], [3, 4]])
    array(k, xp.float32); copy(m); identity(3); ravel(cube, "F"); transpose(cube)
    transpose(cube, (1, 0, 2)); swapaxes(cube, 0, -1); atleast_1d(point); atleast_2d(v)
    atleast_3d(v); atleast_3d(m); concatenate([m, ints]); concatenate([m, k], axis=None)
    vstack([v, k]); hstack([v, 1]); hstack([m, m]); dstack([v, w]); column_stack([m, v[:5]])
    append(m, 1); append(m, ints, axis=0); array_split(v, 3); array_split(cube, [1, 9], axis=-1)
    split(cube, 2, axis=1); flatnonzero(ints); argwhere(ints); argwhere(point); pad(m, 1)
    pad(k, (2, 3), constant_values=(7, 8)); pad(m, ((1, 0), (2, 5)), "reflect"); pad(v, 2, "edge")
    pad(m, 2, "mean", stat_length=2); pad(v, 3, "linear_ramp", end_values=1); pad(k, 9, "wrap")
    pad(v, 2, "symmetric", reflect_type="odd"); pad(m, {1: (1, 2)}); pad(cube, {0: 1, -1: (0, 2)})
    median(k); median(cube, (0, 2), keepdims=True); median(gaps, 0); median(empty, 0)
    nanmedian(gaps, 1); nanmin(gaps); nanmax(gaps, 0); nanargmin(gaps, 1); nanargmax(gaps)
    nansum(gaps, 0); nanprod(gaps, 1, xp.float32); nanmean(gaps, keepdims=True)
    nanvar(gaps, 1, ddof=1); nanstd(gaps); quantile(v, 0.3); quantile(cube, w, 1, keepdims=True)
    quantile(single, 0.5); quantile(k, [0.2, 0.9], method="nearest"); percentile(m, [5, 95], 0)
    nanquantile(gaps, point, 1); nanpercentile(gaps, 40); ptp(ints, 0); cumsum(ints)
    cumprod(m, 1); average(m); average(v, weights=k); average(m, 0, w[:5], keepdims=True)
    average(k, weights=k); cov(m); cov(v); cov(v, w, ddof=0); cov(z, rowvar=False, bias=True)
    corrcoef(m, rowvar=False); corrcoef(v, k); corrcoef(z)
""")
AGREED = [*(f"linalg.{e}" for e in LINALG), *(f"fft.{e}" for e in FFT), *BEYOND]

REFUSED = lines("""
    linalg.cholesky(m); linalg.inv(v); linalg.det(m); linalg.eigh(cube); linalg.eig(m)
    linalg.svd(v); linalg.qr(m, mode="thin"); linalg.solve(single, v); linalg.lstsq(m, v)
    linalg.cross(v, v); linalg.outer(m, v); linalg.matmul(m, m); linalg.vecdot(v, m)
    linalg.tensordot(m, m, axes=1); linalg.matrix_power(single, 0.5); linalg.norm(cube, 2)
    linalg.norm(v, "fro"); linalg.norm(m, axis=2); linalg.matrix_norm(m, ord=3)
    linalg.inv(xp.astype(single, xp.float16)); linalg.diagonal(v)
    fft.fft(v, 0); fft.fft(v, axis=1); fft.fft(v, norm="unit"); fft.rfft(z); fft.fft(v, 2.5)
    fft.fftn(m, (2, 2), (0,)); fft.fftfreq(2.5); fft.fftfreq(4, 0); fft.fftshift(v, 1)
    bincount(v); bincount(ints); bincount(k, v[:2]); bincount(k - 1); histogram(v, 0)
    histogram(v, "best"); histogram(gaps); unique(k, axis=1); isclose(v, m); interp(v, w, k[:2])
    convolve(m, v); convolve(v, v, "wide"); einsum("ij,jk", m, m); einsum("i", m); dot(m, m)
    einsum("ii->i", m); vdot(v, m); diag(cube); fill_diagonal(v, 0); transpose(m, (0, 0))
    vstack([v, m]); split(v, 2); array_split(v, 0); pad(v, -1); pad(v, 1.5); pad(v, 1, "mirror")
    pad(v, 1, "edge", constant_values=1); pad(empty, 1, "edge"); median(m, 2); nanmin(empty)
    quantile(v, 1.5); percentile(v, -1); quantile(v, 0.5, method="best"); quantile(z, 0.5)
    average(m, weights=v); average(m, 0, v); average(v, weights=k * 0); cov(cube)
""")


@pytest.mark.parametrize("call", AGREED)
def test_the_result_is_numpys_and_nothing_is_downloaded(ctx, call):
    with af.forbid_downloads():
        actual = evaluate(f"xp.{call}", af, ARRAYS)
    assert_same(actual, evaluate(f"xp.{call}", np, ARRAYS))


def test_every_public_function_is_compared():
    modules = {"linalg": _beyond.linalg, "fft": _beyond.fft}
    public = {f"{name}.{each}" for name, module in modules.items() for each in module.__all__}
    compared = {re.match(r"[\w.]+", call)[0] for call in AGREED}
    assert (public | set(_beyond.__all__)) - compared == {"linalg.LinAlgError", "fill_diagonal"}


@pytest.mark.parametrize("call", REFUSED)
def test_what_numpy_refuses_is_refused_at_the_call_with_its_class(ctx, call):
    with pytest.raises((ValueError, TypeError, IndexError, ZeroDivisionError)) as refusal:
        evaluate(f"xp.{call}", np, ARRAYS)
    with pytest.raises(builtin_class(refusal.value)):
        evaluate(f"xp.{call}", af, ARRAYS)


@pytest.mark.parametrize(
    "write",
    lines("""
        xp.fill_diagonal(m, 7); xp.fill_diagonal(m, [1, 2, 3]); xp.fill_diagonal(m, [1, 2])
        xp.fill_diagonal(m, v); xp.fill_diagonal(m, ints); xp.fill_diagonal(m, [])
        xp.nan_to_num(gaps, copy=False); xp.einsum("ij->ji", m)[0].fill(0); xp.ravel(m).fill(0)
        xp.split(m, 3, 1)[1].fill(0); xp.atleast_3d(m).fill(0); xp.transpose(m)[0].fill(0)
        xp.copy(m).fill(0); xp.array(m).fill(0); xp.pad(m, 0).fill(0); xp.append(m, []).fill(0)
    """),
)
def test_a_write_reaches_the_operand_where_numpys_does(ctx, write):
    expression = f"({write}, m, gaps)[1:]"
    assert_same(evaluate(expression, af, ARRAYS), evaluate(expression, np, ARRAYS))


@pytest.mark.parametrize("call", ["cholesky(x)", "inv(x)", "solve(x, x)", "matrix_power(x, -1)"])
def test_a_singular_matrix_is_caught_around_the_call_and_only_there(ctx, call):
    with pytest.raises(np.linalg.LinAlgError, match=r"Singular|not positive definite"):
        evaluate(f"xp.linalg.{call}", af, {"x": np.ones((3, 3))})
    ctx.sync()


def test_a_failure_that_depends_on_values_is_raised_at_the_read_with_the_issuing_line(ctx):
    values = af.linalg.svdvals(af.full((3, 3), af.nan))
    with pytest.raises(af.linalg.LinAlgError, match=r"issued at .*test_against_numpy.py:\d+"):
        values.numpy()


def test_real_eigenvalues_come_as_complex_numbers(ctx):
    values = af.linalg.eigvals(af.asarray([[2.0, 0.0], [0.0, 3.0]]))
    assert_same(values, np.array([2, 3], dtype=complex))


def test_numpys_warnings_are_neither_errors_nor_log_lines_on_a_worker(daemons):
    cluster = daemons.up()
    with af.connect(cluster.address):
        missing = af.full((2, 2), af.nan)
        for result in (af.nanmean(missing), af.nanmax(missing), af.nanmedian(missing, 0)):
            assert af.all(af.isnan(result))
    assert "Warning" not in cluster.log
