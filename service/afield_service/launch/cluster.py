"""Runs a whole cluster: a coordinator in this process, and workers that this process starts."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from afield_proto.endpoint.address import Address
from afield_service.config.settings import CoordinatorSettings, SettingsError, WorkerSettings
from afield_service.coordinator import daemon
from afield_service.coordinator.service import Coordinator


class WorkerGroup(Protocol):
    """The processes or Ray actors in which a cluster's workers are started and stopped."""

    size: int
    # This host, as the workers call it.
    host: str
    # Whether `start` can be called again for a worker that has ended.
    can_restart: bool

    def start(self, index: int, settings: WorkerSettings, log_level: str) -> Awaitable[str]:
        """Start one worker. The result comes if it ends, and says how."""

    async def stop(self) -> None: ...


async def serve(
    group: WorkerGroup,
    coordinator_settings: CoordinatorSettings,
    worker_settings: WorkerSettings,
    log_level: str,
    on_ready: Callable[[Address], None],
    until: Callable[[Coordinator, Address, Callable[[], int]], Awaitable[None]] | None = None,
) -> None:
    """Run the cluster until SIGTERM or Ctrl-C, or until `until` returns.

    That is given a function which starts again the workers that have ended, and counts them.
    """
    stop = daemon.stop_signal()
    async with daemon.running(coordinator_settings) as (coordinator, address):
        listen = coordinator_settings.listen
        nearby = address._replace(host=group.host if listen.is_wildcard else listen.host)
        if not address.is_socket:
            access = worker_settings.access.with_certificates()
            worker_settings = dataclasses.replace(worker_settings, access=access)
        digits = len(str(group.size - 1))

        def start(index: int) -> asyncio.Future[str]:
            name = f"worker-{index:0{digits}}"
            own = Address(f"{listen.host}-{index}" if listen.is_socket else listen.host, 0)
            settings = dataclasses.replace(
                worker_settings, coordinator=nearby, listen=own, name=name
            )
            return asyncio.ensure_future(group.start(index, settings, log_level))

        def restart() -> int:
            ended = [i for i, ending in enumerate(endings) if ending.done() and group.can_restart]
            for index in ended:
                endings[index] = start(index)
            return len(ended)

        endings = [start(index) for index in range(group.size)]
        joined = asyncio.create_task(coordinator.until_joined(group.size))
        stopped = asyncio.create_task(stop.wait())
        awaited: list[asyncio.Future[Any]] = [joined, stopped, *endings]
        await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
        if joined.done():
            on_ready(address)
            if until:
                supervisor = asyncio.ensure_future(until(coordinator, nearby, restart))
                supervisor.add_done_callback(lambda _: stop.set())
        elif not stop.is_set():
            how = next(ending for ending in endings if ending.done()).result()
            raise SettingsError(f"a worker exited before it joined; {how}")
        await stopped
        await group.stop()
