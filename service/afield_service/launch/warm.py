"""Starts and ends the warm cluster: one for each user and host, which stays up between programs.

`afield up --detach` runs its own command line again in a new session. That process is the cluster.
"""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from afield_proto import warm, warm_state
from afield_proto.warm_state import StateFile
from afield_service.config.options import DURATION, SWITCH, Option
from afield_service.config.settings import SettingsError
from afield_service.launch.warm_supervisor import START_LOCK, open_start_lock

_START_TIMEOUT_S = 120.0
_STOP_GRACE_S = 10.0
_PICK_UP_S = 30.0
_POLL_S = 0.01

OPTIONS = {
    "detach": Option(
        "--detach", SWITCH, "false", "Leave it running as the warm cluster, on a free port."
    ),
    "idle_timeout_s": Option(
        "--idle-timeout",
        DURATION,
        "30m",
        "The warm cluster ends after this long with no context, unless anything is kept by name.",
    ),
}


def ensure(arguments: list[str]) -> str:
    """Run `afield ARGUMENTS` as the warm cluster, unless there is one, and say which it was."""
    with _start_lock() as lock:
        if record := warm.find():
            return (
                f"The warm cluster is already up at {record.address}, with {record.workers} "
                "worker(s) and its own settings. `afield down` ends it."
            )
        if refusal := warm_state.foreign_refusal():
            raise SettingsError(refusal)
        # Stale, or another installation's, whose cluster then ends with its last context.
        warm.record_path().unlink(missing_ok=True)
        log_path = warm.folder() / "cluster.log"
        log_path.unlink(missing_ok=True)
        with open(log_path, "xb", opener=warm.open_privately) as log:
            cluster = subprocess.Popen(
                [sys.executable, "-P", "-m", "afield_service", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # So that the lock holds even if this process is killed.
                pass_fds=[lock.fileno()],
                env=os.environ | {START_LOCK: str(lock.fileno())},
                start_new_session=True,
            )
        if not _wait(lambda: warm.find() or cluster.poll() is not None, _START_TIMEOUT_S):
            cluster.kill()
        if record := warm.find():
            return f"afield is ready at {record.address}. Connect with af.connect(reuse=True)."
        lines = log_path.read_text(errors="replace").splitlines()
        errors = [line.removeprefix("Error: ") for line in lines if line.startswith("Error: ")]
        raise SettingsError(errors[0] if errors else f"the start failed: see {log_path}")


class StoppedCluster(NamedTuple):
    """What `afield down` reports of the warm cluster that it has ended."""

    address: str
    # What its containers held, a line for each.
    listing: str
    variables_saved: int


def stop(save_to: Path | None = None) -> StoppedCluster | None:
    """End the warm cluster, whichever installation started it. If it cannot save, it stays up."""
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
        saved = _have_saved(file, pid, save_to) if save_to else 0
        listing = warm_state.listing(pid)
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
            if _wait(lambda: warm.try_lock(file, shared=True), _STOP_GRACE_S):
                StateFile.LISTING.path(pid).unlink(missing_ok=True)
                return StoppedCluster(address, listing, saved)
    raise SettingsError(f"the warm cluster, process {pid}, does not end")


def _have_saved(record: BinaryIO, pid: int, path: Path) -> int:
    """The cluster writes the file itself, since this release may not speak its protocol."""
    request = StateFile.SAVE_REQUEST.path(pid)
    reply = StateFile.SAVE_REPLY.path(pid)
    with _start_lock():
        try:
            reply.unlink(missing_ok=True)
            StateFile.SAVE_REQUEST.write(pid, path=str(path.expanduser().resolve()))
            if _wait(lambda: not request.exists(), _PICK_UP_S):
                _wait(lambda: reply.exists() or warm.try_lock(record, shared=True), math.inf)
            outcome = StateFile.SAVE_REPLY.read(pid) or {"error": "it does not answer"}
        finally:
            request.unlink(missing_ok=True)
            reply.unlink(missing_ok=True)
    if "error" in outcome:
        cause = str(outcome["error"]).rstrip(".")
        raise SettingsError(
            f"the warm cluster did not save its variables to {path}: {cause}. It was "
            "not ended. Try again, or discard them with `afield down`."
        )
    return int(outcome["variables"])


@contextlib.contextmanager
def _start_lock() -> Iterator[BinaryIO]:
    folder = warm.folder()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with open_start_lock() as lock:
            if not _wait(lambda: warm.try_lock(lock), _START_TIMEOUT_S):
                raise SettingsError(f"another start is stuck: see {folder / 'cluster.log'}")
            yield lock
    except OSError as error:
        raise SettingsError(
            f"cannot keep the warm cluster's record in {folder}: {error.strerror}. "
            "Choose another folder with AFIELD_STATE_DIR."
        ) from None


def _wait(condition: Callable[[], object], timeout_s: float) -> bool:
    give_up_at = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > give_up_at:
            return False
        time.sleep(_POLL_S)
    return True
