"""Attributes, scalars, specs, small arrays and failures, to and from their messages."""

import functools
import math
import struct
from typing import Any, TypeAlias

import numpy as np

from afield_core import dtypes
from afield_core.errors import CancelledError, ProtocolError
from afield_core.failure import Failure
from afield_core.spec import Array, Spec
from afield_proto import limits
from afield_proto.v1 import stream_pb2 as pb

Outcome: TypeAlias = Array | Failure
_ARRAY_HEADER = struct.Struct("<qH")
_REMEMBERED_SPECS = 256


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


def write_array(array_id: int, array: Array) -> bytes:
    """Its part of an ARRAYS frame."""
    spec = _packed_spec(array.shape, array.dtype)
    return _ARRAY_HEADER.pack(array_id, len(spec)) + spec + array.tobytes()


def read_array(body: memoryview) -> tuple[int, Array, memoryview]:
    """The first id and array of an ARRAYS frame, and the rest of the frame."""
    if len(body) < _ARRAY_HEADER.size:
        raise ProtocolError("a frame ends in the middle of an array")
    array_id, spec_bytes = _ARRAY_HEADER.unpack_from(body)
    start = _ARRAY_HEADER.size + spec_bytes
    spec, nbytes = _unpacked_spec(bytes(body[_ARRAY_HEADER.size : start]))
    return array_id, inline_array(body[start : start + nbytes], spec), body[start + nbytes :]


def inline_array(data: bytes | memoryview, spec: Spec) -> Array:
    if len(data) != spec.nbytes:
        more = "more" if len(data) > spec.nbytes else "fewer"
        raise ProtocolError(f"a payload has {more} bytes than its shape holds")
    if len(data) > limits.INLINE_BYTES:
        raise ProtocolError(f"a payload of {len(data)} bytes must come in chunks")
    return np.ndarray(spec.shape, spec.dtype, data).copy()


@functools.lru_cache(_REMEMBERED_SPECS)
def _packed_spec(shape: tuple[int, ...], dtype: dtypes.DType) -> bytes:
    write_spec(shape, dtype, message := pb.Spec())
    return message.SerializeToString()


@functools.lru_cache(_REMEMBERED_SPECS)
def _unpacked_spec(packed: bytes) -> tuple[Spec, int]:
    spec = read_spec(pb.Spec.FromString(packed))
    return spec, spec.nbytes


def write_failure(failure: Failure) -> pb.Failure:
    return pb.Failure(**failure._asdict())


def read_failure(message: pb.Failure) -> Failure:
    return Failure(*(getattr(message, name) for name in Failure._fields))


def read_reason(message: pb.Failure) -> CancelledError:
    failure = read_failure(message)
    reason = failure.to_exception() if failure.is_cancel else None
    return reason if isinstance(reason, CancelledError) else CancelledError(failure.message)
