"""Ops that need more than arrays: the worker's containers, its helper processes or its files.

The worker supplies their kernels.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from afield_core.dtypes import BY_NAME, DType
from afield_core.op import (
    CONSTANT,
    DataDependent,
    Inferred,
    NotDifferentiable,
    Op,
    ZeroD,
    supplied_by_worker,
)
from afield_core.ops.rules.inference import allocatable
from afield_core.ops.variables import LOCATION
from afield_core.spec import Array, Shape, Spec

_NUMBER = Spec((), BY_NAME["int64"])
_OPAQUE = NotDifferentiable("the tape cannot see into Python. Wrap it in af.custom_gradient")


def _op(name: str, infer: Callable[..., Inferred], **fields: Any) -> Op:
    usual: dict[str, Any] = {"cost": lambda *_, **__: 1e6, "outlives": True, "gradient": CONSTANT}
    return Op(name, infer, supplied_by_worker, **(usual | fields))


def _infer_call(*_: Spec, declared: Sequence[tuple[Shape, DType]] | None, **__: Any) -> Inferred:
    return _NUMBER if declared is None else [allocatable(*spec) for spec in declared]


CALL_PYTHON = _op("py_function", _infer_call, gradient=_OPAQUE)
# It takes the call's tensors too, so that a tape sees what its results depend on.
UNPACK = _op("py_function.results", lambda *_, results: DataDependent(results), gradient=_OPAQUE)
CREATE_RESOURCE = _op("resource", lambda *_, **__: _NUMBER)
DELETE_RESOURCE = _op("resource.delete", lambda **_: _NUMBER)
LOOK_UP_VARIABLE = _op("variable.look_up", lambda *_, **__: [_NUMBER, LOCATION], zero_d=ZeroD.ARRAY)
DELETE_VARIABLE = _op("variable.delete", lambda **_: _NUMBER, zero_d=ZeroD.ARRAY)
# The first operand of these three is a request, and their last result an answer: see `as_message`.
# Two change nothing, so `close` may cancel them, and `af.write` waits for the third itself.
READ_FILE = _op("read", lambda _: DataDependent(2), outlives=False, zero_d=ZeroD.ARRAY)
DESCRIBE_FILE = _op("describe", lambda _: DataDependent(), outlives=False)
WRITE_FILE = _op("write", lambda *_: DataDependent(), outlives=False)
# Its first operand is a tensor of a `Program`'s bytes. Each traced function issues a copy of this
# record, with its own results and cost.
CALL_FUNCTION = _op(
    "function",
    lambda *_: [],
    gradient=NotDifferentiable("a tape follows the steps of a function, and not its call"),
    zero_d=ZeroD.AS_INFERRED,
)


def as_message(plain: Any) -> Array:
    """JSON as an array of bytes, which may be longer than an op's attributes. None is empty."""
    return np.frombuffer(b"" if plain is None else json.dumps(plain).encode(), np.uint8)
