"""Connects a worker and another process of its user and host, by a socket that is in no folder.

The worker keeps a descriptor of the socket's file, and removes the file, so that no crash can leak
it. A dialler reaches it as it does a shared segment, through /proc/PID/fd, which is closed to other
users. Each end then proves that it has the token, the worker first.
"""

import contextlib
import hmac
import os
import secrets
import socket
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Iterator

from afield_core.background import ErrorGuard
from afield_core.errors import AfieldError, ClusterUnreachableError
from afield_proto import limits
from afield_proto.endpoint import identity
from afield_proto.endpoint.access import Access
from afield_proto.transports import rpc
from afield_proto.transports.unix_socket import SocketEnd, kept_from_forks
from afield_proto.v1.cluster_pb2 import LocalSocket

_IS_POSSIBLE = hasattr(os, "O_PATH") and hasattr(socket, "SO_PEERCRED")
_CREDENTIALS, _TIMEVAL = struct.Struct("iII"), struct.Struct("ll")
_NONCE_BYTES = _PROOF_BYTES = 32
_UNPROVED_CONNECTIONS = 64
_PROOF_TIMEOUT_S = 5.0
_RETRY_S = 0.1


class LocalListener:
    """A worker's socket, which admits those of its user's processes that have the token.

    afield-listener accepts for as long as the process lives, and starts an afield-stream thread for
    each connection. They share `_unproved` under `_lock`.
    """

    def __init__(
        self, access: Access, most_bytes: int, serve: Callable[[SocketEnd], object]
    ) -> None:
        """Raises OSError where there can be no such socket. `serve` may raise a refusal."""
        if not _IS_POSSIBLE:
            raise OSError("it needs Linux")
        self._access, self._most_bytes, self._serve = access, most_bytes, serve
        # Oldest first.
        self._unproved: dict[socket.socket, None] = {}
        self._lock = threading.Lock()
        name = f"afield-{secrets.token_hex(16)}"
        with contextlib.ExitStack() as on_error:
            self._socket = on_error.enter_context(kept_from_forks(socket.socket(socket.AF_UNIX)))
            with tempfile.TemporaryDirectory(prefix="afield-") as folder, _opened(folder) as short:
                # A socket's path has at most 107 bytes, and the folder's own may have more.
                self._socket.bind(path := f"{short}/{name}")
                self._socket.listen(socket.SOMAXCONN)
                os.chmod(path, 0o600)
                descriptor = os.open(path, os.O_PATH)
            on_error.pop_all()
        self.reference = LocalSocket(pid=os.getpid(), descriptor=descriptor, name=name)
        self._socket.setblocking(True)
        threading.Thread(target=self._accept_all, name="afield-listener", daemon=True).start()

    def _accept_all(self) -> None:
        guard = ErrorGuard("accept a connection")
        while True:
            with guard:
                self._accept()
                continue
            # It may be out of descriptors or threads.
            time.sleep(_RETRY_S)

    def _accept(self) -> None:
        connection = kept_from_forks(self._socket.accept()[0])
        with self._lock:
            if len(self._unproved) >= _UNPROVED_CONNECTIONS:
                del self._unproved[oldest := next(iter(self._unproved))]
                oldest.shutdown(socket.SHUT_RDWR)
            self._unproved[connection] = None
        try:
            threading.Thread(
                target=self._attend, args=(connection,), name="afield-stream", daemon=True
            ).start()
        except RuntimeError:
            self._forget(connection)
            connection.close()
            raise

    def _forget(self, connection: socket.socket) -> None:
        with self._lock:
            self._unproved.pop(connection, None)

    def _attend(self, connection: socket.socket) -> None:
        is_proved = False
        with contextlib.suppress(OSError):
            is_proved = self._take_proof(connection)
        self._forget(connection)

        def check() -> None:
            # As after an unanswered ping, it gives up its slot, and resumes when it runs again.
            if identity.is_stopped(_peer_of(connection)[0]):
                end.close()

        end, refusal = SocketEnd(connection, self._most_bytes, check), None
        try:
            if is_proved:
                _limit_reads(connection, 2 * limits.PING_INTERVAL_S)
                self._serve(end)
        except AfieldError as error:
            refusal = error.anew()
        finally:
            end.release(refusal)

    def _take_proof(self, connection: socket.socket) -> bool:
        if _peer_of(connection)[1] != os.geteuid():
            return False
        connection.settimeout(_PROOF_TIMEOUT_S)
        nonces = _exactly(connection, _NONCE_BYTES) + (own := secrets.token_bytes(_NONCE_BYTES))
        connection.sendall(own + _proof(self._access, "worker", nonces), socket.MSG_NOSIGNAL)
        given = _exactly(connection, _PROOF_BYTES)
        return hmac.compare_digest(given, _proof(self._access, "dialler", nonces))


