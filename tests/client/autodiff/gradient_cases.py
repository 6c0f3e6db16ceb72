"""For each op with a rule: functions that issue it, each with arguments where it is smooth."""

from functools import partial

import numpy as np

import afield as af
from afield import linalg, nn, special
from afield.plugins import function_of
from afield_core.ops import table
from afield_core.ops.random import pack_state

_rng = np.random.default_rng(0)
words = str.split


def normal(*shape):
    return _rng.normal(size=shape)


def between(low, high, *shape):
    return _rng.uniform(low, high, shape or (2, 3))


def holed(hole, *shape):
    x = normal(*shape)
    x.flat[[1, 2, -1]] = hole
    return x


def positive_definite(*shape):
    x = normal(*shape)
    return x @ x.mT + np.eye(shape[-1])


def raw(name, **attributes):
    return partial(function_of(table()[name]), **attributes)


def varied(fn, args, *options):
    return [(partial(fn, **each), *args) for each in options]


def on_shapes(fn, *operand_shapes):
    return [(fn, *[normal(*shape) for shape in shapes]) for shapes in operand_shapes]


def binary(fn, low=-2, high=2):
    return [
        (fn, between(low, high, 2, 1, 3), between(low, high, 4, 1)),
        (lambda x: fn(x, 1.5) + fn(0.7, x), between(low, high)),
    ]


def reduction(fn, x, **options):
    axes = {}, {"axis": 1}, {"axis": (-1, 0), "keepdims": True}
    return varied(partial(fn, **options), [x], *axes)


def cumulative(fn):
    return [
        *varied(fn, [holed(0, 2, 7)], {"axis": 1}, {"axis": 0, "include_initial": True}),
        (fn, normal()),
    ]


def einsum(subscripts, *shapes, **options):
    return partial(af.einsum, subscripts, **options), *[normal(*shape) for shape in shapes]


def quantile(fn, x, top):
    return [
        (lambda x: fn(x, 0.3 * top), x),
        (lambda x: fn(x, np.array([0, 0.45, 1]) * top, axis=1), x),
        (lambda x: fn(x, 0.6 * top, axis=(0, 2), keepdims=True, method="nearest"), x),
    ]


def convolution(fn):
    return [
        (partial(fn, mode=mode), normal(first), normal(second))
        for mode in ("full", "same", "valid")
        for first, second in ((5, 2), (4, 7))
    ]


def draw(name, *parameters):
    """From one state each time, which a generator would move on."""
    state = pack_state(np.random.PCG64(1))
    return [(lambda *given: raw(f"random.{name}", size=(2, 3))(state, *given)[0], *parameters)]


def last_operand(name, *parameters):
    return [(partial(getattr(special, name), *parameters), between(0.2, 0.8))]


def eigh(x):
    values, vectors = linalg.eigh(x)
    return values, vectors * vectors


def svd(x, **options):
    """In terms that do not depend on the vectors' signs."""
    left, values, right = linalg.svd(x, **options)
    return values, left * left, right * right, left @ right


def interp(**options):
    x = np.array([[-0.5, 0.3, 1.2], [1.9, 2.5, 3.5]])
    return partial(af.interp, **options), x, np.array([0.0, 1, 2, 3]), normal(4)


def pad(mode):
    return partial(af.pad, pad_width=((1, 4), (2, 0)), mode=mode), normal(3, 4)


BOX, SPARSE, IMAGES = normal(3, 4, 2), holed(np.nan, 3, 4, 2), normal(2, 5, 6, 2)
MASK = np.array([[True, False, True], [False, False, True]])
GEOMETRY = {"window": (2, 3), "strides": (2, 1), "dilations": (1, 2), "padding": ((1, 0), (1, 1))}
RECTANGLES = [(2, 3, 3)], [(4, 2)], [(2, 2, 4)]
POOLS = {"window": 2}, {"window": (3, 2), "strides": 2, "padding": "same", "data_format": "NCHW"}
_EVERYWHERE = """abs asinh atan conj cos cosh exp expm1 negative positive real imag sin sinh square
    tanh"""
_OF_TWO = """add atan2 copysign divide hypot logaddexp maximum minimum multiply nextafter remainder
    subtract"""
_SPECIAL_EVERYWHERE = """cbrt cosdg cosm1 erf erfc erfcx exp10 exp2 expit exprel i0 i0e i1 i1e j0 j1
    log_expit log_ndtr ndtr sinc sindg tandg"""
