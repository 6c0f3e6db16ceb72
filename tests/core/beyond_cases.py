"""A maker of random operands and attributes for each op of linalg, fft, random and beyond."""

import numpy as np

from afield_core.dtypes import BY_NAME
from afield_core.op import Family
from afield_core.ops import table
from afield_core.ops.random import pack_state

ANY = list(BY_NAME)
REAL = [name for name in ANY if "complex" not in name]
NUMBERS = [name for name in ANY if name != "bool"]
ORDERED = [name for name in REAL if name != "bool"]
LAPACK = [name for name in ANY if name != "float16"]


def pick(rng, options):
    return options[rng.integers(len(options))]


def flag(rng):
    return bool(rng.integers(2))


def lengths(rng, least=0, most=3, shortest=1):
    rank = rng.integers(least, most + 1)
    return tuple(rng.integers(shortest, 5, rank).tolist())


def length(rng, shortest=1):
    return int(rng.integers(shortest, 5))


def values(rng, shape, dtypes=ANY):
    dtype = BY_NAME[pick(rng, dtypes)]
    drawn = rng.uniform(0, 9, shape)
    if dtype.kind == "c":
        drawn = drawn + 1j * rng.uniform(0, 9, shape)
    return np.asarray(drawn > 4 if dtype.kind == "b" else drawn).astype(dtype)


def narrowed(rng, shape):
    """A shape that broadcasts to the given one."""
    return tuple(pick(rng, [1, each]) for each in shape[rng.integers(len(shape) + 1) :])


def some_axis(rng, ndim):
    return int(rng.integers(-ndim, ndim))


def some_axes(rng, ndim):
    if not ndim:
        return None
    return pick(rng, [None, some_axis(rng, ndim), tuple(rng.permutation(ndim)[:2].tolist())])


def matrices(rng, shortest=0):
    return values(rng, lengths(rng, 2, 4, shortest), LAPACK)


def definite(rng):
    """Matrices with a dominant diagonal, so that every factorisation succeeds."""
    side = length(rng, 0)
    x = values(rng, (*lengths(rng, 0, 2), side, side), [name for name in LAPACK if name != "bool"])
    return x + 80 * np.eye(side, dtype=x.dtype)


def matmul(rng):
    stack, inner = lengths(rng, 0, 2), length(rng, 0)
    left = pick(rng, [(inner,), (*narrowed(rng, stack), length(rng, 0), inner)])
    right = pick(rng, [(inner,), (*narrowed(rng, stack), inner, length(rng, 0))])
    return (values(rng, left), values(rng, right)), {}


def tensordot(rng):
    shared = lengths(rng, 0, 2, 0)
    operands = values(rng, lengths(rng, 0, 2) + shared), values(rng, shared + lengths(rng, 0, 2))
    return operands, {"axes": (tuple(range(-len(shared), 0)), tuple(range(len(shared))))}


def vectors(rng, size, dtypes):
    stack, after = lengths(rng, 0, 2), lengths(rng, 0, 1)
    operands = tuple(values(rng, (*narrowed(rng, stack), size, *after), dtypes) for _ in range(2))
    return operands, {"axis": -1 - len(after)}


def reduction(shortest=1, dtypes=ANY, axes=some_axes, **options):
    def make(rng):
        x = values(rng, lengths(rng, 1, 3, shortest), dtypes)
        chosen = {name: pick(rng, choices) for name, choices in options.items()}
        return (x,), {"axis": axes(rng, x.ndim), "keepdims": flag(rng), **chosen}

    return make


def quantile(shortest):
    def make(rng):
        (x,), attributes = reduction(shortest, ORDERED, method=["linear", "lower", "hazen"])(rng)
        if x.dtype.kind == "f":
            x[rng.random(x.shape) < 0.4] = np.nan
        return (x, pick(rng, [0.3, 1, rng.random(3), rng.random(2, np.float32)])), attributes

    return make


def solve(rng):
    a = definite(rng)
    side = a.shape[-1]
    shape = pick(rng, [(side,), (*narrowed(rng, a.shape[:-2]), side, length(rng, 0))])
    return (a, values(rng, shape, LAPACK)), {}


def with_tolerance(rng):
    x = matrices(rng, 1)
    return (x, *pick(rng, [(), (1e-3,), (np.full(narrowed(rng, x.shape[:-2]), 1e-3),)])), {}


def lstsq(rng):
    a = values(rng, lengths(rng, 2, 2), LAPACK)
    return (a, values(rng, (len(a), *lengths(rng, 0, 1)), LAPACK)), {}


def einsum(*choices, **options):
    def make(rng):
        subscripts = pick(rng, choices)
        axes = {label: (length(rng, 0),) for label in "ijkA"} | {".": lengths(rng, 0, 2)}
        terms = subscripts.replace("...", ".").partition("->")[0].split(",")
        operands = tuple(values(rng, sum((axes[label] for label in term), ())) for term in terms)
        chosen = {name: pick(rng, among) for name, among in options.items()}
        return operands, {"subscripts": subscripts, **chosen}

    return make


