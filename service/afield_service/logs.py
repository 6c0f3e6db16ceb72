"""The daemons' logs."""

import logging

from afield_service.settings import Form, Option

_LEVELS = ("debug", "info", "warning", "error")


def _parse_level(text: str) -> str:
    if text.strip().lower() not in _LEVELS:
        raise ValueError(f"{text!r} is not one of {', '.join(_LEVELS)}")
    return text.strip().lower()


OPTIONS = [
    ("log_level", Option("--log-level", Form("LEVEL", _parse_level), "info", "The least to log."))
]


def configure(level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("afield").setLevel(level.upper())
