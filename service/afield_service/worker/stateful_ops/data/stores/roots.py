"""The one way to a file, a folder or the matches of a pattern, which keeps within the roots."""

import contextlib
import fnmatch
import os
import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from afield_service.config import data_roots
from afield_service.config.data_roots import is_http, is_url, shown
from afield_service.worker.processes.conveyor import note_progress
from afield_service.worker.stateful_ops.data.stores import local
from afield_service.worker.stateful_ops.data.stores.file import File

if TYPE_CHECKING:
    from afield_service.worker.stateful_ops.data.stores.connecting import Store

_WILDCARD = re.compile(r"[*?[]")
_connecting = threading.Lock()


class Roots:
    """A worker's roots as one request meets them. Any thread may use it.

    A location is a URL or a path with no link in it, and is checked again at each use.
    """

    def __init__(self, allowed: Sequence[str], client_folder: str, use: data_roots.Use) -> None:
        self._rules = allowed, client_folder, use
        self._is_free = data_roots.ANYWHERE in allowed
        self._stores: dict[tuple[str, str], Store] = {}

    def locate(self, given: str) -> str:
        return data_roots.locate(given, *self._rules)

    def beside(self, file: File, named: str) -> str:
        """The location of a file that this one names."""
        # A path in a file from afar is none of this host's, whatever the roots allow.
        if is_url(named) or (file.is_remote and os.path.isabs(named)):
            raise PermissionError(f"{file.label} refers to {named!r:.200}, outside its own store")
        try:
            return self.locate(os.path.join(os.path.dirname(file.location), named))
        except PermissionError as error:
            raise PermissionError(f"{file.label} refers to another file: {error}") from None

    def open(self, given: str) -> File:
        if not is_url(location := self.locate(given)):
            return local.LocalFile(location)
        # Only here, since fsspec would add to the start of every worker.
        from afield_service.worker.stateful_ops.data.stores.remote import RemoteFile

        return RemoteFile(location, self.store(location))

    def store(self, url: str) -> "Store":
        from afield_service.worker.stateful_ops.data.stores.connecting import Store

        with _connecting:
            if (host := urlsplit(url)[:2]) not in self._stores:
                self._stores[host] = Store(url, follows_redirects=self._is_free)
        return self._stores[host]

    def expand(self, given: str) -> list[str]:
        """The locations that a pattern matches, in natural order, or else the one that it is."""
        pattern = data_roots.anchored(given, *self._rules)
        if not _WILDCARD.search(_without_query(given)):
            return [self.locate(given)]
        if is_url(pattern):
            # To other stores than a web server, a question mark starts no query.
            self.locate(pattern if is_http(pattern) else pattern.replace("?", "*"))
            found = self._remote_matches(pattern)
        else:
            self.locate(given)
            first, *steps = PurePath(pattern).parts
            found = list(dict.fromkeys(self._local_matches(first, steps)))
        if not found:
            raise FileNotFoundError(f"no file matches {shown(pattern)}")
        return list(map(self.locate, sorted(found, key=_natural)))

    def _remote_matches(self, pattern: str) -> list[str]:
        store, path = self.store(pattern), urlsplit(pattern).path
        if "*" not in path:
            with contextlib.suppress(FileNotFoundError):
                store.info(pattern)
                return [pattern]
        shows_hidden = "/." in pattern[pattern.find("*") - 1 :]
        fixed = os.path.dirname(_WILDCARD.split(pattern)[0])
        return [x for x in store.glob(pattern) if shows_hidden or "/." not in x[len(fixed) :]]

    def _local_matches(self, path: str, steps: Sequence[str]) -> Iterator[str]:
        """As a shell's, but it lists no folder outside the roots."""
        note_progress()
        if not steps:
            yield from [path] * os.path.lexists(path)
            return
        step, *rest = steps
        if not _WILDCARD.search(step) or os.path.lexists(os.path.join(path, step)):
            yield from self._local_matches(os.path.join(path, step), rest)
            return
        if not os.path.isdir(path):
            return
        names = local.names_in(self.locate(path))
        names = [name for name in names if step.startswith(".") or not name.startswith(".")]
        if step == "**":
            yield from self._local_matches(path, rest or ["*"])
        for name in fnmatch.filter(names, step):
            inner = os.path.join(path, name)
            # A link may lead round in a circle.
            if step != "**" or not os.path.islink(inner):
                yield from self._local_matches(inner, steps if step == "**" else rest)


def _without_query(given: str) -> str:
    url = data_roots.normal(given)
    return urlsplit(url).path if is_http(url) else given


def _natural(path: str) -> tuple[list[str | int], str]:
    runs = re.split(r"([0-9]+)", path)
    return [int(run) if place % 2 else run for place, run in enumerate(runs)], path
