"""Runs one context's instructions in order, on that context's thread."""

from collections.abc import Callable
from typing import Any

import numpy as np

from afield_core.errors import CancelledError, ContextLostError, ProtocolError
from afield_core.failure import Failure
from afield_core.op import Effect
from afield_core.spec import Array
from afield_proto import codec, limits
from afield_proto.transfer import Outcome
from afield_proto.v1 import stream_pb2 as pb
from afield_service.worker.allocator import Allocator
from afield_service.worker.definition import Definition
from afield_service.worker.exchange import CLIENT, Exchange
from afield_service.worker.scopes import Scope, Scopes
from afield_service.worker.store import Store, storage_of


class Executor:
    def __init__(
        self, worker_name: str, store: Store, scopes: Scopes, exchange: Exchange, memory: Allocator
    ) -> None:
        self._worker_name = worker_name
        self._store, self._scopes, self._exchange, self._memory = store, scopes, exchange, memory
        self._scope = scopes.initial
        self._definitions: dict[int, Definition] = {}
        self._batch = pb.Batch()
        # Each opcode's handler, and the number of its arguments.
        self._controls: dict[int, tuple[Callable[..., None], int]] = {
            pb.DEFINE: (self._define, 2),
            pb.ENTER: (self._enter, 1),
            pb.RETIRE: (scopes.retire, 1),
            pb.SYNC: (self._sync, 1),
            pb.DESCRIBE: (self._describe, 2),
            pb.READ: (self._read, 2),
            pb.SEND: (self._send, 3),
            pb.RECEIVE: (self._receive, 2),
            pb.MEASURE: (self._measure, 1),
        }

    def run(self, batch: pb.Batch) -> None:
        packed = batch.words
        if len(packed) % 8:
            raise ProtocolError("a batch must hold whole 64-bit words")
        words: list[int] = np.frombuffer(packed, "<i8").tolist()
        constants = [codec.read_value(constant) for constant in batch.constants]
        if not all(
            isinstance(constant, int | float | complex | np.generic) for constant in constants
        ):
            raise ProtocolError("an operand must be a tensor or a scalar")
        self._batch = batch
        arrays, failures, damaged = self._store.arrays, self._store.failures, self._store.damaged
        definitions, scope, ndarray = self._definitions, self._scope, np.ndarray
        at, end = 0, len(words)
        while at < end:
            word = words[at]
            if word < 0:
                if arrays.pop(-word, None) is None:
                    failures.pop(-word, None)
                at += 1
                continue
            definition = definitions.get(word)
            if definition is None:
                at = self._control(words, at)
                scope = self._scope
                continue
            start, at = at, at + definition.words
            if at > end:
                raise ProtocolError("the batch ends in the middle of an instruction")
            if definition.is_quick and scope.reason is None and not damaged:
                try:
                    result = definition.kernel(
                        *[arrays[n] if n > 0 else constants[-n] for n in words[start + 2 : at]]
                    )
                except Exception:
                    # Whatever went wrong does so again below, where it is given its name.
                    pass
                else:
                    if type(result) is not ndarray:
                        [result] = _as_results(result, 1)
                    arrays[words[start + 1]] = result
                    del result
                    continue
            self._run_op(definition, words[start + 1 : at], constants)

    def _run_op(self, definition: Definition, arguments: list[int], constants: list[Any]) -> None:
        if self._exchange.is_closed:
            raise ContextLostError("the context has ended")
        store, effect = self._store, definition.op.effect
        result_ids = arguments[: definition.results]
        # A view of a failed storage stays an alias of it, and an assignment may mend it.
        spares_first = effect in (Effect.VIEW, Effect.ASSIGN)
        try:
            operands = [
                store.get(n, even_if_damaged=spares_first and not index) if n > 0 else constants[-n]
                for index, n in enumerate(arguments[definition.results :])
            ]
        except IndexError:
            raise ProtocolError("an operand names a constant that the batch lacks") from None
        outcome = self._attempt(definition, operands)
        if isinstance(outcome, Failure):
            store.failures.update(dict.fromkeys(result_ids, outcome))
            if definition.is_write and arguments[0] in store.arrays:
                store.damage(store.arrays[arguments[0]], outcome)
            return
        store.arrays.update(zip(result_ids, outcome, strict=True))
        if spares_first and operands and isinstance(operands[0], np.ndarray):
            self._carry_damage(definition, operands, outcome)

    def _attempt(self, definition: Definition, operands: list[Any]) -> list[Array] | Failure:
        for operand in operands:
            if isinstance(operand, Failure):
                self._report(operand, first_hand=False)
                return operand
        scope = self._scope
        if scope.reason and definition.op.effect is not Effect.VIEW:
            return self._failure(scope.reason, definition)
        try:
            if definition.op.effect is not Effect.VIEW:
                self._memory.admit(definition.result_bytes)
            returned = definition.kernel(*operands)
            return _as_results(returned, definition.results)
        except Exception as error:
            failure = self._failure(error, definition)
        self._report(failure, first_hand=True)
        return failure

    def _carry_damage(
        self, definition: Definition, operands: list[Any], results: list[Array]
    ) -> None:
        store, (first, *others) = self._store, operands
        if not (failure := store.damage_of(first)):
            return
        if definition.is_write:
            store.note_overwrite(first, lambda flags: definition.kernel(flags, True, *others[1:]))
        for result in results:
            if storage_of(result) is not storage_of(first):
                store.damage(result, failure)

    def _failure(self, error: Exception, definition: Definition) -> Failure:
        return Failure.of(error, definition.op.name, definition.site, self._worker_name)

    def _report(self, failure: Failure, *, first_hand: bool) -> None:
        scope = self._scope
        if scope.reason or (scope.has_reported_failure and not first_hand):
            return
        scope.has_reported_failure = True
        lineage = scope.lineage
        incident = pb.Incident(
            failure=codec.write_failure(failure),
            scopes=[ancestor.id for ancestor in lineage],
            first_hand=first_hand,
        )
        self._exchange.answer(pb.Parcel(incidents=[incident]))
        for ancestor in lineage:
            if ancestor.fail_fast:
                ancestor.cancel(CancelledError(failure.as_reason))

    def _control(self, words: list[int], at: int) -> int:
        if words[at] not in self._controls:
            raise ProtocolError(f"{words[at]} is neither an opcode nor a defined slot")
        handler, count = self._controls[words[at]]
        arguments = words[at + 1 : at + 1 + count]
        if len(arguments) < count:
            raise ProtocolError("the batch ends in the middle of an instruction")
        handler(*arguments)
        return at + 1 + count

    def _define(self, slot: int, index: int) -> None:
        if not 0 <= slot - pb.FIRST_SLOT < limits.DEFINITION_SLOTS:
            raise ProtocolError(f"there is no slot {slot}")
        if not 0 <= index < len(self._batch.definitions):
            raise ProtocolError(f"the batch has no definition {index}")
        self._definitions[slot] = Definition(self._batch.definitions[index])

    def _enter(self, scope_id: int) -> None:
        self._scope = self._scopes[scope_id]

    def _sync(self, request: int) -> None:
        self._exchange.answer(pb.Parcel(answers=[pb.Answer(request=request)]))

    def _measure(self, request: int) -> None:
        answer = pb.Answer(request=request, usage=self._store.usage())
        self._exchange.answer(pb.Parcel(answers=[answer]))

    def _describe(self, request: int, tensor_id: int) -> None:
        outcome, parcel = self._store.get(tensor_id), pb.Parcel()
        answer = parcel.answers.add(request=request)
        if isinstance(outcome, Failure):
            answer.failure.CopyFrom(codec.write_failure(outcome))
        else:
            codec.write_spec(outcome.shape, outcome.dtype, answer.spec)
        self._exchange.answer(parcel)

    def _read(self, request: int, tensor_id: int) -> None:
        self._send(request, tensor_id, CLIENT)

    def _send(self, transfer_id: int, tensor_id: int, peer: int) -> None:
        outcome, scope = self._store.get(tensor_id), self._scope
        try:
            self._exchange.send(transfer_id, outcome, peer, scope)
        except (MemoryError, TypeError) as error:
            failure = Failure.of(error, "send", "", self._worker_name)
            self._exchange.send(transfer_id, failure, peer, scope)

    def _receive(self, transfer_id: int, peer: int) -> None:
        scope: Scope = self._scope
        outcome: Outcome | None = self._exchange.receive(transfer_id, peer, scope)
        if outcome is None:
            assert scope.reason
            outcome = Failure.of(scope.reason)
        elif isinstance(outcome, Failure):
            # One that names no worker arose on the way here, and nobody has reported it.
            first_hand = not outcome.worker and not outcome.is_cancel
            if first_hand:
                outcome = outcome._replace(op="receive", worker=self._worker_name)
            self._report(outcome, first_hand=first_hand)
        self._store.put(transfer_id, outcome)


def _as_results(returned: Any, count: int) -> list[Array]:
    if not count:
        return []
    several = returned if isinstance(returned, list | tuple) else [returned]
    results = [np.asarray(each) for each in several]
    if len(results) != count:
        raise RuntimeError(f"the kernel gave {len(results)} results where {count} were due")
    return results
