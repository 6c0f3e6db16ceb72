"""Seeded random numbers, drawn on the worker. They equal NumPy's for the same seed and calls."""

from __future__ import annotations

import builtins
import contextlib
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from afield import _standard as xp
from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply, apply_many, arguments, transfer
from afield._dispatch.subscripts import holds_tensors
from afield._runtime import ambient_state
from afield._runtime.device import Device
from afield_core.dtypes import canonical
from afield_core.op import Op
from afield_core.ops import random as ops

__all__ = ["Generator", "default_rng"]

Seed: TypeAlias = "int | Sequence[int] | np.random.SeedSequence | None"
Size: TypeAlias = int | Sequence[int] | None
_MOST_CHECKED_ITEMS = 10_000


def _distribution(op: Op, names: str, summary: str) -> Callable[..., Tensor]:
    """The method that takes these parameters, and then a size."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    required = [inspect.Parameter(name, kind) for name in ("self", *names.split())]
    signature = inspect.Signature([*required, inspect.Parameter("size", kind, default=None)])

    def method(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        self, size = given.pop("self"), given.pop("size", None)
        return self._sample(op, *given.values(), size=size)

    method.__name__ = op.name.removeprefix("random.")
    method.__qualname__, method.__doc__ = f"Generator.{method.__name__}", summary
    vars(method)["__signature__"] = signature
    return method


class Generator:
    """A stream of random numbers on one device. No draw waits for the worker.

    A draw that fails or is cancelled leaves the stream where it was. Without a `size`, a draw
    has the broadcast shape of its parameters.

    Threads may share one: its lock keeps each draw together with the step to the next state.
    """

    def __init__(self, seed: Seed = None, *, device: Device | None = None) -> None:
        bits = np.random.PCG64(seed)
        # In a traced function each call starts from the seed again, unless there is none.
        with ambient_state.changed(trace=None) if seed is None else contextlib.nullcontext():
            self._state = transfer.upload_whole(ops.pack_state(bits), device)
        # Its numbers are thrown away: it checks parameters, and keeps the seed for `spawn`.
        self._local = np.random.Generator(bits)
        self._lock = threading.Lock()

    @property
    def device(self) -> Device:
        """Where the draws run, and where their results are."""
        return self._state.device

    def spawn(self, n_children: int) -> list[Generator]:
        """Generators with independent streams, on the same device."""
        seeds: Any = self._local.bit_generator.seed_seq
        return [Generator(seed, device=self.device) for seed in seeds.spawn(n_children)]

    def __getstate__(self) -> Tensor:
        raise TypeError("a generator lives on a worker. Keep its seed, use spawn(), or af.save it.")

    def _read_bits(self) -> np.random.PCG64:
        """Where it stands after the draws that are queued, with its seed."""
        seed: Any = self._local.bit_generator.seed_seq
        ops.unpack_state(self._state.numpy(), bits := np.random.PCG64(seed))
        return bits

    def _prepare_jump(self, bits: np.random.PCG64) -> Callable[[], None]:
        """Send another state, and give the step that goes on from there."""
        following = transfer.upload_whole(ops.pack_state(bits), self.device).wait()

        def jump() -> None:
            with self._lock:
                # In place, since a traced function holds this very tensor.
                apply(ops.ADVANCE, self._state, following)
                self._local = np.random.Generator(bits)

        return jump

    def _draw(self, op: Op, *parameters: Operand, **attributes: Any) -> Tensor:
        with self._lock:
            # A gradient rule draws again from this state, which the next line overwrites.
            is_taped = ambient_state.current.get().tapes and callable(op.gradient)
            state = self._state.copy() if is_taped and holds_tensors(parameters) else self._state
            sample, following = apply_many(op, state, *parameters, device=self.device, **attributes)
            apply(ops.ADVANCE, self._state, following)
        return sample

    def _check(self, op: Op, *parameters: Any, **attributes: Any) -> None:
        """Inference sees no values, but a negative scale should raise at the call."""
        if not holds_tensors(parameters):
            ops.sample(self._local, op.name.removeprefix("random."), *parameters, **attributes)

    def _sample(self, op: Op, *parameters: Operand, size: Size, **attributes: Any) -> Tensor:
        shape = arguments.optional_integers(size)
        self._check(op, *parameters, size=shape if shape and 0 in shape else None, **attributes)
        return self._draw(op, *parameters, size=shape, **attributes)

    def _fill(
        self, op: Op, *parameters: Operand, size: Size, dtype: DTypeLike, out: Any, **options: Any
    ) -> Tensor:
        options["dtype"] = canonical(dtype)
        if out is None:
            return self._sample(op, *parameters, size=size, **options)
        target = _writable(out)
        if target.dtype != options["dtype"]:
            raise TypeError(f"out must have dtype {options['dtype']}, not {target.dtype}")
        if size is not None and arguments.integers(size) != target.shape:
            raise ValueError(f"size must be the shape of out, {target.shape}, not {size}")
        if target.ndim < 2:
            target[...] = self._sample(op, *parameters, size=target.shape, **options)
        else:
            # Only the worker knows the order of its memory.
            self._check(op, *parameters, **options)
            target[...] = self._draw(op, *parameters, target, size=None, has_out=True, **options)
        return target

    def random(
        self, size: Size = None, dtype: DTypeLike = np.float64, out: Tensor | None = None
    ) -> Tensor:
        """Uniform in [0, 1)."""
        return self._fill(ops.RANDOM, size=size, dtype=dtype, out=out)

    def standard_normal(
        self, size: Size = None, dtype: DTypeLike = np.float64, out: Tensor | None = None
    ) -> Tensor:
        """Normal with mean 0 and variance 1."""
        return self._fill(ops.STANDARD_NORMAL, size=size, dtype=dtype, out=out)

    def standard_exponential(
        self,
        size: Size = None,
        dtype: DTypeLike = np.float64,
        method: str = "zig",
        out: Tensor | None = None,
    ) -> Tensor:
        """Exponential with mean 1."""
        return self._fill(ops.STANDARD_EXPONENTIAL, size=size, dtype=dtype, out=out, method=method)

    def standard_gamma(
        self,
        shape: Operand,
        size: Size = None,
        dtype: DTypeLike = np.float64,
        out: Tensor | None = None,
    ) -> Tensor:
        """Gamma with scale 1."""
        return self._fill(ops.STANDARD_GAMMA, shape, size=size, dtype=dtype, out=out)

    def bytes(self, length: int) -> builtins.bytes:
        """Random bytes. This alone waits for the worker, since they are no tensor."""
        # NumPy rounds towards zero here, and so draws one word for no bytes.
        words = self.integers(2**32, size=int((arguments.integer(length) - 1) / 4) + 1, dtype="u4")
        return words.numpy().astype("<u4").tobytes()[:length]

    def integers(
        self,
        low: Operand,
        high: Operand | None = None,
        size: Size = None,
        dtype: DTypeLike = np.int64,
        endpoint: bool = False,
    ) -> Tensor:
        """Uniform integers from `low` to below `high`, or from 0 to below `low`."""
        if high is None:
            low, high = 0, low
        if isinstance(high, int) and high == 2**64 and not endpoint:
            # No dtype holds this bound. The same range, closed, gives the same numbers.
            high, endpoint = high - 1, True
        return self._sample(
            ops.INTEGERS, low, high, size=size, dtype=canonical(dtype), endpoint=bool(endpoint)
        )

    def uniform(self, low: Operand = 0.0, high: Operand = 1.0, size: Size = None) -> Tensor:
        """Uniform in [low, high)."""
        return self._sample(ops.UNIFORM, low, high, size=size)

    def normal(self, loc: Operand = 0.0, scale: Operand = 1.0, size: Size = None) -> Tensor:
        """Normal with mean `loc` and standard deviation `scale`."""
        return self._sample(ops.NORMAL, loc, scale, size=size)

    def lognormal(self, mean: Operand = 0.0, sigma: Operand = 1.0, size: Size = None) -> Tensor:
        """The exponential of a normal with this mean and standard deviation."""
        return self._sample(ops.LOGNORMAL, mean, sigma, size=size)

    def exponential(self, scale: Operand = 1.0, size: Size = None) -> Tensor:
        """Exponential with mean `scale`."""
        return self._sample(ops.EXPONENTIAL, scale, size=size)

    def laplace(self, loc: Operand = 0.0, scale: Operand = 1.0, size: Size = None) -> Tensor:
        """Two-sided exponential about `loc`."""
        return self._sample(ops.LAPLACE, loc, scale, size=size)

    def logistic(self, loc: Operand = 0.0, scale: Operand = 1.0, size: Size = None) -> Tensor:
        """Logistic about `loc`."""
        return self._sample(ops.LOGISTIC, loc, scale, size=size)

    def gumbel(self, loc: Operand = 0.0, scale: Operand = 1.0, size: Size = None) -> Tensor:
        """Gumbel with its mode at `loc`."""
        return self._sample(ops.GUMBEL, loc, scale, size=size)

    def gamma(self, shape: Operand, scale: Operand = 1.0, size: Size = None) -> Tensor:
        """Gamma with mean `shape * scale`."""
        return self._sample(ops.GAMMA, shape, scale, size=size)

    def beta(self, a: Operand, b: Operand, size: Size = None) -> Tensor:
        """Beta with mean `a / (a + b)`."""
        return self._sample(ops.BETA, a, b, size=size)

    def chisquare(self, df: Operand, size: Size = None) -> Tensor:
        """Chi-square with `df` degrees of freedom."""
        return self._sample(ops.CHISQUARE, df, size=size)

    def standard_t(self, df: Operand, size: Size = None) -> Tensor:
        """Student's t with `df` degrees of freedom."""
        return self._sample(ops.STANDARD_T, df, size=size)

    def binomial(self, n: Operand, p: Operand, size: Size = None) -> Tensor:
        """The successes in `n` trials."""
        return self._sample(ops.BINOMIAL, n, p, size=size)

    def poisson(self, lam: Operand = 1.0, size: Size = None) -> Tensor:
        """Poisson counts with mean `lam`."""
        return self._sample(ops.POISSON, lam, size=size)

    def geometric(self, p: Operand, size: Size = None) -> Tensor:
        """The trials up to and including the first success."""
        return self._sample(ops.GEOMETRIC, p, size=size)

    def rayleigh(self, scale: Operand = 1.0, size: Size = None) -> Tensor:
        """Rayleigh with its mode at `scale`."""
        return self._sample(ops.RAYLEIGH, scale, size=size)

    f = _distribution(ops.F, "dfnum dfden", "Fisher's F.")
    hypergeometric = _distribution(ops.HYPERGEOMETRIC, "ngood nbad nsample", "Good items drawn.")
    logseries = _distribution(ops.LOGSERIES, "p", "Logarithmic series.")
    negative_binomial = _distribution(ops.NEGATIVE_BINOMIAL, "n p", "Failures until `n` successes.")
    noncentral_chisquare = _distribution(ops.NONCENTRAL_CHISQUARE, "df nonc", "Noncentral χ².")
    noncentral_f = _distribution(ops.NONCENTRAL_F, "dfnum dfden nonc", "Noncentral F.")
    pareto = _distribution(ops.PARETO, "a", "Pareto II, or Lomax.")
    power = _distribution(ops.POWER, "a", "In [0, 1], with density `a * x ** (a - 1)`.")
    standard_cauchy = _distribution(ops.STANDARD_CAUCHY, "", "Cauchy about 0.")
    triangular = _distribution(ops.TRIANGULAR, "left mode right", "Triangular.")
    vonmises = _distribution(ops.VONMISES, "mu kappa", "Von Mises angles about `mu`.")
    wald = _distribution(ops.WALD, "mean scale", "Wald, or inverse Gaussian.")
    weibull = _distribution(ops.WEIBULL, "a", "Weibull with scale 1.")
    zipf = _distribution(ops.ZIPF, "a", "Zipf, or zeta.")

    def multinomial(self, n: Operand, pvals: Operand, size: Size = None) -> Tensor:
        """How often each outcome comes up in `n` trials, along a last axis."""
        return self._sample(ops.MULTINOMIAL, n, pvals, size=size)

    def dirichlet(self, alpha: Operand, size: Size = None) -> Tensor:
        """Proportions that sum to one along a last axis."""
        return self._sample(ops.DIRICHLET, alpha, size=size)

    def multivariate_normal(
        self,
        mean: Operand,
        cov: Operand,
        size: Size = None,
        check_valid: str = "warn",
        tol: float = 1e-8,
        *,
        method: str = "svd",
    ) -> Tensor:
        """Normal vectors along a last axis."""
        options = {"check_valid": check_valid, "tol": arguments.number(tol), "method": method}
        # The check factors the covariance.
        if not holds_tensors(cov) and np.size(cov) <= _MOST_CHECKED_ITEMS:
            self._check(ops.MULTIVARIATE_NORMAL, mean, cov, **options)
        shape = arguments.optional_integers(size)
        return self._draw(ops.MULTIVARIATE_NORMAL, mean, cov, size=shape, **options)

    def multivariate_hypergeometric(
        self, colors: Operand, nsample: Operand, size: Size = None, method: str = "marginals"
    ) -> Tensor:
        """How many of each color are among `nsample` items, along a last axis."""
        op, shape = ops.MULTIVARIATE_HYPERGEOMETRIC, arguments.optional_integers(size)
        self._check(op, colors, nsample, size=0, method=method)
        return self._draw(op, colors, nsample, size=shape, method=method)

    def permuted(self, x: Operand, *, axis: int | None = None, out: Tensor | None = None) -> Tensor:
        """`x` with each slice along `axis` shuffled by itself, or with all its items shuffled."""
        x, axis = xp.asarray(x), arguments.optional_integer(axis)
        if out is None:
            return self._draw(ops.PERMUTED, x, axis=axis)
        out[...] = self._draw(ops.PERMUTED, x, _writable(out), axis=axis, has_out=True)
        return out

    def permutation(self, x: Operand, axis: int = 0) -> Tensor:
        """A shuffled copy of `x`, or of `arange(x)` for an integer."""
        if isinstance(x, int | np.integer):
            return self._draw(ops.PERMUTATION, n=int(x))
        x = xp.asarray(x)
        if not x.ndim and x.dtype.kind in "iu":
            return self.permutation(int(x))
        order = self._draw(ops.PERMUTATION, n=x.shape[normalize_axis_index(axis, x.ndim)])
        return xp.take(x, order, axis=axis)

    def shuffle(self, x: Tensor, axis: int = 0) -> None:
        """Shuffles a tensor in place."""
        if not isinstance(x, Tensor) or not x.ndim:
            raise TypeError("shuffle needs a tensor with at least one axis. Use permutation().")
        if _writable(x).size:
            x[...] = self.permutation(x, axis)

    def choice(
        self,
        a: Operand,
        size: Size = None,
        replace: bool = True,
        p: Operand | None = None,
        axis: int = 0,
        shuffle: bool = True,
    ) -> Tensor:
        """Items of `a` along `axis`, or of `arange(a)` for an integer, with probabilities `p`."""
        items = None if np.isscalar(a) or getattr(a, "ndim", 1) == 0 else xp.asarray(a)
        n = arguments.number(a) if items is None else items.shape[axis]
        if not isinstance(n, int):
            raise ValueError(f"choice needs items or their number, not {n!r}")
        if p is not None:
            self._check(ops.CHOICE, p, n=n)
        chosen = self._draw(
            ops.CHOICE,
            *([] if p is None else [p]),
            n=n,
            size=arguments.optional_integers(size),
            replace=bool(replace),
            shuffle=bool(shuffle),
        )
        if items is None:
            return chosen
        return items[(slice(None),) * (axis % items.ndim) + (chosen,)]


def _writable(out: object) -> Tensor:
    """Refuses before the draw what the write would refuse after it."""
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor, not a {type(out).__name__}")
    if out._spec.readonly:
        raise ValueError("a draw cannot write to a read-only tensor. Copy it first.")
    return out


def default_rng(seed: Seed | Generator = None, *, device: Device | None = None) -> Generator:
    """A generator with the stream of `numpy.random.default_rng(seed)`. A generator is passed on."""
    return seed if isinstance(seed, Generator) else Generator(seed, device=device)