def dial(
    reference: LocalSocket, access: Access, silence_s: float, is_closed: Callable[[], bool]
) -> SocketEnd | None:
    """A connection to the worker that has this socket, or None if it has to go over gRPC.

    After each `silence_s` without a byte, here or in `listen`, a worker that
    has been stopped raises ClusterUnreachableError, as an unanswered ping would.
    """

    def check() -> None:
        if is_closed():
            raise ClusterUnreachableError("the stream was closed")
        if identity.is_stopped(reference.pid):
            raise ClusterUnreachableError(f"process {reference.pid} is stopped")

    if not (_IS_POSSIBLE and reference.name.startswith("afield-")):
        return None
    with contextlib.suppress(OSError), contextlib.ExitStack() as on_error:
        connection = on_error.enter_context(kept_from_forks(socket.socket(socket.AF_UNIX)))
        # Opened this way, a file is not touched, whatever a false reference may lead to.
        with _opened(f"/proc/{reference.pid}/fd/{reference.descriptor}") as path:
            if not os.readlink(path).endswith(f"/{reference.name} (deleted)"):
                return None
            check()
            # A full backlog then fails, where it would have been waited for.
            connection.setblocking(False)
            connection.connect(path)
        if _peer_of(connection) != (reference.pid, os.geteuid()):
            return None
        end = SocketEnd(connection, limits.BODY_BYTES, check)
        _limit_reads(connection, silence_s)
        if _give_proof(connection, access, check):
            on_error.pop_all()
            return end
    return None


def _limit_reads(connection: socket.socket, seconds: float) -> None:
    """Python's own timeout would add a `poll` to each read."""
    timeout = _TIMEVAL.pack(*divmod(round(seconds * 10**6), 10**6))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)


def _give_proof(connection: socket.socket, access: Access, on_silence: Callable[[], None]) -> bool:
    connection.sendall(own := secrets.token_bytes(_NONCE_BYTES), socket.MSG_NOSIGNAL)
    give_up_at = time.monotonic() + _PROOF_TIMEOUT_S
    while True:
        try:
            answer = _exactly(connection, _NONCE_BYTES + _PROOF_BYTES)
            break
        except BlockingIOError:
            on_silence()
            # A worker that is out of descriptors accepts nobody, and may still be reached by gRPC.
            if time.monotonic() > give_up_at:
                return False
    nonces, given = own + answer[:_NONCE_BYTES], answer[_NONCE_BYTES:]
    if is_proved := hmac.compare_digest(given, _proof(access, "worker", nonces)):
        connection.sendall(_proof(access, "dialler", nonces), socket.MSG_NOSIGNAL)
    return is_proved


def _proof(access: Access, role: str, nonces: bytes) -> bytes:
    """Ends of different versions fail here, and gRPC then names both versions."""
    assert access.token
    message = f"afield socket {rpc.PROTOCOL_VERSION} {role} ".encode() + nonces
    return hmac.digest(access.token.encode(), message, "sha256")


def _exactly(connection: socket.socket, nbytes: int) -> bytes:
    """Each end writes its part of the proof at once, and so it arrives."""
    if len(data := connection.recv(nbytes)) != nbytes:
        raise ConnectionError("the other end gave no proof")
    return data


def _peer_of(connection: socket.socket) -> tuple[int, int]:
    """The other end's process and user, as the kernel knows them."""
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(packed)
    return pid, user


@contextlib.contextmanager
def _opened(path: str) -> Iterator[str]:
    """A short path that goes on leading to the same file."""
    descriptor = os.open(path, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)
