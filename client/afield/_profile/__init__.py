"""`profile`: a timeline of a context's work, in a file that Perfetto opens."""

import contextlib
import os
import warnings
from collections.abc import Iterator

from afield._profile import trace_events
from afield._profile.profiler import Profiler
from afield._runtime import open_contexts

# How long a block that has raised waits for its queued work, to get its timeline.
_AFTER_AN_ERROR_S = 2.0


@contextlib.contextmanager
def profile(path: str | os.PathLike[str]) -> Iterator[None]:
    """Record the default context's kernels, transfers and waits, each with its issuing line.

    Leaving the block waits for the queued work, and writes Trace Event JSON to `path`. Small ops
    run several times slower meanwhile.
    """
    session = open_contexts.default_context()._session
    session.require_open()
    if session.profiler:
        raise RuntimeError("this context is being profiled already. Profiles do not nest.")
    # A bad path fails before the work, and an older profile lasts until there is a new one.
    with open(os.path.expanduser(path), "a", encoding="utf-8") as file:
        profiler, patience_s = Profiler(session), None
        try:
            profiler.start()
            yield
        except BaseException:
            patience_s = _AFTER_AN_ERROR_S
            raise
        finally:
            try:
                profiler.stop()
                profiler.collect(patience_s)
            finally:
                if file.seekable() and file.tell():
                    file.truncate(0)
                trace_events.write(profiler, file)
                if gaps := profiler.gaps():
                    message = f"the profile {path} lacks {'; '.join(gaps)}"
                    warnings.warn(message, RuntimeWarning, stacklevel=3)
