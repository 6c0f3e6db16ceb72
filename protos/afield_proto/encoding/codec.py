"""Converts attributes, scalars, specs and failures to and from their protobuf messages."""

import math
from typing import Any, TypeAlias

import numpy as np

from afield_core import dtypes
from afield_core.errors import CancelledError, ProtocolError
from afield_core.failure import Failure
from afield_core.spec import Array, Spec
from afield_proto import limits
from afield_proto.v1 import stream_pb2 as pb

Outcome: TypeAlias = Array | Failure


def write_value(value: Any, out: pb.Value, depth: int = 0) -> None:
    kind = type(value)
    if kind is float:
        out.real = value
    elif kind is int:
        if -(2**63) <= value < 2**63:
            out.integer = value
        else:
            out.big_integer = value.to_bytes(limits.INTEGER_BYTES, "little", signed=True)
    elif kind is bool:
        out.boolean = value
    elif value is None:
        out.SetInParent()
    elif kind is complex:
        out.complex.real, out.complex.imag = value.real, value.imag
    elif kind is str:
        out.text = value
    elif value is Ellipsis:
        out.ellipsis = True
    elif isinstance(value, np.dtype):
        out.dtype = dtypes.NAME_OF[dtypes.canonical(value)]
    elif isinstance(value, np.bool | np.number):
        out.typed_scalar.dtype = dtypes.NAME_OF[dtypes.canonical(value.dtype)]
        out.typed_scalar.data = value.tobytes()
    elif isinstance(value, tuple | slice) and depth < limits.ATTRIBUTE_DEPTH:
        if isinstance(value, slice):
            group, items = out.slice, (value.start, value.stop, value.step)
        else:
            group, items = out.tuple, value
        group.SetInParent()
        for item in items:
            write_value(item, group.items.add(), depth + 1)
    else:
        raise TypeError(f"an op cannot take a {kind.__name__} here: {value!r:.80}")


def read_value(value: pb.Value, depth: int = 0) -> Any:
    match kind := value.WhichOneof("kind"):
        case "real" | "integer" | "boolean" | "text":
            return getattr(value, kind)
        case None:
            return None
        case "big_integer" if len(value.big_integer) <= limits.INTEGER_BYTES:
            return int.from_bytes(value.big_integer, "little", signed=True)
        case "complex":
            return complex(value.complex.real, value.complex.imag)
        case "ellipsis":
            return Ellipsis
        case "dtype":
            return _dtype_named(value.dtype)
        case "typed_scalar":
            dtype, data = _dtype_named(value.typed_scalar.dtype), value.typed_scalar.data
            if len(data) == dtype.itemsize:
                return np.frombuffer(data, dtype)[0]
        case "tuple" if depth < limits.ATTRIBUTE_DEPTH:
            return tuple(read_value(item, depth + 1) for item in value.tuple.items)
        case "slice" if depth < limits.ATTRIBUTE_DEPTH and len(value.slice.items) == 3:
            return slice(*(read_value(item, depth + 1) for item in value.slice.items))
    raise ProtocolError(f"a malformed {kind} value")


def _dtype_named(name: str) -> dtypes.DType:
    try:
        return dtypes.BY_NAME[name]
    except KeyError:
        raise ProtocolError(f"unknown dtype {name!r:.40}") from None


def write_spec(shape: tuple[int, ...], dtype: dtypes.DType, out: pb.Spec) -> None:
    out.dtype = dtypes.NAME_OF.get(dtype) or dtypes.NAME_OF[dtypes.canonical(dtype)]
    out.shape.extend(shape)


def read_spec(message: pb.Spec) -> Spec:
    lengths = message.shape
    if len(lengths) > limits.RANK:
        raise ProtocolError(f"a tensor has at most {limits.RANK} axes, not {len(lengths)}")
    # Iterating over the field itself would end in a costly IndexError.
    spec = Spec(tuple(lengths[:]), _dtype_named(message.dtype))
    if math.prod(filter(None, spec.shape)) * spec.dtype.itemsize >= 2**63:
        raise ProtocolError(f"no array can have the shape {spec.shape}")
    return spec


def bytes_of(contiguous: Array) -> memoryview:
    return contiguous.reshape(-1).view(np.uint8).data


def write_failure(failure: Failure) -> pb.Failure:
    return pb.Failure(**failure._asdict())


def read_failure(message: pb.Failure) -> Failure:
    failure = Failure(*(getattr(message, name) for name in Failure._fields))
    return failure._replace(covers=tuple(failure.covers))


def read_reason(message: pb.Failure) -> CancelledError:
    failure = read_failure(message)
    reason = failure.to_exception() if failure.is_cancel else None
    return reason if isinstance(reason, CancelledError) else CancelledError(failure.message)
