"""A cluster's status as plain data, for the command, the page and the metrics.

A figure that is not known is None. A sum covers the workers that answered, and names the others.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from afield_proto.v1.cluster_pb2 import (
    ClusterStatus,
    ContextStatus,
    Holding,
    RecentFailure,
    WorkerStatus,
)
from afield_service.serving import recent_failures
from afield_service.status import named_contexts
from afield_service.status.problems import problems_of

Entry = dict[str, Any]
_COUNTS = ("live_tensors", "live_bytes", "ops")


class _Kept(NamedTuple):
    """Stands for what a named context has while no client holds it."""

    name: str


# A context's ID, a container's name, or that.
_Holder = int | str | _Kept


class _Share(NamedTuple):
    """The memory that one context or container holds on one worker."""

    worker: str
    nbytes: int
    # Set if it is from the last answer of a worker that has gone silent.
    age_s: float | None


def as_data(status: ClusterStatus, address: str) -> Entry:
    problems = problems_of(status)
    contexts = {context.id: context for context in status.contexts}
    workers = [_worker(worker, contexts) for worker in status.workers]
    holders = _holders(status, contexts)
    by_id = {holder["context"]: holder for holder in holders}
    running = [work for worker in status.workers for work in _running(worker, contexts)]
    return {
        "address": address,
        "health": "degraded" if problems else "healthy",
        "problems": problems,
        "memory": _memory(workers, status.is_settling),
        "view_id": status.view_id,
        "workers": workers,
        "expected_workers": max(status.expected_workers, len(workers) + len(status.absences)),
        "lost_workers": [
            _identity(each.worker)
            | {"reason": each.reason, "age_s": each.age_s, "last_known": _last_known(each.worker)}
            for each in status.absences
        ],
        "holders": holders,
        "contexts": _contexts(status, by_id),
        "named": [named(holding) for holding in status.named],
        "named_contexts": named_contexts.entries(status),
        "running": sorted(running, key=lambda entry: (entry["worker"], entry["context"])),
        "failures": _failures(status, contexts),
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


def _latest(worker: WorkerStatus) -> tuple[WorkerStatus, float | None]:
    """Its newest answer, which may be empty, and the age of that if it is stale."""
    return (worker, None) if worker.answered else (worker.last_answer, worker.last_answer_age_s)


def _sizes(answer: WorkerStatus) -> dict[_Holder, int]:
    sizes: dict[_Holder, int] = dict(answer.container_bytes.items())
    for key, usage in answer.contexts.items():
        arriving = answer.activities[key].arriving_bytes
        sizes[key] = usage.live_bytes + answer.reserved_bytes.get(key, 0) + arriving
    for part in answer.named_contexts:
        if part.usage.live_tensors:
            sizes[_Kept(part.name)] = part.usage.live_bytes
    return sizes


def _identity(worker: WorkerStatus) -> Entry:
    info = worker.info
    return {"name": info.name, "address": info.address, "host": info.host, "pid": info.pid}


def _last_known(worker: WorkerStatus) -> Entry | None:
    if not worker.HasField("last_answer"):
        return None
    held = sum(_sizes(worker.last_answer).values())
    return {"held_bytes": held, "age_s": worker.last_answer_age_s}


def _worker(worker: WorkerStatus, contexts: Mapping[int, ContextStatus]) -> Entry:
    totals, usages, sizes = worker.totals, worker.contexts, _sizes(worker)
    held = sum(sizes.values())
    silent = [key for key in usages if key in contexts and contexts[key].silent_s]
    figures = {
        "threads": worker.threads,
        "held_bytes": held,
        "free_bytes": max(0, worker.memory_limit_bytes - held),
        "memory_limit_bytes": worker.memory_limit_bytes,
        "live_tensors": sum(usage.live_tensors for usage in usages.values()),
        "live_bytes": sum(usage.live_bytes for usage in usages.values()),
        "context_bytes": sum(sizes[key] for key in usages),
        "silent_client_bytes": sum(sizes[key] for key in silent),
        "named_bytes": sum(worker.container_bytes.values()),
        "kept_bytes": sum(part.usage.live_bytes for part in worker.named_contexts),
        "busy_contexts": sum(activity.busy for activity in worker.activities.values()),
        "ops": totals.ops,
        "failures": totals.failures,
        "sent_bytes": totals.sent_bytes,
        "received_bytes": totals.received_bytes,
        "cpu_s": worker.cpu_s,
    }
    return {
        **_identity(worker),
        "devices": list(worker.info.devices),
        "answered": worker.answered,
        "silent_s": None if worker.answered else worker.silent_s,
        **(figures if worker.answered else dict.fromkeys(figures)),
        "last_known": _last_known(worker),
    }


def _memory(workers: Sequence[Entry], is_settling: bool) -> Entry:
    answered = [worker for worker in workers if worker["answered"]]
    held, free, limit = (
        sum(worker[key] for worker in answered) if answered else None
        for key in ("held_bytes", "free_bytes", "memory_limit_bytes")
    )
    return {
        "held_bytes": held,
        "free_bytes": free,
        "limit_bytes": limit,
        "is_partial": is_settling or len(answered) < len(workers),
    }


def _holders(status: ClusterStatus, contexts: Mapping[int, ContextStatus]) -> list[Entry]:
    """The largest first. A context that has ended is one for as long as a worker still has it."""
    shares: defaultdict[_Holder, list[_Share]] = defaultdict(list)
    for worker in status.workers:
        answer, age_s = _latest(worker)
        for key, nbytes in _sizes(answer).items():
            shares[key].append(_Share(worker.info.name, nbytes, age_s))
    containers: defaultdict[str, list[Holding]] = defaultdict(list)
    for holding in status.named:
        containers[holding.container].append(holding)
    silent = {each.info.incarnation: each.info.name for each in status.workers if not each.answered}

    holders = []
    for key in dict.fromkeys([*contexts, *containers, *shares]):
        if isinstance(key, str):
            who, places = _container(key, containers[key]), {x.worker for x in containers[key]}
        elif isinstance(key, _Kept):
            who, places = {"kind": "kept", "context": None, "name": key.name}, set()
        else:
            context = contexts.get(key)
            who, places = _context(key, context), set(context.workers if context else ())
        fresh = {share.worker: share.nbytes for share in shares[key] if share.age_s is None}
        stale = {share: share.age_s for share in shares[key] if share.age_s is not None}
        unknown_on = {silent[each] for each in places & silent.keys()} | {x.worker for x in stale}
        is_partial = bool(unknown_on) or status.is_settling
        last_known = None
        if stale:
            last_known = {"held_bytes": sum(x.nbytes for x in stale), "age_s": max(stale.values())}
        holders.append(
            {
                **who,
                "held_bytes": sum(fresh.values()) or (None if is_partial else 0),
                "by_worker": {name: nbytes for name, nbytes in fresh.items() if nbytes},
                "is_partial": is_partial,
                "unknown_on": sorted(unknown_on),
                "last_known": last_known,
            }
        )
    return sorted(holders, key=_likely_bytes, reverse=True)


def _likely_bytes(holder: Entry) -> int:
    return sum((each or {}).get("held_bytes") or 0 for each in (holder, holder["last_known"]))


def _context(context_id: int, context: ContextStatus | None) -> Entry:
    return {
        "kind": "context" if context else "ended context",
        "context": f"{context_id:016x}",
        "name": (context.name or None) if context else None,
        "client": context.client if context else None,
        "silent_s": (context.silent_s or None) if context else None,
    }


def _container(name: str, holdings: Sequence[Holding]) -> Entry:
    variables = [each for each in holdings if not each.is_resource]
    largest = max(variables, key=lambda x: (not x.loss, math.prod(x.spec.shape)), default=None)
    return {
        "kind": "container",
        "context": None,
        "container": name,
        "variables": sum(not each.loss for each in variables),
        "lost_variables": sum(bool(each.loss) for each in variables),
        "resources": len(holdings) - len(variables),
        "discard": f"af.Variable.discard({largest.name!r}, {name!r})" if largest else None,
    }


def _contexts(status: ClusterStatus, holders: Mapping[str, Entry]) -> list[Entry]:
    counts: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for worker in status.workers:
        for key, usage in worker.contexts.items():
            counts[key].update(live_tensors=usage.live_tensors, live_bytes=usage.live_bytes)
            counts[key].update(ops=worker.activities[key].ops)
    entries = []
    for context in status.contexts:
        holder = holders[f"{context.id:016x}"]
        nothing = None if holder["is_partial"] else 0
        entries.append(
            {
                "id": holder["context"],
                "name": context.name or None,
                "client": context.client,
                "lease_s": context.lease_s if math.isfinite(context.lease_s) else None,
                "silent_s": holder["silent_s"],
                **{name: counts[context.id][name] or nothing for name in _COUNTS},
                "is_partial": holder["is_partial"],
            }
        )
    return entries


def _running(worker: WorkerStatus, contexts: Mapping[int, ContextStatus]) -> Iterator[Entry]:
    answer, age_s = _latest(worker)
    for context_id, activity in answer.activities.items():
        if activity.busy:
            yield {
                "worker": worker.info.name,
                "context": f"{context_id:016x}",
                "client": contexts[context_id].client if context_id in contexts else None,
                "op": activity.op or None,
                "site": activity.site or None,
                "running_s": activity.running_s if activity.op else None,
                "stale_s": age_s,
            }


def _failures(status: ClusterStatus, contexts: Mapping[int, ContextStatus]) -> list[Entry]:
    recent = [_failure(failure, 0, contexts) for failure in status.recent_failures]
    for answer, age_s in map(_latest, [*status.workers, *(x.worker for x in status.absences)]):
        recent += [_failure(failure, age_s or 0, contexts) for failure in answer.recent_failures]
    return sorted(recent, key=lambda failure: failure["age_s"])[: recent_failures.KEPT]


def _failure(
    failure: RecentFailure, told_s_ago: float, contexts: Mapping[int, ContextStatus]
) -> Entry:
    return {
        "age_s": failure.age_s + told_s_ago,
        "count": failure.count,
        "kind": failure.kind,
        "message": failure.message,
        "context": f"{failure.context_id:016x}" if failure.context_id else None,
        "context_is_open": failure.context_id in contexts,
        "client": failure.client or None,
        "worker": failure.worker or None,
        "op": failure.op or None,
        "site": failure.site or None,
    }
