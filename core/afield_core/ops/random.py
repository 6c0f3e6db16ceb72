"""Random draws. Each is a pure op from a generator's state to a sample and the next state."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from afield_core.dtypes import DType
from afield_core.op import CONSTANT, Effect, Gradient, NotDifferentiable, Op, Recorded, Spreading
from afield_core.ops.rules.inference import spec_of
from afield_core.spec import Array, Scalar, Shape, Spec

# A bit generator's name, and whether a legacy `RandomState` draws from it.
Source: TypeAlias = tuple[str, bool]
ALGORITHMS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
# The arguments of a `Generator` that the legacy methods lack, but for the dtype of `randint`.
NOT_LEGACY = frozenset({"axis", "dtype", "endpoint", "method", "out", "shuffle"})
_DEFAULT: Source = ("PCG64", False)
# Enough for a helper process, which a cancel kills.
_OPEN_ENDED_NS = 2e8
_WORD = 1 << 64
_NO_PATH = NotDifferentiable(
    "its sample is no shifted and scaled draw. Use stop_gradient on the parameters"
)


def state_of(holder: Any) -> Any:
    """The state of a bit generator, or of a `RandomState`, which also has a spare normal."""
    is_legacy = isinstance(holder, np.random.RandomState)
    return holder.get_state(legacy=False) if is_legacy else holder.state


def is_sound(state: dict[str, Any]) -> bool:
    """NumPy checks none of this, so a forged state could harm a worker."""
    inner = state["state"]
    return bool(
        # NumPy reads memory by these.
        0 <= inner.get("pos", 0) <= 624
        and 0 <= state.get("buffer_pos", 0) <= 4
        # With a zero increment or key, rejection sampling would never end.
        and inner.get("inc", 1) % 2
        and ("pos" not in inner or inner["key"][0] >> 31 or np.any(inner["key"][1:]))
    )


def _fields(state: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    places = [(part, key) for part in (state["state"], state) for key in sorted(part)]
    return [(part, key) for part, key in places if type(part[key]) not in (dict, str)]


def pack_state(holder: Any) -> Array:
    """As 64-bit words. An integer takes two, since those of PCG64 have 128 bits."""
    words: list[int] = []
    for part, key in _fields(state_of(holder)):
        if type(value := part[key]) is float:
            value = np.array([value]).view(np.uint64)
        words += divmod(value, _WORD) if type(value) is int else value.tolist()
    return np.array(words, np.uint64)


def unpack_state(packed: Array, holder: Any) -> Any:
    """Put the holder in that state, and give it back."""
    state, words = state_of(holder), iter(packed.tolist())
    for part, key in _fields(state):
        if type(old := part[key]) is int:
            part[key] = next(words) * _WORD + next(words)
        elif type(old) is float:
            part[key] = np.uint64(next(words)).view(np.float64)
        else:
            part[key] = np.fromiter(words, old.dtype, old.size)
    if not is_sound(state):
        raise ValueError("no generator has such a state")
    if isinstance(holder, np.random.RandomState):
        holder.set_state(state)
    else:
        holder.state = state
    return holder


def _new_holder(algorithm: str, is_legacy: bool) -> Any:
    if algorithm not in ALGORITHMS:
        raise ValueError(f"a bit generator is one of {ALGORITHMS}, not {algorithm!r}")
    bits = getattr(np.random, algorithm)(0)
    return np.random.RandomState(bits) if is_legacy else bits


@functools.cache
def _state_spec(algorithm: str, is_legacy: bool) -> Spec:
    return Spec(pack_state(_new_holder(algorithm, is_legacy)).shape, np.dtype(np.uint64))


def _checked_state(state: Spec | Scalar, source: Source = _DEFAULT) -> Spec:
    if state != (spec := _state_spec(source[0], bool(source[1]))):
        raise TypeError(f"a generator's state is {spec}, not {state}")
    return spec


def _advance(xp: ModuleType, state: Array, following: Array) -> Array:
    state[...] = following
    return state[...]


def _infer_advance(state: Spec, following: Spec) -> Spec:
    _checked_state(state)
    return _checked_state(following)


# It writes, yet is declared a view, for the sake of two rules. A view runs even when cancelled, so
# a finished draw always moves the generator on. And a view of a failed draw fails only its own
# result, where a write would fail the state for good. Nothing else holds the state tensor.
ADVANCE = Op("random.advance", _infer_advance, _advance, effect=Effect.VIEW, gradient=CONSTANT)


def sample(generator: Any, name: str, /, *parameters: Any, **attributes: Any) -> Array:
    """The draw of the op of that name, from NumPy's `Generator` or `RandomState`."""
    dtype = attributes.get("dtype")
    if attributes.pop("has_out", False):
        # The last operand is left as it is. NumPy fills an `out` in the order of its memory.
        attributes["out"] = np.empty_like(parameters[-1], order="A")
        parameters = parameters[:-1]
    if name == "choice" and parameters:
        attributes["p"], parameters = parameters[0], ()
    if name in ("choice", "permutation"):
        parameters = (attributes.pop("n"),)
    if isinstance(generator, np.random.RandomState):
        if attributes.get("endpoint"):
            parameters = parameters[0], int(parameters[1]) + 1
        attributes = {key: value for key, value in attributes.items() if key not in NOT_LEGACY}
        if name == "integers":
            name, attributes["dtype"] = "randint", dtype
    return np.asarray(getattr(generator, name)(*parameters, **attributes), dtype)


