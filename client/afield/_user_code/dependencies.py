"""Finds what a piece of code depends on: its globals, its imports, and the user's own modules."""

import contextlib
import dis
import functools
import importlib.machinery
import importlib.util
import itertools
import sys
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from afield_proto.encoding import own_code
from afield_proto.encoding.own_code import Source

_GLOBAL_OPS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}
_LONGEST_NAME = 200


class UsedNames(NamedTuple):
    """The names that a code object mentions, with those of the code that is nested in it."""

    globals: tuple[str, ...]
    # All that could name an attribute or a module, its short strings too.
    names: frozenset[str]


@functools.lru_cache(4096)
def used_names(code: CodeType) -> UsedNames:
    names = {*code.co_names, *_texts(code.co_consts)}
    variables = [each.argval for each in dis.get_instructions(code) if each.opname in _GLOBAL_OPS]
    for inner in map(used_names, _nested(code)):
        variables += inner.globals
        names |= inner.names
    return UsedNames(tuple(dict.fromkeys(variables)), frozenset(names))


@functools.lru_cache(4096)
def _imports_of(code: CodeType) -> tuple[str, ...]:
    """Modules, and what may be submodules. Leading dots make one relative."""
    found = [*_texts(code.co_consts)] if imports_by_name(code.co_names) else []
    # Disassembling is slow, and most functions import nothing.
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:
        steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                module = "." * level.argval + step.argval
                prefix = f"{module}." if step.argval else module
                found += [module, *(prefix + member for member in members.argval or ())]
    return tuple(dict.fromkeys(itertools.chain(found, *map(_imports_of, _nested(code)))))


def _nested(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _texts(constants: Iterable[Any]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str) and len(constant) <= _LONGEST_NAME:
            yield constant
        elif isinstance(constant, tuple):
            yield from _texts(constant)


def imports_by_name(names: Collection[str]) -> bool:
    return "import_module" in names or "__import__" in names


@functools.lru_cache(1024)
def compiled(source: Source) -> CodeType:
    """Empty for what is no Python. A worker that imports it will say why."""
    with contextlib.suppress(SyntaxError, ValueError):
        if not source.is_compiled:
            return compile(source.content or "", source.file or "", "exec", dont_inherit=True)
    return compile("", "", "exec")


def package_of(name: str, source: Source) -> str:
    return name if source.folders is not None else name.rpartition(".")[0]


def imported(code: CodeType, package: str | None) -> Iterator[str]:
    """The full names of what it may import, each after its parents."""
    for given in _imports_of(code):
        try:
            parts = importlib.util.resolve_name(given, package).split(".")
        except ImportError:
            continue
        if all(part.isidentifier() for part in parts):
            yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def own_module(name: object) -> ModuleType | None:
    """The loaded module of that name, unless it belongs to Python or to an installed package."""
    if not (isinstance(name, str) and own_code.may_be_own(name)):
        return None
    if (module := _loaded(name)) is None:
        return None
    by_value = cloudpickle.list_registry_pickle_by_value()
    if by_value and any(f"{name}.".startswith(f"{each}.") for each in by_value):
        return module
    parent = name.rpartition(".")[0]
    # An installed package may make up modules, with made-up files.
    if (package := _loaded(parent)) and _location(package)[0] and not own_module(parent):
        return None
    if any(location := _location(module)):
        return module if own_code.is_own(*location) else None
    is_made_up = own_module(parent) if parent else not _namespace(module).get("__spec__")
    return module if is_made_up else None


def _loaded(name: str) -> ModuleType | None:
    # Other things are put there too, and some of them pass `isinstance`.
    module = sys.modules.get(name)
    return module if issubclass(type(module), ModuleType) else None


def _namespace(module: ModuleType) -> dict[str, Any]:
    # Any other way would run a module that `LazyLoader` has put off.
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace


def _location(module: ModuleType) -> tuple[str | None, tuple[str, ...] | None]:
    namespace = _namespace(module)
    file, folders = namespace.get("__file__"), None
    # A namespace package works its folders out from its parent, which may have been removed.
    with contextlib.suppress(KeyError, TypeError, AttributeError):
        folders = tuple(map(str, namespace["__path__"]))
    return str(file) if file else None, folders


def is_compiled(module: ModuleType) -> bool:
    return Source(*_location(module), None).is_compiled


class ModuleSources:
    """Collects the present source of the user's own modules that some code could import."""

    def __init__(self) -> None:
        self.found: dict[str, Source] = {}
        self._tried: set[str] = set()

    def add(self, name: str) -> None:
        waiting = [name]
        while waiting:
            if (name := waiting.pop()) in self._tried or not name:
                continue
            self._tried.add(name)
            if source := self._find(name):
                self.found[name] = source
                waiting += [*imported(compiled(source), package_of(name, source))][::-1]
                waiting.append(name.rpartition(".")[0])

    def _find(self, name: str) -> Source | None:
        """It imports nothing: a module may be meant for the worker alone."""
        if name in sys.modules:
            module = own_module(name)
            return own_code.read_source(*_location(module)) if module else None
        parent, folders = name.rpartition(".")[0], None
        if parent and not (parent in self.found and (folders := self.found[parent].folders)):
            return None
        if not own_code.may_be_own(name):
            return None
        if folders:
            # By its last part, or a namespace package would look for its parent in sys.modules.
            spec = importlib.machinery.PathFinder.find_spec(name.rpartition(".")[2], folders)
        else:
            spec = importlib.util.find_spec(name)
        return own_code.source_of(spec)
