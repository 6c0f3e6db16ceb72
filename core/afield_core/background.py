"""Keeps a background loop going after an exception, which no caller is there to catch."""

import logging

_log = logging.getLogger("afield")


class ErrorGuard:
    """A `with` block for one turn of a background loop, which logs an exception and goes on.

    An exception that repeats the last one is not logged again.
    """

    def __init__(self, job: str) -> None:
        self._job, self._last = job, ""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        if self._last != (told := repr(error)):
            self._last = told
            _log.error("afield failed to %s, and goes on", self._job, exc_info=error)
        return True
