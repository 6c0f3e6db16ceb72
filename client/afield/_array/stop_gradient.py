"""`stop_gradient`, which hides a tensor from the tapes.

Creation and printing need it, so it lies below autodiff.
"""

from __future__ import annotations

from dataclasses import replace

from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply, as_tensor
from afield_core.op import CONSTANT
from afield_core.ops.views import RESHAPE

_STOP = replace(RESHAPE, gradient=CONSTANT)


def stop_gradient(x: Operand, /) -> Tensor:
    """A view of `x` that every tape takes for a constant."""
    tensor = as_tensor(x)
    return apply(_STOP, tensor, shape=tensor.shape)
