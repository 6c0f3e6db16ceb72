"""Runs a coordinator in an event loop, which holds thousands of streams on one thread."""

import asyncio
import contextlib
import functools
import logging
import signal
from collections.abc import AsyncIterator

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from afield_proto.endpoint.address import Address
from afield_proto.transports import rpc
from afield_proto.v1.cluster_pb2 import Empty
from afield_service.config.settings import CoordinatorSettings
from afield_service.coordinator.service import Coordinator
from afield_service.serving import grpc_server
from afield_service.serving.health import READY

_log = logging.getLogger("afield.coordinator")
_STOP_GRACE_S = 0.1


@contextlib.asynccontextmanager
async def running(settings: CoordinatorSettings) -> AsyncIterator[tuple[Coordinator, Address]]:
    grpc_server.allow_many_descriptors()
    # This holds gRPC's event queue open. Before grpcio 1.75, closing it as the process exits waits
    # for ever if an operation is pending.
    grpc.aio.init_grpc_aio()
    coordinator = Coordinator(settings)
    server = grpc.aio.server(
        handlers=[grpc_server.handlers(rpc.COORDINATOR, coordinator, settings.access)],
        options=grpc_server.server_options(settings, coordinator.ping_interval_s),
    )
    health_service = health.aio.HealthServicer()
    await health_service.set(READY, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    address = grpc_server.listen(server, settings.listen, settings.access)
    await server.start()
    timers = asyncio.create_task(coordinator.run_timers())
    try:
        async with contextlib.AsyncExitStack() as stack:
            if settings.http:
                from afield_service.coordinator.web import server as page

                ask = functools.partial(coordinator.Status, Empty(), None)
                serving = page.running(settings.http, settings.access, ask, address)
                await stack.enter_async_context(serving)
            _log.info("coordinator listening on %s", address)
            yield coordinator, address
    finally:
        timers.cancel()
        coordinator.registry.begin_to_stop()
        await health_service.enter_graceful_shutdown()
        await server.stop(_STOP_GRACE_S)


def stop_signal() -> asyncio.Event:
    """An event that SIGTERM and Ctrl-C set."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def serve(settings: CoordinatorSettings) -> None:
    stop = stop_signal()
    async with running(settings):
        await stop.wait()
