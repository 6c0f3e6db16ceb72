"""The names that this worker holds in the cluster's containers, as agreed with the coordinator."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

from afield_core.errors import AfieldError, ClusterUnreachableError
from afield_core.failure import random_id
from afield_proto.encoding import codec
from afield_proto.v1.cluster_pb2 import Holding, NameNews, NameReply, NameRequest, WorkerInfo

_log = logging.getLogger("afield.worker")
_CALL_TIMEOUT_S = 5.0
_RETRY_S = 0.05


class Named(Protocol):
    """The variable or resource that a name stands for."""

    def drop(self) -> None:
        """The name is no longer its own."""


class HeldNames:
    """Claims, finds and releases names at the coordinator, and remembers those held here.

    afield-kernel threads, afield-registration, afield-sweep and its own short threads change it
    under `_lock`. `get` and `container_bytes` read without it.
    """

    def __init__(
        self, info: WorkerInfo, call: Callable[[NameRequest, float], NameReply], deadline_s: float
    ) -> None:
        self._info, self._call, self._deadline_s = info, call, deadline_s
        # By instance.
        self._held: dict[int, tuple[Holding, Named]] = {}
        # The cluster's whole table, for a coordinator that restarts.
        self._heard: dict[int, Holding] = {}
        # The instances whose claims await an answer.
        self._claiming: set[int] = set()
        # Never held during a call.
        self._lock = threading.RLock()

    def ask(
        self,
        action: NameRequest.Action,
        name: Holding,
        check: Callable[[], object],
        candidate: Named | None = None,
    ) -> tuple[Holding, Any]:
        """Who holds the name, and what it stands for if that is here. A claim needs a candidate."""
        answered_at = time.monotonic()
        while True:
            check()
            try:
                if outcome := self._try(action, name, candidate):
                    return outcome
                answered_at = time.monotonic()
            except ClusterUnreachableError:
                if time.monotonic() - answered_at > self._deadline_s:
                    raise
            time.sleep(_RETRY_S)

    def get(self, instance: int) -> Any:
        held = self._held.get(instance)
        return held and held[1]

    def container_bytes(self) -> Counter[str]:
        """What the variables here take. It does not wait for a call to the coordinator."""
        sizes: Counter[str] = Counter()
        for holding, _ in self._held.copy().values():
            if not holding.is_resource:
                sizes[holding.container] += codec.read_spec(holding.spec).nbytes
        return sizes

    def release(self, instance: int, unless: Callable[[], bool] = bool) -> None:
        with self._lock:
            if unless():
                return
            self._drop(instance)
        # Otherwise the table is put right when it next names this instance.
        with contextlib.suppress(AfieldError):
            self._tell_released(instance)

    def report(self) -> NameNews:
        with self._lock:
            # The report lacks them, so they are made again, perhaps to another coordinator.
            self._give_up(*self._claiming)
            return NameNews(
                held=[holding for holding, _ in self._held.values()],
                heard=[each for each in self._heard.values() if each.instance not in self._held],
            )

    def apply_news(self, news: NameNews) -> None:
        with self._lock:
            for instance in self._held.keys() & news.refused:
                name = self._held[instance][0]
                _log.warning("%r in container %r was given up meanwhile", name.name, name.container)
                self._drop(instance)
            if news.is_whole:
                self._heard.clear()
            for holding in news.heard:
                if not holding.worker:
                    self._heard.pop(holding.instance, None)
                    continue
                self._heard[holding.instance] = holding
                if self._is_stale(holding):
                    self._give_up(holding.instance)

    def _try(
        self, action: NameRequest.Action, name: Holding, candidate: Named | None
    ) -> tuple[Holding, Any] | None:
        request = NameRequest(action=action, holding=name)
        asked = request.holding
        asked.worker, asked.worker_name = self._info.incarnation, self._info.name
        if candidate:
            # A new one for each try, so that a call which arrives late cannot pass for this one.
            asked.instance = random_id()
            with self._lock:
                self._claiming.add(asked.instance)
        try:
            reply = self._call(request, _CALL_TIMEOUT_S)
        except Exception:
            with self._lock:
                if candidate and asked.instance in self._heard:
                    self._give_up(asked.instance)
                self._claiming.discard(asked.instance)
            raise
        holder = reply.holder
        with self._lock:
            if candidate:
                if asked.instance not in self._claiming:
                    return None
                self._claiming.remove(asked.instance)
                if holder.instance == asked.instance:
                    self._held[holder.instance] = holder, candidate
            # Another thread may be about to hear that the name is its own.
            if reply.not_yet or holder.instance in self._claiming:
                return None
            if not self._is_stale(holder):
                return holder, self.get(holder.instance)
        self._tell_released(holder.instance)
        return None

    def _is_stale(self, holding: Holding) -> bool:
        """A release did not arrive, or the answer to a claim did not."""
        is_known = holding.instance in self._held or holding.instance in self._claiming
        return holding.worker == self._info.incarnation and not is_known

    def _give_up(self, *instances: int) -> None:
        """Release what is not held here, without waiting for the coordinator."""
        for instance in instances:
            self._claiming.discard(instance)
            self._heard.pop(instance, None)
            threading.Thread(target=self.release, args=(instance,), daemon=True).start()

    def _tell_released(self, instance: int) -> None:
        request = NameRequest(action=NameRequest.RELEASE, holding=Holding(instance=instance))
        self._call(request, _CALL_TIMEOUT_S)

    def _drop(self, instance: int) -> None:
        self._heard.pop(instance, None)
        if held := self._held.pop(instance, None):
            held[1].drop()
