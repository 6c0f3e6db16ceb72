"""Lets one plan serve a line whose operands have new lengths at each step, as in `x[:i] @ y[:i]`.

Some ops only compare their operands' lengths, and copy them to the result. For those, a plan holds
wherever the same axes are equally long, and the same ones have a length of 0 or 1. Its definition
has the estimates for the longest axes that it may serve, so only small ops share one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter, le
from typing import Any, NamedTuple

import numpy as np

from afield._dispatch import planning
from afield._dispatch.handle import Handle, PlacedSpec, SpecsByShape
from afield._dispatch.planning import (
    FIRST_OPERAND,
    Plan,
    Planned,
    Signature,
    adapted,
    plans,
    shared_plans,
)
from afield_core import ops
from afield_core.op import Family, Op
from afield_core.ops import indexing, views
from afield_core.ops.linalg import products
from afield_core.spec import Shape, Spec

# Beside the ops of the families that can be cut into blocks.
_ALSO_COPYING = frozenset(
    {
        indexing.SETITEM,
        products.TENSORDOT,
        products.VECDOT,
        views.EXPAND_DIMS,
        views.FLIP,
        views.MATRIX_TRANSPOSE,
        views.MOVEAXIS,
        views.PERMUTE_DIMS,
    }
)
# Beyond these, a kernel takes longer than making its plan does.
_MOST_BYTES, _MOST_NS = 8 * 2**20, 4e6
# Below these, a worker runs all ops alike, so an estimate can be loose.
_LOOSE_BYTES, _LOOSE_NS = 2**16, 5e4
# Lengths up to this one are planned for together.
_SHORT = 63
# A loop that never repeats a length must not push other plans out of the cache.
_MOST_ADAPTED = 1024


class _Shared(NamedTuple):
    """A plan, the longest axes that it serves, and which of them make up its result."""

    plan: Plan
    ceilings: Shape
    results: SpecsByShape | None
    pick: Callable[[Shape], Shape]


def copies_lengths(op: Op, attributes: Mapping[str, Any]) -> bool:
    # A pattern may hold the length of a slice, which the value's must match.
    if op is indexing.SETITEM and tuple in map(type, attributes.get("pattern", ())):
        return False
    return op in _ALSO_COPYING or (op.family is not Family.OTHER and ops.is_built_in(op))


def _split(signature: Signature) -> tuple[Signature, Shape]:
    """All that a shared plan rests on, and the lengths of all the operands after a 0 and a 1."""
    key = [*signature[:FIRST_OPERAND]]
    lengths: Shape = (0, 1)
    for operand in signature[FIRST_OPERAND:]:
        if type(operand) is PlacedSpec:
            lengths += operand.shape
            key += operand.reshaped.identity, len(lengths)
        elif type(operand) is tuple and type(operand[0]) is tuple:
            # The shape and dtype of a NumPy array.
            lengths += operand[0]
            key += (None, operand[1]), len(lengths)
        else:
            key += operand, None
    return (*key, *map(lengths.index, lengths), (max(lengths) | _SHORT).bit_length()), lengths


def adapt(signature: Signature) -> Planned | None:
    """The shared plan that serves this signature, if there is one."""
    key, lengths = _split(signature)
    shared = shared_plans.get(key)
    if not shared:
        return None
    plan, ceilings, results, pick = shared
    if not all(map(le, lengths, ceilings)):
        return None
    planned = plan, None if results is None else results[pick(lengths)]
    if len(adapted) >= _MOST_ADAPTED:
        stale = adapted.copy()
        adapted.clear()
        for each in stale:
            plans.pop(each, None)
    adapted.append(signature)
    plans[signature] = planned
    return planned


def remember(
    signature: Signature,
    operands: Sequence[Any],
    attributes: Mapping[str, Any],
    make: Callable[[Sequence[Any]], Plan],
) -> Planned:
    """Plan for the operands. If the line has had other lengths before, plan for more of them too.

    `make` gives the plan for some operands, in which a spec may stand for a tensor.
    """
    plan = make(operands)
    planning.remember(plans, signature, plan.planned)
    if copies_lengths(plan.op, attributes) and _is_small(plan):
        key, lengths = _split(signature)
        # The size class is left out, so that a growing length is shared as it enters the next.
        if (line := key[:-1]) not in shared_plans:
            planning.remember(shared_plans, line, None)
        elif shared := _share(plan, lengths, operands, make):
            planning.remember(shared_plans, key, shared)
    return plan.planned


def _is_small(plan: Plan, most_bytes: float = _MOST_BYTES, most_ns: float = _MOST_NS) -> bool:
    definition = plan.definition
    is_known = plan.is_plain or not plan.result_specs
    # On a group, a longer result may have to be spread.
    most_bytes = min([most_bytes, *(x.device._spreads_from for x in plan.result_specs)])
    return is_known and definition.result_bytes < most_bytes and definition.cost_ns < most_ns


def _to_power_of_two(length: int) -> int:
    return length if length < 2 else (1 << (length | _SHORT).bit_length()) - 1


def _by_an_eighth(length: int) -> int:
    return length + length // 8


def _share(
    exact: Plan, lengths: Shape, operands: Sequence[Any], make: Callable[[Sequence[Any]], Plan]
) -> _Shared | None:
    result = exact.planned[1]
    for grow, *most in ((_to_power_of_two, _LOOSE_BYTES, _LOOSE_NS), (_by_an_eighth,)):
        try:
            plan = make([_grown(operand, grow) for operand in operands])
        except ValueError:
            # No array can be that large.
            continue
        if _is_small(plan, *most):
            plan.definition.serves_many_shapes = True
            picks = list(map(lengths.index, result.shape)) if result else []
            return _Shared(
                plan, tuple(map(grow, lengths)), result.reshaped if result else None, _picker(picks)
            )
    return None


def _picker(places: list[int]) -> Callable[[Shape], Shape]:
    """It runs no Python. For fewer than two places, only a slice gives a tuple."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _grown(operand: Any, grow: Callable[[int], int]) -> Any:
    spec = operand._spec if isinstance(operand, Handle) else operand
    if type(spec) is Spec:
        return spec._replace(shape=tuple(map(grow, spec.shape)))
    if type(operand) is np.ndarray:
        return Spec(tuple(map(grow, operand.shape)), operand.dtype).stand_in()
    return operand
