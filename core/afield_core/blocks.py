"""Cutting arrays into blocks, and working through blocks on several threads."""

import _thread
import math
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from afield_core.spec import Array, Shape

Block: TypeAlias = tuple[slice, ...]
# Called between blocks. It raises to stop the work.
Check: TypeAlias = Callable[[], object]
# Axes, from the slowest in memory to the fastest.
Order: TypeAlias = Sequence[int]

_Part = TypeVar("_Part")

_CACHE_LINE_BYTES = 64
_VECTOR_LOOP_SIZE = 64
_COPY_BLOCK_BYTES = 4 * 2**20
# A block that outgrows the cache is copied past it, which is nearly a tenth faster.
_LARGE_COPY_BLOCK_BYTES = 16 * 2**20
# Memory bandwidth runs out at about this many.
_COPY_THREADS = min(4, os.cpu_count() or 1)


def cut(shape: Shape, most: int) -> Iterator[Block]:
    """Blocks of at most `most` elements, in C order. Each has a slice for every axis."""
    if math.prod(shape) <= most:
        yield tuple(slice(0, length) for length in shape)
        return
    inner = math.prod(shape[1:])
    step, start = max(most // inner, 1), 0
    while start < shape[0]:
        stop = min(start + step, shape[0])
        # In place on a lone element, NumPy leaves its vector loops, and rounds differently.
        if (shape[0] - stop) * inner == 1 and step > 2:
            stop -= 1
        for rest in cut(shape[1:], most):
            yield (slice(start, stop), *rest)
        start = stop


def cut_evenly(shape: Shape, most: int, threads: int) -> Iterator[Block]:
    """As `cut`, into blocks of about one size, and about as many for each thread."""
    size, row = math.prod(shape), math.prod(shape[1:])
    count = math.ceil(size / most / threads) * threads
    even = math.ceil(shape[0] / count) * row if shape[0] >= count else math.ceil(size / count)
    # NumPy ends an array with a loop for single elements, which can give a NaN another sign.
    even += -even % _VECTOR_LOOP_SIZE if row == 1 else 0
    # With fewer than three, `cut` could not avoid a lone element.
    return cut(shape, min(max(even, 3), most))


def aligned(nbytes: int) -> Array:
    """Empty bytes that start on a cache line. In NumPy's own, each wide store would split two."""
    memory = np.empty(nbytes + _CACHE_LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _CACHE_LINE_BYTES :][:nbytes]


def order_of(array: Array) -> list[int]:
    return order_by(array.strides)


def order_by(strides: Sequence[int]) -> list[int]:
    """The axes from the outermost."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def laid_out(flat: Array, shape: Shape, order: Order) -> Array:
    return flat.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


def corner(operand: Array) -> Array:
    """A few elements with the same strides, from which a kernel makes the same memory order."""
    index: Any = (*[slice(2)] * operand.ndim, ...)
    return np.asarray(operand[index])


def work_through(
    blocks: Iterator[_Part], work: Callable[[Iterator[_Part]], None], threads: int, check: Check
) -> None:
    """Have each thread's `work` take blocks until there are none. This thread is one of them."""
    taking = threading.Lock()
    errors: list[BaseException] = []
    finished: queue.SimpleQueue[None] = queue.SimpleQueue()

    def take() -> _Part | None:
        check()
        with taking:
            return None if errors else next(blocks, None)

    def run() -> None:
        try:
            with np.errstate(all="ignore"):
                work(iter(take, None))
        except BaseException as error:
            errors.append(error)
        finally:
            finished.put(None)

    # A client comes here too, and Ctrl-C can leave `threading`'s own locks held.
    for _ in range(threads - 1):
        _thread.start_new_thread(run, ())
    run()
    for _ in range(threads):
        finished.get()
    if errors:
        # The traceback holds these frames, and with them the arrays.
        del errors[1:]
        raise errors.pop()


def copy(target: Array, source: Array, check: Check = lambda: None) -> None:
    """Assign, for arrays that do not overlap."""
    if target.nbytes <= _COPY_BLOCK_BYTES:
        target[...] = source
        return
    order = order_of(target)
    source = np.broadcast_to(source, target.shape).transpose(order)
    target = target.transpose(order)

    def work(blocks: Iterator[Block]) -> None:
        for block in blocks:
            target[block] = source[block]

    is_large = target.nbytes >= 2 * _COPY_THREADS * _LARGE_COPY_BLOCK_BYTES
    most = (_LARGE_COPY_BLOCK_BYTES if is_large else _COPY_BLOCK_BYTES) // target.itemsize
    work_through(cut(target.shape, most), work, _COPY_THREADS, check)
