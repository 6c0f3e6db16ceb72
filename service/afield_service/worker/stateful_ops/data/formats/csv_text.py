"""The text of a CSV file, unpacked if need be, in pieces that end where a row does."""

import bz2
import gzip
import io
import lzma
from collections.abc import Iterator
from typing import Any

import chardet
import numpy as np
import pyarrow as pa

from afield_proto.limits import MiB
from afield_service.worker.processes.conveyor import note_progress
from afield_service.worker.stateful_ops.data.stores.file import Cursor, File

_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open}
_UNPACKERS |= {b"BZh%d1AY" % level: bz2.open for level in range(10)}
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
PIECE_BYTES = 2 * MiB
_OPENING_BYTES = 128 * 2**10
_OPENING_LINES = 24
_LONGEST_ROW_BYTES = 64 * MiB
# How far back a piece may end, for the sake of a quoted text that has line breaks.
_MOST_LINES_BACK = 10_000


class Text:
    """Places count its bytes once they are unpacked, and are UTF-8 if they were UTF-16."""

    def __init__(self, file: File) -> None:
        self._file, magic = file, file.read(0, 8)
        self._unpack = next((x for key, x in _UNPACKERS.items() if magic.startswith(key)), None)
        self._is_wide = False
        self.opening = self._read_opening()
        found = chardet.detect(self.opening, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
        self._is_wide = found.lower() == "utf-16"
        self.encoding = "utf-8" if self._is_wide else found
        if self._is_wide:
            self.opening = self._read_opening()
        if b"\0" in self.opening:
            raise ValueError(f"{file.label} is packed, and holds no text. Unpack it.")

    @property
    def is_plain(self) -> bool:
        """Whether it can be read from any place."""
        return not (self._unpack or self._is_wide)

    def _read_opening(self) -> bytes:
        """Its first lines."""
        stream = self.stream(0)
        data: bytes = b""
        while more := stream.read(max(_OPENING_BYTES, len(data))):
            data += more
            is_enough = len(data.splitlines()) > _OPENING_LINES or len(data) > _LONGEST_ROW_BYTES
            if len(more) >= _OPENING_BYTES and is_enough:
                return bytes(data[: max(map(data.rfind, (b"\n", b"\r"))) + 1 or None])
        return data

    def stream(self, start: int, *, looks_ahead: bool = False) -> Any:
        stream: Any = Cursor(self._file)
        stream.seek(first := start if self.is_plain else 0)
        if looks_ahead and self._file.size > _OPENING_BYTES:
            stream.expect(range(first, self._file.size))
        if self._unpack:
            stream = self._unpack(io.BufferedReader(stream, _OPENING_BYTES))
        if self._is_wide:
            stream = pa.transcoding_input_stream(pa.input_stream(stream), "utf-16", "utf-8")
        while first < start and (skipped := stream.read(min(start - first, PIECE_BYTES))):
            first += len(skipped)
            note_progress()
        return stream

    def pieces(self, start: int) -> Iterator[bytes]:
        stream, rest = self.stream(start, looks_ahead=True), b""
        while more := stream.read(max(PIECE_BYTES, len(rest))):
            if end := _end_of_rows(more, is_quoted=b'"' in rest and rest.count(b'"') % 2 == 1):
                yield b"".join([rest, memoryview(more)[:end]])
                rest = more[end:]
            elif len(rest := rest + more) > _LONGEST_ROW_BYTES:
                raise ValueError(f"{self._file.label} has a row of over 64 MiB")
        if rest:
            yield rest


def occurrences(data: bytes, byte: bytes) -> int:
    """Unlike `bytes.count`, it lets other threads run."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == byte[0])) if byte in data else 0


def lines_in(data: bytes) -> int:
    return occurrences(with_plain_breaks(data), b"\n")


def with_plain_breaks(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def _end_of_rows(data: bytes, *, is_quoted: bool) -> int:
    """The place after the last line break that is in no quotes, or 0 if it has no break."""
    # A carriage return at the very end may be the first half of a break.
    newline, stop = (b"\n", len(data)) if b"\n" in data else (b"\r", len(data) - 1)
    last = end = data.rfind(newline, 0, stop) + 1
    quotes = is_quoted + occurrences(data, b'"') - data.count(b'"', end)
    for _ in range(_MOST_LINES_BACK):
        if not (end and quotes % 2):
            break
        before, end = end, data.rfind(newline, 0, end - 1) + 1
        quotes -= data.count(b'"', end, before)
    # Otherwise a quote stands alone, as one for inches does.
    return end if end and not quotes % 2 else last
