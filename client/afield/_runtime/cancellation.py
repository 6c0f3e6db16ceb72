"""`CancellationManager`, the user's handle on a group of ops that can be cancelled together."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from afield._runtime import ambient_state, open_contexts, waiting
from afield._runtime.cancel_scope import CancelScope
from afield_core.cancellation import Cancellable
from afield_core.errors import CancelledError

if TYPE_CHECKING:
    from afield._connect.context import Context


class CancellationManager(Cancellable):
    """Owns the ops that are issued inside `with manager:`, and can stop them.

    `timeout` counts from now, in seconds or as text such as "500ms". `parent` is by default the
    manager in force; a context as the parent escapes it. With `fail_fast`, the first op that
    fails cancels the rest. Any thread may use or cancel it, with no lock of its own.
    """

    __slots__ = ("_scope",)

    def __init__(
        self,
        timeout: float | str | None = None,
        parent: CancellationManager | Context | None = None,
        fail_fast: bool = False,
    ) -> None:
        self._scope = CancelScope(_scope_of(parent), waiting.checked_timeout(timeout), fail_fast)
        # The two share `Cancellable`'s state, which the scope may hold for longer. A property would
        # not do for `reason`: the guards of a traced function see only plain attributes change.
        shared = vars(self._scope)
        shared |= vars(self) | shared
        self.__dict__ = shared

    def __copy__(self) -> Self:
        return self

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

    def cancel(self, reason: str | BaseException | None = None) -> None:
        """Stop its ops and its descendants'. It runs the callbacks, and waits for no worker."""
        if isinstance(reason, CancelledError):
            error = reason
        else:
            error = CancelledError("the work was cancelled" if reason is None else str(reason))
            error.__cause__ = reason if isinstance(reason, BaseException) else None
        self._scope.cancel_with(error)

    def wait(self, timeout: float | str | None = None) -> None:
        """Wait for its ops and its descendants'. Raises their first failure, or else the reason."""
        self._scope.wait_for_ops(waiting.checked_timeout(timeout))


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
