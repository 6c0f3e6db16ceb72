"""Carries an array between a worker and a helper in blocks, through slots of shared memory.

The worker copies one block while the helper works on the next, and neither holds the array twice.
"""

import collections
import contextlib
import functools
import math
import mmap
import queue
import select
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from afield_core.dtypes import DType
from afield_core.failure import Failure
from afield_core.spec import Array, Shape
from afield_proto.limits import MiB
from afield_service.worker.processes.channel import Channel

SLOT_BYTES = 4 * MiB
SEGMENT_BYTES = 18 * SLOT_BYTES
_LEAST_SLOTS = 3
# The threads that do a conversation's work have this name.
WORKING = "afield-data"
_PULSE_S = 0.1
# Less processor time than this between two pulses is only a library's timer, which takes about a
# tenth of it. A busy thread gets more even on a crowded machine.
_BUSY_S = 2e-3
_WINDING_DOWN_S = 0.05

# A slice for each axis, with a start and a stop.
Box: TypeAlias = tuple[slice, ...]
Order: TypeAlias = Literal["C", "F"]


def shape_of(box: Box) -> Shape:
    return tuple(span.stop - span.start for span in box)


def part_of(array: Array, box: Sequence[slice]) -> Array:
    """A view, also of a 0-d array."""
    return array[tuple(box)] if box else array


class Room(NamedTuple):
    """Asks the worker for a result of this shape. One that follows changes the number of rows."""

    shape: Shape
    dtype: DType
    order: Order
    # What the helper will need beside it.
    scratch_bytes: int


class Block(NamedTuple):
    """Asks the worker to copy a part of its array to a slot, or from it."""

    # Where it starts in the segment.
    slot: int
    box: Box
    dtype: DType
    order: Order

    def found_in(self, memory: Any) -> Array:
        shape = shape_of(self.box)
        flat = np.frombuffer(memory, self.dtype, math.prod(shape), self.slot)
        return flat.reshape(shape, order=self.order)


class Span(NamedTuple):
    """Asks the worker to read whole rows from a local file, which has them just as it does."""

    rows: slice
    path: str
    version: str
    start: int


class Pulse(NamedTuple):
    """Tells the worker that the helper is at work. It needs no answer."""

    # Otherwise it has only used the processor, as it would in an endless loop too.
    has_advanced: bool


class Done(NamedTuple):
    """The last message of a conversation."""

    outcome: Any
    # Some of its threads go on, so the helper cannot serve again.
    is_spent: bool


_has_advanced = threading.Event()
# For any code in the helper that has moved some bytes.
note_progress = _has_advanced.set


class Conveyor:
    """The helper's end of one conversation. The worker answers each request, in order.

    Any thread may ask, under `_lock`, and afield-conveyor takes the answers.
    """

    def __init__(self, worker: Channel, memory: Any) -> None:
        self._worker, self._memory = worker, memory
        # The slot that was used last is the likeliest to be in the processor's cache.
        self._free: queue.LifoQueue[int] = queue.LifoQueue()
        self.slot_bytes = SLOT_BYTES
        self._on_answers: collections.deque[Callable[[], object]] = collections.deque()
        self._lock = threading.Lock()
        self._is_open = True

    def converse(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        listener = threading.Thread(target=self._listen, name="afield-conveyor", daemon=True)
        listener.start()
        try:
            outcome = function(self, **options)
        except Exception as error:
            outcome = Failure.of(error)
        give_up_at = time.monotonic() + _WINDING_DOWN_S
        left = [thread for thread in threading.enumerate() if thread.name.startswith(WORKING)]
        for thread in left:
            thread.join(max(0, give_up_at - time.monotonic()))
        done = Done(outcome, is_spent=any(thread.is_alive() for thread in left))
        self._send(done, lambda: setattr(self, "_is_open", False))
        listener.join()

    def open_slots(self, threads: int, wished_bytes: int = 0) -> None:
        """As many as keep the threads and the worker busy. Larger ones can spare a copy."""
        if SLOT_BYTES < wished_bytes <= SEGMENT_BYTES // _LEAST_SLOTS:
            self.slot_bytes = wished_bytes + -wished_bytes % mmap.PAGESIZE
        for slot in range(min(threads + 2, SEGMENT_BYTES // self.slot_bytes)):
            self._free.put(slot * self.slot_bytes)

    def ask(self, request: Room | Block | Span) -> None:
        answered = threading.Event()
        self._send(request, answered.set)
        answered.wait()

    @contextlib.contextmanager
    def giving(self, box: Box, dtype: DType, order: Order) -> Iterator[Array]:
        """An array of up to `slot_bytes` to fill, which then goes to that part of the result."""
        block = Block(self._free.get(), box, dtype, order)
        free = functools.partial(self._free.put, block.slot)
        try:
            yield block.found_in(self._memory)
        except BaseException:
            free()
            raise
        self._send(block, free)

    @contextlib.contextmanager
    def taking(self, box: Box, dtype: DType) -> Iterator[Array]:
        """That part of the worker's array, of up to `slot_bytes`, in C order."""
        block = Block(self._free.get(), box, dtype, "C")
        try:
            self.ask(block)
            yield block.found_in(self._memory)
        finally:
            self._free.put(block.slot)

    def _send(self, message: Room | Block | Span | Done, on_answer: Callable[[], object]) -> None:
        with self._lock:
            self._on_answers.append(on_answer)
            self._worker.send(message)

    def _listen(self) -> None:
        used_s = time.process_time() - time.thread_time()
        while self._is_open:
            if select.select([self._worker], [], [], _PULSE_S)[0]:
                self._worker.receive()
                self._on_answers.popleft()()
                continue
            before_s, used_s = used_s, time.process_time() - time.thread_time()
            with self._lock:
                # The worker would take a pulse that followed `Done` for its next conversation's.
                if not self._on_answers and (_has_advanced.is_set() or used_s - before_s > _BUSY_S):
                    self._worker.send(Pulse(_has_advanced.is_set()))
                    _has_advanced.clear()
