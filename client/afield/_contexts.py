"""The contexts that are open in this process. The newest is the default one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from afield_core.errors import NoContextError

if TYPE_CHECKING:
    from afield._context import Context

opened: list[Context] = []


def newest() -> Context | None:
    return next(reversed(opened), None)


def default_context() -> Context:
    if context := newest():
        return context
    raise NoContextError(
        'no context is open. Call af.connect() for a private cluster, or af.connect("HOST:PORT").'
    )
