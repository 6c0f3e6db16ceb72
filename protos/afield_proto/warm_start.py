"""Finds the user's warm cluster or has one started, and checks that it is as they have asked."""

import sys

from afield_core.errors import ClusterUnreachableError
from afield_core.units import parse_size
from afield_proto import warm, warm_launch, warm_state


def find_or_start(workers: int, flags: dict[str, str], timeout_s: float) -> warm.ClusterRecord:
    record = warm.find() or _start(workers, flags, timeout_s)
    if problem := mismatch(record, workers, flags):
        raise ValueError(
            warm_state.refusal(problem)
            or f"the warm cluster {problem}. End it with `afield down`, and connect again."
        )
    return record


def mismatch(record: warm.ClusterRecord, workers: int, flags: dict[str, str]) -> str | None:
    """How it differs from what was asked for, to follow "the cluster" in a sentence."""
    memory_limit, threads = flags.get("--memory-limit"), flags.get("--threads")
    backend = flags.get("--backend", record.backend).strip().lower()
    if record.workers < workers:
        return f"has {record.workers} worker(s), not {workers}"
    if memory_limit and parse_size(memory_limit) != record.memory_limit_bytes:
        return f"was not started with a memory limit of {memory_limit}"
    if threads and threads != str(record.threads):
        return f"was not started with {threads} thread(s)"
    return None if backend == record.backend else f"runs on {record.backend}, not {backend}"


def _start(workers: int, flags: dict[str, str], timeout_s: float) -> warm.ClusterRecord:
    # It is read first, since this installation's own cluster may be starting just now.
    refusal = warm_state.foreign_refusal()
    if refusal and not warm.find():
        raise ClusterUnreachableError(refusal)
    error = warm_launch.launch(sys.executable, warm_launch.arguments(workers, flags), timeout_s)
    if record := warm.find():
        return record
    cause = error or f"see {warm.folder() / 'cluster.log'}"
    raise ClusterUnreachableError(f"the warm cluster did not start: {cause}")
