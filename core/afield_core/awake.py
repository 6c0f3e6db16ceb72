"""A clock that stands still while the process is suspended, for deadlines on other processes.

The system's monotonic clock runs on through SIGSTOP, a debugger's pause and, on some systems, a
closed lid. A process that could not listen for that long must not blame the silence on its peer.
"""

import os
import time

from afield_core import alarms

_TICK_S = 0.25
_LONGEST_STEP_S = 2 * _TICK_S


class _AwakeClock:
    """Counts monotonic time in short ticks, so that a suspension adds at most half a second.

    Any thread reads it, and the `afield-alarms` thread ticks it. It needs no lock, since its state
    is one tuple that is replaced whole.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # The monotonic time of the last tick, and this clock's time then.
        self._last: tuple[float, float] | None = None

    def now(self) -> float:
        if self._last is None:
            self._tick()
        return self._reading()[1]

    def _reading(self) -> tuple[float, float]:
        last, monotonic = self._last, time.monotonic()
        ticked_at, counted = last or (monotonic, monotonic)
        return monotonic, counted + min(monotonic - ticked_at, _LONGEST_STEP_S)

    def _tick(self) -> None:
        # The alarm comes first, since a clock that Ctrl-C had left without one would stop.
        alarms.call_at(time.monotonic() + _TICK_S, self._tick)
        self._last = self._reading()


_clock = _AwakeClock()
now = _clock.now
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_clock.reset)
