"""Parses `--data-root`, and checks that a path or a URL lies under one of a worker's roots."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

ANYWHERE = "*"
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
# Servers differ in how they read these, so any of them might lead out of a prefix.
_AMBIGUOUS = re.compile(r"/\.\.|[\\?#\x00-\x1f\x7f]|::")
_MOST_DECODINGS = 4


def is_url(location: str) -> bool:
    return bool(_SCHEME.match(location))


def normal(text: str) -> str:
    """A path without `file://`, or a URL with its scheme in lower case."""
    scheme = _SCHEME.match(text)
    if scheme is None:
        return text
    rest = text[scheme.end() :]
    return rest if scheme[1].lower() == "file" else scheme[0].lower() + rest


def parse(text: str) -> str:
    root = normal(text.strip())
    if root == ANYWHERE:
        return root
    if is_url(root):
        host = urlsplit(root).netloc
        if not host or "@" in host or _is_ambiguous(root):
            raise ValueError("a URL names a bucket or a host, and has no login, query or '..'")
        return root.rstrip("/") + "/"
    if not (root and os.path.isdir(os.path.expanduser(root))):
        raise ValueError(f"{text!r} is neither a folder nor a URL such as s3://bucket/prefix")
    return os.path.realpath(os.path.expanduser(root))


def locate(given: str, roots: Sequence[str], client_folder: str) -> str:
    """The URL, or the path with no link in it, that `given` means. It raises if that is barred."""
    location = normal(given)
    if not roots:
        raise PermissionError(
            "this worker reads no files. Start it with --data-root FOLDER or --data-root URL."
        )
    if not is_url(location):
        if ANYWHERE in roots:
            location = os.path.join(client_folder, os.path.expanduser(location))
        else:
            location = os.path.join(roots[0], location)
    if not is_url(location):
        location = os.path.realpath(location)
    if not any(_is_under(location, root) for root in roots):
        raise PermissionError(
            f"{given!r:.300} is not under this worker's data roots ({', '.join(roots)}). "
            "Move the file, or give the worker another --data-root."
        )
    return location


def _is_under(location: str, root: str) -> bool:
    if root == ANYWHERE:
        return True
    if is_url(root):
        return location.startswith(root) and not _is_ambiguous(location)
    return not is_url(location) and Path(location).is_relative_to(root)


def _is_ambiguous(url: str) -> bool:
    path = "/" + url.partition("://")[2].partition("/")[2]
    for _ in range(_MOST_DECODINGS):
        if _AMBIGUOUS.search(path):
            return True
        if path == (path := unquote(path)):
            return False
    return True
