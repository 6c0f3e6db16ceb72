"""Awaiting a tensor in asyncio."""

from __future__ import annotations

import asyncio
import contextlib
from typing import TYPE_CHECKING

from afield._runtime import ambient_state
from afield_core.failure import Failure
from afield_proto.v1 import stream_pb2 as pb

if TYPE_CHECKING:
    from afield._runtime.stream.worker_stream import WorkerStream


async def until_computed(stream: WorkerStream, tensor_id: int) -> None:
    """If the task is cancelled, so are the unfinished ops that lead to the tensor, and no more."""
    loop, changed = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(changed.set)

    stream.require_usable()
    manager = ambient_state.current.get().manager or stream.session.root
    manager._join(stream)
    request = stream.ask(pb.DESCRIBE, tensor_id, manager=manager)
    request.listeners.append(wake)
    manager._sleepers.add(wake)
    try:
        if not request.is_done and manager.reason is None:
            await changed.wait()
    except asyncio.CancelledError:
        stream.abandon(tensor_id)
        raise
    finally:
        manager._sleepers.discard(wake)
    if manager.reason is not None:
        stream.session.raise_cancelled(manager)
    if isinstance(request.outcome, Failure):
        stream.session.failures.raise_(request.outcome)
