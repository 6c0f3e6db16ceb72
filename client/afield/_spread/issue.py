"""Issues an op on a group: by its own rule, or along its labels, or else on one worker."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from afield._dispatch import as_operand, float_errors, placement, planning, scalars
from afield._dispatch.call_site import site_of
from afield._dispatch.handle import Handle
from afield._dispatch.lost_gradients import check_op, open_tapes
from afield._dispatch.recording import WRITES, before_write, tell_tapes
from afield._runtime import ambient_state
from afield._runtime.device import Device, DeviceGroup
from afield._spread import aligned, cutting, labelled, ordering, writing
from afield._spread.call import Call, gathered, is_large, settled
from afield._spread.rules import RULES, viewing
from afield._spread.tensor import SpreadTensor, axis_of, held, unseen
from afield._standard.creation import asarray, zeros
from afield_core.op import Effect, Family, Op
from afield_core.ops import layout
from afield_core.ops.rules.spreading import spreading_of
from afield_core.ops.views import BROADCAST_TO
from afield_core.spec import Spec

_current_ambient = ambient_state.current.get


def issue(
    op: Op,
    given: Sequence[Any],
    named: Device | None,
    attributes: dict[str, Any],
    caller: FrameType,
) -> Any:
    """Tapes hear of this op, and not of those on the pieces."""
    ambient = _current_ambient()
    key = None
    if op.family is Family.ELEMENTWISE and not (ambient.tapes or open_tapes):
        key = aligned.key_of(op, given, named, attributes, caller)
        if (done := aligned.repeat(key, given)) is not NotImplemented:
            return done
    operands = list(map(as_operand, given))
    if op.effect is not Effect.FRESH and not isinstance(operands[0], Handle):
        operands[0] = asarray(operands[0])
    device = placement.for_op(op, operands, named)
    inference = planning.infer(op, operands, attributes)
    site = site_of(caller)
    if open_tapes and op.effect in WRITES:
        check_op(op, operands, (), site)
    with unseen():
        for x in operands:
            if type(x) is SpreadTensor and (x._mirror or _may_use_values(op)):
                x._refresh()
        call = Call(op, operands, attributes, device, inference.specs)  # type: ignore[arg-type]
        results = _results(call)
    if open_tapes and results:
        check_op(op, operands, results, site)
    tell_tapes(op, operands, attributes, results, site)
    if key and not float_errors.raised():
        aligned.remember(key, call, results)
    return results if inference.is_several else results[0]


def _may_use_values(op: Op) -> bool:
    return op.effect is not Effect.VIEW or spreading_of(op).rule not in viewing.NEVER_COPY


def _results(call: Call) -> list[Any]:
    op, first = call.op, call.operands[0] if call.operands else None
    if op.effect in WRITES:
        _write(call)
        return []
    if op.effect is Effect.VIEW and (type(first) is SpreadTensor or _is_large_broadcast(call)):
        return [viewing.view(call, _rule(op))]
    if type(call.group) is not DeviceGroup:
        return _on_one_worker(call, call.group)
    made: Any = NotImplemented
    if placement.keeps_whole(op):
        made = _on_one_worker(call, call.group._devices[0])
    elif call.specs and len(call.specs) == 1 and not call.spec.size and _has_pieces(call):
        made = zeros(call.spec.shape, call.spec.dtype, device=cutting.members(call.group)[0])
    elif _is_worth_pieces(call):
        made = _rule(op)(call)
        made = labelled.by_labels(call) if made is NotImplemented else made
    if made is NotImplemented:
        made = _on_one_worker(call, _fullest(call))
    made = made if type(made) is list else [made]
    specs = call.specs or [
        scalars.with_scalar_flag(Spec(x.shape, x.dtype), op, (), {}) for x in made
    ]
    whole = range(len(made)) if placement.keeps_whole(op) else spreading_of(op).whole_results
    results = [
        settled(made.pop(0), spec, call.group, may_spread=place not in whole)
        for place, spec in enumerate(specs)
    ]
    ordering.note_result(results[0], op, call.operands, call.attributes)
    return results


def _rule(op: Op) -> Callable[[Call], Any]:
    return RULES.get(spreading_of(op).rule or "", lambda call: NotImplemented)


def _is_large_broadcast(call: Call) -> bool:
    return call.op is BROADCAST_TO and is_large(call.spec.nbytes, call.group)


def _has_pieces(call: Call) -> bool:
    return any(axis_of(x) is not None for x in call.operands)


def _is_worth_pieces(call: Call) -> bool:
    if call.specs and not call.spec.size:
        return False
    if call.op is layout.LAYOUT or _has_pieces(call):
        return True
    return any(spec.shape and is_large(spec.nbytes, call.group) for spec in call.specs or ())


def _fullest(call: Call) -> Device:
    """The device that has the most of the operands."""
    nbytes = {cutting.members(call.group)[0]: 0}
    for piece in (p for x in call.operands if isinstance(x, Handle) for p in held(x)):
        nbytes[piece.device] = nbytes.get(piece.device, 0) + piece.nbytes
    return max(nbytes, key=nbytes.__getitem__)


def _on_one_worker(call: Call, device: Device, spared: float = -1) -> list[Any]:
    if call.op.on_variables:
        # A variable is one piece by its nature.
        spared = float("inf")
    made = call.on(*gathered(call.op.name, call.operands, device, spared), device=device)
    return made if type(made) is list else [made]


def _write(call: Call) -> None:
    target = call.operands[0]
    before_write([target])
    if call.op.family is Family.ELEMENTWISE and type(target) is SpreadTensor:
        writing.write_all(call.op, target, call.operands[1], call.operands[1:])
    elif _rule(call.op)(call) is NotImplemented:
        if type(target) is SpreadTensor and axis_of(target) is not None:
            raise TypeError(f"{call.op.name} cannot write to a spread tensor. Use its .pieces.")
        _on_one_worker(call, held(target)[0].device, spared=target.nbytes)
    if type(target) is SpreadTensor:
        viewing.write_back(target)
