"""Carries many TCP connections over the standard input and output of one SSH session.

That needs no forwarding, which a server may have turned off, and works with Windows' `ssh` too.
"""

import contextlib
import itertools
import socket
import struct
import threading
from collections.abc import Callable
from typing import IO

# A frame is its kind, its connection's number and the length of its data, and then that data.
_HEADER = struct.Struct("<BII")
_OPEN, _DATA, _CLOSE, _REFUSED = range(4)
_MOST_BYTES = 2**18


class Multiplexer:
    """One end of the pipe. The near end opens connections, and the far end dials for each.

    One thread runs `run`, and each connection has one that reads it. They write frames under
    `_writing`, and change the table by single steps.
    """

    def __init__(
        self, reader: IO[bytes], writer: IO[bytes], dial: Callable[[], socket.socket] | None = None
    ) -> None:
        """`reader` is buffered, and `writer` is not."""
        self._reader, self._writer, self._dial = reader, writer, dial
        self._connections: dict[int, socket.socket] = {}
        self._numbers = itertools.count()
        self._writing = threading.Lock()
        self.frames_received = 0
        self.is_closed = False
        # Whether nothing listens where the far end dials.
        self.was_refused = False

    def open(self, connection: socket.socket) -> None:
        self._carry(next(self._numbers), connection, announce=True)

    def run(self) -> None:
        """Returns when the pipe has ended, or has brought something that is no frame."""
        with contextlib.suppress(OSError, ValueError, struct.error):
            while True:
                kind, number, length = _HEADER.unpack(self._reader.read(_HEADER.size))
                if kind > _REFUSED or length > _MOST_BYTES:
                    break
                self._take(kind, number, self._reader.read(length))
                self.frames_received += 1
        self.close()

    def close(self) -> None:
        self.is_closed = True
        for number in list(self._connections):
            self._hang_up(number)

    def _take(self, kind: int, number: int, data: bytes) -> None:
        if kind == _DATA:
            if connection := self._connections.get(number):
                try:
                    connection.sendall(data)
                except OSError:
                    self._hang_up(number)
        elif kind == _OPEN and self._dial:
            try:
                self._carry(number, self._dial(), announce=False)
            except OSError as error:
                self._tell(
                    _REFUSED if isinstance(error, ConnectionRefusedError) else _CLOSE, number
                )
        else:
            self.was_refused |= kind == _REFUSED
            self._hang_up(number)

    def _carry(self, number: int, connection: socket.socket, *, announce: bool) -> None:
        self._connections[number] = connection
        if self.is_closed:
            self._hang_up(number)
        threading.Thread(
            target=self._pump, args=(number, connection, announce), daemon=True
        ).start()

    def _pump(self, number: int, connection: socket.socket, announce: bool) -> None:
        frame = memoryview(bytearray(_HEADER.size + _MOST_BYTES))
        with connection, contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if announce:
                self._tell(_OPEN, number)
            while length := connection.recv_into(frame[_HEADER.size :]):
                _HEADER.pack_into(frame, 0, _DATA, number, length)
                self._write(frame[: _HEADER.size + length])
        self._connections.pop(number, None)
        self._tell(_CLOSE, number)

    def _hang_up(self, number: int) -> None:
        """Its own thread then closes it."""
        if connection := self._connections.pop(number, None):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _tell(self, kind: int, number: int) -> None:
        self._write(memoryview(_HEADER.pack(kind, number, 0)))

    def _write(self, frame: memoryview) -> None:
        try:
            with self._writing:
                write_all(self._writer, frame)
        except (OSError, ValueError):
            self.close()


def write_all(writer: IO[bytes], data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[writer.write(rest) :]