def _skip(bits: np.random.PCG64, words: int) -> None:
    """Pass over the words that other pieces of a draw take. A spare half word stays."""
    before = bits.state
    bits.state = {**before, "state": bits.advance(words).state["state"]}


def _draw(name: str, infer: Callable[..., Spec], cost: float, gradient: Gradient) -> Op:
    """The op of NumPy's method of that name. `infer` takes the parameters, without the state."""

    def infer_both(
        state: Spec,
        *parameters: Spec | Scalar,
        source: Source = _DEFAULT,
        skip: int = 0,
        **attributes: Any,
    ) -> list[Spec]:
        following = _checked_state(state, source)
        return [infer(*map(spec_of, parameters), **attributes), following]

    def kernel(
        xp: ModuleType,
        state: Array,
        *parameters: Any,
        source: Source = _DEFAULT,
        skip: int = 0,
        **attributes: Any,
    ) -> list[Any]:
        holder = unpack_state(state, _new_holder(*source))
        if skip:
            _skip(holder, skip)
        generator = holder if source[1] else np.random.Generator(holder)
        drawn = sample(generator, name, *parameters, **attributes)
        return [xp.asarray(drawn), xp.asarray(pack_state(holder))]

    def open_ended_cost(*operands: Any, **attributes: Any) -> float:
        """The values decide how long these take, and for some the legacy loops never end."""
        is_legacy = attributes.get("source", _DEFAULT)[1]
        is_open = (is_legacy and not attributes.get("replace")) or "count" in attributes.values()
        specs = *map(spec_of, operands), *infer_both(*operands, **attributes)
        return cost * max(spec.size for spec in specs) + is_open * _OPEN_ENDED_NS

    can_be_open = name in ("choice", "multivariate_hypergeometric", "vonmises", "zipf")
    estimate = open_ended_cost if can_be_open else cost
    # A shuffle needs all of its items at once.
    spreading = Spreading(rule=None if name.startswith("permut") else "draw", whole_results=(1,))
    return Op(
        f"random.{name}", infer_both, kernel, gradient=gradient, cost=estimate, spreading=spreading
    )


def _sample_shape(size: Shape | None, *parameter_shapes: Shape) -> Shape:
    shape = np.broadcast_shapes(*parameter_shapes, size or ())
    if size is not None and shape != size:
        raise ValueError(f"parameters of shapes {parameter_shapes} do not fit the size {size}")
    return shape


