"""The array type: its indexing, and the Python and NumPy protocols."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from afield import _dispatch
from afield._array import lost_writes, methods, numpy_functions, printing, ufuncs
from afield._array.operators import ACCEPTED, augmented, equality, forward, multiplying, reflected
from afield._dispatch import escapes, subscripts, transfer
from afield._dispatch.handle import Handle
from afield._dispatch.late_bound import namespace
from afield._runtime.device import Device
from afield_core.ops import elementwise, indexing, views
from afield_core.ops.linalg import products
from afield_core.spec import Array, Scalar

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_DLPACK_CPU = (1, 0)


class Tensor(Handle):
    """An array that lives on a worker. Make one with `afield.asarray` or another function."""

    __slots__ = ()

    __add__ = forward(elementwise.ADD)
    __radd__ = reflected(elementwise.ADD)
    __iadd__ = augmented(elementwise.ADD_IN_PLACE)
    __sub__ = forward(elementwise.SUBTRACT)
    __rsub__ = reflected(elementwise.SUBTRACT)
    __isub__ = augmented(elementwise.SUBTRACT_IN_PLACE)
    __mul__ = multiplying(elementwise.MULTIPLY, is_reflected=False)
    __rmul__ = multiplying(elementwise.MULTIPLY, is_reflected=True)
    __imul__ = augmented(elementwise.MULTIPLY_IN_PLACE)
    __truediv__ = forward(elementwise.DIVIDE)
    __rtruediv__ = reflected(elementwise.DIVIDE)
    __itruediv__ = augmented(elementwise.DIVIDE_IN_PLACE)
    __floordiv__ = forward(elementwise.FLOOR_DIVIDE)
    __rfloordiv__ = reflected(elementwise.FLOOR_DIVIDE)
    __ifloordiv__ = augmented(elementwise.FLOOR_DIVIDE_IN_PLACE)
    __mod__ = forward(elementwise.REMAINDER)
    __rmod__ = reflected(elementwise.REMAINDER)
    __imod__ = augmented(elementwise.REMAINDER_IN_PLACE)
    __pow__ = forward(elementwise.POW)
    __rpow__ = reflected(elementwise.POW)
    __ipow__ = augmented(elementwise.POW_IN_PLACE)
    __and__ = forward(elementwise.BITWISE_AND)
    __rand__ = reflected(elementwise.BITWISE_AND)
    __iand__ = augmented(elementwise.BITWISE_AND_IN_PLACE)
    __or__ = forward(elementwise.BITWISE_OR)
    __ror__ = reflected(elementwise.BITWISE_OR)
    __ior__ = augmented(elementwise.BITWISE_OR_IN_PLACE)
    __xor__ = forward(elementwise.BITWISE_XOR)
    __rxor__ = reflected(elementwise.BITWISE_XOR)
    __ixor__ = augmented(elementwise.BITWISE_XOR_IN_PLACE)
    __lshift__ = forward(elementwise.BITWISE_LEFT_SHIFT)
    __rlshift__ = reflected(elementwise.BITWISE_LEFT_SHIFT)
    __ilshift__ = augmented(elementwise.BITWISE_LEFT_SHIFT_IN_PLACE)
    __rshift__ = forward(elementwise.BITWISE_RIGHT_SHIFT)
    __rrshift__ = reflected(elementwise.BITWISE_RIGHT_SHIFT)
    __irshift__ = augmented(elementwise.BITWISE_RIGHT_SHIFT_IN_PLACE)
    __matmul__ = forward(products.MATMUL)
    __rmatmul__ = reflected(products.MATMUL)

    __eq__ = equality(elementwise.EQUAL, if_not_numeric=False)  # type: ignore[assignment]
    __ne__ = equality(elementwise.NOT_EQUAL, if_not_numeric=True)  # type: ignore[assignment]
    __lt__ = forward(elementwise.LESS)
    __le__ = forward(elementwise.LESS_EQUAL)
    __gt__ = forward(elementwise.GREATER)
    __ge__ = forward(elementwise.GREATER_EQUAL)

    all = methods.all
    any = methods.any
    argmax = methods.argmax
    argmin = methods.argmin
    argsort = methods.argsort
    astype = methods.astype
    clip = methods.clip
    conj = methods.conj
    copy = methods.copy
    cumprod = methods.cumprod
    cumsum = methods.cumsum
    diagonal = methods.diagonal
    dot = methods.dot
    fill = methods.fill
    flatten = methods.flatten
    item = methods.item
    max = methods.max
    mean = methods.mean
    min = methods.min
    nonzero = methods.nonzero
    prod = methods.prod
    ravel = methods.ravel
    repeat = methods.repeat
    reshape = methods.reshape
    round = methods.round
    searchsorted = methods.searchsorted
    sort = methods.sort
    squeeze = methods.squeeze
    std = methods.std
    sum = methods.sum
    swapaxes = methods.swapaxes
    take = methods.take
    tobytes = methods.tobytes
    tolist = methods.tolist
    trace = methods.trace
    transpose = methods.transpose
    var = methods.var
    conjugate = methods.conj

    def __imatmul__(self, other: Operand, /) -> Tensor:
        return ufuncs.store(self @ other, self)

    def __divmod__(self, other: Operand, /) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Operand, /) -> tuple[Tensor, Tensor]:
        return namespace.floor_divide(other, self), namespace.remainder(other, self)

    def __abs__(self) -> Tensor:
        return _dispatch.apply(elementwise.ABS, self)

    def __invert__(self) -> Tensor:
        return _dispatch.apply(elementwise.BITWISE_INVERT, self)

    def __neg__(self) -> Tensor:
        return _dispatch.apply(elementwise.NEGATIVE, self)

    def __pos__(self) -> Tensor:
        return _dispatch.apply(elementwise.POSITIVE, self)

    @property
    def itemsize(self) -> int:
        """The bytes that one element takes."""
        return self.dtype.itemsize

    @property
    def T(self) -> Tensor:
        """A view with the axes in reverse order."""
        return _dispatch.apply(views.PERMUTE_DIMS, self, axes=None)

    @property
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

    def __getitem__(self, key: Any, /) -> Tensor:
        pattern, operands, is_view = subscripts.parse(key, self.shape)
        op = indexing.SLICE if is_view else indexing.GATHER
        # Nothing may write to a scalar through a view.
        source = self.copy() if is_view and self._kind.is_scalar else self
        return _dispatch.apply(op, source, *operands, pattern=pattern)

    def __setitem__(self, key: Any, value: Operand, /) -> None:
        pattern, operands, _ = subscripts.parse(key, self.shape)
        if type(value) is Tensor:
            if type(key) is int and value.shape and value._storage is self._storage is not None:
                lost_writes.refuse_shuffle(sys._getframe(1))
        elif isinstance(value, float):
            # Whether an integer can hold it depends on the value, which inference does not see.
            value = int(value) if self.dtype.kind in "iu" else value
        elif not isinstance(value, Handle | int | complex | np.number | np.bool | np.ndarray):
            value = namespace.asarray(value, dtype=self.dtype, device=self.device)
        _dispatch.apply_write(indexing.SETITEM, self, value, *operands, pattern=pattern)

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
        escapes.check_read(self, "float()")
        return float(self._as_number("float"))

    def __complex__(self) -> complex:
        escapes.check_read(self, "complex()")
        return complex(self._as_number("complex"))

    def __index__(self) -> int:
        if self.dtype.kind not in "iu":
            raise TypeError(f"a tensor of {self.dtype} cannot serve as an integer")
        return operator.index(self._as_number("int"))

    def __round__(self, ndigits: int | None = None, /) -> Any:
        return round(self._as_number("int")) if ndigits is None else namespace.round(self, ndigits)

    def _as_number(self, kind: str) -> Any:
        if self.shape:
            raise TypeError(f"only a 0-d tensor converts to {kind}, not one of shape {self.shape}")
        return self.numpy().item()

    def __repr__(self) -> str:
        return printing.describe(self)

    def __str__(self) -> str:
        return printing.show(self)

    def __format__(self, specification: str, /) -> str:
        if not specification:
            return str(self)
        if self.shape:
            raise TypeError(f"only a 0-d tensor takes a format, not one of shape {self.shape}")
        return format(self.numpy(), specification)

    def __reduce_ex__(self, protocol: SupportsIndex, /) -> Any:
        return (operator.getitem, (self[...], ())) if self._kind.is_scalar else self.__reduce__()

    def __copy__(self) -> Tensor:
        return self.copy("K")

    def __deepcopy__(self, memo: dict[int, Any], /) -> Tensor:
        return self.copy("K")

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the values, and loads onto the default device of its time."""
        return namespace.pickling.load_tensor, (self._download_implicitly("pickle"),)

    def to_device(self, device: Device, /, *, stream: None = None) -> Tensor:
        """A copy on that device, or itself if it is there. The bytes go from worker to worker."""
        if stream is not None:
            raise ValueError("afield has no streams. Leave out `stream`.")
        return transfer.to_device(self, device)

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


Operand: TypeAlias = Tensor | Scalar | Array | Sequence[Any]
