"""Lets `json` write a float64 scalar, as it does NumPy's, which is a subclass of `float`.

A tensor cannot be one, since it has no value until it is read. `json` has no protocol for other
types, so this wraps the method that raises for them. Nothing that could be written before changes.
"""

import json
from typing import Any

from afield._array.tensor import Tensor

_refuse = json.JSONEncoder.default


def _default(encoder: json.JSONEncoder, o: Any) -> Any:
    is_float = type(o) is Tensor and o._placed.is_scalar and o.dtype == float
    return o.item() if is_float else _refuse(encoder, o)


def allow_scalars() -> None:
    json.JSONEncoder.default = _default  # type: ignore[method-assign, assignment]
