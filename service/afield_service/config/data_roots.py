"""Parses `--data-root` and `--write-root`, and checks that a path or a URL lies under a root."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

ANYWHERE = "*"
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
# Servers differ in how they read these, so any of them might lead out of a prefix.
_AMBIGUOUS = re.compile(r"/\.\.|[\\?#\x00-\x1f\x7f]|::")
_MOST_DECODINGS = 4
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")


class Use(NamedTuple):
    """What a worker does under some roots, in the words of its errors."""

    verb: str
    roots: str
    flag: str


READING = Use("read", "data roots", "--data-root")
WRITING = Use("write", "write roots", "--write-root")


def is_url(location: str) -> bool:
    return bool(_SCHEME.match(location))


def is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def is_s3(location: str) -> bool:
    return location.startswith(("s3://", "s3a://"))


def shown(text: str) -> str:
    """Without the login of any URL in it, since errors reach logs and the status page."""
    return _LOGIN.sub("", text)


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


def anchored(given: str, roots: Sequence[str], client_folder: str, use: Use) -> str:
    """The URL, or the absolute path, that `given` means."""
    location = normal(given)
    if not roots:
        raise PermissionError(
            f"this worker {use.verb}s no files. Start it with {use.flag} FOLDER or {use.flag} URL."
        )
    if is_url(location):
        return location
    if ANYWHERE in roots:
        return os.path.join(client_folder, os.path.expanduser(location))
    return os.path.join(roots[0], location)


def locate(given: str, roots: Sequence[str], client_folder: str, use: Use) -> str:
    """The same, with no link in it. It raises if that is barred."""
    location = anchored(given, roots, client_folder, use)
    if not is_url(location):
        location = os.path.realpath(location)
    if not any(_is_under(location, root) for root in roots):
        raise PermissionError(
            f"{shown(given)!r:.300} is not under this worker's {use.roots} ({', '.join(roots)}). "
            f"Use a place that is, or give the worker another {use.flag}."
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