def _distribution(
    name: str, cost: float, gradient: Gradient, default_dtype: type = np.float64
) -> Op:
    """One whose parameters broadcast against each other and against the size."""

    def infer(
        *parameters: Spec, size: Shape | None, has_out: bool = False, **attributes: Any
    ) -> Spec:
        if has_out:
            parameters, size = parameters[:-1], parameters[-1].shape
        if any(parameter.dtype.kind == "c" for parameter in parameters):
            raise TypeError(f"the parameters of {name} must be real")
        if not parameters or name == "standard_gamma":
            sample(np.random.default_rng(0), name, *[1] * len(parameters), size=0, **attributes)
        shape = _sample_shape(size, *(parameter.shape for parameter in parameters))
        dtype: DType = np.dtype(attributes.get("dtype", default_dtype))
        if default_dtype is np.int64 and dtype.kind not in "biu":
            raise TypeError(f"{name} cannot have dtype {dtype}")
        return Spec(shape, dtype)

    return _draw(name, infer, cost, gradient)


# These rules hold the underlying draw fixed. The state is operand 0, and the sample result 0.
def _standard(at: Recorded, g: Any, op: Op, *parameters: Any) -> Any:
    """The same draw with plain parameters. Undoing the shift and the scale would lose digits."""
    source = at.attributes.get("source", _DEFAULT)
    return at.issue(op, at.operand(0), *parameters, size=g[0].shape, source=source)[0]


def _shifted_and_scaled(name: str, cost: float) -> Op:
    def gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
        return g[0] if index == 1 else g[0] * _standard(at, g, op, 0.0, 1.0)

    op = _distribution(name, cost, gradient)
    return op


def _exponential_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return g[0] * _standard(at, g, EXPONENTIAL, 1.0)


def _rayleigh_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return g[0] * _standard(at, g, RAYLEIGH, 1.0)


def _gamma_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return g[0] * _standard(at, g, GAMMA, at.operand(1), 1.0) if index == 2 else _NO_PATH


def _lognormal_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return g[0] * at.result() * (1 if index == 1 else _standard(at, g, NORMAL, 0.0, 1.0))


def _uniform_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    fraction = _standard(at, g, UNIFORM, 0.0, 1.0)
    return g[0] * (fraction if index == 2 else 1 - fraction)


RANDOM = _distribution("random", 3.0, CONSTANT)
UNIFORM = _distribution("uniform", 4.0, _uniform_gradient)
INTEGERS = _distribution("integers", 4.0, CONSTANT, np.int64)
STANDARD_NORMAL = _distribution("standard_normal", 10.0, CONSTANT)
NORMAL = _shifted_and_scaled("normal", 11.0)
LOGNORMAL = _distribution("lognormal", 18.0, _lognormal_gradient)
EXPONENTIAL = _distribution("exponential", 7.0, _exponential_gradient)
LAPLACE = _shifted_and_scaled("laplace", 18.0)
LOGISTIC = _shifted_and_scaled("logistic", 12.0)
GUMBEL = _shifted_and_scaled("gumbel", 20.0)
GAMMA = _distribution("gamma", 20.0, _gamma_gradient)
BETA = _distribution("beta", 45.0, _NO_PATH)
CHISQUARE = _distribution("chisquare", 20.0, _NO_PATH)
STANDARD_T = _distribution("standard_t", 35.0, _NO_PATH)
STANDARD_CAUCHY = _distribution("standard_cauchy", 25.0, CONSTANT)
STANDARD_EXPONENTIAL = _distribution("standard_exponential", 7.0, CONSTANT)
STANDARD_GAMMA = _distribution("standard_gamma", 20.0, _NO_PATH)
RAYLEIGH = _distribution("rayleigh", 10.0, _rayleigh_gradient)
F = _distribution("f", 45.0, _NO_PATH)
NONCENTRAL_CHISQUARE = _distribution("noncentral_chisquare", 45.0, _NO_PATH)
NONCENTRAL_F = _distribution("noncentral_f", 65.0, _NO_PATH)
PARETO = _distribution("pareto", 20.0, _NO_PATH)
POWER = _distribution("power", 45.0, _NO_PATH)
TRIANGULAR = _distribution("triangular", 15.0, _NO_PATH)
VONMISES = _distribution("vonmises", 100.0, _NO_PATH)
WALD = _distribution("wald", 30.0, _NO_PATH)
WEIBULL = _distribution("weibull", 25.0, _NO_PATH)
HYPERGEOMETRIC = _distribution("hypergeometric", 150.0, CONSTANT, np.int64)
LOGSERIES = _distribution("logseries", 40.0, CONSTANT, np.int64)
NEGATIVE_BINOMIAL = _distribution("negative_binomial", 80.0, CONSTANT, np.int64)
ZIPF = _distribution("zipf", 80.0, CONSTANT, np.int64)
BINOMIAL = _distribution("binomial", 50.0, CONSTANT, np.int64)
POISSON = _distribution("poisson", 45.0, CONSTANT, np.int64)
GEOMETRIC = _distribution("geometric", 20.0, CONSTANT, np.int64)


