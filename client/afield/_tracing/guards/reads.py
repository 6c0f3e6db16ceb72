"""Records which attributes, items and variables a function reads and writes as it is traced."""

from __future__ import annotations

import dis
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from afield._connect.context import Context
from afield._dispatch.handle import Handle
from afield._runtime.cancellation import CancellationManager
from afield._tracing.guards import values, volatile
from afield._tracing.guards.origins import Origin, is_followed, is_users_class, origin_of
from afield._tracing.guards.values import MISSING, UNKNOWN, Category, category_of
from afield._user_code.py_function import PyFunction
from afield.random import Generator

Reader: TypeAlias = Callable[[Any, Any], Any]


@dataclass(slots=True)
class Place:
    """One place that holds a value, such as an object's attribute, and how the trace used it."""

    # What it held when the trace first touched it.
    before: Any
    reads: int = 0
    # Whether the trace wrote to it before any read, so that it reads only its own value.
    is_overwritten: bool = False
    # The reads whose value was only dropped, stored or shown, as a count of traces is.
    idle_reads: int = 0

    @property
    def is_used(self) -> bool:
        return self.reads > self.idle_reads


class Reads:
    """The record of all the places that Python code read and wrote during one trace.

    It keeps all that it has met alive, so that no id is used twice. Only the tracing thread uses
    it.
    """

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        self.places: dict[int, dict[tuple[Reader, Any], Place]] = {}
        # A frame does not show its cells, so these go by code and name, with each value's id.
        self.cells: dict[tuple[types.CodeType, str], dict[int, Place]] = {}
        self.codes: set[types.CodeType] = set()
        self.module_globals: dict[int, dict[str, Any]] = {}
        self.local_names: dict[int, str] = {}
        self.imported: set[str] = set()
        # Of functions under `functools.cache`, which may give an object without running any code.
        self.cached_calls: list[tuple[Any, tuple[Any, ...]]] = []
        # The names and keys that were assigned to. UNKNOWN stands for any.
        self.stored: set[Any] = set()
        # Attributes that were read from an unknown object, which may be any that escaped.
        self.loose_names: set[Any] = set()
        self.escaped: dict[int, Any] = {}
        # Objects for which an equal one would not do.
        self.pinned: dict[int, Any] = {}
        # The clock and the like, by what the user would call them.
        self.asked: dict[str, Place] = {}
        # The ids of the tensors from outside that ops were given.
        self.operands: set[int] = set()
        # Whether `next` was given an unknown object, which may be any iterator that escaped.
        self.has_unknown_next = False
        # False if a debugger took the hook away, so that something may have been missed.
        self.is_complete = True
        self._exposed: set[int] = set()

    def touch(self, owner: Any, reader: Reader, key: Any = None, *, writes: bool = False) -> Place:
        self.objects[id(owner)] = owner
        places = self.places.setdefault(id(owner), {})
        if (reader, key) not in places:
            places[reader, key] = Place(reader(owner, key), is_overwritten=writes)
        return places[reader, key]

    def read(self, owner: Any, reader: Reader, key: Any = None) -> Place:
        place = self.touch(owner, reader, key)
        place.reads += 1
        return place

    def read_cell(self, code: types.CodeType, name: str, value: Any) -> Place:
        place = self.cells.setdefault((code, name), {}).setdefault(id(value), Place(value))
        place.reads += 1
        return place

    def ask(self, name: str) -> Place:
        place = self.asked.setdefault(name, Place(None))
        place.reads += 1
        return place

    def read_global(self, module_globals: dict[str, Any], name: str) -> Place:
        self.module_globals[id(module_globals)] = module_globals
        return self.read(module_globals, values.item, name)

    def read_attribute(self, owner: Any, name: Any) -> tuple[Any, Place | None]:
        """The attribute's value, if that is known without running code, and its place."""
        kind = type(owner)
        if owner is UNKNOWN:
            self.loose_names.add(name if type(name) is str else UNKNOWN)
        elif kind in weakref.ProxyTypes:
            return self.read_attribute(owner.__getattribute__.__self__, name)
        elif values.is_plain_tensor(kind) or (kind in values.SCALARS and kind is not str):
            pass
        elif type(name) is not str:
            self.expose(owner)
        elif kind is np.ndarray:
            if name not in ("dtype", "ndim", "shape", "size"):
                self.escape(owner)
        elif kind in (dict, list, set, str):
            return getattr(owner, name, UNKNOWN), None
        else:
            place = self.read(owner, values.attribute, name)
            value, computes = values.attribute(owner, name), values.descriptor(owner, name)
            is_intercepted = type(values.in_class(kind, "__getattribute__")) is types.FunctionType
            if value is not MISSING and computes is None and not is_intercepted:
                return value, place
            if value is MISSING and issubclass(kind, dict):
                # As with `__getattr__ = dict.get`.
                value = self.read(owner, values.item, name).before
            elif not is_followed(computes.fget if type(computes) is property else None):
                self.escape(owner)
            self.escape(value)
        return UNKNOWN, None

    def pin(self, objects: list[Any]) -> None:
        self.pinned.update((id(each), each) for each in objects)

    def escape(self, value: Any, *, is_inner: bool = False) -> None:
        """It goes where it cannot be followed. Whatever it contains may be read there."""
        kind = type(value)
        if kind not in values.SCALARS and not is_inner and volatile.is_iterator(kind):
            # One that only lies in a container, as in `vars(self)`, is seldom advanced.
            self.read(value, volatile.position)
        if kind in values.SCALARS or value is UNKNOWN or id(value) in self.escaped:
            return
        if kind is tuple and values.SCALARS.issuperset(map(type, value)):
            return
        self.escaped[id(value)] = value
        inner: Any = ()
        if category_of(kind) in (Category.CONTAINER, Category.ARRAY):
            self.read(value, values.contents)
            inner = values.contents(value) if category_of(kind) is Category.CONTAINER else ()
        elif volatile.is_generator(kind):
            self.read(value, volatile.state)
        elif issubclass(kind, CancellationManager | Context):
            self.read(value, values.live_state)
        elif value is getattr or value is vars:
            self.loose_names.add(UNKNOWN)
        elif kind in values.METHODS:
            inner = () if is_followed(value) else (value.__self__,)
        elif kind is functools.partial and not is_followed(value):
            inner = value.func, value.args, value.keywords
        for each in inner:
            self.escape(each, is_inner=category_of(kind) is Category.CONTAINER)

    def expose(self, value: Any, *, runs_elsewhere: bool = False) -> None:
        """All of its attributes may be read, as by a copy. On a worker, its code runs too."""
        kind = type(value)
        key = -id(value) if runs_elsewhere else id(value)
        if kind in values.SCALARS or issubclass(kind, Handle) or key in self._exposed:
            return
        self._exposed.add(key)
        self.objects[id(value)] = value
        self.escape(value, is_inner=True)
        inner: list[Any] = []
        if category_of(kind) is Category.CONTAINER:
            inner = values.contents(value)
        elif kind is PyFunction:
            inner = [values.attribute(value, "__wrapped__")]
        elif kind is functools.partial:
            inner = [value.func, value.args, value.keywords]
        elif kind is types.MethodType:
            inner = [value.__func__, value.__self__]
        elif kind is types.FunctionType:
            inner = list(self._named_by(value)) if runs_elsewhere and is_followed(value) else []
        elif kind in (classmethod, staticmethod, property):
            inner = [value.fget if kind is property else value.__func__]
        elif not issubclass(kind, type) or is_users_class(value):
            inner = self._read_all_attributes(value, with_methods=runs_elsewhere)
        for each in inner:
            if type(each) is not types.ModuleType:
                self.expose(each, runs_elsewhere=runs_elsewhere)

    def finish(self) -> None:
        """Read each loose name from each object that escaped, until nothing more escapes."""
        for name in self.imported:
            self.escape(sys.modules.get(name))
        for function, arguments in self.cached_calls:
            if function.cache_info().currsize:
                self.escape(self.read(function, values.cached, arguments).before)
        done: set[int] = set()
        while left := [each for key, each in self.escaped.items() if key not in done]:
            done.update(map(id, left))
            for owner in filter(_is_users, left):
                for name in list(self.loose_names):
                    if name is UNKNOWN:
                        self.expose(owner)
                    elif name not in self.stored and values.attribute(owner, name) is not MISSING:
                        value = self.read(owner, values.attribute, name).before
                        if volatile.is_generator(type(value)) and id(value) not in self.escaped:
                            # It is too late to see whether its state has changed.
                            self.read(value, volatile.position)
                        self.escape(value)
        if self.has_unknown_next:
            for each in list(self.escaped.values()):
                self.escape(each)
        for each in self.objects.values():
            if issubclass(type(each), Generator):
                # It draws from this one only to check parameters.
                self.places.pop(id(vars(each).get("_local")), None)

    def _read_all_attributes(self, owner: Any, *, with_methods: bool) -> list[Any]:
        if not _is_users(owner):
            return []
        kind = owner if isinstance(owner, type) else type(owner)
        self.read(owner, values.attribute_names)
        names = [name for name in values.own_attributes(owner) if not str(name).startswith("__")]
        for base in filter(is_users_class, kind.__mro__):
            for name, found in base.__dict__.items():
                is_method = type(found) is types.FunctionType
                if not name.startswith(("__", "_abc_")) or (is_method and with_methods):
                    names.append(name)
        return [self.read(owner, values.attribute, name).before for name in names]

    def _named_by(self, function: types.FunctionType) -> Iterator[Any]:
        """All that a function could read, whichever way it goes."""
        code = function.__code__
        self.codes.add(code)
        steps = [step for each in nested_codes(code) for step in dis.get_instructions(each)]
        found: list[Any] = [function.__defaults__, function.__kwdefaults__]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            found.append(self.read_cell(code, name, values.referent(cell)).before)
        for step in steps:
            if step.opname == "LOAD_GLOBAL":
                found.append(self.read_global(function.__globals__, step.argval).before)
            elif step.opname == "IMPORT_NAME":
                found.append(sys.modules.get(step.argval))
        names = {name for each in nested_codes(code) for name in each.co_names}
        modules: set[int] = set()
        for each in found:
            if type(each) is types.ModuleType and _is_users(each) and id(each) not in modules:
                modules.add(id(each))
                for name in names & vars(each).keys():
                    found.append(self.read(each, values.attribute, name).before)
            yield each


def nested_codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from nested_codes(constant)


def _is_users(value: Any) -> bool:
    """Whether its attributes are the user's to set."""
    kind = type(value)
    if kind is types.ModuleType:
        return origin_of(vars(value)) is Origin.USER
    if issubclass(kind, type):
        return is_users_class(value)
    return is_users_class(kind) or values.is_namespace(kind)
