"""Inside the warm cluster: writes the variables of its containers to a checkpoint."""

import asyncio
import os
from pathlib import Path

from afield_core import safetensors
from afield_core.errors import AfieldError
from afield_proto.encoding import codec
from afield_proto.v1.cluster_pb2 import Holding
from afield_service.coordinator.name_service import NameService


def _key(holding: Holding) -> str:
    """The first slash ends the container's name."""
    container = holding.container.replace("%", "%25").replace("/", "%2F")
    return f"{container}/{holding.name}"


async def save(names: NameService, path: Path) -> int:
    """Gives how many it wrote. Until the new file is whole, an earlier one stays as it was."""
    by_worker: dict[int, list[Holding]] = {}
    for holding in names.describe():
        if not (holding.is_resource or holding.loss):
            by_worker.setdefault(holding.worker, []).append(holding)
    specs = {_key(x): codec.read_spec(x.spec) for held in by_worker.values() for x in held}
    draft = path.with_name(f".afield-{os.getpid()}.partial")
    try:
        with draft.open("wb") as file:
            due = file.write(safetensors.encode_header(specs, {}))
            due += sum(spec.nbytes for spec in specs.values())
            for worker, held in by_worker.items():
                async for data in names.export(worker, held):
                    file.write(data)
            if file.tell() != due:
                raise AfieldError("a client deleted one of them meanwhile")
            file.flush()
            # On the loop, a slow disk would make the workers seem silent.
            await asyncio.to_thread(os.fsync, file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return len(specs)
