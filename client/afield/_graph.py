"""What a tape has recorded: values, and the nodes that made them. It names no particular op."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from afield._dispatch import apply
from afield._handle import Handle
from afield._recording import WRITES, Event, Storage, marker, storage_of
from afield._waiting import next_id
from afield_core import ops, variables
from afield_core.errors import GradientError
from afield_core.op import CONSTANT, GradientRule, NotDifferentiable, Op
from afield_core.spec import Shape

if TYPE_CHECKING:
    pass

registered_rules: dict[Op, GradientRule] = {}


class Value:
    """A tensor's contents at one time."""

    __slots__ = ("since", "site")

    def __init__(self, since: int, site: str) -> None:
        self.since, self.site = since, site


class Node:
    """One op. To its gradient rule it is the `Recorded`."""

    __slots__ = ("event", "inputs", "memo", "outputs", "rule")

    def __init__(
        self, event: Event, rule: GradientRule | NotDifferentiable, inputs: list[Value | None]
    ) -> None:
        self.event, self.rule, self.inputs = event, rule, inputs
        self.outputs: list[Value | None] = []
        # For a rule that works out all of its operands' gradients at once.
        self.memo: Any = None

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self.event.attributes

    @property
    def count(self) -> int:
        return len(self.event.operands)

    def shape(self, index: int) -> Shape:
        return getattr(self.event.operands[index], "shape", ())

    def operand(self, index: int) -> Any:
        return self._unchanged(self.event.operands[index], self.event.when - 1)

    def result(self, index: int = 0) -> Any:
        return self._unchanged(self.event.results[index], self.event.when)

    def issue(self, op: Op, *operands: Any, **attributes: Any) -> Any:
        return apply(op, *operands, **attributes)

    def _unchanged(self, saved: Any, since: int) -> Any:
        storage = saved._storage if isinstance(saved, Handle) else None
        if storage and storage.written_at > since:
            raise GradientError(
                f"the gradient of {self.event.op.name} at {self.event.site} needs a tensor that "
                f"was overwritten at {storage.written_by}. Write to a copy instead."
            )
        return saved


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.values: dict[int, Value] = {}
        self._watched: set[int] = set()
        # The values that were written into a storage, and are not accounted for there.
        self._spilled: dict[Storage, list[Value]] = {}

    def watch(self, tensor: Handle, site: str) -> None:
        self._watched.add(tensor._id)
        value, storage = self.values.get(tensor._id), tensor._storage
        if value is None or (storage and storage.written_at > value.since):
            self.values[tensor._id] = Value(next_id(), site)

    def value_of(self, tensor: Any) -> Value | None:
        """What an op that reads the tensor now depends on."""
        if not isinstance(tensor, Handle):
            return None
        value, storage = self.values.get(tensor._id), tensor._storage
        if storage is None or (value and storage.written_at <= value.since):
            return value
        causes = [*filter(None, [value]), *self._spilled.get(storage, ())]
        if not causes:
            return None
        refusal = NotDifferentiable(
            f"it involves the tensor from {causes[0].site}, and the tape cannot follow it. "
            "Build a new tensor instead, as with af.where or af.concat"
        )
        stand_in = Node(
            Event(_IN_PLACE, (), {}, (), storage.written_by, storage.written_at), refusal, [*causes]
        )
        stand_in.outputs = [Value(next_id(), causes[0].site)]
        self.nodes.append(stand_in)
        return stand_in.outputs[0]

    def record(self, event: Event) -> None:
        op = event.op
        if op is variables.READ:
            self.watch(event.operands[0], event.site)
        rule = registered_rules.get(op) or op.gradient
        if rule is CONSTANT and op.effect not in WRITES:
            return
        inputs = [self.value_of(operand) for operand in event.operands]
        if not any(inputs):
            return
        if op.effect in WRITES:
            self._record_write(event, inputs)
        else:
            self._add(event, rule, inputs)

    def _add(
        self,
        event: Event,
        rule: GradientRule | NotDifferentiable | None,
        inputs: list[Value | None],
    ) -> None:
        kinds = [result.dtype.kind for result in event.results]
        if "f" not in kinds and "c" not in kinds:
            return
        followed = [x.dtype.kind for x, value in zip(event.operands, inputs, strict=True) if value]
        if "c" in kinds or "c" in followed:
            rule = NotDifferentiable("it involves complex tensors, and gradients are for real ones")
        node = Node(event, rule or _NO_RULE, inputs)
        for result, kind in zip(event.results, kinds, strict=True):
            value = Value(event.when, event.site) if kind in "fc" else None
            node.outputs.append(value)
            if value:
                self.values[result._id] = value
        self.nodes.append(node)

    def _record_write(self, event: Event, inputs: list[Value | None]) -> None:
        """`total += x` is followed as `total = total + x`, if nothing else can see the write."""
        target = event.operands[0]
        storage = storage_of(target)
        plain = ops.table().get(event.op.name.removesuffix("_in_place"), event.op)
        if plain is event.op or storage.has_views or target._id in self._watched:
            self._spilled.setdefault(storage, []).extend(filter(None, inputs[1:]))
            return
        self._add(event._replace(op=plain, results=[target]), plain.gradient, inputs)


_NO_RULE = NotDifferentiable(
    "it has no gradient rule. Give it one with af.custom_gradient or af.register_gradient"
)
_IN_PLACE = marker("the write in place", None)


def leading_from(nodes: Sequence[Node], sources: set[Value]) -> set[Value]:
    """The values that depend on any of the sources."""
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(filter(None, node.outputs))
    return reached
