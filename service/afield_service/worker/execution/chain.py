"""Holds back large elementwise ops, so that they can run fused."""

from typing import Any

import numpy as np

from afield_core.op import Effect
from afield_core.ops.rules.inference import broadcast
from afield_core.spec import Shape
from afield_service.worker.execution.decoder import Instruction, op_instruction
from afield_service.worker.kernels.fusion import Pending, Step
from afield_service.worker.ops.definition import Definition
from afield_service.worker.state.store import Store

_MOST_STEPS = 48
# Or a steady stream of small ops would hold a chain back for as long as it lasted.
_MOST_PASSED = 256


class Chain:
    """Elementwise ops of one shape that wait until it is known which results anyone keeps.

    It belongs to afield-executor. gRPC's threads call only `instructions`, which reads a copy.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.shape: Shape = ()
        self.steps: list[Step] = []
        self.results: set[int] = set()
        # The instructions as they came, releases too, in case they have to run one by one.
        self.held: list[tuple[Definition, list[int], list[Any]] | int] = []
        self._inputs: set[int] = set()
        self._passed = 0

    @property
    def released(self) -> list[int]:
        return [held for held in self.held if isinstance(held, int)]

    def instructions(self) -> list[Instruction]:
        return [
            Instruction(released=held) if isinstance(held, int) else op_instruction(*held[:2])
            for held in self.held.copy()
        ]

    def add(self, definition: Definition, arguments: list[int], constants: list[Any]) -> bool:
        """False if the op cannot join. It writes only to results, which nothing else can see."""
        if not definition.is_fusable or len(self.steps) == _MOST_STEPS or self._store.poisoned:
            return False
        if definition.is_write and arguments[0] not in self.results:
            return False
        numbers = arguments[definition.results :]
        try:
            operands = [self._operand(n) if n > 0 else constants[-n] for n in numbers]
            shape = broadcast(
                *[self.shape if type(x) is Pending else np.shape(x) for x in operands]
            )
        except (LookupError, ValueError):
            return False
        if not (shape and all(shape)) or (self.steps and shape != self.shape):
            return False
        self.shape = shape
        self.steps.append(Step(definition, arguments[0], operands))
        self.results.add(arguments[0])
        self._inputs.update(numbers)
        self.held.append((definition, arguments, constants))
        return True

    def holds_back(self, released_id: int) -> bool:
        if released_id in self.results or released_id in self._inputs:
            self.held.append(released_id)
            return True
        return False

    def lets_pass(self, definition: Definition, arguments: list[int]) -> bool:
        """Whether an op runs ahead of the chain."""
        self._passed += 1
        is_light = definition.is_quick or definition.op.effect is Effect.VIEW
        return is_light and self._passed <= _MOST_PASSED and self.results.isdisjoint(arguments)

    def _operand(self, tensor_id: int) -> Any:
        return Pending(tensor_id) if tensor_id in self.results else self._store.arrays[tensor_id]
