"""Makes the operators of `Tensor` from ops."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from afield import _dispatch
from afield._array.methods import store
from afield._dispatch import shortcuts
from afield._dispatch.call_site import calling_frame, is_numpy_program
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
_NUMBERS = frozenset({float, int, np.float64})
_OF_NUMPY = np.ndarray, np.generic
_SCALARS = (float, int, complex, np.number, np.bool)
_OPERATORS = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "pow": "pow"}
_REPEATABLE = frozenset({list, tuple})

_current_ambient = ambient_state.current.get


def arithmetic(in_place: Op) -> tuple[Operator, Operator, Operator]:
    """An operator's three methods, such as `__add__`, `__radd__` and `__iadd__`."""
    assert in_place.out_of_place
    return forward(in_place.out_of_place), reflected(in_place.out_of_place), augmented(in_place)


def _takes(other: Any) -> bool:
    """If not, Python asks the other operand, and NumPy's code then runs on a download."""
    if type(other) is namespace.Tensor or type(other) in _NUMBERS:
        return True
    if not isinstance(other, _OF_NUMPY):
        return isinstance(other, ACCEPTED)
    if isinstance(other, np.ndarray) and type(other) is not np.ndarray:
        # A masked array or a matrix has operators of its own.
        return not is_numpy_program(calling_frame())
    return other.dtype.newbyteorder("=") in NAME_OF


def _on_client(op: Op, *operands: Any) -> Any:
    """In a NumPy program, a date, a fraction or a sparse matrix meets NumPy's own array."""
    name = _OPERATORS.get(op.name.removeprefix("scalar_"))
    has_protocol = all(hasattr(x, "__array_ufunc__") for x in operands)
    if name is None or has_protocol or not is_numpy_program(calling_frame()):
        return NotImplemented
    values = [x.to_numpy()[()] if isinstance(x, namespace.Tensor) else x for x in operands]
    return getattr(operator, name)(*values)


def _are_scalars(*operands: Any) -> bool:
    """Whether NumPy's code for scalars takes them. A tape is left the op that has a gradient."""
    ambient = _current_ambient()
    return not (ambient.tapes or ambient.trace) and all(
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
        return _dispatch.apply(op, self, other) if _takes(other) else _on_client(op, self, other)

    return shortcuts.binary(op, method)


def reflected(op: Op) -> Operator:
    def method(self: Tensor, other: Operand, /) -> Any:
        return _dispatch.apply(op, other, self) if _takes(other) else _on_client(op, other, self)

    return shortcuts.binary(op, method, is_reflected=True)


def multiplying(op: Op, *, is_reflected: bool) -> Operator:
    def method(self: Tensor, other: Operand, /) -> Any:
        if type(other) in _REPEATABLE and not self.shape and self.dtype.kind in "iu":
            # `[0] * count` repeats the list, as it does when `count` is a NumPy integer.
            return operator.mul(other, int(self))
        operands = (other, self) if is_reflected else (self, other)
        if not _takes(other):
            return _on_client(op, *operands)
        is_own = not self.shape and _is_complex(self, other) and _are_scalars(self, other)
        return _dispatch.apply(ops.SCALAR_MULTIPLY if is_own else op, *operands)

    return shortcuts.binary(op, method, is_reflected=is_reflected)


def _is_complex(x: Tensor, other: Any) -> bool:
    return x.dtype.kind == "c" and (
        type(other) is complex or getattr(other, "dtype", None) == x.dtype
    )


def power() -> tuple[Operator, Operator, Operator]:
    """As `arithmetic`, for `**`. NumPy has other code for scalars, and for a few exponents."""
    of_arrays, of_scalars = arithmetic(ops.POW_IN_PLACE), forward(ops.SCALAR_POW)
    # By the exponent: its type, the method, and the kinds of dtype that it serves.
    special: dict[Any, tuple[type, Unary, str]] = {
        2: (int, unary(ops.SQUARE), "bfc"),
        -1: (int, unary(ops.RECIPROCAL), "fc"),
        0.5: (float, unary(ops.SQRT), "fc"),
    }

    def raised(self: Tensor, other: Operand, /, *, is_in_place: bool = False) -> Any:
        placed, ambient = self._placed, _current_ambient()
        is_number, is_recorded = type(other) in _NUMBERS, ambient.tapes or ambient.trace
        if placed.is_scalar:
            if not (is_recorded or is_in_place) and (is_number or _are_scalars(other)):
                return of_scalars(self, other)
        elif is_number and (found := special.get(other)) and type(other) is found[0]:
            kind = placed.dtype.kind
            if kind in found[2] and not (is_recorded and kind == "f"):
                return store(found[1](self), self) if is_in_place else found[1](self)
        return of_arrays[2 if is_in_place else 0](self, other)

    def raising(self: Tensor, other: Operand, /) -> Any:
        if self._placed.is_scalar and _are_scalars(other) and _takes(other):
            return _dispatch.apply(ops.SCALAR_POW, other, self)
        return of_arrays[1](self, other)

    return raised, raising, lambda self, other, /: raised(self, other, is_in_place=True)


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
