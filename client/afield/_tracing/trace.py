"""Records the ops that a function issues while `af.function` traces it, and sends none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from afield import _dispatch
from afield._array.tensor import Tensor
from afield._dispatch import planning, transfer
from afield._dispatch.call_site import site_of
from afield._dispatch.handle import Handle
from afield._dispatch.recording import WRITES, Event, Storage, storage_of, tell_tapes
from afield._runtime import ambient_state
from afield._runtime.device import Device, DeviceGroup
from afield._runtime.waiting import next_id
from afield._variable import updates
from afield._variable.updates import PendingUpdates, Update
from afield_core.errors import TracingError
from afield_core.op import Effect, Op
from afield_core.ops import variables
from afield_core.ops.elementwise import COPY
from afield_core.spec import Array, Spec
from afield_proto.v1 import stream_pb2 as pb

if TYPE_CHECKING:
    from afield._variable.variable import Variable


class Traced(Tensor):
    """A tensor that has a shape and a dtype, and no values until its function is called."""

    __slots__ = ("_site", "_trace")
    _site: str
    _trace: object

    def wait(self, timeout: float | str | None = None) -> Any:
        return Tensor.wait(self._as_operand(), timeout)

    def __await__(self) -> Any:
        return Tensor.__await__(self._as_operand())

    def to_device(self, device: Device, /, *, stream: None = None) -> Tensor:
        return transfer.copy(self._as_operand(), device)

    def _as_operand(self) -> Tensor:
        ambient = ambient_state.current.get()
        if ambient.trace and ambient.trace.identity is self._trace:
            return self
        if ambient.bindings and self._id in ambient.bindings:
            return ambient.bindings[self._id]
        raise TracingError(
            f"the tensor from {self._site} has leaked out of an af.function, and has no values. "
            "Return it from the function instead of storing it."
        )


class Step(NamedTuple):
    """One op of a trace: its definition, its results and its operands."""

    definition: pb.Definition
    results: list[Traced]
    operands: list[Any]


class Trace:
    """The ops, captured tensors and assignments of one run of a function's Python.

    While it is in force, dispatch hands it each op in place of queueing it.
    """

    def __init__(self, device: Device) -> None:
        # Its tensors hold this and not the trace, so that a leaked one keeps nothing else alive.
        self.identity = object()
        self.steps: list[Step] = []
        # What a tape would have heard, for one that is open when the function is called.
        self.events: list[Event] = []
        self.captured: dict[int, Tensor] = {}
        self.assignments: dict[int, PendingUpdates] = {}
        self.written: dict[Storage, str] = {}
        # Those of them that were written between the making of a tape and its gradients.
        self.written_under_tape: dict[Storage, str] = {}
        self.outlives = False
        self.has_gradients = False
        # Copies that are needed only if their source is written later.
        self.snapshots: dict[int, Tensor] = {}
        self._usual_device = device
        self._required_device: Device | None = None
        self._scope = ambient_state.current.get().scope

    @property
    def device(self) -> Device:
        return self._required_device or self._usual_device

    def new_tensor(self, spec: Spec, site: str) -> Traced:
        tensor = object.__new__(Traced)
        tensor.__del__ = tuple  # type: ignore[assignment]
        tensor._id, tensor._storage, tensor._origin = next_id(), None, None
        tensor._set_spec(spec, self._usual_device)
        tensor._site, tensor._trace = site, self.identity
        return tensor

    def record(self, event: Event) -> None:
        self.events.append(event)

    def issue(
        self,
        op: Op,
        given: Sequence[Any],
        named: Device | None,
        attributes: Mapping[str, Any],
        caller: FrameType,
    ) -> Any:
        ambient, site = ambient_state.current.get(), site_of(caller)
        if ambient.scope is not self._scope:
            raise TracingError(
                "a call of an af.function belongs to one manager. Enter the manager outside it."
            )
        self.request_device(named)
        if any(isinstance(x, Handle) and type(x.device) is DeviceGroup for x in given):
            self.meet_group()
        operands = [_dispatch.as_operand(operand) for operand in given]
        if op.effect is not Effect.FRESH and not isinstance(operands[0], Handle):
            operands[0] = self.upload(np.asarray(operands[0]))
        inference = planning.infer(op, operands, attributes)
        if inference.specs is None:
            raise TracingError(
                f"the shape that {op.name} gives depends on the values, which af.function does "
                "not have. Use af.where and a fixed shape, or do this outside the function."
            )
        operands = [self._constant(x) if isinstance(x, np.ndarray) else x for x in operands]
        for operand in operands:
            if type(operand) is Tensor:
                self.captured[operand._id] = operand
        if op.effect is not Effect.FRESH and type(operands[0]) is Tensor:
            # On a copy, a write to it or through a view of it would be lost.
            self._require(operands[0].device)
        if op.effect in WRITES:
            self.written[storage_of(operands[0])] = site
        self.outlives |= op.outlives

        results = [self.new_tensor(spec, site) for spec in inference.specs]
        definition = pb.Definition(site=site)
        definition.MergeFrom(inference.definition)
        self.steps.append(Step(definition, results, operands))
        tell_tapes(op, operands, attributes, results, site)
        return results if inference.is_several else results[0]

    def meet_group(self) -> NoReturn:
        raise TracingError(
            "this af.function was being traced for one worker when it met a group. Pass it a "
            "tensor that is on the group, or call it in `with af.device(group):`."
        )

    def request_device(self, device: Device | None) -> None:
        """An op or an upload names this device, which the function then has to run on."""
        if device is not None and device is not self._usual_device:
            self._require(device)

    def move(self, x: Handle, device: Device) -> Tensor:
        """It stays where the function runs, but is a copy wherever it would be one eagerly."""
        self.request_device(device)
        if device is x.device:
            return x._as_operand()
        moved = _dispatch.apply(COPY, x, order="K")
        moved._set_spec(moved._spec, device)
        return moved

    def note_tape(self, made_at: int) -> None:
        """A tape from that time is asked for gradients."""
        self.has_gradients = True
        for storage, site in self.written.items():
            if storage.written_at > made_at:
                self.written_under_tape[storage] = site

    def upload(self, array: Array) -> Tensor:
        """Each call gets a copy of its own, which it may write to or return."""
        return _dispatch.apply(COPY, self._constant(array), order="K")

    def read(self, variable: Variable) -> Tensor:
        self._require(variable.device)
        pending = self.assignments.get(variable._id)
        if pending is None:
            return _dispatch.apply(variables.READ, variable._stub)
        with ambient_state.changed(tapes=()):
            value = pending.value()
        return _dispatch.apply(variables.READ, variable._stub, value)

    def assign(self, variable: Variable, update: Update) -> None:
        """It takes effect when the function ends."""
        self._require(variable.device)
        self.outlives |= variable.container is not None
        pending = self.assignments.setdefault(variable._id, PendingUpdates(variable))
        with ambient_state.changed(tapes=()):
            value, *indices = map(self._snapshot, (update.value, *update.indices))
            pending.add(update._replace(value=value, indices=indices))

    def _snapshot(self, operand: Any) -> Any:
        if isinstance(operand, np.ndarray):
            return self._constant(operand)
        if isinstance(operand, Tensor):
            source = operand._as_operand()
            operand = source.copy("K")
            self.snapshots[operand._id] = source
        return operand

    def commit(self) -> Step | None:
        """The step that makes all the assignments."""
        if not self.assignments:
            return None
        updates.commit([(each.variable, each.updates) for each in self.assignments.values()])
        return self.steps.pop()

    def refuse_read(self) -> NoReturn:
        raise TracingError(
            "a tensor's values cannot be read inside af.function, whose Python runs once, before "
            "there are any. Return the tensor and read it outside, or choose with af.where."
        )

    def _constant(self, array: Array) -> Tensor:
        return transfer.upload_whole(array, self.device, is_uncancellable=True)

    def _require(self, device: Device) -> None:
        if type(device) is DeviceGroup:
            self.meet_group()
        if self._required_device not in (None, device):
            raise TracingError(
                f"an af.function runs on one device, and this one needs both "
                f"{self._required_device} and {device}. Make a function for each."
            )
        self._required_device = device
