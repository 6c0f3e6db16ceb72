"""Random draws. Each is a pure op from a generator's state to a sample and the next state."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from afield_core.dtypes import DType
from afield_core.op import CONSTANT, Effect, Gradient, NotDifferentiable, Op, Recorded
from afield_core.ops.rules.inference import spec_of
from afield_core.spec import Array, Scalar, Shape, Spec

# PCG64's 128-bit position and increment as two words each, then its spare 32 bits and their flag.
_STATE = Spec((6,), np.dtype(np.uint64))
_WORD = 1 << 64
_NO_PATH = NotDifferentiable(
    "its sample is no shifted and scaled draw. Use stop_gradient on the parameters"
)


def pack_state(bits: "np.random.PCG64") -> Array:
    state = bits.state
    words = (*divmod(state["state"]["state"], _WORD), *divmod(state["state"]["inc"], _WORD))
    return np.array([*words, state["uinteger"], state["has_uint32"]], _STATE.dtype)


def unpack_state(packed: Array, seed: Any = 0) -> "np.random.PCG64":
    high, low, increment_high, increment_low, spare, has_spare = packed.tolist()
    bits = np.random.PCG64(seed)
    bits.state = {
        "bit_generator": "PCG64",
        # A real increment is odd. With a forged zero, rejection sampling would never end.
        "state": {"state": high * _WORD + low, "inc": increment_high * _WORD + increment_low | 1},
        "uinteger": spare,
        "has_uint32": has_spare,
    }
    return bits


def _check_state(state: Spec | Scalar) -> None:
    if state != _STATE:
        raise TypeError(f"a generator's state is {_STATE}, not {state}")


def _advance(xp: ModuleType, state: Array, following: Array) -> Array:
    state[...] = following
    return state[...]


def _infer_advance(state: Spec, following: Spec) -> Spec:
    _check_state(state)
    _check_state(following)
    return _STATE


# It writes, yet is declared a view, for the sake of two rules. A view runs even when cancelled, so
# a finished draw always moves the generator on. And a view of a failed draw fails only its own
# result, where a write would fail the state for good. Nothing else holds the state tensor.
ADVANCE = Op("random.advance", _infer_advance, _advance, effect=Effect.VIEW, gradient=CONSTANT)


def _draw(
    name: str,
    sample: Callable[..., Any],
    infer: Callable[..., Spec],
    cost: float,
    gradient: Gradient,
) -> Op:
    """`sample` takes a NumPy generator and the parameters, and `infer` just the parameters."""

    def infer_both(state: Spec, *parameters: Spec | Scalar, **attributes: Any) -> list[Spec]:
        _check_state(state)
        return [infer(*map(spec_of, parameters), **attributes), _STATE]

    def kernel(xp: ModuleType, state: Array, *parameters: Any, **attributes: Any) -> list[Any]:
        bits = unpack_state(state)
        drawn = sample(np.random.Generator(bits), *parameters, **attributes)
        return [xp.asarray(drawn), xp.asarray(pack_state(bits))]

    return Op(f"random.{name}", infer_both, kernel, gradient=gradient, cost=cost)


def _sample_shape(size: Shape | None, *parameter_shapes: Shape) -> Shape:
    shape = np.broadcast_shapes(*parameter_shapes, size or ())
    if size is not None and shape != size:
        raise ValueError(f"parameters of shapes {parameter_shapes} do not fit the size {size}")
    return shape


def _distribution(
    name: str, cost: float, gradient: Gradient, default_dtype: type = np.float64
) -> Op:
    """One whose parameters broadcast against each other and against the size."""

    def sample(generator: "np.random.Generator", *parameters: Any, **attributes: Any) -> Any:
        drawn = getattr(generator, name)(*parameters, **attributes)
        return np.asarray(drawn, attributes.get("dtype", default_dtype))

    def infer(*parameters: Spec, size: Shape | None, **attributes: Any) -> Spec:
        if any(parameter.dtype.kind == "c" for parameter in parameters):
            raise TypeError(f"the parameters of {name} must be real")
        if not parameters:
            sample(np.random.default_rng(0), size=0, **attributes)
        shape = _sample_shape(size, *(parameter.shape for parameter in parameters))
        dtype: DType = np.dtype(attributes.get("dtype", default_dtype))
        if default_dtype is np.int64 and dtype.kind not in "biu":
            raise TypeError(f"{name} cannot have dtype {dtype}")
        return Spec(shape, dtype)

    return _draw(name, sample, infer, cost, gradient)


# These rules hold the underlying draw fixed. The state is operand 0, and the sample result 0.
def _standard(at: Recorded, g: Any, op: Op, *parameters: Any) -> Any:
    """The same draw with plain parameters. Undoing the shift and the scale would lose digits."""
    return at.issue(op, at.operand(0), *parameters, size=g[0].shape)[0]


def _shifted_and_scaled(name: str, cost: float) -> Op:
    def gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
        return g[0] if index == 1 else g[0] * _standard(at, g, op, 0.0, 1.0)

    op = _distribution(name, cost, gradient)
    return op


def _exponential_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    return g[0] * _standard(at, g, EXPONENTIAL, 1.0)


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
BINOMIAL = _distribution("binomial", 50.0, CONSTANT, np.int64)
POISSON = _distribution("poisson", 45.0, CONSTANT, np.int64)
GEOMETRIC = _distribution("geometric", 20.0, CONSTANT, np.int64)


def _vector_length(name: str, vector: Spec) -> int:
    if vector.ndim != 1:
        raise ValueError(f"{name} must have one axis, not shape {vector.shape}")
    return vector.size


def _infer_multivariate_normal(mean: Spec, cov: Spec, *, size: Shape | None) -> Spec:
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


def _vectors(name: str, infer: Callable[..., Spec], cost: float, gradient: Gradient) -> Op:
    """A distribution whose samples are vectors, along a last axis."""

    def sample(generator: "np.random.Generator", *parameters: Any, size: Shape | None) -> Any:
        return getattr(generator, name)(*parameters, size)

    return _draw(name, sample, infer, cost, gradient)


MULTIVARIATE_NORMAL = _vectors("multivariate_normal", _infer_multivariate_normal, 100.0, _NO_PATH)
DIRICHLET = _vectors("dirichlet", _infer_dirichlet, 25.0, _NO_PATH)
MULTINOMIAL = _vectors("multinomial", _infer_multinomial, 50.0, CONSTANT)
PERMUTATION = _draw(
    "permutation",
    lambda generator, *, n: generator.permutation(n),
    lambda *, n: Spec((max(n, 0),), np.dtype(np.int64)),
    20.0,
    CONSTANT,
)


def _choice(
    generator: "np.random.Generator", p: Array | None = None, *, n: int, **attributes: Any
) -> Any:
    return generator.choice(n, p=p, **attributes)


def _infer_choice(
    p: Spec | None = None, *, n: int, size: Shape | None, replace: bool, shuffle: bool
) -> Spec:
    chosen = Spec(_sample_shape(size), np.dtype(np.int64))
    if chosen.size and (n < 1 or (chosen.size > n and not replace)):
        raise ValueError(f"cannot choose {chosen.size} of {n} items with replace={replace}")
    if p is not None and _vector_length("p", p) != n:
        raise ValueError(f"there are {p.size} probabilities for {n} items")
    return chosen


CHOICE = _draw("choice", _choice, _infer_choice, 40.0, CONSTANT)
