"""Linear algebra."""

from collections.abc import Sequence

from afield._dispatch import apply
from afield._tensor import Tensor
from afield_core.ops import linalg as ops


def matmul(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The matrix product, broadcast over the leading axes."""
    return apply(ops.MATMUL, x1, x2)


def tensordot(
    x1: Tensor, x2: Tensor, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Tensor:
    """Sums products over paired axes. A count pairs the last of `x1` with the first of `x2`."""
    first, second = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    return apply(ops.TENSORDOT, x1, x2, axes=(tuple(first), tuple(second)))


def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """The dot products of vectors along `axis`, with `x1` conjugated."""
    return apply(ops.VECDOT, x1, x2, axis=axis)
