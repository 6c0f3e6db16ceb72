"""A cluster's status as plain data, for the command, the page and the metrics."""

import math
from collections.abc import Sequence
from typing import Any

from afield_proto.v1.cluster_pb2 import ClusterStatus, ContextStatus, Holding, Mishap, WorkerStatus
from afield_proto.v1.stream_pb2 import Activity, Usage
from afield_service import mishaps

Entry = dict[str, Any]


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
        "named": [named(holding) for holding in status.named],
        "running": sorted(running, key=lambda entry: (entry["worker"], entry["context"])),
        "failures": [_failure(m) for m in sorted(recent, key=lambda m: m.age_s)[: mishaps.KEPT]],
    }


def named(holding: Holding) -> Entry:
    is_variable = not holding.is_resource
    return {
        "kind": "variable" if is_variable else "resource",
        "container": holding.container,
        "name": holding.name,
        "dtype": holding.spec.dtype if is_variable else None,
        "shape": list(holding.spec.shape) if is_variable else None,
        "worker": holding.worker_name,
        "loss": holding.loss or None,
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
        "named_bytes": worker.named_bytes,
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
        "silent_s": context.silent_s or None,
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
