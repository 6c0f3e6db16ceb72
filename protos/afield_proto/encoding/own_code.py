"""What a client and a worker agree on to send a user's own Python modules and functions."""

import functools
import importlib.machinery
import os
import socket
import sys
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

# Each end runs its own copy of these, also where that is an editable install.
_NEVER_OWN = {"afield", "afield_core", "afield_proto", "afield_service", "cloudpickle", "numpy"}
_SCRIPTS = {"__main__", "__mp_main__"}
# Asking for it may import a module, which an import hook that asks for it could not survive.
_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
# Where Windows keeps the library's compiled modules.
_DLLS = Path(sys.base_exec_prefix, "DLLs").resolve()
_SITES = {"site-packages", "dist-packages"}
# The other end may run another system.
_EXTENSIONS = (*importlib.machinery.EXTENSION_SUFFIXES, ".pyd")

# A persistent id in a call's pickle is a tuple that starts with one of these.
TENSOR, RESOURCE, FUNCTION, BUFFER, CODE, DATA = range(6)
# So many random generators of a program go on, from call to call, where they left off.
GENERATORS_KEPT = 256
# The way from a module to an object that it holds: each step is an "attribute" or an "item".
Steps: TypeAlias = tuple[tuple[str, Any], ...]


class Source(NamedTuple):
    """A module's file, folders and content.

    A namespace package has no file, and only a package has folders.
    """

    file: str | None
    folders: tuple[str, ...] | None
    content: bytes | None

    @property
    def is_compiled(self) -> bool:
        return bool(self.file and self.file.endswith(_EXTENSIONS))


class Folder(NamedTuple):
    """A process's working folder, with an identity that another process can check."""

    boot: str
    mounts: str
    # Its device and inode.
    identity: tuple[int, int]
    # None once it has been deleted.
    path: str | None

    @classmethod
    def on_worker(cls, path: str) -> "Folder":
        """For a client whose own folder means nothing there."""
        return cls("", "", (0, 0), path)

    @classmethod
    def current(cls) -> "Folder":
        try:
            return cls(*this_host(), identity_of(os.curdir), os.getcwd())
        except OSError:
            return cls(*this_host(), (0, 0), None)


def resolve(value: Any, path: Steps) -> Any:
    for kind, key in path:
        value = getattr(value, key) if kind == "attribute" else value[key]
    return value


def identity_of(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


@functools.cache
def this_host() -> tuple[str, str]:
    """The running kernel, and this process's view of its files. An address would prove neither."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/mnt")
    except OSError:
        return socket.gethostname(), ""


def read_source(file: str | None, folders: tuple[str, ...] | None) -> Source:
    try:
        with open(file or "", "rb") as opened:
            return Source(file, folders, opened.read())
    except OSError:
        return Source(file, folders, None)


def source_of(spec: importlib.machinery.ModuleSpec | None) -> Source | None:
    """That of a module which is yet to be loaded, if it is the user's own, in plain files."""
    if spec is None:
        return None
    file = spec.origin if spec.has_location else None
    folders = tuple(spec.submodule_search_locations or ()) or None
    if not is_own(file, folders) or (file and not file.endswith((".py", *_EXTENSIONS))):
        return None
    source = read_source(file, folders)
    return None if file and source.content is None else source


def is_own(file: str | None, folders: tuple[str, ...] | None) -> bool:
    places = (file,) if file else folders or ()
    return bool(places) and not any(map(is_installed, places))


def may_be_own(name: str) -> bool:
    top = name.partition(".")[0]
    return top not in _NEVER_OWN and top not in _SCRIPTS and top not in sys.builtin_module_names


@functools.lru_cache(4096)
def is_installed(path: str) -> bool:
    """Whether a file or a folder is Python's own, or was put there by an installer."""
    place = Path(os.path.abspath(path))
    if _SITES.intersection(place.parts) or any(
        map(place.resolve().is_relative_to, (_LIBRARY, _DLLS))
    ):
        return True
    return any(place.relative_to(root).as_posix() in _recorded(root) for root in place.parents)


@functools.lru_cache(256)
def _recorded(root: Path) -> set[str]:
    """The files that `pip install --target` has put in a folder."""
    try:
        records = [x.read_text("utf-8", "replace") for x in root.glob("*.dist-info/RECORD")]
    except OSError:
        return set()
    return {line.partition(",")[0] for record in records for line in record.splitlines()}
