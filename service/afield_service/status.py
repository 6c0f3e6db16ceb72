"""What `afield status` prints."""

import math
from collections.abc import Sequence
from typing import Any

from afield_core.units import format_size
from afield_proto.v1.cluster_pb2 import ClusterStatus
from afield_proto.v1.stream_pb2 import Usage


def _total(usages: Sequence[Usage]) -> dict[str, int]:
    return {
        "live_tensors": sum(usage.live_tensors for usage in usages),
        "live_bytes": sum(usage.live_bytes for usage in usages),
    }


def as_data(status: ClusterStatus, address: str) -> dict[str, Any]:
    workers = [
        {
            "name": worker.info.name,
            "address": worker.info.address,
            "host": worker.info.host,
            "pid": worker.info.pid,
            "devices": list(worker.info.devices),
            "answered": worker.answered,
            "threads": worker.threads,
            **_total(list(worker.contexts.values())),
        }
        for worker in status.workers
    ]
    contexts = [
        {
            "id": f"{context.id:016x}",
            "client": context.client,
            "lease_s": context.lease_s if math.isfinite(context.lease_s) else None,
            **_total([w.contexts[context.id] for w in status.workers if context.id in w.contexts]),
        }
        for context in status.contexts
    ]
    return {"address": address, "view_id": status.view_id, "workers": workers, "contexts": contexts}


def as_text(data: dict[str, Any]) -> str:
    workers = [
        [worker[key] for key in ("name", "address", "host", "pid")]
        + ([worker["threads"], *_held(worker)] if worker["answered"] else ["no answer", "", ""])
        for worker in data["workers"]
    ]
    contexts = [[context["id"], context["client"], *_held(context)] for context in data["contexts"]]
    return "\n\n".join(
        [
            f"coordinator {data['address']}, view {data['view_id']}",
            _table("WORKER ADDRESS HOST PID THREADS TENSORS MEMORY", workers) or "no workers",
            _table("CONTEXT CLIENT TENSORS MEMORY", contexts) or "no contexts",
        ]
    )


def _held(entry: dict[str, Any]) -> list[object]:
    return [entry["live_tensors"], format_size(entry["live_bytes"])]


def _table(header: str, rows: list[list[Any]]) -> str:
    if not rows:
        return ""
    # Names come from users, and must not be able to steer the terminal.
    cells = [[text if text.isprintable() else repr(text) for text in map(str, row)] for row in rows]
    cells.insert(0, header.split())
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
