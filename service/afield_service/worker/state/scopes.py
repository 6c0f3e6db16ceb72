"""A context's cancel scopes on a worker. A cancel lands here, in `Scopes.update`."""

import math
import threading
from collections.abc import Callable

from afield_core.cancellation import Cancellable
from afield_core.errors import CancelledError, ProtocolError
from afield_core.failure import Failure
from afield_proto import limits
from afield_proto.encoding import codec
from afield_proto.v1 import stream_pb2 as pb


class Scope(Cancellable):
    """This worker's copy of one of the client's cancel scopes.

    Receiving threads, afield-alarms (a timeout), afield-executor (`fail_fast`) and whichever thread
    ends the context cancel it, under the lock of `afield_core.cancellation`. `reason` is read
    without it.
    """

    def __init__(self, scope_id: int, on_cancel: Callable[["Scope"], None]) -> None:
        super().__init__()
        self.id = scope_id
        self.fail_fast = False
        self.is_defined = False
        self.has_reported_failure = False
        self._tell = on_cancel

    def check(self) -> None:
        if self.reason:
            raise self.reason.anew()

    def _on_cancel(self) -> None:
        self._tell(self)


class Scopes:
    """A context's scopes by id. A cancel of one tells the client, and wakes the executor.

    Receiving threads add scopes under `_lock`. afield-executor looks them up and retires them
    without it, each by one step on a dict.
    """

    def __init__(
        self, wake: Callable[[], None], tell_client: Callable[[pb.Envelope], None]
    ) -> None:
        self._wake, self._tell_client = wake, tell_client
        self._by_id: dict[int, Scope] = {}
        self._lock = threading.Lock()
        # In force until the client names a scope. Only the end of the context cancels it.
        self._by_id[0] = Scope(0, lambda _: wake())
        self._by_id[0].is_defined = True

    def __getitem__(self, scope_id: int) -> Scope:
        try:
            return self._by_id[scope_id]
        except KeyError:
            raise ProtocolError(f"there is no scope {scope_id}") from None

    def update(self, message: pb.Scope) -> None:
        """Define a scope or cancel it. A cancel may come first, and is remembered."""
        with self._lock:
            scope = self._by_id.get(message.id)
            if scope is None:
                limits.require_room(self._by_id, limits.TABLE_ENTRIES, "live managers")
                scope = self._by_id[message.id] = Scope(message.id, self._report)
        if message.HasField("reason"):
            scope.cancel(codec.read_reason(message.reason))
        elif not scope.is_defined:
            parent = self[message.parent] if message.parent else None
            if (parent and not parent.is_defined) or math.isnan(message.timeout_s):
                raise ProtocolError(f"scope {message.id} is malformed")
            scope.is_defined, scope.fail_fast = True, message.fail_fast
            scope._link(parent, message.timeout_s if message.HasField("timeout_s") else None)

    def retire(self, scope_id: int) -> None:
        if scope_id:
            self._by_id.pop(scope_id, None)

    def cancelled_ids(self) -> set[int]:
        return {scope.id for scope in list(self._by_id.values()) if scope.reason}

    def cancel_all(self, reason: CancelledError) -> None:
        for scope in list(self._by_id.values()):
            if scope.id:
                scope.cancel(reason)

    def _report(self, scope: Scope) -> None:
        # Told before the executor wakes, so that the client hears of a cancel before its effects.
        assert scope.reason
        # The client passes a cancel down itself. A reason for each child could overfill its stream.
        if not (scope._parent and scope._parent.reason is scope.reason):
            reason = codec.write_failure(Failure.of(scope.reason))
            self._tell_client(pb.Envelope(scopes=[pb.Scope(id=scope.id, reason=reason)]))
        self._wake()
