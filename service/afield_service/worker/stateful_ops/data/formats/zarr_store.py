"""A Zarr store for the zarr library to read, whose every key is checked against the roots."""

import asyncio
import hashlib
import os
import posixpath
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from zarr.abc import store
from zarr.abc.buffer import Buffer, BufferPrototype

from afield_service.config.data_roots import is_url
from afield_service.worker.stateful_ops.data.stores import local, remote
from afield_service.worker.stateful_ops.data.stores.roots import Roots
from afield_service.worker.stateful_ops.data.threads import REQUESTS

_METADATA = ("zarr.json", ".zarray")
# A task may ask for several chunks at once.
_FETCHERS = ThreadPoolExecutor(3 * REQUESTS, "afield-fetch")
_Result = TypeVar("_Result")


class ConfinedStore(store.Store):
    """The keys under one location. zarr calls it on its event loop, and afield-fetch does I/O."""

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, location: str, roots: Roots) -> None:
        super().__init__(read_only=True)
        self._location, self._roots = location.rstrip("/"), roots
        # Of the arrays' metadata that has been read, by key.
        self.versions: dict[str, str] = {}

    def __eq__(self, other: object) -> bool:
        return self is other

    def has_changed(self, key: str) -> bool:
        return self._fetch(key, slice(None))[1] != self.versions[key]

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: store.ByteRequest | None = None
    ) -> Buffer | None:
        match byte_range:
            case store.RangeByteRequest(start, end):
                span = slice(start, end)
            case store.OffsetByteRequest(offset):
                span = slice(offset, None)
            case store.SuffixByteRequest(suffix):
                span = slice(-suffix, None)
            case _:
                span = slice(None)
        data, version = await _in_thread(self._fetch, key, span)
        if version:
            self.versions.setdefault(key, version)
        return None if data is None else prototype.buffer.from_bytes(data)

    def _fetch(self, key: str, span: slice) -> tuple[bytes | None, str]:
        """The bytes, if there are any, and for metadata a version."""
        path = f"{self._location}/{key}"
        location = self._roots.locate(path)
        is_metadata, stamp = posixpath.basename(key) in _METADATA, ""
        try:
            if is_url(location):
                far = self._roots.store(location)
                data = far.cat_file(location, span.start, span.stop)
                # An array that has taken this one's place may have the very same metadata.
                stamp = remote.version_of(far.info(location)) if is_metadata else ""
            else:
                file = local.LocalFile(location)
                wanted = range(file.size)[span]
                data, stamp = file.read(wanted.start, len(wanted)), file.version
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            # A chunk that was never written holds the fill value, but this one was.
            if os.path.islink(path):
                raise FileNotFoundError(f"{path} is a link that leads to no file") from None
            return None, ""
        return data, stamp + hashlib.sha256(data).hexdigest()[:16] if is_metadata else ""

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await _in_thread(self._names_in, prefix):
            yield name

    def _names_in(self, prefix: str) -> list[str]:
        location = self._roots.locate(f"{self._location}/{prefix}")
        return (
            self._roots.store(location).names_in(location)
            if is_url(location)
            else local.names_in(location)
        )

    async def get_partial_values(
        self,
        prototype: BufferPrototype,
        key_ranges: Iterable[tuple[str, store.ByteRequest | None]],
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, span) for key, span in key_ranges))

    async def exists(self, key: str) -> bool:
        return (await _in_thread(self._fetch, key, slice(None)))[0] is not None

    def _refuse(self, *_: Any) -> Any:
        raise NotImplementedError("reading an array needs neither writes nor a list of all keys")

    set = delete = list = list_prefix = _refuse  # type: ignore[assignment]


async def _in_thread(function: Callable[..., _Result], *arguments: Any) -> _Result:
    return await asyncio.get_running_loop().run_in_executor(_FETCHERS, function, *arguments)
