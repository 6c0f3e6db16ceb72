"""Fourier transforms along one axis. The client composes those over several axes from them."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from afield_core.dtypes import DType
from afield_core.op import NotDifferentiable, Op
from afield_core.ops.rules.chain_rule import by_both
from afield_core.ops.rules.inference import probe_dtype, spec_of, with_length
from afield_core.ops.rules.spreading import ALONG
from afield_core.spec import Array, Scalar, Spec

_BUTTERFLY_NS = 1.5
_BLUESTEIN_SLOWDOWN = 6
_COMPLEX = NotDifferentiable("a spectrum is complex, and gradients are for real tensors")


def _has_large_factor(n: int) -> bool:
    for factor in (2, 3, 5, 7, 11):
        while n % factor == 0:
            n //= factor
    return n > 100


def _transform(name: str, *, halved_input: bool = False, halved_output: bool = False) -> Op:
    """The spectrum of a real signal is symmetric, and only half of it is stored."""

    def points(x: Spec, n: int | None, axis: int) -> int:
        length = x.shape[normalize_axis_index(axis, x.ndim)]
        if n is None:
            n = 2 * (length - 1) if halved_input else length
        if n < 1:
            raise ValueError(f"{name} needs at least one point, not {n}")
        return n

    def kernel(xp: ModuleType, x: Array, *, n: int | None, axis: int, norm: str | None) -> Any:
        if x.shape[axis] == 0:
            # NumPy's irfft reads a first element even where there is none.
            x = xp.zeros(with_length(x.shape, axis, 1), dtype=x.dtype)
        return getattr(xp.fft, name)(x, n=n, axis=axis, norm=norm)

    def infer(operand: Spec | Scalar, *, n: int | None, axis: int, norm: str | None) -> Spec:
        x = spec_of(operand)
        n = points(x, n, axis)
        shape = with_length(x.shape, axis, n // 2 + 1 if halved_output else n)
        return Spec(shape, probe_dtype(kernel, x, n=2, axis=axis, norm=norm))

    def total_ns(x: Spec, *, n: int | None, axis: int, norm: str | None) -> float:
        n = points(x, n, axis)
        rows = math.prod(with_length(x.shape, axis, 1))
        slowdown = _BLUESTEIN_SLOWDOWN if _has_large_factor(n) else 1
        return _BUTTERFLY_NS * slowdown * rows * n * n.bit_length()

    return Op(name, infer, kernel, gradient=_COMPLEX, cost=total_ns, spreading=ALONG)


FFT = _transform("fft")
IFFT = _transform("ifft")
RFFT = _transform("rfft", halved_output=True)
IRFFT = _transform("irfft", halved_input=True)
HFFT = _transform("hfft", halved_input=True)
IHFFT = _transform("ihfft", halved_output=True)


def _frequencies(name: str, count: Callable[[int], int]) -> Op:
    def infer(spacing: Spec | Scalar, *, n: int, dtype: DType) -> Spec:
        if not isinstance(n, int) or n < 0:
            raise ValueError(f"{name} needs a whole number of points, not {n!r}")
        if n == 0:
            raise ZeroDivisionError(f"{name} needs at least one point")
        if dtype.kind != "f":
            raise ValueError(f"{name} needs a real floating dtype, not {dtype}")
        if spec_of(spacing).ndim or spec_of(spacing).dtype.kind == "c":
            raise TypeError(f"{name} needs a real scalar as the spacing")
        return Spec((count(n),), dtype)

    def kernel(xp: ModuleType, spacing: Array | Scalar, *, n: int, dtype: DType) -> Any:
        return xp.asarray(getattr(xp.fft, name)(n, xp.float64(spacing)), dtype=dtype)

    return Op(name, infer, kernel, gradient=by_both(lambda xp, y, d: -y / d), cost=3.0)


FFTFREQ = _frequencies("fftfreq", lambda n: n)
RFFTFREQ = _frequencies("rfftfreq", lambda n: n // 2 + 1)
