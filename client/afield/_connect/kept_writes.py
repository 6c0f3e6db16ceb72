"""Counts the writes to a kept spread tensor, so that a crash cannot leave it half written unseen.

Each worker has its own stream, and a client may die when a write has left on only some of them.
So every worker with a kept piece is sent a count before the write and another after it.
"""

from __future__ import annotations

import weakref
from typing import TypeAlias

from afield._runtime.stream.entries import Entry, Instruction
from afield._runtime.stream.worker_stream import WorkerStream
from afield._spread.memory import Memory
from afield_core.failure import random_id
from afield_proto.v1 import stream_pb2 as pb

Queued: TypeAlias = list[tuple[WorkerStream, Entry]]


class Tally:
    """The count for one memory, which its kept views share. It changes under that memory's lock."""

    def __init__(self, memory_id: int = 0) -> None:
        self.id, self.count = memory_id or random_id(), 0
        self.streams: set[WorkerStream] = set()
        # Whether the workers have been sent a count, which must then reach all of them.
        self.has_risen = False
        # It is that of a mirror's copy, which a write to the source has outdated for good.
        self.is_outdated = False

    def rise(self, *, is_whole: bool) -> Queued:
        """To the next even count if it is whole, and else to the next odd one."""
        self.count = (self.count | 1) + 1 if is_whole else (self.count + 1) | 1
        self.has_risen = True
        news = Instruction((), envelope=pb.Envelope(kept_writes={self.id: self.count}))
        return [(stream, news) for stream in list(self.streams) if not stream.failure]


class Tallies:
    """A memory's `on_write`. Each tally lasts as long as a key that has it."""

    def __init__(self) -> None:
        # By when its source was last written, since a mirror then gets other pieces. Else by 0.
        self.own = weakref.WeakValueDictionary[int, Tally]()
        self.of_mirrors = weakref.WeakSet[Tally]()

    @classmethod
    def of(cls, memory: Memory) -> Tallies:
        if not isinstance(tallies := memory.on_write, cls):
            tallies = memory.on_write = cls()
        return tallies

    def __call__(self, write: Queued) -> Queued:
        before: Queued = []
        after: Queued = []
        for tally in self.of_mirrors:
            tally.is_outdated = True
            before += tally.rise(is_whole=False)
        # A write to one piece arrives whole or not at all.
        parts = sum(type(entry) is list for _, entry in write)
        for tally in self.own.values() if parts > 1 else ():
            if not tally.is_outdated:
                before += tally.rise(is_whole=False)
                after += tally.rise(is_whole=True)
        return before + write + after
