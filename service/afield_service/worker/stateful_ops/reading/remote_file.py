"""A file behind a URL, read through fsspec, whose cached blocks serve later reads too."""

import email.utils
import threading
import time
from typing import Any

_BLOCK_BYTES = 2 * 2**20
_MOST_CACHE_BYTES = 256 * 2**20
_CACHED_FILES = 4
# What stores call the mark that changes with a file's content, and its time.
_TAGS = ("ETag", "etag", "generation")
_TIMES = ("Last-Modified", "LastModified", "last_modified", "updated", "mtime", "created")
# Some web servers make their tag from the size and the time in whole seconds.
_SETTLED_S = 3.0


class OpenFiles:
    """The last few remote files that were read, with their cached blocks.

    afield-read and afield-kernel threads take files out and put them back under `_lock`, so one
    reader has a file at a time.
    """

    def __init__(self, memory_limit: int) -> None:
        budget = min(_MOST_CACHE_BYTES, memory_limit // 16)
        self.blocks_a_file = max(1, budget // _CACHED_FILES // _BLOCK_BYTES)
        self._idle: dict[str, tuple[object, Any]] = {}
        self._lock = threading.Lock()

    def take(self, url: str, version: object) -> Any:
        with self._lock:
            cached_version, file = self._idle.pop(url, (None, None))
        return file if cached_version == version else None

    def put(self, url: str, version: object, file: Any) -> None:
        with self._lock:
            self._idle[url] = version, file
            if len(self._idle) > _CACHED_FILES:
                del self._idle[next(iter(self._idle))]


class RemoteFile:
    """One read's hold on a file behind a URL, which can tell whether that has changed meanwhile."""

    def __init__(self, url: str, open_files: OpenFiles, *, follows_redirects: bool) -> None:
        self._url, self._open_files = url, open_files
        self._store = _store_of(url, follows_redirects)
        info = self._info()
        if info["type"] != "file" or info["size"] is None:
            raise ValueError(f"{url} is not a file whose size its server tells")
        self.size: int = info["size"]
        self._version, self._has_reliable_tag = _version_of(info), _tag_is_reliable(info)
        self._file = open_files.take(url, self._version) or self._store.open(
            url,
            block_size=_BLOCK_BYTES,
            cache_type="blockcache",
            cache_options={"maxblocks": open_files.blocks_a_file},
            size=self.size,
        )
        self._is_stream = self._is_confirmed = False

    def read(self, start: int, count: int) -> bytes:
        """Each read starts at or after the end of the one before."""
        if not self._is_stream:
            try:
                self._file.seek(start)
                return bytes(self._file.read(count))
            except ValueError:
                if not self._url.startswith("http"):
                    raise
            # The server has no ranges, as `python -m http.server` has none.
            self._file, self._is_stream = self._store.open(self._url, block_size=0), True
        while (gap := start - self._file.tell()) and self._file.read(min(gap, _BLOCK_BYTES)):
            pass
        data = bytearray()
        while len(data) < count and (more := self._file.read(count - len(data))):
            data += more
        return bytes(data)

    def has_changed(self) -> bool:
        self._is_confirmed = _version_of(self._info()) == self._version
        return not self._is_confirmed

    def release(self) -> None:
        if self._is_confirmed and self._has_reliable_tag and not self._is_stream:
            self._open_files.put(self._url, self._version, self._file)
        else:
            self._file.close()

    def _info(self) -> dict[str, Any]:
        try:
            return dict(self._store.info(self._url))
        except FileNotFoundError as error:
            # fsspec calls every failure of HTTP a missing file.
            cause = error.__cause__
            if cause is None or getattr(cause, "status", None) == 404:
                raise FileNotFoundError(f"there is no file at {self._url}") from None
            if isinstance(cause, PermissionError) or getattr(cause, "status", None) in (401, 403):
                raise PermissionError(f"cannot read {self._url}: {cause}") from None
            raise ConnectionError(f"cannot read {self._url}: {cause}") from None


def _store_of(url: str, follows_redirects: bool) -> Any:
    # Only here, since it would add to the start of every worker.
    import fsspec

    scheme = url.partition("://")[0]
    options: dict[str, Any] = {"use_listings_cache": False}
    if scheme in ("http", "https"):
        options["headers"] = {"Accept-Encoding": "identity"}
        if not follows_redirects:
            options["allow_redirects"] = False
            options["client_kwargs"] = {"raise_for_status": _refuse_redirect}
    return fsspec.filesystem(scheme, **options)


async def _refuse_redirect(response: Any) -> None:
    if 300 <= response.status < 400:
        response.release()
        raise PermissionError("it redirects, which could lead out of the worker's data roots")


def _version_of(info: dict[str, Any]) -> object:
    return [info.get(key) for key in ("size", *_TAGS, *_TIMES)]


def _tag_is_reliable(info: dict[str, Any]) -> bool:
    """Whether the same tag will mean the same bytes. If not, the blocks serve this read alone."""
    tag = next((str(info[key]) for key in _TAGS if info.get(key)), None)
    modified = email.utils.parsedate_tz(info.get("Last-Modified", ""))
    is_settled = not modified or time.time() - email.utils.mktime_tz(modified) > _SETTLED_S
    return tag is not None and not tag.startswith("W/") and is_settled
