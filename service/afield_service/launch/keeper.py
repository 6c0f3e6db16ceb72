"""Inside the warm cluster: publishes its record, and decides when it has no more use."""

import asyncio
import contextlib
import os
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from afield_proto import warm
from afield_proto.address import Address
from afield_service.settings import WorkerSettings

if TYPE_CHECKING:
    from afield_service.coordinator.service import Coordinator

# The descriptor of the start lock. It also tells the command that it is the detached one.
START_LOCK = "_AFIELD_START_LOCK"
_WATCH_S = 0.5
# For a client that has read the record, and has not yet connected.
_LAST_CALL_S = 1.0
# For the client that started it, however short the idle timeout is.
_FIRST_CALL_S = 10.0


def is_detached() -> bool:
    return START_LOCK in os.environ


def open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


@dataclass(frozen=True)
class Keeper:
    workers: int
    settings: WorkerSettings
    tls_files: list[str | None]
    idle_timeout_s: float

    async def keep(self, coordinator: "Coordinator", address: Address) -> None:
        """Returns when the cluster should end."""
        descriptor, published_at = _publish(self._record(address)), time.monotonic()
        try:
            while os.fstat(descriptor).st_nlink and self._is_wanted(coordinator, published_at):
                await asyncio.sleep(_WATCH_S)
        finally:
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), warm.record_path().stat()):
                    warm.record_path().unlink()
        await asyncio.sleep(_LAST_CALL_S)
        while not coordinator.idle_s:
            await asyncio.sleep(_WATCH_S)

    def _is_wanted(self, coordinator: "Coordinator", published_at: float) -> bool:
        if len(coordinator.membership.workers) < self.workers:
            return False
        age_s = time.monotonic() - published_at
        if coordinator.idle_s > age_s:
            return age_s < max(self.idle_timeout_s, _FIRST_CALL_S)
        return coordinator.idle_s < self.idle_timeout_s

    def _record(self, address: Address) -> warm.Record:
        assert self.settings.access.token
        return warm.Record(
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


def _publish(record: warm.Record) -> int:
    """Gives the record's descriptor."""
    draft = warm.folder() / "cluster.draft"
    draft.unlink(missing_ok=True)
    # Never closed: the lock ends with the process, which is what `afield down` waits for.
    descriptor = open_privately(str(draft), os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    with open(descriptor, "wb", closefd=False) as file:
        warm.try_lock(file)
        file.write(record.encode())
    draft.replace(warm.record_path())
    os.close(int(os.environ.pop(START_LOCK)))
    return descriptor
