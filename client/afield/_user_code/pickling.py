"""Pickles a user's function as it is now, with what it uses of the user's own modules.

cloudpickle would name such a module, and a worker would import the file, if it had one, and see
nothing that the program has changed since. Here a module is an empty one on the worker, into which
each call binds the current values of the names that its code mentions.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import functools
import io
import mmap
import sys
import threading
import weakref
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from afield._runtime.device import Device
from afield._user_code import dependencies, portability

# Code that mentions one of these can use a name that it does not mention.
_ANY_GLOBAL = {"globals", "eval", "exec"}
_ANY_ATTRIBUTE = {"getattr", "hasattr", "vars", "dir", "__dict__", "getmembers", "attrgetter", "*"}
_ANY_ATTRIBUTE |= _ANY_GLOBAL
_OF_THE_IMPORT = {"__builtins__", "__cached__", "__loader__", "__path__", "__spec__"}
_OF_A_SCRIPT = ("__name__", "__package__", "__file__")
_OF_A_FUNCTION = (
    *("__name__", "__qualname__", "__module__", "__doc__", "__annotations__"),
    *("__defaults__", "__kwdefaults__", "__dict__"),
)
_PLAIN_CLASS_MAKERS = {"builtins", "abc", "enum", "typing"}
_METHODS = (FunctionType, classmethod, staticmethod, property)
_DATA = (bool, int, float, complex, str, bytes, tuple, list, dict, set, type(None))
_MAPPED_BYTES = 2**26
CACHED = type(functools.cache(len))
# cloudpickle's list of the modules to pickle by value is the whole process's.
_by_value = threading.RLock()


@dataclass(frozen=True)
class ResourceName:
    """Identifies one instance of a resource. In a pickle it stands for the object itself."""

    name: str
    container: str | None
    device: Device
    _instance: int = field(repr=False)


class WorkerFunction:
    """A placeholder that unpickles as the function of this name in the worker's unpickler.

    The worker lists those functions in `unpickling.FUNCTIONS`.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *_: Any) -> None:
        raise NotImplementedError("only a worker takes this step")


