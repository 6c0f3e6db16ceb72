"""A daemon's most recent failures, for people to read."""

import threading
import time
from collections.abc import Callable

from afield_proto.v1.cluster_pb2 import RecentFailure

KEPT = 20
_TEXT_LIMIT = 400


class RecentFailures:
    """A daemon's last few distinct failures, with how often each has happened, for the status.

    Any thread may add to it or read it, under `_lock`.
    """

    def __init__(self, client_of: Callable[[int], str] = lambda _: "") -> None:
        """A failure keeps the name of its client, since it outlives the context."""
        self._client_of = client_of
        self._recent: dict[tuple[object, ...], tuple[RecentFailure, float]] = {}
        self._lock = threading.Lock()

    def add(self, kind: str, message: str, context_id: int = 0, **where: str) -> bool:
        """False if it repeats a recent one, so that a failing loop crowds out nothing else."""
        client = self._client_of(context_id)
        texts = {"kind": kind.rpartition(".")[2], "message": message, "client": client, **where}
        failure = RecentFailure(context_id=context_id, count=1)
        for name, text in texts.items():
            setattr(failure, name, text[:_TEXT_LIMIT])
        key = context_id, failure.kind, failure.worker, failure.op, failure.site
        with self._lock:
            if earlier := self._recent.pop(key, None):
                failure.count += earlier[0].count
            self._recent[key] = failure, time.monotonic()
            if len(self._recent) > KEPT:
                del self._recent[next(iter(self._recent))]
        return not earlier

    def describe(self) -> list[RecentFailure]:
        with self._lock:
            recent = list(self._recent.values())
        aged = [RecentFailure(age_s=time.monotonic() - at) for _, at in recent]
        for copy, (failure, _) in zip(aged, recent, strict=True):
            copy.MergeFrom(failure)
        return aged
