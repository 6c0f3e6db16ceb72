"""The contexts that are open in this process, and which of them is the default one."""

from __future__ import annotations

import threading
from contextvars import ContextVar
from typing import TYPE_CHECKING

from afield_core.errors import NoContextError

if TYPE_CHECKING:
    from afield._connect.context import Context

opened: list[Context] = []
_chosen: ContextVar[tuple[Context, ...]] = ContextVar("afield_contexts", default=())
_chosen_by_main: list[Context] = []


def choose(context: Context) -> None:
    """Make it the default of this thread or task, until it is closed or another is chosen."""
    _chosen.set((*filter(opened.__contains__, _chosen.get()), context))
    if threading.current_thread() is threading.main_thread():
        _chosen_by_main[:] = (*filter(opened.__contains__, _chosen_by_main), context)


def in_force() -> Context | None:
    """A thread that has chosen none follows the main thread, or else takes the newest."""
    for choices in (_chosen.get(), _chosen_by_main, opened):
        for context in reversed(choices):
            if context in opened:
                return context
    return None


def default_context() -> Context:
    if context := in_force():
        return context
    raise NoContextError(
        'no context is open. Call af.connect() for a private cluster, or af.connect("HOST:PORT").'
    )
