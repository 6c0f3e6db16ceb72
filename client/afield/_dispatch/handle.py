"""`Handle`, the base of `Tensor`: the id of an array on a worker, and how to read it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Generator, Hashable
from time import perf_counter
from types import MethodType
from typing import TYPE_CHECKING, Any, Final, Self

from afield._dispatch import lost_gradients
from afield._dispatch.call_site import as_in_numpy
from afield._dispatch.late_bound import namespace
from afield._runtime import ambient_state, awaiting, habits, waiting
from afield._runtime.device import Device
from afield_core.dtypes import DType
from afield_core.errors import DownloadForbiddenError, ProtocolError
from afield_core.spec import Array, Shape, Spec
from afield_core.units import format_size
from afield_proto.v1 import stream_pb2 as pb

if TYPE_CHECKING:
    from afield._array.tensor import Tensor
    from afield._dispatch.recording import Storage

_REMEMBERED_SHAPES = 8192


class PlacedSpec:
    """A tensor's shape, dtype and device together.

    Equal ones are mostly one object, which makes a cheap key for the cache of plans.
    """

    __slots__ = ("device", "dtype", "is_scalar", "reshaped", "shape", "stream")

    def __init__(self, shape: Shape, reshaped: SpecsByShape) -> None:
        self.shape, self.reshaped = shape, reshaped
        self.device, self.stream, self.dtype, self.is_scalar = reshaped.shared

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype, self.reshaped.is_readonly, self.is_scalar)


class SpecsByShape(dict[Shape, PlacedSpec]):
    """The placed specs that differ in their shape alone. It makes them as they are asked for."""

    __slots__ = ("identity", "is_readonly", "shared")

    def __init__(self, like: Spec, device: Device) -> None:
        self.shared = device, device._stream, like.dtype, like.is_scalar
        self.is_readonly = like.readonly
        # Stands for it in a key.
        self.identity = object()

    def __missing__(self, shape: Shape) -> PlacedSpec:
        if len(self) >= _REMEMBERED_SHAPES:
            self.clear()
        placed = self[shape] = PlacedSpec(shape, self)
        return placed


_specs: dict[Hashable, SpecsByShape] = {}


def placed_spec(spec: Spec, device: Device) -> PlacedSpec:
    by_shape = _specs.get(key := (spec[1:], device))
    if by_shape is None:
        by_shape = _specs[key] = SpecsByShape(spec, device)
    return by_shape[spec.shape]


def forget_specs() -> None:
    for key in list(_specs):
        if by_shape := _specs.pop(key, None):
            by_shape.clear()


def _forwarded(name: str, doc: str | None = None) -> Any:
    """A property that reads the handle's `PlacedSpec` without running any Python."""
    return property(operator.attrgetter(f"_placed.{name}"), doc=doc)


class Handle:
    """A reference to an array on a worker, which releases the array when it is dropped."""

    # Each handle gets a `__del__` of its own that is C code alone. Ctrl-C could land in a Python
    # finalizer, where it would be swallowed along with the release.
    __slots__ = ("__del__", "__weakref__", "_id", "_origin", "_placed", "_storage")

    _id: int
    # How its values can be had without a read, if they can: see `known_values.py`.
    _origin: Any
    _placed: PlacedSpec
    _storage: Storage | None
    __del__: Callable[[], None]
    # Whether it stands for pieces, and has no array of its own: see `_spread/`.
    _is_spread = False

    shape: Final[Shape] = _forwarded("shape", "The length of each axis.")
    dtype: Final[DType] = _forwarded("dtype", "The type of the elements.")
    device: Final[Device] = _forwarded("device", "Where it lives.")
    _spec: Final[Spec] = _forwarded("spec")

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        raise TypeError("make a tensor with af.asarray(data), or another of afield's functions")

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that its elements take."""
        return self.size * self.dtype.itemsize

    def numpy(self) -> Array:
        """Its values, in a new NumPy array."""
        values: Array = self._as_operand()._ask(pb.READ)
        if values.shape != self.shape or values.dtype != self.dtype:
            raise ProtocolError(
                f"{self.device} holds {values.dtype} of shape {values.shape} where {self.dtype} of "
                f"shape {self.shape} was due. Install the same NumPy release on both sides."
            )
        return values

    def wait(self, timeout: float | str | None = None) -> Self:
        """Wait until it is computed, or raise its failure. A `TimeoutError` cancels nothing."""
        self._as_operand()._ask(pb.DESCRIBE, waiting.checked_timeout(timeout))
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        """Like `wait`, without blocking the loop. Cancelling the task cancels the awaited work."""
        operand = self._as_operand()
        yield from awaiting.until_computed(operand._placed.stream, operand._id).__await__()
        return self

    def _as_operand(self) -> Tensor:
        """The plain tensor that an op takes for it."""
        return self  # type: ignore[return-value]

    def _set_spec(self, spec: Spec, device: Device | None = None) -> None:
        self._placed = placed_spec(spec, device or self.device)

    def _ask(self, opcode: int, timeout_s: float | None = None) -> Any:
        """What the worker answers about it, once the work before it is done."""
        if trace := ambient_state.current.get().trace:
            trace.refuse_read()
        stream = self._placed.stream
        scope = stream.prepare()
        request = stream.ask(opcode, self._id, scope=scope, flush=False)
        began_at = perf_counter()
        stream.scopes.wait((request,), scope, timeout_s, stream.flush)
        try:
            outcome = stream.outcome_of(request)
        except (ArithmeticError, IndexError, ValueError) as error:
            as_in_numpy(error)
            raise
        habits.note_read(stream, perf_counter() - began_at)
        return outcome

    def _download_implicitly(self, what: str) -> Array:
        ambient = ambient_state.current.get()
        # xarray tests a condition by converting it, which is no more than `if x:` reads.
        if ambient.forbids_downloads and (self.shape or self.dtype.kind != "b"):
            raise DownloadForbiddenError(
                f"{what} would download a tensor of shape {self.shape} "
                f"({format_size(self.nbytes)}) inside forbid_downloads(). "
                "Use afield's own function, or call .numpy() if the download is meant."
            )
        lost_gradients.check_read(self, what)
        habits.note_download(what, self.nbytes)
        return self.numpy()


def new_tensor(placed: PlacedSpec) -> Tensor:
    """It is made before its instruction is queued, so that no interrupt can leak the array."""
    tensor = object.__new__(namespace.Tensor)
    tensor._placed, tensor._storage, tensor._origin = placed, None, None
    tensor._id = tensor_id = waiting.next_id()
    tensor.__del__ = MethodType(placed.stream.put, -tensor_id)
    return tensor
