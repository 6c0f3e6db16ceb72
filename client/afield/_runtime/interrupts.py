"""Decides whether Ctrl-C cancels a context's queued work, and says what it did."""

from __future__ import annotations

import contextlib
from collections.abc import Set
from typing import TYPE_CHECKING, NamedTuple

from afield._runtime import waiting
from afield_core.errors import AfieldError
from afield_proto.notices import say
from afield_proto.transports.rpc import Stub
from afield_proto.v1 import cluster_pb2 as pb
from afield_proto.v1 import stream_pb2

if TYPE_CHECKING:
    from afield._runtime.session import Session

_GRACE_S = 0.5
_LAST_GRACE_S = 0.1
_PACKING_S = 1.0
_SURVEY_TIMEOUT_S = 5.0


class QueuedWork(NamedTuple):
    """A context's unfinished work, on all of its workers."""

    ops: int
    is_needed: bool
    shared_assignments: int
    # False if a worker has not answered, or if ops are still on their way to one.
    is_complete: bool


class Interrupts:
    """Cancels on Ctrl-C, but not the first time if that would cost the program a tensor.

    Only the user's threads come here: the one that Ctrl-C lands on, or one that closes the context.
    """

    def __init__(self, session: Session, coordinator: Stub) -> None:
        self._session, self._coordinator = session, coordinator
        # Answered once the work that a first Ctrl-C has spared is done.
        self._spared: list[waiting.Request] = []
        # The workers that did not answer the last survey.
        self._silent: set[int] = set()

    def interrupt(self) -> None:
        """A further Ctrl-C cuts the grace short, and one more cancels without asking."""
        if self._session.lease.run:
            # The run is being cancelled. Its work is brief, and its script's end sees to it.
            return
        is_repeated = not all(sync.is_done for sync in self._spared)
        self._spared = []
        try:
            syncs = self._send_all()
            with contextlib.suppress(KeyboardInterrupt):
                waiting.block(syncs, (), _GRACE_S)
            if all(sync.is_done for sync in syncs):
                return
            if not is_repeated:
                self._spare_if_needed(syncs)
            elif self._session.workers.outliving_work:
                _tell_dropped(self.survey(without=self._silent))
        finally:
            if not self._spared:
                self._session.scopes.cancel_all("the work was interrupted with Ctrl-C")
        if is_repeated:
            self.cancel_left_work("the work was interrupted with Ctrl-C")

    def cancel_left_work(self, why: str) -> None:
        """That of the name's earlier holders, which this context's own waits behind."""
        if name := self._session.lease.name:
            order = pb.NameOrder(name=name, action=pb.NameOrder.CANCEL_LEFT_WORK, reason=why)
            with contextlib.suppress(AfieldError):
                self._coordinator.call_with_retries("Order", order, _SURVEY_TIMEOUT_S)

    def abort(self) -> None:
        """End the context on the workers at once, and say what others will miss for it."""
        workers = self._session.workers
        if workers.outliving_work and not waiting.block(self._send_all(), (), _LAST_GRACE_S):
            # Or the end would count as a failure of that work.
            for stream in workers.streams:
                stream.outliving_work = None
            _tell_dropped(self.survey(then_end=True))

    def survey(
        self,
        timeout_s: float = _SURVEY_TIMEOUT_S,
        *,
        then_end: bool = False,
        without: Set[int] = frozenset(),
    ) -> QueuedWork:
        """It goes by a call of its own, which no array in transit holds up."""
        session, reply = self._session, pb.SurveyReply()
        is_packed = waiting.block(self._flush_all(), (), _PACKING_S)
        # A worker that has not answered shows no words as arrived. A name may have work left.
        due = {
            stream.info.incarnation: stream.counters.words_through_ops
            for stream in session.workers.running
            if stream.may_have_ops_left or session.lease.name
        }
        with contextlib.suppress(AfieldError):
            then = pb.SurveyRequest.END if then_end else pb.SurveyRequest.NOTHING
            request = pb.SurveyRequest(lease=session.lease, then=then, workers=due.keys() - without)
            reply = self._coordinator.call_with_retries("Survey", request, timeout_s)
        found = reply.by_worker
        self._silent = due.keys() - set(found)
        has_arrived = all(found[worker].arrived_words >= words for worker, words in due.items())
        return QueuedWork(
            sum(queued.ops for queued in found.values()),
            any(queued.is_needed for queued in found.values()),
            sum(queued.shared_assignments for queued in found.values()),
            is_packed and has_arrived,
        )

    def _flush_all(self) -> list[waiting.Request]:
        return [stream.force_flush() for stream in self._session.workers.running]

    def _send_all(self) -> list[waiting.Request]:
        self._flush_all()
        return self._session.workers.ask_all(stream_pb2.SYNC)

    def _spare_if_needed(self, syncs: list[waiting.Request]) -> None:
        queued = self.survey()
        if queued.is_complete and not queued.is_needed:
            return
        self._spared = syncs
        say(
            f"{_count(queued, queued.ops)} op(s) are still queued and go on, since your tensors "
            f"{'depend' if queued.is_needed else 'may depend'} on them. Ctrl-C in a later wait, "
            f"or `afield cancel {self._session.name}`, cancels them."
        )


def _tell_dropped(queued: QueuedWork) -> None:
    if queued.shared_assignments or not queued.is_complete:
        count = _count(queued, queued.shared_assignments)
        say(f"Ctrl-C dropped {count} queued assignment(s) to shared variables.")


def _count(queued: QueuedWork, count: int) -> str:
    return str(count) if queued.is_complete else f"{count} or more"
