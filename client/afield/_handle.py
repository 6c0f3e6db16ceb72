"""What every tensor is underneath: the id of an array on a worker."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Self

import afield
from afield import _ambient, _awaiting, _following, _waiting
from afield._device import Device
from afield_core.dtypes import DType
from afield_core.errors import DownloadForbiddenError, ProtocolError
from afield_core.failure import Failure
from afield_core.ops.elementwise import COPY
from afield_core.spec import Array, Shape, Spec
from afield_core.units import format_size
from afield_proto.v1 import stream_pb2 as pb

if TYPE_CHECKING:
    from afield._lane import Lane
    from afield._recording import Storage
    from afield._tensor import Tensor

_REMEMBERED_KINDS = 8192


class Kind:
    """A spec on a device. Equal ones are mostly one object, which makes a cheap cache key."""

    __slots__ = ("device", "dtype", "is_scalar", "lane", "shape", "spec")

    def __init__(self, spec: Spec, device: Device) -> None:
        self.spec, self.shape, self.dtype = spec, spec.shape, spec.dtype
        self.device, self.lane, self.is_scalar = device, device._lane, spec.is_scalar


kind_of = functools.lru_cache(_REMEMBERED_KINDS)(Kind)


class Handle:
    # Each handle gets a `__del__` of its own that is C code alone. Ctrl-C could land in a Python
    # finalizer, where it would be swallowed along with the release.
    __slots__ = ("__del__", "__weakref__", "_id", "_kind", "_storage")

    _id: int
    _kind: Kind
    _storage: Storage | None
    __del__: Callable[[], None]

    if TYPE_CHECKING:

        @property
        def shape(self) -> Shape: ...
        @property
        def dtype(self) -> DType: ...
        @property
        def device(self) -> Device: ...
        @property
        def _spec(self) -> Spec: ...
    else:
        shape = property(operator.attrgetter("_kind.shape"), doc="The length of each axis.")
        dtype = property(operator.attrgetter("_kind.dtype"), doc="The type of the elements.")
        device = property(operator.attrgetter("_kind.device"), doc="Where it lives.")
        _spec = property(operator.attrgetter("_kind.spec"))

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        raise TypeError("make a tensor with af.asarray(data), or another of afield's functions")

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._spec.size

    @property
    def nbytes(self) -> int:
        """The bytes that its elements take."""
        return self._spec.nbytes

    def numpy(self) -> Array:
        """Its values, in a new NumPy array."""
        kind = self._kind
        values: Array = ask(kind.lane, pb.READ, self._id)
        if values.shape != kind.shape or values.dtype != kind.dtype:
            raise ProtocolError(
                f"{kind.device} holds {values.dtype} of shape {values.shape} where {kind.dtype} of "
                f"shape {kind.shape} was due. Install the same NumPy release on both sides."
            )
        return values

    def wait(self, timeout: float | str | None = None) -> Self:
        """Wait until it is computed, or raise its failure. A `TimeoutError` cancels nothing."""
        ask(self._kind.lane, pb.DESCRIBE, self._id, timeout_s=_waiting.checked_timeout(timeout))
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        """Like `wait`, without blocking the loop. Cancelling the task cancels the awaited work."""
        yield from _awaiting.until_computed(self._kind.lane, self._id).__await__()
        return self

    def to_device(self, device: Device, /, *, stream: None = None) -> Tensor:
        """A copy on that device, or itself if it is there. The bytes go from worker to worker."""
        if stream is not None:
            raise ValueError("afield has no streams. Leave out `stream`.")
        moved = afield._transfer.copy(self, device)
        if _following.open_tapes and moved is not self:
            _following.check_op(COPY, [self], [moved], afield._dispatch.calling_site())
        return moved

    def _as_operand(self) -> Tensor:
        """The plain tensor that an op takes for it."""
        return self  # type: ignore[return-value]

    def _download_implicitly(self, what: str) -> Array:
        ambient = _ambient.current.get()
        if ambient.forbids_downloads:
            raise DownloadForbiddenError(
                f"{what} would download a tensor of shape {self.shape} "
                f"({format_size(self.nbytes)}) inside forbid_downloads(). "
                "Use afield's own function, or call .numpy() if the download is meant."
            )
        _following.check_read(self, what)
        return self.numpy()


def new_tensor(kind: Kind) -> Tensor:
    """It is made before its instruction is queued, so that no interrupt can leak the array."""
    tensor = object.__new__(afield.Tensor)
    tensor._kind, tensor._storage = kind, None
    tensor._id = tensor_id = _waiting.next_id()
    tensor.__del__ = functools.partial(kind.lane.put, -tensor_id)
    return tensor


def ask(lane: Lane, opcode: int, tensor_id: int, timeout_s: float | None = None) -> Any:
    """What the worker answers about a tensor, once the work before it is done."""
    if trace := _ambient.current.get().trace:
        trace.refuse_read()
    manager = lane.prepare()
    request = lane.ask(opcode, tensor_id, manager=manager, hurry=False)
    _waiting.wait((request,), lane.session, manager, timeout_s, lane.hurry)
    if isinstance(request.outcome, Failure):
        lane.session.failures.raise_(request.outcome)
    return request.outcome
