"""What keeps a cluster from being healthy, in sentences that say when each fault clears."""

from afield_proto.v1.cluster_pb2 import Absence, ClusterStatus, WorkerInfo, WorkerStatus

_WORKERS_NAMED = 5


def problems_of(status: ClusterStatus) -> list[str]:
    here, expected = len(status.workers), status.expected_workers
    problems = []
    if status.is_settling:
        problems.append(
            "The coordinator has just restarted, and workers may have yet to register again. "
            "This clears within its --liveness-timeout."
        )
    if not here and (status.absences or not expected):
        none = "No worker is left" if status.absences else "No worker has joined"
        problems.append(f"{none}, so nothing can run. Start one with `afield worker`.")
    if here + len(status.absences) < expected:
        problems.append(
            f"`afield up` started {expected} worker(s), and the cluster has {here}. "
            "This clears when the rest join."
        )
    troubled = [_silence(worker) for worker in status.workers if not worker.answered]
    troubled += map(_absence, status.absences)
    problems += troubled[:_WORKERS_NAMED]
    if more := len(troubled[_WORKERS_NAMED:]):
        problems.append(f"{more} more worker(s) are silent or gone.")
    return problems


def format_age(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.0f} h"


def _silence(worker: WorkerStatus) -> str:
    return (
        f"{_who(worker.info)} has not answered for {format_age(worker.silent_s)}, so what it holds "
        "and runs is unknown. This clears when it answers."
    )


def _absence(absence: Absence) -> str:
    wait = f", or in {format_age(absence.clears_in_s)}" if absence.HasField("clears_in_s") else ""
    return (
        f"{_who(absence.worker.info)} was lost {format_age(absence.age_s)} ago: {absence.reason}. "
        f"This clears when a worker joins in its place{wait}."
    )


def _who(info: WorkerInfo) -> str:
    return f"{info.name} (process {info.pid} on {info.host})"
