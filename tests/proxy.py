"""A TCP proxy on loopback that cuts, stalls, delays and slows what it carries."""

import collections
import contextlib
import math
import queue
import random
import socket
import struct
import threading
import time
import types

import numpy as np

_READ_BYTES = 2**20
_PIECE_S = 0.02
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Bottleneck:
    """One line each way, with a queue of no bound that all of its connections share, as in SSH.

    What has entered the queue takes its time on the line, even if its connection has ended.
    """

    def __init__(self, bits_per_s=math.inf):
        self.bits_per_s, self.passed_bytes = bits_per_s, 0
        # Once so many bytes are queued, the rate falls to this one.
        self.drop = math.inf, None
        self.up, self.down = _Line(self), _Line(self)

    def reversed(self):
        """The same lines, for a proxy whose callers are on the far side."""
        return types.SimpleNamespace(up=self.down, down=self.up)


class _Line:
    def __init__(self, bottleneck):
        self._bottleneck, self._lock = bottleneck, threading.Lock()
        self._queue = collections.deque()
        self.queued_bytes = 0

    def slowed(self, pieces):
        through = queue.SimpleQueue()

        def receive():
            with contextlib.suppress(OSError):
                for data in pieces:
                    self._enter(bytes(data), through)
            self._enter(b"", through)

        _start(receive)
        return iter(through.get, b"")

    def _enter(self, data, through):
        with self._lock:
            self._queue.append((data, through))
            self.queued_bytes += len(data)
            bottleneck = self._bottleneck
            if self.queued_bytes > bottleneck.drop[0]:
                bottleneck.bits_per_s, bottleneck.drop = bottleneck.drop[1], (math.inf, None)
            if len(self._queue) == 1:
                _start(self._drain)

    def _drain(self):
        free_at = time.monotonic()
        while True:
            data, through = self._queue[0]
            if not data:
                through.put(data)
            done = 0
            while done < len(data):
                rate = self._bottleneck.bits_per_s / 8
                piece = data[done : done + int(min(rate * _PIECE_S + 1, len(data)))]
                free_at += len(piece) / rate
                if (early_s := free_at - time.monotonic()) > 0:
                    time.sleep(early_s)
                free_at = max(free_at, time.monotonic() - _PIECE_S)
                through.put(piece)
                done += len(piece)
                with self._lock:
                    self.queued_bytes -= len(piece)
                    self._bottleneck.passed_bytes += len(piece)
            with self._lock:
                self._queue.popleft()
                if not self._queue:
                    return


class Proxy:
    """Each byte arrives `delay_s` late, in either direction.

    `target` and `bottleneck` may be set afterwards, and hold for new connections.
    """

    def __init__(self, target=None, *, delay_s=0.0, bottleneck=None, seed=0):
        self.target, self.connections, self.cuts, self.carried_bytes = target, 0, 0, 0
        self.bottleneck = bottleneck
        self._delay_s, self._random = delay_s, random.Random(seed)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._lock = threading.Lock()
        self._connections = set()
        self._gaps, self._next_cut = None, math.inf
        self._flowing = threading.Event()
        self._flowing.set()
        _start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut_all()
        self._flowing.set()

    @contextlib.contextmanager
    def cutting(self, least_bytes, most_bytes):
        """Cut a connection again and again, after a number of bytes drawn on a log scale."""
        with self._lock:
            self._gaps = math.log(least_bytes), math.log(most_bytes)
            self._plan_cut()
        try:
            yield
        finally:
            with self._lock:
                self._next_cut = math.inf

    @contextlib.contextmanager
    def stalled(self):
        """Carry nothing and close nothing, like a pulled cable."""
        self._flowing.clear()
        try:
            yield
        finally:
            self._flowing.set()

    def cut_all(self):
        for connection in self._connections.copy():
            self._end(connection)

    def _plan_cut(self):
        self._next_cut = self.carried_bytes + round(math.exp(self._random.uniform(*self._gaps)))

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                self.connections += 1
                _start(self._connect, near)

    def _connect(self, near):
        self._flowing.wait()
        with near, contextlib.suppress(OSError):
            if self.target is None:
                return
            with socket.create_connection(("127.0.0.1", self.target.rpartition(":")[2])) as far:
                connection = near, far
                self._connections.add(connection)
                for end in connection:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                lines = self.bottleneck
                back = _start(self._carry, far, near, connection, lines and lines.down)
                self._carry(near, far, connection, lines and lines.up)
                back.join()

    def _carry(self, source, sink, connection, line):
        buffer = _new_buffer()
        pieces = self._delayed(source) if self._delay_s else _pieces(source, lambda: buffer)
        with contextlib.suppress(OSError):
            for data in line.slowed(pieces) if line else pieces:
                self._flowing.wait()
                with self._lock:
                    passing = min(len(data), self._next_cut - self.carried_bytes)
                    self.carried_bytes += passing
                    if is_cut := self.carried_bytes == self._next_cut:
                        self.cuts += 1
                        self._plan_cut()
                sink.sendall(data[:passing])
                if is_cut:
                    if self.cuts % 2:
                        sink.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                    break
        self._flowing.wait()
        self._end(connection)

    def _delayed(self, source):
        in_flight, spare = queue.SimpleQueue(), []

        def receive():
            with contextlib.suppress(OSError):
                for data in _pieces(source, lambda: spare.pop() if spare else _new_buffer()):
                    in_flight.put((time.monotonic() + self._delay_s, data))
            in_flight.put(None)

        _start(receive)
        for due, data in iter(in_flight.get, None):
            if (early_s := due - time.monotonic()) > 0:
                time.sleep(early_s)
            yield data
            spare.append(data.obj)

    def _end(self, connection):
        self._connections.discard(connection)
        for end in connection:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def _new_buffer():
    return np.empty(_READ_BYTES, np.uint8)


def _pieces(source, take_buffer):
    """Buffers are reused, since fresh pages cost more than the copy."""
    while count := source.recv_into(buffer := take_buffer()):
        yield memoryview(buffer)[:count]


def _start(work, *arguments):
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
