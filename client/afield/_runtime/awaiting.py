"""Lets an asyncio task await a tensor without blocking its event loop."""

import asyncio
import contextlib

from afield._runtime.stream.worker_stream import WorkerStream
from afield_proto.v1 import stream_pb2 as pb


async def until_computed(stream: WorkerStream, tensor_id: int) -> None:
    """If the task is cancelled, so are the unfinished ops that lead to the tensor, and no more."""
    loop, changed = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(changed.set)

    stream.require_usable()
    scope = stream.scopes.in_force()
    scope.attach(stream)
    request = stream.ask(pb.DESCRIBE, tensor_id, scope=scope)
    request.listeners.append(wake)
    scope.waiters.add(wake)
    try:
        if not request.is_done and scope.reason is None:
            await changed.wait()
    except asyncio.CancelledError:
        stream.abandon(tensor_id)
        raise
    finally:
        scope.waiters.discard(wake)
    stream.scopes.require_live(scope)
    stream.outcome_of(request)
