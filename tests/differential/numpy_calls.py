"""A call of each of NumPy's functions, the values to try for its keywords, and the comparison."""

import collections
import copy
import fractions
import inspect
import json
import numbers
import operator
import os
import re
import warnings
import zlib

import numpy as np

import afield as af
from differential.refusals import builtin_class


def _by_name(table):
    return {
        name: [each.strip() for each in choices.split(";")]
        for names, choices in table.items()
        for name in names.split()
    }


# Functions, and for all of them some lists of arguments. `x`, `y`, `cube`, `v`, `w`, `square` and
# `holed` take each dtype in turn, and the other arrays have one of their own.
_CALLS = {
    """all amax amin any argmax argmin argsort average count_nonzero cumprod cumsum flip max mean
    median min prod ptp sort std sum var squeeze""": "x; cube; v; x[:0]; x[0, 0]",
    """nanargmax nanargmin nancumprod nancumsum nanmax nanmean nanmedian nanmin nanprod nanstd
    nansum nanvar nan_to_num""": "holed; x[0, 0]",
    """angle argwhere around array asanyarray asarray asarray_chkfinite ascontiguousarray
    asfortranarray atleast_1d atleast_2d atleast_3d common_type copy diag diagflat diagonal diff
    ediff1d empty_like fix flatnonzero fliplr flipud i0 imag iscomplex iscomplexobj isfortran
    isneginf isposinf isreal isrealobj matrix_transpose ndim nonzero ones_like permute_dims ravel
    real real_if_close require result_type rot90 round shape sinc size sort_complex trace transpose
    trapezoid tril triu unique unique_all unique_counts unique_inverse unique_values
    unstack unwrap zeros_like
    tril_indices_from triu_indices_from diag_indices_from from_dlpack
    """: "x; v; square.T; cube; x[0, 0]; holed",
    "cumulative_prod cumulative_sum trim_zeros vander poly roots": "v; x; v * 0; v * (w > 2)",
    "nanpercentile percentile": "holed, 30; x, [10, 50]; x, 101",
    "nanquantile quantile": "holed, 0.3; x, positive[0] / 9; x, -1",
    """allclose append array_equal array_equiv cov corrcoef dot inner isclose isin kron outer
    intersect1d setdiff1d setxor1d union1d vdot shares_memory may_share_memory broadcast_arrays
    meshgrid ix_""": "x, y; v, w; v, v[1:]; x, 2; x, y.T; square, square.T; index, [1, 0]",
    "convolve correlate polyadd polysub polymul polyval": "v, w[1:]; [1, 2], v; v, 2",
    "polydiv": "v, positive[0, :2]",
    "polyder polyint": "v; v, 2; v, -1",
    "polyfit": "positive[0], v, 1; positive[0], x.T, 2; v, v[1:], 1",
    "block": "[x, y]; [[x, y], [y, x]]; [[1, v]]; [[v], w]; x; [(v,)]; [[[v]], [[w]]]",
    "column_stack concat concatenate dstack hstack stack vstack lexsort": """[x, y]; (v, w); x;
        [v, [1, 2, 3, 4]]; [v, x[:, :2]]""",
    "array_split dsplit hsplit split vsplit": "cube, 2; x, [1, 2]; v, 3",
    "argpartition partition": "v, 2; x, 1; v, [0, 2]; v, 9",
    "astype": "x, np.float32; x, x.dtype",
    "can_cast": "x, np.float32",
    "apply_over_axes": "np.sum, cube, [0, 2]",
    "bincount": "index; index[:0]; v",
    "broadcast_to resize": "v, (2, 4); x, 5; v[:1], (0, 2); v, (-1,)",
    "choose": "index % 2, [v, w]; index % 3, x; index, [v, 0]",
    "clip": "x, 1, 2; x, None, v; x, y, None",
    "compress extract": "mask[0], v; [0, 1], x; mask, x; [0] * 20 + [1], x",
    "copyto": "x, y; x, 2; x, v; x, 0.5; x, cube",
    "cross linalg.cross": "x[:, :3], y[:, 1:]; x.T, y[:, 0]; v[:2], w[:2]",
    "delete": "x, 1; v, index; v, slice(1, 3); v, mask[0]; v, 9",
    "insert": "v, 1, 7; v, index, w; x, [0, 1], 5; v, 9, 0",
    "digitize searchsorted": "ordered, v; v, ordered; ordered, 1.5",
    "einsum": """'ij,kj', x, y; 'ii->i', square; x, [0, 1], v, [1]; x, [..., 0], [0, ...];
        'ij,j', x, x""",
    "einsum_path": "'ij,kj,j', x, y, v",
    "expand_dims roll repeat tile rollaxis": "x, 1; v, 0; x, (1, 2); x, 9",
    "fill_diagonal": "square, 7; x.T, v[:2]; v, 0",
    "full_like": "x, 2; x.T, 1.5",
    "gradient": "x; v, 0.5; x, 2, ordered; v, positive[0].cumsum(); v, np.arange(4); v[:1]; x, v",
    "histogram histogram_bin_edges": "x; v, 3; x, ordered * 1; x, 'auto'",
    "histogram2d": "v, w; v, w, [ordered * 1, 2]; v, w, (2, 3)",
    "histogramdd": "x.T; [v, w]; v, 3",
    "interp": "x, ordered, w; 1.5, ordered, v",
    "moveaxis swapaxes": "cube, 0, 2; x, 0, 5",
    "packbits": "mask; index",
    "unpackbits": "index.astype('u1'); v",
    "pad": "x, 1; v, (2, 0), 'edge'; x, 2, 'mean'; x, -1",
    "place putmask": "x, mask, [7, 8]; x, mask, v; x, mask[0], 1",
    "put": "x, [0, 5], [7, 8]; x.T, index, 7; x, [-1, 2, 3], v[:2]; x, 1, []; x, [99], 1",
    "put_along_axis": "x, index[None, :2], 7, 1; v, index[:2], w[:2], 0; x, index, 1, 0",
    "ravel_multi_index": "(index, index), (4, 5); (index, index), (2, 2)",
    "unravel_index": "index, (2, 2); index[0], (4,); x.argmax(), x.shape; index, (1, 2)",
    "reshape": "x, (2, 6); x.T, -1; x, 5",
    "select": "[mask, x > 2], [x, 7]; [mask[0]], [x]; [x], [x]; [mask], []",
    "take": "x, index; x, [0, -1]; v, 2; v, [9]",
    "take_along_axis": "x, index[None]; v, index",
    "tensordot linalg.tensordot": "x, y; cube, cube",
    "where": "mask, x, y; mask; mask, 1, v; mask, x",
    "arange": "5; 1, 4; 0.5, 3, 0.7; index[0]; 1, 2, 0",
    "bartlett blackman hamming hanning diag_indices eye identity tri tril_indices triu_indices": (
        "4; 1; 0"
    ),
    "kaiser": "5, 3.0",
    "mask_indices": "3, np.triu",
    "empty ones zeros indices": "(2, 3); (4,); (); (-1,)",
    "full": "(2, 3), 7; (2, 4), v",
    "fromfunction": "lambda i, j: i * 2 + j, (2, 3)",
    "geomspace linspace logspace": "1, 3; 1.0, positive[0], 5; 2, 9, 1; 1, 2, -1",
    "fft.fftfreq fft.rfftfreq": "5; 4, 0.1",
    """fft.fft fft.fft2 fft.fftn fft.fftshift fft.hfft fft.ifft fft.ifft2 fft.ifftn fft.ifftshift
    fft.ihfft fft.irfft fft.irfft2 fft.irfftn fft.rfft fft.rfft2 fft.rfftn""": "x; cube",
    """linalg.cond linalg.det linalg.diagonal linalg.eig linalg.eigh linalg.eigvals linalg.eigvalsh
    linalg.inv linalg.matrix_norm linalg.matrix_rank linalg.matrix_transpose linalg.norm
    linalg.pinv linalg.qr linalg.slogdet linalg.svd linalg.svdvals linalg.trace linalg.vector_norm
    linalg.cholesky""": "definite; square; x; v",
    "linalg.lstsq linalg.solve linalg.tensorsolve": "definite, v; definite, x.T; x, v",
    "linalg.matmul linalg.outer linalg.vecdot": "v, w; x, y.T; x, v",
    "linalg.matrix_power": "square, 1; square, 3; definite, -1; square, 0; x, 1",
    "linalg.multi_dot": "[x, y.T]; [x, square, y.T, x]; [v, square, w]; [x]; [x, v, x]",
    "linalg.tensorinv": "definite.reshape(2, 2, 4); definite, 1; x, 0",
    "lib.stride_tricks.as_strided": "v; v, (2, 2); v, (3, 2), v.strides * 2; v[2:], (2,), (0,)",
    "lib.stride_tricks.sliding_window_view": "v, 2; x.T, (2, 2); v, 9",
}
CALLS = _by_name(_CALLS)
# By a keyword, or by a function and its keyword. `out` gets its values from the result.
_KEYWORDS = {
    "axis": "0; -1; None; (0, 1); 7",
    "axis1 axis2 axisa axisb axisc start offset k": "0; 1; -1",
    "axes": "(1, 0); (0,); 1",
    "keepdims endpoint retstep returned rowvar bias density deg increasing sparse wrap right": (
        "True; False"
    ),
    """assume_unique invert equal_nan return_index return_inverse return_counts return_indices
    include_initial full cov upper hermitian full_matrices compute_uv writeable subok stable
    overwrite_input optimize sorted einsum_call""": "True; False",
    "copy": "True; False; None",
    "dtype": "np.float32; complex; 'int16'; None",
    "casting": "'unsafe'; 'no'",
    "order": "'C'; 'F'; 'A'; 'K'; 'Z'",
    "sort.order argsort.order partition.order argpartition.order": "None; 'field'",
    "kind": "'stable'; 'quicksort'; 'introselect'; 'sort'; None",
    "where": "mask; mask[0]; False",
    "initial": "2; 0.5",
    "mean": "np.ones((1, 1))",
    "ddof correction decimals n N M m minlength ndmin num count deg edge_order ndim ind": "2; 1; 0",
    "ndmax max_work": "0",
    "weights w aweights": "positive; positive[0]",
    "fweights": "index + 1",
    "method": "'nearest'; 'inverted_cdf'; 'none'",
    "mode": "'wrap'; 'clip'; 'same'; 'r'; 'raw'; 'complete'; 'reflect'; 'none'",
    "side": "'right'",
    "sorter": "np.arange(4)",
    "indexing": "'ij'; 'zz'",
    "rtol atol rcond tol period discont dx d base nan posinf neginf left default": "2; 0.25",
    "interp.right polyint.k min max a_min a_max prepend append to_end to_begin": "2; v",
    "x y": "positive[0]; positive",
    "bins": "3; ordered * 1",
    "range": "(0, 2); [(0, 2), (1, 3)]",
    "shape s": "(2, 2); (4,)",
    "strides": "(0,)",
    "stop step": "3",
    "norm": "'ortho'; 'forward'",
    "ord p": "1; np.inf; 'fro'; -2",
    "UPLO": "'U'",
    "bitorder": "'little'",
    "trim": "'f'; 'b'",
    "requirements": "'F'; ['C', 'W', 'O']; 'X'",
    "device": "'cpu'; 'tpu'",
    "like": "None",
}
KEYWORDS = _by_name(_KEYWORDS)
DTYPES = ("float64", "int32", "float32", "complex128", "bool", "uint8", "float16")
MODULES = {each.__name__: each for each in (collections, copy, fractions, json, numbers)}


