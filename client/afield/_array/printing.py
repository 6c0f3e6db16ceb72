"""Shows a tensor as NumPy would, reading only the elements that are printed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from afield._dispatch.call_site import calling_frame, is_in_numpy_program, is_numpy_program
from afield._dispatch.late_bound import namespace
from afield._runtime.context_failures import only_shown
from afield_core.errors import PerformanceWarning
from afield_core.spec import Array

if TYPE_CHECKING:
    from afield._array.tensor import Tensor

_PREFIX = "Tensor("


def describe(x: Tensor) -> str:
    if is_in_numpy_program():
        return _text(x, functools.partial(_as_in_numpy, x))
    values = _text(x, functools.partial(np.array2string, separator=", ", prefix=_PREFIX))
    return f"{_PREFIX}{values}, shape={x.shape}, dtype={x.dtype}, device={x.device})"


def show(x: Tensor) -> str:
    return _text(x, str, may_raise=is_numpy_program(calling_frame()))


def _as_in_numpy(x: Tensor, values: Array) -> str:
    text = repr(values[()] if x._placed.is_scalar else values)
    return text.replace(f"shape={values.shape}", f"shape={x.shape}")


def _text(x: Tensor, format_values: Callable[[Array], str], *, may_raise: bool = False) -> str:
    options = np.get_printoptions()
    summarised = x.ndim and x.size > options["threshold"]
    try:
        with contextlib.nullcontext() if may_raise else only_shown():
            values = (_edges(x, options["edgeitems"]) if summarised else x).numpy()
    except Exception as error:
        if may_raise or isinstance(error, PerformanceWarning):
            raise
        # Debuggers and tracebacks print tensors, and must get to show the failed ones too.
        headline = str(error).partition("\n")[0]
        return f"<{type(error).__name__}: {headline}>"
    always_summarising: Any = options | {"threshold": 0}
    with np.printoptions(**always_summarising) if summarised else contextlib.nullcontext():
        return format_values(values)


def _edges(x: Tensor, count: int) -> Tensor:
    """Both ends of each long axis, and one element between them for NumPy to print as "..."."""
    kept = [
        np.arange(length) if length <= 2 * count else np.r_[: count + 1, length - count : length]
        for length in x.shape
    ]
    with namespace.device(x.device):
        return namespace.stop_gradient(x)[np.ix_(*kept)]
