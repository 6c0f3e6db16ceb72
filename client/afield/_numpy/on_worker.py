"""Has a worker call one of NumPy's own functions by name."""

from __future__ import annotations

from typing import Any

import numpy as np

from afield._array.methods import require_output, store
from afield._dispatch import apply
from afield._dispatch.arguments import optional_integer
from afield._dispatch.handle import Handle
from afield._numpy.on_client import survey
from afield._runtime.device import Device
from afield_core.dtypes import UnsupportedDTypeError, canonical
from afield_core.ops.by_name import LIST, ON_A_COPY, OPERAND, SCALAR, TUPLE, more_ops

# A longer list of numbers is data, and is uploaded.
_LONGEST_LISTED = 32
_PLAIN = (bool, int, float, complex, np.bool, np.number, type(None), type(...))


def call(name: str, /, *args: Any, device: Device | None = None, **kwargs: Any) -> Any:
    """Required arguments go by position, and the others by name. Several results are a tuple."""
    if kwargs.get("dtype") is not None:
        kwargs["dtype"] = canonical(kwargs["dtype"])
    out = args[name.startswith("ufunc.")] if name in ON_A_COPY else kwargs.get("out")
    outs = out if type(out) is tuple else () if out is None else (out,)
    for each in outs:
        require_output(each)
    operands: list[Any] = []
    arguments = tuple(
        str(value) if type(value) in (str, np.str_) else _encoded(value, operands)
        for value in (*args, *kwargs.values())
    )
    given: Any = apply(
        more_ops()[name], *operands, arguments=arguments, keywords=tuple(kwargs), device=device
    )
    results = given if type(given) is list else [given]
    if outs:
        results = [store(*pair) for pair in zip(results, outs, strict=True)]
    if name in ON_A_COPY:
        return None
    return tuple(results) if type(given) is list else results[0]


def _encoded(value: Any, operands: list[Any]) -> Any:
    if isinstance(value, Handle):
        operands.append(value)
        return SCALAR if value._placed.is_scalar else OPERAND, len(operands) - 1
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, slice):
        return slice(*map(optional_integer, (value.start, value.stop, value.step)))
    if isinstance(value, np.dtype | type):
        return canonical(value)
    if isinstance(value, list | tuple) and (len(value) <= _LONGEST_LISTED or survey(value)):
        return LIST if isinstance(value, list) else TUPLE, *(_encoded(x, operands) for x in value)
    if isinstance(value, str):
        raise UnsupportedDTypeError(f"a tensor cannot hold text, such as {value!r:.40}")
    operands.append(np.asanyarray(value))
    return OPERAND, len(operands) - 1
