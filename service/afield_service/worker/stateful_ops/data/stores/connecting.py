"""Opens fsspec's file system for a URL, and says plainly why a request has failed."""

import asyncio
import contextlib
import functools
import io
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

import fsspec

from afield_service.config.data_roots import is_http, is_s3, shown
from afield_service.worker.processes.conveyor import SLOT_BYTES, note_progress
from afield_service.worker.stateful_ops.data.threads import REQUESTS

_BUSY = (429, 500, 502, 503, 504)
_PAUSES_S = (0.1, 0.4, 1.6)


class _NoRangesError(Exception):
    """The server sends a whole file for a range, as `python -m http.server` does."""


class _RedirectError(Exception):
    """A refused redirect. aiohttp would take a `PermissionError` for a lost connection."""


class Store:
    """The file system of one host or bucket, for one read. Any thread may use it.

    One with a single connection, as for FTP, is used under `_turn`, and a copy under `_copying`.
    """

    def __init__(self, url: str, *, follows_redirects: bool) -> None:
        self._system = system_of(url, follows_redirects=follows_redirects)
        self._turn = contextlib.nullcontext() if self._system.async_impl else threading.Lock()
        self._copies: dict[str, tuple[Any, Any]] = {}
        self._copying = threading.Lock()

    def info(self, url: str) -> dict[str, Any]:
        with explained(url), self._turn:
            self._system.invalidate_cache()
            return dict(self._system.info(url))

    def names_in(self, url: str) -> list[str]:
        with explained(url), self._turn:
            paths = self._system.ls(url, detail=False)
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def glob(self, pattern: str) -> list[str]:
        with explained(pattern), self._turn:
            found = self._system.glob(pattern)
        # fsspec gives paths, which lack the scheme and perhaps the host.
        before = pattern.rstrip("/").removesuffix(fsspec.core.strip_protocol(pattern.rstrip("/")))
        return [before + path.rstrip("/") for path in found]

    def cat_file(self, url: str, start: int | None = None, end: int | None = None) -> bytes:
        """It takes bounds as a slice does."""
        note_progress()
        with explained(url), self._turn:
            with contextlib.suppress(_NoRangesError):
                if url not in self._copies:
                    return bytes(self._system.cat_file(url, start=start, end=end))
            with self._copying:
                return self._from_copy(url, start or 0, end)

    def _from_copy(self, url: str, start: int, end: int | None) -> bytes:
        """Where a server has no ranges, the file goes to the disk for as far as it is needed."""
        if url not in self._copies:
            self._copies[url] = self._system.open(url, block_size=0), tempfile.TemporaryFile()  # noqa: SIM115
        stream, copy = self._copies[url]
        size = copy.seek(0, io.SEEK_END)
        while (end is None or size < end) and (more := stream.read(SLOT_BYTES)):
            size += copy.write(more)
            note_progress()
        span = range(size)[start:end]
        copy.seek(span.start)
        return bytes(copy.read(len(span)))


def system_of(url: str, *, follows_redirects: bool = False) -> Any:
    extra = "http" if is_http(url) else "s3" if is_s3(url) else None
    try:
        with explained(url):
            if extra:
                return _web(follows_redirects) if is_http(url) else _s3()
            # A new one has no old listing, and no connection that has since been dropped.
            return fsspec.url_to_fs(url.partition("::")[0], skip_instance_cache=True)[0]
    except ImportError as error:
        advice = f"Run `pip install 'afield[{extra}]'` where the worker runs." if extra else error
        raise ImportError(f"the worker lacks a package for {shown(url)}. {advice}") from None


@functools.cache
def _web(follows_redirects: bool) -> Any:
    import aiohttp

    async def send(request: Any, handler: Any) -> Any:
        for pause_s in _PAUSES_S:
            with contextlib.suppress(aiohttp.ServerDisconnectedError):
                if (response := await handler(request)).status not in _BUSY:
                    break
                response.close()
            await asyncio.sleep(pause_s)
        else:
            response = await handler(request)
        if 300 <= response.status < 400 and not follows_redirects:
            response.close()
            raise _RedirectError("it redirects, which could lead out of the worker's data roots")
        if response.status == 200 and "Range" in request.headers:
            response.close()
            raise _NoRangesError
        return response

    # The worker has a deadline of its own. `trust_env` is for http_proxy and its kin.
    session = {"middlewares": [send], "timeout": aiohttp.ClientTimeout(), "trust_env": True}
    headers = {"Accept-Encoding": "identity"}
    return fsspec.url_to_fs("http://", client_kwargs=session, headers=headers)[0]


@functools.cache
def _s3() -> Any:
    import botocore.exceptions

    options = {
        "skip_instance_cache": True,
        "use_listings_cache": False,
        # With more, s3fs asks for each object's size before it fetches that.
        "max_concurrency": 1,
        "config_kwargs": fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        | {"max_pool_connections": 4 * REQUESTS},
    }
    store = fsspec.url_to_fs("s3://", **options)[0]
    try:
        # It sends nothing.
        store.sign("bucket/key")
    except botocore.exceptions.NoCredentialsError:
        return fsspec.url_to_fs("s3://", anon=True, **options)[0]
    return store


@contextlib.contextmanager
def explained(url: str, verb: str = "read") -> Iterator[None]:
    try:
        yield
    except (_NoRangesError, ImportError, MemoryError):
        raise
    except Exception as error:
        # fsspec calls every failure of HTTP a missing file.
        is_wrapped = is_http(url) and isinstance(error, FileNotFoundError)
        cause = (error.__cause__ if is_wrapped else None) or error
        status = getattr(cause, "status", None)
        if isinstance(cause, FileNotFoundError) or status == 404:
            missing = f"cannot write {shown(url)}: {cause}" if verb == "write" else None
            raise FileNotFoundError(missing or f"there is no file at {shown(url)}") from None
        text = f"cannot {verb} {shown(url)}: {shown(str(cause)) or type(cause).__name__}"
        if isinstance(cause, PermissionError | _RedirectError) or status in (401, 403):
            # The next try looks for credentials anew.
            _s3.cache_clear()
            raise PermissionError(text) from None
        raise (ValueError if isinstance(cause, ValueError) else ConnectionError)(text) from None
