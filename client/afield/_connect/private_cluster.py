"""A cluster that this process starts for itself, and that ends with it."""

import contextlib
import json
import os
import selectors
import shutil
import signal
import subprocess
import sys
from typing import Any

from afield_core.errors import ClusterUnreachableError
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address

_MOST_WORKERS = 1024
_STOP_GRACE_S = 5.0


class PrivateCluster:
    """The child process that runs a private cluster, until its standard input is closed."""

    def __init__(
        self, workers: int, access: Access, flags: dict[str, str], timeout_s: float
    ) -> None:
        """Returns once every worker has joined."""
        if not 1 <= workers <= _MOST_WORKERS:
            raise ValueError(f"a private cluster has 1 to {_MOST_WORKERS} workers")
        request = {
            "workers": workers,
            "token": access.token,
            "tls": access.tls,
            "flags": flags,
            "python_path": [os.path.abspath(folder) for folder in sys.path],
        }
        # A new interpreter, since gRPC does not survive a fork, and a new session, so that Ctrl-C
        # reaches the client alone. The cluster ends when its standard input does.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "afield_service.launch.private"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        try:
            self.address = self._introduce(request, timeout_s)
        except BaseException:
            self._end_process()
            raise

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def close_lifeline(self) -> None:
        """Close this process's end of the lifeline."""
        assert self._process.stdin
        self._process.stdin.close()

    def stop(self) -> None:
        self._end_process()
        # A cluster that was killed has left its sockets behind.
        if self.address.is_socket:
            shutil.rmtree(os.path.dirname(self.address.host), ignore_errors=True)

    def _end_process(self) -> None:
        self.close_lifeline()
        try:
            self._process.wait(_STOP_GRACE_S)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _introduce(self, request: dict[str, Any], timeout_s: float) -> Address:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
        with self._process.stdout as answers, selectors.DefaultSelector() as selector:
            selector.register(answers, selectors.EVENT_READ)
            if not selector.select(timeout_s):
                raise ClusterUnreachableError(
                    f"the private cluster did not start within {timeout_s:g} s. "
                    "Ask for fewer workers, or pass a longer timeout."
                )
            answer = json.loads(answers.readline() or b'{"error": "its message is above"}')
        if "error" in answer:
            raise ClusterUnreachableError(f"the private cluster did not start: {answer['error']}")
        return Address.parse(answer["address"])
