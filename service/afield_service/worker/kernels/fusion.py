"""Elementwise ops of one shape, run together block by block, so that temporaries stay in cache."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from afield_core import blocks
from afield_core.blocks import Block
from afield_core.spec import Array, Shape, Spec
from afield_service.worker.ops.definition import Definition
from afield_service.worker.ops.kernel_env import KernelEnv

# Costly steps get smaller blocks, since a cancel waits for one and their estimates are rough.
_BLOCKS_IN_A_KERNEL_STEP = 5
_LEAST_BLOCK_SIZE = 1024


class Pending(NamedTuple):
    """An operand that is the result of an earlier step."""

    tensor_id: int


class Step(NamedTuple):
    """One op of a fused chain."""

    definition: Definition
    # The tensor that it gives, or else the earlier result that it updates in place.
    tensor_id: int
    operands: Sequence[Any]


def run(steps: Sequence[Step], shape: Shape, kept: set[int], env: KernelEnv) -> dict[int, Array]:
    """The results in `kept`. No other is ever built at full size."""
    # A trial on the operands' corners gives the dtypes and memory orders that NumPy would.
    samples: dict[int, Array] = {}
    for definition, tensor_id, operands in steps:
        sample = definition.kernel(*[_sampled(operand, samples) for operand in operands])
        samples.setdefault(tensor_id, np.asarray(sample))
    specs = {tensor_id: Spec(shape, samples[tensor_id].dtype) for tensor_id in kept}
    env.memory.reserve(sum(spec.nbytes for spec in specs.values()))
    results = {
        tensor_id: env.memory.empty(spec, blocks.order_of(samples[tensor_id]))
        for tensor_id, spec in specs.items()
    }
    order = blocks.order_of(samples[steps[-1].tensor_id])
    _run_blocks(_Program(steps, samples, results, shape, order), env)
    return results


def update(definition: Definition, target: Array, others: Sequence[Any], env: KernelEnv) -> None:
    """An in-place op on an array that no operand overlaps."""
    step = Step(definition, 0, [Pending(0), *others])
    _run_blocks(_Program([step], {}, {0: target}, target.shape, blocks.order_of(target)), env)


def _sampled(operand: Any, samples: dict[int, Array]) -> Any:
    if isinstance(operand, Pending):
        return samples[operand.tensor_id]
    if not isinstance(operand, np.ndarray):
        return operand
    # Some kernels give Fortran order only for an operand that has no gaps.
    return blocks.corner(operand).copy("K") if operand.flags.fnc else blocks.corner(operand)


class _Program:
    """A chain's steps as calls on registers, each of which holds a scalar or a block of an array.

    The threads that work on blocks only read it: each has a copy of the registers.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        samples: dict[int, Array],
        results: dict[int, Array],
        shape: Shape,
        order: blocks.Order,
    ) -> None:
        self.shape = tuple(shape[axis] for axis in order)
        self.element_ns = sum(step.definition.cost_ns for step in steps) / max(math.prod(shape), 1)
        self.registers: list[Any] = []
        self.whole: dict[int, Array] = {}
        self.scratch: dict[int, np.dtype[Any]] = {}
        self.calls: list[tuple[Callable[..., Any], list[int]]] = []
        self._full_shape, self._order = shape, order

        places = {tensor_id: self._place_whole(array) for tensor_id, array in results.items()}
        last_use = {step.tensor_id: index for index, step in enumerate(steps)}
        for index, step in enumerate(steps):
            for operand in step.operands:
                if isinstance(operand, Pending):
                    last_use[operand.tensor_id] = max(index, last_use.get(operand.tensor_id, 0))
        free: list[int] = []
        for index, (definition, tensor_id, operands) in enumerate(steps):
            inputs = [self._place(operand, places) for operand in operands]
            # Freed first, so that a result overwrites its operand and the blocks stay in cache.
            done = [used for used, last in last_use.items() if last == index]
            free += [places[used] for used in done if places.get(used) in self.scratch]
            if definition.is_write:
                self.calls.append((definition.kernel, inputs))
            else:
                if tensor_id not in places:
                    places[tensor_id] = self._place_scratch(samples[tensor_id].dtype, free)
                    if tensor_id in done:
                        free.append(places[tensor_id])
                self.calls.append((definition.kernel_into, [*inputs, places[tensor_id]]))

    def _add(self, value: Any = None) -> int:
        self.registers.append(value)
        return len(self.registers) - 1

    def _place(self, operand: Any, places: dict[int, int]) -> int:
        if isinstance(operand, Pending):
            return places[operand.tensor_id]
        if isinstance(operand, np.ndarray) and operand.ndim:
            return self._place_whole(np.broadcast_to(operand, self._full_shape))
        return self._add(operand)

    def _place_whole(self, array: Array) -> int:
        register = self._add()
        self.whole[register] = array.transpose(self._order)
        return register

    def _place_scratch(self, dtype: np.dtype[Any], free: list[int]) -> int:
        for register in reversed(free):
            if self.scratch[register] == dtype:
                free.remove(register)
                return register
        register = self._add()
        self.scratch[register] = dtype
        return register


def _run_blocks(program: _Program, env: KernelEnv) -> None:
    whole, calls = list(program.whole.items()), program.calls
    in_time = env.step_ns / _BLOCKS_IN_A_KERNEL_STEP / max(program.element_ns, 1)
    size = min(env.block_size, max(_LEAST_BLOCK_SIZE, int(in_time)))

    def work(share: Iterator[Block]) -> None:
        registers = program.registers.copy()
        scratch = {
            at: blocks.aligned(size * dtype.itemsize).view(dtype)
            for at, dtype in program.scratch.items()
        }
        shape = None
        for block in share:
            if shape != (shape := [part.stop - part.start for part in block]):
                for at, buffer in scratch.items():
                    registers[at] = np.ndarray(shape, buffer.dtype, buffer)
            for at, array in whole:
                registers[at] = array[block]
            for call, arguments in calls:
                call(*[registers[at] for at in arguments])

    blocks.work_through(blocks.cut(program.shape, size), work, env.block_threads, env.check)
