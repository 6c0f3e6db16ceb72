"""A context's ties to its cluster: the workers that it knows, the lanes to them, and its end."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from typing import TYPE_CHECKING, Any, NoReturn

from afield import _progress, _waiting
from afield._canceller import Canceller
from afield._failures import Failures
from afield._interrupts import Interrupts
from afield._lane import Lane
from afield._manager import CancellationManager
from afield._orders import Order
from afield._route import Route
from afield._watch import Watch
from afield_core.errors import (
    AfieldError,
    CancelledError,
    ClusterUnreachableError,
    ContextLostError,
    ProtocolError,
    ResourceExhaustedError,
    WorkerLostError,
)
from afield_core.failure import Failure
from afield_proto import codec, rpc
from afield_proto.pipe import Pipe
from afield_proto.v1 import cluster_pb2 as pb
from afield_proto.v1 import stream_pb2

if TYPE_CHECKING:
    from afield._profile.recorder import Recorder


class Session:
    def __init__(self, route: Route, coordinator: rpc.Stub, grant: pb.ContextGrant) -> None:
        self.route, self.lease, self._coordinator = route, grant.lease, coordinator
        self.name = f"{self.lease.context_id:016x}"
        self.ending: Failure | None = None
        self.failures = Failures(self.tell_raised)
        # Set while a profile is being taken.
        self.recorder: Recorder | None = None
        self.managers: weakref.WeakValueDictionary[int, CancellationManager] = (
            weakref.WeakValueDictionary()
        )
        # The traced functions that have programs here.
        self.functions: weakref.WeakSet[Any] = weakref.WeakSet()
        self.root = CancellationManager._root(self)
        # For what must arrive whatever is cancelled. Workers know it from the start.
        self.steady = CancellationManager._root(self)
        self.steady._id = 0
        # By incarnation: the live workers, and the lost ones that it used. A loss is final.
        self._lanes: dict[int, Lane] = {}
        self.live_lanes: list[Lane] = []
        self.view = grant.view
        self.next_view = _waiting.Request()
        # Only afield's own threads and `end` take this.
        self._lock = threading.RLock()
        self._has_ended = threading.Event()
        self.canceller = Canceller(coordinator, self.lease, self._has_ended)
        self.interrupts = Interrupts(self, coordinator)
        self.take_view(grant.view)
        self._watch = Watch(self, coordinator, self._has_ended)
        threading.Thread(target=self._watch.run, name="afield-watch", daemon=True).start()

    @property
    def lanes(self) -> list[Lane]:
        return list(self._lanes.values())

    @property
    def running_lanes(self) -> list[Lane]:
        return [lane for lane in self.live_lanes if lane.is_started]

    @property
    def lasting_work(self) -> list[_waiting.Request]:
        """Answered once the unfinished ops whose effects outlive the context are done."""
        marks = (lane.lasting_work for lane in self.lanes)
        return [mark for mark in marks if mark and not mark.is_done]

    def require_open(self) -> None:
        if self.ending:
            self.failures.raise_(self.ending)

    def raise_cancelled(self, manager: CancellationManager) -> NoReturn:
        self.require_open()
        manager._raise()

    def replace_root(self, cancelled: CancellationManager) -> None:
        if self.root is cancelled:
            self.root = CancellationManager._root(self)

    def tell_raised(self, raised_id: int) -> None:
        """The program has this failure or cancel, so tensors whose writes it skipped are usable."""
        for lane in self.running_lanes:
            if not lane.failure:
                lane.put(Order((stream_pb2.RAISED, raised_id)))

    def settle(self, timeout_s: float | None) -> bool:
        """Let the queued work finish, for so long, whatever comes of it."""
        marks = [lane.ask(stream_pb2.SYNC) for lane in self.running_lanes]
        return _waiting.block(marks, (), timeout_s)

    def cancel_all(self, why: str) -> None:
        root, reason = self.root, CancelledError(why)
        self.replace_root(root)
        for manager in [root, *self._known_managers()]:
            if manager is not self.root:
                manager.cancel(reason)

    def close(self, timeout_s: float) -> None:
        was_open = self.ending is None
        self._end(ContextLostError(f"context {self.name} was closed. Call af.connect() again."))
        if was_open and timeout_s:
            # If the coordinator cannot be told, the lease runs out instead.
            with contextlib.suppress(AfieldError):
                self._coordinator.insist("CloseContext", self.lease, timeout_s)
        self._coordinator.close()

    def disown(self) -> None:
        """In a forked child: refuse all use, and touch neither gRPC nor a lock."""
        self.ending = Failure.of(
            ContextLostError(
                f"context {self.name} was opened before this process was forked, and gRPC does "
                'not survive a fork. Start the process with the "spawn" method and connect there.'
            )
        )
        for lane in self.lanes:
            lane.failure, lane.room = self.ending, -1

    def carry(self, lane: Lane, pipe: Pipe) -> None:
        """Keep a lane's stream up, for as long as it can be."""
        route = self.route
        hello = stream_pb2.Hello(
            context_id=self.lease.context_id,
            context_key=self.lease.context_key,
            worker=lane.info.incarnation,
        )
        try:
            with contextlib.closing(route.stub_to(lane.info, self.name)) as stub:
                stub.was_reached = not route.direct
                while True:
                    error = pipe.keep_dialling(stub, hello, route.transport_deadline_s)
                    # A coordinator's silence must not be blamed on a worker. The watch judges that.
                    is_silence = isinstance(error, ClusterUnreachableError)
                    if not is_silence or self._watch.may_blame(lane.info):
                        break
        except Exception as unexpected:
            error = ProtocolError(f"the stream to {lane.info.name} failed: {unexpected!r}")
        if isinstance(error, WorkerLostError | ClusterUnreachableError):
            self._lose(lane, str(error))
        elif isinstance(error, ResourceExhaustedError):
            self._lose(lane, f"its stream was refused: {error}".rstrip("."), type(error))
        elif error:
            self.end(error)

    def take_news(self, lane: Lane, parcel: stream_pb2.Parcel) -> None:
        """What a worker tells without being asked."""
        for incident in parcel.incidents:
            failure = codec.read_failure(incident.failure)
            if incident.first_hand:
                self.failures.add(failure)
            for manager in filter(None, map(self.managers.get, incident.scopes)):
                manager._note_failure(failure, self)
        for scope in parcel.scopes:
            if cancelled := self.managers.get(scope.id):
                cancelled._cancel(codec.read_reason(scope.reason), borrow_thread=False)
        for abandoned in parcel.abandoned:
            if peer := self._lanes.get(abandoned.worker):
                peer.abandon(abandoned.tensor)
        for output in parcel.outputs:
            with contextlib.suppress(Exception):
                _progress.make_way()
                stream = sys.stderr if output.is_error else sys.stdout
                # On Windows, a pipe or a file takes only the characters of one code page.
                encoding = getattr(stream, "encoding", None) or "utf-8"
                text = output.text.encode(encoding, "backslashreplace").decode(encoding)
                print(text, end="", file=stream, flush=True)
        for loss in parcel.losses:
            if peer := self._lanes.get(loss.incarnation):
                reason = f"worker {lane.info.name} cannot reach {peer.info.name}: {loss.reason}"
                peer.post(_loss_of(lane, reason))

    def _known_managers(self) -> list[CancellationManager]:
        return list(filter(None, (known() for known in self.managers.valuerefs())))

    def end(self, why: AfieldError) -> None:
        """The context is lost."""
        with self._lock:
            if not self.ending:
                self.ending = Failure.of(why)
                if self.lasting_work:
                    self.failures.add(self.ending)
            self._end(why)

    def _end(self, why: AfieldError) -> None:
        with self._lock:
            self.ending = self.ending or Failure.of(why)
            self._has_ended.set()
            self.canceller.stop()
            for lane in self.lanes:
                lane.fail(self.ending)
            self.next_view.resolve()

    def _lose(self, lane: Lane, reason: str, kind: type[AfieldError] = WorkerLostError) -> None:
        with self._lock:
            if lane.failure:
                return
            message = (
                f"worker {lane.info.name} (process {lane.info.pid} on {lane.info.host}) is lost: "
                f"{reason}. Its tensors are gone; create them again on another device."
            )
            failure = Failure.of(kind(message), worker=lane.info.name)
            self.live_lanes = [other for other in self.live_lanes if other is not lane]
            if lane.is_started:
                self.failures.add(failure, is_harmless=not lane.may_have_ops_left)
            for manager in self._known_managers():
                mark = manager._marks.get(lane)
                if lane in manager._lanes and not (mark and mark.is_done):
                    manager._note_failure(failure, self)
            lane.fail(failure)
            # Only now is it certain that no thread starts the lane and issues a copy from it.
            if lane.is_started:
                for other in self.live_lanes:
                    other.post(_loss_of(lane, message))
            else:
                del self._lanes[lane.info.incarnation]

    def take_view(self, view: pb.View) -> None:
        with self._lock:
            if self.ending:
                return
            present = {info.incarnation for info in view.workers}
            reasons = {loss.incarnation: loss.reason for loss in view.losses}
            for lane in self.live_lanes:
                incarnation = lane.info.incarnation
                if incarnation in reasons or (view.complete and incarnation not in present):
                    self._lose(lane, reasons.get(incarnation, "it is no longer in the cluster"))
            joined = [info for info in view.workers if info.incarnation not in self._lanes]
            fresh = [Lane(self, info) for info in sorted(joined, key=lambda info: info.name)]
            self._lanes |= {lane.info.incarnation: lane for lane in fresh}
            self.live_lanes = self.live_lanes + fresh
            self.view = view
            awaited, self.next_view = self.next_view, _waiting.Request()
            awaited.resolve()

    def sort_workers(self) -> None:
        """Put the workers that are there by now in the order of their names."""
        with self._lock:
            self.live_lanes = sorted(self.live_lanes, key=lambda lane: lane.info.name)


def _loss_of(lane: Lane, reason: str) -> stream_pb2.Parcel:
    loss = stream_pb2.Loss(incarnation=lane.info.incarnation, reason=reason)
    return stream_pb2.Parcel(losses=[loss])
