"""A file behind a URL, read by ranges through fsspec. Nothing is kept from one read to the next."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from fsspec.spec import AbstractBufferedFile
from fsspec.utils import merge_offset_ranges, tokenize

from afield_service.config.data_roots import shown
from afield_service.worker.processes.conveyor import SLOT_BYTES
from afield_service.worker.stateful_ops.data.stores.connecting import Store
from afield_service.worker.stateful_ops.data.stores.file import File
from afield_service.worker.stateful_ops.data.threads import REQUESTS, in_order

# Reads up to this size, such as those of headers, go through fsspec's cache of blocks.
_BLOCK_BYTES = 128 * 2**10
# What a store tells of a file, and may differ with no change: a redirect's end, the last access.
_UNSTEADY = ("url", "time", "last_accessed_on")


def version_of(info: dict[str, Any]) -> str:
    return str(tokenize(info | dict.fromkeys(_UNSTEADY)))


class RemoteFile(File):
    """Its cache is used under `_lock`, and `_held` changes by single steps on a dict."""

    is_remote = True

    def __init__(self, url: str, store: Store) -> None:
        info = store.info(url)
        if info["type"] != "file" or info["size"] is None:
            kind = IsADirectoryError if info["type"] == "directory" else ValueError
            raise kind(f"{shown(url)} is no Zarr store, nor a file whose size its server tells")
        super().__init__(url, info["size"], version_of(info))
        self._store, self._lock = store, threading.Lock()
        self._blocks = AbstractBufferedFile(
            store, url, block_size=_BLOCK_BYTES, cache_type="blockcache", size=self.size
        )
        self._held: dict[object, list[tuple[int, bytes]]] = {}

    def has_changed(self) -> bool:
        return version_of(self._store.info(self.location)) != self.version

    @contextlib.contextmanager
    def holding(self, spans: Iterable[range]) -> Iterator[None]:
        spans = [span for span in spans if span]
        bounds = [span.start for span in spans], [min(span.stop, self.size) for span in spans]
        _, starts, stops = merge_offset_ranges([""] * len(spans), *bounds, _BLOCK_BYTES // 8)
        parts = in_order(self._fetch, map(range, starts, stops), 4)
        self._held[key := object()] = list(zip(starts, parts, strict=True))
        try:
            yield
        finally:
            del self._held[key]

    def _read(self, start: int, count: int) -> bytes:
        for first, data in (part for parts in list(self._held.values()) for part in parts):
            if 0 <= start - first <= len(data) - count:
                return data[start - first : start - first + count]
        if count > _BLOCK_BYTES:
            return self._fetch(range(start, start + count))
        with self._lock:
            self._blocks.seek(start)
            return bytes(self._blocks.read(count))

    def _fetch(self, span: range) -> bytes:
        step = SLOT_BYTES * (1 if len(span) > 3 * SLOT_BYTES else 3)

        def part(start: int) -> bytes:
            return self._store.cat_file(self.location, start, min(start + step, span.stop))

        return b"".join(in_order(part, span[::step], REQUESTS))
