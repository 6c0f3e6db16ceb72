"""A progress bar for a long wait, on a terminal or in a notebook.

Drawing takes locks, which an interrupt could leave held. So a thread of its own draws, and the
waiting thread only sends it ticks.
"""

from __future__ import annotations

import _thread
import contextlib
import contextvars
import html
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from afield._runtime import ipython, open_contexts
from afield_proto.v1.stream_pb2 import Activity

if TYPE_CHECKING:
    from afield._runtime.stream.worker_stream import WorkerStream
    from afield._runtime.waiting import Request

# A shorter wait shows nothing, and asks the workers nothing.
PATIENCE_S = 1.0
_TICK_S = 0.2
_FIRST_ANSWER_S = 0.05
# An interrupt can keep the waiter from saying that it has gone.
_ABANDONED_S = 3.0
_ERASING_S = 0.5
_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{unit} [{elapsed}]"
_UNMEASURED = "{desc} [{elapsed}]"
_NO = ("0", "false", "no", "off")
# tqdm takes whatever it is not given from the TQDM_ variables, which are meant for the program's
# own bars. Here they could break the row, or keep it from being erased.
_ROW: dict[str, Any] = {
    **dict.fromkeys(["iterable", "desc", "total", "file", "position", "postfix", "colour"]),
    **dict.fromkeys(["ncols", "nrows", "lock_args"]),
    **dict.fromkeys(["disable", "leave", "gui", "write_bytes", "unit_scale"], False),
    **dict.fromkeys(["initial", "delay", "miniters", "mininterval", "smoothing"], 0),
    "bar_format": "{desc}",
    "dynamic_ncols": True,
}
_on_terminal: list[Any] = []
# For the latest run of a cell that had a bar: its display, and the seconds of its earlier waits.
_in_cell: dict[object, tuple[Any, float]] = {}


class _Progress(NamedTuple):
    """What the bar shows at one tick: a label, and how many ops or bytes are done."""

    label: str
    done: int = 0
    total: int = 0
    is_bytes: bool = False


class ProgressBar:
    """The bar of one wait, which is drawn only if the main thread is the one that waits.

    The waiting thread and the drawing thread, which has no name, talk through two C queues.
    """

    def __init__(self, requests: Sequence[Request], began_at: float) -> None:
        self._requests, self._began_at = requests, began_at
        self._ticks: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._erased: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._ops_before: dict[WorkerStream, int] = {}
        self._is_shown = False
        if screen := _screen():
            # A notebook knows by a context variable which cell the output belongs to. The call
            # fails once the interpreter is shutting down.
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(contextvars.copy_context().run, (self._draw, screen))
                self._is_shown = True

    def tick(self) -> float:
        """Gives the seconds until the next one is due."""
        self._ticks.put(True)
        return _TICK_S if self._is_shown else math.inf

    def close(self) -> None:
        """Waits for the bar to go, or it would erase what the program prints next."""
        if self._is_shown:
            self._ticks.put(False)
            with contextlib.suppress(queue.Empty):
                self._erased.get(timeout=_ERASING_S)

    def _draw(self, screen: _Screen) -> None:
        try:
            with contextlib.suppress(queue.Empty, OSError, ValueError), screen() as show:
                streams = self._streams()
                while self._ticks.get(timeout=_ABANDONED_S):
                    if progress := self._read(streams):
                        show(progress, time.perf_counter() - self._began_at)
        finally:
            self._erased.put(None)

    def _streams(self) -> list[WorkerStream]:
        """All of the context's, since the awaited worker may itself be waiting for another."""
        for context in list(open_contexts.opened):
            streams = context._session.workers.running
            if any(stream.is_pending(request) for stream in streams for request in self._requests):
                for stream in streams:
                    stream.activity = None
                return streams
        return []

    def _read(self, streams: list[WorkerStream]) -> _Progress | None:
        if all(request.is_done for request in self._requests):
            return None
        for stream in streams:
            for verb, (done, total) in stream.transfers().items():
                if total:
                    return _Progress(f"{verb} {stream.info.name}", done, total, is_bytes=True)
        for stream in streams:
            stream.ask_activity()
        if not self._ops_before:
            time.sleep(_FIRST_ANSWER_S)
        heard = {
            stream: told for stream in streams if (told := stream.activity) and not stream.failure
        }
        for stream, told in heard.items():
            self._ops_before.setdefault(stream, told.ops)
        return self._summarise(heard)

    def _summarise(self, heard: dict[WorkerStream, Activity]) -> _Progress:
        for stream, told in heard.items():
            if told.arriving_bytes:
                label = f"copying to {stream.info.name}"
                return _Progress(label, told.arrived_bytes, told.arriving_bytes, is_bytes=True)
        busy = [(stream, told) for stream, told in heard.items() if told.busy]
        if not busy:
            return _Progress("waiting for the cluster")
        # A worker that is receiving only waits for another, whose op is the one to show.
        stream, told = max(busy, key=lambda each: (each[1].op != "receive", each[1].running_s))
        label = f"{told.op or 'small ops'} on {stream.info.name}"
        if told.site:
            label += f" ({os.path.basename(told.site).partition(' in ')[0]})"
        before = sum(self._ops_before[stream] for stream in heard)
        total = sum(stream.counters.ops for stream in heard) - before
        done = sum(told.ops for told in heard.values()) - before
        # Nothing is known of how far one op has got.
        return _Progress(label, min(done, total), total) if total > 1 else _Progress(label)


