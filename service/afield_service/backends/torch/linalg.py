"""Products, factorizations and Fourier transforms."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from afield_core.ops.linalg.einsum import split_subscripts
from afield_core.spec import Shape
from afield_service.backends.resident import Resident
from afield_service.backends.torch.tensors import DOUBLE, HALF, summing_type
from afield_service.backends.torch.torch_call import Kernel, Ordered, TorchCall, require


def _factors(call: TorchCall, *operands: Any) -> list[torch.Tensor]:
    # CUDA has no products of integers.
    take = call.finite if call.dtype.kind == "c" else functools.partial(call.numbers, kinds="f")
    return [take(x, call.dtype) for x in operands]


def _matmul(call: TorchCall, x1: Resident, x2: Resident) -> torch.Tensor:
    left, right = _factors(call, x1, x2)
    steps = math.prod(call.shape) * x1.shape[-1] / call.step_multiply_adds
    if steps <= 1 or min(x1.ndim, x2.ndim) < 2:
        return left @ right
    # Tiles that keep the whole inner axis, and depend on the shapes alone.
    rows, columns = call.shape[-2:]
    height = min(rows, max(1, round(math.sqrt(rows * columns / steps))))
    width = max(1, round(rows * columns / steps / height))
    result = call.empty(call.shape, call.dtype)
    for top in range(0, rows, height):
        for start in range(0, columns, width):
            down, across = slice(top, top + height), slice(start, start + width)
            result[..., down, across] = left[..., down, :] @ right[..., across]
            call.pause()
    return result


def _tensordot(call: TorchCall, x1: Any, x2: Any, *, axes: tuple[Shape, Shape]) -> Ordered:
    return Ordered(torch.tensordot(*_factors(call, x1, x2), dims=tuple(map(list, axes))))


def _vecdot(call: TorchCall, x1: Any, x2: Any, *, axis: int) -> torch.Tensor:
    left, right = (call.numbers(x, summing_type(call.dtype), "f") for x in (x1, x2))
    return (left.movedim(axis, -1) * right.movedim(axis, -1)).sum(-1)


def _einsum(call: TorchCall, *operands: Any, subscripts: str, optimize: bool | str) -> torch.Tensor:
    # NumPy's optimizer would let the lengths decide the memory order, and the steps the dtypes.
    require(not optimize or len(operands) < 3)
    terms, output = split_subscripts(subscripts)
    equation = f"{','.join(terms)}->{output}".replace(".", "...")
    # PyTorch sums before it multiplies where it can, which would hide `inf * 0`.
    return torch.einsum(equation, *(call.finite(x, call.dtype) for x in operands))


def _of_matrices(function: Callable[..., Any]) -> Kernel:
    """Like NumPy, it computes in double precision. NumPy is also left to word each refusal."""

    def kernel(call: TorchCall, *operands: Any, **attributes: Any) -> list[Ordered]:
        # With several stack axes, NumPy's results follow their order.
        require(all(type(x) is Resident for x in operands))
        require(all(x.ndim < 4 or x.layout.flags.c_contiguous for x in operands))
        dtype = np.result_type(DOUBLE, *(x.dtype for x in operands))
        try:
            results = function(*(call.finite(x, dtype) for x in operands), **attributes)
        except torch.linalg.LinAlgError:
            raise NotImplementedError from None
        return [Ordered(each) for each in (results if isinstance(results, tuple) else [results])]

    return kernel


def _solve(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if b.ndim == 1:
        return _solve(a, b[:, None])[..., 0]
    # PyTorch would take a `b` with one axis fewer than `a` for a stack of vectors.
    stack = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return torch.linalg.solve(a.expand(*stack, -1, -1), b.expand(*stack, -1, -1))


def _det(x: torch.Tensor) -> torch.Tensor:
    """From logarithms, as in NumPy. PyTorch's product of the pivots may overflow on the way."""
    sign, logarithm = torch.linalg.slogdet(x)
    return sign * logarithm.exp()


def _cholesky(x: torch.Tensor, *, upper: bool) -> torch.Tensor:
    """It reads one triangle, and of the diagonal the real part, on every device."""
    below = (x.mH if upper else x).tril(-1)
    factor = torch.linalg.cholesky(below + below.mH + x.diagonal(0, -2, -1).real.diag_embed())
    return factor.mH if upper else factor


def _transform(name: str) -> Kernel:
    takes_half = name in ("irfft", "hfft")

    def kernel(
        call: TorchCall, x: Any, *, n: int | None, axis: int, norm: str | None
    ) -> torch.Tensor:
        # NumPy rounds its scale to half precision then.
        require(type(x) is Resident and HALF not in (x.dtype, call.dtype))
        is_real = name in ("rfft", "ihfft")
        dtype = np.finfo(call.dtype).dtype if is_real else np.result_type(call.dtype, np.complex64)
        values = call.finite(x, dtype)
        if takes_half:
            # NumPy ignores these imaginary parts, and cuFFT leaves their effect undefined.
            values, points = values.clone(), call.shape[axis]
            for real in (0,) if points % 2 else (0, points // 2):
                if real < x.shape[axis]:
                    values.imag.select(axis, real).zero_()
        return getattr(torch.fft, name)(values, n=n, dim=axis, norm=norm)

    return kernel


KERNELS: dict[str, Kernel] = {
    "matmul": _matmul,
    "tensordot": _tensordot,
    "vecdot": _vecdot,
    "einsum": _einsum,
    "cholesky": _of_matrices(_cholesky),
    "det": _of_matrices(_det),
    "eigvalsh": _of_matrices(torch.linalg.eigvalsh),
    "inv": _of_matrices(torch.linalg.inv),
    "slogdet": _of_matrices(torch.linalg.slogdet),
    "solve": _of_matrices(_solve),
    "svdvals": _of_matrices(torch.linalg.svdvals),
    **{name: _transform(name) for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")},
}
