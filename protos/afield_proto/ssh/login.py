"""Runs one `ssh` process, starts `far_end.py` through it, and talks to that."""

import base64
import contextlib
import importlib.util
import io
import json
import secrets
import shlex
import shutil
import subprocess
import sys
import threading
from collections import deque
from pathlib import Path
from typing import Any

from afield_core import awake
from afield_core.errors import ClusterUnreachableError
from afield_proto import notices
from afield_proto.ssh import causes, release
from afield_proto.ssh.address import SshAddress
from afield_proto.ssh.multiplexer import Multiplexer, write_all
from afield_proto.systems import IS_POSIX
from afield_proto.watchdog import Watchdog

_OLDEST_PYTHON, _NEWEST_TRIED = 11, 16
# In the order of their imports.
_FAR_MODULES = (
    "afield_core.errors",
    "afield_proto.endpoint.tokens",
    "afield_proto.warm_launch",
    "afield_proto.ssh.release",
    "afield_proto.ssh.environment",
    "afield_proto.ssh.multiplexer",
    "afield_proto.ssh.far_end",
)
# They undo settings that are meant for a login by hand. None of them concerns keys.
_OPTIONS = (
    *("-T", "-e", "none", "-o", "RemoteCommand=none", "-o", "ClearAllForwardings=yes"),
    *("-o", "ServerAliveInterval=10", "-o", "ConnectTimeout=30"),
    # It uses a master connection that is there. As one, it would take others' sessions with it.
    *("-o", "ControlMaster=no"),
)
# The login shell may be of any kind, so it is given one word, and `sh` reads this. It is one
# compound command, so `sh` has read all of it before Python takes the input over.
_SCRIPT = """{{ cd; old=
for python in {pythons}; do
  if [ -x "$python/bin/python" ]; then python=$python/bin/python; fi
  minor=$("$python" -Sc 'import sys; print("%d%02d" % sys.version_info[:2])' 2>/dev/null </dev/null)
  case $minor in ''|*[!0-9]*) continue;; esac
  if [ "$minor" -ge 3{oldest} ]; then exec "$python" -Pc {boot} {marker}; fi
  if [ "$minor" -gt "${{old:-0}}" ]; then old=$minor; fi
done
printf '\\n%s{{"old_python": %s}}\\n' {marker} "${{old:-0}}"; exit; }}
"""
_BOOT = """import json, os, sys, types
os.write(1, b'\\n%s{}\\n' % sys.argv[1].encode())
sources, request = json.loads(sys.stdin.buffer.readline())
for name, source in sources:
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, name, 'exec'), vars(module))
module.main(request)
"""
# After so long a login may be waiting for its user, whom its messages tell what to do.
_QUIET_S = 4.0
_TICK_S = 0.25
_EXIT_S = 1.0
_LINES_KEPT = 50
_LONGEST_LINE = 2**20


def say(line: str) -> None:
    notices.say(causes.as_text(line))


