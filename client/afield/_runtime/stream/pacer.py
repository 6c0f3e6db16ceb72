"""Keeps the script of a run from getting far ahead of its worker.

A cancel can then let the queued work finish, and the script's variables have values to keep.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from afield._runtime import ambient_state, waiting
from afield_proto.v1 import stream_pb2 as pb

if TYPE_CHECKING:
    from afield._runtime.stream.worker_stream import WorkerStream

# Cheaper ops are not counted. As many as a stream holds take a fraction of a second.
LEAST_NS = 5000
_STRETCH_NS, _LONGEST_STRETCH_NS = 1e8, 2e9
# What may be unfinished when the next op is issued; and the same while another worker is idle, for
# which the script may be about to issue work.
_AHEAD_NS, _FAR_AHEAD_NS = 3e8, 2e10
_LOOK_AGAIN_S = 0.02


class Pacer:
    """Cuts one stream's ops into stretches by their estimates, and waits for the older ones.

    It leaves out the ops in a `CancellationManager`, whose program must be free to cancel them.
    The user's threads share it with no lock, since a lost update only moves a wait.
    """

    def __init__(self, stream: WorkerStream, running: Callable[[], list[WorkerStream]]) -> None:
        self._stream, self._running, self._cost_ns = stream, running, 0.0
        # The end of each stretch that may be unfinished, and its estimate.
        self._stretches: deque[tuple[waiting.Request, float]] = deque()

    def note(self, cost_ns: float, is_urgent: bool, is_fusable: bool, is_last: bool) -> None:
        """After an op. A stretch ends where that breaks no fused chain, as at a statement's end."""
        stream = self._stream
        if is_urgent:
            stream.flush()
        if ambient_state.current.get().scope is not None:
            return
        self._cost_ns += cost_ns
        if cost_ns > _AHEAD_NS and not is_fusable and len(self._running()) == 1:
            # As in NumPy, a variable has its old value until a long op has given the new one.
            self.wait()
        elif self._cost_ns > (_STRETCH_NS if is_last or not is_fusable else _LONGEST_STRETCH_NS):
            # So the next op calls `wait`, once the releases of this statement are queued.
            stream.scopes.root.open_streams.discard(stream)

    def wait(self) -> None:
        if self._cost_ns > _STRETCH_NS:
            self._stretches.append((self._stream.ask(pb.SYNC), self._cost_ns))
            self._cost_ns = 0.0
        while unfinished := [each for each in self._stretches.copy() if not each[0].is_done]:
            others = (each for each in self._running() if each is not self._stream)
            is_one_idle = not all(each.may_have_ops_left for each in others)
            if sum(cost_ns for _, cost_ns in unfinished) < (
                _FAR_AHEAD_NS if is_one_idle else _AHEAD_NS
            ):
                break
            waiting.block([unfinished[0][0]], (), _LOOK_AGAIN_S)
        self._stretches = deque(unfinished)
