"""Carries a context's cancels to its workers."""

from __future__ import annotations

import queue
import threading
from collections import defaultdict
from typing import TYPE_CHECKING, TypeAlias

from afield_core.errors import AfieldError, ClusterUnreachableError
from afield_core.failure import Failure
from afield_proto import codec
from afield_proto.rpc import Stub
from afield_proto.v1 import stream_pb2
from afield_proto.v1.cluster_pb2 import CancelRequest, Lease

if TYPE_CHECKING:
    from afield._lane import Lane
    from afield._manager import CancellationManager

# The manager rides along so that no worker is told to retire it before the cancel has arrived.
_Cancel: TypeAlias = tuple["CancellationManager", stream_pb2.Scope, tuple["Lane", ...]]
_CALL_TIMEOUT_S = 3.0
_RETRY_S = 0.1
_CANCELS_IN_A_CALL = 256


class Canceller:
    """Each cancel goes two ways: ahead of a lane's queue, and by a call that no data holds up."""

    def __init__(self, coordinator: Stub, lease: Lease, has_ended: threading.Event) -> None:
        self._coordinator, self._lease, self._has_ended = coordinator, lease, has_ended
        self._waiting: queue.SimpleQueue[_Cancel | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="afield-canceller", daemon=True).start()

    def tell(self, manager: CancellationManager, lanes: list[Lane]) -> None:
        if manager.reason is None or self._has_ended.is_set():
            return
        reason = codec.write_failure(Failure.of(manager.reason))
        scope = stream_pb2.Scope(id=manager._id, reason=reason)
        self._waiting.put((manager, scope, tuple(lanes)))
        for lane in lanes:
            lane.post(stream_pb2.Parcel(scopes=[scope]))

    def stop(self) -> None:
        self._waiting.put(None)

    def _run(self) -> None:
        while not self._has_ended.is_set():
            self._send_some()

    def _send_some(self) -> None:
        cancels = [self._waiting.get()]
        while not self._waiting.empty() and len(cancels) < _CANCELS_IN_A_CALL:
            cancels.append(self._waiting.get())
        by_lanes = defaultdict(list)
        for _, scope, lanes in filter(None, cancels):
            by_lanes[lanes].append(scope)
        for lanes, scopes in by_lanes.items():
            while not self._deliver(lanes, scopes) and not self._has_ended.wait(_RETRY_S):
                pass

    def _deliver(self, lanes: tuple[Lane, ...], scopes: list[stream_pb2.Scope]) -> bool:
        request = CancelRequest(
            context_id=self._lease.context_id,
            context_key=self._lease.context_key,
            scopes=scopes,
            workers=[lane.info.incarnation for lane in lanes if not lane.failure],
        )
        try:
            self._coordinator.call("Cancel", request, _CALL_TIMEOUT_S)
        except AfieldError as error:
            return not isinstance(error, ClusterUnreachableError)
        return True
