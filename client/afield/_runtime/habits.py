"""Names costly habits: a loop of reads, a large implicit download, and an array that is sent again.

Each thread keeps tallies of its own. They share only `_named`, by single dict operations.
"""

from __future__ import annotations

import functools
import math
import os
import sys
import threading
import warnings
import weakref
import zlib
from collections.abc import Hashable
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING, TypeVar

from afield._runtime import waiting
from afield_core.errors import PerformanceWarning
from afield_core.ops.layout import storage_of
from afield_core.spec import Array
from afield_core.units import format_size
from afield_proto.limits import MiB

if TYPE_CHECKING:
    from afield._runtime.stream.worker_stream import WorkerStream

# A line is judged each time that it has made many reads, or a few that took long in all.
_MANY_READS, _FEW_READS, _LONG_S = 2000, 20, 1.0
# What a few small ops add to a round trip.
_SMALL_OPS_S = 0.0001
_LARGE_DOWNLOAD_BYTES = 16 * MiB
_LARGE_GATHER_BYTES = 64 * MiB
WATCHED_UPLOAD_BYTES = 2 * MiB
_RESENT_BYTES = 32 * MiB
_MOST_LINES, _MOST_ARRAYS = 256, 4096

_T = TypeVar("_T")
_named: dict[Hashable, object] = {}


class _Line:
    """What one line has cost in one thread."""

    def __init__(self) -> None:
        # The reads since it was last judged, and the time and the thread's count before them.
        self.waits_s: list[float] = []
        self.waited_s, self.began = 0.0, (0.0, 0)
        self.round_trip_s = math.inf
        self.resent = self.resent_bytes = 0
        self.check_at_bytes = _RESENT_BYTES


class _Upload:
    """The uploads from one line of what looks like one array."""

    times = 0
    # Once it is suspected: the count at which to look again, its memory's owner, and its checksum.
    suspicion: tuple[int, weakref.ref[Array], int] | None = None


class _Tallies(threading.local):
    """One thread's counts."""

    def __init__(self) -> None:
        self.reads = 0
        self.lines: dict[Hashable, _Line] = {}
        self.uploads: dict[Hashable, _Upload] = {}


_tallies = _Tallies()


