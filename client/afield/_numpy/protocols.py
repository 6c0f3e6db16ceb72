"""Takes the calls of NumPy's own functions and ufuncs that have a tensor among their arguments."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from afield._array import callers
from afield._dispatch import apply
from afield._dispatch.call_site import calling_frame, is_numpy_program
from afield._dispatch.handle import Handle
from afield._numpy import on_client, table, ufuncs
from afield._numpy.function import WRITERS, Function, out_of
from afield._numpy.on_client import FOREIGN, TENSOR, survey
from afield_core.masks import unmasked

# NumPy's own code for these would misuse a tensor. The comparisons would take a refused download
# for a difference, `tile` would not copy one, and the others may use their input as scratch.
_NEEDING_ARRAYS = frozenset({
    np.array_equal, np.array_equiv, np.tile,
    np.median, np.nanmedian, np.nanpercentile, np.nanquantile, np.percentile, np.quantile,
})  # fmt: skip


@functools.cache
def _entry(function: Callable[..., Any]) -> Function | None:
    name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    return table.function(name) if name in table.NUMPYS else None


def array_function(
    function: Callable[..., Any], types: Collection[type], args: Any, kwargs: dict[str, Any]
) -> Any:
    if not all(map(_is_known, types)):
        return NotImplemented
    entry, out = _entry(function), out_of(function, args, kwargs)
    # A function that only has a tensor as its `like=` wraps nothing.
    own_code = getattr(function, "__wrapped__", None)
    writes = isinstance(out, Handle) or function.__name__ in WRITERS
    if own_code and not writes and callers.wants_arrays(sys._getframe(2)):
        # A library's compiled code needs NumPy's own arrays. NumPy's code converts a tensor, or
        # calls its method.
        if function in _NEEDING_ARRAYS:
            return on_client.call(function, args, kwargs)
        return own_code(*args, **kwargs)
    if entry is None:
        return on_client.call(function, args, kwargs, [out])
    return entry.run_or_download(args, kwargs, survey((*args, *kwargs.values())))


def _is_known(kind: Any) -> bool:
    return issubclass(kind, Handle) or kind.__array_function__ is np.ndarray.__array_function__


def array_ufunc(ufunc: np.ufunc, method: str, inputs: Any, options: dict[str, Any]) -> Any:
    found = survey((*inputs, *options.values()) if options else inputs)
    if found == TENSOR and method == "__call__" and not options and (op := ufuncs.OPS.get(ufunc)):
        # `numpy.float64(2) * x` comes here, so the commonest call is spelt out.
        return apply(op, *inputs)
    if found & FOREIGN:
        if any(map(_wraps_tensors, inputs)):
            return NotImplemented
        if not is_numpy_program(calling_frame()):
            unmasked(inputs)
    return ufuncs.run_or_download(ufunc, method, inputs, options, found)


def _wraps_tensors(x: Any) -> bool:
    """Whether its own `__array_ufunc__` takes a tensor, as xarray's does and pandas' does not."""
    is_array = isinstance(x, Handle | np.ndarray) or type(x).__module__.startswith("pandas")
    return hasattr(x, "__array_ufunc__") and not is_array
