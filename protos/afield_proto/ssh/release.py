"""Tells one release of afield from another by its files, since many share a version number."""

import functools
import hashlib
import importlib.util
import os
from pathlib import Path

_PACKAGES = ("afield", "afield_core", "afield_proto", "afield_service")
_SUFFIXES = (".py", ".pyi", ".typed", ".proto", ".html", ".css", ".js")


def files() -> dict[str, bytes]:
    """Those of the afield that this Python would import, by their paths in a wheel."""
    found = {}
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        root = os.path.dirname(spec.origin) if spec and spec.origin else ""
        for folder, _, names in os.walk(root):
            inside = package + folder.removeprefix(root).replace(os.sep, "/")
            for name in names:
                if name.endswith(_SUFFIXES) and not name.startswith("."):
                    found[f"{inside}/{name}"] = Path(folder, name).read_bytes()
    return dict(sorted(found.items()))


@functools.cache
def digest() -> str:
    whole = hashlib.sha256()
    for path, content in files().items():
        whole.update(f"{path} {len(content)}\n".encode() + content)
    return whole.hexdigest()[:16]