def arrays_of(name, dtype):
    rng = np.random.default_rng(zlib.crc32(name.encode()))

    def drawn(*shape):
        values = rng.uniform(0.1, 5, shape) + 1j * rng.normal(size=shape)
        values = values if dtype == "complex128" else values.real
        return (values > 2 if dtype == "bool" else values).astype(dtype)

    root, holed = rng.normal(size=(4, 4)), drawn(3, 4)
    if holed.dtype.kind in "fc":
        holed[0, 1] = holed[2, 3] = np.nan
    return {
        "x": drawn(3, 4),
        "y": drawn(3, 4),
        "cube": drawn(2, 3, 2),
        "square": drawn(4, 4),
        "v": drawn(4),
        "w": drawn(4),
        "holed": holed,
        "definite": root @ root.T + np.eye(4),
        "positive": rng.uniform(1, 2, (3, 4)),
        "ordered": np.array([0.0, 1, 2.5, 4]),
        "index": np.array([2, 0, 3, 1]),
        "mask": np.arange(12).reshape(3, 4) % 3 != 1,
    }


def optional_parameters(name):
    parameters = inspect.signature(operator.attrgetter(name)(np)).parameters.values()
    named = [each for each in parameters if each.kind is not each.POSITIONAL_ONLY]
    return [each.name for each in named if each.default is not each.empty]


