"""Keeps the script of a run from getting far ahead of its worker.

A cancel can then let the queued work finish, and the script's variables have values to keep.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from afield._runtime import ambient_state, waiting
from afield_proto.v1 import stream_pb2 as pb

if TYPE_CHECKING:
    from afield._runtime.stream.worker_stream import WorkerStream

# Cheaper ops are not counted. As many as a stream holds take a fraction of a second.
LEAST_NS = 5000
_STRETCH_NS, _LONGEST_STRETCH_NS = 1e8, 2e9


class Pacer:
    """Cuts one stream's ops into stretches by their estimates, and lets two be unfinished.

    It leaves out the ops in a `CancellationManager`, whose program must be free to cancel them.
    The user's threads share it with no lock, since a lost update only moves a wait.
    """

    def __init__(self, stream: WorkerStream) -> None:
        self._stream, self._cost_ns = stream, 0.0
        self._last: waiting.Request | None = None

    def note(self, cost_ns: float, is_urgent: bool, may_end: bool) -> None:
        """After an op. A stretch `may_end` where that breaks no fused chain."""
        stream = self._stream
        if is_urgent:
            stream.flush()
        if ambient_state.current.get().scope is None:
            self._cost_ns += cost_ns
            if self._cost_ns > (_STRETCH_NS if may_end else _LONGEST_STRETCH_NS):
                # So the next op calls `wait`, once the releases of this statement are queued.
                stream.scopes.root.open_streams.discard(stream)

    def wait(self) -> None:
        """Before an op."""
        if self._cost_ns > _STRETCH_NS:
            earlier, self._last, self._cost_ns = self._last, self._stream.ask(pb.SYNC), 0.0
            if earlier:
                waiting.block([earlier], (), None)
