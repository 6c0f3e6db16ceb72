"""Inside the warm cluster: writes its shared variables and kept tensors to a checkpoint."""

import asyncio
import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple

from afield_core import safetensors
from afield_core.errors import AfieldError, WorkerLostError
from afield_core.spec import Spec
from afield_proto import kept
from afield_proto.encoding import codec
from afield_proto.v1.cluster_pb2 import Holding, NamedContext
from afield_service.coordinator.service import Coordinator

_PATIENCE_S = 5.0
_RETRY_S = 0.05


class _Export(NamedTuple):
    """One call to a worker, and the arrays that it brings, by their keys in the file."""

    worker: int
    method: str
    wanted: list[Any]
    specs: dict[str, Spec]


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
                if not (worker := coordinator.registry.workers.get(export.worker)):
                    raise WorkerLostError("a worker was lost meanwhile")
                async for data in worker.export(export.method, export.wanted):
                    file.write(data)
            if file.tell() != due:
                raise AfieldError("a client deleted one of them meanwhile")
            file.flush()
            # On the loop, a slow disk would make the workers seem silent.
            await asyncio.to_thread(os.fsync, file.fileno())
        draft.replace(path)
    return len(specs)


def _of_variables(coordinator: Coordinator) -> list[_Export]:
    by_worker: dict[int, list[Holding]] = {}
    for holding in coordinator.names.describe():
        if not (holding.is_resource or holding.loss):
            by_worker.setdefault(holding.worker, []).append(holding)
    return [
        _Export(key, "Export", held, {_key(x.container, x.name): _spec(x) for x in held})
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
    for entry in kept.latest(x for part in parts for x in part.tensors).values():
        if not (entry.loss or entry.has_failed):
            wanted.setdefault(entry.worker, NamedContext(name=name)).tensors.append(entry)
    # No container's name is empty, so these keys are no variable's.
    return [
        _Export(key, "ExportKept", [x], {f"/{_key(name, y.key)}": _spec(y) for y in x.tensors})
        for key, x in wanted.items()
    ]


def _spec(described: Any) -> Spec:
    return codec.read_spec(described.spec)
