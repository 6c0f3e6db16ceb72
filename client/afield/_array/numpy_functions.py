"""Handles a call of a NumPy function on a tensor: `__array_function__`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from afield._array import lost_writes
from afield._dispatch.handle import Handle
from afield._dispatch.late_bound import namespace
from afield_core.ops.linalg.einsum import only_rearranges

if TYPE_CHECKING:
    from afield._array.tensor import Tensor


def _library_of(x: Any) -> Any:
    return namespace if isinstance(x, Handle) else np


def _at_least(name: str) -> Callable[..., Any]:
    def function(*arrays: Any) -> Any:
        found = [getattr(_library_of(x), name)(x) for x in arrays]
        return found[0] if len(found) == 1 else tuple(found)

    return function


def _broadcast_arrays(*arrays: Any, subok: bool = False) -> Any:
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    return tuple(
        _library_of(x).asarray(x) if np.shape(x) == shape else _library_of(x).broadcast_to(x, shape)
        for x in arrays
    )


def _einsum(*operands: Any, optimize: Any = False, **options: Any) -> Any:
    if options or len(operands) != 2 or not isinstance(operands[0], str):
        return NotImplemented
    return namespace.einsum(*operands) if only_rearranges(operands[0]) else NotImplemented


def _rot90(m: Tensor, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    first, second = normalize_axis_tuple(axes, m.ndim)
    flipped = ((), (second,), (first, second), (first,))[int(k % 4)]
    turned = namespace.flip(m, flipped)
    return turned.swapaxes(first, second) if k % 2 else turned


# NumPy's own code for these would give a view of a download. One may decline with NotImplemented.
# The views that are missing here, such as `split` and `moveaxis`, NumPy takes from the tensor.
_REMOTE: dict[Callable[..., Any], Callable[..., Any]] = {
    np.atleast_1d: _at_least("atleast_1d"),
    np.atleast_2d: _at_least("atleast_2d"),
    np.atleast_3d: _at_least("atleast_3d"),
    np.broadcast_arrays: _broadcast_arrays,
    np.einsum: _einsum,
    np.expand_dims: lambda a, axis: namespace.expand_dims(a, axis),
    np.fliplr: lambda m: namespace.flip(m, 1),
    np.flipud: lambda m: namespace.flip(m, 0),
    np.linalg.matrix_transpose: lambda x: x.mT,
    np.matrix_transpose: lambda x: x.mT,
    np.ravel: lambda a, order="C": a.ravel(order),
    np.rot90: _rot90,
}
# These are given downloads of their own. The comparisons would take a refused download for a
# difference, `tile` would not copy one, and the others may be told to use their input as scratch.
_LOCAL = frozenset({
    np.array_equal, np.array_equiv, np.tile,
    np.median, np.nanmedian, np.nanpercentile, np.nanquantile, np.percentile, np.quantile,
})  # fmt: skip
# Most functions that only call a method have its name.
_METHODS: dict[Any, str] = {np.amax: "max", np.amin: "min", np.around: "round", np.dot: ""}


def call(
    function: Callable[..., Any],
    types: Collection[type],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Runs on the worker what the table has, and leaves anything else to NumPy's own code."""
    # A function that only has a tensor as its `like=` wraps nothing.
    own_code = getattr(function, "__wrapped__", None)
    if own_code is None or not all(map(_is_known, types)):
        return NotImplemented
    place = _place_of_out(function)
    if place < len(args):
        names = list(inspect.signature(function).parameters)[place:]
        args, kwargs = args[:place], dict(zip(names, args[place:], strict=False)) | kwargs
    if isinstance(out := kwargs.get("out"), Handle) and not _calls_method(function, args):
        # NumPy's own code is right only for its own arrays.
        local = out._download_implicitly(f"numpy.{function.__name__}")
        function(*args, **kwargs | {"out": local})
        out[...] = local  # type: ignore[index]
        return out
    if function in _REMOTE and not lost_writes.wants_arrays(sys._getframe(2)):
        result = _REMOTE[function](*args, **kwargs)
        if result is not NotImplemented:
            return result
    elif function in _LOCAL:
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        for name in given.keys() & {"a", "a1", "a2", "A"}:
            if isinstance(given[name], Handle):
                given[name] = given[name]._download_implicitly(f"numpy.{function.__name__}")
        return own_code(**given)
    return own_code(*args, **kwargs)


@functools.cache
def _place_of_out(function: Callable[..., Any]) -> int:
    with contextlib.suppress(ValueError, KeyError):
        parameters = inspect.signature(function).parameters
        if parameters["out"].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD:
            return list(parameters).index("out")
    return sys.maxsize


def _calls_method(function: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    name = _METHODS.get(function, function.__name__)
    return bool(args) and isinstance(args[0], Handle) and hasattr(args[0], name)


def _is_known(kind: Any) -> bool:
    return issubclass(kind, Handle) or kind.__array_function__ is np.ndarray.__array_function__
