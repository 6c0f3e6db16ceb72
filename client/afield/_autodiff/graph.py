"""The graph that a tape records: values, and the nodes that made them.

Each op brings its own rule. Only the read and the assignment of a variable are known by name, since
a gradient must not pass from the one to the other unnoticed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import proxy

from afield._array.known_values import NEVER
from afield._autodiff.other_threads import OtherThreads
from afield._dispatch import apply
from afield._dispatch.call_site import calling_site
from afield._dispatch.handle import Handle
from afield._dispatch.recording import ASSIGNMENT, WRITES, Event, Storage, pseudo_op, storage_of
from afield._runtime.waiting import next_id
from afield_core.errors import GradientError
from afield_core.op import CONSTANT, Effect, GradientRule, NotDifferentiable, Op
from afield_core.ops import variables
from afield_core.ops.rules.chain_rule import unchanged
from afield_core.spec import Shape

registered_rules: dict[Op, GradientRule] = {}


class Value:
    """A tensor's contents between two writes, which is what a gradient belongs to."""

    __slots__ = ("is_constant", "since", "site")

    def __init__(self, since: int, site: str, is_constant: bool = False) -> None:
        self.since, self.site, self.is_constant = since, site, is_constant


class Node:
    """One recorded op with its input and output values, which its gradient rule gets as `at`."""

    __slots__ = ("event", "inputs", "memo", "outputs", "rule")

    def __init__(
        self,
        event: Event,
        rule: GradientRule | NotDifferentiable,
        inputs: list[Value | None],
        outputs: list[Value | None],
    ) -> None:
        self.event, self.rule, self.inputs, self.outputs = event, rule, inputs, outputs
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
        return self.unchanged(self.event.operands[index], self.event.when - 1)

    def result(self, index: int = 0) -> Any:
        return self.unchanged(self.event.results[index], self.event.when)

    def issue(self, op: Op, *operands: Any, **attributes: Any) -> Any:
        return apply(op, *operands, **attributes)

    def unchanged(self, saved: Any, since: int) -> Any:
        storage = saved._storage if isinstance(saved, Handle) else None
        if storage and storage.written_at > since:
            raise GradientError(
                f"the gradient of {self.event.op.name} at {self.event.site} needs a tensor that "
                f"was overwritten at {storage.written_by}. Write to a copy instead."
            )
        return saved


