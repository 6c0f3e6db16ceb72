"""Carries a stream's frames on a plain Unix socket, each after its length."""

import _thread
import contextlib
import os
import socket
import struct
import threading
import weakref
from collections.abc import Callable

from afield_core.errors import AfieldError, ClusterUnreachableError, ResourceExhaustedError
from afield_proto import limits
from afield_proto.transports import rpc
from afield_proto.transports.transport import Listener, Transport

# A negative length is that of a refusal: the name of an error's class, a space, and its message.
_LENGTH = struct.Struct("<i")
_REFUSAL_BYTES = 2000
_ERRORS = {error.__name__: error for error in rpc.STATUS_OF}
# malloc takes a buffer of this size from its heap, where a larger one would be mapped each time.
_READ_BYTES = 2**16
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def kept_from_forks(opened: socket.socket) -> socket.socket:
    """A forked child closes it, or the other end would not see this process exit."""
    _sockets.add(opened)
    return opened


def _close_all() -> None:
    for inherited in list(_sockets):
        inherited.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_all)


class SocketEnd(Transport):
    """One end of a connected socket, which it owns.

    The thread that listens ends it with `release`. Any thread may write: what the socket has no
    room for is left to a short-lived thread. A writer holds `_writing`, and `close` holds
    `_closing`, so that `release` cannot free the descriptor's number for another file under them.
    """

    is_local = True

    def __init__(
        self, connection: socket.socket, most_bytes: int, on_silence: Callable[[], object] = tuple
    ) -> None:
        """`on_silence` is called each time that the socket's own timeout ends a read."""
        super().__init__()
        self._socket, self._most_bytes, self._on_silence = connection, most_bytes, on_silence
        self._unread = b""
        self._writing, self._closing = threading.Lock(), threading.RLock()
        # The program may have given SIGPIPE its default action, which ends the process.
        self._at_once = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        connection.setblocking(True)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * limits.FRAME_BYTES)

    def write(self, frame: bytes) -> bool:
        data = _LENGTH.pack(len(frame)) + frame
        # It is taken only while the connection is being ended, since writes never overlap.
        if not self._writing.acquire(False):
            return False
        try:
            sent = self._socket.send(data, self._at_once)
        except BlockingIOError:
            sent = 0
        except OSError:
            self.close()
            return False
        finally:
            self._writing.release()
        if sent == len(data):
            return True
        rest = memoryview(data)[sent:]
        try:
            # Unlike `Thread.start`, this takes no lock, and a finalizer may be the writer.
            _thread.start_new_thread(self._finish, (rest,))
        except RuntimeError:
            # Early releases of Python 3.12 start no thread while the program exits.
            return self._write_rest(rest)
        return False

    def listen(self, listener: Listener) -> None:
        """Raises the other end's refusal."""
        while (frame := self.read()) is not None:
            listener(frame)

    def read(self) -> bytes | None:
        """The next frame, or None at the end."""
        data = self._unread
        while len(data) < _LENGTH.size:
            if not (more := self._receive(_READ_BYTES)):
                return None
            data += more
        (length,) = _LENGTH.unpack_from(data)
        end = _LENGTH.size + abs(length)
        if abs(length) > self._most_bytes:
            raise ResourceExhaustedError(
                f"a frame of {abs(length)} bytes passes the limit of {self._most_bytes}"
            )
        frame, self._unread = data[_LENGTH.size : end], data[end:]
        if len(data) < end:
            parts, missing = [frame], end - len(data)
            while missing:
                if not (more := self._receive(missing)):
                    return None
                parts.append(more)
                missing -= len(more)
            frame = b"".join(parts)
        if length < 0:
            kind, _, message = frame.decode(errors="replace").partition(" ")
            raise _ERRORS.get(kind, ClusterUnreachableError)(message)
        return frame

    def close(self) -> None:
        """A refusal can still be written after this."""
        with self._closing, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def release(self, refusal: AfieldError | None = None) -> None:
        """End the connection. A refusal that cannot be told now is met by the next dial."""
        if refusal and self._writing.acquire(False):
            if not self.is_busy:
                text = f"{type(refusal).__name__} {refusal}".encode()[:_REFUSAL_BYTES]
                with contextlib.suppress(OSError):
                    self._socket.send(_LENGTH.pack(-len(text)) + text, self._at_once)
            self._writing.release()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        with self._writing, self._closing:
            self._socket.close()

    def _receive(self, most_bytes: int) -> bytes:
        while True:
            try:
                return self._socket.recv(most_bytes)
            except BlockingIOError:
                self._on_silence()
            except OSError:
                return b""

    def _finish(self, rest: memoryview) -> None:
        if self._write_rest(rest):
            self._note_written()

    def _write_rest(self, rest: memoryview) -> bool:
        try:
            with self._writing:
                self._socket.sendall(rest, socket.MSG_NOSIGNAL)
        except OSError:
            self.close()
            return False
        return True
