"""`nditer`, which can write to a tensor."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from afield._array.tensor import Tensor
from afield._numpy import table


class _Writing:
    """NumPy's iterator over a model of the tensor, which gives views of the tensor's elements."""

    def __init__(self, x: Tensor, flags: Any, order: Any) -> None:
        model = np.empty(x.shape, bool, "F" if x.flags.fnc else "C")
        self._x, self._model = x, np.nditer(model, [*(flags or ()), "multi_index"], order=order)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __getitem__(self, operand: int) -> Tensor:
        return [self._x][operand][(*self._model.multi_index, ...)]

    def __setitem__(self, operand: int, value: Any) -> None:
        self[operand][...] = value

    @property
    def value(self) -> Tensor:
        return self[0]

    def __iter__(self) -> Any:
        return (self[0] for _ in self._model)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._model.close()


def nditer(op: Any, flags: Any = None, op_flags: Any = None, *args: Any, **kwargs: Any) -> Any:
    writes = "write" in str(op_flags) and "external_loop" not in str(flags)
    if isinstance(op, Tensor) and writes and not args and kwargs.keys() <= {"order"}:
        return _Writing(op, flags, kwargs.get("order", "K"))
    return np.nditer(op, flags, op_flags, *args, **kwargs)


table.named(nditer, "nditer", "afield.numpy", np.nditer)
