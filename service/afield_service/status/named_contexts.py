"""The named contexts and their runs, as plain data for a status."""

import signal
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from afield_proto import kept, runs
from afield_proto.v1.cluster_pb2 import ClusterStatus, ContextStatus, NamedContext, Run
from afield_service.status.problems import format_age


def entries(status: ClusterStatus) -> list[dict[str, Any]]:
    parts: defaultdict[str, list[NamedContext]] = defaultdict(list)
    for worker in status.workers:
        for part in (worker if worker.answered else worker.last_answer).named_contexts:
            parts[part.name].append(part)
    for part in status.lost_named_contexts:
        parts[part.name].append(part)
    holders = {context.name: context for context in status.contexts if context.name}
    return [entry(name, parts[name], holders.get(name)) for name in sorted({*parts, *holders})]


def entry(name: str, parts: Sequence[NamedContext], holder: ContextStatus | None) -> dict[str, Any]:
    run = runs.latest(parts)
    return {
        "name": name,
        "context": f"{holder.id:016x}" if holder else None,
        "client": holder.client if holder else None,
        "silent_s": (holder.silent_s or None) if holder else None,
        "is_busy": any(part.is_busy for part in parts),
        "run": run and _run(run),
        "kept": _kept(parts),
    }


def _kept(parts: Sequence[NamedContext]) -> list[dict[str, Any]]:
    values = kept.values(x for part in parts for x in part.tensors)
    # While a client writes, its workers differ for a moment.
    torn = set() if any(part.is_held for part in parts) else kept.torn(values.values())
    return [
        {
            "key": key,
            "dtype": kept.spec_of(value[0]).dtype,
            "shape": list(kept.spec_of(value[0]).shape),
            "worker": ", ".join({x.worker_name: None for x in value}),
            "pieces": value[0].piece.count or 1,
            "has_failed": any(x.has_failed or x.piece.memory in torn for x in value),
            "loss": kept.loss_of(value) or None,
        }
        for key, value in values.items()
    ]


def _run(run: Run) -> dict[str, Any]:
    has_status = run.state in (Run.EXITED, Run.CANCELLED)
    return {
        "script": run.script,
        "client": run.client,
        "worker": run.worker_name,
        "state": Run.State.Name(run.state).lower(),
        "exit_status": run.exit_status if has_status else None,
        "age_s": run.age_s,
        "took_s": run.took_s,
        "outcome": outcome(run),
    }


def outcome(run: Run) -> str:
    """How it is doing or has ended, to follow its name in a sentence."""
    took = format_age(run.took_s)
    if run.state == Run.RUNNING:
        return f"has been running for {took}" + (", and is being cancelled" if run.reason else "")
    if run.state == Run.LOST:
        return f"was lost with its worker: {run.reason}"
    if run.state == Run.CANCELLED:
        return f"was stopped after {took}: {run.reason}"
    if run.exit_status < 0:
        known = {each.value: each.name for each in signal.Signals}
        name = known.get(-run.exit_status, f"signal {-run.exit_status}")
        return f"was killed by {name} after {took}"
    return f"exited with status {run.exit_status} after {took}"
