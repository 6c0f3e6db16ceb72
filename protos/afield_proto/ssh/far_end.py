"""The program on the far machine: it finds or starts the warm cluster, and carries the tunnel.

Until the tunnel begins, each message to the near end is a line of JSON after a marker.
"""

import base64
import contextlib
import fcntl
import functools
import json
import os
import socket
import sys
from typing import IO, Any

from afield_core.errors import AfieldError, ClusterUnreachableError
from afield_proto.endpoint.tokens import is_private, state_folder
from afield_proto.ssh.environment import ensure, python_for
from afield_proto.ssh.multiplexer import Multiplexer, write_all
from afield_proto.ssh.release import digest
from afield_proto.warm_launch import error_in, launch, run_afield


class _Visit:
    """One request from the near end. `Login.ask` says what its fields mean."""

    def __init__(self, request: dict[str, Any], writer: IO[bytes]) -> None:
        self._request, self._writer = request, writer

    def tell(self, **fields: Any) -> None:
        write_all(self._writer, f"\n{self._request['marker']}{json.dumps(fields)}\n".encode())

    def serve(self) -> str | None:
        """Gives the address that the tunnel leads to, if there is to be one."""
        request = self._request
        if address := request.get("resume"):
            self.tell(done=True)
            return str(address)
        record = _live_record()
        if command := request.get("command"):
            self.tell(done=True, output=record and self._run(command, record))
            return None
        start = request.get("start")
        was_running = start is None or bool(record and self._suits(record))
        if start is not None and not was_running:
            error = launch(self._python(), start, request["timeout_s"])
            record = _live_record()
            if error or not record:
                raise ClusterUnreachableError(f"the cluster did not start: {error}")
        if record and record.get("release") != request["release"]:
            raise ClusterUnreachableError(
                "its cluster runs another release of afield. Use that release, or end the "
                "cluster with `afield down`, which can --save what it keeps."
            )
        self.tell(done=True, record=record, home=os.getcwd(), was_running=was_running)
        return str(record["address"]) if record else None

    def _suits(self, record: dict[str, Any]) -> bool:
        release = self._request["release"]
        pythons = sys.executable, python_for(release)
        is_wanted = not self._request["is_python_named"] or record.get("python") in pythons
        return is_wanted and record.get("release") == release

    def _python(self) -> str:
        if digest() == self._request["release"]:
            return sys.executable
        return ensure(self._request["release"], self._fetch_wheel, lambda x: self.tell(say=x))

    def _fetch_wheel(self) -> tuple[str, bytes]:
        self.tell(wants_wheel=True)
        name, content = json.loads(sys.stdin.buffer.readline())
        return name, base64.b64decode(content)

    def _run(self, command: list[str], record: dict[str, Any]) -> str:
        python = record.get("python", "")
        done = run_afield(python if os.path.exists(python) else self._python(), command, {}, None)
        if done.returncode:
            raise ClusterUnreachableError(error_in(done))
        return done.stdout


def _live_record() -> dict[str, Any] | None:
    """As `afield_proto.warm` reads it, which cannot be imported without gRPC."""
    path = state_folder() / socket.gethostname() / "cluster.json"
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return dict(json.load(file)) if is_private(os.fstat(file.fileno())) else None
    return None


def _dial(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    return socket.create_connection((host.strip("[]"), int(port)))


def main(request: dict[str, Any]) -> None:
    with open(os.dup(1), "wb", buffering=0) as writer:
        # Whatever else prints must not get into the tunnel.
        os.dup2(2, 1)
        visit = _Visit(request, writer)
        try:
            if address := visit.serve():
                Multiplexer(sys.stdin.buffer, writer, functools.partial(_dial, address)).run()
        except AfieldError as error:
            visit.tell(error=str(error))
