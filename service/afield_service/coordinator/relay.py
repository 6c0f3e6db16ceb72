"""Carries a client's stream to a worker and back, without decoding it."""

import asyncio
import contextlib
import logging
from typing import Any

import grpc

from afield_proto.shm import heap
from afield_proto.transports.rpc import Stub, is_ours
from afield_service.coordinator.worker_connection import explaining_errors

_log = logging.getLogger("afield.coordinator")
_EOF: Any = grpc.aio.EOF


async def relay(hello_frame: bytes, client: Any, worker: Stub) -> None:
    heap.keep_freed_chunks()
    with explaining_errors(worker):
        call = worker.start("Stream", None)
        forward = asyncio.create_task(_forward(hello_frame, client, call))
        # The client then dials again. Otherwise it would wait for answers to what never arrived.
        forward.add_done_callback(lambda done: _has_failed(done) and call.cancel())
        try:
            while (frame := await call.read()) is not _EOF:
                await client.write(frame)
        except grpc.aio.AioRpcError as failed:
            if failed.code() is grpc.StatusCode.INTERNAL and not is_ours(failed):
                await _raise_refusal(hello_frame, worker)
            raise
        finally:
            forward.cancel()
            call.cancel()


def _has_failed(task: asyncio.Task[None]) -> bool:
    if error := not task.cancelled() and task.exception():
        _log.error("a relayed stream failed", exc_info=error)
    return bool(error)


async def _raise_refusal(hello_frame: bytes, worker: Stub) -> None:
    """gRPC loses the status of a call that ends during a write. A lone Hello gets it again."""
    call = worker.start("Stream", None)
    try:
        await call.write(hello_frame)
        await call.read()
    except asyncio.InvalidStateError:
        pass
    finally:
        call.cancel()


async def _forward(frame: bytes, client: Any, call: Any) -> None:
    # Whatever breaks this direction breaks the other too, and is reported there.
    with contextlib.suppress(grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
        while frame is not _EOF:
            await call.write(frame)
            frame = await client.read()
        await call.done_writing()
