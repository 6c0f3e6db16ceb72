"""The daemons' logs, as plain lines or as JSON.

A message about a context starts with "context %016x", which is how JSON logs learn the ID.
"""

import datetime
import json
import logging
import os
import textwrap

from afield_service.config.options import Option, one_of

_ABOUT_A_CONTEXT = "context %016x"
_LEVEL = one_of("LEVEL", "debug", "info", "warning", "error")
_FORMAT = Option(
    "--log-format", one_of("FORMAT", "plain", "json"), "plain", "plain, or json for programs."
)
OPTIONS = [
    ("log_level", Option("--log-level", _LEVEL, "info", "The least to log.")),
    ("log_format", _FORMAT),
]


class _Plain(logging.Formatter):
    """Users' text can neither forge a record nor steer the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        lines = [f"{self.formatTime(record)} {record.levelname} {record.getMessage()}"]
        if record.exc_info:
            lines += textwrap.indent(self.formatException(record.exc_info), "  ").split("\n")
        return "\n".join(
            "".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines
        )


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        fields = {
            "time": moment.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if str(record.msg).startswith(_ABOUT_A_CONTEXT) and isinstance(record.args, tuple):
            fields["context"] = f"{record.args[0]:016x}"
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields)


def configure(level: str, form: str | None = None) -> None:
    """Processes that this one starts inherit the form, and so give none."""
    if form:
        os.environ[_FORMAT.variable] = form
    is_json = os.environ.get(_FORMAT.variable, "").strip().lower() == "json"
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if is_json else _Plain())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("afield").setLevel(level.upper())
