"""`Call`, one op on a group as a rule sees it, and what becomes of a rule's results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from afield._array.tensor import Tensor
from afield._dispatch import apply
from afield._dispatch.handle import Handle, placed_spec
from afield._runtime import ambient_state, habits
from afield._runtime.device import Device, DeviceGroup
from afield._spread import cutting, moving
from afield._spread.tensor import SpreadTensor, axis_of, held, joined, layout_of, new_spread
from afield_core.errors import GatherForbiddenError
from afield_core.op import Op
from afield_core.ops.elementwise import ASTYPE
from afield_core.spec import Spec
from afield_core.units import format_size

# With more for each device, a result is cut anew.
MOST_PIECES = 4


@dataclass(slots=True)
class Call:
    """An op with its operands, which are tensors, scalars and NumPy's arrays."""

    op: Op
    operands: list[Any]
    attributes: dict[str, Any]
    group: DeviceGroup
    # None where the values decide the shapes.
    specs: list[Spec] | None

    @property
    def spec(self) -> Spec:
        """That of the first result."""
        assert self.specs
        return self.specs[0]

    def on(self, *operands: Any, **changed: Any) -> Any:
        """The same op on other operands, such as pieces. `changed` may name a device too."""
        return apply(self.op, *operands, **self.attributes | changed)


# It gives the results, which share no memory with the operands unless the op is a view, or
# NotImplemented. They may be ordinary tensors, or on the group, and need not have the right dtype.
Rule: TypeAlias = Callable[[Call], Any]


def is_large(nbytes: int, group: DeviceGroup) -> bool:
    return nbytes > 0 and nbytes >= group._spreads_from


def gathered(what: str, operands: Sequence[Any], device: Device, spared: float = -1) -> list[Any]:
    """Each operand in one piece on that device. Those of up to `spared` bytes are no gathers."""
    distinct = {id(x): x for x in operands}
    count_gather(
        what, [x for x in distinct.values() if axis_of(x) is not None and x.nbytes > spared]
    )
    why = f", to gather a spread tensor for {what}"
    here = {
        key: moving.whole(x, device, why="" if axis_of(x) is None else why)
        for key, x in distinct.items()
    }
    return [here[id(x)] for x in operands]


def count_gather(what: str, tensors: Sequence[SpreadTensor]) -> None:
    if not tensors:
        return
    large = [x for x in tensors if x.nbytes >= x._placed.device.spread_above]
    if large and ambient_state.current.get().forbids_gathers:
        raise GatherForbiddenError(
            f"{what} would gather a tensor of shape {large[0].shape} "
            f"({format_size(large[0].nbytes)}) on one worker inside forbid_gathers(). Use "
            "functions that run on pieces, or move it with .to_device() if that is meant."
        )
    nbytes = sum(x.nbytes for x in tensors)
    habits.note_gather(what, nbytes)
    tensors[0].device._session.bytes_gathered += nbytes


def settled(x: Handle, spec: Spec, group: DeviceGroup, *, may_spread: bool = True) -> Tensor:
    """A fresh result as the group keeps it: spread if it is large, and else on the first device."""
    pieces, axis = held(x), axis_of(x)
    if x.dtype != spec.dtype:
        pieces = [apply(ASTYPE, piece, dtype=spec.dtype) for piece in pieces]
    if may_spread and is_large(spec.nbytes, group) and spec.size > 1:
        if axis is None or len(pieces) > MOST_PIECES * len(group._devices):
            whole, axis = joined(pieces, axis, group), cutting.best_axis(spec.shape, group)
            cuts = cutting.shares(spec.shape[axis], group)
            pieces = moving.parts(whole, axis, cuts, is_fresh=True)
        result = joined(pieces, axis, group)
        result._set_spec(spec)
        return result
    piece = moving.collected(pieces, axis or 0, group)
    if piece.device is not group._devices[0]:
        # The first device is lost.
        return new_spread(layout_of(spec, group, None, [piece]), [piece])
    piece._placed, piece._storage, piece._origin = placed_spec(spec, group), None, None
    return piece