class WorkerCall:
    """A placeholder that unpickles as the result of a `WorkerFunction` for these arguments."""

    def __init__(self, name: str, *arguments: Any) -> None:
        self.name, self.reduced = name, (WorkerFunction(name), arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduced


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the user's own functions, classes and modules by value."""

    def __init__(self, file: io.BytesIO, stand_ins: dict[int, WorkerCall]) -> None:
        super().__init__(file, protocol=5)
        self.sources = dependencies.ModuleSources()
        # The loaded modules that it has met.
        self.modules: dict[str, ModuleType] = {}
        self.names = {"__getattr__"}
        self.stand_ins = stand_ins
        # The modules that code can get hold of, and not only their functions.
        self.imported: set[str] = set()
        self._bound: set[tuple[int, str]] = set()
        # By module: the functions and classes that a pickle on the worker may look for there.
        self._defined: dict[str, set[str]] = {}
        self._namespaces: dict[int, WorkerCall] = {}
        self._cells: dict[int, WorkerCall] = {}

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.stand_ins:
            return self.stand_ins[id(value)].reduced
        if portable := portability.reduce(value):
            return portable
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, ModuleType):
            name = value.__name__
            if dependencies.own_module(name) is not value:
                return NotImplemented
            self._import(name)
            return WorkerFunction("module"), (name,)
        if issubclass(type(value), type):
            return self._class(value)
        return self._object(value)

    def _object(self, value: Any) -> Any:
        module = getattr(type(value), "__module__", None)
        refuse_library(value)
        if type(value) is np.memmap and self._is_left_in_its_file(value):
            order = "F" if value.flags.fnc else "C"
            mode = "r+" if value.flags.writeable else "r"
            layout = value.dtype, mode, value.offset, value.shape, order
            return WorkerFunction("map"), (value.filename, *layout)
        if type(value) is CACHED and not is_importable(value):
            return WorkerFunction("cached"), (value.__wrapped__, value.cache_parameters())
        if type(value) is functools.cached_property:
            return type(value), (value.func,), {"attrname": value.attrname}
        if type(value) is weakref.WeakKeyDictionary:
            # `functools.singledispatch` has one.
            return type(value), (), None, None, iter(list(value.items()))
        if callable(value) or module == "typing":
            # It may be pickled by its name, as a compiled function or a NewType is.
            self._meet(getattr(value, "__module__", None))
        is_delegating = hasattr(type(value), "__getattr__")
        if (
            is_delegating
            and not hasattr(type(value), "__setstate__")
            and dependencies.own_module(module)
        ):
            # pickle would ask the empty object for `__setstate__`, which often recurses for ever.
            reduced = value.__reduce_ex__(5)
            if isinstance(reduced, tuple) and len(reduced) == 5 and type(reduced[2]) is dict:
                return *reduced, WorkerFunction("attributes")
        return NotImplemented

    def _is_left_in_its_file(self, array: np.memmap[Any, Any]) -> bool:
        """One that a module has mapped, to write to or because it is large."""
        return (
            isinstance(array.base, mmap.mmap)
            and array.filename is not None
            and array.mode != "c"
            and (array.flags.writeable or array.nbytes > _MAPPED_BYTES)
            and any(x is array for module in self.modules.values() for x in vars(module).values())
        )

    def bindings(self) -> list[tuple[WorkerCall, str, Any]]:
        """The attributes of modules that the code so far could use, and has not been given."""
        takes_all = not self.names.isdisjoint(_ANY_ATTRIBUTE)
        found = []
        for name, module in list(self.modules.items()):
            wanted = self._defined.get(name, set())
            if name in self.imported:
                wanted = set(vars(module)) if takes_all else wanted | self.names
            found += self._bind(module, wanted)
        return found

    def import_any_of(self, texts: set[str]) -> None:
        """For code that imports by a name which it is given, or which it puts together."""
        if dependencies.imports_by_name(self.names):
            for name in list(sys.modules):
                last = name.rpartition(".")[2]
                if any(each in texts or each in self.names for each in (name, last)):
                    self._import(name)

    def _bind(self, module: ModuleType, names: set[str] | frozenset[str]) -> list[Any]:
        namespace, found = vars(module), []
        for name in sorted(namespace.keys() & names - _OF_THE_IMPORT):
            stand_in = self.stand_ins.get(id(namespace[name]))
            if stand_in and stand_in.name == "reimported":
                # The worker runs the module's file only if this is really asked for.
                continue
            if (id(namespace), name) not in self._bound:
                self._bound.add((id(namespace), name))
                found.append((self._namespace(namespace), name, namespace[name]))
        return found

    def _meet(self, name: Any) -> ModuleType | None:
        if name not in self.modules and (module := dependencies.own_module(name)):
            self.sources.add(name)
            if not dependencies.is_compiled(module):
                self.modules[name] = module
            self._meet(name.rpartition(".")[0])
        return self.modules.get(name)

    def _import(self, name: str) -> None:
        if name in self.imported:
            return
        self.imported.add(name)
        self.sources.add(name)
        if not self._meet(name) and (source := self.sources.found.get(name)):
            # The worker runs its file, on the current values of the modules that are loaded here.
            self._note(dependencies.compiled(source), dependencies.package_of(name, source))

    def _note(self, code: CodeType, package: str | None) -> None:
        self.names |= dependencies.used_names(code).names
        for name in dependencies.imported(code, package):
            self._import(name)

    def _note_definition(self, value: Any) -> None:
        if _named(value) is value and self._meet(value.__module__):
            name = value.__qualname__.partition(".")[0]
            self._defined.setdefault(value.__module__, set()).add(name)

    def _namespace(self, namespace: dict[str, Any]) -> WorkerCall:
        if id(namespace) not in self._namespaces:
            if _is_a_modules(namespace):
                self._meet(namespace["__name__"])
                made = WorkerCall("namespace", namespace["__name__"])
            else:
                made = WorkerCall(
                    "script", {k: namespace[k] for k in _OF_A_SCRIPT if k in namespace}
                )
            self._namespaces[id(namespace)] = made
        return self._namespaces[id(namespace)]

    def _function(self, function: FunctionType) -> Any:
        if is_importable(function):
            return NotImplemented
        self._note_definition(function)
        # Functions that share a cell go on sharing it. It is filled later, since it may hold them.
        closure = function.__closure__ or ()
        cells = [self._cells.setdefault(id(cell), WorkerCall("cell")) for cell in closure]
        made = function.__code__, self._namespace(function.__globals__), tuple(cells)
        attributes = {name: getattr(function, name) for name in _OF_A_FUNCTION}
        contents = cell_contents(closure)
        state = self._uses(function, [*contents.values()]), contents, attributes
        return WorkerFunction("function"), made, state, None, None, WorkerFunction("fill")

    def _uses(self, function: FunctionType, enclosed: list[Any]) -> tuple[list[Any], list[str]]:
        """Its bindings, and the submodules of installed packages that it takes for granted."""
        namespace, uses = function.__globals__, dependencies.used_names(function.__code__)
        if not is_users(namespace):
            # A library's wrapper of a user's function. The worker has its globals.
            return [], []
        self._note(function.__code__, namespace.get("__package__"))
        names = [name for name in uses.globals if name in namespace]
        if not _ANY_GLOBAL.isdisjoint(uses.globals):
            names += [name for name in namespace if name in uses.names]
            if _is_a_modules(namespace):
                self._import(namespace["__name__"])
        place = self._namespace(namespace)
        bindings = [(place, name, namespace[name]) for name in names]
        self._bound.update((id(namespace), name) for name in names)
        submodules = []
        modules = [x for x in (*enclosed, *map(namespace.get, names)) if isinstance(x, ModuleType)]
        for module in modules:
            if dependencies.own_module(module.__name__) is module and self._meet(module.__name__):
                # Now, since unpickling an object may call this function.
                bindings += self._bind(module, uses.names)
            for name in sorted(uses.names):
                inner = sys.modules.get(full := f"{module.__name__}.{name}")
                if isinstance(inner, ModuleType) and inner not in modules:
                    modules.append(inner)
                    submodules += [] if dependencies.own_module(full) else [full]
        return bindings, submodules

    def _class(self, cls: type) -> Any:
        module = self._meet(cls.__module__)
        if module is None or _named(cls) is not cls:
            return super().reducer_override(cls)
        self._note_definition(cls)
        if _is_made_by_its_statement(cls) and self.sources.found[cls.__module__].content:
            path = tuple(("attribute", name) for name in cls.__qualname__.split("."))
            members = {
                index: _members(base)
                for index, base in enumerate(cls.__mro__)
                if self._meet(base.__module__)
            }
            return (
                WorkerFunction("imported"),
                (cls.__module__, path),
                members,
                None,
                None,
                WorkerFunction("refresh"),
            )
        with _by_value:
            if cls.__module__ in cloudpickle.list_registry_pickle_by_value():
                return super().reducer_override(cls)
            cloudpickle.register_pickle_by_value(module)
            try:
                return super().reducer_override(cls)
            finally:
                cloudpickle.unregister_pickle_by_value(module)


