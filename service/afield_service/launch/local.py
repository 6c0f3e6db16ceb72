"""A coordinator in this process, with workers as its children."""

import asyncio
import contextlib
import dataclasses
import pickle
import subprocess
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from afield_proto.address import Address
    from afield_service.coordinator.service import Coordinator
    from afield_service.settings import CoordinatorSettings, WorkerSettings

_STOP_GRACE_S = 2.0


@contextlib.contextmanager
def worker_processes(count: int) -> Iterator[list[subprocess.Popen[bytes]]]:
    """Workers that do their imports, and then wait for their settings.

    Each ends when its standard input does, so none outlives this process. They get a process group
    of their own, which keeps a terminal's Ctrl-C from reaching them out of turn.
    """
    command = [sys.executable, "-P", "-m", "afield_service.launch.child"]
    children: list[subprocess.Popen[bytes]] = []
    try:
        for _ in range(count):
            children.append(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, process_group=0)
            )
        yield children
    finally:
        for child in children:
            child.kill()
        for child in children:
            child.wait()


async def serve(
    children: list[subprocess.Popen[bytes]],
    coordinator_settings: "CoordinatorSettings",
    worker_settings: "WorkerSettings",
    log_level: str,
    on_ready: Callable[["Address"], None],
    until: Callable[["Coordinator", "Address"], Awaitable[None]] | None = None,
) -> None:
    """Run the cluster until SIGTERM or Ctrl-C, or until `until` returns."""
    # Imported only now, so that the children start on their own imports first.
    from afield_service.coordinator import daemon
    from afield_service.settings import SettingsError

    stop, loop = daemon.stop_signal(), asyncio.get_running_loop()
    exits = [asyncio.Event() for _ in children]
    async with daemon.running(coordinator_settings) as (coordinator, address):
        listen = coordinator_settings.listen
        nearby = address._replace(host="localhost" if listen.is_wildcard else listen.host)
        digits = len(str(len(children) - 1))
        for index, (child, exited) in enumerate(zip(children, exits, strict=True)):
            name = f"worker-{index:0{digits}}"
            settings = dataclasses.replace(
                worker_settings, coordinator=nearby, listen=listen._replace(port=0), name=name
            )
            assert child.stdin
            with contextlib.suppress(BrokenPipeError):
                pickle.dump((settings, log_level), child.stdin)
                child.stdin.flush()
            threading.Thread(target=_reap, args=(child, loop, exited), daemon=True).start()

        joined = asyncio.create_task(coordinator.until_joined(len(children)))
        mishaps = [asyncio.create_task(event.wait()) for event in (stop, *exits)]
        await asyncio.wait([joined, *mishaps], return_when=asyncio.FIRST_COMPLETED)
        if joined.done():
            on_ready(address)
            if until:
                keeper = asyncio.ensure_future(until(coordinator, nearby))
                keeper.add_done_callback(lambda _: stop.set())
        elif not stop.is_set():
            raise SettingsError("a worker exited before it joined; its message is above")
        await stop.wait()
        for child in children:
            child.terminate()
        if children:
            await asyncio.wait(mishaps, timeout=_STOP_GRACE_S)


def _reap(
    child: subprocess.Popen[bytes], loop: asyncio.AbstractEventLoop, exited: asyncio.Event
) -> None:
    child.wait()
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(exited.set)
