"""A cluster's status as plain data, and as the tables that `afield status` prints."""

import math
from collections.abc import Sequence
from typing import Any

from afield_core.units import format_size
from afield_proto.v1.cluster_pb2 import ClusterStatus, ContextStatus, Mishap, WorkerStatus
from afield_proto.v1.stream_pb2 import Activity, Usage
from afield_service import mishaps

Entry = dict[str, Any]
_FAILURES_IN_TEXT = 5
_MESSAGE_WIDTH = 100


def as_data(status: ClusterStatus, address: str) -> Entry:
    workers = status.workers
    recent = [*status.mishaps, *(mishap for worker in workers for mishap in worker.mishaps)]
    running = [
        _running(worker.info.name, context_id, activity)
        for worker in workers
        for context_id, activity in worker.activities.items()
        if activity.busy
    ]
    return {
        "address": address,
        "view_id": status.view_id,
        "workers": [_worker(worker) for worker in workers],
        "contexts": [_context(context, workers) for context in status.contexts],
        "running": sorted(running, key=lambda entry: (entry["worker"], entry["context"])),
        "failures": [_failure(m) for m in sorted(recent, key=lambda m: m.age_s)[: mishaps.KEPT]],
    }


def _worker(worker: WorkerStatus) -> Entry:
    info, totals = worker.info, worker.totals
    return {
        "name": info.name,
        "address": info.address,
        "host": info.host,
        "pid": info.pid,
        "devices": list(info.devices),
        "answered": worker.answered,
        "threads": worker.threads,
        **_total(list(worker.contexts.values())),
        "memory_limit_bytes": worker.memory_limit_bytes,
        "ops": totals.ops,
        "failures": totals.failures,
        "sent_bytes": totals.sent_bytes,
        "received_bytes": totals.received_bytes,
        "cpu_s": worker.cpu_s,
    }


def _context(context: ContextStatus, workers: Sequence[WorkerStatus]) -> Entry:
    holders = [worker for worker in workers if context.id in worker.contexts]
    return {
        "id": f"{context.id:016x}",
        "client": context.client,
        "lease_s": context.lease_s if math.isfinite(context.lease_s) else None,
        **_total([worker.contexts[context.id] for worker in holders]),
        "ops": sum(worker.activities[context.id].ops for worker in holders),
    }


def _total(usages: Sequence[Usage]) -> dict[str, int]:
    return {
        "live_tensors": sum(usage.live_tensors for usage in usages),
        "live_bytes": sum(usage.live_bytes for usage in usages),
    }


def _running(worker: str, context_id: int, activity: Activity) -> Entry:
    return {
        "worker": worker,
        "context": f"{context_id:016x}",
        "op": activity.op or None,
        "site": activity.site or None,
        "running_s": activity.running_s if activity.op else None,
    }


def _failure(mishap: Mishap) -> Entry:
    return {
        "age_s": mishap.age_s,
        "count": mishap.count,
        "kind": mishap.kind,
        "message": mishap.message,
        "context": f"{mishap.context_id:016x}" if mishap.context_id else None,
        "worker": mishap.worker or None,
        "op": mishap.op or None,
        "site": mishap.site or None,
    }


def as_text(data: Entry) -> str:
    workers = [_worker_row(worker) for worker in data["workers"]]
    contexts = [
        [each["id"], each["client"], each["live_tensors"], _memory(each), f"{each['ops']:,}"]
        for each in data["contexts"]
    ]
    running = [
        [each["op"] or "small ops", _age(each["running_s"]), *_where(each)]
        for each in data["running"]
    ]
    failures = [_failure_row(each) for each in data["failures"][:_FAILURES_IN_TEXT]]
    parts = [
        f"coordinator {data['address']}, view {data['view_id']}",
        _table("WORKER,ADDRESS,HOST,PID,THREADS,TENSORS,MEMORY,OPS", workers) or "no workers",
        _table("CONTEXT,CLIENT,TENSORS,MEMORY,OPS", contexts) or "no contexts",
        _table("RUNNING,FOR,WORKER,CONTEXT,ISSUED AT", running),
        _table("FAILURE,AGO,WORKER,CONTEXT,ISSUED AT,MESSAGE", failures),
    ]
    return "\n\n".join(filter(None, parts))


def _worker_row(worker: Entry) -> list[object]:
    who = [worker[key] for key in ("name", "address", "host", "pid")]
    if not worker["answered"]:
        return [*who, "no answer", None, None, None]
    memory = f"{_memory(worker)} of {format_size(worker['memory_limit_bytes'])}"
    return [*who, worker["threads"], worker["live_tensors"], memory, f"{worker['ops']:,}"]


def _failure_row(failure: Entry) -> list[object]:
    kind = failure["kind"] + (f" (x{failure['count']})" if failure["count"] > 1 else "")
    headline = failure["message"].partition("\n")[0]
    if len(headline) > _MESSAGE_WIDTH:
        headline = headline[: _MESSAGE_WIDTH - 3] + "..."
    return [kind, _age(failure["age_s"]), *_where(failure), headline]


def _where(entry: Entry) -> list[object]:
    site = entry["site"] and entry["site"].rpartition("/")[2]
    return [entry["worker"], entry["context"], site]


def _memory(entry: Entry) -> str:
    return format_size(entry["live_bytes"])


def _age(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.0f} h"


def _table(header: str, rows: list[list[Any]]) -> str:
    if not rows:
        return ""
    cells = [header.split(","), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _cell(value: object) -> str:
    text = "-" if value is None else str(value)
    # Names come from users, and must not be able to steer the terminal.
    return text if text.isprintable() else repr(text)
