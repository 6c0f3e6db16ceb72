"""Writes a profile in the Trace Event format: a process for the client and for each worker."""

import json
from collections.abc import Iterator
from typing import Any, TextIO

from afield._profile.profiler import Profiler
from afield._runtime.stream.worker_stream import WorkerStream
from afield_proto.v1.stream_pb2 import Span

_Event = dict[str, Any]
# Workers on different hosts may have the same process ID, so the file numbers them itself. Perfetto
# takes a thread's number to be unique among all processes.
_CLIENT = 1
_FIRST_CLIENT_THREAD = 100_000


def write(profiler: Profiler, file: TextIO) -> None:
    about = {"context": profiler.session.name, "lacks": profiler.gaps()}
    file.write(f'{{"displayTimeUnit": "ns", "otherData": {json.dumps(about)}, "traceEvents": [\n')
    for index, event in enumerate(_Events(profiler)):
        file.write((",\n" if index else "") + json.dumps(event))
    file.write("\n]}\n")


class _Events:
    """The Trace Event records of one profile, to be iterated."""

    def __init__(self, profiler: Profiler) -> None:
        self._profiler = profiler
        self._names = {
            stream.info.incarnation: stream.info.name for stream in profiler.session.workers.streams
        }
        self._names[0] = "client"
        # When each copy between workers began to leave, and from which process.
        self._sends: dict[int, tuple[float, int]] = {}
        self._pids = {stream: pid for pid, stream in enumerate(profiler.tracks, _CLIENT + 1)}
        for stream, track in profiler.tracks.items():
            for span in track.spans:
                if span.kind == Span.SEND and span.peer:
                    self._sends[span.transfer] = span.start_ns + track.offset_ns, self._pids[stream]

    def __iter__(self) -> Iterator[_Event]:
        yield from self._client()
        for stream in self._pids:
            yield from self._worker(stream)

    def _client(self) -> Iterator[_Event]:
        yield _name("process", _CLIENT, _CLIENT, "client")
        threads: dict[tuple[int, str], int] = {}
        for wait in self._profiler.waits:
            if wait.thread not in threads:
                threads[wait.thread] = _FIRST_CLIENT_THREAD + len(threads)
                yield _name("thread", _CLIENT, threads[wait.thread], wait.thread[1])
            event = self._slice("wait", f"wait in {wait.call}", wait.start_ns, wait.end_ns, _CLIENT)
            yield event | {"tid": threads[wait.thread], "args": _issued_at(wait.site)}

    def _worker(self, stream: WorkerStream) -> Iterator[_Event]:
        track, pid = self._profiler.tracks[stream], self._pids[stream]
        yield _name("process", pid, pid, stream.info.name)
        yield _name("thread", pid, pid, f"context {self._profiler.session.name}")
        idle_since: float | None = None
        for span in track.spans:
            start, end = span.start_ns + track.offset_ns, span.end_ns + track.offset_ns
            args = _issued_at(span.site or self._profiler.sites.get(span.transfer, ""))
            if span.kind == Span.IDLE:
                # It is shown with the line that the worker turns out to have waited for.
                idle_since = start if idle_since is None else idle_since
                continue
            if idle_since is not None:
                yield self._slice("wait", "wait for client", idle_since, start, pid, args)
                idle_since = None
            details = args | {"bytes": span.bytes}
            if span.failure:
                details["failure"] = span.failure
            if span.kind == Span.KERNEL:
                name, fused = span.op, span.fused.splitlines()
                if fused:
                    name, details["fused"] = f"{len(fused)} fused ops", fused
                yield self._slice("kernel", name, start, end, pid, details)
            else:
                yield from self._transfer(span, start, end, pid, details)

    def _transfer(
        self, span: Span, start: float, end: float, pid: int, args: _Event
    ) -> Iterator[_Event]:
        peer = self._names.get(span.peer, "a lost worker")
        name = f"send to {peer}" if span.kind == Span.SEND else f"receive from {peer}"
        if span.kind == Span.SEND or span.transfer not in self._sends:
            yield self._slice("transfer", name, start, end, pid, args)
            return
        sent_at, sender = self._sends[span.transfer]
        if start < sent_at < end:
            yield self._slice("wait", f"wait for {peer}", start, sent_at, pid, args)
            start = sent_at
        yield self._slice("transfer", name, start, end, pid, args)
        # An arrow joins the slices that hold these two moments.
        arrow = {"cat": "transfer", "name": "copy", "id": span.transfer}
        if sent_at < (middle := (start + end) / 2):
            yield arrow | {"ph": "s", "ts": self._us(sent_at + 1), "pid": sender, "tid": sender}
            yield arrow | {"ph": "f", "bp": "e", "ts": self._us(middle), "pid": pid, "tid": pid}

    def _slice(
        self, kind: str, name: str, start: float, end: float, pid: int, args: _Event | None = None
    ) -> _Event:
        began = self._us(start)
        where = {"pid": pid, "tid": pid, "ts": began, "dur": round(self._us(end) - began, 3)}
        return {"ph": "X", "cat": kind, "name": name, **where, "args": args or {}}

    def _us(self, clock_ns: float) -> float:
        return max(0, round(clock_ns) - self._profiler.start_ns) / 1000


def _name(what: str, pid: int, tid: int, name: str) -> _Event:
    return {"ph": "M", "name": f"{what}_name", "pid": pid, "tid": tid, "args": {"name": name}}


def _issued_at(site: str) -> _Event:
    return {"site": site} if site else {}
