"""NumPy's memory order for a tensor whose pieces have one row each, and so cannot show it.

The order decides whether a later reshape is a view.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from afield._array.tensor import Tensor
from afield._dispatch.handle import Handle
from afield._spread.tensor import SpreadTensor, held
from afield_core.blocks import order_by, order_of
from afield_core.op import Family, Op
from afield_core.ops import is_built_in
from afield_core.ops.creation import FULL_LIKE
from afield_core.ops.manipulation import CONCAT, DIFF, ROLL, STACK
from afield_core.ops.reductions import CUMULATIVE_PROD, CUMULATIVE_SUM
from afield_core.ops.sorting import SORT
from afield_core.spec import Array

# Beside the ops of the families that can be cut into blocks. Others give C order.
_KEEP_ORDER = (CONCAT, CUMULATIVE_PROD, CUMULATIVE_SUM, DIFF, FULL_LIKE, ROLL, SORT, STACK)


def is_hidden(x: Any) -> bool:
    if type(x) is not SpreadTensor or (axis := x._placed.axis) is None:
        return False
    return len(x._pieces) == x.shape[axis] < x.size


def byte_strides(x: Any) -> Sequence[int]:
    """As NumPy would have them. It may wait."""
    if type(x) is SpreadTensor:
        return [*map(x._viewed_memory().bytes_of, x._steps)]
    return (held(x)[0] if isinstance(x, Handle) else x).strides


def model_of(x: Any) -> Any:
    """Zeros that lie in memory as the operand does, and are at most two long on each axis."""
    if not isinstance(x, Tensor | np.ndarray):
        return x
    shape = [min(length, 2) for length in x.shape]
    if sum(length > 1 for length in shape) < 2:
        return np.zeros(shape, x.dtype)
    order = order_by(strides := byte_strides(x))
    dense = np.zeros([shape[n] if strides[n] else 1 for n in order], x.dtype)
    return np.broadcast_to(dense.transpose(np.argsort(order)), shape)


def note(x: Tensor, model: Callable[[], Array]) -> None:
    """Give a fresh tensor the order of a small model of it, if its pieces hide that."""
    if is_hidden(x):
        assert type(x) is SpreadTensor
        order = tuple(range(x.ndim))
        # An op may refuse so small a model, or such values.
        with contextlib.suppress(ValueError, IndexError, TypeError), np.errstate(all="ignore"):
            if (made := model()).shape == tuple(min(length, 2) for length in x.shape):
                order = tuple(order_of(made))
        x._own_memory().order = order


def note_result(x: Tensor, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any]) -> None:
    if op in _KEEP_ORDER or (op.family is not Family.OTHER and is_built_in(op)):
        note(x, lambda: op.kernel(np, *map(model_of, operands), **attributes))


def like(part: Tensor, x: Handle) -> Tensor:
    """A part that was joined from single rows of `x`, in the order of `x`."""
    order = tuple(order_of(np.empty_like(model_of(x))))
    if order == tuple(range(x.ndim)) and sum(length > 1 for length in part.shape) < 3:
        return part
    return part.transpose(order).copy().transpose(np.argsort(order).tolist())
