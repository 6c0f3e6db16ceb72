"""Starts a script's process, collects its output, and stops it with all of its children."""

import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from afield_core.errors import ProtocolError, ResourceExhaustedError
from afield_proto import runs
from afield_proto.v1 import cluster_pb2 as pb
from afield_proto.watchdog import Watchdog
from afield_service.config.settings import WorkerSettings
from afield_service.worker.runs.output import Output
from afield_service.worker.runs.script_folder import ScriptFolder

_TICK_S = 0.05
_LONGEST_WAIT_S = 5.0
# After a cancel: for the script to end by itself, for its keeping to begin, and for that to end.
_UNWINDING_S = 2.0
_BEGINNING_S = 1.0
_KEEPING_S = 600.0
_DRAINING_S = 2.0
# What `af.connect` reads, and the worker's own may hold for other ends.
_CLIENT_VARIABLES = ("TOKEN_FILE", "TLS_CA", "TLS_CERT", "TLS_KEY", "LEASE", "RAY", "REMOTE_PYTHON")


class Run:
    """One script, from its start until it is forgotten.

    afield-run watches the process, and has a thread for each of its pipes. afield-call threads read
    and cancel it. Each of them sets attributes of its own, so there is no lock.
    """

    def __init__(
        self, request: pb.RunRequest, settings: WorkerSettings, on_change: Callable[["Run"], None]
    ) -> None:
        """`on_change` is called when it has ended, and again if it is then to be forgotten."""
        if not settings.allow_code:
            raise ProtocolError("this worker does not run its clients' Python (--allow-code)")
        self._asked = pb.Run.FromString(request.run.SerializeToString())
        self.id, self.generation = request.run.id, request.run.generation
        self._on_change, self._output = on_change, Output(has_owner=not request.run.is_detached)
        self._started_at = self._owner_seen_at = time.monotonic()
        self._ended_at: float | None = None
        self._cancel: tuple[float, str] | None = None
        self._was_hurried = self._is_keeping = self.is_forgotten = False
        self.has_ended = threading.Event()
        with contextlib.ExitStack() as stack:
            try:
                self._start(request, settings, stack)
            except (OSError, ValueError, zipfile.BadZipFile) as error:
                raise ResourceExhaustedError(f"the script could not be started: {error}") from None
            self._cleanup = stack.pop_all()

    @property
    def is_running(self) -> bool:
        return self._ended_at is None

    def watch(self) -> None:
        threading.Thread(target=self._watch, name="afield-run", daemon=True).start()

    def describe(self) -> pb.Run:
        now, ended_at = time.monotonic(), self._ended_at
        run = pb.Run(age_s=now - self._started_at, took_s=(ended_at or now) - self._started_at)
        run.MergeFrom(self._asked)
        run.reason = self._cancel[1] if self._cancel else ""
        if ended_at is not None:
            run.state = pb.Run.CANCELLED if self._cancel else pb.Run.EXITED
            run.exit_status = self._process.returncode
        return run

    def read(self, query: pb.RunQuery) -> pb.RunOutput:
        answer = pb.RunOutput(has_more=True)
        if query.is_owner:
            self._owner_seen_at = time.monotonic()
        if query.is_last:
            self._forget()
        elif not query.is_heartbeat:
            wait_s = min(query.wait_s, _LONGEST_WAIT_S) if query.wait_s > 0 else 0
            answer = self._output.read(query.offset, wait_s, is_owner=query.is_owner)
        answer.run.CopyFrom(self.describe())
        return answer

    def cancel(self, reason: str) -> None:
        """As Ctrl-C in its terminal would. It is safe to repeat."""
        if self.is_running and not self._cancel:
            self._cancel = time.monotonic(), reason
            self._signal(signal.SIGINT)

    def kill(self, reason: str) -> None:
        if self.is_running:
            self._cancel = self._cancel or (time.monotonic(), reason)
            self._signal(signal.SIGKILL)

    def _start(
        self, request: pb.RunRequest, settings: WorkerSettings, stack: contextlib.ExitStack
    ) -> None:
        folder = ScriptFolder(request.files, request.folder, self._say)
        stack.callback(folder.remove)
        self._control, theirs = socket.socketpair()
        stack.enter_context(self._control)
        self._control.setblocking(False)
        run = request.run
        membership = runs.Membership(run.id, run.name, request.address, os.getpid())
        self._mark = f"{runs.VARIABLE}={membership.encode()}".encode()
        environment = _client_environment(settings, folder.secrets) | {
            runs.VARIABLE: membership.encode(),
            "AFIELD_SPREAD": str(request.spread).lower(),
        }
        options = {"control": theirs.fileno(), "keeps": not run.is_unnamed}
        command = [sys.executable, "-P", "-u", "-m", "afield_service.worker.runs.script_main"]
        command += [json.dumps(options), str(folder.code / run.script)]
        with theirs:
            self._process = subprocess.Popen(
                [*command, *map(os.fsdecode, request.arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=request.folder or None,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        stack.callback(Watchdog(-self._process.pid, "KILL", str(folder.secrets)).dismiss)

    def _watch(self) -> None:
        pumps = [
            threading.Thread(target=self._pump, args=(pipe, is_error), daemon=True)
            for pipe, is_error in ((self._process.stdout, False), (self._process.stderr, True))
        ]
        for pump in pumps:
            pump.start()
        while not self._has_exited():
            self._tick(time.monotonic())
        self._kill_children()
        self._output.stop_waiting()
        for pump in pumps:
            pump.join(_DRAINING_S)
        self._cleanup.close()
        self._ended_at = time.monotonic()
        # Before a reader can learn of the end, and have the coordinator wait for its report.
        self._on_change(self)
        self._output.complete()
        self.has_ended.set()
        if self._asked.is_unnamed:
            while not (self.is_forgotten or self._is_forsaken(time.monotonic())):
                time.sleep(_TICK_S)
            self._forget()

    def _forget(self) -> None:
        if self._asked.is_unnamed and not self.is_running:
            self.is_forgotten = True
            self._on_change(self)

    def _has_exited(self) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_TICK_S)
        return self._process.returncode is not None

    def _is_forsaken(self, now: float) -> bool:
        return not self._asked.is_detached and now - self._owner_seen_at > runs.OWNER_SILENCE_S

    def _tick(self, now: float) -> None:
        if self._is_forsaken(now):
            self._output.lose_owner()
            silence = f"{runs.OWNER_SILENCE_S:g} s"
            self.cancel(f"`afield run` was silent for {silence}, and had no --detach")
        age_s = now - self._cancel[0] if self._cancel else -math.inf
        if age_s > _UNWINDING_S:
            # Any byte asks it to keep its arrays and end. It answers with one, if it can.
            with contextlib.suppress(OSError):
                if not self._was_hurried:
                    self._was_hurried = True
                    self._control.send(b"\0")
                self._is_keeping |= bool(self._control.recv(1))
            if age_s > _UNWINDING_S + (_KEEPING_S if self._is_keeping else _BEGINNING_S):
                self._signal(signal.SIGKILL)

    def _say(self, line: str) -> None:
        self._output.add(os.fsencode(f"afield: {line}\n"), is_error=True)

    def _pump(self, pipe: IO[bytes], is_error: bool) -> None:
        with pipe:
            while data := os.read(pipe.fileno(), 2**16):
                self._output.add(data, is_error=is_error)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, number)

    def _kill_children(self) -> None:
        """One that has left the process group is known by its environment, where there is /proc."""
        self._signal(signal.SIGKILL)
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if self._mark in path.read_bytes().split(b"\0"):
                    os.kill(int(path.parent.name), signal.SIGKILL)


def _client_environment(settings: WorkerSettings, folder: Path) -> dict[str, str]:
    """The worker's own variables, with those by which `af.connect()` joins its cluster."""
    access = settings.access
    given = dict.fromkeys(_CLIENT_VARIABLES, "")
    given |= {"ADDRESS": str(settings.coordinator), "TOKEN": access.token or ""}
    given |= {"NO_TLS": str(not access.tls).lower(), "PROGRESS": "false"}
    for kind in ("ca", "cert", "key"):
        if pem := getattr(access.own, kind, None):
            (folder / kind).write_bytes(pem)
            given[f"TLS_{kind.upper()}"] = str(folder / kind)
    return os.environ | {f"AFIELD_{name}": value for name, value in given.items()}