def transform(dtypes):
    def make(rng):
        x = values(rng, lengths(rng, 1, 3, 2), dtypes)
        norm = pick(rng, ["backward", "ortho", "forward"])
        return (x,), {"n": pick(rng, [None, 1, 6, 7]), "axis": some_axis(rng, x.ndim), "norm": norm}

    return make


def frequencies(rng):
    return (0.5,), {"n": length(rng), "dtype": BY_NAME[pick(rng, ["float32", "float64"])]}


def state(rng):
    return pack_state(np.random.PCG64(rng.integers(100)))


def draw(*parameters, **options):
    def make(rng):
        size = lengths(rng, shortest=0)
        given = [pick(rng, [each, np.full(narrowed(rng, size), each)]) for each in parameters]
        chosen = {name: BY_NAME[pick(rng, choices)] for name, choices in options.items()}
        return (state(rng), *given), {"size": pick(rng, [None, size]), **chosen}

    return make


def vector_draw(*parameters):
    return lambda rng: ((state(rng), *parameters), {"size": pick(rng, [None, lengths(rng)])})


def choice(rng):
    operands = state(rng), *pick(rng, [(), (np.full(80, 1 / 80),)])
    size = pick(rng, [None, lengths(rng)])
    return operands, {"n": 80, "size": size, "replace": flag(rng), "shuffle": flag(rng)}


def special(op):
    def accepts(*operands):
        try:
            op.infer(*operands)
        except TypeError:
            return False
        return True

    def make(rng):
        arity = next(count for count in (1, 2, 3) if accepts(*[1.0] * count))
        shape = lengths(rng, shortest=0)
        leading = [pick(rng, [2, 0.5, values(rng, narrowed(rng, shape), REAL)]) for _ in range(2)]
        leading = leading[: arity - 1]
        return (
            *leading,
            values(rng, shape, ANY if accepts(*[1.0] * (arity - 1), 1j) else REAL),
        ), {}

    return make


def softmax(rng):
    x = values(rng, lengths(rng))
    return (x,), {"axis": some_axes(rng, x.ndim)}


def pad(rng):
    x = values(rng, lengths(rng, 1, 3), NUMBERS)
    mode = pick(rng, ["constant", "linear_ramp", "edge", "reflect", "wrap", "mean", "empty"])
    fill = pick(rng, [(), (2,), (np.array([1, 2]),)]) if mode in ("constant", "linear_ramp") else ()
    return (x, *fill), {"widths": tuple(lengths(rng, 2, 2, 0) for _ in x.shape), "mode": mode}


def isclose(rng):
    shape = lengths(rng, shortest=0)
    operands = values(rng, narrowed(rng, shape)), values(rng, narrowed(rng, shape)), 1e-5, 1e-8
    return operands, {"equal_nan": flag(rng)}


def interp(rng):
    operands = values(rng, lengths(rng, shortest=0), REAL), np.arange(4), values(rng, (4,))
    return operands, {"left": pick(rng, [None, -1.0]), "right": None, "period": None}


def convolution(rng):
    operands = values(rng, lengths(rng, 1, 1)), values(rng, lengths(rng, 1, 1))
    return operands, {"mode": pick(rng, ["full", "same", "valid"])}


def unique(rng):
    wanted = flag(rng), flag(rng), flag(rng)
    options = {"wanted": wanted, "axis": pick(rng, [None, 0]), "equal_nan": True}
    return (values(rng, lengths(rng, 1, 2)),), options


