"""Splits a batch's words into instructions. Only the executor's hot loop does that for itself.

An instruction starts with a released tensor's id, negated, or an opcode, or a definition's slot.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from afield_core.errors import ProtocolError
from afield_proto.encoding.bodies import Batch
from afield_proto.v1 import stream_pb2 as pb
from afield_service.worker.ops.definition import OpSummary

# By opcode: the length of its instruction, with the opcode.
WORDS: dict[int, int] = {
    pb.OVERTAKE: 1,
    **dict.fromkeys((pb.ENTER, pb.RETIRE, pb.AT, pb.RAISED, pb.RECORD, pb.JOINT), 2),
    **dict.fromkeys((pb.SYNC, pb.WAIT, pb.MEASURE, pb.COLLECT), 2),
    **dict.fromkeys((pb.DEFINE, pb.DESCRIBE, pb.CHECK, pb.READ, pb.RECEIVE, pb.ALIAS), 3),
    **dict.fromkeys((pb.AUDIT, pb.SETTLE), 3),
    **dict.fromkeys((pb.SEND, pb.RECEIVE_ON), 4),
}
_ABOUT_TENSORS = pb.AUDIT, pb.CHECK, pb.DESCRIBE, pb.READ, pb.SETTLE
_ALIAS = OpSummary(pb.Definition(role=pb.Definition.VIEWS, operands=1, results=1))


class Instruction(NamedTuple):
    """An op, a transfer or a release, decoded for those who look at queued work."""

    results: Sequence[int] = ()
    operands: Sequence[int] = ()
    # For an op.
    summary: OpSummary | None = None
    # The worker that a SEND goes to, or that a RECEIVE waits for.
    peer: int = 0
    released: int = 0
    # Its scope, if that is another than the one in force now.
    scope_id: int | None = None


def end_of(words: list[int], at: int, op: OpSummary | None) -> int:
    """Where the instruction that starts at `at` ends. `op` is what its slot holds, if it is one."""
    if (word := words[at]) < 0:
        return at + 1
    if op is None and word not in WORDS:
        raise ProtocolError(f"{word} is neither an opcode nor a defined slot")
    if (end := at + (op.words if op else WORDS[word])) > len(words):
        raise ProtocolError("the batch ends in the middle of an instruction")
    return end


def with_constants(
    op: OpSummary, arguments: list[int], constants: list[Any]
) -> tuple[list[int], list[Any]]:
    """An op's arguments, with its integers moved to a list of constants of its own."""
    first = len(arguments) - op.integers
    words, own = arguments[:first], arguments[first:]
    for place in range(op.results, first):
        if words[place] <= 0:
            if -words[place] >= len(constants):
                raise ProtocolError("an operand names a constant that the batch lacks")
            own.append(constants[-words[place]])
            words[place] = 1 - len(own)
    return [*words, *range(0, -op.integers, -1)], own


def op_instruction(op: OpSummary, arguments: list[int], scope_id: int | None = None) -> Instruction:
    return Instruction(arguments[: op.results], arguments[op.results :], op, scope_id=scope_id)


def decode(
    batches: list[Batch], slots: Mapping[int, OpSummary], done: int, *, has_all_uses: bool = False
) -> Iterator[Instruction]:
    """The instructions after the first batch's `done` words, given the slots at its start.

    With `has_all_uses`, a question about a tensor is among them, with that for its operand.
    """
    ops, scope_id = dict(slots), None
    # The executor ends the context at a malformed instruction, so nothing after one will run.
    with contextlib.suppress(ProtocolError):
        for batch in batches:
            words, at = batch.packed.tolist(), 0
            while at < len(words):
                word, op = words[at], ops.get(words[at])
                end = end_of(words, at, op)
                arguments, at = words[at + 1 : end], end
                if word == pb.DEFINE and 0 <= arguments[1] < len(batch.definitions):
                    ops[arguments[0]] = OpSummary(batch.definitions[arguments[1]])
                elif at <= done:
                    continue
                elif op:
                    yield op_instruction(op, arguments[: len(arguments) - op.integers], scope_id)
                elif word < 0:
                    yield Instruction(released=-word)
                elif word == pb.ENTER:
                    scope_id = arguments[0]
                elif word == pb.ALIAS:
                    yield op_instruction(_ALIAS, arguments, scope_id)
                elif word == pb.SEND:
                    transfer_id, tensor_id, peer = arguments
                    yield Instruction([transfer_id], [tensor_id], peer=peer, scope_id=scope_id)
                elif word in (pb.RECEIVE, pb.RECEIVE_ON):
                    yield Instruction(arguments[:1], peer=arguments[1], scope_id=scope_id)
                elif has_all_uses and word in _ABOUT_TENSORS:
                    yield Instruction(operands=arguments)
            done = 0
