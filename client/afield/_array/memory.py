"""What a tensor shows of its memory: `strides`, `flags`, `base`, `view` and a new `shape`.

Only the worker knows how a tensor lies in memory, so most of these wait for it.
"""

from __future__ import annotations

import inspect
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from afield._array import known_values, lost_writes
from afield._dispatch import apply, lost_gradients
from afield._dispatch.arguments import integers
from afield._dispatch.late_bound import namespace
from afield._dispatch.lost_gradients import open_tapes
from afield._dispatch.recording import before_write
from afield._runtime import ambient_state
from afield._runtime.device import DeviceGroup
from afield_core.dtypes import NAME_OF
from afield_core.ops import layout
from afield_core.spec import Shape

if TYPE_CHECKING:
    from afield._array.tensor import Tensor


class Layout(NamedTuple):
    """How a tensor lies in its storage, in bytes."""

    is_c_contiguous: int
    is_f_contiguous: int
    offset: int
    storage_bytes: int
    strides: Shape

    @classmethod
    def of(cls, told: list[int]) -> Layout:
        """From the values of the `layout` op."""
        c, f, offset, storage_bytes, *strides = told
        return cls(c, f, offset, storage_bytes, tuple(strides))


def layout_of(x: Tensor) -> Layout:
    return Layout.of(apply(layout.LAYOUT, x, device=x.device).tolist())


def shares_memory(a: Tensor, b: Tensor, *, is_exact: bool) -> bool:
    a, b = a._as_operand(), b._as_operand()
    if a._placed.is_scalar or b._placed.is_scalar:
        return False
    if DeviceGroup in (type(a.device), type(b.device)):
        return namespace._spread.shares_memory(a, b, is_exact=is_exact)
    if a.device is not b.device:
        return False
    return bool(apply(layout.SHARES_MEMORY, a, b, is_exact=is_exact, device=a.device))


def _is_view(x: Tensor) -> bool:
    return x._storage is not None and x._storage.owner() is not x and not x._placed.is_scalar


