"""Poisons the target of a write that has failed, so that its reads fail too."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from afield_core.failure import Failure, random_id
from afield_core.op import Effect
from afield_core.ops.variables import Cell
from afield_core.spec import Array
from afield_proto.v1 import stream_pb2 as pb
from afield_service.backends.device import HOST
from afield_service.backends.resident import Resident, fetched
from afield_service.worker.execution.failure_reporter import FailureReporter
from afield_service.worker.execution.run_state import RunState
from afield_service.worker.ops.definition import Definition
from afield_service.worker.state.store import SkippedWrites, storage_of

TENSOR: tuple[type[Any], ...] = (np.ndarray, Resident)


class FailedWrites:
    """Keeps a context's store from giving out values that a failed write has left wrong.

    Only afield-executor uses it.
    """

    def __init__(self, state: RunState, reporter: FailureReporter) -> None:
        self._state, self._store, self._reporter = state, state.store, reporter
        self._last_target_id = self._share = 0

    def note_share(self, share: int) -> None:
        self._share = share

    def blocks(self, tensor_id: int) -> bool:
        """Whether a write to it was skipped, so that later ones must be."""
        poison = self._store.poison_at(tensor_id)
        return bool(poison and poison.skipped and not (poison.is_usable or poison.is_raised))

    def note_failure(
        self, definition: Definition, operand_ids: list[int], failure: Failure, has_begun: bool
    ) -> None:
        """After any op that has failed or been skipped."""
        if definition.role == pb.Definition.ASSIGNS:
            self.skip_assignment(operand_ids, failure)
        elif definition.is_write and operand_ids[0] in self._store.arrays:
            if has_begun:
                self._store.poison(self._store.arrays[operand_ids[0]], failure)
            else:
                self._skip_write(operand_ids, failure)
            if definition.is_joint:
                self._store.note_joint(operand_ids[0], self._share)

    def _skip_write(self, operand_ids: Sequence[int], failure: Failure) -> None:
        store = self._store
        target = store.arrays[operand_ids[0]]
        is_poisoned = store.poison_of(target)
        skipped = store.skipped_on(target) if is_poisoned else self._skipped_for(failure)
        store.poison(target, skipped.failure if skipped else failure, skipped)
        self._count(operand_ids, skipped)

    def skip_again(self, definition: Definition, operand_ids: Sequence[int]) -> bool:
        """Skip a write, if an earlier one has poisoned its target. Its own cause is then moot."""
        poison = self._store.poison_at(operand_ids[0])
        if poison is None or poison.is_usable:
            return False
        poison.note_lost_write()
        if definition.is_joint:
            self._store.note_joint(operand_ids[0], self._share)
        self._count(operand_ids, poison.skipped)
        return True

    def _count(self, operand_ids: Sequence[int], skipped: SkippedWrites | None) -> None:
        target_id, *other_ids = operand_ids
        # `x[1:] += 1` is one write to its user: an update of a view, which is then assigned back.
        is_second_half = other_ids[:1] == [self._last_target_id] and target_id < other_ids[0]
        if skipped and not is_second_half:
            skipped.count += 1
        self._last_target_id = target_id

    def skip_assignment(self, operand_ids: Iterable[int], failure: Failure) -> None:
        """The variables among the operands keep their values, and their next read tells why."""
        store = self._store
        if failure.is_cancel or not (stubs := _stubs(map(store.arrays.get, operand_ids))):
            return
        earlier = next(filter(None, map(store.skipped_on, stubs)), None)
        skipped = earlier or self._skipped_for(failure)
        skipped.add(failure)
        for stub in stubs:
            store.mark(stub, skipped)

    def propagate(self, definition: Definition, operands: list[Any], results: list[Array]) -> None:
        """After an op that has run while some storage is poisoned."""
        store, op = self._store, definition.op
        tensors = [operand for operand in operands if isinstance(operand, TENSOR)]
        if not tensors:
            return
        first = tensors[0]
        if op.effect in (Effect.VIEW, Effect.ASSIGN) and (failure := store.poison_of(first)):
            if definition.is_write:
                assign, index = HOST.kernel(op, definition.attributes), operands[2:]
                store.note_overwrite(first, lambda flags: assign(flags, True, *map(fetched, index)))
            for result in results:
                if storage_of(result) is not storage_of(first):
                    store.poison(result, failure)
        elif skipped := next(filter(None, map(store.skipped_on, tensors)), None):
            if definition.role == pb.Definition.ASSIGNS:
                results = _stubs(tensors)
            for changed in [first] if definition.is_write else results:
                store.mark(changed, skipped)

    def _skipped_for(self, failure: Failure) -> SkippedWrites:
        store, scopes = self._store, []
        if failure.is_cancel:
            # A cancel may have hit any number of tensors, so each tells of its own lost writes.
            failure = failure._replace(id=random_id())
            scopes = [each.id for each in self._state.scope.lineage() if each.reason]
        elif failure.id in store.raised:
            # The program has seen the operand's failure, but not that this write was lost by it.
            self._reporter.report(failure := failure._replace(id=random_id()), is_new=True)
        return store.skipped.setdefault(failure.id, SkippedWrites(failure, {failure.id, *scopes}))


def _stubs(operands: Iterable[Any]) -> list[Array]:
    return [x for x in operands if isinstance(x, np.ndarray) and type(x.base) is Cell]
