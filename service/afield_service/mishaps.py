"""A daemon's most recent failures, for people to read."""

import threading
import time
from collections.abc import Callable

from afield_proto.v1.cluster_pb2 import Mishap

KEPT = 20
_TEXT_LIMIT = 400


class Mishaps:
    def __init__(self, client_of: Callable[[int], str] = lambda _: "") -> None:
        """A failure keeps the name of its client, since it outlives the context."""
        self._client_of = client_of
        self._recent: dict[tuple[object, ...], tuple[Mishap, float]] = {}
        self._lock = threading.Lock()

    def add(self, kind: str, message: str, context_id: int = 0, **where: str) -> bool:
        """False if it repeats a recent one, so that a failing loop crowds out nothing else."""
        client = self._client_of(context_id)
        texts = {"kind": kind.rpartition(".")[2], "message": message, "client": client, **where}
        mishap = Mishap(context_id=context_id, count=1)
        for name, text in texts.items():
            setattr(mishap, name, text[:_TEXT_LIMIT])
        key = context_id, mishap.kind, mishap.worker, mishap.op, mishap.site
        with self._lock:
            if earlier := self._recent.pop(key, None):
                mishap.count += earlier[0].count
            self._recent[key] = mishap, time.monotonic()
            if len(self._recent) > KEPT:
                del self._recent[next(iter(self._recent))]
        return not earlier

    def describe(self) -> list[Mishap]:
        with self._lock:
            recent = list(self._recent.values())
        aged = [Mishap(age_s=time.monotonic() - at) for _, at in recent]
        for copy, (mishap, _) in zip(aged, recent, strict=True):
            copy.MergeFrom(mishap)
        return aged
