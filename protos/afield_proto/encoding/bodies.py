"""Writes and reads the bodies of BATCH and ARRAYS frames, without protobuf, which is slower."""

import functools
import struct
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from google.protobuf.message import DecodeError

from afield_core import dtypes
from afield_core.errors import ProtocolError
from afield_core.spec import Array, Spec
from afield_proto import limits
from afield_proto.encoding import codec
from afield_proto.v1 import stream_pb2 as pb

_ARRAY_HEADER = struct.Struct("<qH")
_LENGTH_BYTES = 4
_REMEMBERED_SPECS = 256
_SCALARS = (int, float, complex, np.generic)


class Batch:
    """A batch of instructions that has arrived, with its words still packed as bytes."""

    __slots__ = ("_rest", "array_bytes", "nbytes", "packed")

    def __init__(self, packed: bytes | memoryview, rest: pb.Batch | None, nbytes: int) -> None:
        if len(packed) % 8:
            raise ProtocolError("a batch must hold whole 64-bit words")
        self.packed, self._rest, self.nbytes = memoryview(packed).cast("q"), rest, nbytes
        # The part of `nbytes` that is the elements of arrays, which decoding does not swell.
        self.array_bytes = 0

    @classmethod
    def of(cls, message: pb.Batch) -> Self:
        batch = cls(message.words, message, message.ByteSize())
        batch.array_bytes = sum([len(each.array.data) for each in message.constants])
        return batch

    @property
    def definitions(self) -> Sequence[pb.Definition]:
        return () if self._rest is None else self._rest.definitions

    @property
    def sites(self) -> Sequence[str]:
        return () if self._rest is None else self._rest.sites

    def constants(self) -> list[Any]:
        if self._rest is None:
            return []
        return list(map(_read_constant, self._rest.constants[:]))


def _read_constant(value: pb.Value) -> Any:
    if value.HasField("array"):
        try:
            spec = _unpacked_spec(value.array.spec)
            return np.frombuffer(value.array.data, spec.dtype).reshape(spec.shape)
        except (DecodeError, ValueError):
            raise ProtocolError("an array among the constants does not match its spec") from None
    scalar = codec.read_value(value)
    if not isinstance(scalar, _SCALARS):
        raise ProtocolError("an operand must be a tensor, a scalar or a small array")
    return scalar


def write_array(array_id: int, array: Array) -> bytes:
    """Its part of an ARRAYS frame."""
    spec = packed_spec(array.shape, array.dtype)
    return _ARRAY_HEADER.pack(array_id, len(spec)) + spec + array.tobytes()


def read_array(body: memoryview) -> tuple[int, Array, memoryview]:
    """The first id and array of an ARRAYS frame, and the rest of the frame."""
    try:
        array_id, spec_bytes = _ARRAY_HEADER.unpack_from(body)
        start = _ARRAY_HEADER.size + spec_bytes
        shape, dtype = _unpacked_spec(bytes(body[_ARRAY_HEADER.size : start]))[:2]
        array = np.ndarray(shape, dtype, body, start).copy()
    except (struct.error, TypeError):
        raise ProtocolError("a frame ends in the middle of an array") from None
    return array_id, array, body[start + array.nbytes :]


def write_words(words: list[int]) -> bytes:
    return struct.Struct(f"<{len(words)}q").pack(*words)


def write_batch(words: list[int], rest: pb.Batch | None) -> bytes:
    """The body of a BATCH frame."""
    packed = (8 * len(words)).to_bytes(_LENGTH_BYTES, "little") + write_words(words)
    return packed if rest is None else packed + rest.SerializeToString()


def read_batch(body: memoryview) -> Batch:
    end = _LENGTH_BYTES + int.from_bytes(body[:_LENGTH_BYTES], "little")
    if end > len(body):
        raise ProtocolError("a frame ends in the middle of a batch")
    rest = pb.Batch.FromString(bytes(body[end:])) if end < len(body) else None
    return Batch(body[_LENGTH_BYTES:end], rest, len(body))


@functools.lru_cache(_REMEMBERED_SPECS)
def packed_spec(shape: tuple[int, ...], dtype: dtypes.DType) -> bytes:
    codec.write_spec(shape, dtype, message := pb.Spec())
    return message.SerializeToString()


@functools.lru_cache(_REMEMBERED_SPECS)
def _unpacked_spec(packed: bytes) -> Spec:
    spec = codec.read_spec(pb.Spec.FromString(packed))
    require_inline(spec.nbytes)
    return spec


def require_inline(nbytes: int) -> None:
    if nbytes > limits.INLINE_BYTES:
        raise ProtocolError(f"a payload of {nbytes} bytes must come in chunks")
