"""Starts the fork server: a process that has done its imports, and forks helpers in milliseconds.

The worker cannot fork, since it runs gRPC. The server and its helpers end when the worker does.
"""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

from afield_service.worker.processes.channel import Channel

_MODULE = "afield_service.worker.processes.fork_server_main"


class ForkServer:
    """The worker's handle on the fork server's process, which it starts when first needed.

    Any thread may have a helper started or killed, one at a time under `_lock`.
    """

    def __init__(self, python_path: Sequence[str]) -> None:
        self._python_path = list(python_path)
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], Channel] | None = None
        self._is_closed = False

    def spawn(self, descriptors: Sequence[int]) -> int:
        """Start a helper on a channel, a flag, and perhaps its output and error. Gives its id."""
        try:
            pid: int = self._ask(None, descriptors)
        except (EOFError, OSError):
            pid = self._ask(None, descriptors)
        return pid

    def end(self, pid: int) -> int | None:
        """Kill a helper with whatever it started, and give its exit code."""
        try:
            code: int | None = self._ask(pid)
        except (EOFError, OSError):
            return None
        return code

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._stop()

    def _ask(self, pid: int | None, descriptors: Sequence[int] = ()) -> Any:
        with self._lock:
            try:
                self._channel().send(pid, descriptors)
                return self._channel().receive()[0]
            except (EOFError, OSError):
                self._stop()
                raise

    def _channel(self) -> Channel:
        if self._is_closed:
            raise EOFError("the worker is stopping")
        if self._running is None:
            ours, theirs = socket.socketpair()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", _MODULE, *self._python_path],
                    stdin=theirs.fileno(),
                    process_group=0,
                    env={key: text for key, text in os.environ.items() if key != "AFIELD_TOKEN"},
                )
            self._running = process, Channel(ours.detach())
        return self._running[1]

    def _stop(self) -> None:
        if self._running:
            (process, channel), self._running = self._running, None
            channel.close()
            process.wait()