FLOATS = ["float32", "float64"]
WIDENED = [None, BY_NAME["complex128"]]
CASES = {
    "matmul": matmul,
    "tensordot": tensordot,
    "vecdot": lambda rng: vectors(rng, length(rng, 0), ANY),
    "cross": lambda rng: vectors(rng, 3, NUMBERS),
    "diagonal": lambda rng: ((matrices(rng),), {"offset": int(rng.integers(-5, 5))}),
    "vector_norm": reduction(ord=[2, 1, 0, 3.5, -1, np.inf, -np.inf]),
    "matrix_norm": lambda rng: (
        (matrices(rng, 1),),
        {"keepdims": flag(rng), "ord": pick(rng, ["fro", "nuc", 1, -2, np.inf])},
    ),
    "cholesky": lambda rng: ((definite(rng),), {"upper": flag(rng)}),
    **dict.fromkeys(
        ["inv", "det", "slogdet", "eig", "eigvals", "eigh", "eigvalsh"],
        lambda rng: ((definite(rng),), {}),
    ),
    "matrix_power": lambda rng: ((definite(rng),), {"n": length(rng, 0)}),
    "qr": lambda rng: ((matrices(rng),), {"mode": pick(rng, ["reduced", "complete"])}),
    "svd": lambda rng: ((matrices(rng),), {"full_matrices": flag(rng)}),
    "svdvals": lambda rng: ((matrices(rng),), {}),
    "pinv": with_tolerance,
    "matrix_rank": with_tolerance,
    "solve": solve,
    "lstsq": lstsq,
    "einsum": einsum(
        "ij,jk", "ii", "ji", "...ij,...jk->...ik", "i...,i...", "iA,j", ",i", "ij,jk,kA->Ai",
        optimize=[False, True],
    ),
    "einsum_view": einsum("ii->i", "ji", "i...j->j...i", "...ii->...i", "iA"),
    **dict.fromkeys(["fft", "ifft", "irfft", "hfft"], transform(ANY)),
    **dict.fromkeys(["rfft", "ihfft"], transform(REAL)),
    **dict.fromkeys(["fftfreq", "rfftfreq"], frequencies),
    "random.advance": lambda rng: ((state(rng), state(rng)), {}),
    "random.random": draw(dtype=FLOATS),
    "random.standard_normal": draw(dtype=FLOATS),
    "random.integers": draw(0, 2, dtype=["bool", "int8", "uint32", "int64"]),
    **{
        f"random.{name}": draw(1.0, 2.0)
        for name in ("uniform", "normal", "lognormal", "laplace", "logistic", "gumbel", "gamma")
    },
    **{
        f"random.{name}": draw(0.5)
        for name in ("exponential", "chisquare", "standard_t", "poisson", "geometric")
    },
    **{f"random.{name}": draw(1.5) for name in ("pareto", "power", "rayleigh", "weibull", "zipf")},
    **{f"random.{name}": draw(2, 3) for name in ("f", "noncentral_chisquare", "vonmises", "wald")},
    **{f"random.{name}": draw(2, 3, 4) for name in ("noncentral_f", "triangular")},
    "random.hypergeometric": draw(2, 3, 4),
    "random.standard_cauchy": draw(),
    "random.standard_exponential": draw(dtype=FLOATS),
    "random.standard_gamma": draw(2, dtype=FLOATS),
    "random.logseries": draw(0.5),
    "random.negative_binomial": draw(5, 0.5),
    "random.multivariate_hypergeometric": lambda rng: (
        (state(rng), np.arange(4), 3),
        {"size": pick(rng, [None, lengths(rng)]), "method": pick(rng, ["count", "marginals"])},
    ),
    "random.permuted": lambda rng: (
        (state(rng), values(rng, lengths(rng, 1), ANY)),
        {"axis": pick(rng, [None, 0, -1])},
    ),
    "random.beta": draw(2, 3),
    "random.binomial": draw(5, 0.5),
    "random.multivariate_normal": vector_draw(np.zeros(3, np.float32), np.eye(3, dtype=np.float32)),
    "random.dirichlet": vector_draw(np.arange(1, 4)),
    "random.multinomial": vector_draw(7, np.full(4, 0.25)),
    "random.permutation": lambda rng: ((state(rng),), {"n": length(rng, 0)}),
    "random.choice": choice,
    **{
        name: special(op)
        for name, op in table().items()
        if name.startswith("special.") and op.family is Family.ELEMENTWISE
    },
    "special.logsumexp": reduction(0),
    "special.softmax": softmax,
    "special.log_softmax": softmax,
    **dict.fromkeys(["nansum", "nanprod", "nanmean"], reduction(0, dtype=WIDENED)),
    **dict.fromkeys(["nanvar", "nanstd"], reduction(0, dtype=[None], ddof=[0, 1, 7])),
    **dict.fromkeys(["nanmin", "nanmax"], reduction()),
    **dict.fromkeys(["nanargmin", "nanargmax"], reduction(axes=some_axis)),
    **dict.fromkeys(["median", "nanmedian"], reduction(0)),
    **dict.fromkeys(["quantile", "percentile"], quantile(1)),
    **dict.fromkeys(["nanquantile", "nanpercentile"], quantile(0)),
    "bincount": lambda rng: (
        (values(rng, (5,), ["bool", "uint8", "int64"]), *pick(rng, [(), (rng.random(5),)])),
        {"minlength": length(rng, 0)},
    ),
    "histogram": lambda rng: (
        (values(rng, lengths(rng), ORDERED),),
        {"bins": pick(rng, [3, "sturges"]), "range": pick(rng, [None, (0, 9)]), "density": False},
    ),
    "unique": unique,
    "isclose": isclose,
    "nan_to_num": lambda rng: (
        (values(rng, lengths(rng, shortest=0)),),
        {"nan": 1.0, "posinf": None, "neginf": -2.0},
    ),
    "pad": pad,
    "interp": interp,
    "convolve": convolution,
    "correlate": convolution,
}  # fmt: skip
