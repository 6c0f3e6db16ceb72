"""Constants and state for `py_function` that the client, the worker and its helpers share."""

import sys
from collections.abc import Callable

# How a call with undeclared results says what it returned, where that is no tuple of some length.
RETURNED_NONE = -1
RETURNED_ONE = -2
# An outline of plain values, and as many arrays as the number lies below this one.
RETURNED_OUTLINE = -3

# Set in the process that runs the user's Python.
is_cancelled: Callable[[], bool] | None = None


def python_version() -> str:
    """Bytecode means the same only within one minor version of one implementation."""
    return f"{sys.implementation.name} {sys.version_info[0]}.{sys.version_info[1]}"
