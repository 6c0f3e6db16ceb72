"""Whether a cancel of the queued work would cost the program a tensor.

It would if an op writes to a tensor that the program holds, or is the only successor of one that
it held. A release does not say whether it ends a temporary or a name's old value, so the second is
known by its signs: see `_replaces` and `_overwrites_a_name`.
"""

from collections.abc import Mapping, Sequence

from afield_core.spec import Array
from afield_proto.v1.stream_pb2 import Definition
from afield_service.worker.execution.decoder import Instruction
from afield_service.worker.ops.definition import OpSummary
from afield_service.worker.state.store import storage_of


class CancelCost:
    """Decides whether cancelling a context's queued ops would lose a tensor.

    A storage goes by its oldest tensor's id.
    """

    def __init__(
        self, instructions: Sequence[Instruction], arrays: Mapping[int, Array], last_wait: int
    ) -> None:
        self._instructions, self._arrays, self._last_wait = instructions, arrays, last_wait
        oldest: dict[int, int] = {}
        self._storages = {
            tensor_id: oldest.setdefault(id(storage_of(arrays[tensor_id])), tensor_id)
            for tensor_id in sorted(arrays)
        }
        for each in instructions:
            aliased = self._of(each.operands[:1]) if _role(each) == Definition.VIEWS else set()
            for result in each.results:
                self._storages[result] = min(aliased, default=result)
        released = {each.released for each in instructions}
        self._held = self._of([x for x in self._storages if x not in released])

    def loses_a_tensor(self) -> bool:
        return self._writes() or self._replaces() or self._overwrites_a_name()

    def _of(self, tensor_ids: Sequence[int]) -> set[int]:
        return {self._storages[x] for x in tensor_ids if x in self._storages}

    def _writes(self) -> bool:
        return any(
            _role(each) == Definition.ASSIGNS
            or (_role(each) == Definition.WRITES and self._of(each.operands[:1]) & self._held)
            for each in self._instructions
        )

    def _replaces(self) -> bool:
        """Whether a tensor that is held comes of a dropped one that was no temporary.

        That is one from before the program's last wait, one in a statement such as `w = f(w)`,
        or one that a loop has carried from an earlier round.
        """
        bits: dict[OpSummary | None, int] = {None: 0}
        # For each storage, the queued ops that lead to it.
        ancestries: dict[int, int] = {}
        for each in self._leading_to_held():
            operands = self._of(each.operands)
            bit, ancestry = bits.setdefault(each.summary, 1 << len(bits)), 0
            for operand in operands:
                ancestry |= ancestries.get(operand, 0)
            if dropped := operands - self._held:
                rebinds = each.results and each.summary and each.summary.rebinds
                if rebinds or ancestry & bit or min(dropped) < self._last_wait:
                    return True
            ancestries |= dict.fromkeys(self._changed_by(each), ancestry | bit)
        return False

    def _overwrites_a_name(self) -> bool:
        """Whether an old array is dropped just after an op that gives one of its size is issued.

        In `new = f(w); w = new` the op that reads `w` may be done while the rest of `f` is not.
        """
        latest = None
        for each in self._instructions:
            if not each.released:
                latest = each.summary if self._of(each.results) & self._held else None
            elif latest and latest.role != Definition.VIEWS and each.released < self._last_wait:
                old = self._arrays.get(each.released)
                is_alike = old is not None and old.ndim and _may_give(latest, old.nbytes)
                if is_alike and not self._of([each.released]) & self._held:
                    return True
        return False

    def _leading_to_held(self) -> list[Instruction]:
        """Views are left out, since they run whatever is cancelled."""
        needed, leading = set(self._held), []
        for each in reversed(self._instructions):
            if _role(each) != Definition.VIEWS and self._changed_by(each) & needed:
                needed |= self._of(each.operands)
                leading.append(each)
        return leading[::-1]

    def _changed_by(self, each: Instruction) -> set[int]:
        return self._of(each.results or each.operands[:1])


def _role(each: Instruction) -> int:
    return each.summary.role if each.summary else Definition.COMPUTES


def _may_give(op: OpSummary, nbytes: int) -> bool:
    return nbytes <= op.result_bytes if op.serves_many_shapes else nbytes == op.result_bytes
