"""Closes the contexts that are still open when the process ends."""

import atexit
import contextlib
import functools
import os
import sys
import threading
import traceback
from typing import Any

from afield._runtime import open_contexts

# Below those of multiprocessing's own finalizers, which flush its queues.
_LAST_PRIORITY = -1000


class _FailingAtExit:
    """An output file whose last flush fails, which makes Python exit with status 120.

    An exit handler has no other way to set the status but `os._exit`, which would skip the other
    handlers and lose what the program's open files have buffered.
    """

    def __init__(self, stream: Any) -> None:
        self._stream, self._is_finalizing = stream, sys.is_finalizing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._stream.flush()
        if self._is_finalizing():
            raise OSError("an op failed, and nothing read its result")


def close_all(uncaught: BaseException | None) -> bool:
    """False if a failure that nobody had seen was printed."""
    errors = []
    for context in reversed(open_contexts.opened.copy()):
        try:
            context._close(uncaught)
        except (Exception, KeyboardInterrupt) as error:
            errors.append(error)
            uncaught = error if isinstance(error, KeyboardInterrupt) else uncaught
    for each in errors:
        traceback.print_exception(each.with_traceback(None), chain=False)
    return not errors


@atexit.register
def _at_exit() -> None:
    # At a prompt or in a notebook, the last exception has not ended the program.
    is_interactive = hasattr(sys, "ps1")
    uncaught = None if is_interactive else getattr(sys, "last_value", None)
    if not close_all(uncaught) and not is_interactive and sys.stderr:
        sys.stderr = _FailingAtExit(sys.stderr)


def _at_end_of_child(uncaught: BaseException | None) -> None:
    own = (threading.current_thread(), threading.main_thread())
    if others := [x for x in threading.enumerate() if not x.daemon and x not in own]:
        if threading.current_thread() is threading.main_thread():
            # They may still use the context, and some end only once the main thread has.
            threading.Thread(target=_at_end_of_child, args=(uncaught,)).start()
            return
        for other in others:
            other.join()
    if not close_all(uncaught):
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(1)


@functools.cache
def watch_for_end_of(pid: int) -> None:
    """A child that multiprocessing has forked runs no exit handlers, but its own finalizers."""
    if (multiprocessing := sys.modules.get("multiprocessing")) and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        Finalize(None, lambda: _at_end_of_child(sys.exception()), exitpriority=_LAST_PRIORITY)


def is_pool_worker() -> bool:
    """Leaving `with multiprocessing.Pool()` kills its workers, which then run nothing more."""
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and "PoolWorker" in multiprocessing.current_process().name
