"""Which of a context's queued ops still matter when its client is gone."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

from afield_core.spec import Array
from afield_proto.v1.stream_pb2 import Definition
from afield_service.worker.execution.decoder import Instruction
from afield_service.worker.state.store import storage_of


class KeptWork:
    """Sorts queued instructions into those that kept tensors may need, and the rest.

    A copy to another worker counts as needed, as does an op with effects beyond the context.
    """

    def __init__(
        self, instructions: Sequence[Instruction], arrays: Mapping[int, Array], kept: Iterable[int]
    ) -> None:
        self._storages: dict[int, Hashable] = {
            tensor_id: (id(storage_of(array)),) for tensor_id, array in arrays.items()
        }
        # A traced function may return a view of any of its operands.
        returned: set[Hashable] = set()
        for each in instructions:
            if each.summary and each.summary.role == Definition.VIEWS:
                for source in self._of(each.operands[:1]):
                    for result in each.results:
                        self._storages.setdefault(result, source)
            elif each.summary and each.summary.is_call:
                returned |= self._of([*each.results, *each.operands])

        # Whether anything but views is needed, and the results that are not.
        self.has_ops = False
        self.needless: set[int] = set()
        needed = self._of(kept)
        for each in reversed(instructions):
            op, written = each.summary, self._of(_targets(each))
            is_far_reaching = bool(op.outlives if op else each.operands) or written & returned
            if is_far_reaching or needed & (written | self._of(each.results)):
                needed |= self._of(each.operands)
                self.has_ops |= not (op and op.role == Definition.VIEWS)
            else:
                self.needless.update(each.results)

    def _of(self, tensor_ids: Iterable[int]) -> set[Hashable]:
        return {self._storages.get(x, x) for x in tensor_ids if x > 0}


def _targets(each: Instruction) -> Sequence[int]:
    """The operands that it may change."""
    role = each.summary.role if each.summary else Definition.COMPUTES
    if role == Definition.ASSIGNS:
        return each.operands
    return each.operands[:1] if role == Definition.WRITES else ()
