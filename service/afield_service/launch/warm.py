"""The warm cluster: one for each user and host, which stays up between programs.

`afield up --detach` runs its own command line again in a new session. That process is the cluster.
"""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO

from afield_proto import warm
from afield_proto.address import Address
from afield_service.settings import DURATION, SWITCH, Option, SettingsError, WorkerSettings

if TYPE_CHECKING:
    from afield_service.coordinator.service import Coordinator

# The descriptor of the start lock. It also tells the command that it is the detached one.
_START_LOCK = "_AFIELD_START_LOCK"
_START_TIMEOUT_S = 120.0
_STOP_GRACE_S = 10.0
_POLL_S = 0.01
_WATCH_S = 0.5
# For a client that has read the record, and has not yet connected.
_LAST_CALL_S = 1.0
# For the client that started it, however short the idle timeout is.
_FIRST_CALL_S = 10.0

OPTIONS = {
    "detach": Option(
        "--detach", SWITCH, "false", "Leave it running as the warm cluster, on a free port."
    ),
    "idle_timeout_s": Option(
        "--idle-timeout", DURATION, "30m", "The warm cluster ends after this long with no context."
    ),
}.items()


def is_detached() -> bool:
    return _START_LOCK in os.environ


def ensure(arguments: list[str]) -> str:
    """Run `afield ARGUMENTS` as the warm cluster, unless there is one, and say which it was."""
    with _start_lock() as lock:
        if record := warm.find():
            return (
                f"The warm cluster is already up at {record.address}, with {record.workers} "
                "worker(s) and its own settings. `afield down` ends it."
            )
        # Stale, or another installation's, whose cluster then ends with its last context.
        warm.record_path().unlink(missing_ok=True)
        log_path = warm.folder() / "cluster.log"
        log_path.unlink(missing_ok=True)
        with open(log_path, "xb", opener=_private) as log:
            cluster = subprocess.Popen(
                [sys.executable, "-P", "-m", "afield_service", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # So that the lock holds even if this process is killed.
                pass_fds=[lock.fileno()],
                env=os.environ | {_START_LOCK: str(lock.fileno())},
                start_new_session=True,
            )
        if not _wait(lambda: warm.find() or cluster.poll() is not None, _START_TIMEOUT_S):
            cluster.kill()
        if record := warm.find():
            return f"afield is ready at {record.address}. Connect with af.connect(reuse=True)."
        lines = log_path.read_text(errors="replace").splitlines()
        errors = [line.removeprefix("Error: ") for line in lines if line.startswith("Error: ")]
        raise SettingsError(errors[0] if errors else f"the start failed: see {log_path}")


@dataclass(frozen=True)
class Keeper:
    workers: int
    settings: WorkerSettings
    tls_files: list[str | None]
    idle_timeout_s: float

    async def keep(self, coordinator: "Coordinator", address: Address) -> None:
        assert self.settings.access.token
        record = warm.Record(
            installation=warm.installation(),
            pid=os.getpid(),
            address=str(address),
            token=self.settings.access.token,
            tls_files=[
                path and os.path.abspath(os.path.expanduser(path)) for path in self.tls_files
            ],
            workers=self.workers,
            memory_limit_bytes=self.settings.memory_limit_bytes,
            threads=self.settings.threads,
            backend=self.settings.backend,
        )
        await _keep(record, coordinator, self.idle_timeout_s)


async def _keep(record: warm.Record, coordinator: "Coordinator", idle_timeout_s: float) -> None:
    """Publish the record, and return when the cluster has no more use."""
    draft = warm.folder() / "cluster.draft"
    draft.unlink(missing_ok=True)
    # Never closed: the lock ends with the process, which is what `stop` waits for.
    descriptor = _private(str(draft), os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    with open(descriptor, "wb", closefd=False) as file:
        warm.try_lock(file)
        file.write(record.encode())
    draft.replace(warm.record_path())
    os.close(int(os.environ.pop(_START_LOCK)))

    published_at = time.monotonic()

    def is_wanted() -> bool:
        age_s = time.monotonic() - published_at
        if coordinator.idle_s > age_s:
            return age_s < max(idle_timeout_s, _FIRST_CALL_S)
        return coordinator.idle_s < idle_timeout_s

    try:
        while (
            os.fstat(descriptor).st_nlink
            and is_wanted()
            and len(coordinator.membership.workers) >= record.workers
        ):
            await asyncio.sleep(_WATCH_S)
    finally:
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), warm.record_path().stat()):
                warm.record_path().unlink()
    await asyncio.sleep(_LAST_CALL_S)
    while not coordinator.idle_s:
        await asyncio.sleep(_WATCH_S)


def stop() -> str | None:
    """End the warm cluster, whichever installation started it, and give the address that it had."""
    if (file := warm.open_live_record()) is None:
        return None
    with file:
        try:
            # Every release keeps these two fields.
            fields = json.load(file)
            pid, address = int(fields["pid"]), str(fields["address"])
        except (KeyError, TypeError, ValueError):
            raise SettingsError(
                f"{file.name} is damaged. Remove it, which also ends its cluster."
            ) from None
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
            if _wait(lambda: warm.try_lock(file, shared=True), _STOP_GRACE_S):
                return address
    raise SettingsError(f"the warm cluster, process {pid}, does not end")


@contextlib.contextmanager
def _start_lock() -> Iterator[BinaryIO]:
    folder = warm.folder()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with open(folder / "start.lock", "ab", opener=_private) as lock:
            if not _wait(lambda: warm.try_lock(lock), _START_TIMEOUT_S):
                raise SettingsError(f"another start is stuck: see {folder / 'cluster.log'}")
            yield lock
    except OSError as error:
        raise SettingsError(
            f"cannot keep the warm cluster's record in {folder}: {error.strerror}. "
            "Choose another folder with AFIELD_STATE_DIR."
        ) from None


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _wait(condition: Callable[[], object], timeout_s: float) -> bool:
    give_up_at = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > give_up_at:
            return False
        time.sleep(_POLL_S)
    return True
