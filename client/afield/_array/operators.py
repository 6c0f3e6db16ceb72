"""Makes the operators of `Tensor` from ops."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from afield import _dispatch
from afield._array import callers
from afield._array.methods import store
from afield._dispatch import shortcuts
from afield._dispatch.call_site import calling_frame
from afield._dispatch.handle import Handle
from afield._dispatch.late_bound import namespace
from afield._runtime import ambient_state
from afield_core.dtypes import NAME_OF
from afield_core.op import Op
from afield_core.ops import elementwise as ops

if TYPE_CHECKING:
    from afield._array.tensor import Operand, Tensor

Unary: TypeAlias = Callable[["Tensor"], "Tensor"]
Operator: TypeAlias = Callable[["Tensor", "Operand"], "Tensor"]

ACCEPTED = (Handle, float, int, complex, np.ndarray, np.number, np.bool, list, tuple, range)
_SCALARS = (float, int, complex, np.number, np.bool)
# By the exponent: the op, and the kinds of dtype that it serves.
_SPECIAL_POWERS: dict[tuple[type, float], tuple[Op, str]] = {
    (int, 2): (ops.SQUARE, "bfc"),
    (int, -1): (ops.RECIPROCAL, "fc"),
    (float, 0.5): (ops.SQRT, "fc"),
}
_REPEATABLE = frozenset({list, tuple})


def arithmetic(in_place: Op) -> tuple[Operator, Operator, Operator]:
    """An operator's three methods, such as `__add__`, `__radd__` and `__iadd__`."""
    assert in_place.out_of_place
    return forward(in_place.out_of_place), reflected(in_place.out_of_place), augmented(in_place)


def _takes(other: Any) -> bool:
    """If not, Python asks the other operand, and NumPy's code then runs on a download."""
    if type(other) is namespace.Tensor or type(other) is float:
        return True
    if not isinstance(other, np.ndarray | np.generic):
        return isinstance(other, ACCEPTED)
    if isinstance(other, np.ndarray) and type(other) is not np.ndarray:
        # A masked array or a matrix has operators of its own.
        return not callers.is_numpy_program(calling_frame())
    return other.dtype.newbyteorder("=") in NAME_OF


def _is_recorded() -> bool:
    """A tape is left the op whose rule the user may have replaced."""
    ambient = ambient_state.current.get()
    return bool(ambient.tapes or ambient.trace)


def _are_scalars(*operands: Any) -> bool:
    """Whether NumPy's code for scalars would take them."""
    return not _is_recorded() and all(
        x._placed.is_scalar if isinstance(x, Handle) else isinstance(x, _SCALARS) for x in operands
    )


def unary(op: Op) -> Unary:
    def method(self: Tensor, /) -> Tensor:
        is_own = op is ops.ABS and self.dtype.kind == "c" and _are_scalars(self)
        return _dispatch.apply(ops.SCALAR_ABS if is_own else op, self)

    return shortcuts.unary(op, method)


def issuing(op: Op, **attributes: Any) -> Callable[[Unary], Unary]:
    """Gives the short way to a method that only issues this op, with these attributes."""
    return lambda method: shortcuts.unary(op, method, **attributes)


def forward(op: Op) -> Operator:
    def method(self: Tensor, other: Operand, /) -> Any:
        return _dispatch.apply(op, self, other) if _takes(other) else NotImplemented

    return shortcuts.binary(op, method)


def reflected(op: Op) -> Operator:
    def method(self: Tensor, other: Operand, /) -> Any:
        return _dispatch.apply(op, other, self) if _takes(other) else NotImplemented

    return shortcuts.binary(op, method, is_reflected=True)


def multiplying(op: Op, *, is_reflected: bool) -> Operator:
    def method(self: Tensor, other: Operand, /) -> Any:
        if type(other) in _REPEATABLE and not self.shape and self.dtype.kind in "iu":
            # `[0] * count` repeats the list, as it does when `count` is a NumPy integer.
            return operator.mul(other, int(self))
        if not _takes(other):
            return NotImplemented
        is_own = not self.shape and _are_scalars(self, other) and _is_complex(self, other)
        operands = (other, self) if is_reflected else (self, other)
        return _dispatch.apply(ops.SCALAR_MULTIPLY if is_own else op, *operands)

    return shortcuts.binary(op, method, is_reflected=is_reflected)


def _is_complex(x: Tensor, other: Any) -> bool:
    return x.dtype.kind == "c" and (
        type(other) is complex or getattr(other, "dtype", None) == x.dtype
    )


def _in_place_of_power(x: Tensor, exponent: Any) -> Op | None:
    """The op that NumPy's `**` has for an array and this exponent, which gives other bits."""
    if type(exponent) not in (int, float) or x._placed.is_scalar:
        return None
    op, kinds = _SPECIAL_POWERS.get((type(exponent), exponent), (None, ""))
    kind = x.dtype.kind
    return op if kind in kinds and not (kind == "f" and _is_recorded()) else None


def power() -> tuple[Operator, Operator, Operator]:
    """As `arithmetic`, for `**`."""
    of_arrays, of_scalars = arithmetic(ops.POW_IN_PLACE), forward(ops.SCALAR_POW)
    special = {op: unary(op) for op, _ in _SPECIAL_POWERS.values()}

    def raised(self: Tensor, other: Operand, /) -> Any:
        if op := _in_place_of_power(self, other):
            return special[op](self)
        is_own = self._placed.is_scalar and _are_scalars(other)
        return (of_scalars if is_own else of_arrays[0])(self, other)

    def raising(self: Tensor, other: Operand, /) -> Any:
        if self._placed.is_scalar and _are_scalars(other) and _takes(other):
            return _dispatch.apply(ops.SCALAR_POW, other, self)
        return of_arrays[1](self, other)

    def raised_in_place(self: Tensor, other: Operand, /) -> Any:
        if op := _in_place_of_power(self, other):
            return store(special[op](self), self)
        return of_arrays[2](self, other)

    return raised, raising, raised_in_place


def equality(op: Op, *, if_not_numeric: bool) -> Operator:
    def method(self: Tensor, other: Operand, /) -> Any:
        if _takes(other):
            return _dispatch.apply(op, self, other)
        if other is None or isinstance(other, str | bytes):
            # Python's own answer is one bool, with which `x[x != None]` would add an axis.
            return namespace.full_like(self, if_not_numeric, bool)
        return NotImplemented

    return shortcuts.binary(op, method)


def augmented(op: Op) -> Operator:
    def method(self: Tensor, other: Operand, /) -> Any:
        if self._placed.is_scalar or not isinstance(other, ACCEPTED):
            # Python then tries the plain operator, and rebinds the name.
            return NotImplemented
        _dispatch.apply_write(op, self, other)
        return self

    return shortcuts.binary(op, method)
