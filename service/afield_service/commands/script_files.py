"""Packs a script with the user's own modules beside it."""

import ast
import io
import os
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from afield_core.failure import printable
from afield_core.units import format_size
from afield_proto import limits
from afield_service.config.settings import SettingsError

# Of files and folders that are looked at, so that a script in a huge tree is refused quickly.
_MOST_ENTRIES = 200_000
_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")


class _IgnoreRules:
    """The .gitignore files that bear on a script's folder, from the top of its repository down."""

    def __init__(self, script: Path) -> None:
        from pathspec import GitIgnoreSpec

        self._parse = GitIgnoreSpec.from_lines
        self._by_folder: dict[Path, GitIgnoreSpec] = {}
        top = next((x for x in script.parents if (x / ".git").exists()), script.parent)
        for folder in reversed(script.parents):
            if folder.is_relative_to(top):
                self.read(folder)
                # A script in an ignored folder, such as scratch/, still needs its modules.
                if folder != script.parent and self.ignores(script.parent, is_folder=True):
                    del self._by_folder[folder]

    def read(self, folder: Path) -> None:
        paths = [folder / ".git/info/exclude", folder / ".gitignore"]
        texts = [path.read_text("utf-8-sig", "replace") for path in paths if path.is_file()]
        if texts:
            self._by_folder[folder] = self._parse("\n".join(texts).splitlines())

    def ignores(self, path: Path, *, is_folder: bool = False) -> bool:
        """The nearest rule decides."""
        for folder in path.parents:
            if rules := self._by_folder.get(folder):
                inside = path.relative_to(folder).as_posix() + "/" * is_folder
                if (verdict := rules.check_file(inside).include) is not None:
                    return verdict
        return False


class _Bundle:
    """The files that go with one script, by their paths from its folder."""

    def __init__(self, script: Path) -> None:
        self._script, self._rules = script, _IgnoreRules(script)
        self.files: dict[str, bytes] = {}
        self.ignored: set[str] = set()
        # By the module or folder beside the script: what its files import.
        self._imports: defaultdict[str, set[str]] = defaultdict(set)
        self._entries = self._bytes = 0

    def gather(self) -> None:
        """Each module and package beside it, and each other folder that one of them imports."""
        self._add(self._script)
        modules, folders = self._list(self._script.parent)
        for module in modules:
            self._add(module)
        while True:
            imported = set[str]().union(*self._imports.values())
            if not (wanted := [x for x in folders if x.name in imported or _has(x, "__init__.py")]):
                return
            folders = [folder for folder in folders if folder not in wanted]
            for folder in wanted:
                for module in self._walk(folder, frozenset()):
                    self._add(module)

    def missed(self) -> list[str]:
        """What is ignored, although the script imports it, or one of its modules does."""
        needed, found = set[str](), {self._script.name.removesuffix(".py")}
        while found:
            needed |= found
            found = set[str]().union(*(self._imports[name] for name in found)) - needed
        return sorted(x for x in self.ignored if x.removesuffix(".py") in needed)

    def _walk(self, folder: Path, above: frozenset[Path]) -> Iterator[Path]:
        if (real := folder.resolve()) not in above:
            self._rules.read(folder)
            modules, folders = self._list(folder)
            yield from modules
            for each in folders:
                yield from self._walk(each, above | {real})

    def _list(self, folder: Path) -> tuple[list[Path], list[Path]]:
        modules: list[Path] = []
        folders: list[Path] = []
        with os.scandir(folder) as entries:
            for entry in entries:
                self._entries += 1
                if self._entries > _MOST_ENTRIES:
                    raise self._too_much(f"more than {_MOST_ENTRIES:,} files to look through")
                is_folder, path = entry.is_dir(), Path(entry.path)
                if is_folder:
                    is_code = entry.name.isidentifier() and entry.name != "__pycache__"
                    is_code = is_code and not any(_has(path, x) for x in _ENVIRONMENTS)
                else:
                    is_code = (
                        entry.name.endswith(".py") and entry.name[0] != "." and entry.is_file()
                    )
                if is_code and self._rules.ignores(path, is_folder=is_folder):
                    self.ignored.add(path.relative_to(self._script.parent).as_posix())
                elif is_code:
                    (folders if is_folder else modules).append(path)
        return sorted(modules), sorted(folders)

    def _add(self, path: Path) -> None:
        if (name := printable(path.relative_to(self._script.parent).as_posix())) in self.files:
            return
        self._bytes += path.stat().st_size
        if self._bytes > limits.SCRIPT_BYTES:
            limit = format_size(limits.SCRIPT_BYTES)
            raise self._too_much(f"more than the limit of {limit} of code, once {name} is counted")
        self.files[name] = source = path.read_bytes()
        self._imports[name.partition("/")[0].removesuffix(".py")] |= _imported_by(source)

    def _too_much(self, what: str) -> SettingsError:
        return SettingsError(
            f"{self._script.name} and the modules beside it are {what}. Move it to a folder of its "
            "own, or list what it does not need in a .gitignore file."
        )


def _has(folder: Path, name: str) -> bool:
    return os.path.exists(folder / name)


def _imported_by(source: bytes) -> set[str]:
    """The first part of each name. Python itself reports a mistake, if the file is ever run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes = list(ast.walk(ast.parse(source)))
    except (RecursionError, SyntaxError, ValueError):
        return set()
    names = [x.name for node in nodes if isinstance(node, ast.Import) for x in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    if b"sys.path" in source:
        # As in `sys.path.insert(0, here / "src")`.
        texts = (node.value for node in nodes if isinstance(node, ast.Constant))
        names += [re.sub(r"^\.?/|/.*", "", text) for text in texts if isinstance(text, str)]
    return {name.partition(".")[0] for name in names}


def pack(script: Path, say: Callable[[str], None]) -> tuple[str, bytes]:
    """The script's name, and a ZIP archive."""
    if script.suffix == ".ipynb" or script.is_dir():
        raise SettingsError(
            f"{script} is not a script. Name a file of Python, such as simulate.py."
        )
    try:
        # As in Python, a link's modules are those beside the file that it leads to.
        bundle = _Bundle(real := script.resolve(strict=True))
        bundle.gather()
    except OSError as error:
        raise SettingsError(f"cannot read {error.filename or script}: {error.strerror}") from None
    for name in bundle.missed():
        say(f"{name} is imported, but is not sent, since Git ignores it.")
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, source in bundle.files.items():
            archive.writestr(name, source)
    return printable(real.name), packed.getvalue()
