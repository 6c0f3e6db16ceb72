"""`Tensor`, the array type: its operators, indexing, protocols and NumPy's methods."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from afield import _dispatch
from afield._array import items, lost_writes, methods, numpy_functions, operators, printing, ufuncs
from afield._array.methods import Order
from afield._array.operators import ACCEPTED, arithmetic, equality, forward
from afield._array.ufuncs import store
from afield._dispatch import basic_indexing, lost_gradients, transfer
from afield._dispatch.arguments import Axes, Integers, integer, integers
from afield._dispatch.handle import Handle
from afield._dispatch.late_bound import namespace
from afield._runtime.device import Device
from afield_core.ops import elementwise, reductions, views
from afield_core.ops.linalg import products
from afield_core.spec import Array, Scalar

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_DLPACK_CPU = (1, 0)


class Tensor(Handle):
    """An array that lives on a worker. Make one with `afield.asarray` or another function.

    Threads may share one, with no lock. Their ops on it run in the order in which they are issued.
    """

    __slots__ = ()

    __add__, __radd__, __iadd__ = arithmetic(elementwise.ADD_IN_PLACE)
    __sub__, __rsub__, __isub__ = arithmetic(elementwise.SUBTRACT_IN_PLACE)
    __truediv__, __rtruediv__, __itruediv__ = arithmetic(elementwise.DIVIDE_IN_PLACE)
    __floordiv__, __rfloordiv__, __ifloordiv__ = arithmetic(elementwise.FLOOR_DIVIDE_IN_PLACE)
    __mod__, __rmod__, __imod__ = arithmetic(elementwise.REMAINDER_IN_PLACE)
    __and__, __rand__, __iand__ = arithmetic(elementwise.BITWISE_AND_IN_PLACE)
    __or__, __ror__, __ior__ = arithmetic(elementwise.BITWISE_OR_IN_PLACE)
    __xor__, __rxor__, __ixor__ = arithmetic(elementwise.BITWISE_XOR_IN_PLACE)
    __lshift__, __rlshift__, __ilshift__ = arithmetic(elementwise.BITWISE_LEFT_SHIFT_IN_PLACE)
    __rshift__, __rrshift__, __irshift__ = arithmetic(elementwise.BITWISE_RIGHT_SHIFT_IN_PLACE)
    __mul__ = operators.multiplying(elementwise.MULTIPLY, is_reflected=False)
    __rmul__ = operators.multiplying(elementwise.MULTIPLY, is_reflected=True)
    __imul__ = operators.augmented(elementwise.MULTIPLY_IN_PLACE)
    __pow__ = operators.power(elementwise.POW, elementwise.SQUARE)
    __rpow__ = operators.reflected(elementwise.POW)
    __ipow__ = operators.augmented(elementwise.POW_IN_PLACE)
    __matmul__ = forward(products.MATMUL)
    __rmatmul__ = operators.reflected(products.MATMUL)

    __eq__ = equality(elementwise.EQUAL, if_not_numeric=False)  # type: ignore[assignment]
    __ne__ = equality(elementwise.NOT_EQUAL, if_not_numeric=True)  # type: ignore[assignment]
    __lt__ = forward(elementwise.LESS)
    __le__ = forward(elementwise.LESS_EQUAL)
    __gt__ = forward(elementwise.GREATER)
    __ge__ = forward(elementwise.GREATER_EQUAL)

    def __imatmul__(self, other: Operand, /) -> Tensor:
        return store(self @ other, self)

    def __divmod__(self, other: Operand, /) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Operand, /) -> tuple[Tensor, Tensor]:
        return namespace.floor_divide(other, self), namespace.remainder(other, self)

    __abs__ = operators.unary(elementwise.ABS)
    __invert__ = operators.unary(elementwise.BITWISE_INVERT)
    __neg__ = operators.unary(elementwise.NEGATIVE)
    __pos__ = operators.unary(elementwise.POSITIVE)

    @property
    def itemsize(self) -> int:
        """The bytes that one element takes."""
        return self.dtype.itemsize

    @property
    @operators.issuing(views.PERMUTE_DIMS, axes=None)
    def T(self) -> Tensor:
        """A view with the axes in reverse order."""
        return _dispatch.apply(views.PERMUTE_DIMS, self, axes=None)

    @property
    @operators.issuing(views.MATRIX_TRANSPOSE)
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
        return _dispatch.apply(views.MATRIX_TRANSPOSE, self)

    @property
    def real(self) -> Tensor:
        """A view of the real parts."""
        return _dispatch.apply(views.REAL, self)

    @real.setter
    def real(self, value: Operand) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Tensor:
        """A view of the imaginary parts."""
        return _dispatch.apply(views.IMAG, self)

    @imag.setter
    def imag(self, value: Operand) -> None:
        if self.dtype.kind != "c":
            raise TypeError(f"a tensor of {self.dtype} has no imaginary part to set")
        self.imag[...] = value

    __getitem__ = items.get_item
    __setitem__ = items.set_item

    def __delitem__(self, key: Any, /) -> None:
        raise ValueError("a tensor's elements cannot be deleted")

    def __hash__(self) -> int:
        # asyncio's `gather` and `as_completed` hash their awaitables before they wrap them, and
        # need identity. `set(labels)` needs the values, as of NumPy's scalars, and with identity
        # would be silently wrong. Only the caller tells the two apart.
        if sys._getframe(1).f_globals.get("__name__") == "asyncio.tasks":
            return id(self)
        raise TypeError("a tensor is unhashable. Use .item() or .tolist() for its values.")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        lost_writes.note_length_taken(sys._getframe(1))
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any, /) -> bool:
        return isinstance(value, ACCEPTED) and bool(namespace.any(self == value))

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(
                f"the truth of a tensor of shape {self.shape} is ambiguous. Use any() or all()."
            )
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self._as_number("int"))

    __trunc__ = __int__

    def __floor__(self) -> int:
        return math.floor(self._as_number("int"))  # type: ignore[no-any-return]

    def __ceil__(self) -> int:
        return math.ceil(self._as_number("int"))  # type: ignore[no-any-return]

    def __float__(self) -> float:
        lost_gradients.check_read(self, "float()")
        return float(self._as_number("float"))

    def __complex__(self) -> complex:
        lost_gradients.check_read(self, "complex()")
        return complex(self._as_number("complex"))

    def __index__(self) -> int:
        basic_indexing.refuse_read(sys._getframe().f_back)
        if self.dtype.kind not in "iu":
            raise TypeError(f"a tensor of {self.dtype} cannot serve as an integer")
        return operator.index(self._as_number("int"))

    def __round__(self, ndigits: int | None = None, /) -> Any:
        return round(self._as_number("int")) if ndigits is None else namespace.round(self, ndigits)

    def _as_number(self, kind: str) -> Any:
        if self.shape:
            raise TypeError(f"only a 0-d tensor converts to {kind}, not one of shape {self.shape}")
        return self.numpy().item()

    __repr__ = printing.describe
    __str__ = printing.show

    def __format__(self, specification: str, /) -> str:
        if not specification:
            return str(self)
        if self.shape:
            raise TypeError(f"only a 0-d tensor takes a format, not one of shape {self.shape}")
        return format(self.numpy(), specification)

    def __reduce_ex__(self, protocol: SupportsIndex, /) -> Any:
        return (operator.getitem, (self[...], ())) if self._placed.is_scalar else self.__reduce__()

    def __copy__(self) -> Tensor:
        return self.copy("K")

    def __deepcopy__(self, memo: dict[int, Any], /) -> Tensor:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the values, and loads onto the default device of its time."""
        return namespace.pickling.load_tensor, (self._download_implicitly("pickle"),)

    def to_device(self, device: Device, /, *, stream: None = None) -> Tensor:
        """A copy on that device, or itself if it is there. The bytes go from worker to worker."""
        if stream is not None:
            raise ValueError("afield has no streams. Leave out `stream`.")
        return transfer.to_device(self._as_operand(), device)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(f"afield has Array API {', '.join(API_VERSIONS)}, not {api_version!r}")
        return namespace

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a tensor lives on a worker: NumPy cannot have it without a copy")
        caller = sys._getframe(1)
        lost_writes.refuse_download_of_output(self, caller)
        values = self._download_implicitly("conversion to a NumPy array")
        if lost_writes.would_alias(caller, copy):
            values.setflags(write=False)
        return np.asarray(values, dtype)

    def __array_function__(
        self,
        function: Callable[..., Any],
        types: Collection[type],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        return numpy_functions.call(function, types, args, kwargs)

    if not TYPE_CHECKING:

        @property
        def __class__(self):
            # `isinstance` asks for this, and it is all that much of ndimage asks of an `output`.
            lost_writes.refuse_as_output(self, sys._getframe(1))
            return type(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return ufuncs.call(ufunc, method, inputs, options)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Exports a downloaded copy."""
        if copy is False:
            raise BufferError("a tensor lives on a worker: it cannot be exported without a copy")
        return self._download_implicitly("DLPack export").__dlpack__(
            stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    # NumPy's functions, such as `numpy.sum`, call the method of the same name on a foreign array,
    # and pass `out`. So these take NumPy's arguments, and their work stays on the worker.
    all = methods.reducing(reductions.ALL, "axis", "out", "keepdims")
    any = methods.reducing(reductions.ANY, "axis", "out", "keepdims")
    argmax = methods.calling("argmax", "axis", "out")
    argmin = methods.calling("argmin", "axis", "out")
    max = methods.reducing(reductions.MAX, "axis", "out", "keepdims")
    mean = methods.reducing(reductions.MEAN, "axis", "dtype", "out", "keepdims")
    min = methods.reducing(reductions.MIN, "axis", "out", "keepdims")
    prod = methods.reducing(reductions.PROD, "axis", "dtype", "out", "keepdims")
    std = methods.calling("std", "axis", "dtype", "out", "ddof", "keepdims")
    sum = methods.reducing(reductions.SUM, "axis", "dtype", "out", "keepdims")
    var = methods.calling("var", "axis", "dtype", "out", "ddof", "keepdims")
    clip = methods.calling("clip", "min", "max", "out", broadcasts=True)
    round = methods.calling("round", "decimals", "out")

    def argsort(
        self,
        axis: SupportsIndex | None = -1,
        kind: str | None = None,
        order: None = None,
        *,
        stable: bool | None = None,
    ) -> Tensor:
        """The positions that sort the tensor. It is stable for any `kind`, unless told not to."""
        if order is not None:
            raise ValueError("a tensor has no fields to order by")
        return namespace.argsort(self, axis, stable=stable is not False)

    def astype(
        self,
        dtype: DTypeLike,
        *,
        casting: Literal["no", "equiv", "safe", "same_kind", "unsafe"] = "unsafe",
        copy: bool = True,
    ) -> Tensor:
        """The tensor converted to `dtype`, if NumPy's `casting` rule allows."""
        if casting != "unsafe" and not np.can_cast(self.dtype, dtype, casting):
            raise TypeError(
                f"the rule {casting!r} forbids a cast of {self.dtype} to {np.dtype(dtype)}"
            )
        return namespace.astype(self, dtype, copy=copy)

    def conj(self) -> Tensor:
        """The complex conjugate. A real tensor is its own."""
        return namespace.conj(self) if self.dtype.kind == "c" else self

    conjugate = conj

    def copy(self, order: Order = "C") -> Tensor:
        """A tensor with the same values and memory of its own."""
        return _dispatch.apply(elementwise.COPY, self, order=order)

    def cumprod(
        self, axis: SupportsIndex | None = None, dtype: DTypeLike | None = None, out: Any = None
    ) -> Tensor:
        """The running product along `axis`, or of the flattened tensor."""
        along = self.reshape(-1) if axis is None else self
        return store(namespace.cumulative_prod(along, axis=axis, dtype=dtype), out)

    def cumsum(
        self, axis: SupportsIndex | None = None, dtype: DTypeLike | None = None, out: Any = None
    ) -> Tensor:
        """The running sum along `axis`, or of the flattened tensor."""
        along = self.reshape(-1) if axis is None else self
        return store(namespace.cumulative_sum(along, axis=axis, dtype=dtype), out)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        """A read-only view of a diagonal of two axes, as the last axis."""
        matrices = namespace.moveaxis(self, (axis1, axis2), (-2, -1))
        return namespace.linalg.diagonal(matrices, offset=offset)

    def dot(self, other: Operand, out: Any = None) -> Tensor:
        """`afield.dot` of this tensor and another."""
        return store(namespace.dot(self, other), out)

    def fill(self, value: Operand) -> None:
        """Sets every element to `value`."""
        if np.ndim(value):
            raise ValueError("fill takes a single value")
        self[...] = value

    def flatten(self, order: Order = "C") -> Tensor:
        """A 1-d copy."""
        return self.copy().reshape(-1) if order == "C" else self.ravel(order).copy()

    def item(self, *position: Any) -> Any:
        """Reads the only element, or the one at a flat or a full position, as a Python number."""
        if not position:
            if self.size != 1:
                raise ValueError(f"item needs a position for a tensor of shape {self.shape}")
            return self.numpy().item()
        index = integers(position[0] if len(position) == 1 else position)
        if len(index) == 1 and self.ndim != 1:
            index = integers(np.unravel_index(range(self.size)[index[0]], self.shape))
        if len(index) != self.ndim:
            raise ValueError(f"{index} is not a position in a tensor of shape {self.shape}")
        return namespace.stop_gradient(self)[index].numpy().item()

    def nonzero(self) -> tuple[Tensor, ...]:
        """`afield.nonzero` of this tensor."""
        return namespace.nonzero(self)

    def ravel(self, order: Order = "C") -> Tensor:
        """The elements along one axis: a view if they are contiguous in that order, else a copy."""
        return _dispatch.apply(views.RAVEL, namespace.asarray(self), order=order)

    def repeat(self, repeats: Operand, axis: SupportsIndex | None = None) -> Tensor:
        """`afield.repeat` of this tensor."""
        return namespace.repeat(self, repeats, axis)

    def reshape(
        self, shape: Integers, /, *more: SupportsIndex, order: str = "C", copy: bool | None = None
    ) -> Tensor:
        """`afield.reshape` of this tensor. The lengths may be separate arguments."""
        lengths = integers((shape, *more) if more else shape)
        if order == "C":
            return namespace.reshape(self, lengths, copy=copy)
        if order == "F":
            return namespace.reshape(self.T, lengths[::-1], copy=copy).T
        raise ValueError(f"order must be 'C' or 'F', not {order!r}")

    def searchsorted(
        self, v: Operand, side: Literal["left", "right"] = "left", sorter: Operand | None = None
    ) -> Tensor:
        """`afield.searchsorted` in this tensor."""
        return namespace.searchsorted(self, v, side, sorter)

    def sort(
        self, axis: SupportsIndex = -1, kind: str | None = None, *, stable: bool | None = None
    ) -> None:
        """Sorts the tensor in place. It is stable whatever the `kind`, unless told not to."""
        self[...] = namespace.sort(self, integer(axis), stable=stable is not False)

    def squeeze(self, axis: Axes = None) -> Tensor:
        """`afield.squeeze` of this tensor."""
        return namespace.squeeze(self, axis)

    def swapaxes(self, axis1: SupportsIndex, axis2: SupportsIndex, /) -> Tensor:
        """A view with two axes swapped."""
        first, second = (normalize_axis_index(integer(axis), self.ndim) for axis in (axis1, axis2))
        axes = list(range(self.ndim))
        axes[first], axes[second] = second, first
        return namespace.permute_dims(self, axes)

    def take(
        self,
        indices: Operand,
        axis: SupportsIndex | None = None,
        out: Any = None,
        mode: Literal["raise", "wrap", "clip"] = "raise",
    ) -> Tensor:
        """`afield.take` from this tensor. `mode` says what becomes of an index out of range."""
        if mode not in ("raise", "wrap", "clip"):
            raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
        if mode != "raise":
            length = (
                self.size
                if axis is None
                else self.shape[normalize_axis_index(integer(axis), self.ndim)]
            )
            indices = namespace.asarray(indices, device=self.device)
            indices = indices % length if mode == "wrap" else namespace.clip(indices, 0, length - 1)
        return store(namespace.take(self, indices, axis), out)

    def tobytes(self, order: Literal["C", "F"] = "C") -> bytes:
        """Reads the elements as raw bytes."""
        return self.numpy().tobytes(order)

    def tolist(self) -> Any:
        """Reads the elements as nested lists of Python numbers."""
        return self.numpy().tolist()

    def trace(
        self,
        offset: int = 0,
        axis1: int = 0,
        axis2: int = 1,
        dtype: DTypeLike | None = None,
        out: Any = None,
    ) -> Tensor:
        """The sum of a diagonal of two axes."""
        return self.diagonal(offset, axis1, axis2).sum(-1, dtype, out)

    def transpose(self, *axes: Any) -> Tensor:
        """`afield.permute_dims` of this tensor. The axes may be separate arguments."""
        return namespace.permute_dims(self, axes[0] if len(axes) == 1 else axes or None)


def _name_methods() -> None:
    """Those that were made elsewhere need their names here, for `help` and for pickle."""
    for name, method in vars(Tensor).items():
        if isinstance(method, FunctionType) and name.startswith("__") and name != "__trunc__":
            method.__module__, method.__name__ = __name__, name
            method.__qualname__ = f"Tensor.{name}"


_name_methods()

Operand: TypeAlias = Tensor | Scalar | Array | Sequence[Any]
