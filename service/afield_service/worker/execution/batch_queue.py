"""The batches that a context has sent to a worker, and that have not finished running."""

import math
import queue
import time
from collections import deque
from collections.abc import Iterator, Mapping

from afield_core.errors import ProtocolError
from afield_proto import limits
from afield_proto.encoding.bodies import Batch
from afield_proto.v1 import stream_pb2 as pb
from afield_proto.v1.cluster_pb2 import Limits
from afield_service.worker.execution.decoder import Instruction, decode
from afield_service.worker.ops.definition import Definition

# A worker that keeps up with its client is between two batches most of the time.
_PAUSE_S = 0.1


class BatchQueue:
    """A context's queued batches, and the tensors of theirs that nobody waits for any more.

    The thread that delivers the client's frames adds, one at a time, and afield-executor takes.
    There is no lock: each count has one writer, and other threads read copies.
    """

    def __init__(self, allowed: Limits) -> None:
        # A client stays within its window by itself, but for its last batch. At each of two
        # Ctrl-Cs it also sends its own queue, which holds up to half a window.
        self._most_bytes = (
            2 * allowed.queued_bytes // limits.BATCH_BYTE_WEIGHT + 2 * allowed.message_bytes
        )
        self._most_array_bytes = 2 * allowed.queued_bytes + 2 * allowed.message_bytes
        self._arrived_array_bytes = self._finished_array_bytes = 0
        self._waiting: queue.SimpleQueue[Batch | None] = queue.SimpleQueue()
        self._unfinished: deque[tuple[int, Batch, int]] = deque()
        self._arrived, self._arrived_bytes, self._finished_bytes = 0, 0, 0
        self._finished_at = -math.inf
        self.is_closed = False
        # The number of the first unfinished batch, and the definitions in force where it starts.
        self._start: tuple[int, Mapping[int, Definition]] = 0, {}
        # Tensors that nobody waits for any more, and why. It is nearly always empty.
        self.abandoned: dict[int, str] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._unfinished) or time.monotonic() - self._finished_at < _PAUSE_S

    @property
    def is_empty(self) -> bool:
        return not self._unfinished

    def note_work(self) -> None:
        self._finished_at = time.monotonic()

    def add(self, batch: Batch) -> None:
        size = batch.nbytes - batch.array_bytes + limits.BATCH_OVERHEAD_BYTES
        self._arrived_bytes += size
        self._arrived_array_bytes += batch.array_bytes
        if (
            self._arrived_bytes - self._finished_bytes > self._most_bytes
            or self._arrived_array_bytes - self._finished_array_bytes > self._most_array_bytes
        ):
            raise ProtocolError("the client queued more work than a stream allows")
        self._unfinished.append((self._arrived, batch, size))
        self._arrived += 1
        self._waiting.put(batch)

    def close(self) -> None:
        """No more will come."""
        self.is_closed = True
        self._waiting.put(None)

    def next(self, timeout_s: float | None = None) -> Batch | None:
        """None once it is closed, or when the time is up."""
        try:
            return self._waiting.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def finish(self, definitions: Mapping[int, Definition]) -> None:
        number, batch, size = self._unfinished[0]
        self._start = number + 1, definitions
        self._unfinished.popleft()
        self._finished_bytes += size
        self._finished_array_bytes += batch.array_bytes
        self.note_work()

    def forget_abandoned(self) -> None:
        """Call this with no op pending."""
        known = list(self.abandoned.copy())
        if not self._unfinished:
            for tensor_id in known:
                del self.abandoned[tensor_id]

    def abandon(self, tensor_ids: set[int], why: str) -> list[pb.Abandoned]:
        """Mark the unfinished ops that lead to the tensors. Gives those on other workers."""
        limits.require_room(self.abandoned, limits.TABLE_ENTRIES, "abandoned tensors")
        needed, elsewhere = set(tensor_ids), []
        for results, operands, _, peer, *_ in reversed(list(self.instructions())):
            # A write has no result, and leads to its first operand.
            if not needed.isdisjoint(results or operands[:1]):
                needed.update(operand for operand in operands if operand > 0)
                if peer and not operands:
                    elsewhere.append(pb.Abandoned(tensor=results[0], worker=peer))
        self.abandoned |= dict.fromkeys(needed, why)
        return elsewhere

    def instructions(
        self, running: Batch | None = None, done: int = 0, *, has_all_uses: bool = False
    ) -> Iterator[Instruction]:
        """Those of the unfinished batches as they stand now, less `done` words of `running`."""
        unfinished = list(self._unfinished.copy())
        first, definitions = self._start
        batches = [batch for number, batch, _ in unfinished if number >= first]
        done = done if batches and batches[0] is running else 0
        return decode(batches, definitions, done, has_all_uses=has_all_uses)
