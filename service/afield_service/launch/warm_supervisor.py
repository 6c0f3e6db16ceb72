"""The warm cluster's own side: it publishes its record, and ends itself when nobody needs it."""

import asyncio
import contextlib
import importlib
import logging
import os
import sys
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from afield_core.errors import AfieldError, ContextLostError
from afield_proto import warm
from afield_proto.endpoint.address import Address
from afield_proto.endpoint.tls import Certificates
from afield_proto.ssh import release
from afield_proto.warm_state import StateFile
from afield_service.config.settings import WorkerSettings
from afield_service.status import named_contexts, summary, text

if TYPE_CHECKING:
    from afield_service.coordinator.service import Coordinator

_log = logging.getLogger("afield.coordinator")
# The descriptor of the start lock. It also tells the command that it is the detached one.
START_LOCK = "_AFIELD_START_LOCK"
_WATCH_S = 0.5
# For a client that has read the record, and has not yet connected.
_LAST_CALL_S = 1.0
# For the client that started it, however short the idle timeout is.
_FIRST_CALL_S = 10.0
_NAMES_LISTED = 50
_MOST_RESTARTS = 100


def is_detached() -> bool:
    return START_LOCK in os.environ


def open_start_lock() -> BinaryIO:
    """The file whose flock a process must hold to replace the record."""
    return open(warm.folder() / "start.lock", "ab", opener=warm.open_privately)


@dataclass(frozen=True)
class WarmSupervisor:
    """Decides when the warm cluster ends, in a task on its coordinator's event loop."""

    workers: int
    settings: WorkerSettings
    idle_timeout_s: float

    async def supervise(
        self, coordinator: "Coordinator", address: Address, restart: Callable[[], int]
    ) -> None:
        """Returns when the cluster should end."""
        files, published_at = _ClusterFiles(self._record(address), coordinator), time.monotonic()
        os.close(int(os.environ.pop(START_LOCK)))
        listed_at, restarts = published_at, 0
        try:
            while time.monotonic() - listed_at < _LAST_CALL_S or not coordinator.idle_s:
                await asyncio.sleep(_WATCH_S)
                try:
                    await files.poll()
                    # A new cluster cannot take the place of one that keeps names.
                    if coordinator.named_contexts.holders.names and restarts < _MOST_RESTARTS:
                        restarts += restart()
                except Exception:
                    # Ending the cluster would lose what it holds.
                    _log.exception("the warm cluster cannot attend to its files")
                if files.is_published:
                    listed_at = time.monotonic()
                    if not self._is_wanted(coordinator, published_at):
                        files.unpublish()
            await files.rescue()
        finally:
            files.unpublish()

    def _is_wanted(self, coordinator: "Coordinator", published_at: float) -> bool:
        # A lost variable counts too: a new cluster would start it again, and not say so.
        contexts = coordinator.named_contexts
        if len(coordinator.names.table) or contexts.holders.names or contexts.is_taking:
            return True
        if len(coordinator.membership.workers) < self.workers:
            return False
        age_s = time.monotonic() - published_at
        if coordinator.idle_s > age_s:
            return age_s < max(self.idle_timeout_s, _FIRST_CALL_S)
        return coordinator.idle_s < self.idle_timeout_s

    def _record(self, address: Address) -> warm.ClusterRecord:
        access = self.settings.access.with_certificates()
        assert access.token
        held = access.own or access.ready_made or Certificates(None, None, None)
        return warm.ClusterRecord(
            installation=warm.installation(),
            release=release.digest(),
            python=sys.executable,
            pid=os.getpid(),
            address=str(address),
            token=access.token,
            tls=access.tls,
            is_derived=access.is_derived,
            certificates=[(pem or b"").decode("latin-1") for pem in astuple(held)],
            workers=self.workers,
            memory_limit_bytes=self.settings.memory_limit_bytes,
            threads=self.settings.threads,
            backend=self.settings.backend,
        )


