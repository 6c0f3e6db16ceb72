"""Runs calls of traced functions, whose instructions use tensor ids of their own."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from google.protobuf.message import DecodeError

from afield_core.errors import ProtocolError
from afield_core.failure import Failure
from afield_core.spec import Array
from afield_proto import limits
from afield_proto.encoding.bodies import Batch
from afield_proto.v1 import stream_pb2 as pb
from afield_service.backends.resident import fetched
from afield_service.worker.execution import decoder
from afield_service.worker.execution.failed_writes import FailedWrites
from afield_service.worker.execution.run_state import RunningCall, RunState
from afield_service.worker.ops.definition import Definition

# Runs words to their end, given the definitions and the constants.
RunWords: TypeAlias = Callable[[list[int], dict[int, Definition], list[Any]], None]


class _Program(NamedTuple):
    """A traced function, decoded. Its commit assigns variables, and runs if the body succeeds."""

    definitions: dict[int, Definition]
    constants: list[Any]
    body: list[int]
    commit: list[int]
    inputs: range
    outputs: list[int]
    watch: weakref.ref[Array]


class FunctionCalls:
    """Runs a context's calls of traced functions, on afield-executor, and keeps their programs."""

    def __init__(
        self,
        state: RunState,
        failed_writes: FailedWrites,
        define: Callable[[pb.Definition], Definition],
        run_words: RunWords,
    ) -> None:
        self._state, self._failed_writes = state, failed_writes
        self._define, self._run_words = define, run_words
        # By the identity of the tensor that holds it, for as long as that lives.
        self._programs: dict[int, _Program] = {}

    def run(self, call: Definition, arguments: list[int]) -> None:
        state, store = self._state, self._state.store
        result_ids, operand_ids = arguments[: call.results], arguments[call.results :]
        code = store.get(operand_ids[0] if operand_ids else 0)
        if isinstance(code, Failure):
            store.failures.update(dict.fromkeys(result_ids, code))
            return
        program = self._programs.get(id(code)) or self._load(code)
        if (len(program.inputs), len(program.outputs)) != (len(operand_ids) - 1, call.results):
            raise ProtocolError("a call does not match its function's inputs and outputs")
        arrays = store.arrays
        for local_id, given in zip(program.inputs, operand_ids[1:], strict=False):
            if given in arrays:
                arrays[local_id] = arrays[given]
            else:
                store.put(local_id, store.get(given))

        state.set_call(running := RunningCall(call.site, result_ids))
        self._run_words(program.body, program.definitions, program.constants)
        if running.first_failure is None:
            self._run_words(program.commit, program.definitions, program.constants)
        else:
            self._failed_writes.skip_assignment(program.commit, running.first_failure)
        state.set_call(None)

        failure = running.first_failure
        for result_id, local_id in zip(result_ids, program.outputs, strict=False):
            store.put(result_id, failure or store.get(local_id, even_if_poisoned=True))
        # A commit that did not run has not released its operands.
        uncommitted: list[int] = program.commit if failure else []
        leftovers = [abs(word) for word in uncommitted if abs(word) >= program.inputs.start]
        for local_id in (*program.inputs, *program.outputs, *leftovers):
            store.release(local_id)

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
        words, at = batch.packed.tolist(), 0
        starts = {len(words)}
        while at < len(words):
            starts.add(at)
            known = definitions.get(words[at])
            if words[at] >= 0 and (known is None or known.is_call):
                raise ProtocolError("a function holds only ops and releases, and calls no other")
            at = decoder.end_of(words, at, known)
        if message.commit_at not in starts:
            raise ProtocolError("a function's commit must start at an instruction")
        key, loaded, first = id(code), self._programs, limits.FIRST_LOCAL_ID
        loaded[key] = _Program(
            definitions,
            batch.constants(),
            words[: message.commit_at],
            words[message.commit_at :],
            range(first, first + message.inputs),
            list(message.outputs),
            weakref.ref(code, lambda _: loaded.pop(key, None)),
        )
        return loaded[key]
