"""An open file on any store, and a cursor on one for libraries that take a file object."""

import abc
import contextlib
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from afield_proto.limits import MiB
from afield_service.config.data_roots import shown
from afield_service.worker.stateful_ops.data.threads import REQUESTS, in_order

# Uploads mostly come in parts of this size, and a store serves whole parts best.
_PART_BYTES = 8 * MiB


class File(abc.ABC):
    """A file as it was when it was opened. Any thread may read it."""

    is_remote = False

    def __init__(self, location: str, size: int, version: str) -> None:
        self.location, self.size, self.version = location, size, version
        self.label = shown(location)

    def read(self, start: int, count: int) -> bytes:
        """Fewer only at the file's end."""
        count = max(0, min(count, self.size - start))
        data = self._read(start, count) if count else b""
        if len(data) != count:
            raise changed(self.label)
        return data

    def read_into(self, start: int, buffer: memoryview) -> int:
        data = self.read(start, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def holding(self, spans: Iterable[range]) -> contextlib.AbstractContextManager[None]:
        """Say what the block will read, so that it can be fetched all at once."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def has_changed(self) -> bool: ...

    @abc.abstractmethod
    def _read(self, start: int, count: int) -> bytes: ...


def changed(label: str) -> OSError:
    return OSError(f"{label} changed while it was being read. Read it again.")


class Cursor(io.RawIOBase):
    """A place in a file. One thread uses it at a time."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0
        self._expected = range(0)
        self._coming: Iterator[bytes] = iter(())
        self._latest, self._latest_start = b"", 0

    def expect(self, span: range, requests: int = REQUESTS // 2) -> None:
        """These bytes will be read from first to last, so that they can be fetched ahead."""
        # The threads end when this cursor is dropped, so they must not refer to it.
        if (file := self._file).is_remote:
            self._expected, self._latest, self._latest_start = span, b"", span.start
            first = span.start - span.start % _PART_BYTES + _PART_BYTES
            bounds = [span.start, *range(first, span.stop, _PART_BYTES), span.stop]
            self._coming = in_order(
                lambda ends: file.read(ends[0], ends[1] - ends[0]),
                itertools.pairwise(bounds),
                requests,
            )

    def read(self, count: int = -1) -> bytes:
        start, parts = self._position, []
        stop = self._file.size if count < 0 else min(start + count, self._file.size)
        while self._latest_start <= start < min(stop, self._expected.stop):
            skipped = start - self._latest_start
            if part := self._latest[skipped : skipped + stop - start]:
                parts.append(part)
                start += len(part)
            else:
                self._latest_start += len(self._latest)
                self._latest = next(self._coming)
        if start < stop:
            parts.append(self._file.read(start, stop - start))
        self._position = max(stop, self._position)
        return b"".join(parts)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        if self._expected:
            data = self.read(len(view))
            view[: len(data)] = data
            return len(data)
        count = self._file.read_into(self._position, view)
        self._position += count
        return count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("a place before the file's start")
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