def outcome(code, library, arrays, convert):
    """The last statement's value or the error, and the arrays that the code names, afterwards."""
    given = {name: convert(arrays[name].copy()) for name in {*re.findall(r"\w+", code)} & {*arrays}}
    *statements, last = code.split("; ")
    with warnings.catch_warnings(action="ignore"):
        try:
            exec("\n".join(statements), names := {"np": library, **MODULES, **given})
            return eval(last, names), given
        except Exception as error:
            return error, given


def _leaves(nested):
    if isinstance(nested, list | tuple):
        return [leaf for part in nested for leaf in _leaves(part)]
    return [nested]


def _assert_equal(actual, expected, tolerance):
    if not isinstance(expected, np.ndarray | np.generic):
        assert actual == expected or (actual != actual and expected != expected)
        return
    if isinstance(actual, af.Tensor):
        assert actual._placed.is_scalar == isinstance(expected, np.generic), "scalar or array"
        actual = actual.numpy()
    else:
        assert type(actual) is type(expected) or isinstance(actual, float)
    if isinstance(expected, np.ma.MaskedArray):
        np.testing.assert_array_equal(actual.mask, expected.mask)
    assert (np.shape(actual), np.result_type(actual)) == (expected.shape, expected.dtype)
    if tolerance and expected.dtype.kind in "fc":
        tolerance *= float(np.finfo(expected.dtype).eps)
        scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
        np.testing.assert_allclose(actual, expected, tolerance, tolerance * scale)
    else:
        np.testing.assert_array_equal(actual, expected)


