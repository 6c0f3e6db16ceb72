"""The functions of `afield.fft`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from afield import _standard as xp
from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply, arguments
from afield._runtime.device import Device
from afield_core.dtypes import canonical
from afield_core.op import Op
from afield_core.ops import fft as ops

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
Lengths: TypeAlias = Sequence[int] | None
Axes: TypeAlias = Sequence[int] | None


def _along(op: Op, x: Operand, n: int | None, axis: int, norm: Norm) -> Tensor:
    return apply(op, x, n=arguments.optional_integer(n), axis=arguments.integer(axis), norm=norm)


def _steps(x: Tensor, s: Lengths, axes: Axes) -> list[tuple[int | None, int]]:
    """The length and the axis of each one-dimensional transform."""
    if axes is None:
        axes = range(-(x.ndim if s is None else len(s)), 0)
    axes = [normalize_axis_index(axis, x.ndim) for axis in arguments.integers(axes)]
    if s is None:
        return [(None, axis) for axis in axes]
    if len(s) != len(axes):
        raise ValueError(f"there are {len(s)} lengths for {len(axes)} axes")
    return [(x.shape[axis] if n == -1 else n, axis) for n, axis in zip(s, axes, strict=True)]


def _chain(op: Op, x: Tensor, steps: list[tuple[int | None, int]], norm: Norm) -> Tensor:
    for n, axis in steps:
        x = _along(op, x, n, axis, norm)
    return x


def fft(x: Operand, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The transform along one axis."""
    return _along(ops.FFT, x, n, axis, norm)


def ifft(x: Operand, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `fft`."""
    return _along(ops.IFFT, x, n, axis, norm)


def rfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The transform of a real signal, at the frequencies that are not negative."""
    return _along(ops.RFFT, x, n, axis, norm)


def irfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfft`. Without `n` the signal's length is taken to be even."""
    return _along(ops.IRFFT, x, n, axis, norm)


def hfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The real transform of a signal with Hermitian symmetry, given its first half."""
    return _along(ops.HFFT, x, n, axis, norm)


def ihfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The inverse of `hfft`."""
    return _along(ops.IHFFT, x, n, axis, norm)


def fftn(x: Operand, /, s: Lengths = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """The transform along several axes, by default all."""
    x = xp.asarray(x)
    return _chain(ops.FFT, x, _steps(x, s, axes)[::-1], norm)


def ifftn(x: Operand, /, s: Lengths = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """The inverse of `fftn`."""
    x = xp.asarray(x)
    return _chain(ops.IFFT, x, _steps(x, s, axes)[::-1], norm)


def rfftn(x: Operand, /, s: Lengths = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """`fftn` of a real signal, with half of the last of `axes`."""
    x = xp.asarray(x)
    steps = _steps(x, s, axes)
    return _chain(ops.FFT, _along(ops.RFFT, x, *steps[-1], norm), steps[-2::-1], norm)


def irfftn(x: Operand, /, s: Lengths = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """The inverse of `rfftn`."""
    x = xp.asarray(x)
    steps = _steps(x, s, axes)
    return _along(ops.IRFFT, _chain(ops.IFFT, x, steps[:-1], norm), *steps[-1], norm)


def fft2(
    x: Operand, /, s: Lengths = None, axes: Axes = (-2, -1), norm: Norm = "backward"
) -> Tensor:
    """`fftn` along the last two axes."""
    return fftn(x, s, axes, norm)


def ifft2(
    x: Operand, /, s: Lengths = None, axes: Axes = (-2, -1), norm: Norm = "backward"
) -> Tensor:
    """`ifftn` along the last two axes."""
    return ifftn(x, s, axes, norm)


def rfft2(
    x: Operand, /, s: Lengths = None, axes: Axes = (-2, -1), norm: Norm = "backward"
) -> Tensor:
    """`rfftn` along the last two axes."""
    return rfftn(x, s, axes, norm)


def irfft2(
    x: Operand, /, s: Lengths = None, axes: Axes = (-2, -1), norm: Norm = "backward"
) -> Tensor:
    """`irfftn` along the last two axes."""
    return irfftn(x, s, axes, norm)


def fftfreq(
    n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: Device | None = None
) -> Tensor:
    """The frequency of each element of `fft`, for `n` samples that are `d` apart."""
    return _frequencies(ops.FFTFREQ, n, d, dtype, device)


def rfftfreq(
    n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: Device | None = None
) -> Tensor:
    """The frequency of each element of `rfft`, for `n` samples that are `d` apart."""
    return _frequencies(ops.RFFTFREQ, n, d, dtype, device)


def _frequencies(
    op: Op, n: int, d: float, dtype: DTypeLike | None, device: Device | None
) -> Tensor:
    if isinstance(d, int | float) and d == 0:
        raise ZeroDivisionError("the samples' spacing cannot be zero")
    dtype = canonical(float if dtype is None else dtype)
    return apply(op, d, device=device, n=arguments.number(n), dtype=dtype)


def fftshift(x: Operand, /, axes: int | Axes = None) -> Tensor:
    """Moves the zero frequency to the middle of `axes`, by default all."""
    return _roll_halfway(xp.asarray(x), axes, 1)


def ifftshift(x: Operand, /, axes: int | Axes = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _roll_halfway(xp.asarray(x), axes, -1)


def _roll_halfway(x: Tensor, axes: int | Axes, direction: int) -> Tensor:
    rolled = arguments.integers(range(x.ndim) if axes is None else axes)
    return xp.roll(x, tuple(direction * (x.shape[axis] // 2) for axis in rolled), axis=rolled)
