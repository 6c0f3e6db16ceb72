"""`Sender`, which decides when a stream's queued ops leave for the worker."""

import functools
import queue
from collections import deque
from collections.abc import Callable

from afield._runtime.stream.entries import Entry
from afield._runtime.stream.packer import BatchBuilder, Packer
from afield._runtime.waiting import Request
from afield_proto.stream.outbox import Outbox
from afield_proto.v1 import stream_pb2 as pb

_LINGER_S = 0.001
_IDLE_S = 0.05


class Sender:
    """Turns the queue into batches in the outbox, and holds back what the worker has no room for.

    afield-sender calls `step` in a loop. Any thread may put into `entries`, and call `flush`,
    `force_flush`, `give_turn` or `wake`. Those go through C queues, and need no lock.
    """

    def __init__(self, packer: Packer, window: int, new_request: Callable[[], Request]) -> None:
        self._packer, self._window, self._new_request = packer, window, new_request
        self.entries: queue.SimpleQueue[Entry] = queue.SimpleQueue()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.flush: Callable[[], None] = functools.partial(self._wakeups.put, None)
        self.outbox = Outbox(self._on_taken)
        self._awaits_outbox = False
        self._is_behind = False
        # The weight of the work that has been sent and not run, with and without a SYNC after it.
        self._in_flight: deque[tuple[Request, int]] = deque()
        self.weight = self._unsynced_weight = 0
        # Until this is answered, the queue leaves whether the worker has room or not.
        self._forced: Request | None = None
        self._packed_words = 0
        self._turns: deque[Request] = deque()

    def force_flush(self) -> Request:
        self._forced = packed = Request()
        self.entries.put(packed)
        self.flush()
        return packed

    def give_turn(self, taken: Request) -> None:
        """The request is answered once the sender has packed a batch, or found that it may not."""
        self._turns.append(taken)
        self.wake()

    def wake(self) -> None:
        if self.entries.empty():
            self.entries.put(None)
        self.flush()

    def step(self) -> None:
        """Wait for something to send. The queue waits for whatever was sent ahead of it."""
        while self._in_flight and self._in_flight[0][0].is_done:
            self.weight -= self._in_flight.popleft()[1]
        self._awaits_outbox = True
        is_forced = self._forced is not None and not self._forced.is_done
        if is_forced or (self.outbox.is_empty and self.weight < self._window):
            self._awaits_outbox = False
            self._pack()
            if self._turns:
                self._end_turns()
        else:
            self._end_turns()
            self._wakeups.get()
            self._awaits_outbox, self._is_behind = False, True

    def _end_turns(self) -> None:
        while self._turns:
            self._turns.popleft().resolve()

    def _on_taken(self) -> None:
        if self._awaits_outbox:
            self.flush()

    def _is_woken(self) -> bool:
        try:
            self._wakeups.get(timeout=_LINGER_S)
        except queue.Empty:
            return False
        return True

    def _pack(self) -> None:
        entries = self.entries
        # In a busy loop the sender sleeps on `_wakeups` alone, so that only a read wakes it.
        if not self._is_behind and not self._is_woken() and entries.empty():
            first = self._next_entry()
            self._is_woken()
        else:
            first = self._next_entry()
        while not self._wakeups.empty():
            self._wakeups.get()
        counters = self._packer.counters
        builder, ops = BatchBuilder(self.outbox.frame_bytes), counters.ops
        self._is_behind = not self._packer.fill(builder, first, entries.get_nowait, entries.qsize())
        self._add(builder)
        if counters.ops != ops:
            counters.words_through_ops = self._packed_words
        for request in builder.awaited_by:
            request.resolve()
        if self._unsynced_weight > self._window // 4:
            sync, builder = self._new_request(), BatchBuilder(self.outbox.frame_bytes)
            sync.listeners.append(self.flush)
            builder.words += (pb.SYNC, sync.id)
            self._add(builder)
            self._in_flight.append((sync, self._unsynced_weight))
            self._unsynced_weight = 0

    def _next_entry(self) -> Entry:
        if not self._packer.needs_confirmation:
            return self.entries.get()
        try:
            return self.entries.get(timeout=_IDLE_S)
        except queue.Empty:
            # So that it is known, if the worker is lost, whether an op was.
            return (pb.SYNC, self._new_request().id), None

    def _add(self, builder: BatchBuilder) -> None:
        self._packed_words += len(builder.words)
        weight = builder.seal(self.outbox)
        self.weight += weight
        self._unsynced_weight += weight
