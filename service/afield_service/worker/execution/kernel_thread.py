"""Runs a long kernel on a thread of its own, so that the executor can leave it at a cancel."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from afield_core.errors import CancelledError, ContextLostError
from afield_core.failure import Failure, FailureError
from afield_service.worker.execution.failure_reporter import FailureReporter
from afield_service.worker.execution.run_state import RunState


class KernelThread:
    """A context's afield-kernel thread: one for each long kernel, and never two at once.

    Only afield-executor calls it. The two threads meet at an event, so there is no lock.
    """

    def __init__(self, state: RunState, reporter: FailureReporter) -> None:
        self._state, self._reporter, self._streams = state, reporter, state.streams
        self._finished: threading.Event | None = None

    @property
    def is_running(self) -> bool:
        """Between instructions, this means that a cancelled kernel is in its last step."""
        return self._finished is not None and not self._finished.is_set()

    def run(self, kernel: Callable[[], Any], result_ids: list[int]) -> Any:
        """Give what the kernel gives. A cancel raises at once, and leaves the thread to end."""
        self.wait(result_ids)
        finished, outcome = threading.Event(), []

        def work() -> None:
            try:
                with np.errstate(all="ignore"):
                    outcome.append(kernel())
            except Exception as error:
                outcome.append(FailureError(self._reporter.failure_of(error, "")))
            finally:
                finished.set()
                self._streams.wake()

        threading.Thread(target=work, name="afield-kernel", daemon=True).start()
        self._finished = finished
        self.wait(result_ids)
        if isinstance(outcome[0], FailureError):
            raise outcome.pop()
        return outcome.pop()

    def wait(self, result_ids: list[int]) -> None:
        """Return when no kernel runs. Raise if the work for these tensors is cancelled first."""
        if finished := self._finished:
            stop_reason = self._state.stop_reason
            with contextlib.suppress(ContextLostError):
                self._streams.wait(lambda: finished.is_set() or stop_reason(result_ids))
            if not finished.is_set():
                raise FailureError(Failure.of(stop_reason(result_ids) or CancelledError()))
            self._finished = None