_SPECIAL_BELOW_ONE = """cotdg entr erfcinv erfinv exp1 expi gamma gammaln k0 k0e k1 k1e loggamma
    logit ndtri psi rgamma spence y0 y1"""
_SPECIAL_OF_TWO = """betaln binom boxcox boxcox1p huber inv_boxcox inv_boxcox1p kl_div poch
    pseudo_huber rel_entr xlog1py xlogy"""

_ALSO_OF_ONE = "cbrt deg2rad exp2 fabs rad2deg"
_ALSO_OF_TWO = "float_power fmax fmin fmod logaddexp2"
CASES = {
    **{name: [(getattr(af, name), normal(2, 3))] for name in words(_EVERYWHERE)},
    **{
        name: [(getattr(af, name), between(0.1, 0.9))]
        for name in words("acos asin atanh log log10 log1p log2 reciprocal sqrt tan")
    },
    **{name: binary(getattr(af, name)) for name in words(_OF_TWO)},
    **{name: [(getattr(af, name), between(0.2, 2))] for name in words(_ALSO_OF_ONE)},
    **{name: binary(getattr(af, name), 0.3) for name in words(_ALSO_OF_TWO)},
    "heaviside": [(lambda y: af.heaviside(np.arange(-1.0, 2), y), normal(2, 3))],
    "ldexp": [(lambda x: af.ldexp(x, np.arange(3)), normal(2, 3))],
    "sliding_window_view": [(lambda x: af.lib.stride_tricks.sliding_window_view(x, 2, -1), BOX)],
    "numpy.choose": [(lambda a, b: af.choose([[0, 2, 1]], [a, 5, b]), normal(2, 3), normal(3))],
    "numpy.delete": [(lambda x: af.delete(x, [0, 2], -1), normal(2, 4))],
    "numpy.insert": [
        (lambda x, new: af.insert(x, [1, 1], new, 1), normal(2, 3), normal(2)),
        (lambda x: af.insert(x, 1, 2.5), normal(3)),
    ],
    "numpy.partition": varied(af.partition, [normal(3, 5)], {"kth": 2}, {"kth": 1, "axis": None}),
    "numpy.unwrap": [(af.unwrap, between(-9, 9))],
    "acosh": [(af.acosh, between(1.2, 3))],
    "pow": [
        *binary(af.pow, 0.3),
        (lambda x: x**0 + x**1 + x**2 + x**3, holed(0, 2, 3)),
        (lambda x: x ** np.arange(3, dtype=np.uint8), holed(0, 2, 3)),
        (af.pow, between(1, 2), np.zeros(3)),
    ],
    "astype": [(lambda x: af.astype(x, af.float32), normal(3))],
    "clip": [
        (af.clip, normal(4, 5), between(-1, 0, 5), between(-0.5, 1, 4, 1)),
        (lambda x, top: af.clip(x, max=top), normal(6), 0.1),
    ],
    "copy": [(lambda x: x.copy(), BOX)],
    "where": [(partial(af.where, MASK), normal(3), normal(2, 1))],
    "tanh_gradient": [(raw("tanh_gradient"), normal(3), normal(3))],
    "nan_to_num": [(af.nan_to_num, SPARSE)],
    "full": on_shapes(partial(af.full, (2, 3)), [()], [(1, 1, 1, 3)]),
    "full_like": [(af.full_like, normal(2, 3), normal(3))],
    "linspace": varied(af.linspace, [normal(2, 1), normal(3)], {"num": 4}, {"endpoint": False}),
    "tril": [(partial(af.tril, k=-1), BOX), (af.tril, normal(3))],
    "triu": [(partial(af.triu, k=1), normal(2, 3, 4))],
    "fftfreq": [(partial(af.fft.fftfreq, 5), 0.3)],
    "rfftfreq": [(partial(af.fft.rfftfreq, 5), 0.3)],
    "broadcast_to": [(lambda x: af.broadcast_to(x, (2, 3, 4)), normal(3, 1))],
    "expand_dims": varied(af.expand_dims, [BOX], {"axis": (0, -1)}),
    "flip": varied(af.flip, [BOX], {}, {"axis": -2}),
    "matrix_transpose": [(af.matrix_transpose, BOX)],
    "moveaxis": [(lambda x: af.moveaxis(x, (0, -1), (1, 0)), BOX)],
    "permute_dims": varied(af.permute_dims, [normal(3, 3, 3)], {}, {"axes": (1, -1, 0)}),
    "ravel": varied(af.ravel, [BOX], {}, {"order": "F"}),
    "reshape": varied(af.reshape, [BOX], {"shape": (2, -1)}),
    "reshape_without_copy": varied(af.reshape, [BOX], {"shape": (2, -1), "copy": False}),
    "squeeze": [(af.squeeze, normal(1, 3, 1))],
    "slice": [(lambda x: x[::-2, None, 1:3], BOX), (lambda x: x[..., af.asarray(1)[()]], BOX)],
    "getitem": [
        (lambda x: x[1, 2, -1], BOX),
        (lambda x: x[[0, 2, 0, -1], :, [[1], [1]]], BOX),
        (lambda x: x[True, 1:], BOX),
        (lambda x: x[MASK], normal(2, 3)),
    ],
    "take": [
        (lambda x: af.take(x, [[3, 3], [-1, 0]], axis=-2), BOX),
        (lambda x: af.take(x, [5, 5, 20]) + af.take(x, 1), BOX),
        (lambda x: af.take(x, MASK, axis=0), BOX),
    ],
    "take_along_axis": [
        (lambda x: af.take_along_axis(x, np.array([[2, 2], [0, -1]])), normal(1, 3)),
        (lambda x: af.take_along_axis(x, np.array([[1], [1], [0]]), axis=0), normal(2, 3)),
        (lambda x: af.take_along_axis(x, np.array([7, 7, 0]), axis=None), BOX),
    ],
    "scatter_add": [
        (lambda x: raw("scatter_add", pattern=("a",), shape=(4,))(x, [1, 3, 1]), normal(3))
    ],
    "concat": [
        (lambda a, b: af.concat([a, b, a], axis=-1), normal(2, 3), normal(2, 1)),
        (lambda a, b: af.concat([a, b], axis=None), normal(2, 3), normal()),
    ],
    "stack": [(lambda a, b: af.stack([a, b, a], axis=-2), normal(2, 3), normal(2, 3))],
    "diff": varied(af.diff, [BOX], {}, {"n": 2, "axis": 1}, {"n": 3, "axis": 1}, {"n": 5}),
    "repeat": [(lambda x: af.repeat(x, 3, axis=-2), BOX), (lambda x: af.repeat(x, 2), BOX)],
    "repeat_each": [(lambda x: af.repeat(x, [2, 0, 3], axis=0), BOX)],
    "roll": varied(af.roll, [BOX], {"shift": 5}, {"shift": (1, -1), "axis": (0, 1)}),
    "tile": [(lambda x: af.tile(x, (2, 1, 3)), normal(2, 3)), (lambda x: af.tile(x, 2), BOX)],
    "pad": [
        *map(pad, ["constant", "edge", "reflect", "symmetric", "wrap"]),
        (lambda x, fill: af.pad(x, (1, 2), constant_values=fill), normal(2, 3), normal(2, 2)),
    ],
    "interp": [interp(), interp(left=1.0, right=2.0)],
    "convolve": convolution(af.convolve),
    "correlate": convolution(af.correlate),
    **{name: reduction(getattr(af, name), BOX) for name in words("sum mean max min median")},
    "prod": [*reduction(af.prod, BOX * (np.arange(24) != 5).reshape(3, 4, 2)), (af.prod, normal())],
    "var": reduction(af.var, BOX, correction=1),
    "std": reduction(af.std, BOX),
    **{
        name: reduction(getattr(af, name), SPARSE)
        for name in words("nansum nanprod nanmean nanmax nanmin nanmedian nanstd")
    },
    "nanvar": reduction(af.nanvar, SPARSE, ddof=1),
    "quantile": quantile(af.quantile, BOX, 1),
    "percentile": quantile(af.percentile, BOX, 100),
    "nanquantile": quantile(af.nanquantile, SPARSE, 1),
    "nanpercentile": quantile(af.nanpercentile, SPARSE, 100),
    "cumulative_sum": cumulative(af.cumulative_sum),
    "cumulative_prod": cumulative(af.cumulative_prod),
    "sort": varied(af.sort, [BOX], {"axis": 1}, {"axis": 0, "descending": True}),
    "bincount": [(partial(af.bincount, [1, 3, 1]), normal(3))],
    "matmul": on_shapes(
        af.matmul,
        [(2, 3), (3, 4)], [(3,), (3,)], [(3,), (3, 4)], [(2, 3), (3,)], [(5, 2, 3), (3, 4)],
        [(2, 3), (5, 3, 4)], [(5, 2, 3), (3,)], [(3,), (5, 3, 4)], [(2, 1, 2, 3), (4, 3, 2)],
    ),
    "tensordot": [
        *varied(af.tensordot, [normal(3, 2, 3), normal(3, 3, 4)], {"axes": ((-1, 0), (0, 1))}),
        *varied(af.tensordot, [normal(2, 3), normal(3, 3)], {"axes": 0}, {"axes": 1}),
    ],
    "vecdot": [
        *on_shapes(af.vecdot, [(2, 1, 3), (4, 3)]),
        *on_shapes(partial(af.vecdot, axis=0), [(3, 2, 4), (3, 4)]),
    ],
    "cross": [
        *on_shapes(af.cross, [(2, 3), (3,)]),
        *on_shapes(partial(af.cross, axis=-2), [(2, 3, 4), (3, 1)]),
    ],
    "diagonal": varied(linalg.diagonal, [normal(2, 3, 4)], {"offset": 2}, {"offset": -1}),
    "einsum": [
        einsum("ij,jk", (3, 3), (3, 3)),
        einsum("...ij,...j->...i", (2, 1, 3, 4), (5, 4)),
        einsum("ij,ij->i", (3, 1), (3, 4)),
        einsum("iij,k->kj", (3, 3, 2), (4,)),
        einsum("ii", (3, 3)),
        einsum("ab,bc,cd,->da", (2, 3), (3, 4), (4, 2), (), optimize=True),
    ],
    "einsum_view": [einsum("iji->ji", (3, 2, 3)), einsum("i...j->j...i", (3, 3, 3))],
    "vector_norm": [
        *reduction(linalg.vector_norm, BOX),
        *varied(partial(linalg.vector_norm, axis=1), [BOX], *[
            {"ord": order} for order in (0, 1, 3, 0.5, -1, np.inf, -np.inf)
        ]),
    ],
    "matrix_norm": varied(linalg.matrix_norm, [BOX], {"keepdims": True}, *[
        {"ord": order} for order in ("nuc", 1, -1, 2, -2, np.inf, -np.inf)
    ]),
    "cholesky": varied(linalg.cholesky, [positive_definite(2, 3, 3)], {}, {"upper": True}),
    "inv": [(linalg.inv, normal(2, 3, 3))],
    "det": [(linalg.det, normal(2, 3, 3)), (linalg.det, np.eye(3))],
    "cofactors": [(raw("cofactors"), normal(2, 3, 3))],
    "slogdet": [(linalg.slogdet, normal(2, 3, 3))],
    "eigh": [(eigh, normal(2, 3, 3)), (lambda x: linalg.eigh(x)[0], normal(3, 3))],
    "eigvalsh": [(linalg.eigvalsh, normal(2, 3, 3))],
    "qr": [*on_shapes(linalg.qr, *RECTANGLES), (lambda x: linalg.qr(x).R, normal(4, 3))],
    "svd": [
        *on_shapes(partial(svd, full_matrices=False), *RECTANGLES),
        (lambda x: linalg.svd(x).S, normal(4, 2)),
    ],
    "svdvals": on_shapes(linalg.svdvals, *RECTANGLES),
    "pinv": on_shapes(linalg.pinv, *RECTANGLES),
    "matrix_power": [
        (lambda x, n=n: linalg.matrix_power(x, n), normal(2, 3, 3)) for n in (0, 2, 5, -2)
    ],
    "solve": on_shapes(linalg.solve, [(2, 3, 3), (3,)], [(3, 3), (2, 3, 4)]),
    "lstsq": on_shapes(linalg.lstsq, [(5, 2), (5,)], [(5, 3), (5, 2)], [(2, 4), (2, 3)]),
    **{
        f"random.{name}": draw(name, normal(3), between(0.5, 2))
        for name in words("normal lognormal laplace logistic gumbel")
    },
    "random.uniform": draw("uniform", between(-1, 0), between(1, 2, 3)),
    "random.exponential": draw("exponential", between(0.5, 2)),
    "random.rayleigh": draw("rayleigh", between(0.5, 2)),
    "random.gamma": draw("gamma", 2, between(0.5, 2)),
    **{f"special.{n}": [(getattr(special, n), normal(2, 3))] for n in words(_SPECIAL_EVERYWHERE)},
    **{
        f"special.{name}": [(getattr(special, name), between(0.1, 0.9))]
        for name in words(_SPECIAL_BELOW_ONE)
    },
    **{f"special.{name}": binary(getattr(special, name), 0.3) for name in words(_SPECIAL_OF_TWO)},
    **{
        f"special.{name}": last_operand(name, *parameters)
        for parameters, names in {
            (2.5, 6): "bdtr bdtrc bdtri",
            (2.5, 3.5): "betainc betaincc betaincinv fdtr fdtrc fdtri gdtr gdtrc hyp1f1",
            (2, 6): "nbdtr nbdtrc nbdtri",
            (2.5,): """chdtr chdtrc chdtri gammainc gammaincc gammainccinv gammaincinv pdtr pdtrc
                stdtr stdtrit""",
            ((0, 1, 2),): "expn pdtri polygamma yn",
        }.items()
        for name in words(names)
    },
    "special.hurwitz_zeta": [(partial(special.zeta, 2.5), between(0.5, 2))],
    "special.radian": [(special.radian, normal(3), normal(3), normal(3))],
    "special.logsumexp": reduction(special.logsumexp, BOX),
    "special.softmax": varied(special.softmax, [BOX], {}, {"axis": 1}),
    "special.log_softmax": varied(special.log_softmax, [BOX], {}, {"axis": 1}),
    "nn.gate": [(lambda x: raw("nn.gate")(x, MASK), normal(3))],
    "nn.relu": [(nn.relu, BOX)],
    "nn.sigmoid": [(nn.sigmoid, BOX)],
    "nn.softmax": varied(nn.softmax, [BOX], {}, {"axis": (0, 1)}),
    "nn.log_softmax": varied(nn.log_softmax, [BOX], {}, {"axis": (0, 1)}),
    "nn.sparse_softmax_cross_entropy": [
        (lambda x: nn.sparse_softmax_cross_entropy(x, MASK.astype(np.uint8)), normal(2, 3, 4)),
        (lambda x: nn.sparse_softmax_cross_entropy(x, 2), normal(4)),
    ],
    "nn.cross_entropy_slope": [
        (lambda x: raw("nn.cross_entropy_slope")(x, np.array([3, 0])), normal(2, 4))
    ],
    "nn.conv2d": [
        *varied(nn.conv2d, [IMAGES, normal(2, 3, 2, 3)], {}, {"strides": 2, "padding": "same"}),
        (partial(nn.conv2d, dilations=(2, 1), data_format="NCHW"), IMAGES, normal(2, 2, 5, 3)),
    ],
    "nn.max_pool": varied(nn.max_pool2d, [IMAGES], *POOLS),
    "nn.avg_pool": varied(nn.avg_pool2d, [IMAGES], *POOLS),
    "nn.windows": [(raw("nn.windows", fill=1.5, **GEOMETRY), IMAGES)],
    "nn.overlap_add": [
        (raw("nn.overlap_add", shape=IMAGES.shape, **GEOMETRY), normal(2, 3, 4, 2, 3, 2))
    ],
}  # fmt: skip
# The values decide their shapes, which af.function refuses.
UNTRACEABLE = {
    "bincount",
    "lstsq",
    "repeat_each",
    "numpy.choose",
    "numpy.delete",
    "numpy.insert",
    "numpy.partition",
}

