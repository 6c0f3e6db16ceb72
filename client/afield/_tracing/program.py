"""A finished trace, which is uploaded to its worker once and called with one instruction."""

import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from afield._array.tensor import Tensor
from afield._dispatch import apply, transfer
from afield._dispatch.call_site import calling_site
from afield._dispatch.handle import Handle
from afield._dispatch.recording import Storage, before_write, share_storage, storage_of, tell_tapes
from afield._runtime import ambient_state
from afield._runtime.waiting import next_id
from afield._tracing.trace import Step, Trace, Traced
from afield_core.errors import GradientError, TracingError
from afield_core.ops import stateful
from afield_core.spec import Spec
from afield_proto import limits
from afield_proto.encoding import codec
from afield_proto.v1 import stream_pb2 as pb


class _Registered:
    """A trace that has been uploaded to its worker, and the op that runs it."""

    def __init__(
        self, trace: Trace, steps: list[Step], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        self.outputs = outputs
        message = _encode(steps, bool(trace.assignments), inputs, outputs)
        for definition in message.batch.definitions:
            definition.device = trace.device._index
        data = np.frombuffer(message.SerializeToString(), np.uint8)
        self.code = transfer.upload_whole(data, trace.device, is_uncancellable=True)
        specs: list[Spec] = [output._spec for output in outputs]
        cost_ns = sum(step.definition.cost_ns for step in steps)
        self.op = replace(
            stateful.CALL_FUNCTION,
            # One result that is not in a list takes the quickest way into the queue.
            infer=lambda *operands: specs[0] if len(specs) == 1 else specs,
            cost=lambda *operands: cost_ns,
            outlives=trace.outlives,
            assigns=bool(trace.assignments) or any(x._storage in trace.written for x in inputs),
            shared_assignments=sum(bool(x.variable.container) for x in trace.assignments.values()),
        )


class Program:
    """A finished trace that can be called on real tensors.

    The user's threads share it with no lock. If two find it unregistered, each uploads a copy.
    """

    def __init__(self, trace: Trace, parameters: list[Traced], returned: list[Any]) -> None:
        """Made while the trace is still in force. `returned` has the leaves of the result."""
        commit = trace.commit()
        self._trace, self._parameters, self._returned = trace, parameters, returned
        self._steps = _without_spare_copies(trace, [*trace.steps, *filter(None, [commit])])
        self._device = trace.device
        self._captured = list(trace.captured.values())
        self._made = {x._id: x for step in self._steps for x in step.results}
        self._outputs = {x._id: x for x in returned if type(x) is Traced and x._id in self._made}
        # Each leaf of the result is a tensor that it has made, and comes just once.
        self._returns_outputs = len(self._outputs) == len(returned)
        # By whether a tape is open.
        self._registered: dict[bool, _Registered] = {}
        self._shares_storage = bool(trace.written) or any(
            x._storage for x in returned if isinstance(x, Traced)
        )

    def call(self, arguments: list[Tensor], uploaded: list[int]) -> list[Any]:
        """The leaves of the result. `uploaded` has the places of what came as NumPy arrays."""
        trace, tapes = self._trace, ambient_state.current.get().tapes
        for place in uploaded:
            if (storage := self._parameters[place]._storage) in trace.written:
                raise TracingError(
                    f"the write at {trace.written[storage]} goes to a NumPy argument, where the "
                    "caller would not see it. Pass a tensor, or write to a copy."
                )
        if trace.written_under_tape:
            self._refuse_hidden_writes(arguments)
        originals: dict[int, Tensor] = {}
        for argument in arguments:
            if argument._placed.device is not self._device:
                originals = self._bring_over(arguments)
                break
        registered = self._registered.get(bool(tapes)) or self._register(bool(tapes))
        given: Any
        inputs = registered.code, *arguments, *self._captured
        if trace.written:
            given = zip((*self._parameters, *self._captured), inputs[1:], strict=True)
            before_write([real for x, real in given if x._storage in trace.written])
        if tapes:
            with ambient_state.changed(tapes=()):
                given = apply(registered.op, *inputs, device=self._device)
        else:
            given = apply(registered.op, *inputs, device=self._device)
        results: list[Tensor] = given if type(given) is list else [given]
        if self._returns_outputs and not (tapes or self._shares_storage):
            return results
        traced = (*self._parameters, *registered.outputs)
        bindings = {x._id: real for x, real in zip(traced, arguments + results, strict=True)}
        if tapes:
            self._replay(bindings)
        elif self._shares_storage:
            self._propagate_storage(traced, bindings)
        if originals:
            self._protect_views_of_copies(originals, bindings)
            bindings = bindings | originals
        return [bindings[x._id] if type(x) is Traced else x for x in self._returned]

    def _bring_over(self, arguments: list[Tensor]) -> dict[int, Tensor]:
        """Put copies in the place of those on other devices. Gives those by their parameter."""
        originals = {}
        for place, parameter in enumerate(self._parameters):
            if arguments[place].device is not self._device:
                if parameter._storage in self._trace.written:
                    raise TracingError(
                        f"the function runs on {self._device}, and cannot write in place to an "
                        f"argument on {arguments[place].device}"
                    )
                originals[parameter._id] = arguments[place]
                arguments[place] = arguments[place].to_device(self._device)
        return originals

    def _protect_views_of_copies(
        self, originals: dict[int, Tensor], bindings: dict[int, Tensor]
    ) -> None:
        """A write through a view of an argument's copy would not reach the argument."""
        storages = {x._storage for x in self._parameters if x._id in originals and x._storage}
        for x in self._returned:
            if type(x) is Traced and x._storage in storages:
                view = bindings[x._id]
                view._set_spec(view._spec._replace(readonly=True))

    def _refuse_hidden_writes(self, arguments: list[Tensor]) -> None:
        """A tape inside the function took each parameter for a storage of its own."""
        seen: dict[object, Tensor] = {}
        traced, given = [*self._parameters, *self._captured], [*arguments, *self._captured]
        sites = self._trace.written_under_tape
        for x, real in zip(traced, given, strict=True):
            first = seen.setdefault(real._storage or real._id, x)
            if first._storage is not x._storage:
                for storage in (first._storage, x._storage):
                    if storage in sites:
                        raise GradientError(
                            f"the write at {sites[storage]} goes to a tensor that shares memory "
                            "with another input of the function, which the tape inside it cannot "
                            "see. Pass a copy."
                        )

    def _register(self, for_tapes: bool) -> _Registered:
        """A backward pass may need any of the tensors, so for tapes it returns them all."""
        outputs = list((self._made if for_tapes else self._outputs).values())
        inputs = [*self._parameters, *self._captured]
        self._registered[for_tapes] = _Registered(self._trace, self._steps, inputs, outputs)
        return self._registered[for_tapes]

    def _replay(self, bindings: dict[int, Tensor]) -> None:
        """Tell the tapes what they would have heard from the Python."""
        called_at = calling_site()
        for event in self._trace.events:
            if all(result._id in bindings for result in event.results):
                operands = [
                    bindings.get(x._id, x) if isinstance(x, Handle) else x for x in event.operands
                ]
                results = [bindings[result._id] for result in event.results]
                site = f"{event.site}, called at {called_at}"
                tell_tapes(event.op, operands, event.attributes, results, site, bindings)

    def _propagate_storage(self, traced: Sequence[Tensor], bindings: dict[int, Tensor]) -> None:
        """Note the writes, and the results that may be views, for tapes that are still to ask."""
        storages: dict[Storage | None, Storage] = {
            x._storage: x._storage for x in self._captured if x._storage
        }
        for x in traced:
            if x._storage in storages and x._id in self._made:
                share_storage(bindings[x._id], storages[x._storage])
            elif x._storage:
                storages[x._storage] = storage_of(bindings[x._id])
        for written, site in self._trace.written.items():
            if written in storages:
                storages[written].note_write(next_id(), site)


def _without_spare_copies(trace: Trace, steps: list[Step]) -> list[Step]:
    # Two arguments may be views of one tensor, so any write at all makes the copies needed.
    sources = {} if trace.written else trace.snapshots
    return [
        step._replace(
            operands=[sources.get(x._id, x) if isinstance(x, Handle) else x for x in step.operands]
        )
        for step in steps
        if not (step.results and step.results[0]._id in sources)
    ]


def _encode(
    steps: list[Step], ends_in_commit: bool, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> pb.Program:
    made = [result for step in steps for result in step.results]
    local = {x._id: limits.FIRST_LOCAL_ID + n for n, x in enumerate([*inputs, *made])}
    last_use = {
        x._id: index
        for index, step in enumerate(steps)
        for x in (*step.operands, *step.results)
        if isinstance(x, Handle)
    }
    kept = {x._id for x in (*inputs, *outputs)}
    message = pb.Program(inputs=len(inputs), outputs=[local[x._id] for x in outputs])
    batch, words = message.batch, list[int]()
    for index, (definition, results, operands) in enumerate(steps):
        if ends_in_commit and index == len(steps) - 1:
            message.commit_at = len(words)
        batch.definitions.append(definition)
        words += [pb.FIRST_SLOT + index, *(local[x._id] for x in results)]
        for operand in operands:
            if isinstance(operand, Handle):
                words.append(local[operand._id])
            else:
                words.append(-len(batch.constants))
                codec.write_value(operand, batch.constants.add())
        used = {x._id for x in (*operands, *results) if isinstance(x, Handle)} - kept
        words += [-local[each] for each in sorted(used) if last_use[each] == index]
    batch.words = array.array("q", words).tobytes()
    if not ends_in_commit:
        message.commit_at = len(words)
    return message
