"""Shows a tensor as NumPy would, reading only the elements that are printed."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import numpy as np

from afield._dispatch.late_bound import namespace
from afield._runtime.context_failures import only_shown

if TYPE_CHECKING:
    from afield._array.tensor import Tensor

_PREFIX = "Tensor("


def describe(x: Tensor) -> str:
    values = _text(x, separator=", ", prefix=_PREFIX)
    return f"{_PREFIX}{values}, shape={x.shape}, dtype={x.dtype}, device={x.device})"


def show(x: Tensor) -> str:
    return _text(x, separator=" ", prefix="")


def _text(x: Tensor, separator: str, prefix: str) -> str:
    options = np.get_printoptions()
    summarised = x.size > options["threshold"]
    try:
        with only_shown():
            values = (_edges(x, options["edgeitems"]) if summarised else x).numpy()
    except Exception as error:
        # Debuggers and tracebacks print tensors, and must get to show the failed ones too.
        headline = str(error).partition("\n")[0]
        return f"<{type(error).__name__}: {headline}>"
    if not values.ndim and not prefix:
        return str(values)
    threshold = 0 if summarised else sys.maxsize
    return np.array2string(values, separator=separator, prefix=prefix, threshold=threshold)


def _edges(x: Tensor, count: int) -> Tensor:
    """Both ends of each long axis, and one element between them for NumPy to print as "..."."""
    kept = [
        np.arange(length) if length <= 2 * count else np.r_[: count + 1, length - count : length]
        for length in x.shape
    ]
    with namespace.device(x.device):
        return namespace.stop_gradient(x)[np.ix_(*kept)]
