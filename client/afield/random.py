"""Seeded random numbers, drawn on the worker. They equal NumPy's for the same seed and calls."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from afield import _standard as xp
from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply, apply_many, arguments
from afield._dispatch.subscripts import holds_tensors
from afield._runtime import ambient_state
from afield._runtime.device import Device
from afield_core.dtypes import canonical
from afield_core.op import Op
from afield_core.ops import random as ops

__all__ = ["Generator", "default_rng"]

Seed: TypeAlias = "int | Sequence[int] | np.random.SeedSequence | None"
Size: TypeAlias = int | Sequence[int] | None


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
            self._state = xp.asarray(ops.pack_state(bits), device=device)
        # Its numbers are thrown away: it checks parameters, and keeps the seed for `spawn`.
        self._local = np.random.Generator(bits)
        self._lock = threading.Lock()

    @property
    def device(self) -> Device:
        """Where the draws run, and where their results are."""
        return self._state.device

    def spawn(self, n_children: int) -> "list[Generator]":
        """Generators with independent streams, on the same device."""
        seeds: Any = self._local.bit_generator.seed_seq
        return [Generator(seed, device=self.device) for seed in seeds.spawn(n_children)]

    def __getstate__(self) -> Tensor:
        raise TypeError("a generator lives on a worker. Keep its seed, use spawn(), or af.save it.")

    def _read_bits(self) -> "np.random.PCG64":
        """Where it stands after the draws that are queued, with its seed."""
        return ops.unpack_state(self._state.numpy(), self._local.bit_generator.seed_seq)

    def _prepare_jump(self, bits: "np.random.PCG64") -> Callable[[], None]:
        """Send another state, and give the step that goes on from there."""
        following = xp.asarray(ops.pack_state(bits), device=self.device).wait()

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

    def _sample(self, op: Op, *parameters: Operand, size: Size, **attributes: Any) -> Tensor:
        shape = arguments.optional_integers(size)
        if not holds_tensors(parameters):
            # Inference sees no values, but a negative scale should raise at the call.
            # Each such op is named after the method of NumPy's generator that its kernel calls.
            draw_here = getattr(self._local, op.name.removeprefix("random."))
            draw_here(*parameters, size=shape if shape and 0 in shape else None, **attributes)
        return self._draw(op, *parameters, size=shape, **attributes)

    def random(self, size: Size = None, dtype: DTypeLike = np.float64) -> Tensor:
        """Uniform in [0, 1)."""
        return self._sample(ops.RANDOM, size=size, dtype=canonical(dtype))

    def standard_normal(self, size: Size = None, dtype: DTypeLike = np.float64) -> Tensor:
        """Normal with mean 0 and variance 1."""
        return self._sample(ops.STANDARD_NORMAL, size=size, dtype=canonical(dtype))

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

    def multinomial(self, n: Operand, pvals: Operand, size: Size = None) -> Tensor:
        """How often each outcome comes up in `n` trials, along a last axis."""
        return self._sample(ops.MULTINOMIAL, n, pvals, size=size)

    def dirichlet(self, alpha: Operand, size: Size = None) -> Tensor:
        """Proportions that sum to one along a last axis."""
        return self._sample(ops.DIRICHLET, alpha, size=size)

    def multivariate_normal(self, mean: Operand, cov: Operand, size: Size = None) -> Tensor:
        """Normal vectors along a last axis."""
        return self._draw(
            ops.MULTIVARIATE_NORMAL, mean, cov, size=arguments.optional_integers(size)
        )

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
        if x.size:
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
        if p is not None and not isinstance(p, Tensor):
            self._local.choice(n, p=np.asarray(p))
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


def default_rng(seed: "Seed | Generator" = None, *, device: Device | None = None) -> Generator:
    """A generator with the stream of `numpy.random.default_rng(seed)`. A generator is passed on."""
    return seed if isinstance(seed, Generator) else Generator(seed, device=device)
