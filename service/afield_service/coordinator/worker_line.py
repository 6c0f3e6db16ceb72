"""The coordinator's ways to one worker."""

import asyncio
import contextlib
from typing import Any

import grpc

from afield_core.errors import AfieldError, ProtocolError
from afield_proto import rpc
from afield_proto.address import Address
from afield_proto.v1 import cluster_pb2 as pb

_WORKER_CALL_TIMEOUT_S = 2.0


class WorkerLine:
    def __init__(self, info: pb.WorkerInfo, access: rpc.Access) -> None:
        try:
            self.address = Address.parse(info.address)
        except ValueError as error:
            raise ProtocolError(str(error)) from None
        self.info = info
        # Two connections, so that a cancel never queues behind relayed data.
        self.control = rpc.Stub(rpc.WORKER, self.address, access, aio=True)
        self.streams = rpc.Stub(rpc.WORKER, self.address, access, aio=True)
        self.ended_contexts: list[int] = []
        self.bells: set[asyncio.Event] = set()

    async def ask(self, method: str, request: Any) -> Any:
        try:
            return await self.control.start(method, request, _WORKER_CALL_TIMEOUT_S)
        except grpc.aio.AioRpcError as failed:
            raise self.control.explain(failed) from None

    async def status(self) -> pb.WorkerStatus:
        with contextlib.suppress(AfieldError):
            status: pb.WorkerStatus = await self.ask("Status", pb.Empty())
            if status.info.incarnation == self.info.incarnation:
                return status
        return pb.WorkerStatus(info=self.info)

    async def refuses_connections(self) -> bool:
        try:
            async with asyncio.timeout(1):
                _, writer = await asyncio.open_connection(*self.address)
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        writer.close()
        return False

    async def close(self) -> None:
        await self.control.close()
        await self.streams.close()
