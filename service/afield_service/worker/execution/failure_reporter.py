"""Turns the errors of a context's instructions into failures, and tells the client of them."""

from afield_core.errors import CancelledError, ResourceExhaustedError
from afield_core.failure import Failure, FailureError
from afield_proto.encoding import codec
from afield_proto.v1 import stream_pb2 as pb
from afield_service.worker.execution.run_state import RunState


class FailureReporter:
    """Gives a failure its op, line and worker, reports it, and cancels `fail_fast` scopes.

    It belongs to afield-executor. afield-kernel calls only `failure_of`, which changes nothing.
    """

    def __init__(self, state: RunState, worker_name: str) -> None:
        self._state, self._worker_name = state, worker_name
        self._last_mistake: tuple[object, int] = None, 0

    def failure_of(self, error: Exception, op: str, site: str = "") -> Failure:
        if call := self._state.call:
            site = f"{site}, called at {call.site}"
        if isinstance(error, MemoryError):
            error = ResourceExhaustedError(f"the worker's host is out of memory: {error}")
        if isinstance(error, FailureError):
            return error.failure._replace(op=op, site=site, worker=self._worker_name)
        return Failure.of(error, op, site, self._worker_name)

    def report(self, failure: Failure, *, is_new: bool) -> None:
        """One that is not new came with an operand, and is sent only if it is the scope's first."""
        scope = self._state.scope
        if scope.reason or failure.is_cancel or (scope.has_reported_failure and not is_new):
            return
        scope.has_reported_failure = True
        if is_new:
            self._state.counters.add_failure(failure)
        lineage = list(scope.lineage())
        incident = pb.Incident(
            failure=codec.write_failure(failure),
            scopes=[ancestor.id for ancestor in lineage],
            first_hand=is_new,
        )
        self._state.streams.answer(pb.Envelope(incidents=[incident]))
        for ancestor in lineage:
            if ancestor.fail_fast:
                ancestor.cancel(CancelledError(failure.as_reason))

    def report_op(self, failure: Failure, last_operand_id: int) -> Failure:
        """Report a kernel's failure, and give the one that stands for the op's results."""
        call = self._state.call
        if call and call.first_failure:
            # A call fails once, however many of its ops do.
            return call.first_failure
        # A bad index or label fails an op and then its gradient, and that is one mistake.
        mistake = last_operand_id, failure.kind, failure.message
        earlier, failure_id = self._last_mistake
        is_repeat = last_operand_id > 0 and mistake == earlier and not call
        if is_repeat and failure_id not in self._state.store.raised:
            failure = failure._replace(id=failure_id)
        self._last_mistake = mistake, failure.id
        self.report(failure, is_new=True)
        return failure