COMPOSED = {
    "average": (partial(af.average, axis=1), BOX),
    "corrcoef": (af.corrcoef, normal(3, 5)),
    "cov": (af.cov, normal(2, 5), normal(5)),
    "diag": (lambda v: (af.diag(v), af.diag(v, 2), af.diag(v, -1)), normal(3)),
    "dot": (af.dot, normal(2, 3), normal(4, 3, 2)),
    "kron": (af.kron, normal(2, 3), normal(2)),
    "meshgrid": (af.meshgrid, normal(2), normal(3)),
    "nested asarray": (lambda a, b: af.asarray([[a, 1.0], [b, a]]), normal(), normal()),
    "norm": (partial(linalg.norm, ord=1, axis=(2, 0)), BOX),
    "outer": (af.outer, normal(2), normal(3)),
    "ptp": (af.ptp, BOX),
    "split": (partial(af.array_split, indices_or_sections=3, axis=1), BOX),
    "trace": (af.trace, BOX),
    "unstack": (af.unstack, BOX),
    "bias_add": (partial(nn.bias_add, data_format="NCHW"), BOX, normal(4)),
    "embedding": (lambda rows: nn.embedding(rows, [[1, 1], [0, 1]]), normal(3, 4)),
    "gelu": (lambda x: (nn.gelu(x), nn.gelu(x, approximate=True)), BOX),
    "layer_norm": (nn.layer_norm, normal(2, 5), normal(5), normal(5)),
}
