"""This worker's end of one stream, to a client or to a peer."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from afield_core.errors import ProtocolError
from afield_core.spec import Array
from afield_proto import limits
from afield_proto.encoding import bodies
from afield_proto.shm.sharing import Sharing
from afield_proto.stream.inbox import Inbox
from afield_proto.stream.outbox import BulkTransfer, Outbox
from afield_proto.transports.stream_driver import StreamDriver
from afield_proto.v1 import stream_pb2 as pb

if TYPE_CHECKING:
    from afield_service.worker.transfer.context_streams import ContextStreams

_BACKLOG_FRAMES = 8
_BACKLOG_BYTES = _BACKLOG_FRAMES * limits.FRAME_BYTES
# News that cannot wait for room, such as prints and cancels, may fill a backlog up to here.
_FULL_BACKLOG_BYTES = 64 * limits.MiB


class StreamEnd:
    """The outbox, inbox, driver and shared memory of one stream.

    Any thread may post, since the outbox and the driver allow that. It has no lock of its own.
    """

    def __init__(
        self,
        owner: ContextStreams,
        after_payloads: Callable[[pb.Envelope], None] = lambda envelope: None,
        on_envelope: Callable[[pb.Envelope], None] = lambda envelope: None,
        on_batch: Callable[[bodies.Batch], None] = lambda batch: None,
    ) -> None:
        self._outbox = Outbox(on_taken=owner.wake)
        self.sharing = Sharing(self.post, owner.wake, owner.may_share)
        self.inbox = Inbox(
            on_envelope,
            owner.arrive,
            self.sharing,
            owner.allocate,
            on_batch=on_batch,
            after_payloads=after_payloads,
        )
        self.driver = StreamDriver(self._outbox, self.inbox)
        self._is_behind = self._is_closed = False

    @property
    def has_room(self) -> bool:
        return self._outbox.backlog_bytes < _BACKLOG_BYTES or self._is_closed

    @property
    def has_room_for_arrays(self) -> bool:
        """No cancel takes a small array back, so few may wait for a slow line."""
        return self._outbox.backlog_bytes < _BACKLOG_FRAMES * self._outbox.frame_bytes

    def post(self, envelope: pb.Envelope, bulk: BulkTransfer | None = None) -> None:
        if not self._is_closed:
            self._outbox.add(pb.ENVELOPE, envelope.SerializeToString(), bulk)
            self.driver.flush()

    def post_if_small(self, array_id: int, array: Array) -> bool:
        """False if the array needs more than an ARRAYS frame, or there is no room for it."""
        is_plain = array.flags.c_contiguous and array.dtype.isnative
        if not (is_plain and array.nbytes <= limits.INLINE_BYTES and self.has_room_for_arrays):
            return False
        self._outbox.add(pb.ARRAYS, bodies.write_array(array_id, array))
        self.driver.flush()
        return True

    def write(self, text: str, *, is_error: bool) -> None:
        """Prints are left out while the client is far behind with reading them."""
        was_behind = self._is_behind
        self._is_behind = self._outbox.backlog_bytes > _FULL_BACKLOG_BYTES // 2
        if self._is_behind:
            text, is_error = "[afield: output is left out here, since it came too fast]\n", True
        if not (was_behind and self._is_behind):
            self.post(pb.Envelope(outputs=[pb.Output(text=text, is_error=is_error)]))

    def require_reader(self) -> None:
        if self._outbox.backlog_bytes > _FULL_BACKLOG_BYTES:
            raise ProtocolError("the client keeps sending, and does not read what it is sent")

    def close(self) -> None:
        self._is_closed = True
        self.driver.close()
        self.sharing.close()
