"""`CancellationManager`, the user's handle on a group of ops that can be cancelled together."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from afield._runtime import ambient_state, open_contexts, waiting
from afield._runtime.cancel_scope import CancelScope
from afield_core.cancellation import Callback
from afield_core.errors import CancelledError

if TYPE_CHECKING:
    from afield._connect.context import Context


class CancellationManager:
    """Owns the ops that are issued inside `with manager:`, and can stop them.

    `timeout` counts from now, in seconds or as text such as "500ms". `parent` is by default the
    manager in force; a context as the parent escapes it. With `fail_fast`, the first op that
    fails cancels the rest. Any thread may use or cancel it, with no lock of its own.
    """

    def __init__(
        self,
        timeout: float | str | None = None,
        parent: CancellationManager | Context | None = None,
        fail_fast: bool = False,
    ) -> None:
        # The scope outlives this object for as long as it has ops queued, or a child.
        self._scope = CancelScope(_scope_of(parent), waiting.checked_timeout(timeout), fail_fast)

    def __enter__(self) -> Self:
        ambient = ambient_state.current.get()
        self._scope.enter_block()
        ambient_state.change(scope=self._scope, outer_scopes=(*ambient.outer_scopes, ambient.scope))
        return self

    def __exit__(self, *exception: object) -> None:
        *rest, outer = ambient_state.current.get().outer_scopes or (None,)
        ambient_state.change(scope=outer, outer_scopes=tuple(rest))
        self._scope.leave_block()

    def __repr__(self) -> str:
        state = "live" if self.reason is None else f"cancelled: {self.reason}"
        return f"<CancellationManager, {state}>"

    @property
    def reason(self) -> CancelledError | None:
        """Why it was cancelled, or None."""
        return self._scope.reason

    @property
    def is_cancelling(self) -> bool:
        """Whether it has been cancelled and its callbacks are still running."""
        return self._scope.is_cancelling

    @property
    def is_cancelled(self) -> bool:
        """Whether it has been cancelled and its callbacks have all returned."""
        return self._scope.is_cancelled

    def cancel(self, reason: str | BaseException | None = None) -> None:
        """Stop its ops and its descendants'. It runs the callbacks, and waits for no worker."""
        if isinstance(reason, CancelledError):
            error = reason
        else:
            error = CancelledError("the work was cancelled" if reason is None else str(reason))
            error.__cause__ = reason if isinstance(reason, BaseException) else None
        self._scope.cancel(error)

    def wait(self, timeout: float | str | None = None) -> None:
        """Wait for its ops and its descendants'. Raises their first failure, or else the reason."""
        self._scope.wait_for_ops(waiting.checked_timeout(timeout))

    def register_callback(self, fn: Callback) -> int | None:
        """Have `fn(reason)` called on a cancel. Returns a token, or None if it is too late."""
        return self._scope.register_callback(fn)

    def try_deregister_callback(self, token: int | None) -> bool:
        """Remove a callback without waiting. True means that it will never be called."""
        return self._scope.try_deregister_callback(token)

    def deregister_callback(self, token: int | None) -> bool:
        """Remove a callback, or else wait for the running ones, unless called from a callback."""
        return self._scope.deregister_callback(token)


def _scope_of(parent: CancellationManager | Context | None) -> CancelScope | None:
    if isinstance(parent, CancellationManager):
        return parent._scope
    if parent is None:
        enclosing = ambient_state.current.get().scope
        if enclosing or (parent := open_contexts.in_force()) is None:
            return enclosing
    if not hasattr(parent, "_session"):
        raise TypeError(f"a parent is a manager or a context, not {type(parent).__name__}")
    return parent._session.scopes.root
