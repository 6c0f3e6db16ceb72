"""Runs calls of traced functions, whose instructions use tensor ids of their own."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from google.protobuf.message import DecodeError

from afield_core.errors import ProtocolError
from afield_core.failure import Failure
from afield_core.spec import Array
from afield_proto import limits
from afield_proto.encoding.bodies import Batch
from afield_proto.v1 import stream_pb2 as pb
from afield_service.backends.resident import fetched
from afield_service.worker.execution import compiling, decoder
from afield_service.worker.execution.compiling import Step, Stretch
from afield_service.worker.execution.failed_writes import FailedWrites
from afield_service.worker.execution.op_runner import OpRunner
from afield_service.worker.execution.quick import QuickOps
from afield_service.worker.execution.run_state import RunningCall, RunState
from afield_service.worker.ops.definition import Definition

# Runs words to their end, given the definitions and the constants.
RunWords: TypeAlias = Callable[[list[int], dict[int, Definition], list[Any]], None]


@dataclass(slots=True)
class _Whole:
    """A stretch that is all of a function, and so can work on the caller's own tensors."""

    stretch: Stretch
    # How many results a call has, and how many arguments with those.
    arity: tuple[int, int]
    # Where the arguments have the tensors that it takes, and from the last those that it gives.
    operand_places: list[int]
    result_places: list[int]


@dataclass(slots=True)
class _Program:
    """A traced function, decoded. Its commit assigns variables, and runs if the body succeeds."""

    definitions: dict[int, Definition]
    constants: list[Any]
    words: list[int]
    commit_at: int
    stretches: list[Stretch]
    whole: _Whole | None
    inputs: range
    outputs: list[int]
    watch: weakref.ref[Array]


