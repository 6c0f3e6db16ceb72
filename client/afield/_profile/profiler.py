"""Gathers a profile: the client's own waits, and the workers' timelines."""

import itertools
import math
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

from afield._dispatch.call_site import is_own_package, site_of
from afield._runtime import waiting
from afield._runtime.session import Session
from afield._runtime.stream.entries import Instruction
from afield._runtime.stream.worker_stream import WorkerStream
from afield_proto.v1 import stream_pb2 as pb

_MOST_NOTES = 200_000
_CLOCK_READINGS = 5


class Wait(NamedTuple):
    """One stretch of time for which a user's thread waited for workers."""

    # Threads may share a name, and the system uses an ident again, so each gets a number.
    thread: tuple[int, str]
    # The function of afield's that the program called, and from where.
    call: str
    site: str
    start_ns: float
    end_ns: float


@dataclass
class Track:
    """One worker's timeline, and the offset of its clock from the client's."""

    spans: list[pb.Span] = field(default_factory=list)
    dropped: int = 0
    is_complete: bool = False
    # What can be added to its clock to give ours lies between these.
    least_offset_ns: float = -math.inf
    most_offset_ns: float = math.inf

    @property
    def offset_ns(self) -> float:
        """0 wherever that is possible, which is exact for a worker on this host."""
        least, most = self.least_offset_ns, self.most_offset_ns
        return 0 if least <= 0 <= most else (least + most) / 2


class Profiler:
    """Collects the waits and timelines of one `af.profile` block.

    Each of the user's threads notes its own waits and transfers, by single list and dict operations
    and with no lock. The thread that leaves the block fetches the timelines.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self.start_ns = time.perf_counter_ns()
        self.tracks: dict[WorkerStream, Track] = {}
        self.waits: list[Wait] = []
        # The issuing lines of transfers and reads, by id: their instructions carry none.
        self.sites: dict[int, str] = {}
        self._dropped_waits = 0
        self._this_thread, self._thread_numbers = threading.local(), itertools.count()

    def start(self) -> None:
        self.session.profiler = self
        waiting.observers.append(self._note_wait)
        for stream in self.session.workers.running:
            self.add_stream(stream)

    def add_stream(self, stream: WorkerStream) -> None:
        self.tracks.setdefault(stream, Track())
        stream.put(Instruction((pb.RECORD, 1)))

    def note_transfer(self, transfer_id: int) -> None:
        if len(self.sites) < _MOST_NOTES:
            self.sites[transfer_id] = _origin()[1]

    def stop(self) -> None:
        self.session.profiler = None
        for stream in list(self.tracks):
            stream.put(Instruction((pb.RECORD, 0)))
        if self._note_wait in waiting.observers:
            waiting.observers.remove(self._note_wait)

    def collect(self, timeout_s: float | None) -> None:
        """No cancel ends this wait: it stops the work, whose timeline is then wanted the more."""
        try:
            syncs = {stream: stream.ask(pb.SYNC) for stream in list(self.tracks)}
            waiting.block(list(syncs.values()), (), timeout_s)
            for stream, sync in syncs.items():
                if sync.is_done:
                    _fetch(stream, self.tracks[stream], timeout_s)
        except KeyboardInterrupt:
            self.session.interrupts.interrupt()
            raise

    def gaps(self) -> list[str]:
        gaps = [f"the client's last {self._dropped_waits:,} waits"] if self._dropped_waits else []
        for stream, track in self.tracks.items():
            if not track.is_complete:
                why = "its tensors were gone" if stream.failure else "it was still at work"
                gaps.append(f"the timeline of {stream.info.name}: {why} when the block ended")
            elif track.dropped:
                gaps.append(
                    f"the last {track.dropped:,} spans of {stream.info.name}, which keeps "
                    f"{len(track.spans):,}. Profile a shorter stretch"
                )
        return gaps

    def _note_wait(self, requests: Sequence[waiting.Request], began_at: float) -> None:
        end_ns = time.perf_counter_ns()
        if len(self.waits) >= _MOST_NOTES:
            self._dropped_waits += 1
            return
        call, site = _origin()
        number = vars(self._this_thread).setdefault("number", next(self._thread_numbers))
        thread = number, threading.current_thread().name
        self.waits.append(Wait(thread, call, site, began_at * 1e9, end_ns))
        self.sites.update((request.id, site) for request in requests)


def _fetch(stream: WorkerStream, track: Track, timeout_s: float | None) -> None:
    """Each answer also bounds the offset: it was made after the question, and before now."""
    empty_pages = 0
    while empty_pages < _CLOCK_READINGS:
        asked_ns = time.perf_counter_ns()
        request = stream.ask(pb.COLLECT)
        waiting.block([request], (), timeout_s)
        if not isinstance(page := request.outcome, pb.Timeline):
            return
        track.most_offset_ns = min(track.most_offset_ns, time.perf_counter_ns() - page.clock_ns)
        track.least_offset_ns = max(track.least_offset_ns, asked_ns - page.clock_ns)
        track.spans += page.spans
        track.dropped = page.dropped
        empty_pages += not page.spans
    track.is_complete = True


def _origin() -> tuple[str, str]:
    """The outermost function of afield's on this stack, and the line that called it."""
    inner: FrameType = sys._getframe()
    while (outer := inner.f_back) and is_own_package[outer.f_globals.get("__package__")]:
        inner = outer
    return inner.f_code.co_name, site_of(outer or inner)
