"""The kinds of entry that wait in a stream's queue."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from afield._runtime.waiting import Request
from afield_core.dtypes import DType
from afield_core.spec import Array, Shape
from afield_proto.v1.stream_pb2 import Envelope

if TYPE_CHECKING:
    from afield._runtime.cancel_scope import CancelScope


class Instruction(NamedTuple):
    """An instruction other than an op, a release or a question."""

    words: tuple[int, ...]
    scope: CancelScope | None = None
    # The array bytes that it brings to the worker.
    nbytes: int = 0
    # For a RECEIVE from the client: the values, and what to call when they have left.
    array: Array | None = None
    on_sent: Callable[[], object] | None = None
    # More for the envelope that it goes in.
    envelope: Envelope | None = None
    # For a SEND or a RECEIVE: the line that issued it.
    site: str = ""
    # It moves a few rows, which a worker does before the ops that it is holding back.
    overtakes: bool = False


# An operand that travels with its op: its shape and dtype, and its bytes in C order.
SmallArray: TypeAlias = tuple[tuple[Shape, DType], bytes]
# A negative number is a release. A list is an op: its plan, results, operands and scope. A plain
# tuple is a question: its words and scope. A request is answered here, once all before it has
# been packed. None only wakes the sender.
Entry: TypeAlias = int | list[Any] | tuple[Any, ...] | Instruction | Request | None
