"""What a run has printed."""

import threading
from collections import deque

from afield_proto import limits, runs
from afield_proto.v1.cluster_pb2 import RunOutput

_KEPT_BYTES = 32 * limits.MiB
_CHUNK_BYTES = 2**16
# Python's share of each chunk, which counts when the two streams take turns in small pieces.
_CHUNK_OVERHEAD_BYTES = 128


class Output:
    """The latest part of a run's standard output and error, in the order in which they came.

    A thread for each of the two pipes adds, and afield-call threads read, under `_changed`.
    """

    def __init__(self, *, has_owner: bool) -> None:
        """Nothing is dropped that an owner has yet to read: the script waits instead."""
        self._chunks: deque[tuple[bool, bytearray]] = deque()
        # Where the first chunk starts, where the last ends, and how far the owner has read.
        self._start = self._end = 0
        self._read_to: int | None = 0 if has_owner else None
        self._may_wait, self._is_complete = True, False
        self._changed = threading.Condition()

    def add(self, data: bytes, *, is_error: bool) -> None:
        with self._changed:
            chunks = self._chunks
            if not (chunks and chunks[-1][0] == is_error and len(chunks[-1][1]) < _CHUNK_BYTES):
                chunks.append((is_error, bytearray()))
            chunks[-1][1].extend(data)
            self._end += len(data)
            self._changed.notify_all()
            while self._end - self._start + _CHUNK_OVERHEAD_BYTES * len(chunks) > _KEPT_BYTES:
                if self._read_to is None or self._start + len(chunks[0][1]) <= self._read_to:
                    self._start += len(chunks.popleft()[1])
                elif self._may_wait:
                    self._changed.wait()
                else:
                    return

    def lose_owner(self) -> None:
        with self._changed:
            self._read_to = None
            self._changed.notify_all()

    def stop_waiting(self) -> None:
        """The script has ended, so all that can still come is what its pipes hold."""
        with self._changed:
            self._may_wait = False
            self._changed.notify_all()

    def complete(self) -> None:
        with self._changed:
            self._is_complete = True
            self._changed.notify_all()

    def read(self, offset: int, wait_s: float, *, is_owner: bool) -> RunOutput:
        with self._changed:
            if is_owner and self._read_to is not None:
                self._read_to = offset
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._end > offset or self._is_complete, wait_s)
            answer = RunOutput(offset=max(offset, self._start))
            # From the end, where a follower is.
            wanted, at = deque[tuple[bool, bytearray]](), self._end
            for chunk in reversed(self._chunks):
                if at <= answer.offset:
                    break
                wanted.appendleft(chunk)
                at -= len(chunk[1])
            for is_error, data in wanted:
                if at - answer.offset >= runs.OUTPUT_BYTES:
                    break
                skipped = max(0, answer.offset - at)
                answer.chunks.add(data=bytes(data[skipped:]), is_error=is_error)
                at += len(data)
            answer.has_more = at < self._end or not self._is_complete
            return answer
