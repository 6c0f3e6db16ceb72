"""Runs a chain that ends in a write, such as `u[1:-1] = (u[:-2] + u[2:]) / 2`.

A write that stops half-way ruins its target. So one is made here only if it should run to its end
before a cancel has to stop it: it is brief, and no value can make it fail.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from afield_core.spec import Array
from afield_service.worker.kernels import fusion
from afield_service.worker.kernels.fused_program import Program, Step, program_for
from afield_service.worker.ops.kernel_env import KernelEnv

# The kernel steps that it may take. Building the value first would double its time.
_STEPS = 2
# An input that overlaps the target is copied if the target is this many times its size.
_COPIED_BELOW = 4
# A block's edges are set aside only if it is this many times as long as one of them.
_EDGES_IN_A_BLOCK = 16
# The most that the edges take of the target. Each block has two, and may be of half the full size.
_EDGES_SHARE = 4 / _EDGES_IN_A_BLOCK


class FusedWrite:
    """One run of such a chain. It leaves the results that it builds in their registers."""

    def __init__(self, steps: Sequence[Step], values: list[Any], kept: Sequence[int]) -> None:
        self._steps, self._values = steps, values
        self._target = target = values[steps[-1][1]]
        # The registers of small inputs that the write could change.
        self._small: list[int] = []
        # In bytes, the farthest that a large one lies from the target. It is infinite unless
        # they differ in nothing else, as the operands of a stencil do.
        self._shift = 0.0
        layout, start = (target.shape, target.strides, target.dtype), 0
        for at, x in enumerate(values):
            if isinstance(x, np.ndarray) and x is not target and np.may_share_memory(target, x):
                if (x.shape, x.strides, x.dtype) == layout:
                    start = start or target.ctypes.data
                    self._shift = max(self._shift, abs(x.ctypes.data - start))
                elif _COPIED_BELOW * x.size <= target.size:
                    self._small.append(at)
                else:
                    self._shift = math.inf
        self.program = program_for(steps, values, target.shape, kept, is_direct=not self._shift)

    def run(self, cost_ns: float, env: KernelEnv, *, may_write: bool) -> bool:
        """False if it has run all steps but the write, and built the write's operands."""
        program, values, target = self.program, self._values, self._target
        env = env._replace(step_ns=_STEPS * env.step_ns)
        may_write = may_write and target.flags.writeable and program.is_brief(cost_ns, env.step_ns)
        is_one_pass = may_write and not program.may_lag
        if is_one_pass and not self._shift:
            self._finish(program, cost_ns, env)
            return True
        if is_one_pass and (reach := self._reach(cost_ns, env)):
            self._finish(program, cost_ns, env, reach)
            return True
        first, last = program.halves(self._steps, values, target.shape)
        if first:
            fusion.allocate(first, values, target.shape, env)
            fusion.run(first, values, target.shape, cost_ns, env)
        if not may_write or any(
            fusion.overlaps(target, values[at]) for at in self._steps[-1][2][1:]
        ):
            return False
        self._small.clear()
        self._finish(last, cost_ns / len(self._steps), env)
        return True

    def _reach(self, cost_ns: float, env: KernelEnv) -> int:
        """How many rows of its neighbours a block reads, or 0 if that is too many."""
        program, target = self.program, self._target
        if self._shift == math.inf or not program.is_exact:
            return 0
        if self._values[self._steps[-1][2][1]] is not None:
            return 0
        axis = program.order[0] if program.order else 0
        rows, stride = target.shape[axis], abs(target.strides[axis])
        extent = sum([(n - 1) * abs(s) for n, s in zip(target.shape, target.strides, strict=True)])
        row_extent = extent - (rows - 1) * stride + target.itemsize
        reach = max(1, math.ceil((self._shift + row_extent) / max(stride, 1)) - 1)
        block = min(target.size, fusion.block_size(program, target.size, cost_ns, env))
        return reach if _EDGES_IN_A_BLOCK * reach * target.size <= block * rows else 0

    def _finish(self, program: Program, cost_ns: float, env: KernelEnv, reach: int = 0) -> None:
        values, shape, write = self._values, self._target.shape, self._steps[-1][0].into
        for at in self._small:
            values[at] = values[at].copy("K")
        fusion.allocate(program, values, shape, env)
        calls, edges = program.calls, list[tuple[Array, Array]]()
        if reach:
            env.memory.require(self._target.nbytes * _EDGES_SHARE)
            sparing = _in_order if env.block_threads == 1 else _sparing_edges
            calls = [*calls[:-1], (sparing(write, reach, edges), calls[-1][1])]
        fusion.finish(program, values, shape, cost_ns, env, calls)
        try:
            for part, value in edges:
                write(part, value, part)
        except Exception as error:
            raise fusion.HalfDone(error) from None


def _sparing_edges(
    write: Callable[..., Any], reach: int, edges: list[tuple[Array, Array]]
) -> Callable[..., None]:
    """A block's write that leaves the rows which other blocks read, and adds them to `edges`."""

    def write_inside(part: Array, value: Array, _: Array) -> None:
        if len(part) <= 2 * reach:
            edges.append((part, value.copy()))
            return
        inside = part[reach:-reach]
        write(inside, value[reach:-reach], inside)
        edges.append((part[:reach], value[:reach].copy()))
        edges.append((part[-reach:], value[-reach:].copy()))

    return write_inside


def _in_order(
    write: Callable[..., Any], reach: int, edges: list[tuple[Array, Array]]
) -> Callable[..., None]:
    """The same for one thread. Only the next block reads an edge, which is written after it."""

    def write_behind(part: Array, value: Array, _: Array) -> None:
        if len(part) > reach:
            while edges:
                earlier, values = edges.pop()
                write(earlier, values, earlier)
            write(part[:-reach], value[:-reach], part[:-reach])
        edges.append((part[-reach:], value[-reach:].copy()))

    return write_behind
