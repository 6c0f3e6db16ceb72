"""NumPy's forms of the functions of `linalg`, and of `einsum` and `cross`."""

from __future__ import annotations

import functools
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from afield import _standard as xp
from afield._array.methods import store
from afield._array.tensor import Operand, Tensor
from afield._beyond import linalg, products
from afield._dispatch.arguments import integers
from afield._numpy import on_worker
from afield._numpy.creation import laid_out

__all__ = ["cross", "einsum"]
LINALG = ["eig", "eigh", "multi_dot", "pinv", "qr", "svd", "tensorinv", "tensorsolve"]

# The order in which NumPy sorts the labels of an implicit result.
_LABELS = string.ascii_uppercase + string.ascii_lowercase


def einsum(*operands: Any, out: Any = None, optimize: Any = False, **kwargs: Any) -> Tensor:
    """Einstein summation, with subscripts in a string or in a list after each operand."""
    if operands and not isinstance(operands[0], str):
        count = len(operands) // 2
        terms = [*operands[1::2], *operands[2 * count :]]
        labels = ["".join("..." if n is ... else _LABELS[n] for n in term) for term in terms]
        subscripts = "->".join([",".join(labels[:count]), *labels[count:]])
        operands = subscripts, *operands[: 2 * count : 2]
    optimize = optimize if isinstance(optimize, bool | str) else optimize is not None
    subscripts, *arrays = operands
    dtype = kwargs.pop("dtype", None)
    if out is not None and (kwargs or dtype or out.dtype != np.result_type(*arrays)):
        options = kwargs | {"out": out, "optimize": optimize, "dtype": dtype}
        return on_worker.call("einsum", *operands, **options)  # type: ignore[no-any-return]
    order, casting = kwargs.pop("order", None), kwargs.pop("casting", "safe")
    if dtype is not None:
        arrays = [xp.asarray(x).astype(dtype, casting=casting, copy=False) for x in arrays]
    result = products.einsum(subscripts, *arrays, optimize=optimize, **kwargs)
    # NumPy gives a view whatever the order.
    return store(result if result._storage else laid_out(result, order), out)


def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None
) -> Any:
    """The cross products of vectors along those axes."""
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = xp.moveaxis(a, axisa, -1), xp.moveaxis(b, axisb, -1)
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        return NotImplemented
    return xp.moveaxis(linalg.cross(a, b), -1, axisc)


def eig(a: Operand) -> linalg.EigResult:
    """It waits, since the values decide whether the results are real."""
    return linalg.EigResult(*on_worker.call("linalg.eig", a))


def eigh(a: Operand, UPLO: str = "L") -> linalg.EigResult:
    return linalg.EigResult(*on_worker.call("linalg.eigh", a, UPLO=UPLO))


def svd(a: Operand, full_matrices: Any = True, compute_uv: Any = True, hermitian: Any = 0) -> Any:
    if not hermitian:
        return linalg.svd(a, full_matrices=full_matrices) if compute_uv else linalg.svdvals(a)
    found = on_worker.call("linalg.svd", a, compute_uv=bool(compute_uv), hermitian=True)
    return linalg.SVDResult(*found) if compute_uv else found


def qr(a: Operand, mode: Any = "reduced") -> Any:
    if mode == "raw":
        return on_worker.call("linalg.qr", a, mode)
    return linalg.qr(a).R if mode == "r" else linalg.qr(a, mode=mode)


def pinv(a: Operand, rcond: Any = None, hermitian: bool = False, *, rtol: Any = 1e-15) -> Any:
    if hermitian or (rcond is not None and rtol != 1e-15):
        return NotImplemented
    return linalg.pinv(a, rtol=rtol if rcond is None else rcond)


def multi_dot(arrays: Sequence[Operand]) -> Tensor:
    """The product of several matrices, in the order that takes the fewest steps."""
    if len(arrays) < 2:
        raise ValueError("multi_dot needs at least two arrays")
    parts = list(map(xp.asarray, arrays))
    if len(parts) == 2:
        return products.dot(*parts)
    # A vector is a row at the start, and a column at the end.
    is_row, is_column = parts[0].ndim == 1, parts[-1].ndim == 1
    parts[0] = parts[0][None] if is_row else parts[0]
    parts[-1] = parts[-1][:, None] if is_column else parts[-1]
    if any(part.ndim != 2 for part in parts):
        raise np.linalg.LinAlgError("multi_dot needs matrices, with at most a vector at each end")
    lengths = [part.shape[0] for part in parts] + [parts[-1].shape[1]]

    @functools.cache
    def best(start: int, stop: int) -> tuple[int, int]:
        """The steps that the product of these takes, and where it is cut."""
        outer, cuts = lengths[start] * lengths[stop], range(start + 1, stop)
        costs = [(best(start, n)[0] + best(n, stop)[0] + outer * lengths[n], n) for n in cuts]
        return min(costs, default=(0, 0))

    # This refers to itself, so it must not keep the tensors too.
    def product(factors: list[Tensor], start: int, stop: int) -> Tensor:
        cut = best(start, stop)[1]
        return product(factors, start, cut) @ product(factors, cut, stop) if cut else factors[start]

    whole = product(parts, 0, len(parts))
    return whole[0 if is_row else slice(None), 0 if is_column else slice(None)]


def tensorinv(a: Operand, ind: int = 2) -> Tensor:
    """The inverse for `tensordot` over the first `ind` axes."""
    if ind < 1:
        raise ValueError(f"ind must be positive, not {ind}")
    a = xp.asarray(a)
    inverse = linalg.inv(a.reshape(math.prod(a.shape[ind:]), -1))
    return inverse.reshape(a.shape[ind:] + a.shape[:ind])


def tensorsolve(a: Operand, b: Operand, axes: Any = None) -> Tensor:
    """The `x` for which `tensordot(a, x, x.ndim)` is `b`, once `axes` have been moved last."""
    a, b = xp.asarray(a), xp.asarray(b)
    if axes is not None:
        a = xp.moveaxis(a, integers(axes), range(-len(axes), 0))
    shape = a.shape[b.ndim - a.ndim :]
    if a.size != math.prod(shape) ** 2:
        raise np.linalg.LinAlgError(f"shapes {a.shape} and {b.shape} make no square system")
    return linalg.solve(a.reshape(math.prod(shape), -1), b.ravel()).reshape(shape)