_Show = Callable[[_Progress, float], None]
_Screen = Callable[[], contextlib.AbstractContextManager[_Show]]


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _screen() -> _Screen | None:
    is_off = _variable("AFIELD_PROGRESS") in _NO or _variable("TQDM_DISABLE") not in ("", *_NO)
    if is_off or threading.get_ident() != threading.main_thread().ident:
        return None
    if hasattr(ipython.shell(), "kernel"):
        return _notebook
    with contextlib.suppress(AttributeError, ValueError):
        return _terminal if sys.stderr.isatty() else None
    return None


def _line(progress: _Progress, elapsed_s: float, form: str, **style: Any) -> str:
    from tqdm import tqdm

    label = progress.label if progress.label.isprintable() else repr(progress.label)
    line: str = tqdm.format_meter(
        progress.done,
        progress.total,
        elapsed_s,
        prefix=f"afield: {label}",
        unit="iB" if progress.is_bytes and progress.total >= 1000 else " ops",
        unit_scale=progress.is_bytes,
        unit_divisor=1024,
        bar_format=form if progress.total else _UNMEASURED,
        **style,
    )
    return line


@contextlib.contextmanager
def _terminal() -> Iterator[_Show]:
    from tqdm import tqdm

    # It finds a free row below the program's own tqdm bars.
    row = tqdm(**_ROW)

    def show(progress: _Progress, elapsed_s: float) -> None:
        width = row.format_dict["ncols"]
        style = {"ncols": width if width and width > 0 else None, "ascii": bool(row.ascii)}
        row.set_description_str(_line(progress, elapsed_s, _FORMAT, **style))

    with row:
        _on_terminal.append(row)
        try:
            yield show
        finally:
            _on_terminal.remove(row)


@contextlib.contextmanager
def _notebook() -> Iterator[_Show]:
    """Plain HTML, since tqdm's own notebook bar needs ipywidgets.

    A notebook cannot remove one output, only clear all of a cell's. So a cell's waits share one
    display, which is left saying how long they took.
    """
    shell = ipython.shell()
    cell = shell.execution_count, getattr(shell, "parent_header", {}).get("msg_id")
    handle, before_s = _in_cell.get(cell, (None, 0.0))
    waited_s = 0.0

    def show(progress: _Progress, elapsed_s: float) -> None:
        nonlocal handle, waited_s
        text = _line(progress, elapsed_s, "{desc} {n_fmt}/{total_fmt}{unit} [{elapsed}]")
        amount = f' value="{progress.done}" max="{progress.total}"' if progress.total else ""
        markup = f"<progress{amount}></progress> {html.escape(text)}"
        data, waited_s = {"text/plain": text, "text/html": markup}, elapsed_s
        if handle:
            handle.update(data, raw=True)
        else:
            handle = sys.modules["IPython.display"].display(data, raw=True, display_id=True)

    try:
        yield show
    finally:
        if handle:
            _in_cell.clear()
            _in_cell[cell] = handle, (total_s := before_s + waited_s)
            handle.update({"text/plain": f"afield: waited {total_s:.0f} s"}, raw=True)


def erase_bar() -> None:
    """Erase the bar until its next tick, so that something else can be printed."""
    for row in _on_terminal.copy():
        row.clear(nolock=True)