class Graph:
    """The ops that one tape has recorded, in order, and the present value of each tensor.

    The tape's own thread records. The user's other threads ask `follows` and add sources through
    `OtherThreads`, by single dict operations and with no lock.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.values: dict[int, Value] = {}
        self._watched: set[int] = set()
        # The values that were written into a storage, and are not accounted for there.
        self._untracked_writes: dict[Storage, list[Value]] = {}
        # Likewise what was assigned to a variable, by the variable's id.
        self._assigned: dict[int, Value] = {}
        # A cycle would keep the saved tensors on their workers until Python next collects.
        self.other_threads = OtherThreads(proxy(self))

    def watch(self, tensor: Handle, site: str) -> None:
        self._watched.add(tensor._id)
        self.values[tensor._id] = self.value_of(tensor) or Value(next_id(), site)

    def source(self, shared: Handle, site: str) -> Value:
        """The value of a watched tensor, or of a variable that the block may not have read."""
        return self.values.setdefault(shared._id, Value(next_id(), site))

    def refuse_reshaped(self) -> None:
        """Setting a tensor's shape gives it a new id, which is later than the ops that used it."""
        for event in (node.event for node in self.nodes if node.event.bindings is None):
            tensors = [x for x in (*event.operands, *event.results) if isinstance(x, Handle)]
            if any(x._origin is NEVER and x._id > event.when for x in tensors):
                raise GradientError(
                    f"a tensor of {event.op.name} at {event.site} has had its shape set since. "
                    "Use reshape, which gives a new tensor."
                )

    def follows(self, tensor: Handle) -> bool:
        """Whether the block has made it depend on a source. Other threads may ask."""
        value, storage = self.values.get(tensor._id), tensor._storage
        if value and not value.is_constant:
            return True
        if storage is None or (value and storage.written_at <= value.since):
            return False
        return any(not each.is_constant for each in self._written_into(storage))

    def value_of(self, tensor: Any) -> Value | None:
        """What an op that reads the tensor now depends on."""
        if not isinstance(tensor, Handle):
            return None
        value, storage = self.values.get(tensor._id), tensor._storage
        others = self.other_threads
        if not value and others.derived and (origins := others.origins(tensor)):
            causes = sorted(origins, key=lambda each: each.since)
            return self._barrier(
                Event(_OTHER_THREADS, (), {}, (), calling_site(), next_id()),
                causes,
                "Issue those ops in the tape's block, or use af.stop_gradient of their result",
            )
        if storage is None or (value and storage.written_at <= value.since):
            return value
        causes = [*filter(None, [value]), *self._written_into(storage)]
        if not causes:
            return None
        write = Event(_IN_PLACE, (), {}, (), storage.written_by, storage.written_at)
        return self._barrier(
            write, causes, "Build a new tensor instead, as with af.where or af.concat"
        )

    def _written_into(self, storage: Storage) -> list[Value]:
        written = self._untracked_writes
        return [value for each in storage.parts or [storage] for value in written.get(each, ())]

    def _barrier(self, event: Event, causes: list[Value], way_out: str) -> Value:
        """A value that depends on the causes in a way that no gradient may pass."""
        refusal = NotDifferentiable(
            f"it involves the tensor from {causes[0].site}, and the tape cannot follow it. "
            + way_out
        )
        value = Value(next_id(), causes[0].site, all(each.is_constant for each in causes))
        self.nodes.append(Node(event, refusal, [*causes], [value]))
        return value

    def record(self, event: Event) -> None:
        op = event.op
        if op is ASSIGNMENT:
            self._record_assignment(event)
            return
        if op is variables.READ:
            stub = event.operands[0]
            self.other_threads.variables.add(stub._id)
            self.watch(stub, event.site)
            if assigned := self._assigned.get(stub._id):
                both = replace(event, operands=[stub, stub])
                self._add(both, unchanged, [self.values[stub._id], assigned])
                return
        rule = registered_rules.get(op) or op.gradient
        if rule is CONSTANT and op.effect not in WRITES:
            storage = event.operands[0]._storage if op.effect is Effect.VIEW else None
            if storage in self._untracked_writes or storage in self.other_threads.derived:
                # A constant owes nothing to what was written into its storage before.
                self.values[event.results[0]._id] = Value(event.when, event.site, True)
                self.other_threads.note_constant(event.results[0])
            return
        inputs = list(map(self.value_of, event.operands))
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
        is_constant, is_complex = True, False
        for operand, value in zip(event.operands, inputs, strict=False):
            if value:
                is_constant &= value.is_constant
                is_complex |= operand._placed.dtype.kind == "c"
        outputs: list[Value | None] = []
        for result in event.results:
            kind, value = result._placed.dtype.kind, None
            if kind in "fc":
                value = self.values[result._id] = Value(event.when, event.site, is_constant)
                is_complex |= kind == "c"
            outputs.append(value)
        if any(outputs):
            self.nodes.append(
                Node(event, _COMPLEX if is_complex else rule or _NO_RULE, inputs, outputs)
            )

    def _record_write(self, event: Event, inputs: list[Value | None]) -> None:
        """`total += x` is followed as `total = total + x`, if nothing else can see the write."""
        target = event.operands[0]
        storage = storage_of(target)
        plain = event.op.out_of_place
        if plain is None or storage.has_views or target._id in self._watched:
            for each in storage.parts or [storage]:
                self._untracked_writes.setdefault(each, []).extend(filter(None, inputs[1:]))
            return
        rule = registered_rules.get(plain) or plain.gradient
        self._add(replace(event, op=plain, results=[target]), rule, inputs)

    def _record_assignment(self, event: Event) -> None:
        stub, given = event.operands
        earlier = self._assigned.pop(stub._id, None)
        kept = None if event.attributes["mode"] == variables.SET else earlier
        if cause := self.value_of(given):
            kept = self._barrier(
                replace(event, operands=()),
                [cause, *filter(None, [kept])],
                "Use that tensor in place of the variable, or assign af.stop_gradient of it",
            )
        if kept:
            self._assigned[stub._id] = kept


_NO_RULE = NotDifferentiable(
    "it has no gradient rule. Give it one with af.custom_gradient or af.register_gradient"
)
_COMPLEX = NotDifferentiable("it involves complex tensors, and gradients are for real ones")
_IN_PLACE = pseudo_op("the write in place", None)
_OTHER_THREADS = pseudo_op("the work of another thread or task that is used", None)


def leading_from(nodes: Sequence[Node], sources: set[Value]) -> set[Value]:
    """The values that depend on any of the sources."""
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(filter(None, node.outputs))
    return reached
