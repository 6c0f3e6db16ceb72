"""Runs a chain that ends in a large reduction, as `(x * y).sum()` does, with no temporary."""

import math
import threading
from typing import Any, cast

from afield_core import blocks
from afield_core.blocks import Block
from afield_core.spec import Array, Shape, Spec
from afield_service.worker.kernels import fusion
from afield_service.worker.kernels.fused_program import Program
from afield_service.worker.kernels.reduction import Reduction
from afield_service.worker.ops.definition import Definition
from afield_service.worker.ops.kernel_env import KernelEnv


class _Unbuilt:
    """Stands for the program's one result, in C order, and works out each block that is asked for.

    Any thread may ask for one, which lasts until that thread asks for the next.
    """

    def __init__(
        self, program: Program, values: list[Any], shape: Shape, cost_ns: float, env: KernelEnv
    ) -> None:
        ((self._result, self.dtype, _),) = program.results
        self.shape, self.ndim, self.size = shape, len(shape), math.prod(shape)
        self.strides = [math.prod(shape[axis + 1 :]) for axis in range(self.ndim)]
        self._program, self._values, self._cost_ns = program, values, cost_ns
        self._buffers: dict[int, Array] = {}
        # The reduction shares the blocks out.
        self._env = env._replace(block_threads=1)

    def __getitem__(self, block: Block) -> Array:
        block = block[: self.ndim]
        shape = Spec(self.shape, self.dtype).stand_in()[block].shape
        registers = self._values.copy()
        result = self._buffer(shape)
        for at in self._program.whole:
            registers[at] = result if at == self._result else registers[at][block]
        for at in self._program.broadcast:
            registers[at] = fusion.broadcast_block(registers[at], block)
        cost_ns = self._cost_ns * math.prod(shape) / self.size
        fusion.run(self._program, registers, shape, cost_ns, self._env)
        return result

    def _buffer(self, shape: Shape) -> Array:
        """One for each thread, since fresh memory would take as long as the ops."""
        size, thread = math.prod(shape), threading.get_ident()
        if len(self._buffers.get(thread, ())) < size:
            self._buffers[thread] = blocks.aligned(size * self.dtype.itemsize).view(self.dtype)
        return self._buffers[thread][:size].reshape(shape)


def run(
    definition: Definition,
    program: Program,
    values: list[Any],
    shape: Shape,
    cost_ns: float,
    env: KernelEnv,
) -> Array | None:
    """None unless it gives the bits that the reduction of the built result would."""
    if not program.is_faithful or program.order or program.results[0][2]:
        return None
    unbuilt = cast(Array, _Unbuilt(program, values, shape, cost_ns, env))
    if not (reduction := Reduction(definition, unbuilt, env)).filler:
        return None
    env.memory.reserve(definition.footprint)
    return reduction.run()
