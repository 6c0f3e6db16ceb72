"""The kernel of `af.read`."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from afield_core.spec import Array, Spec
from afield_service.config import data_roots
from afield_service.config.settings import WorkerSettings
from afield_service.worker.ops.kernel_env import KernelEnv
from afield_service.worker.stateful_ops.reading import formats
from afield_service.worker.stateful_ops.reading.local_file import LocalFile
from afield_service.worker.stateful_ops.reading.remote_file import OpenFiles, RemoteFile

_CHECK_INTERVAL_S = 0.005
_Result = TypeVar("_Result")


class Reader:
    """Reads an array, or some of its rows, from a file within the worker's data roots.

    Every context's afield-kernel uses it, with an afield-read thread for each call that may block.
    Only `OpenFiles` changes, under its own lock.
    """

    def __init__(self, settings: WorkerSettings, memory_limit: int) -> None:
        self._roots, self._deadline_s = settings.data_roots, settings.transport_deadline_s
        self._open_files = OpenFiles(memory_limit)

    def read(
        self, env: KernelEnv, *, url: str, folder: str, name: str | None, rows: slice | None
    ) -> Array:
        def patiently(call: Callable[[], _Result]) -> _Result:
            return _in_thread(call, env, self._deadline_s, url)

        file = patiently(lambda: self._open(url, folder))

        def read_at(start: int, count: int) -> bytes:
            data = patiently(lambda: file.read(start, count))
            if len(data) != count:
                raise _changed(url)
            return data

        try:
            array = _read_rows(formats.find(read_at, file.size, name, url), rows, read_at, env)
            if patiently(file.has_changed):
                raise _changed(url)
        finally:
            file.release()
        # The runner reserves again for a result whose size the client did not know.
        env.memory.settle()
        return array

    def _open(self, url: str, folder: str) -> LocalFile | RemoteFile:
        location = data_roots.locate(url, self._roots, folder)
        if not data_roots.is_url(location):
            return LocalFile(location)
        is_free = data_roots.ANYWHERE in self._roots
        return RemoteFile(location, self._open_files, follows_redirects=is_free)


def _read_rows(
    stored: formats.StoredArray, rows: slice | None, read_at: formats.ReadAt, env: KernelEnv
) -> Array:
    if rows is not None and not stored.shape:
        raise IndexError("the array is a single number, and has no rows. Leave out `rows`.")
    span = range(stored.shape[0] if stored.shape else 1)[rows or slice(None)]
    spec = Spec((len(span), *stored.shape[1:]) if stored.shape else (), stored.dtype)
    env.memory.reserve(spec.nbytes)
    flat = env.memory.empty(Spec((spec.size,), spec.dtype))
    formats.fill(flat, stored, span, read_at)
    return flat.reshape(spec.shape, order="F" if stored.is_column_major else "C")


def _changed(url: str) -> OSError:
    return OSError(f"{url} changed while it was being read. Read it again.")


def _in_thread(call: Callable[[], _Result], env: KernelEnv, deadline_s: float, url: str) -> _Result:
    """A server or a network disk may never answer, and a cancel must not wait for it."""
    env.check()
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="afield-read", daemon=True).start()
    give_up_at = time.monotonic() + deadline_s
    while not wait([outcome], _CHECK_INTERVAL_S).done:
        env.check()
        if time.monotonic() > give_up_at:
            raise TimeoutError(
                f"reading {url} made no progress for {deadline_s:g} s (--transport-deadline)"
            )
    return outcome.result()