def base(x: Tensor) -> Tensor | None:
    """The tensor whose memory it views, or None."""
    if not _is_view(x):
        return None
    owner: Any = x._storage and x._storage.owner()
    if owner is not None and shares_memory(x, owner, is_exact=False):
        return owner  # type: ignore[no-any-return]
    if x._is_spread:
        return None
    found = layout_of(x)
    whole: Any = {"shape": (found.storage_bytes // x.itemsize,), "strides": (x.itemsize,)}
    return apply(layout.AS_STRIDED, x, offset=-found.offset, writeable=True, **whole)


def view(x: Tensor, dtype: Any = None, type: Any = None) -> Any:
    """The same memory, read as another dtype. With another size of element, the call waits.

    For a dtype or a class that a tensor cannot have, it is a download, which is read-only if a
    write to it would be missed in the tensor.
    """
    if inspect.isclass(dtype) and issubclass(dtype, np.ndarray):
        dtype, type = None, dtype
    dtype = x.dtype if dtype is None else np.dtype(dtype)
    if dtype not in NAME_OF or type not in (None, np.ndarray):
        values = x._download_implicitly("a view as one of NumPy's own types")
        values.setflags(write=lost_writes.is_temporary(x))
        return values.view(dtype, type or np.ndarray)
    if dtype == x.dtype:
        return x.copy() if x._placed.is_scalar else x[...]
    viewed = apply(layout.VIEW_AS, x.copy() if x._placed.is_scalar else x, dtype=dtype)
    # The last axis has to be contiguous then.
    return viewed if dtype.itemsize == x.itemsize else viewed.wait()


def set_shape(x: Tensor, shape: Any) -> None:
    _require_plain(x, "shape")
    x.reshape(shape)
    try:
        reshaped = x.reshape(shape, copy=False)
    except ValueError:
        raise AttributeError("this shape needs a copy. Use x = x.reshape(shape).") from None
    _become(x, reshaped)


def resize(x: Tensor, *shape: Any, refcheck: bool = True) -> None:
    """Changes its shape and size in place. New elements are zeros."""
    _require_plain(x, "size")
    lengths = integers(shape[0] if len(shape) == 1 else shape) if shape else x.shape
    found = layout_of(x)
    if not (found.is_c_contiguous or found.is_f_contiguous):
        raise ValueError("only a contiguous tensor can be resized in place. Use np.resize.")
    order: Any = "C" if found.is_c_contiguous else "F"
    if min(lengths, default=0) >= 0 and math.prod(lengths) == x.size:
        return _become(x, x.reshape(lengths, order=order))
    if _is_view(x):
        raise ValueError("a view cannot be resized in place. Use np.resize.")
    with namespace.device(x.device):
        resized = namespace.zeros(lengths, x.dtype).copy(order)
        kept = min(x.size, resized.size)
        resized.ravel(order)[:kept] = x.ravel(order)[:kept]
        _become(x, resized.copy("K"))
    return None


def _require_plain(x: Tensor, what: str) -> None:
    is_recorded = open_tapes or ambient_state.current.get().trace
    if is_recorded or not x._is_array or x._placed.is_scalar:
        raise AttributeError(
            f"the {what} of a scalar or a variable cannot be set, nor that of any tensor under a "
            "tape or in af.function. Use reshape, which gives a new tensor."
        )


def _become(x: Tensor, other: Tensor) -> None:
    """The two change places, so that dropping `other` releases what `x` was."""
    before_write([x])
    if x._is_spread or other._is_spread:
        other = namespace._spread.become(x, other)
    x._id, other._id, x.__del__, other.__del__ = other._id, x._id, other.__del__, x.__del__
    x._placed, x._storage = other._placed, other._storage
    # Its rows were taken by the old shape.
    x._origin = known_values.NEVER
    lost_gradients.reshaped_at[0] = x._id
    _forget_traces(x)


def _forget_traces(x: Tensor) -> None:
    """Their guards take a tensor's shape and flags for fixed."""
    session = x.device._session
    for function in list(session.functions):
        function.forget(session)


def setflags(x: Tensor, write: Any = None, align: Any = None, uic: Any = None) -> None:
    """Makes it read-only, or writable again. Views that exist already stay as they are."""
    if write is None or bool(write) != x._spec.readonly:
        return
    if not x._is_array or (write and _is_view(x)):
        raise ValueError("a view cannot be made writable, nor a variable read-only. Use a copy.")
    x._set_spec(x._spec._replace(readonly=not write))
    _forget_traces(x)


class Flags:
    """NumPy's `flags` of a tensor. Those that tell of its memory order wait for the worker."""

    def __init__(self, x: Tensor) -> None:
        self._x = x

    @property
    def writeable(self) -> bool:
        return not (self._x._spec.readonly or self._x._placed.is_scalar)

    @writeable.setter
    def writeable(self, write: bool) -> None:
        setflags(self._x, write)

    @property
    def owndata(self) -> bool:
        return not _is_view(self._x)

    def _of_model(self) -> Any:
        """Those of a small array that lies as the tensor does."""
        c, f, *_ = layout_of(self._x)
        model = np.zeros((2, 2 - (c and f)), order="F" if f else "C")
        model = (model if self.owndata else model[:]) if c or f else model[::-1]
        model.setflags(write=self.writeable)
        return model.flags

    def __getattr__(self, name: str) -> Any:
        getattr(type(np.empty(0).flags), name)
        return getattr(self._of_model(), name)

    def __getitem__(self, name: str) -> Any:
        return self._of_model()[name]

    def __setitem__(self, name: str, value: bool) -> None:
        if name not in ("W", "WRITEABLE"):
            raise KeyError(f"only a tensor's WRITEABLE flag can be set, not {name!r}")
        self.writeable = value

    def __repr__(self) -> str:
        return repr(self._of_model())