class FunctionCalls:
    """Runs a context's calls of traced functions, and keeps their programs.

    It runs under the executor's lock: `run` on afield-executor, and `run_whole` in the hot loop.
    """

    def __init__(
        self,
        state: RunState,
        failed_writes: FailedWrites,
        define: Callable[[pb.Definition], Definition],
        run_words: RunWords,
        runner: OpRunner,
        quick: QuickOps,
    ) -> None:
        self._state, self._failed_writes = state, failed_writes
        self._define, self._run_words = define, run_words
        self._runner, self._quick = runner, quick
        # By the identity of the tensor that holds it, for as long as that lives.
        self._programs: dict[int, _Program] = {}
        # What has stopped `run_whole` part of the way, for `run` to go on from.
        self._error: Exception | None = None
        quick.run_call = self.run_whole

    def run_whole(self, call: Definition, arguments: list[int], below_ns: float) -> bool:
        """For the hot loop, which looks for cancels and poison. False leaves the call to `run`."""
        state, arrays = self._state, self._state.store.arrays
        try:
            whole = self._programs[id(arrays[arguments[call.results]])].whole
        except LookupError:
            return False
        if whole is None or whole.arity != (call.results, len(arguments)) or self._error:
            return False
        stretch = whole.stretch
        if stretch.ns >= below_ns or not self._admits(stretch):
            return False
        self._quick.latest = stretch.definitions[0]
        operands = []
        try:
            for place in whole.operand_places:
                operands.append(arrays[arguments[place]])
            made = stretch.run(*operands)
        except Exception as error:
            self._error = error
            return False
        for place in whole.result_places:
            arrays[arguments[place]] = made.pop()
        state.counters.ops += len(stretch.definitions)
        return True

    def run(self, call: Definition, arguments: list[int]) -> None:
        state, store = self._state, self._state.store
        error, self._error = self._error, None
        result_ids, operand_ids = arguments[: call.results], arguments[call.results :]
        code = store.get(operand_ids[0] if operand_ids else 0)
        if isinstance(code, Failure):
            store.failures.update(dict.fromkeys(result_ids, code))
            return
        program = self._programs.get(id(code)) or self._load(code)
        if (len(program.inputs), len(program.outputs)) != (len(operand_ids) - 1, call.results):
            raise ProtocolError("a call does not match its function's inputs and outputs")
        for local_id, given in zip(program.inputs, operand_ids[1:], strict=True):
            store.put(local_id, store.get(given, even_if_poisoned=True))

        state.set_call(running := RunningCall(call.site, result_ids))
        at = 0
        for stretch in program.stretches:
            if at < stretch.start:
                self._interpret(program, at, stretch.start)
            at = stretch.start
            if running.first_failure:
                break
            if error:
                at = self._recover(stretch, error)
            elif not (store.poisoned or state.stop_reason(result_ids)) and self._admits(stretch):
                at = self._run_stretch(stretch)
        self._finish(program, at, running)
        state.set_call(None)

        failure = running.first_failure
        for result_id, local_id in zip(result_ids, program.outputs, strict=False):
            store.put(result_id, failure or store.get(local_id, even_if_poisoned=True))
        # A commit that did not run has not released its operands.
        uncommitted: list[int] = program.words[program.commit_at :] if failure else []
        leftovers = [abs(word) for word in uncommitted if abs(word) >= program.inputs.start]
        for local_id in (*program.inputs, *program.outputs, *leftovers):
            store.release(local_id)

    def _finish(self, program: _Program, at: int, running: RunningCall) -> None:
        commit_at = program.commit_at
        if at < commit_at:
            self._interpret(program, at, commit_at)
        if running.first_failure:
            self._failed_writes.skip_assignment(program.words[commit_at:], running.first_failure)
        elif at < len(program.words):
            self._interpret(program, max(at, commit_at), len(program.words))

    def _interpret(self, program: _Program, start: int, end: int) -> None:
        self._run_words(program.words[start:end], program.definitions, program.constants)

    def _admits(self, stretch: Stretch) -> bool:
        """Whether its ops may run unwatched. It also counts their memory."""
        return not (
            self._state.timeline.is_on
            # A cancelled kernel may still be reading a write's target.
            or (stretch.writes and self._runner.kernel_thread.is_running)
            or self._state.account.note(stretch.footprint) < 0
        )

    def _run_stretch(self, stretch: Stretch) -> int:
        """Gives the place of the first instruction that it leaves to the executor."""
        store, arrays = self._state.store, self._state.store.arrays
        self._quick.latest = stretch.definitions[0]
        try:
            made = stretch.run(*[arrays[x] for x in stretch.takes])
        except Exception as error:
            return self._recover(stretch, error)
        arrays.update(zip(stretch.gives, made, strict=True))
        for tensor_id in stretch.releases:
            store.release(tensor_id)
        self._state.counters.ops += len(stretch.definitions)
        return stretch.end

    def _recover(self, stretch: Stretch, error: Exception) -> int:
        """As after the hot loop, the op is going to fail again in the runner, unless it writes."""
        step = stretch.recover(error, self._state.store)
        at = step.start if step else stretch.start
        if step and step.definition and step.definition.is_write:
            self._runner.fail_write(step.definition, list(step.operands), error)
            at = step.end
        # Its frames hold tensors, and a cycle would keep them until Python next collects.
        error.__traceback__ = None
        self._state.counters.ops += stretch.ops_before(at)
        return at

    def _load(self, code: Array) -> _Program:
        try:
            message = pb.Program.FromString(fetched(code).tobytes())
        except DecodeError as error:
            raise ProtocolError(f"a malformed function: {error}") from None
        definitions = {
            slot: self._define(definition)
            for slot, definition in enumerate(message.batch.definitions, pb.FIRST_SLOT)
        }
        batch = Batch.of(message.batch)
        words, constants = batch.packed.tolist(), batch.constants()
        steps = _steps_of(words, definitions)
        if message.commit_at not in (len(words), *(step.start for step in steps)):
            raise ProtocolError("a function's commit must start at an instruction")
        stretches = compiling.stretches(steps, constants)
        inputs = range(limits.FIRST_LOCAL_ID, limits.FIRST_LOCAL_ID + message.inputs)
        key, loaded, outputs = id(code), self._programs, list(message.outputs)
        loaded[key] = _Program(
            definitions,
            constants,
            words,
            message.commit_at,
            [each for each in stretches if each.start <= message.commit_at],
            _as_whole(stretches, len(words), inputs, outputs),
            inputs,
            outputs,
            weakref.ref(code, lambda _: loaded.pop(key, None)),
        )
        return loaded[key]


def _as_whole(
    stretches: list[Stretch], words: int, inputs: range, outputs: list[int]
) -> _Whole | None:
    if not stretches or ((stretch := stretches[0]).start, stretch.end) != (0, words):
        return None
    if sorted(stretch.gives) != sorted(outputs) or not all(x in inputs for x in stretch.takes):
        return None
    # A call's arguments are its results, the function's code, and its inputs.
    operand_places = [len(outputs) + 1 + inputs.index(x) for x in stretch.takes]
    arity = len(outputs), len(outputs) + 1 + len(inputs)
    return _Whole(stretch, arity, operand_places, [outputs.index(x) for x in stretch.gives[::-1]])


def _steps_of(words: list[int], definitions: dict[int, Definition]) -> list[Step]:
    steps, at = [], 0
    while at < len(words):
        known = definitions.get(words[at])
        if words[at] >= 0 and (known is None or known.is_call):
            raise ProtocolError("a function holds only ops and releases, and calls no other")
        end = decoder.end_of(words, at, known)
        if known:
            operands_at = at + 1 + known.results
            steps.append(Step(at, end, known, words[at + 1 : operands_at], words[operands_at:end]))
        else:
            steps.append(Step(at, end, None, released=[-words[at]]))
        at = end
    return steps
