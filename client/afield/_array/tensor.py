"""`Tensor`, the array type: its operators, indexing, protocols and NumPy's methods."""

from __future__ import annotations

import itertools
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
from afield._array import (
    callers,
    items,
    known_values,
    lost_writes,
    memory,
    methods,
    operators,
    printing,
)
from afield._array.flat import Flat
from afield._array.methods import Order, store
from afield._array.operators import ACCEPTED, arithmetic, equality, forward
from afield._dispatch import basic_indexing, lost_gradients, transfer
from afield._dispatch.arguments import Integers, integer, integers
from afield._dispatch.call_site import is_numpy_program
from afield._dispatch.handle import Handle
from afield._dispatch.late_bound import namespace
from afield._runtime import ambient_state
from afield._runtime.device import Device
from afield_core.dtypes import NAME_OF
from afield_core.ops import elementwise, views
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
    __pow__, __rpow__, __ipow__ = operators.power()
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

    if not TYPE_CHECKING:
        shape = Handle.shape.setter(memory.set_shape)

    base = property(memory.base)

    @property
    def flags(self) -> memory.Flags:
        """NumPy's `flags`. Only `writeable` can be set."""
        # A library that finds them takes the tensor for memory that its compiled code can write.
        if callers.wants_arrays(sys._getframe(1)):
            raise AttributeError("a tensor's memory is on a worker. Pass a NumPy array.")
        return memory.Flags(self)

    @property
    def strides(self) -> tuple[int, ...]:
        """The bytes from one element to the next, along each axis. It waits for the worker."""
        return memory.layout_of(self).strides

    @property
    def flat(self) -> Flat:
        """Its elements by their positions in C order, to iterate over, read and write."""
        return Flat(self)

    @flat.setter
    def flat(self, values: Operand) -> None:
        Flat(self)[:] = values

    @property
    def pieces(self) -> list[Tensor]:
        """The ordinary tensors that it is made of, in order. They share its memory."""
        return namespace._spread.pieces_of(self)

    @property
    def spread_axis(self) -> int | None:
        """The axis along which it is cut into `pieces`. None for a whole tensor."""
        return None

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
        # need identity. `set(labels)` needs the values. Only the caller tells the two apart.
        if sys._getframe(1).f_globals.get("__name__") == "asyncio.tasks":
            return id(self)
        if not self._placed.is_scalar or type(self) is not Tensor:
            raise TypeError("a tensor is unhashable, unless it is a scalar. Use .tolist().")
        if not isinstance(self._origin, np.generic) or self._storage:
            # A dict goes on to compare it, which then needs no read.
            self._origin = self.numpy()[()]
        return hash(self._origin)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        lost_writes.note_length_taken(sys._getframe(1))
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        caller, ambient = sys._getframe().f_back, ambient_state.current.get()
        is_recorded = lost_gradients.open_tapes or ambient.trace or not self._is_array
        are_floats = self.dtype.kind in "fc"
        if (
            self.ndim == 1
            and not is_recorded
            and callers.wants_numbers(caller, are_floats=are_floats)
        ):
            return known_values.numbers(self)
        parts = map(self.__getitem__, places := range(len(self)))
        if type(self) is not Tensor or self.nbytes > known_values.BYTES_A_READ:
            return parts
        return map(known_values.keep, parts, itertools.repeat(self), places)

    @property
    def _is_array(self) -> bool:
        """Whether it is neither a variable nor traced."""
        return type(self) is Tensor or self._is_spread

    def numpy(self) -> Array:
        """Its values, in a new NumPy array."""
        known = None if self._origin is None else known_values.look_up(self)
        return Handle.numpy(self) if known is None else known

    def __contains__(self, value: Any, /) -> bool:
        return isinstance(value, ACCEPTED) and bool(namespace.any(self == value))

    def __bytes__(self) -> bytes:
        is_count = self._placed.is_scalar and self.dtype.kind in "iu"
        return bytes(int(self)) if is_count else self.numpy().tobytes()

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
        is_number = self._placed.is_scalar and is_numpy_program(sys._getframe().f_back)
        if not (specification or is_number):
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
        if lost_writes.would_alias(caller, copy) and not lost_writes.is_temporary(self):
            values.setflags(write=False)
        return np.asarray(values, dtype)

    def to_numpy(self) -> Array:
        """An implicit download, by the name that matplotlib asks a foreign array for one."""
        return self._download_implicitly("conversion to a NumPy array")

    @property
    def data(self) -> memoryview:
        """A read-only download, for a NumPy program or for SciPy's writers of files."""
        caller = sys._getframe(1)
        if not (is_numpy_program(caller) or caller.f_globals.get("__package__") == "scipy.io"):
            raise AttributeError("a tensor's memory is on a worker. Use .numpy().data.")
        return self.to_numpy().data.toreadonly()

    @property
    def __array_interface__(self) -> dict[str, Any]:
        # Given strides, Pillow calls `tobytes`. NumPy would want an address.
        if callers.library_of(sys._getframe(1)) != "PIL":
            raise AttributeError("__array_interface__")
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "strides": ()}

    def __array_function__(
        self,
        function: Callable[..., Any],
        types: Collection[type],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        return namespace._numpy.array_function(function, types, args, kwargs)

    if not TYPE_CHECKING:

        @property
        def __class__(self):
            # `isinstance` asks for this, and it is all that much of ndimage asks of an `output`.
            lost_writes.refuse_as_output(self, caller := sys._getframe(1))
            is_scalar = type(self) is Tensor and self._placed.is_scalar
            return callers.class_shown(type(self), self.dtype.type if is_scalar else None, caller)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return namespace._numpy.array_ufunc(ufunc, method, inputs, options)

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

    all, any, max, min = map(methods.calling, ("all", "any", "max", "min"))
    mean, prod, sum = map(methods.calling, ("mean", "prod", "sum"))
    argmax, argmin, argpartition = map(methods.calling, ("argmax", "argmin", "argpartition"))
    cumprod, cumsum, std, var = map(methods.calling, ("cumprod", "cumsum", "std", "var"))
    clip, dot, round, trace = map(methods.calling, ("clip", "dot", "round", "trace"))
    nonzero, repeat, squeeze = map(methods.calling, ("nonzero", "repeat", "squeeze"))
    searchsorted, take = map(methods.calling, ("searchsorted", "take"))
    dump, dumps, tobytes = map(methods.on_values, ("dump", "dumps", "tobytes"))
    tofile, tolist = map(methods.on_values, ("tofile", "tolist"))
    as_integer_ratio, is_integer = map(methods.of_scalar, ("as_integer_ratio", "is_integer"))
    numerator, denominator = map(methods.of_scalar, ("numerator", "denominator"))
    bit_count, hex = map(methods.of_scalar, ("bit_count", "hex"))
    resize, setflags, view = memory.resize, memory.setflags, memory.view

    def argsort(
        self,
        axis: SupportsIndex | None = -1,
        kind: str | None = None,
        order: None = None,
        *,
        stable: bool | None = None,
    ) -> Tensor:
        """The positions that sort the tensor. It is stable by default, except in `afield.numpy`."""
        if not is_numpy_program(sys._getframe().f_back):
            kind, stable = None, stable is not False
        return namespace.argsort(self, axis, kind, order, stable=stable)  # type: ignore[call-arg, arg-type, misc]

    def astype(
        self,
        dtype: DTypeLike,
        order: Order = "K",
        casting: Literal["no", "equiv", "safe", "same_kind", "unsafe"] = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> Tensor:
        """The tensor converted to `dtype`.

        Where a NumPy program asks for one that no tensor can hold, it is a download.
        """
        dtype = np.dtype(dtype)
        if dtype not in NAME_OF and is_numpy_program(sys._getframe().f_back):
            values = self._download_implicitly(f"a conversion to {dtype}")
            converted: Any = values.astype(dtype, order, casting)
            return converted[()] if self._placed.is_scalar else converted  # type: ignore[no-any-return]
        if casting != "unsafe" and not np.can_cast(self.dtype, dtype, casting):
            raise TypeError(f"the rule {casting!r} forbids a cast of {self.dtype} to {dtype}")
        converted = namespace._standard.astype(self, dtype, copy=copy)
        return converted if order == "K" else namespace.asarray(converted, order=order)  # type: ignore[call-arg]

    def byteswap(self, inplace: bool = False) -> Tensor:
        """The tensor with the bytes of each number in reverse order."""
        lost_gradients.check_read(self, "byteswap")
        width = self.real.itemsize
        swapped = self.flatten().view(np.uint8).reshape(-1, width)[:, ::-1].flatten()
        swapped = swapped.view(self.dtype).reshape(self.shape)
        return store(swapped if self.shape else swapped[()], self if inplace else None)

    def choose(self, *choices: Any, **options: Any) -> Tensor:
        """`afield.choose` by this tensor. The choices may be separate arguments."""
        return namespace.choose(self, choices[0] if len(choices) == 1 else choices, **options)  # type: ignore[attr-defined, no-any-return]

    def compress(self, condition: Operand, axis: int | None = None, out: Any = None) -> Tensor:
        """`afield.compress` of this tensor."""
        return namespace.compress(condition, self, axis, out)  # type: ignore[attr-defined, no-any-return]

    def conj(self) -> Tensor:
        """The complex conjugate. A real tensor is its own."""
        return namespace.conj(self) if self.dtype.kind == "c" else self

    conjugate = conj

    def copy(self, order: Order = "C") -> Tensor:
        """A tensor with the same values and memory of its own."""
        return _dispatch.apply(elementwise.COPY, self, order=order)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        """A read-only view of a diagonal of two axes, as the last axis."""
        matrices = namespace.moveaxis(self, (axis1, axis2), (-2, -1))
        return namespace.linalg.diagonal(matrices, offset=offset)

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

    def getfield(self, dtype: DTypeLike, offset: int = 0) -> Tensor:
        """A view of the bytes at `offset` in each element, as that dtype."""
        lost_gradients.check_read(self, "getfield")
        width = np.dtype(dtype).itemsize
        if not 0 <= offset <= self.itemsize - width:
            raise ValueError(f"{width} bytes at {offset} do not fit in an element of {self.dtype}")
        field = self[..., None].view(np.uint8)[..., offset : offset + width]
        return field.view(dtype)[..., 0]  # type: ignore[no-any-return]

    def setfield(self, val: Operand, dtype: DTypeLike, offset: int = 0) -> None:
        """Writes to what `getfield` views."""
        self.getfield(dtype, offset)[...] = val

    def partition(self, kth: Any, axis: SupportsIndex = -1, *more: Any, **options: Any) -> None:
        """`afield.partition`, in place."""
        self[...] = namespace.partition(self, kth, integer(axis), *more, **options)  # type: ignore[attr-defined]

    def put(self, indices: Operand, values: Operand, mode: str = "raise") -> None:
        """`afield.put` into this tensor."""
        namespace.put(self, indices, values, mode)  # type: ignore[attr-defined]

    def ravel(self, order: Order = "C") -> Tensor:
        """The elements along one axis: a view if they are contiguous in that order, else a copy."""
        return _dispatch.apply(views.RAVEL, namespace._standard.asarray(self), order=order)

    def reshape(
        self, shape: Integers, /, *more: SupportsIndex, order: str = "C", copy: bool | None = None
    ) -> Tensor:
        """`afield.reshape` of this tensor. The lengths may be separate arguments."""
        lengths = integers((shape, *more) if more else shape)
        if order == "C" or order is None:
            return namespace._standard.reshape(self, lengths, copy=copy)
        if order in ("F", "f") or (order in ("A", "a") and self.flags.fnc):
            return self.T.reshape(lengths[::-1], copy=copy).T
        if order in ("c", "A", "a"):
            return self.reshape(lengths, copy=copy)
        raise ValueError(f"order must be 'C', 'F' or 'A', not {order!r}")

    def sort(self, axis: SupportsIndex = -1, *arguments: Any, **options: Any) -> None:
        """`afield.sort`, in place."""
        self[...] = namespace.sort(self, integer(axis), *arguments, **options)

    def swapaxes(self, axis1: SupportsIndex, axis2: SupportsIndex, /) -> Tensor:
        """A view with two axes swapped."""
        first, second = (normalize_axis_index(integer(axis), self.ndim) for axis in (axis1, axis2))
        axes = list(range(self.ndim))
        axes[first], axes[second] = second, first
        return namespace._standard.permute_dims(self, axes)

    def transpose(self, *axes: Any) -> Tensor:
        """`afield.permute_dims` of this tensor. The axes may be separate arguments."""
        return namespace._standard.permute_dims(self, axes[0] if len(axes) == 1 else axes or None)


def _name_methods() -> None:
    """Those that were made elsewhere need their names here, for `help` and for pickle."""
    for name, method in vars(Tensor).items():
        if isinstance(method, FunctionType) and name.startswith("__") and name != "__trunc__":
            method.__module__, method.__name__ = __name__, name
            method.__qualname__ = f"Tensor.{name}"


_name_methods()

Operand: TypeAlias = Tensor | Scalar | Array | Sequence[Any]
