"""Makes the operators of `Tensor` from ops."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from afield import _dispatch
from afield._dispatch import shortcuts
from afield._dispatch.handle import Handle
from afield._dispatch.late_bound import namespace
from afield._runtime import ambient_state
from afield_core.op import Op

if TYPE_CHECKING:
    from afield._array.tensor import Operand, Tensor

Unary: TypeAlias = Callable[["Tensor"], "Tensor"]
Operator: TypeAlias = Callable[["Tensor", "Operand"], "Tensor"]

ACCEPTED = (Handle, float, int, complex, np.ndarray, np.number, np.bool, list, tuple, range)
_REPEATABLE = frozenset({list, tuple})


def arithmetic(in_place: Op) -> tuple[Operator, Operator, Operator]:
    """An operator's three methods, such as `__add__`, `__radd__` and `__iadd__`."""
    assert in_place.out_of_place
    return forward(in_place.out_of_place), reflected(in_place.out_of_place), augmented(in_place)


def unary(op: Op) -> Unary:
    def method(self: Tensor, /) -> Tensor:
        return _dispatch.apply(op, self)

    return shortcuts.unary(op, method)


def issuing(op: Op, **attributes: Any) -> Callable[[Unary], Unary]:
    """Gives the short way to a method that only issues this op, with these attributes."""
    return lambda method: shortcuts.unary(op, method, **attributes)


def forward(op: Op) -> Operator:
    def method(self: Tensor, other: Operand, /) -> Any:
        return _dispatch.apply(op, self, other) if isinstance(other, ACCEPTED) else NotImplemented

    return shortcuts.binary(op, method)


def reflected(op: Op) -> Operator:
    def method(self: Tensor, other: Operand, /) -> Any:
        return _dispatch.apply(op, other, self) if isinstance(other, ACCEPTED) else NotImplemented

    return shortcuts.binary(op, method, is_reflected=True)


def multiplying(op: Op, *, is_reflected: bool) -> Operator:
    def method(self: Tensor, other: Operand, /) -> Any:
        if type(other) in _REPEATABLE and not self.shape and self.dtype.kind in "iu":
            # `[0] * count` repeats the list, as it does when `count` is a NumPy integer.
            return operator.mul(other, int(self))
        if not isinstance(other, ACCEPTED):
            return NotImplemented
        return (
            _dispatch.apply(op, other, self) if is_reflected else _dispatch.apply(op, self, other)
        )

    return shortcuts.binary(op, method, is_reflected=is_reflected)


def power(op: Op, square: Op) -> Operator:
    raised, squared = forward(op), unary(square)

    def method(self: Tensor, other: Operand, /) -> Any:
        # NumPy's operator squares too. For complex numbers that gives other bits, and for real ones
        # it is only faster, so there a tape is left the op whose rule the user may have replaced.
        if type(other) is int and other == 2 and self.shape:
            ambient, kind = ambient_state.current.get(), self.dtype.kind
            if kind == "c" or (kind == "f" and not (ambient.tapes or ambient.trace)):
                return squared(self)
        return raised(self, other)

    return method


def equality(op: Op, *, if_not_numeric: bool) -> Operator:
    def method(self: Tensor, other: Operand, /) -> Any:
        if isinstance(other, ACCEPTED):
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
