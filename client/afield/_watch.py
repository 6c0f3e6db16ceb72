"""Renews a context's lease, and follows the coordinator's view of the workers."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import grpc

from afield_core import awake
from afield_core.background import Outlast
from afield_core.errors import AfieldError, ClusterUnreachableError, ContextLostError
from afield_proto.rpc import Stub
from afield_proto.v1 import cluster_pb2 as pb

if TYPE_CHECKING:
    from afield._session import Session

_RETRY_S = 0.05
_LONGEST_RENEWAL_S = 60.0


class Watch:
    def __init__(self, session: Session, coordinator: Stub, has_ended: threading.Event) -> None:
        self._session, self._coordinator, self._has_ended = session, coordinator, has_ended
        self._unwatched_at = -math.inf

    def finds_it_steady(self) -> bool:
        """Whether the coordinator answers, and has done so for a transport deadline."""
        deadline_s = self._session.route.transport_deadline_s
        try:
            self._coordinator.call("Greet", pb.Empty(), deadline_s)
        except AfieldError:
            return False
        return awake.now() - self._unwatched_at > deadline_s

    def run(self) -> None:
        outlast = Outlast("follow the cluster")
        while not self._has_ended.is_set():
            with outlast:
                self._follow()
            self._has_ended.wait(_RETRY_S)

    def _follow(self) -> None:
        session = self._session
        deadline_s, down_since = session.route.cluster_deadline_s, awake.now()
        first_error: AfieldError | None = None
        while not self._has_ended.is_set():
            hung_up: queue.SimpleQueue[None] = queue.SimpleQueue()
            error: AfieldError = ClusterUnreachableError("it ended the call")
            was_heard = False
            try:
                for view in self._coordinator.start("Watch", self._renewals(hung_up)):
                    was_heard = True
                    session.take_view(view)
            except grpc.RpcError as failed:
                error = self._coordinator.explain(failed)
            except AfieldError as failed:
                error = failed
            finally:
                hung_up.put(None)
            self._unwatched_at = awake.now()
            if was_heard:
                down_since = awake.now() - self._coordinator.silence_before(error)
                first_error = error
            if not isinstance(error, ClusterUnreachableError):
                session.end(error)
            elif session.route.is_gone():
                session.end(
                    ContextLostError(f"context {session.name} is lost: its cluster has exited")
                )
            elif awake.now() - down_since > deadline_s:
                session.end(
                    ContextLostError(
                        f"context {session.name} is lost: the coordinator has been unreachable for "
                        f"the cluster deadline of {deadline_s:g} s: {first_error or error}"
                    )
                )
            self._has_ended.wait(_RETRY_S)

    def _renewals(self, hung_up: queue.SimpleQueue[Any]) -> Iterator[pb.Renewal]:
        session = self._session
        interval_s = min(session.lease.duration_s / 4, _LONGEST_RENEWAL_S)
        while not session.ending:
            view = session.view
            yield pb.Renewal(lease=session.lease, coordinator=view.coordinator, view_id=view.id)
            with contextlib.suppress(queue.Empty):
                hung_up.get(timeout=interval_s)
                return