def note_read(stream: WorkerStream, waited_s: float) -> None:
    _tallies.reads = reads = _tallies.reads + 1
    # Finding the line would slow a quick read by some percent, so one stands for several. A prime
    # number of them keeps out of step with a loop that reads on several lines.
    weight = 47 if waited_s < 0.0007 else 7 if waited_s < 0.004 else 1
    if reads % weight:
        return
    user, called = _users_frame()
    if called.f_code.co_name in ("numpy", "wait"):
        return
    key = user.f_code.co_filename, user.f_lineno, id(stream)
    line = _entry(_tallies.lines, key, _Line, _MOST_LINES)
    waits_s = line.waits_s
    if not waits_s:
        line.began, line.waited_s = (perf_counter(), reads), 0.0
    waits_s += [waited_s] * weight
    count = len(waits_s)
    line.waited_s += waited_s * weight
    if count < _MANY_READS and (count < _FEW_READS or line.waited_s < _LONG_S):
        return
    line.waits_s = []
    usual_s, (began_at, reads_before) = sorted(waits_s)[count // 2], line.began
    # The other lines of a loop count too, each read for no more than this line's.
    is_most = 2 * usual_s * (reads - reads_before) > perf_counter() - began_at
    if is_most and _key("reads", user) not in _named and _is_round_trip(usual_s, line, stream):
        _name(
            "reads",
            user,
            f"this line has waited for about {count:,} reads, {line.waited_s:.2f} s in all, and "
            "mostly for the round trip to the worker. Work on whole tensors, read once with "
            ".numpy() before the loop, or test a condition only every so many steps.",
        )


def _is_round_trip(wait_s: float, line: _Line, stream: WorkerStream) -> bool:
    """Time alone cannot tell a far worker from a busy one. An inquiry passes the queued work."""
    least_s = (wait_s - _SMALL_OPS_S) / 2
    for _ in range(3):
        if least_s > 0 and line.round_trip_s >= least_s:
            began_at = perf_counter()
            waiting.block((stream.ask_activity(),), (), 2 * wait_s + 0.1)
            line.round_trip_s = min(line.round_trip_s, perf_counter() - began_at)
    return line.round_trip_s >= least_s


def note_download(what: str, nbytes: int) -> None:
    if nbytes >= _LARGE_DOWNLOAD_BYTES:
        _name(
            "download",
            _users_frame()[0],
            f"{what} downloads a tensor of {format_size(nbytes)}. Use afield's own function, "
            "which runs on the worker, or call .numpy() once if the download is meant.",
        )


def note_gather(what: str, nbytes: int) -> None:
    if nbytes > _LARGE_GATHER_BYTES:
        _name(
            "gather",
            _users_frame()[0],
            f"{what} gathers {format_size(nbytes)} of spread tensors on one worker, since it "
            "cannot run on their pieces. If that is meant, move them there with .to_device().",
        )


def note_upload(array: Array, site: str, device: object) -> None:
    """It goes by the site, since a copy has just left the caches too cold to walk the stack."""
    owner = storage_of(array)
    # A few elements tell most arrays apart, and most refills of a buffer.
    sample = array.flat[:: array.size // 3 | 1].tobytes()
    key = site, id(device), id(owner), array.nbytes, sample
    upload = _entry(_tallies.uploads, key, _Upload, _MOST_ARRAYS)
    upload.times += 1
    if upload.times == 1:
        return
    line = _entry(_tallies.lines, site, _Line, _MOST_LINES)
    line.resent += 1
    line.resent_bytes += array.nbytes
    if not upload.suspicion and line.resent_bytes >= line.check_at_bytes:
        # A checksum costs as much as an upload, so they get ever rarer. The reference comes this
        # late since NumPy will not resize an array that has one.
        line.check_at_bytes = 4 * line.resent_bytes
        if _key("upload", _users_frame()[0]) not in _named:
            upload.suspicion = 2 * upload.times - 1, weakref.ref(owner), _checksum(array)
    elif upload.suspicion and upload.times >= upload.suspicion[0]:
        (_, suspect, checksum), upload.suspicion = upload.suspicion, None
        if suspect() is owner and checksum == _checksum(array):
            _name(
                "upload",
                _users_frame()[0],
                f"this line has uploaded the same NumPy array of shape {array.shape} "
                f"{upload.times} times, and sent {format_size(line.resent_bytes)} in "
                f"{line.resent} repeated uploads. Convert each such array once, before the loop: "
                "w = afield.asarray(w).",
            )


def _checksum(array: Array) -> int:
    """It covers the address too, since two slices of one array may be equal."""
    return zlib.crc32(array.ravel("K").data) + (array.ctypes.data << 32)


def _entry(table: dict[Hashable, _T], key: Hashable, make: type[_T], most: int) -> _T:
    if (entry := table.get(key)) is None:
        if len(table) >= most:
            table.clear()
        entry = table[key] = make()
    return entry


@functools.lru_cache(1024)
def _is_library(file: str) -> bool:
    """Whether a module is an installed package's or Python's own."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return is_installed or file.startswith(os.path.dirname(os.__file__) + os.sep)


def _is_own(frame: FrameType) -> bool:
    return f"{frame.f_globals.get('__package__')}.".startswith(("afield.", "afield_core."))


def _users_frame() -> tuple[FrameType, FrameType]:
    """The user's frame, or else afield's caller, and the frame by which afield was entered."""
    called = sys._getframe(2)
    while (caller := called.f_back) and _is_own(caller):
        called = caller
    frame = caller
    while frame and (_is_library(frame.f_globals.get("__file__") or "") or _is_own(frame)):
        frame = frame.f_back
    return frame or caller or called, called


def _key(habit: str, user: FrameType) -> Hashable:
    return habit, user.f_code.co_filename, user.f_lineno


def _name(habit: str, user: FrameType, message: str) -> None:
    mine = object()
    if len(_named) < _MOST_ARRAYS and _named.setdefault(_key(habit, user), mine) is mine:
        file, module = user.f_code.co_filename, str(user.f_globals.get("__name__"))
        warnings.warn_explicit(message, PerformanceWarning, file, user.f_lineno or 0, module)
