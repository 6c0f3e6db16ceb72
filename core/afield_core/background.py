"""Keeps a background loop going after an exception, which no caller is there to catch."""

import logging

_log = logging.getLogger("afield")


class ErrorGuard:
    """Goes round one turn of a loop. It logs what the turn raises, but not a repeat."""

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
