"""Lets a small NumPy operand travel with its op, as a scalar does, and not as an upload."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from afield._dispatch.handle import Handle
from afield_core import ops
from afield_core.dtypes import NAME_OF
from afield_core.op import Family, Op
from afield_core.ops import indexing
from afield_core.spec import Array

MOST_BYTES = 4096
_INDEXING = (indexing.GATHER, indexing.SETITEM, indexing.TAKE)


def array_key(array: Array) -> object:
    """All that inference may know of it. None if it is large, or if its memory order counts."""
    if array.nbytes <= MOST_BYTES and (array.ndim < 2 or array.flags.c_contiguous):
        return array.shape, array.dtype
    return None


def can_travel(op: Op, operands: Sequence[Any]) -> bool:
    """Whether the op takes the arrays among its operands as constants."""
    arrays = [operand for operand in operands if type(operand) is np.ndarray]
    return not arrays or (
        (op in _INDEXING or (op.family is not Family.OTHER and ops.is_built_in(op)))
        and all(array.dtype in NAME_OF for array in arrays)
        # One that is only moved or converted counts as an upload.
        and any(isinstance(operand, Handle) for operand in operands)
    )
