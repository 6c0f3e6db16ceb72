"""The user's own modules inside a helper process, kept apart for each program that calls it."""

import contextlib
import hashlib
import importlib.abc
import importlib.machinery
import os
import sys
import tempfile
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from afield_proto.encoding import own_code
from afield_proto.encoding.own_code import Source

_PROGRAMS_KEPT = 4


class _Mirror(ModuleType):
    """A stand-in for a module that the client has loaded, with the values that calls have bound."""

    def __getattr__(self, name: str) -> Any:
        # The client could not tell that this would be needed, so the file has to give it.
        if _current and _current.modules.get(self.__name__) is self:
            names = _current.names.get(self.__name__, frozenset())
            is_star = name == "__all__" and any(x[0] != "_" for x in names - vars(self).keys())
            if name in names or is_star:
                _current.run(self.__name__)
        return ModuleType.__getattribute__(self, name)


class Program(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """One context's modules, and the importer that serves them."""

    def __init__(self) -> None:
        self.modules: dict[str, ModuleType] = {}
        # What each mirrored module has on the client.
        self.names: dict[str, frozenset[str]] = {}
        # By number: the client's pickle of a random generator, and what its calls have made of it.
        self.generators: dict[int, tuple[bytes, Any]] = {}
        self._sources: dict[str, Source] = {}
        # Those that the client did not send, and that were found among this host's files.
        self._found_here: set[str] = set()
        # What a mirrored module's file has made, if it had to be run.
        self._made: dict[str, dict[str, Any]] = {}
        self._displaced: dict[str, ModuleType] = {}

    def update(self, sources: dict[str, Source], names: dict[str, Sequence[str] | None]) -> None:
        """`names` has None for a module that the call imports and the client has not loaded."""
        now = {name: own_code.read_source(*self._sources[name][:2]) for name in self._found_here}
        is_edited = any(self._sources.get(name, x) != x for name, x in (now | sources).items())
        known = names.keys() & self.modules.keys()
        if is_edited or any((name in self.names) == (names[name] is None) for name in known):
            # Any module may hold something of the changed one.
            self.leave()
            for table in (self.modules, self.names, self._sources, self._found_here, self._made):
                table.clear()
        self._found_here -= sources.keys()
        self._sources |= sources
        for name in sources.keys() - self.modules.keys():
            self._displace(name)
        for name, held in sorted(names.items()):
            if held is not None:
                self._mirror(name, frozenset(held))

    def enter(self) -> None:
        for name in self._sources:
            self._displace(name)
        sys.modules.update(self.modules)

    def leave(self) -> None:
        for name in self._sources:
            if (module := sys.modules.pop(name, None)) is not None:
                self.modules[name] = module
        sys.modules.update(self._displaced)
        self._displaced.clear()

    def _displace(self, name: str) -> None:
        if name in sys.modules:
            self._displaced.setdefault(name, sys.modules.pop(name))

    def _mirror(self, name: str, names: frozenset[str]) -> None:
        if name not in self.names:
            module = self.modules[name] = sys.modules[name] = _Mirror(name)
            spec = module.__spec__ = self._spec(name)
            module.__package__, module.__loader__ = spec.parent, self
            if spec.origin:
                module.__file__ = spec.origin
            if spec.submodule_search_locations is not None:
                module.__path__ = spec.submodule_search_locations
            parent, _, last = name.rpartition(".")
            if parent in self.names:
                vars(self.modules[parent]).setdefault(last, module)
        self.names[name] = names
        namespace = vars(self.modules[name])
        for key in namespace.keys() - names:
            # The client has deleted it, or an earlier call made it.
            if not key.startswith("__") and f"{name}.{key}" not in sys.modules:
                del namespace[key]

    def run(self, name: str) -> dict[str, Any]:
        """What a mirrored module's file makes. It runs once, and the client's values win."""
        namespace = vars(self.modules[name])
        if name not in self._made:
            bound, self._made[name] = dict(namespace), namespace
            try:
                self.exec_module(self.modules[name])
                self._made[name] = dict(namespace)
            except BaseException:
                del self._made[name]
                raise
            finally:
                namespace.update(bound)
        for key, value in list(self._made[name].items()):
            namespace.setdefault(key, value)
        return self._made[name]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._sources:
            if not own_code.may_be_own(name):
                return None
            source = own_code.source_of(importlib.machinery.PathFinder.find_spec(name, path))
            if source is None:
                return None
            self._sources[name] = source
            self._found_here.add(name)
        return self._spec(name)

    def _spec(self, name: str) -> ModuleSpec:
        source = self._sources[name]
        spec = ModuleSpec(name, self, origin=source.file)
        spec.has_location = source.file is not None
        if source.folders is not None:
            spec.submodule_search_locations = list(source.folders)
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        source = self._sources[spec.name]
        return _load_extension(spec.name, source) if source.is_compiled else None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__spec__.name if module.__spec__ else module.__name__
        source = self._sources[name]
        if source.is_compiled:
            importlib.machinery.ExtensionFileLoader(name, source.file or "").exec_module(module)
        elif source.content is not None:
            exec(compile(source.content, source.file or "", "exec"), vars(module))
        elif source.file:
            raise ImportError(f"the client cannot read {source.file}, the file of {name}")
        if source.file or source.folders:
            self.modules.setdefault(name, module)

    def get_resource_reader(self, name: str) -> Any:
        """For `importlib.resources`, where this host has the package's folder."""
        file = self._sources[name].file or ""
        return importlib.machinery.SourceFileLoader(name, file).get_resource_reader(name)

    def get_data(self, path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read()


# By path: a digest of what was loaded from it. The system never loads one path twice.
_loaded: dict[str, bytes] = {}


def _load_extension(name: str, source: Source) -> ModuleType:
    """From its own place if that has it, since it may need the libraries beside it."""
    path, content = source.file or "", source.content or b""
    digest = hashlib.sha256(content).digest()
    with contextlib.ExitStack() as stack:
        is_there = own_code.read_source(path, None).content == content
        if not is_there or _loaded.setdefault(path, digest) != digest:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="afield-"))
            path = os.path.join(folder, os.path.basename(path))
            with open(path, "wb") as file:
                file.write(content)
        loader = importlib.machinery.ExtensionFileLoader(name, path)
        return loader.create_module(ModuleSpec(name, loader, origin=path))


_programs: dict[int, Program] = {}
_current: Program | None = None


def enter(number: int) -> Program:
    """Make `import` give this program's modules, and no other's."""
    global _current
    program = _programs[number] = _programs.pop(number) if number in _programs else Program()
    if program is not _current:
        if _current:
            _current.leave()
            with contextlib.suppress(ValueError):
                sys.meta_path.remove(_current)
        # After the finders of built-in and frozen modules.
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), program)
        program.enter()
        _current = program
    if len(_programs) > _PROGRAMS_KEPT:
        del _programs[next(iter(_programs))]
    return program


def unbind(value: object) -> None:
    """So that no module keeps a deleted resource alive."""
    for program in _programs.values():
        for name in program.names:
            namespace = vars(program.modules[name])
            for key in [key for key, each in namespace.items() if each is value]:
                if not key.startswith("__"):
                    del namespace[key]
