"""Stand-ins for `ndarray`, `ufunc` and the abstract scalar types, which count tensors in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from afield import _standard as xp
from afield._array.tensor import Tensor
from afield_core.dtypes import NAME_OF

_SCALAR_TYPES = (
    *("generic", "number", "integer", "signedinteger", "unsignedinteger"),
    *("inexact", "floating", "complexfloating"),
)


class _StandIn(type):
    """The metaclass. A user's subclass of a stand-in is an ordinary subclass of NumPy's class."""

    def __instancecheck__(cls, value: Any) -> bool:
        if "_holds" not in vars(cls):
            return super().__instancecheck__(value)
        return cls._holds(value) or isinstance(value, cls._own)  # type: ignore[attr-defined]

    def __subclasscheck__(cls, other: type) -> bool:
        own = vars(cls).get("_own")
        return issubclass(other, own) if own else super().__subclasscheck__(other)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return (vars(cls).get("_make") or super().__call__)(*args, **kwargs)

    def __eq__(cls, other: object) -> bool:
        return cls is other or vars(cls).get("_own", cls) is other

    def __hash__(cls) -> int:
        return type.__hash__(vars(cls).get("_own", cls))

    def __repr__(cls) -> str:
        return type.__repr__(vars(cls).get("_own", cls))


def _stand_in(name: str, module: str, holds: Callable[[Any], bool], make: Any = None) -> type:
    own = getattr(np, name)
    names = {"_own": own, "_holds": holds, "_make": make or own, "__doc__": own.__doc__}
    return _StandIn(name, () if own is np.ufunc else (own,), names | {"__module__": module})


def _scalar_type(name: str, module: str) -> type:
    def holds(x: Any) -> bool:
        is_scalar = issubclass(type(x), Tensor) and x._placed.is_scalar
        return is_scalar and issubclass(x.dtype.type, getattr(np, name))

    return _stand_in(name, module, holds)


def classes(module: str, makes_tensors: Callable[[], bool]) -> dict[str, type]:
    def is_array(x: Any) -> bool:
        return issubclass(type(x), Tensor) and not x._placed.is_scalar

    def ndarray(
        shape: Any, dtype: Any = float, buffer: Any = None, offset: int = 0, strides: Any = None,
        order: Any = None,
    ) -> Any:  # fmt: skip
        if buffer is None and strides is None and np.dtype(dtype) in NAME_OF and makes_tensors():
            return xp.empty(shape[::-1], dtype).T if order == "F" else xp.empty(shape, dtype)
        return np.ndarray(shape, dtype, buffer, offset, strides, order)

    return {name: _scalar_type(name, module) for name in _SCALAR_TYPES} | {
        "ndarray": _stand_in("ndarray", module, is_array, ndarray),
        "ufunc": _stand_in("ufunc", module, lambda x: hasattr(x, "resolve_dtypes")),
    }
