"""Makes the functions of `afield.numpy`, which leave a call with no tensor in it to NumPy."""

from __future__ import annotations

import array
import ctypes
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from afield._array import methods
from afield._dispatch.call_site import numpy_names
from afield._numpy import on_client, table, ufuncs
from afield._numpy.function import without_cpu
from afield._numpy.on_client import TENSOR, survey
from afield.numpy._first_use import makes_tensors
from afield_core.ops.by_name import UFUNCS

_BUFFERS = np.memmap, array.array, bytearray, ctypes.Array, memoryview


def _function(name: str) -> Callable[..., Any]:
    entry = table.function(name)
    own = operator.attrgetter(name)(np)

    def function(*args: Any, **kwargs: Any) -> Any:
        found = survey((*args, *kwargs.values()) if kwargs else args)
        if found & TENSOR:
            return entry.run_or_download(args, kwargs, found)
        if name in table.UPLOADING:
            result = own(*args, **kwargs)
            return on_client.uploaded(result) if makes_tensors() else result
        is_plain = not found or entry.takes_anything or _is_converted(name, args)
        if entry.creates and is_plain and not _is_shared(name, args) and makes_tensors():
            try:
                return entry.run(args, without_cpu(kwargs))
            except (TypeError, ValueError, OverflowError):
                # NumPy makes what no tensor can be, or gives its own error.
                pass
        return own(*args, **kwargs)

    return methods.with_short_way(name, function)


def _is_shared(name: str, args: Any) -> bool:
    """A write to NumPy's array of a file or a buffer is meant for that, and no copy will do."""
    if not (name.startswith("as") and args and isinstance(args[0], _BUFFERS)):
        return False
    return not memoryview(args[0]).readonly  # type: ignore[arg-type]


def _is_converted(name: str, args: Any) -> bool:
    """A pandas object is converted to an array as any other data is, but a masked array is not."""
    return name in ("array", "asarray") and all(hasattr(x, "to_numpy") for x in args[:1])


def _method(method: str) -> Any:
    def function(ufunc: np.ufunc, /, *args: Any, **kwargs: Any) -> Any:
        found = survey((*args, *kwargs.values()) if kwargs else args)
        if found != TENSOR:
            return getattr(ufunc, method)(*args, **kwargs)
        return ufuncs.run_or_download(ufunc, method, args, kwargs, found)

    return table.named(function, method, "afield.numpy", ufuncs.WAYS[method])


_METHODS = {method: _method(method) for method in ufuncs.WAYS}


def _ufunc(ufunc: np.ufunc) -> Any:
    def general(*args: Any, **kwargs: Any) -> Any:
        if not (kwargs or survey(args)):
            return ufunc(*args)
        return _METHODS["__call__"](ufunc, *args, **kwargs)

    function = ufuncs.described(table.with_short_way(ufunc, general), ufunc, _METHODS)
    function.types = ufunc.types
    return table.named(function, ufunc.__name__, "afield.numpy", ufunc)


def publish(names: dict[str, Any], prefix: str, **own: Any) -> None:
    """Fills a module with the names of NumPy's: a function of the table's, or else NumPy's own."""
    module = names["__name__"]
    source = operator.attrgetter(prefix.rstrip("."))(np) if prefix else np
    for name, last in table.under(prefix):
        own.setdefault(last, table.named(_function(name), name, module, getattr(source, last)))
    if not prefix:
        made = {ufunc: _ufunc(ufunc) for ufunc in set(UFUNCS.values())}
        own |= {name: made[ufunc] for name, ufunc in UFUNCS.items()}
    public = getattr(source, "__all__", [*own])
    # NumPy imports some of its modules on first use, and so does `__getattr__`.
    names |= {name: vars(source)[name] for name in public if name in vars(source)} | own
    names |= {"__all__": public, "__dir__": lambda: sorted({*names, *public})}
    names["__getattr__"] = functools.partial(getattr, source)
    numpy_names.update(map(id, (sys.modules[module], *own.values())))