class Login:
    """One run of the system's `ssh`, which ends with this process.

    One thread calls `ask`. Another reads what `ssh` prints, and a third times the login. Any
    thread may `close` it.
    """

    def __init__(self, address: SshAddress, python: str | None) -> None:
        self._address, self._python, self._marker = address, python, secrets.token_hex(8)
        if not (program := shutil.which("ssh")):
            raise ClusterUnreachableError(
                f"cannot reach {address}: there is no `ssh` on your PATH. Install OpenSSH's client."
            )
        command = [program, *_OPTIONS, *address.arguments, "sh"]
        # Ctrl-C is for the program alone, but `ssh` has to stay with the terminal for its prompts.
        if IS_POSIX:
            command = ["/bin/sh", "-c", 'trap "" INT; exec "$@"', "sh", *command]
        self._process = process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            creationflags=0 if IS_POSIX else getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        # The end of its input does not reach one that is at a prompt, or whose line is dead.
        self._watchdog = Watchdog(process.pid, "TERM") if IS_POSIX else None
        assert process.stdin
        self._writer, self._reader = process.stdin, _buffered(process.stdout)
        self._printed: deque[str] = deque(maxlen=_LINES_KEPT)
        self._is_in, self._has_timed_out = threading.Event(), False
        self._listening = threading.Thread(target=self._listen, daemon=True)
        self._listening.start()

    def ask(self, timeout_s: float, **request: Any) -> dict[str, Any]:
        """The far end's answer. With no fields, it has the running cluster's record, if any.

        `start` has the arguments with which to start one if need be. `command` is an `afield`
        command to run for a cluster that is up. `resume` is the address of one that was reached.
        """
        threading.Thread(target=self._time, args=(timeout_s,), daemon=True).start()
        try:
            self._send(self._script())
            request |= {"marker": self._marker, "timeout_s": timeout_s}
            request |= {"release": release.digest(), "is_python_named": bool(self._python)}
            sources = [(name, _source_of(name)) for name in _FAR_MODULES]
            self._require_python(self._hear(timeout_s).get("old_python"))
            self._is_in.set()
            self._send(json.dumps([sources, request]) + "\n")
            return self._hear_answer(timeout_s)
        except BaseException:
            self.close()
            self._reader.close()
            raise

    def tunnel(self) -> Multiplexer:
        """For after `ask`."""
        multiplexer = Multiplexer(self._reader, self._writer)

        def carry() -> None:
            with self._reader:
                multiplexer.run()
            self.close()

        threading.Thread(target=carry, name="afield-tunnel", daemon=True).start()
        return multiplexer

    def close(self) -> None:
        self._is_in.set()
        # Unlike a kill, this lets it give the terminal its echo back, and end a jump host's `ssh`.
        self._process.terminate()
        try:
            self._process.wait(_EXIT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        if self._watchdog:
            self._watchdog.dismiss()
        self._writer.close()

    def close_lifeline(self) -> None:
        """For a forked child, which must not keep its parent's `ssh` alive."""
        self._writer.close()
        if self._watchdog:
            self._watchdog.close_lifeline()

    def _script(self) -> str:
        if python := self._python:
            # A name with no slash may be a program on the PATH, or a folder in the home.
            path = python.removeprefix("~/") if python.startswith("~/") else python
            is_bare = path == python and "/" not in path and not path.startswith("-")
            pythons = [path if is_bare or path.startswith("/") else f"./{path}"]
        else:
            # A `py_function` travels only between equal minor versions.
            minors = [sys.version_info.minor, *range(_NEWEST_TRIED, _OLDEST_PYTHON - 1, -1)]
            own, *others = dict.fromkeys(f"python3.{minor}" for minor in minors)
            pythons = [own, "python3", "python", *others]
        quoted = {"pythons": shlex.join(pythons), "boot": shlex.quote(_BOOT)}
        return _SCRIPT.format(**quoted, marker=self._marker, oldest=_OLDEST_PYTHON)

    def _require_python(self, old: int | None) -> None:
        if old is None:
            return
        if self._python:
            found = f"is Python {old // 100}.{old % 100}" if old else "is no Python that runs there"
            found = f"{self._python!r} {found}"
        else:
            found = f"its Python is {old // 100}.{old % 100}" if old else "it has no Python"
            found += f", going by the PATH that `ssh {self._address.by_hand} env` shows"
        raise ClusterUnreachableError(
            f"cannot use {self._address}: {found}. afield needs Python 3.{_OLDEST_PYTHON} or "
            "newer. Install one, or give the path of one as remote_python (--remote-python)."
        )

    def _hear_answer(self, timeout_s: float) -> dict[str, Any]:
        while not (heard := self._hear(timeout_s)).get("done"):
            if error := heard.get("error"):
                lines = "\n".join(map(causes.as_text, error.splitlines()))
                lines = lines.replace("`afield down", f"`afield down --address {self._address}")
                raise ClusterUnreachableError(f"on {self._address}, {lines}")
            if line := heard.get("say"):
                say(f"on {self._address}, {line}.")
            if heard.get("wants_wheel"):
                from afield_proto.ssh import wheel

                name, content = wheel.build()
                self._send(json.dumps([name, base64.b64encode(content).decode()]) + "\n")
        return heard

    def _send(self, text: str) -> None:
        # If it has ended, `_hear` says why.
        with contextlib.suppress(OSError, ValueError):
            write_all(self._writer, text.encode(errors="surrogateescape"))

    def _hear(self, timeout_s: float) -> dict[str, Any]:
        """What has no marker is a login script's."""
        while line := self._reader.readline(_LONGEST_LINE).decode(errors="replace"):
            if line.startswith(f"{self._marker}{{"):
                return dict(json.loads(line.removeprefix(self._marker)))
            self._printed.append(line)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_S)
        self._listening.join(_EXIT_S)
        printed = "\n".join(self._printed.copy())
        if self._has_timed_out:
            raise ClusterUnreachableError(
                f"cannot reach {self._address}: the login took more than {timeout_s:g} s. Check "
                f"that `ssh {self._address.by_hand} echo ok` prints ok without asking for "
                f"anything, or pass a longer timeout.{causes.quoted(printed)}"
            )
        raise causes.explain(self._address, self._process.returncode, printed)

    def _listen(self) -> None:
        with io.TextIOWrapper(_buffered(self._process.stderr), errors="replace") as lines:
            while line := lines.readline(_LONGEST_LINE):
                self._printed.append(line)

    def _time(self, timeout_s: float) -> None:
        began_at, shown = awake.now(), set[str]()
        while not self._is_in.wait(_TICK_S):
            if awake.now() - began_at > timeout_s:
                self._has_timed_out = True
                self.close()
            elif awake.now() - began_at > _QUIET_S and self._process.poll() is None:
                for line in [x.strip() for x in self._printed.copy()]:
                    if line and line not in shown:
                        shown.add(line)
                        say(f"ssh: {line}")


def _buffered(pipe: Any) -> io.BufferedReader:
    return io.BufferedReader(pipe)


def _source_of(module: str) -> str:
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin
    return Path(spec.origin).read_text("utf-8")
