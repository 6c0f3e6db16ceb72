"""Runs workers as children of this process. It imports little, so that they can start first."""

import asyncio
import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from afield_service.config.settings import WorkerSettings

_STOP_GRACE_S = 2.0


class LocalWorkers:
    """A WorkerGroup of child processes.

    Only the event loop uses it. A thread for each child waits for its exit, and tells the loop.
    """

    host = "localhost"
    can_restart = True

    def __init__(self, children: list[subprocess.Popen[bytes]]) -> None:
        self._children, self.size = children, len(children)
        self._endings: list[asyncio.Future[str]] = []

    def start(self, index: int, settings: "WorkerSettings", log_level: str) -> Awaitable[str]:
        if self._children[index].returncode is not None:
            self._children[index] = _new_child()
        child, ending = self._children[index], asyncio.get_running_loop().create_future()
        assert child.stdin
        with contextlib.suppress(BrokenPipeError):
            pickle.dump((settings, log_level), child.stdin)
            child.stdin.flush()
        threading.Thread(target=_reap, args=(child, ending), daemon=True).start()
        self._endings.append(ending)
        return ending

    async def stop(self) -> None:
        for child in self._children:
            child.terminate()
        if self._endings:
            await asyncio.wait(self._endings, timeout=_STOP_GRACE_S)


@contextlib.contextmanager
def reserve(count: int) -> Iterator[LocalWorkers]:
    """Workers that do their imports, and then wait for their settings.

    Each ends when its standard input does, so none outlives this process. They get a process group
    of their own, which keeps a terminal's Ctrl-C from reaching them out of turn.
    """
    children: list[subprocess.Popen[bytes]] = []
    try:
        for _ in range(count):
            children.append(_new_child())
        yield LocalWorkers(children)
    finally:
        for child in children:
            child.kill()
        for child in children:
            child.wait()


def _new_child() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", "afield_service.launch.child"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, process_group=0)


def when_stdin_closes(action: Callable[[], object]) -> None:
    """For a child that must end with its parent: the pipe closes however the parent ends."""

    def watch() -> None:
        while os.read(0, 4096):
            pass
        action()

    threading.Thread(target=watch, name="afield-parent-watch", daemon=True).start()


def _reap(child: subprocess.Popen[bytes], ending: asyncio.Future[str]) -> None:
    child.wait()
    with contextlib.suppress(RuntimeError):
        ending.get_loop().call_soon_threadsafe(ending.set_result, "its message is above")