def compare(code, library, arrays, *, tolerance=0, stays=True):
    """Returns NumPy's result. With `stays`, nothing is downloaded and every array is a tensor."""
    if stays and os.environ.get("AFIELD_TEST_SPREAD"):
        # The sums of pieces differ in their last bits.
        tolerance = tolerance or 8
    expected, theirs = outcome(code, np, arrays, lambda x: x)
    with af.forbid_downloads() if stays else af.device(None):
        actual, ours = outcome(code, library, arrays, af.asarray)
    if isinstance(expected, Exception):
        if not isinstance(actual, Exception):
            # An error that depends on values comes with the read.
            tensors = [x for x in (*_leaves(actual), *ours.values()) if isinstance(x, af.Tensor)]
            actual = outcome("[x.wait() for x in np]", tensors, {}, None)[0]
        assert isinstance(actual, builtin_class(expected)), f"{actual!r:.80}, not {expected!r}"
        return expected
    if isinstance(actual, Exception):
        raise actual
    assert isinstance(actual, list | tuple) == isinstance(expected, list | tuple)
    pairs = list(zip(_leaves(actual), _leaves(expected), strict=True))
    for got, wanted in pairs:
        assert isinstance(got, af.Tensor) or not (stays and isinstance(wanted, np.ndarray))
        _assert_equal(got, wanted, tolerance)
    for got, wanted in pairs:
        if isinstance(got, af.Tensor) and isinstance(wanted, np.ndarray):
            for name in ours:
                is_alias = np.shares_memory(wanted, theirs[name])
                if is_alias or got._storage:
                    assert np.shares_memory(got, ours[name]) == is_alias, f"aliasing of {name}"
    for name in ours:
        if "overwrite_input=True" not in code:
            _assert_equal(ours[name], theirs[name], tolerance)
    return expected
