"""What NumPy users reach for beyond the standard."""

from afield import _standard
from afield._beyond.counting import bincount, histogram, unique
from afield._beyond.numerics import (
    allclose,
    array_equal,
    convolve,
    correlate,
    interp,
    isclose,
    nan_to_num,
)
from afield._beyond.products import (
    diag,
    diagonal,
    dot,
    einsum,
    fill_diagonal,
    inner,
    kron,
    outer,
    trace,
    vdot,
)
from afield._beyond.shapes import (
    append,
    argwhere,
    array,
    array_split,
    atleast_1d,
    atleast_2d,
    atleast_3d,
    column_stack,
    concatenate,
    copy,
    dstack,
    flatnonzero,
    hstack,
    identity,
    pad,
    ravel,
    split,
    swapaxes,
    transpose,
    vstack,
)
from afield._beyond.statistics import (
    average,
    corrcoef,
    cov,
    cumprod,
    cumsum,
    median,
    nanargmax,
    nanargmin,
    nanmax,
    nanmean,
    nanmedian,
    nanmin,
    nanpercentile,
    nanprod,
    nanquantile,
    nanstd,
    nansum,
    nanvar,
    percentile,
    ptp,
    quantile,
)
from afield.linalg import cross

# NumPy's names for functions of the standard.
absolute = _standard.abs
amax = _standard.max
amin = _standard.min
arccos = _standard.acos
arccosh = _standard.acosh
arcsin = _standard.asin
arcsinh = _standard.asinh
arctan = _standard.atan
arctan2 = _standard.atan2
arctanh = _standard.atanh
conjugate = _standard.conj
invert = _standard.bitwise_invert
left_shift = _standard.bitwise_left_shift
right_shift = _standard.bitwise_right_shift
mod = _standard.remainder
power = _standard.pow
true_divide = _standard.divide

__all__ = [
    "absolute",
    "allclose",
    "amax",
    "amin",
    "append",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "argwhere",
    "array",
    "array_equal",
    "array_split",
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "average",
    "bincount",
    "column_stack",
    "concatenate",
    "conjugate",
    "convolve",
    "copy",
    "corrcoef",
    "correlate",
    "cov",
    "cross",
    "cumprod",
    "cumsum",
    "diag",
    "diagonal",
    "dot",
    "dstack",
    "einsum",
    "fill_diagonal",
    "flatnonzero",
    "histogram",
    "hstack",
    "identity",
    "inner",
    "interp",
    "invert",
    "isclose",
    "kron",
    "left_shift",
    "median",
    "mod",
    "nan_to_num",
    "nanargmax",
    "nanargmin",
    "nanmax",
    "nanmean",
    "nanmedian",
    "nanmin",
    "nanpercentile",
    "nanprod",
    "nanquantile",
    "nanstd",
    "nansum",
    "nanvar",
    "outer",
    "pad",
    "percentile",
    "power",
    "ptp",
    "quantile",
    "ravel",
    "right_shift",
    "split",
    "swapaxes",
    "trace",
    "transpose",
    "true_divide",
    "unique",
    "vdot",
    "vstack",
]
