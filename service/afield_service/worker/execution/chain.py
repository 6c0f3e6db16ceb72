"""Holds back elementwise ops on large arrays, so that they can run fused."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from afield_core.op import Effect
from afield_core.ops import indexing
from afield_core.ops.rules.inference import broadcast
from afield_core.spec import Shape
from afield_service.backends.aliasing import may_overlap_itself
from afield_service.worker.execution import decoder
from afield_service.worker.execution.decoder import Instruction
from afield_service.worker.execution.run_state import RunState
from afield_service.worker.kernels import fused_reduction, fusion, reuse
from afield_service.worker.kernels.fused_program import Program, Step, program_for
from afield_service.worker.kernels.fused_write import FusedWrite
from afield_service.worker.ops.block_kernel import ASSIGNMENT
from afield_service.worker.ops.definition import Definition
from afield_service.worker.ops.kernel_env import KernelEnv

# An op with its arguments and its batch's constants, or the id of a released tensor.
Op: TypeAlias = tuple[Definition, list[int], list[Any]]
Held: TypeAlias = Op | int

_MOST_STEPS = 48
# Or a steady stream of small ops would hold a chain back for as long as it lasted.
_MOST_PASSED = 256

_broadcast = functools.lru_cache(1024)(broadcast)


class Chain:
    """Elementwise ops of one shape that wait until it is known which results anyone keeps.

    Its last op may be a write to a tensor from outside, or a large reduction. It then waits only
    for releases.

    It belongs to afield-executor. Other threads call only `instructions`, which reads a copy.
    """

    def __init__(self, state: RunState, first: Definition) -> None:
        self.first = self.latest = first
        self._state, self._store = state, state.store
        # The instructions as they came, releases too, in case they have to run one by one.
        self.held: list[Held] = []
        self.released: list[int] = []
        # By tensor id: the registers of its results, and those of its inputs as well.
        self.results: dict[int, int] = {}
        self._registers: dict[int, int] = {}
        # By register: an input, or None for a result.
        self._values: list[Any] = []
        self.steps: list[Step] = []
        self.write: Op | None = None
        self._reduction: Op | None = None
        self._shape: Shape = ()
        self.cost_ns = 0.0
        # How many ops have run ahead of it.
        self.passed = 0
        # The next transfer is one of a few rows, and worth waiting for.
        self.is_overtaken = False
        # Whether its ops are known to be on a piece of a spread tensor.
        self.is_of_a_piece = False

    @property
    def definitions(self) -> list[Definition]:
        return [held[0] for held in self.held if not isinstance(held, int)]

    @property
    def is_ended(self) -> bool:
        return bool(self.write or self._reduction)

    def instructions(self) -> list[Instruction]:
        return [
            Instruction(released=held)
            if isinstance(held, int)
            else decoder.op_instruction(*held[:2])
            for held in self.held.copy()
        ]

    def take(
        self, words: list[int], at: int, definitions: Mapping[int, Definition], constants: list[Any]
    ) -> int:
        """Take instructions up to the first that cannot join, and give that one's place.

        A statement on arrays of a megabyte takes as long as a few hundred calls. So this decodes
        for itself, and takes the slices between the ops as the hot loop would.
        """
        state, store, end = self._state, self._store, len(words)
        while at < end:
            word = words[at]
            if word < 0:
                if -word in self._registers or self.write or self._reduction:
                    self.held.append(-word)
                    self.released.append(-word)
                else:
                    store.release(-word)
                at += 1
                continue
            definition = definitions.get(word)
            if definition is None or self.write or self._reduction or store.poisoned:
                break
            if (following := at + definition.words) > end:
                break
            try:
                if definition.block_kernel:
                    if not self._add(definition, words[at + 1 : following], constants):
                        break
                elif definition.op is indexing.SETITEM:
                    if not self._add_assignment(definition, words[at + 1 : following], constants):
                        break
                elif definition.op is indexing.SLICE and definition.has_plain_index:
                    if self.passed >= _MOST_PASSED or state.timeline.is_on:
                        break
                    index = words[at + 3 : following]
                    view = definition.kernel(store.arrays[words[at + 2]], *index)
                    store.arrays[words[at + 1]] = np.asarray(view)
                    self.passed += 1
                    state.counters.ops += 1
                elif definition.ends_a_chain and words[at + 2] in self.results:
                    self._reduction = definition, words[at + 1 : following], constants
                    self.held.append(self._reduction)
                else:
                    break
            except Exception:
                # Whatever went wrong does so again in the runner, where it is given its name.
                break
            at = following
        return at

    def lets_pass(self, definition: Definition, arguments: list[int]) -> bool:
        """Whether an op runs ahead of the chain."""
        self.passed += 1
        is_view = definition.op.effect is Effect.VIEW
        # A large result may need the memory that a held-back release would free.
        has_room = definition.is_quick or not self.released
        is_light = is_view or (definition.is_brief and definition.only_computes and has_room)
        if not is_light or self.is_ended or self.passed > _MOST_PASSED:
            return False
        return self.results.keys().isdisjoint(arguments[: len(arguments) - definition.integers])

    def foresee_releases(self, queued: Iterable[Instruction]) -> bool:
        """Count the results as released that will be before any use. False if some may yet be."""
        held = self.results.keys() - self.released
        for each in queued:
            if not held:
                break
            if each.released in held:
                self.released.append(each.released)
            held -= {each.released, *each.operands}
        return not held

    def lets_overtake(self, sent_id: int) -> bool:
        """Whether a transfer runs ahead of the chain."""
        self.passed += 1
        is_asked, self.is_overtaken = self.is_overtaken, False
        has_room = not self.is_ended and self.passed <= _MOST_PASSED
        return is_asked and has_room and sent_id not in self.results

    def run(self, env: KernelEnv, *, may_write: bool) -> Sequence[Held]:
        """Put its results in the store. Gives the instructions that are left to run one by one."""
        try:
            env.check()
            return self._run(env, may_write)
        except fusion.HalfDone:
            raise
        except Exception:
            # One by one, the ops meet it again, and the failure gets its own op's line.
            return self.held
        finally:
            self._values.clear()

    def _add(self, definition: Definition, arguments: list[int], constants: list[Any]) -> bool:
        if len(self.steps) == _MOST_STEPS or definition.integers:
            return False
        registers, values, shape = self._registers, self._values, self._shape
        operands, shapes = [], []
        for number in arguments[definition.results :]:
            register = registers.get(number)
            if register is None:
                # If the op does not join after all, this is an input that no step uses.
                register = len(values)
                if number > 0:
                    values.append(self._store.arrays[number])
                    registers[number] = register
                else:
                    values.append(constants[-number])
            operands.append(register)
            value = values[register]
            shapes.append(shape if value is None else getattr(value, "shape", ()))
        shape = _broadcast(*shapes)
        if not shape or (shape != self._shape and (self.steps or 0 in shape)):
            return False
        held = definition, arguments, constants
        if not definition.is_write:
            result = self.results[arguments[0]] = registers[arguments[0]] = len(values)
            values.append(None)
        elif shapes[0] != shape:
            return False
        elif (target := values[result := operands[0]]) is not None:
            if may_overlap_itself(target):
                return False
            self.write, self.is_of_a_piece = held, definition.is_joint
        assert definition.block_kernel
        self.steps.append((definition.block_kernel, result, tuple(operands)))
        self.held.append(held)
        self._shape, self.latest = shape, definition
        # A definition may serve larger shapes too.
        self.cost_ns += min(definition.cost_ns, definition.element_ns * math.prod(shape))
        return True

    def _add_assignment(
        self, definition: Definition, arguments: list[int], constants: list[Any]
    ) -> bool:
        """Of one of the chain's results, to a slice of the same shape."""
        if arguments[1] not in self.results or not (select := definition.select_target):
            return False
        arrays = self._store.arrays
        if definition.has_plain_index:
            index: list[Any] = arguments[2:]
        else:
            numbers = arguments[2 : len(arguments) - definition.integers]
            index = [arrays[n] if n > 0 else constants[-n] for n in numbers]
            index += arguments[2 + len(numbers) :]
        view = select(arrays[arguments[0]], *index)
        if type(view) is not np.ndarray or view.shape != self._shape:
            return False
        if may_overlap_itself(view):
            return False
        target = len(self._values)
        self._values.append(view)
        self.steps.append((ASSIGNMENT, target, (target, self.results[arguments[1]])))
        self.write = definition, arguments, constants
        self.held.append(self.write)
        self.is_of_a_piece = definition.is_joint
        self.latest = definition
        self.cost_ns += view.size
        return True

    def _run(self, env: KernelEnv, may_write: bool) -> Sequence[Held]:
        steps, values, shape, cost_ns = self.steps, self._values, self._shape, self.cost_ns
        kept = self.results.copy()
        for tensor_id in self.released:
            kept.pop(tensor_id, None)
        if self._reduction:
            if not kept and self._reduce(self._reduction, env):
                return self.released
            # It runs by itself, before its operand is released.
            operand = self._reduction[1][1]
            kept[operand] = self.results[operand]
        write = self.write and FusedWrite(steps, values, [*kept.values()])
        program = write.program if write else program_for(steps, values, shape, [*kept.values()])
        if not (program.is_faithful or any(each.is_large for each in self.definitions)):
            return self.held
        left: list[Any] = [self._reduction, *self.released] if self._reduction else self.released
        if not write:
            self._compute(program, env)
        elif not write.run(cost_ns, env, may_write=may_write):
            kept = {n: at for n, at in self.results.items() if values[at] is not None}
            left = [self.write, *left]
        for tensor_id, at in kept.items():
            self._store.arrays[tensor_id] = values[at]
        return left

    def _reduce(self, reduction: Op, env: KernelEnv) -> bool:
        definition, (result_id, operand_id), _ = reduction
        program = program_for(self.steps, self._values, self._shape, [self.results[operand_id]])
        result = fused_reduction.run(
            definition, program, self._values, self._shape, self.cost_ns, env
        )
        if result is not None:
            self._store.arrays[result_id] = result
            self._state.counters.ops += 1
        return result is not None

    def _compute(self, program: Program, env: KernelEnv) -> None:
        values, shape, overwrites = self._values, self._shape, False
        if program.heirs and program.is_brief(self.cost_ns, env.step_ns):
            released = {self._registers[n]: n for n in self.released}
            overwrites = reuse.take_over(program, values, shape, released, self._store.arrays)
        fusion.allocate(program, values, shape, env)
        if overwrites:
            fusion.finish(program, values, shape, self.cost_ns, env)
        else:
            fusion.run(program, values, shape, self.cost_ns, env)
