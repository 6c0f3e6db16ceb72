"""The daemons' logs, as plain lines or as JSON."""

import datetime
import json
import logging
import os
import textwrap
from typing import Any

from afield_service.config.options import Option, one_of

_LEVEL = one_of("LEVEL", "debug", "info", "warning", "error")
_FORMAT = Option(
    "--log-format", one_of("FORMAT", "plain", "json"), "plain", "plain, or json for programs."
)
OPTIONS = {
    "log_level": Option("--log-level", _LEVEL, "info", "The least to log."),
    "log_format": _FORMAT,
}


class ContextLog(logging.LoggerAdapter[logging.Logger]):
    """Logs about one context. Its ID starts each message, and is a field of its own in JSON."""

    def __init__(self, logger: logging.Logger, context_id: int) -> None:
        super().__init__(logger)
        self._id = f"{context_id:016x}"

    def process(self, msg: str, kwargs: Any) -> tuple[str, Any]:
        return f"context {self._id}: {msg}", kwargs | {"extra": {"context": self._id}}


class _PlainFormatter(logging.Formatter):
    """Formats a record as text, escaped so that no user can forge a line or steer the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        lines = [f"{self.formatTime(record)} {record.levelname} {record.getMessage()}"]
        if record.exc_info:
            lines += textwrap.indent(self.formatException(record.exc_info), "  ").split("\n")
        return "\n".join(
            "".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines
        )


class _JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        fields = {
            "time": moment.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if context := getattr(record, "context", None):
            fields["context"] = context
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields)


def configure(level: str, log_format: str | None = None) -> None:
    """Processes that this one starts inherit the format, and so give none."""
    if log_format:
        os.environ[_FORMAT.variable] = log_format
    is_json = os.environ.get(_FORMAT.variable, "").strip().lower() == "json"
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if is_json else _PlainFormatter())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("afield").setLevel(level.upper())
