"""Congestion control for a stream, by the rate at which its frames are acknowledged.

A relay may take all that it is given, so neither TCP nor HTTP/2 holds a sender back. Whatever is in
flight is what a cancel, a ping and the next op may have to wait behind.
"""

import math
from collections import deque

from afield_proto import limits

# Several streams may start at once on one line. This is a quarter of a second at 256 kbit/s.
_FIRST_WINDOW_BYTES = 8 * 1024
_LEAST_WINDOW_BYTES = 2 * 1024
_FRAMES_IN_A_WINDOW = 4
FIRST_FRAME_BYTES = _FIRST_WINDOW_BYTES // _FRAMES_IN_A_WINDOW
_MOST_UNTIMED_BYTES = 4 * limits.MiB
# A window holds a round trip of data, and a queue of so long. With a shorter one, an end that is
# slow to get the GIL for each frame would be taken for a slow line, and get ever smaller frames.
_QUEUE_S = 0.6
# A longer one is other streams' queue, which this one must not add to.
_LONGEST_TRIP_S = 0.6
# A limiter lets a first burst through at once, so each byte that arrives earns only so many more.
_GROWTH = 4
# How long a measured rate is trusted.
_TRUSTED_S = 10.0


class CongestionWindow:
    """How many bytes a stream may have in flight, and how large its next frame may be.

    It times a few frames of each window. It does no I/O and has no lock: its Link passes in each
    frame, each acknowledgement and the time.
    """

    def __init__(self, *, is_after_break: bool = False) -> None:
        """A full line may be what broke the last connection, whose frames are still queued."""
        self.flight_bytes = 0
        # How long the last timed frame took to be acknowledged.
        self.delay_s = 0.0
        self._resize(_LEAST_WINDOW_BYTES if is_after_break else _FIRST_WINDOW_BYTES)
        # For each frame in flight: its size, when it left, and for one that is timed, the bytes
        # since the last such frame, all that were in flight, and when the first of those left.
        self._frames: deque[tuple[int, float, tuple[int, int, float] | None]] = deque()
        self._timed = self._untimed_bytes = 0
        self._round_trip_s, self._trusted_until = _LONGEST_TRIP_S, math.inf

    def allowance(self, now: float) -> int:
        """The size of the next frame's body, or 0 if an acknowledgement must come first."""
        if now >= self._trusted_until:
            self._trusted_until = math.inf
            self._resize(min(self._window_bytes, _FIRST_WINDOW_BYTES))
        return 0 if self._timed and self.flight_bytes >= self._window_bytes else self._frame_bytes

    def note_sent(self, nbytes: int, now: float) -> bool:
        """True if the frame is timed, and so must be acknowledged at once."""
        self.flight_bytes += nbytes
        self._untimed_bytes += nbytes
        if self._untimed_bytes < self._time_after_bytes:
            self._frames.append((nbytes, now, None))
            return False
        began_at = self._frames[0][1] if self._frames else now
        self._frames.append((nbytes, now, (self._untimed_bytes, self.flight_bytes, began_at)))
        self._timed, self._untimed_bytes, self._trusted_until = self._timed + 1, 0, now + _TRUSTED_S
        return True

    def note_acknowledged(self, now: float) -> None:
        """The oldest frame has arrived."""
        nbytes, sent_at, timing = self._frames.popleft()
        self.flight_bytes -= nbytes
        if self._untimed_bytes > self.flight_bytes:
            self._untimed_bytes = self.flight_bytes
        if timing:
            self._timed -= 1
            earned_bytes, flight_bytes, began_at = timing
            took_s = self.delay_s = max(now - sent_at, 1e-6)
            # Bytes that trickled out are no sign of a fast line, however soon the last one arrives.
            self._adjust(flight_bytes / max(took_s, sent_at - began_at), took_s, earned_bytes)

    def _adjust(self, rate: float, took_s: float, earned_bytes: int) -> None:
        self._round_trip_s = min(self._round_trip_s, took_s)
        goal_s = self._round_trip_s + _QUEUE_S
        window, fitting = self._window_bytes, round(rate * goal_s)
        if took_s > goal_s:
            self._resize(min(window, fitting))
        elif fitting > window:
            self._resize(min(fitting, window + _GROWTH * earned_bytes))

    def _resize(self, nbytes: int) -> None:
        self._window_bytes = min(max(nbytes, _LEAST_WINDOW_BYTES), limits.UNACKNOWLEDGED_BYTES)
        self._time_after_bytes = min(self._window_bytes // _FRAMES_IN_A_WINDOW, _MOST_UNTIMED_BYTES)
        self._frame_bytes = min(self._time_after_bytes, limits.FRAME_BYTES)


class OpenWindow:
    """Takes a CongestionWindow's place on a local socket, whose own buffer holds a sender back."""

    flight_bytes, delay_s = 0, 0.0

    def allowance(self, now: float) -> int:
        return limits.FRAME_BYTES

    def note_sent(self, nbytes: int, now: float) -> bool:
        return False

    def note_acknowledged(self, now: float) -> None:
        pass