def _vector_length(name: str, vector: Spec) -> int:
    if vector.ndim != 1:
        raise ValueError(f"{name} must have one axis, not shape {vector.shape}")
    return vector.size


def _infer_multivariate_normal(mean: Spec, cov: Spec, *, size: Shape | None, **checks: Any) -> Spec:
    length = _vector_length("mean", mean)
    if cov.shape != (length, length):
        raise ValueError(f"a mean of length {length} cannot have a covariance of shape {cov.shape}")
    return Spec((*_sample_shape(size), length), np.dtype(np.float64))


def _infer_dirichlet(alpha: Spec, *, size: Shape | None) -> Spec:
    return Spec((*_sample_shape(size), _vector_length("alpha", alpha)), np.dtype(np.float64))


def _infer_multinomial(n: Spec, pvals: Spec, *, size: Shape | None) -> Spec:
    if not pvals.ndim or not pvals.shape[-1]:
        raise ValueError(f"pvals needs outcomes on its last axis, but has shape {pvals.shape}")
    stack = _sample_shape(size, n.shape, pvals.shape[:-1])
    return Spec((*stack, pvals.shape[-1]), np.dtype(np.int64))


def _infer_colors(colors: Spec, nsample: Spec, *, size: Shape | None, method: str) -> Spec:
    return Spec((*_sample_shape(size), _vector_length("colors", colors)), np.dtype(np.int64))


def _infer_permuted(x: Spec, *outs: Spec, axis: int | None, has_out: bool = False) -> Spec:
    out = outs[0] if has_out else x
    if out.shape != x.shape:
        raise ValueError(f"out must have the shape of x, {x.shape}, not {out.shape}")
    if not np.can_cast(x.dtype, out.dtype):
        raise TypeError(f"an out of {out.dtype} cannot hold values of {x.dtype}")
    if axis is not None:
        normalize_axis_index(axis, x.ndim)
    return Spec(x.shape, out.dtype)


MULTIVARIATE_NORMAL = _draw("multivariate_normal", _infer_multivariate_normal, 100.0, _NO_PATH)
DIRICHLET = _draw("dirichlet", _infer_dirichlet, 25.0, _NO_PATH)
MULTINOMIAL = _draw("multinomial", _infer_multinomial, 50.0, CONSTANT)
MULTIVARIATE_HYPERGEOMETRIC = _draw("multivariate_hypergeometric", _infer_colors, 150.0, CONSTANT)
PERMUTATION = _draw(
    "permutation", lambda *, n: Spec((max(n, 0),), np.dtype(np.int64)), 20.0, CONSTANT
)
PERMUTED = _draw(
    "permuted",
    _infer_permuted,
    20.0,
    NotDifferentiable("it does not keep its order. Use permutation, or permute indices"),
)


def _infer_choice(
    p: Spec | None = None, *, n: int, size: Shape | None, replace: bool, shuffle: bool
) -> Spec:
    chosen = Spec(_sample_shape(size), np.dtype(np.int64))
    if chosen.size and (n < 1 or (chosen.size > n and not replace)):
        raise ValueError(f"cannot choose {chosen.size} of {n} items with replace={replace}")
    if p is not None and _vector_length("p", p) != n:
        raise ValueError(f"there are {p.size} probabilities for {n} items")
    return chosen


CHOICE = _draw("choice", _infer_choice, 40.0, CONSTANT)
