"""Messages and arrays between a worker and one of its own processes, never from the wire."""

import math
import socket
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from afield_core import blocks
from afield_core.dtypes import DType
from afield_core.spec import Array, Shape
from afield_proto.limits import INLINE_BYTES

_ALIGNMENT = 64
_MOST_DESCRIPTORS = 4


class Channel:
    """A socket that carries pickled messages and file descriptors between two processes."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._connection = Connection(self._socket.dup().detach())

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Any, descriptors: Sequence[int] = ()) -> None:
        self._connection.send((message, len(descriptors)))
        if descriptors:
            socket.send_fds(self._socket, [b"."], descriptors)

    def receive(self) -> tuple[Any, list[int]]:
        """Raises EOFError or OSError once the other process is gone."""
        message, count = self._connection.recv()
        return message, socket.recv_fds(self._socket, 1, _MOST_DESCRIPTORS)[1] if count else []

    def close(self) -> None:
        self._connection.close()
        self._socket.close()


class InSegment(NamedTuple):
    """Stands in a message for an array that lies in a segment of shared memory."""

    offset: int
    dtype: DType
    shape: Shape
    # An axis that is only broadcast is stored once.
    stored_shape: Shape
    order: list[int]

    def stored_in(self, memory: Any) -> Array:
        flat = np.frombuffer(memory, self.dtype, math.prod(self.stored_shape), self.offset)
        return blocks.laid_out(flat, self.stored_shape, self.order)

    def found_in(self, memory: Any) -> Array:
        stored = self.stored_in(memory)
        return stored if self.shape == self.stored_shape else np.broadcast_to(stored, self.shape)


def place(values: Sequence[Any]) -> tuple[list[Any], int]:
    """The values with a place for each large array, and the bytes that those need."""
    placed, offset = [], 0
    for value in values:
        if isinstance(value, np.ndarray) and value.nbytes > INLINE_BYTES:
            stored = _without_repeats(value)
            placed.append(
                InSegment(offset, value.dtype, value.shape, stored.shape, blocks.order_of(stored))
            )
            offset += -(-stored.nbytes // _ALIGNMENT) * _ALIGNMENT
        else:
            placed.append(value)
    return placed, offset


def write(
    values: Sequence[Any], placed: Sequence[Any], memory: Any, check: Callable[[], object]
) -> None:
    for value, where in zip(values, placed, strict=True):
        if isinstance(where, InSegment):
            blocks.copy(where.stored_in(memory), _without_repeats(value), check)


def _without_repeats(array: Array) -> Array:
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]
