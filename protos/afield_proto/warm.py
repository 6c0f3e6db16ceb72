"""Finds a user's warm cluster, the one that stays up between programs, by its record on disk.

The cluster holds a lock on its record for as long as it runs. So a record is stale exactly when it
can be locked, whatever has become of its process ID and its port.
"""

import contextlib
import json
import os
import socket
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO

from afield_core.errors import AuthenticationError, ClusterUnreachableError
from afield_proto.endpoint import tokens
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.endpoint.tls import Certificates
from afield_proto.systems import IS_POSIX
from afield_proto.transports.rpc import PROTOCOL_VERSION


@dataclass(frozen=True)
class ClusterRecord:
    """The contents of `cluster.json`: the warm cluster's address, credentials and settings."""

    installation: str
    # For a client that comes over SSH: the digest of its code, and the Python that runs it.
    release: str
    python: str
    pid: int
    address: str
    token: str = field(repr=False)
    tls: bool
    # Whether the certificates come from the token.
    is_derived: bool
    # The authority, a certificate and its key. Making them would take longer than attaching does.
    certificates: list[str] = field(repr=False)
    workers: int
    memory_limit_bytes: int | None
    threads: int | None
    backend: str

    @property
    def access(self) -> Access:
        held = Certificates(*(text.encode("latin-1") or None for text in self.certificates))
        if self.is_derived:
            return Access(self.token, ready_made=held)
        return Access(self.token, self.tls, held if self.tls else None)

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()


def installation() -> str:
    """Differs between environments, and after an upgrade, even one that keeps the version."""
    return f"{sys.prefix} protocol {PROTOCOL_VERSION} of {os.stat(__file__).st_mtime_ns}"


def folder() -> Path:
    """One for each host, since hosts often share a home."""
    return tokens.state_folder() / socket.gethostname()


def record_path() -> Path:
    return folder() / "cluster.json"


def open_privately(path: str | Path, flags: int) -> int:
    """An `opener` that makes a file which only its user can read."""
    return os.open(path, flags, 0o600)


def try_lock(file: BinaryIO, *, shared: bool = False) -> bool:
    """Take the file's flock, if that needs no wait. It lasts until all its descriptors are closed.

    filelock cannot do this job. It has no shared flock, so two clients that try a stale record at
    once would each take the other for the cluster. And leaving a FileLock unlocks it for the child
    that has inherited it too.
    """
    # Imported here, since a client that starts no cluster may run where there is no such module.
    import fcntl

    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def open_live_record() -> BinaryIO | None:
    """The record, if its cluster is running."""
    if not IS_POSIX:
        return None
    try:
        file = (path := record_path()).open("rb")
    except (FileNotFoundError, NotADirectoryError, tokens.NoHomeError):
        return None
    except OSError as error:
        raise ClusterUnreachableError(
            f"cannot read {path}: {error.strerror}. Choose another folder with AFIELD_STATE_DIR."
        ) from None
    if try_lock(file, shared=True):
        file.close()
        return None
    if not tokens.is_private(os.fstat(file.fileno())):
        file.close()
        raise AuthenticationError(
            f"{path} holds a token, and is not yours alone. Remove it, which also ends its cluster."
        )
    return file


def find() -> ClusterRecord | None:
    """The running warm cluster, unless another installation of afield started it."""
    if (file := open_live_record()) is None:
        return None
    with file:
        try:
            record = ClusterRecord(**json.load(file))
        except (TypeError, ValueError):
            return None
    return record if record.installation == installation() else None


def access_to(address: Address) -> Access | None:
    """How to enter the warm cluster, if that is what listens at `address`."""
    # A folder that cannot be read holds no cluster of this user's.
    with contextlib.suppress(ClusterUnreachableError):
        if record := find():
            warm = Address.parse(record.address)
            are_local = warm.is_loopback and address.is_loopback
            if warm.port == address.port and (are_local or warm.host == address.host):
                return record.access
    return None
