"""Tells the user something from inside their program, whose standard error may be closed."""

import contextlib
import sys


def say(line: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        print(f"afield: {line}", file=sys.stderr, flush=True)
