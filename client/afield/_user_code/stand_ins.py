"""Finds unpicklable objects in the user's modules, such as locks, and substitutes for them.

A substitute, or stand-in, tells the worker how to get such an object of its own.
"""

import contextlib
import functools
import io
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

from afield._dispatch.handle import Handle
from afield._user_code import dependencies
from afield._user_code.pickling import (
    ResourceName,
    WorkerCall,
    cell_contents,
    is_importable,
    refuse_library,
)
from afield_proto.encoding import own_code
from afield_proto.encoding.own_code import Steps

TENSOR_OUTSIDE = (
    "the function refers to a tensor outside itself. Pass the tensor as an argument, "
    "or refer to its .numpy()."
)
_MADE_ANEW: dict[type, Any] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
    threading.local: threading.local,
}
# A trial stops at these. They always travel, and those that hold more are searched by themselves.
_OPAQUE = (
    *(FunctionType, type, ModuleType, ResourceName),
    *(functools.cached_property, weakref.WeakKeyDictionary),
)
_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)


class _TrialPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler whose output is thrown away, to find out whether one object can be pickled."""

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, Handle):
            raise TypeError(TENSOR_OUTSIDE)
        refuse_library(value)
        # An array of numbers always travels, and a trial would copy one that is not contiguous.
        is_numbers = type(value) is np.ndarray and not value.dtype.hasobject
        return 0 if is_numbers or issubclass(type(value), _OPAQUE) else None


# From the last search: each object's id and type, its module, and its path from there. To hold the
# object itself would keep a tensor's memory, or a file open.
_found: list[tuple[tuple[int, type], str, Steps]] = []


def search() -> None:
    """It is slow, and so waits until a pickle has failed."""
    found, seen = [], dict[int, Any]()
    for name in list(sys.modules):
        module = dependencies.own_module(name)
        if module and not dependencies.is_compiled(module):
            for key, value in list(vars(module).items()):
                if key.startswith("__") and key.endswith("__"):
                    continue
                # A proxy may raise at any look. If the function needs it, pickle will say so.
                with contextlib.suppress(Exception):
                    for each, path in _unpicklable(value, (("attribute", key),), seen):
                        found.append(((id(each), type(each)), name, path))
    _found[:] = found


def current() -> dict[int, WorkerCall]:
    """By the id of each object that is still where the last search found it."""
    stand_ins = {}
    for identity, module, path in _found.copy():
        with contextlib.suppress(LookupError, AttributeError, TypeError, ValueError):
            value = own_code.resolve(sys.modules[module], path)
            if (id(value), type(value)) == identity:
                stand_ins[id(value)] = _stand_in(value, module, path)
    return stand_ins


def _unpicklable(value: Any, path: Steps, seen: dict[int, Any]) -> Iterator[tuple[Any, Steps]]:
    """The innermost ones, so that what is around them travels with its current values."""
    if id(value) in seen:
        return
    seen[id(value)] = value
    is_whole = isinstance(value, FunctionType | type)
    if not is_whole and _can_be_pickled(value):
        return
    members = _members(value)
    if not is_whole and all(_can_be_pickled(member) for _, member in members):
        yield value, path
    for steps, member in members:
        yield from _unpicklable(member, path + steps, seen)


def _can_be_pickled(value: Any) -> bool:
    try:
        _TrialPickler(io.BytesIO(), protocol=5, buffer_callback=lambda _: None).dump(value)
    except Exception:
        return False
    return True


def _members(value: Any) -> list[tuple[Steps, Any]]:
    """There are none for an object whose insides are a library's business."""
    if isinstance(value, dict):
        return [((("item", key),), member) for key, member in value.items()]
    if isinstance(value, list | tuple):
        return [((("item", index),), member) for index, member in enumerate(value)]
    if isinstance(value, FunctionType):
        return [] if is_importable(value) else _members_of_function(value)
    kind = value if isinstance(value, type) else type(value)
    if not (kind is SimpleNamespace or dependencies.own_module(kind.__module__)):
        return []
    if not isinstance(value, type) and not (hasattr(value, "__dict__") and _is_plain(kind)):
        return []
    skipped = ("_abc_impl", "__dict__", "__weakref__")
    return [((("attribute", k),), x) for k, x in vars(value).items() if k not in skipped]


def _is_plain(cls: type) -> bool:
    """Whether its instances keep all their state in attributes."""
    return cls is SimpleNamespace or all(
        "__new__" not in vars(base) or isinstance(vars(base)["__new__"], staticmethod)
        for base in cls.__mro__[:-1]
    )


def _members_of_function(function: FunctionType) -> list[tuple[Steps, Any]]:
    held = ("__defaults__", "__kwdefaults__", "__dict__")
    return [((("attribute", name),), getattr(function, name)) for name in held] + [
        ((("attribute", "__closure__"), ("item", index), ("attribute", "cell_contents")), member)
        for index, member in cell_contents(function.__closure__ or ()).items()
    ]


def _stand_in(value: Any, module: str, path: Steps) -> WorkerCall:
    if type(value) in _MADE_ANEW:
        return WorkerCall("anew", _MADE_ANEW[type(value)])
    if isinstance(value, Handle):
        return WorkerCall("missing", TENSOR_OUTSIDE)
    if type(value) in _FILES and isinstance(value.name, str):
        # Running the module again could truncate the file.
        name = os.path.abspath(value.name)
        with contextlib.suppress(OSError, ValueError):
            name = os.readlink(f"/proc/self/fd/{value.fileno()}")
        return WorkerCall("file", name, value.mode, getattr(value, "encoding", None))
    return WorkerCall("reimported", module, path)
