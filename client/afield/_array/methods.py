"""Makes the methods of `Tensor` that only call the function of the same name, such as `sum`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from afield._array.ufuncs import store
from afield._dispatch import shortcuts
from afield._dispatch.late_bound import namespace
from afield_core.op import Op

if TYPE_CHECKING:
    from afield._array.tensor import Tensor

Order: TypeAlias = Literal["C", "F", "A", "K"]


def calling(name: str, *positional: str, broadcasts: bool = False) -> Callable[..., Tensor]:
    """The method that calls the function `name`, with NumPy's order of arguments."""

    def method(x: Tensor, /, *arguments: Any, **options: Any) -> Tensor:
        if arguments:
            if len(arguments) > len(positional) or options.keys() & positional[: len(arguments)]:
                raise TypeError(f"{name}() takes {', '.join(positional)}, each at most once")
            options.update(zip(positional, arguments, strict=False))
        out = options.pop("out", None)
        return store(getattr(namespace, name)(x, **options), out, broadcasts=broadcasts)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"`afield.{name}` of this tensor. It takes {', '.join(positional)}."
    return method


def reducing(op: Op, *positional: str) -> Callable[..., Tensor]:
    """As `calling`, with a short way for a call that has no arguments."""
    typed = {"dtype": None} if "dtype" in positional else {}
    return shortcuts.unary(op, calling(op.name, *positional), axis=None, keepdims=False, **typed)
