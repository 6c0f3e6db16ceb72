"""Inside the warm cluster: writes its shared variables and kept tensors to a checkpoint."""

import asyncio
import contextlib
import math
import os
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from afield_core import safetensors
from afield_core.errors import AfieldError, WorkerLostError
from afield_core.spec import Spec
from afield_proto import kept
from afield_proto.encoding import codec
from afield_proto.v1.cluster_pb2 import Holding, NamedContext
from afield_proto.v1.stream_pb2 import KeptTensor
from afield_service.coordinator.service import Coordinator

_PATIENCE_S = 5.0
_RETRY_S = 0.05
_BLOCK_BYTES = 4 * 2**20
_DELETED = "a client deleted one of them meanwhile"


class _Export(NamedTuple):
    """Some arrays, by their keys in the file, and their bytes, for which no call is made yet."""

    specs: dict[str, Spec]
    chunks: AsyncIterator[bytes]


class _Reader:
    """Gives the bytes of a call in portions of any size."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks, self._ahead = chunks, bytearray()

    async def take(self, count: int) -> bytes:
        while len(self._ahead) < count:
            if (chunk := await anext(self._chunks, None)) is None:
                raise AfieldError(_DELETED)
            self._ahead += chunk
        taken = bytes(self._ahead[:count])
        del self._ahead[:count]
        return taken


def _key(owner: str, name: str) -> str:
    """The first slash ends the name of the container, or of the context."""
    return f"{owner.replace('%', '%25').replace('/', '%2F')}/{name}"


async def save(coordinator: Coordinator, path: Path) -> int:
    """Gives how many it wrote. Until the new file is whole, an earlier one stays as it was."""
    async with contextlib.AsyncExitStack() as stack:
        exports = _of_variables(coordinator)
        for name in coordinator.named_contexts.holders.names:
            exports += await _of_context(coordinator, name, stack)
        specs = {key: spec for export in exports for key, spec in export.specs.items()}
        draft = path.with_name(f".afield-{os.getpid()}.partial")
        stack.callback(draft.unlink, missing_ok=True)
        with draft.open("wb") as file:
            due = file.write(safetensors.encode_header(specs, {}))
            due += sum(spec.nbytes for spec in specs.values())
            for export in exports:
                async for data in export.chunks:
                    file.write(data)
            if file.tell() != due:
                raise AfieldError(_DELETED)
            file.flush()
            # On the loop, a slow disk would make the workers seem silent.
            await asyncio.to_thread(os.fsync, file.fileno())
        draft.replace(path)
    return len(specs)


async def _call(
    coordinator: Coordinator, worker: int, method: str, wanted: list[Any]
) -> AsyncIterator[bytes]:
    if not (connection := coordinator.registry.workers.get(worker)):
        raise WorkerLostError("a worker was lost meanwhile")
    async for data in connection.export(method, wanted):
        yield data


async def _joined(
    coordinator: Coordinator, name: str, pieces: list[KeptTensor]
) -> AsyncIterator[bytes]:
    """A spread tensor in row-major order, where each piece has a run of bytes in every row."""
    whole = codec.read_spec(kept.spec_of(pieces[0]))
    if not whole.nbytes:
        return
    rows = math.prod(whole.shape[: pieces[0].piece.axis])
    at_once = _BLOCK_BYTES * rows // whole.nbytes
    runs = [_spec(x).nbytes // rows for x in pieces]
    # A worker sends one tensor after another, so each piece needs a call of its own.
    calls = [
        _call(coordinator, x.worker, "ExportKept", [NamedContext(name=name, tensors=[x])])
        for x in pieces
    ]
    readers = list(zip(map(_Reader, calls), runs, strict=True))
    for first in range(0, rows, at_once or 1):
        if at_once:
            count = min(at_once, rows - first)
            blocks = [np.frombuffer(await x.take(count * run), np.uint8) for x, run in readers]
            yield np.hstack([x.reshape(count, x.size // count) for x in blocks]).tobytes()
            continue
        for reader, run in readers:
            for start in range(0, run, _BLOCK_BYTES):
                yield await reader.take(min(_BLOCK_BYTES, run - start))


def _of_variables(coordinator: Coordinator) -> list[_Export]:
    by_worker: dict[int, list[Holding]] = {}
    for holding in coordinator.names.describe():
        if not (holding.is_resource or holding.loss):
            by_worker.setdefault(holding.worker, []).append(holding)
    return [
        _Export(
            {_key(x.container, x.name): _spec(x) for x in held},
            _call(coordinator, key, "Export", held),
        )
        for key, held in by_worker.items()
    ]


async def _of_context(
    coordinator: Coordinator, name: str, stack: contextlib.AsyncExitStack
) -> list[_Export]:
    """The name is held until the file is written, so that no client changes its tensors."""
    for _ in range(round(_PATIENCE_S / _RETRY_S)):
        async with contextlib.AsyncExitStack() as attempt:
            taking = coordinator.named_contexts.taking(name, "`afield down --save`")
            parts = (await attempt.enter_async_context(taking))[1]
            if not any(part.is_busy for part in parts):
                stack.push_async_exit(attempt.pop_all())
                break
        await asyncio.sleep(_RETRY_S)
    else:
        raise AfieldError(f"work on {name!r} goes on. Wait for it, or run `afield cancel`")
    wanted: dict[int, NamedContext] = {}
    values = kept.values(x for part in parts for x in part.tensors).values()
    torn, exports = kept.torn(values), []

    def specs(entries: Iterable[KeptTensor]) -> dict[str, Spec]:
        # No container's name is empty, so these keys are no variable's.
        return {f"/{_key(name, x.key)}": codec.read_spec(kept.spec_of(x)) for x in entries}

    for value in values:
        if kept.loss_of(value) or any(x.has_failed or x.piece.memory in torn for x in value):
            continue
        if len(value) > 1:
            exports.append(_Export(specs(value[:1]), _joined(coordinator, name, value)))
        else:
            wanted.setdefault(value[0].worker, NamedContext(name=name)).tensors.extend(value)
    return exports + [
        _Export(specs(x.tensors), _call(coordinator, key, "ExportKept", [x]))
        for key, x in wanted.items()
    ]


def _spec(described: Any) -> Spec:
    return codec.read_spec(described.spec)
