"""`CoordinatorWatch`, which keeps a context in touch with its coordinator."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import grpc

from afield_core import awake
from afield_core.background import ErrorGuard
from afield_core.errors import AfieldError, ClusterUnreachableError, ContextLostError
from afield_proto import limits
from afield_proto.transports.error_text import Cause
from afield_proto.transports.rpc import Stub
from afield_proto.v1 import cluster_pb2 as pb

if TYPE_CHECKING:
    from afield._runtime.session import Session

_RETRY_S = 0.05
_LONGEST_RENEWAL_S = 60.0


class CoordinatorWatch:
    """Renews the lease, takes each new list of workers, and notices a lost coordinator.

    afield-watch runs `run`, and a thread of gRPC's draws from `_renewals`. Where a proxy may be in
    the way, afield-greeter runs `_keep_asking`. The receiving threads call `may_blame`. They share
    only timestamps, each set by one assignment, and so need no lock.
    """

    def __init__(self, session: Session, coordinator: Stub, has_ended: threading.Event) -> None:
        self._session, self._coordinator, self._has_ended = session, coordinator, has_ended
        self._route, self._workers = session.route, session.workers
        coordinator.was_reached = True
        # When the watch broke, while it is down, and when the coordinator's last absence ended.
        self._broke_at: float | None = None
        self._back_at = -math.inf
        # The last time at which the coordinator may have been there.
        self._heard_at = awake.now()

    def may_blame(self, worker: pb.WorkerInfo) -> bool:
        """Whether a stream's silence is the worker's own fault.

        The coordinator must have answered for a transport deadline, and know of no other data that
        fills the line to the worker.
        """
        deadline_s = self._route.transport_deadline_s
        wanted = pb.WorkerInfo(incarnation=worker.incarnation)
        try:
            if self._coordinator.call("Locate", wanted, deadline_s).is_held_up:
                return False
        except AfieldError as error:
            return not isinstance(error, ClusterUnreachableError)
        return self._broke_at is None and awake.now() - self._back_at > deadline_s

    def run(self) -> None:
        guard = ErrorGuard("follow the cluster")
        while not self._has_ended.is_set():
            with guard:
                self._follow()
            self._has_ended.wait(_RETRY_S)

    def _follow(self) -> None:
        session, route = self._session, self._route
        first_error: AfieldError | None = None
        if not (route.access.is_derived or route.address.is_socket):
            threading.Thread(target=self._keep_asking, name="afield-greeter", daemon=True).start()
        while not self._has_ended.is_set():
            # True asks for a renewal, and False ends them.
            nudges: queue.SimpleQueue[bool] = queue.SimpleQueue()
            error: AfieldError = ClusterUnreachableError("it ended the call")
            was_heard = False
            try:
                for view in self._coordinator.stream_answers("Watch", self._renewals(nudges)):
                    was_heard = True
                    self._note_watched()
                    self._workers.take_view(view)
                    if session.lease.name:
                        # Another client may want the name, and gets it unless this one answers.
                        nudges.put(True)
            except grpc.RpcError as failed:
                error = self._coordinator.explain(failed)
            except AfieldError as failed:
                error = failed
            finally:
                nudges.put(False)
            gone_at = awake.now() - self._coordinator.silence_before(error)
            if self._broke_at is None:
                self._broke_at = gone_at
            if was_heard:
                self._heard_at, first_error = gone_at, error
            if not isinstance(error, ClusterUnreachableError):
                session.end(error)
            elif route.is_gone():
                session.end(
                    ContextLostError(f"context {session.name} is lost: its cluster has exited")
                )
            else:
                self._judge(error, first_error)
            self._has_ended.wait(_RETRY_S)

    def _note_watched(self) -> None:
        """A short break is no absence, or a proxy that cuts calls would put off every deadline."""
        short_s = self._route.transport_deadline_s / 4
        if self._broke_at is not None and awake.now() - self._broke_at > short_s:
            self._back_at = awake.now()
        self._broke_at = None

    def _keep_asking(self) -> None:
        """A proxy that speaks HTTP/2 answers pings itself, even for a frozen coordinator."""
        step_s = self._route.cluster_deadline_s / 4
        pause_s = step_s
        while not self._has_ended.wait(pause_s):
            asked_at = awake.now()
            try:
                self._coordinator.call("Greet", pb.Empty(), step_s)
                self._heard_at, pause_s = awake.now(), step_s
            except AfieldError as error:
                # The watch hears of any other failure too.
                is_timeout = awake.now() - asked_at > step_s / 2
                if is_timeout:
                    self._judge(error)
                pause_s = 0 if is_timeout else step_s

    def _judge(self, error: AfieldError, first_error: AfieldError | None = None) -> None:
        """End the context if the coordinator has been away for too long."""
        session, deadline_s = self._session, self._route.cluster_deadline_s
        # While data moves, the coordinator's answers may be waiting behind it.
        if not Cause.REFUSED.found_in(error):
            silent_s = min(self._moving_workers().values(), default=math.inf)
            self._heard_at = max(self._heard_at, awake.now() - silent_s)
        if awake.now() - self._heard_at > deadline_s:
            first = f"{first_error}, and then " if first_error not in (None, error) else ""
            tunnel = self._route.tunnel
            cause = (tunnel and tunnel.trouble) or f"{first}{error}"
            session.end(
                ContextLostError(
                    f"context {session.name} is lost: the coordinator has been unreachable for "
                    f"the cluster deadline of {deadline_s:g} s: {cause}"
                )
            )

    def _moving_workers(self) -> dict[int, float]:
        silences = {each.info.incarnation: each.driver.silent_s for each in self._workers.running}
        return {worker: silent_s for worker, silent_s in silences.items() if silent_s < math.inf}

    def _renewals(self, nudges: queue.SimpleQueue[bool]) -> Iterator[pb.Renewal]:
        session = self._session
        interval_s, renew_at = min(session.lease.duration_s / 4, _LONGEST_RENEWAL_S), -math.inf
        while not session.failures.ending:
            view, workers = self._workers.view, self._moving_workers()
            if workers or time.monotonic() >= renew_at:
                renew_at = time.monotonic() + interval_s
                delay_s = max(
                    (stream.driver.delay_s for stream in self._workers.running), default=0
                )
                yield pb.Renewal(
                    lease=session.lease,
                    coordinator=view.coordinator,
                    view_id=view.id,
                    liveness=pb.LivenessReport(workers=workers, delay_s=delay_s),
                )
            with contextlib.suppress(queue.Empty):
                if not nudges.get(timeout=min(max(renew_at - time.monotonic(), 0), limits.BEAT_S)):
                    return
                renew_at = -math.inf
