"""Turns the forms in which callers give axes, shapes and dtypes into op attributes.

NumPy scalars and 0-d tensors count as numbers. Using a tensor so reads it.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex, TypeAlias

from numpy.typing import DTypeLike

from afield._dispatch import lost_gradients
from afield._dispatch.handle import Handle
from afield_core.dtypes import DType, canonical

Integers: TypeAlias = SupportsIndex | Iterable[SupportsIndex]
Axes: TypeAlias = SupportsIndex | tuple[SupportsIndex, ...] | None

integer = operator.index


def integers(values: Any) -> tuple[int, ...]:
    """A shape or a list of axes, in which a lone integer stands for a tuple of one."""
    if type(values) is tuple:
        return tuple(map(integer, values))
    if isinstance(values, Iterable) and getattr(values, "ndim", None) != 0:
        return tuple(map(integer, values.tolist() if hasattr(values, "tolist") else values))
    return (integer(values),)


def optional_integer(value: SupportsIndex | None) -> int | None:
    return None if value is None else integer(value)


def optional_integers(values: Integers | None) -> tuple[int, ...] | None:
    return None if values is None else integers(values)


def axes(axis: Axes) -> int | tuple[int, ...] | None:
    """The `axis` of a reduction."""
    if axis is None or type(axis) is int:
        return axis
    return integers(axis) if isinstance(axis, tuple) else integer(axis)


def number(value: Any) -> Any:
    """No gradient passes through an attribute."""
    if isinstance(value, Handle):
        lost_gradients.check_read(value, "an argument that must be a plain number")
    return value.item() if hasattr(value, "item") else value


def optional_dtype(dtype: DTypeLike | None) -> DType | None:
    return None if dtype is None else canonical(dtype)
