"""Makes the methods of `Tensor` that only call the function of the same name, such as `sum`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from afield._dispatch import shortcuts
from afield._dispatch.handle import Handle
from afield._dispatch.late_bound import namespace
from afield_core.ops import reductions

if TYPE_CHECKING:
    from afield._array.tensor import Tensor

Order: TypeAlias = Literal["C", "F", "A", "K"]


def calling(name: str) -> Callable[..., Tensor]:
    def method(x: Tensor, /, *arguments: Any, **options: Any) -> Tensor:
        return getattr(namespace, name)(x, *arguments, **options)  # type: ignore[no-any-return]

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"`afield.{name}` of this tensor, with the arguments of NumPy's method."
    return with_short_way(name, method)


def with_short_way(name: str, general: Callable[..., Any]) -> Callable[..., Any]:
    """For a function or a method. Only the commonest reductions have one."""
    if name not in ("all", "any", "max", "mean", "min", "prod", "sum"):
        return general
    typed = {"dtype": None} if name in ("mean", "prod", "sum") else {}
    return shortcuts.reduction(getattr(reductions, name.upper()), general, **typed)


def on_values(name: str) -> Callable[..., Any]:
    """NumPy's own method, on a read of the tensor."""

    def method(x: Tensor, /, *arguments: Any, **options: Any) -> Any:
        return getattr(x.numpy(), name)(*arguments, **options)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"Reads the tensor, and calls NumPy's `{name}`."
    return method


def of_scalar(name: str) -> property:
    """An attribute that only some of NumPy's scalars have, such as `is_integer`."""

    def get(x: Tensor) -> Any:
        if not (x._placed.is_scalar and hasattr(x.dtype.type, name)):
            raise AttributeError(f"only some scalars have {name!r}, and no array has")
        return getattr(x.numpy()[()], name)

    return property(get, doc=f"Reads a scalar, and gives NumPy's `{name}` of it.")


def store(result: Tensor, out: Any, *, broadcasts: bool = False, casts: bool = False) -> Tensor:
    """Honours an `out` argument, which may be None, a tensor or a NumPy array."""
    if out is None:
        return result
    require_output(out)
    if not (casts or np.can_cast(result.dtype, out.dtype, "same_kind")):
        raise TypeError(f"a result of {result.dtype} cannot be stored as {out.dtype}")
    if result.ndim > out.ndim or not (broadcasts or result.shape == out.shape):
        raise ValueError(f"a result of shape {result.shape} does not fit in {out.shape}")
    is_remote = isinstance(out, Handle)
    out[...] = result if is_remote else result._download_implicitly("a write to a NumPy array")
    return out  # type: ignore[no-any-return]


def require_output(out: Any) -> None:
    if out._placed.is_scalar if isinstance(out, Handle) else not isinstance(out, np.ndarray):
        raise TypeError("only an array or a tensor can be written to, and not a scalar or a list")
