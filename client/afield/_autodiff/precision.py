"""The dtypes in which a backward pass works.

The gradient of a float16 tensor is float32 until it is handed out, so that it is rounded once, and
neither overflows nor underflows on the way.
"""

from typing import Any

from afield._array.tensor import Tensor
from afield._autodiff.graph import Node, Value
from afield._dispatch import as_tensor
from afield._dispatch.late_bound import namespace
from afield_core import ops
from afield_core.op import Gradient, Op
from afield_core.ops.elementwise import CLIP, MAXIMUM, MINIMUM
from afield_core.ops.rules.chain_rule import unchanged
from afield_core.ops.rules.widening import (
    DOUBLE,
    HALF,
    MOST_SINGLE_TERMS,
    SINGLE,
    Widened,
    working_dtype,
)

# Their rules ask which operand equals the result, and float16 rounds a Python number to compare it.
_CHOOSING = frozenset({CLIP, MAXIMUM, MINIMUM})


class Gradients(dict[Value, Tensor]):
    """The sum so far of each value's gradients. It may be of a wider dtype than the value."""

    def __init__(self) -> None:
        self._additions: dict[Value, int] = {}

    def add(self, value: Value, gradient: Tensor) -> None:
        earlier = self.get(value)
        if earlier is not None:
            additions = self._additions[value] = self._additions.get(value, 0) + 1
            if additions == MOST_SINGLE_TERMS:
                earlier = as_tensor(earlier, DOUBLE)
            elif earlier._placed.dtype is HALF:
                earlier = as_tensor(earlier, SINGLE)
            gradient = earlier + gradient
        self[value] = gradient


def rule_arguments(node: Node, upstream: list[Tensor | None]) -> tuple[Any, Any]:
    """The `at` and the `gradient` for the node's rule."""
    event, first = node.event, upstream[0]
    if len(upstream) == 1 and first is not None:
        dtype = first._placed.dtype
        if dtype is event.results[0]._placed.dtype and dtype is not HALF and not _reads_half(node):
            return node, first
    is_own = _is_own(node.rule, event.op)
    gradients = [
        None if g is None else as_tensor(g, working_dtype(y.dtype) if is_own else y.dtype)
        for g, y in zip(upstream, event.results, strict=True)
    ]
    is_widened = is_own and _reads_half(node) and event.op not in _CHOOSING
    at = Widened(namespace, node, event.op, SINGLE) if is_widened else node
    return at, gradients if len(gradients) > 1 else gradients[0]


def _reads_half(node: Node) -> bool:
    for operand in node.event.operands:  # noqa: SIM110 (a generator takes twice as long)
        if getattr(operand, "dtype", None) is HALF:
            return True
    return False


def _is_own(rule: Gradient, op: Op) -> bool:
    """A user's rule gets the dtypes that its op had, and its op is never run again."""
    return rule is unchanged or (rule is op.gradient and ops.is_built_in(op))
