"""Runs a whole cluster: a coordinator in this process, and workers that this process starts."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Callable
from typing import Protocol

from afield_proto.endpoint.address import Address
from afield_service.config.settings import CoordinatorSettings, SettingsError, WorkerSettings
from afield_service.coordinator import daemon
from afield_service.coordinator.service import Coordinator


class WorkerGroup(Protocol):
    """The processes or Ray actors in which a cluster's workers are started and stopped."""

    size: int
    # This host, as the workers call it.
    host: str

    def start(self, index: int, settings: WorkerSettings, log_level: str) -> Awaitable[str]:
        """Start one worker. The result comes if it ends, and says how."""

    async def stop(self) -> None: ...


async def serve(
    group: WorkerGroup,
    coordinator_settings: CoordinatorSettings,
    worker_settings: WorkerSettings,
    log_level: str,
    on_ready: Callable[[Address], None],
    until: Callable[[Coordinator, Address], Awaitable[None]] | None = None,
) -> None:
    """Run the cluster until SIGTERM or Ctrl-C, or until `until` returns."""
    stop = daemon.stop_signal()
    async with daemon.running(coordinator_settings) as (coordinator, address):
        listen = coordinator_settings.listen
        nearby = address._replace(host=group.host if listen.is_wildcard else listen.host)
        if not address.is_socket:
            access = worker_settings.access.with_certificates()
            worker_settings = dataclasses.replace(worker_settings, access=access)
        digits = len(str(group.size - 1))
        endings = []
        for index in range(group.size):
            name = f"worker-{index:0{digits}}"
            own = Address(f"{listen.host}-{index}" if listen.is_socket else listen.host, 0)
            settings = dataclasses.replace(
                worker_settings, coordinator=nearby, listen=own, name=name
            )
            endings.append(asyncio.ensure_future(group.start(index, settings, log_level)))

        joined = asyncio.create_task(coordinator.until_joined(group.size))
        stopped = asyncio.create_task(stop.wait())
        await asyncio.wait([joined, stopped, *endings], return_when=asyncio.FIRST_COMPLETED)
        if joined.done():
            on_ready(address)
            if until:
                supervisor = asyncio.ensure_future(until(coordinator, nearby))
                supervisor.add_done_callback(lambda _: stop.set())
        elif not stop.is_set():
            how = next(ending for ending in endings if ending.done()).result()
            raise SettingsError(f"a worker exited before it joined; {how}")
        await stopped
        await group.stop()