def refuse_library(value: Any) -> None:
    """cloudpickle takes one, and gives a pickle that cannot be loaded."""
    if isinstance(value, ctypes.CDLL):
        raise TypeError("cannot pickle a ctypes library. Load it inside the function.")


def cell_contents(closure: tuple[CellType, ...]) -> dict[int, Any]:
    """By position, without the empty ones."""
    contents = {}
    for index, cell in enumerate(closure):
        with contextlib.suppress(ValueError):
            contents[index] = cell.cell_contents
    return contents


def is_users(namespace: dict[str, Any]) -> bool:
    """Whether these globals are a script's or an own module's, and not an installed module's."""
    return not _is_a_modules(namespace) or bool(dependencies.own_module(namespace["__name__"]))


def _is_a_modules(namespace: dict[str, Any]) -> bool:
    name = namespace.get("__name__", "")
    is_script = name in ("__main__", "__mp_main__")
    return not is_script and getattr(sys.modules.get(name), "__dict__", None) is namespace


def _named(value: Any) -> Any:
    """What its module has under its name."""
    found: Any = sys.modules.get(getattr(value, "__module__", ""))
    for name in getattr(value, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found


def is_importable(value: Any) -> bool:
    module = sys.modules.get(getattr(value, "__module__", ""))
    return module is not None and not is_users(vars(module)) and _named(value) is value


def _is_made_by_its_statement(cls: type) -> bool:
    """Whether code runs as the class is made, which would go wrong on cloudpickle's empty one."""
    makers = [type(cls), *(x for x in cls.__mro__[1:] if "__init_subclass__" in vars(x))]
    if issubclass(cls, enum.Enum) and {"__init__", "__new_member__"} & vars(cls).keys():
        return True
    return any(maker.__module__ not in _PLAIN_CLASS_MAKERS for maker in makers)


def _members(cls: type) -> dict[str, Any]:
    """Those that a program may have changed, as far as can be told from what made the class."""
    return {
        name: value
        for name, value in vars(cls).items()
        if (isinstance(value, FunctionType) and name != "__new__")
        or (not name.startswith("_") and (type(value) in _DATA or isinstance(value, _METHODS)))
    }
