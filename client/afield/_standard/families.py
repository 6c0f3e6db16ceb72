"""Constructors for the public functions that only hand their operands to one op."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply
from afield_core.op import Op

_Function = TypeVar("_Function", bound=Callable[..., Any])


def unary(op: Op, doc: str) -> Callable[[Operand], Tensor]:
    """A function of the calling module, with the op's name and one operand."""

    def function(x: Operand, /) -> Tensor:
        return apply(op, x)

    return named(function, sys._getframe(1).f_globals["__name__"], op.name, doc)


def binary(op: Op, doc: str) -> Callable[[Operand, Operand], Tensor]:
    """A function of the calling module, with the op's name and two operands."""

    def function(x1: Operand, x2: Operand, /) -> Tensor:
        return apply(op, x1, x2)

    return named(function, sys._getframe(1).f_globals["__name__"], op.name, doc)


def named(function: _Function, module: str, name: str, doc: str) -> _Function:
    """Make a closure look as if `module` had defined it as `name`, for `help` and for pickle."""
    function.__module__, function.__doc__ = module, doc
    function.__name__ = function.__qualname__ = name
    # Tracebacks and profiles show the code's name, and a resource's fingerprint holds it.
    function.__code__ = function.__code__.replace(co_name=name, co_qualname=name)
    return function
