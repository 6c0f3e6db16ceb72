"""Pools of large buffers for reuse, since touching fresh pages costs more than filling them."""

import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from afield_core import alarms, blocks
from afield_core.dtypes import DType
from afield_core.spec import Array, Spec
from afield_proto.shm.segments import REUSABLE_SEGMENTS, Segment

_Buffer = TypeVar("_Buffer", Segment, Array)
# Arranges for an action once an array has been freed.
WhenFreed: TypeAlias = Callable[[Array, Callable[[], object]], None]
POOLED_BYTES = 4 * 2**20
_IDLE_S = 3.0
_MOST_IDLE_BUFFERS = 32


class _IdleBuffer(NamedTuple):
    """A buffer that is not in use, with its pool and the time when it was given back."""

    pool: object
    buffer: Segment | Array
    since: float


class _IdleBuffers:
    """The idle buffers of all of this process's pools, under one bound.

    Any thread and any finalizer may use it, and the alarm thread drops old buffers. A buffer is
    removed under `_lock`, so only one of them gets it. Adding one is atomic, and takes no lock.
    """

    def __init__(self) -> None:
        self.most_bytes = 2**30
        self.reset()

    def reset(self) -> None:
        self._entries: dict[int, _IdleBuffer] = {}
        # Re-entrant, since a finalizer may hand a buffer in at any point.
        self._lock = threading.RLock()
        self._next_sweep = 0.0

    @property
    def nbytes(self) -> int:
        return sum(entry.buffer.nbytes for entry in list(self._entries.values()))

    def add(self, pool: object, buffer: Segment | Array) -> None:
        now = time.monotonic()
        self._entries[id(buffer)] = _IdleBuffer(pool, buffer, now)
        self.drop(
            lambda _: self.nbytes > self.most_bytes or len(self._entries) > _MOST_IDLE_BUFFERS
        )
        if now >= self._next_sweep:
            self._plan_sweep()

    def take(self, pool: object, nbytes: int) -> Any:
        with self._lock:
            for key, entry in reversed(list(self._entries.items())):
                if entry.pool is pool and nbytes <= entry.buffer.nbytes <= nbytes * 1.125:
                    return self._entries.pop(key, None) and entry.buffer
        return None

    def drop(self, is_unwanted: Callable[[_IdleBuffer], bool] = lambda _: True) -> None:
        """Goes from the oldest to the newest."""
        for key, entry in list(self._entries.items()):
            with self._lock:
                is_dropped = self._entries.pop(key, None) if is_unwanted(entry) else None
            if is_dropped and isinstance(entry.buffer, Segment):
                entry.buffer.discard()

    def _plan_sweep(self) -> None:
        self._next_sweep = time.monotonic() + _IDLE_S / 2
        alarms.call_at(self._next_sweep, self._sweep)

    def _sweep(self) -> None:
        self.drop(lambda entry: time.monotonic() - entry.since > _IDLE_S)
        if self._entries and time.monotonic() >= self._next_sweep:
            self._plan_sweep()


idle = _IdleBuffers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=idle.reset)


class Pool(Generic[_Buffer]):
    """A source of large buffers that reuses those which were given back to it.

    A buffer returns to the pool that it came from, so that its contents reach nobody else. Any
    thread may use it, since `idle` keeps the buffers under its own lock.
    """

    def __init__(self, create: Callable[[int], _Buffer]) -> None:
        self._create: Callable[[int], _Buffer] = create
        self._is_closed = False

    def take(self, nbytes: int) -> _Buffer:
        reused: _Buffer | None = idle.take(self, nbytes)
        return self._create(nbytes) if reused is None else reused

    def give_back(self, buffer: _Buffer) -> None:
        idle.add(self, buffer)
        if self._is_closed:
            self.close()

    def close(self) -> None:
        self._is_closed = True
        idle.drop(lambda entry: entry.pool is self)


def finalize(storage: Array, action: Callable[[], object]) -> None:
    weakref.finalize(storage, action).atexit = False


def storage_in(memory: Any, dtype: DType, size: int) -> Array:
    """A flat array in `memory`. NumPy makes it the base of all its views, so it dies last."""
    return np.frombuffer(memoryview(memory), dtype, size)


# The segments that arrays live in and that can be used again, oldest first.
_occupied: dict[str, Segment] = {}


def adopt_segment(segment: Segment, pool: Pool[Segment], dtype: DType, size: int) -> Array:
    """A flat array that takes over a segment of the pool's."""

    def leave() -> None:
        if _occupied.pop(segment.name, None):
            pool.give_back(segment)
        else:
            segment.discard()

    storage = storage_in(segment.memory, dtype, size)
    _occupied[segment.name] = segment
    finalize(storage, leave)
    for name in list(_occupied)[:-REUSABLE_SEGMENTS]:
        if oldest := _occupied.pop(name, None):
            oldest.close_descriptor()
    return storage


class ArrayPool(Pool[Array]):
    """A pool of this process's own memory, for large arrays."""

    def __init__(self, when_freed: WhenFreed = finalize) -> None:
        self._when_freed = when_freed
        super().__init__(blocks.aligned)

    def empty(self, spec: Spec) -> Array:
        if spec.nbytes < POOLED_BYTES:
            return np.empty(spec.shape, spec.dtype)
        buffer = self.take(spec.nbytes)
        storage = storage_in(buffer, spec.dtype, spec.size)
        self._when_freed(storage, functools.partial(self.give_back, buffer))
        return storage.reshape(spec.shape)
