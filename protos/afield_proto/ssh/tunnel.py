"""`Tunnel`, a port on this machine's loopback that leads to the warm cluster of another."""

import contextlib
import socket
import threading

from afield_core import awake
from afield_core.errors import AfieldError, AuthenticationError, ClusterUnreachableError
from afield_proto import warm_launch, warm_start
from afield_proto.endpoint.address import Address
from afield_proto.ssh.address import SshAddress
from afield_proto.ssh.login import Login, say
from afield_proto.warm import ClusterRecord

# The default of `cluster_deadline`. A laptop that wakes up needs time for its network and its user.
DEADLINE_S = 300.0
# A line that brings nothing for so long after a new connection is taken for dead.
_SILENCE_S = 8.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.2, 5.0
# Servers lock out whoever fails to log in too often.
_PAUSE_AFTER_REFUSAL_S = 60.0


class _Entrance(Address):
    """The tunnel's own port, which goes by the address that its user wrote."""

    label: str

    def __str__(self) -> str:
        return self.label


class Tunnel:
    """Logs in, finds or starts the cluster there, and logs in again when the line has broken.

    afield-entrance accepts gRPC's connections. It dials again only for one of those, so a program
    that is suspended does not. Any thread may `close`, which `_lock` orders against a new login.
    """

    def __init__(
        self,
        target: SshAddress,
        python: str | None,
        start: list[str] | None,
        timeout_s: float = warm_launch.START_TIMEOUT_S,
    ) -> None:
        """`start` has the flags of `afield up`. With None, a cluster has to be running."""
        self.target, self._python, self._timeout_s = target, python, timeout_s
        self._login = Login(target, python)
        answer = self._login.ask(timeout_s, start=start)
        self._multiplexer = self._login.tunnel()
        if not answer["record"]:
            self._login.close()
            raise ClusterUnreachableError(
                f'no cluster is up on {target}. af.connect("{target}") and `afield run` start one.'
            )
        self.record, self.home = ClusterRecord(**answer["record"]), str(answer["home"])
        self.was_running = bool(answer["was_running"])
        # Why the last try to dial again has failed.
        self.trouble: Exception | None = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        # Others on this machine can reach the port, and are kept out by the cluster's TLS.
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = _Entrance(*self._listener.getsockname())
        self.address.label = str(target)
        threading.Thread(target=self._accept, name="afield-entrance", daemon=True).start()

    @classmethod
    def to_cluster(
        cls,
        target: SshAddress,
        python: str | None,
        workers: int,
        flags: dict[str, str],
        timeout_s: float = warm_launch.START_TIMEOUT_S,
    ) -> "Tunnel":
        """To a cluster that is as asked, and is started if need be."""
        tunnel = cls(target, python, warm_launch.arguments(workers, flags), timeout_s)
        with contextlib.ExitStack() as on_error:
            on_error.callback(tunnel.close)
            if problem := warm_start.mismatch(tunnel.record, workers, flags):
                raise ValueError(
                    f"the cluster on {target} {problem}. Take it as it is, or end it and all that "
                    f"it keeps with `afield down --address {target}`, and connect again."
                )
            on_error.pop_all()
        return tunnel

    def has_exited(self) -> bool:
        """Whether the cluster is known to be gone."""
        return self._multiplexer.was_refused

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        self._multiplexer.close()
        self._login.close()
        # Closing the listener would not wake its thread on every system.
        with contextlib.suppress(OSError):
            socket.create_connection(self.address, 1).close()

    def close_lifeline(self) -> None:
        self._login.close_lifeline()

    def _accept(self) -> None:
        pause_s, frames, asked_at = _FIRST_PAUSE_S, -1, 0.0
        with self._listener:
            while not self._closed.is_set():
                try:
                    connection, _ = self._listener.accept()
                except OSError:
                    self._closed.wait(_FIRST_PAUSE_S)
                    continue
                if frames != self._multiplexer.frames_received:
                    frames, asked_at = self._multiplexer.frames_received, awake.now()
                elif awake.now() - asked_at > _SILENCE_S:
                    self._multiplexer.close()
                if self._multiplexer.is_closed and not self.has_exited():
                    self._dial_again()
                    asked_at = awake.now()
                self._multiplexer.open(connection)
                if isinstance(self.trouble, AuthenticationError):
                    self._closed.wait(_PAUSE_AFTER_REFUSAL_S)
                elif self.trouble:
                    self._closed.wait(pause_s)
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S) if self.trouble else _FIRST_PAUSE_S

    def _dial_again(self) -> None:
        self._login.close()
        try:
            with self._lock:
                if self._closed.is_set():
                    return
                self._login = Login(self.target, self._python)
            self._login.ask(self._timeout_s, resume=self.record.address)
        except (AfieldError, OSError) as error:
            if not (self.trouble or self._closed.is_set()):
                say(f"the line to {self.target} is down. Dialling again.")
            self.trouble = error
            return
        self._multiplexer, self.trouble = self._login.tunnel(), None
