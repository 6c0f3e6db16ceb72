"""Elementwise ops of one shape, run together block by block, so that temporaries stay in cache."""

import contextvars
import functools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from afield_core import blocks
from afield_core.blocks import Block
from afield_core.spec import Array, Shape, Spec
from afield_service.worker.kernels.fused_program import Call, Program, program_for
from afield_service.worker.ops.block_kernel import BlockKernel
from afield_service.worker.ops.kernel_env import KernelEnv

# A few blocks of this size stay within a core's own cache. With smaller ones, threads would spend
# their time handing the GIL to each other.
_BLOCK_BYTES = 512 * 2**10
# Costly steps get smaller blocks, since a cancel waits for one and their estimates are rough.
_BLOCKS_IN_A_KERNEL_STEP = 5
_LEAST_BLOCK_SIZE = 1024
# For ops that take less than this, a second thread costs more in turns at the GIL than it saves.
_SHARED_FROM_NS = 90_000
# NumPy copies the rows of a strided or broadcast operand into a buffer, if two of them fit. At its
# default of 8192 elements, the copying takes longer than an add.
_BUFFER_SIZE = 512
_SCRATCH_BLOCKS_KEPT = 8
_PAGE_BYTES = 4096
_MOST_BLOCKS_REMEMBERED = 64
_WHOLE = slice(None)


# A block, and its shape.
_Part: TypeAlias = tuple[Block, Shape]


class HalfDone(Exception):
    """A chain has stopped after it began to overwrite an array, and so cannot run again."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def _scratch() -> Array:
    """It starts in the middle of a page, as no large array does.

    AMD's cores copy many times more slowly to just past the source's place in its page.
    """
    memory = np.empty(_BLOCK_BYTES + _PAGE_BYTES, np.uint8)
    return memory[(_PAGE_BYTES // 2 - memory.ctypes.data) % _PAGE_BYTES :][:_BLOCK_BYTES]


class _Workbench(threading.local):
    """One thread's memory for blocks of temporaries, and its settings for NumPy."""

    def __init__(self) -> None:
        self.buffers = [_scratch() for _ in range(_SCRATCH_BLOCKS_KEPT)]
        self.for_any, self.for_exact = contextvars.Context(), contextvars.Context()
        for context in (self.for_any, self.for_exact):
            context.run(np.seterr, all="ignore")
        self.for_exact.run(np.setbufsize, _BUFFER_SIZE)


_workbench = _Workbench()


def allocate(program: Program, registers: list[Any], shape: Shape, env: KernelEnv) -> None:
    """Give each result of the program an array, unless it has one. No other is ever built whole."""
    for at, dtype, order in program.results:
        if registers[at] is None:
            spec = Spec(shape, dtype)
            env.memory.reserve(spec.nbytes)
            registers[at] = env.memory.empty(spec, order)


def run(
    program: Program,
    registers: list[Any],
    shape: Shape,
    cost_ns: float,
    env: KernelEnv,
    calls: Sequence[Call] | None = None,
) -> None:
    """Fill the program's results, and make its write. `calls` stand in for its own."""
    if order := program.order:
        registers = registers.copy()
        for at in program.whole + program.broadcast:
            registers[at] = registers[at][(None,) * (len(shape) - registers[at].ndim)]
            registers[at] = registers[at].transpose(order)
        shape = tuple([shape[axis] for axis in order])
    size = math.prod(shape)
    most, calls = block_size(program, size, cost_ns, env), calls or program.calls
    is_shared = cost_ns >= min(_SHARED_FROM_NS * len(calls), env.step_ns)
    threads = env.block_threads if is_shared else 1
    if size > _MOST_BLOCKS_REMEMBERED * most:
        parts: Iterable[_Part] = _parts(shape, most, threads)
    else:
        parts = _few_parts(shape, most, threads)
    work = functools.partial(_with_settings, program, calls, registers, env.check)
    if threads == 1:
        work(parts)
    else:
        env.crew.share(parts, work, threads)


def finish(
    program: Program,
    registers: list[Any],
    shape: Shape,
    cost_ns: float,
    env: KernelEnv,
    calls: Sequence[Call] | None = None,
) -> None:
    """Run a brief program that overwrites an input."""
    try:
        run(program, registers, shape, cost_ns, env.for_brief_write(), calls)
    except Exception as error:
        raise HalfDone(error) from None


def block_size(program: Program, size: int, cost_ns: float, env: KernelEnv) -> int:
    """The most elements in a block, for a program that takes `cost_ns` for `size` of them."""
    # With fewer than three, a block could be a lone element.
    most = max(3, min(_BLOCK_BYTES, 8 * env.block_size) // program.itemsize)
    if cost_ns * _BLOCKS_IN_A_KERNEL_STEP <= env.step_ns:
        return most
    in_time = size * env.step_ns / _BLOCKS_IN_A_KERNEL_STEP / cost_ns
    return min(most, max(_LEAST_BLOCK_SIZE, int(in_time)))


def _parts(shape: Shape, most: int, threads: int) -> Iterator[_Part]:
    for block in blocks.cut_evenly(shape, most, threads):
        yield block, tuple([part.stop - part.start for part in block])


@functools.lru_cache(256)
def _few_parts(shape: Shape, most: int, threads: int) -> list[_Part]:
    parts = list(_parts(shape, most, threads))
    return parts if len(parts) > 1 else [((), shape)]


def _with_settings(program: Program, *arguments: Any) -> None:
    settings = _workbench.for_exact if program.is_exact else _workbench.for_any
    settings.run(_run_blocks, program, *arguments)


def _run_blocks(
    program: Program,
    calls: Sequence[Call],
    given: list[Any],
    check: blocks.Check,
    parts: Iterable[_Part],
) -> None:
    registers, buffers, laid_out = given.copy(), _workbench.buffers, None
    if (missing := len(program.scratch) - len(buffers)) > 0:
        buffers = buffers + [_scratch() for _ in range(missing)]
    for block, shape in parts:
        check()
        if shape != laid_out:
            laid_out = shape
            for index, (at, dtype) in enumerate(program.scratch.items()):
                registers[at] = np.ndarray(shape, dtype, buffers[index])
        if block:
            for at in program.whole:
                registers[at] = given[at][block]
            for at in program.broadcast:
                registers[at] = broadcast_block(given[at], block)
        for call, arguments in calls:
            call(*arguments(registers))


def broadcast_block(x: Array, block: Block) -> Array:
    """The part of an operand that is broadcast against this block."""
    axes = zip(block[-x.ndim :], x.shape, strict=True)
    return x[tuple([cut if n > 1 else _WHOLE for cut, n in axes])]


def update(
    kernel: BlockKernel, target: Array, others: Sequence[Any], cost_ns: float, env: KernelEnv
) -> None:
    """An in-place op on an array that no operand overlaps."""
    values = [target, *others]
    program = program_for([(kernel, 0, tuple(range(len(values))))], values, target.shape, ())
    run(program, values, target.shape, cost_ns, env)


def overlaps(target: Array, value: Any) -> bool:
    """Whether one block's write could change what another block reads."""
    if value is target or not isinstance(value, np.ndarray):
        return False
    return np.may_share_memory(target, value) and not is_same_view(target, value)


def is_same_view(target: Array, value: Array) -> bool:
    if (target.shape, target.strides, target.dtype) != (value.shape, value.strides, value.dtype):
        return False
    return target.ctypes.data == value.ctypes.data
