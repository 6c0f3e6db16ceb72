"""The client's side of one context: it puts the runtime's parts together, and ends them."""

from __future__ import annotations

import contextlib
import threading
import weakref
from typing import TYPE_CHECKING, Any

from afield._runtime import notices
from afield._runtime.cancel_scope import ContextScopes
from afield._runtime.canceller import Canceller
from afield._runtime.context_failures import ContextFailures
from afield._runtime.coordinator_watch import CoordinatorWatch
from afield._runtime.device import SPREAD_ABOVE, Device, DeviceGroup
from afield._runtime.interrupts import Interrupts
from afield._runtime.route import Route
from afield._runtime.stream.worker_stream import WorkerStream
from afield._runtime.worker_table import WorkerTable
from afield_core.errors import (
    AfieldError,
    ClusterUnreachableError,
    ContextLostError,
    ResourceExhaustedError,
    WorkerLostError,
)
from afield_core.failure import Failure
from afield_proto.transports import rpc
from afield_proto.v1 import cluster_pb2 as pb
from afield_proto.v1.stream_pb2 import Envelope

if TYPE_CHECKING:
    from afield._profile.profiler import Profiler


class Session:
    """Holds the parts of one open context, and is the `StreamOwner` of its streams.

    Every thread of the client reads it. Any of them may end it, under `_lock`, which is also the
    `WorkerTable`'s. The user's threads take that only to connect and to close, never for an op.
    """

    def __init__(self, route: Route, coordinator: rpc.Stub, grant: pb.ContextGrant) -> None:
        self.route, self.lease, self._coordinator = route, grant.lease, coordinator
        self.name = f"{self.lease.context_id:016x}"
        self.may_share = self.lease.shared_memory and not route.tunnel
        # Set while a profile is being taken.
        self.profiler: Profiler | None = None
        # The traced functions that have programs here.
        self.functions: weakref.WeakSet[Any] = weakref.WeakSet()
        # By incarnation and instance: the one stub that all handles of a shared variable use.
        self.variable_stubs = weakref.WeakValueDictionary[tuple[int, int], Any]()
        # By their devices and threshold.
        self.groups: dict[tuple[tuple[Device, ...], int], DeviceGroup] = {}
        self.bytes_gathered = 0
        # Whether the default device is a group, and the threshold of that one.
        self.is_spread, self.spread_above = False, SPREAD_ABOVE
        self._lock, self._has_ended = threading.RLock(), threading.Event()

        self.failures = ContextFailures(lambda raised_id: self.workers.tell_raised(raised_id))
        self.require_open = self.failures.require_open
        self.interrupts = Interrupts(self, coordinator)
        self._canceller = Canceller(coordinator, self.lease, self._has_ended)
        self.scopes = ContextScopes(self.failures, self._canceller.send, self.interrupts.interrupt)
        self.workers: WorkerTable = WorkerTable(self._new_stream, self.failures, self._lock)
        self.workers.take_view(grant.view)
        self._watch = CoordinatorWatch(self, coordinator, self._has_ended)
        threading.Thread(target=self._watch.run, name="afield-watch", daemon=True).start()

    def _new_stream(self, info: pb.WorkerInfo) -> WorkerStream:
        stream = WorkerStream(self, info)
        stream.worker.devices.extend(Device(self, stream, i) for i in range(len(info.devices)))
        return stream

    def first_devices(self) -> list[Device]:
        """That of each live worker. With no worker, it raises."""
        self.require_open()
        if live := self.workers.live:
            return [stream.worker.devices[0] for stream in live]
        for stream in self.workers.streams:
            stream.require_usable()
        address = self.route.address
        raise WorkerLostError(
            f"the cluster at {address} has no worker. "
            f"Start one with `afield worker --coordinator {address}`."
        )

    def default_group(self) -> DeviceGroup:
        members = tuple(self.first_devices())
        known = self.groups.get((members, self.spread_above))
        return known or DeviceGroup(members, self.spread_above)

    def default_device(self) -> Device:
        return self.default_group() if self.is_spread else self.first_devices()[0]

    def running_streams(self) -> list[WorkerStream]:
        return self.workers.running

    def on_start(self, stream: WorkerStream) -> None:
        if profiler := self.profiler:
            profiler.add_stream(stream)

    def on_envelope(self, stream: WorkerStream, envelope: Envelope) -> None:
        notices.handle(envelope, stream, self.workers)

    def keep_connected(self, stream: WorkerStream) -> None:
        error = self.route.keep_connected(stream, self.lease, self.name, self._watch.may_blame)
        if isinstance(error, WorkerLostError | ClusterUnreachableError):
            self.workers.lose(stream, str(error))
        elif isinstance(error, ResourceExhaustedError):
            self.workers.lose(stream, f"its stream was refused: {error}".rstrip("."), type(error))
        elif error:
            self.end(error)

    def end(self, why: AfieldError, *, is_loss: bool = True) -> None:
        """Fail every stream and wait. The first reason stays."""
        with self._lock:
            if not (ending := self.failures.ending):
                ending = self.failures.ending = Failure.of(why)
                if is_loss and self.workers.outliving_work:
                    self.failures.add(ending)
            self._has_ended.set()
            self._canceller.stop()
            self.workers.fail_all(ending)

    def close(self, timeout_s: float) -> None:
        was_open = self.failures.ending is None
        closed = ContextLostError(f"context {self.name} was closed. Call af.connect() again.")
        self.end(closed, is_loss=False)
        if was_open and timeout_s:
            # If the coordinator cannot be told, the lease runs out instead.
            with contextlib.suppress(AfieldError):
                self._coordinator.call_with_retries("CloseContext", self.lease, timeout_s)
        self._coordinator.close()
        if self.route.tunnel:
            self.route.tunnel.close()

    def disable_after_fork(self) -> None:
        """In a forked child: refuse all use, and touch neither gRPC nor a lock."""
        self.failures.ending = ending = Failure.of(
            ContextLostError(
                f"context {self.name} was opened before this process was forked, and gRPC does "
                'not survive a fork. Start the process with the "spawn" method and connect there.'
            )
        )
        for stream in self.workers.streams:
            stream.failure, stream.queue_limit = ending, -1
        if self.route.tunnel:
            self.route.tunnel.close_lifeline()