class _ClusterFiles:
    """Keeps the warm cluster's files: its record, the list of what it holds, and requests to save.

    Only the coordinator's event loop uses it. The start lock keeps other processes from replacing
    the cluster while it takes on its first name.
    """

    def __init__(self, record: warm.ClusterRecord, coordinator: "Coordinator") -> None:
        self._record, self._names, self._pid = record, coordinator.names, record.pid
        self._coordinator, self._holders = coordinator, coordinator.named_contexts.holders
        self._listed: object = None
        for stale in warm.folder().glob("cluster-*"):
            stale.unlink(missing_ok=True)
        self._publish()
        self._names.table.may_grow, self._names.on_change = self._may_hold, self._list

    @property
    def is_published(self) -> bool:
        return bool(os.fstat(self._descriptor).st_nlink)

    def unpublish(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(self._descriptor), warm.record_path().stat()):
                warm.record_path().unlink()
        StateFile.LISTING.path(self._pid).unlink(missing_ok=True)

    async def poll(self) -> None:
        self._list()
        if self._listed:
            # It takes NumPy, so it waits until here, but no longer: an upgrade may replace it.
            importlib.import_module("afield_service.launch.saving")
        if request := StateFile.SAVE_REQUEST.read(self._pid):
            StateFile.SAVE_REQUEST.path(self._pid).unlink(missing_ok=True)
            StateFile.SAVE_REPLY.write(self._pid, **await self._save(Path(request["path"])))

    async def rescue(self) -> None:
        """For a cluster that has to end, since its record was removed."""
        if self._holders.names or any(not holding.is_resource for holding in self._names.table):
            path = warm.folder() / f"rescued-{self._pid}.safetensors"
            _log.warning("the record is gone; saving to %s: %s", path, await self._save(path))

    async def _save(self, path: Path) -> dict[str, object]:
        try:
            from afield_service.launch import saving

            return {"variables": await saving.save(self._coordinator, path)}
        except (AfieldError, ImportError, ValueError) as error:
            return {"error": str(error)}
        except OSError as error:
            return {"error": error.strerror}

    def _publish(self) -> None:
        draft = warm.folder() / "cluster.draft"
        draft.unlink(missing_ok=True)
        # Never closed: the lock ends with the process, which is what `afield down` waits for.
        self._descriptor = warm.open_privately(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        with open(self._descriptor, "wb", closefd=False) as file:
            warm.try_lock(file)
            file.write(self._record.encode())
        draft.replace(warm.record_path())

    def _may_hold(self) -> bool:
        """A start reads the list under the start lock, so it sees this name or has come first."""
        if self._listed and self.is_published:
            return True
        try:
            with open_start_lock() as lock:
                if not warm.try_lock(lock):
                    return False
                if not self.is_published:
                    self._publish_again()
                StateFile.LISTING.write(self._pid, count=1, lines=["a new name"])
        except OSError as error:
            raise _would_lose(f"cannot write to {warm.folder()} ({error.strerror})") from None
        self._listed = True
        return True

    def _publish_again(self) -> None:
        if successor := warm.open_live_record():
            successor.close()
            raise _would_lose("has been replaced by another")
        self._publish()

    def _list(self) -> None:
        contexts, held = self._holders.names, self._names.describe(_NAMES_LISTED)
        count = len(self._names.table) + len(contexts)
        lines = [text.in_words(summary.named(each)) for each in held]
        for name in contexts[:_NAMES_LISTED]:
            parts = [*self._holders.lost(name), *self._holders.reported(name)]
            entry = named_contexts.entry(name, parts, None)
            lines.append(text.context_in_words(entry, is_held=bool(self._holders.holder(name))))
        listed = (count, lines) if count else None
        if listed == self._listed or (not count and self._coordinator.named_contexts.is_taking):
            return
        # It is tried again soon. Until then the last list stands.
        with contextlib.suppress(OSError):
            if count:
                StateFile.LISTING.write(self._pid, count=count, lines=lines)
            else:
                StateFile.LISTING.path(self._pid).unlink(missing_ok=True)
            self._listed = listed


def _would_lose(problem: str) -> ContextLostError:
    return ContextLostError(
        f"this warm cluster {problem}, so it could not keep anything under a name. "
        "Call af.connect(reuse=True) again."
    )
