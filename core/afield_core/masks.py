"""Refuses NumPy's masked arrays, whose hidden values would pass for real ones in a tensor."""

from typing import TypeVar

import numpy as np

_Data = TypeVar("_Data")
_NESTING = (list, tuple)


def unmasked(data: _Data) -> _Data:
    """`data` itself, unless it has masked elements, at any depth of lists."""
    if isinstance(data, _NESTING):
        # One pass over the types keeps a long list of plain numbers cheap.
        if any(issubclass(kind, (*_NESTING, np.ndarray)) for kind in set(map(type, data))):
            for part in data:
                unmasked(part)
    # A plain array does not get as far as `np.ma`, which NumPy imports on first use.
    elif type(data) is not np.ndarray and isinstance(data, np.ndarray) and np.ma.is_masked(data):
        raise ValueError(
            "a tensor has no mask, so a masked array's hidden values would count as data. "
            "Use its .filled(value), or its .data and its .mask as two tensors."
        )
    return data
