"""The coordinator's calls to one worker."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any
from urllib.parse import unquote

import grpc

from afield_core.errors import AfieldError, ClusterUnreachableError, ProtocolError
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.transports import rpc
from afield_proto.v1 import cluster_pb2 as pb

_STATUS_TIMEOUT_S = 2.0
_STATUS_SHARE_S = 0.004


@contextlib.contextmanager
def explaining_errors(worker: rpc.Stub) -> Iterator[None]:
    """Turns the ways in which a call to a worker can fail into afield's errors."""
    try:
        yield
    except grpc.aio.AioRpcError as failed:
        raise worker.explain(failed) from None
    except (asyncio.CancelledError, grpc.aio.UsageError):
        # gRPC raises a cancel in whoever awaits a call whose channel is closed.
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise worker.unreachable(f"the line to {worker.address} was closed") from None


class WorkerConnection:
    """The coordinator's two gRPC channels to one worker, and what it has yet to tell that worker.

    Only the coordinator's event loop uses it, so it has no lock.
    """

    def __init__(self, info: pb.WorkerInfo, access: Access) -> None:
        self.address = Address.parse(info.address)
        self.info = info
        # Two connections, so that a cancel never queues behind relayed data.
        self.control = rpc.Stub(rpc.WORKER, self.address, access, aio=True)
        self.streams = rpc.Stub(rpc.WORKER, self.address, access, aio=True)
        # A worker that cannot be reached is never let in.
        self.control.was_reached = self.streams.was_reached = True
        self.ended_contexts: list[int] = []
        # What it has yet to hear of the names in containers.
        self.name_news = pb.NameNews()
        self.roll_call = self.answered_roll_call = 0
        # Wakes the worker's newest Register call.
        self.wakeup = asyncio.Event()

    def take_wakeup(self) -> asyncio.Event:
        """Fences the earlier Register call, which the worker may no longer read."""
        self.wakeup.set()
        self.wakeup = asyncio.Event()
        return self.wakeup

    @property
    def has_name_news(self) -> bool:
        return self.name_news.is_whole or bool(self.name_news.heard)

    def take_name_news(self) -> pb.NameNews:
        news, self.name_news = self.name_news, pb.NameNews()
        return news

    async def ask(self, method: str, request: Any, timeout_s: float) -> Any:
        with explaining_errors(self.control):
            return await self.control.start(method, request, timeout_s)

    async def export(self, method: str, wanted: Iterable[Any]) -> AsyncIterator[bytes]:
        with explaining_errors(self.streams):
            async for values in self.streams.start(method, iter(wanted)):
                yield values.data

    async def status(self, among: int = 1) -> pb.WorkerStatus:
        """It gets more time when it is one `among` many that are asked at once."""
        timeout_s = _STATUS_TIMEOUT_S + among * _STATUS_SHARE_S
        with contextlib.suppress(AfieldError):
            status: pb.WorkerStatus = await self.ask("Status", pb.Empty(), timeout_s)
            if status.info.incarnation == self.info.incarnation:
                return status
        return pb.WorkerStatus(info=self.info)

    async def require_reachable(self, timeout_s: float) -> None:
        try:
            reached = (await self.ask("Status", pb.Empty(), timeout_s)).info.incarnation
            problem = None if reached == self.info.incarnation else "another worker answers there"
        except AfieldError as error:
            problem = str(error)
        if problem:
            raise ClusterUnreachableError(
                f"the coordinator cannot reach this worker at {self.address}. Check its --listen "
                f"and --advertise, and its certificate ({problem})"
            )

    async def refuses_connections(self) -> bool:
        try:
            async with asyncio.timeout(1):
                if self.address.is_socket:
                    _, writer = await asyncio.open_unix_connection(self.address.host)
                else:
                    _, writer = await asyncio.open_connection(*self.address)
        except OSError as error:
            return isinstance(error, ConnectionRefusedError | FileNotFoundError)
        writer.close()
        return False

    async def close(self) -> None:
        await self.control.close()
        await self.streams.close()


def address_of(info: pb.WorkerInfo, peer: str) -> Address:
    """A worker that listens on every interface is reached at the one that it called from."""
    try:
        address = Address.parse(info.address)
        if address.is_wildcard:
            # gRPC gives "ipv4:10.0.0.1:5000", or "ipv6:%5B::1%5D:5000".
            return address._replace(host=Address.parse(unquote(peer).partition(":")[2]).host)
    except ValueError as error:
        raise ProtocolError(str(error)) from None
    return address
