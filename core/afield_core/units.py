"""Parses sizes, durations and switches such as `4GiB`, `30s` and `on`, and formats sizes."""

import math
import re

_QUANTITY = re.compile(r"(inf|(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-zµ]*)")
_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in {"": 1000, "b": 1000, "i": 1024, "ib": 1024}.items()
}
_SECONDS = {
    name: factor
    for names, factor in {
        "us µs": 1e-6,
        "ms msec": 1e-3,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hour hours": 3600,
        "d day days": 86400,
    }.items()
    for name in names.split()
} | {"": 1}


def _parse(text: str | float, units: dict[str, float] | dict[str, int], expected: str) -> float:
    match = _QUANTITY.fullmatch(str(text).strip().lower())
    if not match or match[2] not in units:
        raise ValueError(f"{text!r} is not {expected}")
    return float(match[1]) * units[match[2]]


def parse_size(text: str | float) -> int:
    expected = "a positive size such as 4GiB, 500 MB or 1048576"
    size = _parse(text, _BYTES, expected)
    if not 1 <= size < math.inf:
        raise ValueError(f"{text!r} is not {expected}")
    return round(size)


def parse_duration(text: str | float, *, may_be_zero: bool = False) -> float:
    """Seconds."""
    expected = "a positive duration such as 500ms, 30s or 2m"
    if not ((seconds := _parse(text, _SECONDS, expected)) or may_be_zero):
        raise ValueError(f"{text!r} is not {expected}")
    return seconds


def format_size(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.4g} {unit}"


def parse_switch(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError(f"{text!r} is neither true nor false")
    return word in ("1", "true", "yes", "on")
