"""What the instructions of one context share as they run."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from afield_core.blocks import Check
from afield_core.errors import CancelledError
from afield_core.failure import Failure
from afield_service.worker.execution.counters import ContextCounters
from afield_service.worker.execution.timeline import Timeline
from afield_service.worker.state.memory import Account
from afield_service.worker.state.scopes import Scope, Scopes
from afield_service.worker.transfer.context_streams import ContextStreams


@dataclass(slots=True)
class RunningCall:
    """A call of a traced function that has begun and not ended."""

    site: str
    result_ids: list[int]
    first_failure: Failure | None = None


class RunState:
    """A context's store, memory account, streams and records, and the scope and call it is in.

    Only the thread that holds the executor's lock changes it. Others read one attribute at a time.
    """

    def __init__(
        self,
        account: Account,
        counters: ContextCounters,
        streams: ContextStreams,
        scopes: Scopes,
        abandoned: Mapping[int, str],
    ) -> None:
        self.store, self.account, self.streams = account.store, account, streams
        self.counters, self.timeline = counters, Timeline(account.store)
        self.scopes, self._abandoned = scopes, abandoned
        # The scope of the instructions that are running.
        self.scope = scopes[0]
        self.call: RunningCall | None = None

    def enter_scope(self, scope_id: int) -> None:
        self.scope = self.scopes[scope_id]

    def set_call(self, call: RunningCall | None) -> None:
        self.call = call

    def note_failure(self, failure: Failure) -> None:
        if self.call and not self.call.first_failure:
            self.call.first_failure = failure

    def stop_reason(self, result_ids: Collection[int]) -> CancelledError | None:
        """Why the work for these tensors must stop: its scope is cancelled, or nobody waits."""
        return self._reason_against(self.scope, self.call.result_ids if self.call else result_ids)

    def cancel_check(self, result_ids: Collection[int]) -> Check:
        """Raises the stop reason on any thread, also after the executor has gone on."""
        scope, awaited = self.scope, self.call.result_ids if self.call else result_ids

        def check() -> None:
            if reason := self._reason_against(scope, awaited):
                raise reason.anew()

        return check

    def _reason_against(self, scope: Scope, awaited: Collection[int]) -> CancelledError | None:
        if scope.reason is None and self._abandoned:
            why = next(filter(None, map(self._abandoned.get, awaited)), None)
            return CancelledError(why) if why else None
        return scope.reason
