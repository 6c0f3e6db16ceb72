"""Decides when a stream's queue leaves, and holds back what the worker has no room for."""

from __future__ import annotations

import functools
import queue
from collections import deque
from collections.abc import Callable

from afield._runtime.stream.entries import Entry
from afield._runtime.stream.packing import Draft, Packer
from afield._runtime.waiting import Request
from afield_proto.stream.outbox import Outbox
from afield_proto.v1 import stream_pb2 as pb

_LINGER_S = 0.001
_IDLE_S = 0.05


class Sender:
    def __init__(self, packer: Packer, window: int, expect: Callable[[], Request]) -> None:
        self._packer, self._window, self._expect = packer, window, expect
        self.entries: queue.SimpleQueue[Entry] = queue.SimpleQueue()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.hurry: Callable[[], None] = functools.partial(self._bell.put, None)
        self.outbox = Outbox(self._on_taken)
        self._awaits_outbox = False
        self._is_behind = False
        # The weight of the work that has been sent and not run, with and without a SYNC after it.
        self._marked: deque[tuple[Request, int]] = deque()
        self.weight = self._unmarked_weight = 0
        # Until this is answered, the queue leaves whether the worker has room or not.
        self._rush: Request | None = None
        # The words that have been packed: all, and up to the last batch that has an op.
        self._words = self.words_through_ops = 0

    def rush(self) -> Request:
        self._rush = packed = Request()
        self.entries.put(packed)
        self.hurry()
        return packed

    def wake(self) -> None:
        if self.entries.empty():
            self.entries.put(None)
        self.hurry()

    def step(self) -> None:
        """Wait for something to send. What is posted overtakes the queue, which waits for it."""
        while self._marked and self._marked[0][0].is_done:
            self.weight -= self._marked.popleft()[1]
        self._awaits_outbox = True
        is_rushed = self._rush is not None and not self._rush.is_done
        if is_rushed or (self.outbox.is_empty and self.weight < self._window):
            self._awaits_outbox = False
            self._pack()
        else:
            self._bell.get()
            self._awaits_outbox, self._is_behind = False, True

    def _on_taken(self) -> None:
        if self._awaits_outbox:
            self.hurry()

    def _hears_bell(self) -> bool:
        try:
            self._bell.get(timeout=_LINGER_S)
        except queue.Empty:
            return False
        return True

    def _pack(self) -> None:
        entries = self.entries
        # In a busy loop the sender sleeps on the bell alone, so that only a read wakes it.
        if not self._is_behind and not self._hears_bell() and entries.empty():
            first = self._next_entry()
            self._hears_bell()
        else:
            first = self._next_entry()
        while not self._bell.empty():
            self._bell.get()
        draft, ops = Draft(self.outbox.frame_bytes), self._packer.ops
        self._is_behind = not self._packer.fill(draft, first, entries.get_nowait, entries.qsize())
        self._add(draft)
        if self._packer.ops != ops:
            self.words_through_ops = self._words
        for request in draft.awaited_by:
            request.resolve()
        if self._unmarked_weight > self._window // 4:
            mark, draft = self._expect(), Draft(self.outbox.frame_bytes)
            mark.listeners.append(self.hurry)
            draft.words += (pb.SYNC, mark.id)
            self._add(draft)
            self._marked.append((mark, self._unmarked_weight))
            self._unmarked_weight = 0

    def _next_entry(self) -> Entry:
        if self._packer.ops == self._packer.ops_asked_after:
            return self.entries.get()
        try:
            return self.entries.get(timeout=_IDLE_S)
        except queue.Empty:
            # So that it is known, if the worker is lost, whether an op was.
            return (pb.SYNC, self._expect().id), None

    def _add(self, draft: Draft) -> None:
        self._words += len(draft.words)
        weight = draft.seal(self.outbox)
        self.weight += weight
        self._unmarked_weight += weight
