"""The safetensors format: 8 bytes of length, a JSON header, then each tensor's raw bytes.

The safetensors library wants every tensor in memory to write, a local path to read, and has no
bfloat16 for NumPy. afield streams and reads from object stores, so it lays out the bytes itself.
"""

import difflib
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from afield_core.dtypes import BY_NAME, DType
from afield_core.spec import Array, Shape, Spec

METADATA = "__metadata__"
# The format has no complex128. This entry of the metadata lists the tensors that are stored as
# float64 with a last axis of two instead.
_PAIRED = "afield.complex128"
_LENGTH_BYTES = 8
_HEADER_LIMIT_BYTES = 100_000_000  # The format's own.
_DTYPES = {
    "BOOL": BY_NAME["bool"],
    "C64": BY_NAME["complex64"],
    "C128": BY_NAME["complex128"],
    **{f"I{bits}": BY_NAME[f"int{bits}"] for bits in (8, 16, 32, 64)},
    **{f"U{bits}": BY_NAME[f"uint{bits}"] for bits in (8, 16, 32, 64)},
    **{f"F{bits}": BY_NAME[f"float{bits}"] for bits in (16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write",
    b"\x93NUMPY": "a NumPy .npy file",
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF file",
    b"version ": "a Git LFS pointer (`git lfs pull` fetches the real file)",
    **{bytes([0x80, protocol]): "a pickle" for protocol in (2, 3, 4, 5)},
}


class Entry(NamedTuple):
    """The name, type, shape and position of one tensor in a file.

    `start` counts from the file's first byte.
    """

    name: str
    code: str
    shape: Shape
    start: int

    @property
    def is_readable(self) -> bool:
        return self.code in _DTYPES or self.code == "BF16"

    @property
    def dtype(self) -> DType:
        """The dtype that the values have once they are read."""
        if self.code == "BF16":
            return BY_NAME["float32"]
        if self.code not in _DTYPES:
            raise TypeError(
                f"the tensor {self.name!r} is stored as {self.code}, which afield cannot hold. "
                "Save it as bfloat16 or wider."
            )
        return _DTYPES[self.code]

    @property
    def itemsize(self) -> int:
        """The bytes that one element takes in the file."""
        return 2 if self.code == "BF16" else self.dtype.itemsize

    def decode(self, raw: bytes) -> Array:
        """The values of a run of whole elements."""
        if self.code == "BF16":
            # A bfloat16 is the upper half of a float32.
            bits: Array = np.left_shift(np.frombuffer(raw, "<u2"), 16, dtype=np.uint32)
            return bits.view(np.float32)
        if self.code == "BOOL":
            return np.frombuffer(raw, np.uint8).astype(bool)
        return np.frombuffer(raw, self.dtype.newbyteorder("<"))


class Header(NamedTuple):
    """A file's decoded header: its tensors by name, and its metadata."""

    entries: dict[str, Entry]
    metadata: dict[str, str]

    def entry(self, name: str, label: str) -> Entry:
        if name not in self.entries:
            near = difflib.get_close_matches(str(name), self.entries, n=5, cutoff=0)
            raise KeyError(f"{label} has no tensor {name!r:.200}. The nearest names are {near}.")
        return self.entries[name]


def encode_header(specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> bytes:
    """What goes before the tensors' bytes, which follow in the order of `specs`."""
    paired = [name for name, spec in specs.items() if spec.dtype == np.complex128]
    table: dict[str, Any] = {METADATA: {**metadata, _PAIRED: json.dumps(paired)}}
    offset = 0
    for name, spec in specs.items():
        span = [offset, offset := offset + spec.nbytes]
        table[name] = {"dtype": _CODES[spec.dtype], "shape": spec.shape, "data_offsets": span}
    for name in paired:
        table[name] |= {"dtype": "F64", "shape": (*specs[name].shape, 2)}
    text = json.dumps(table, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _HEADER_LIMIT_BYTES:
        raise ValueError("the names and plain values pass the 100 MB that safetensors allows")
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def encode(array: Array) -> Array:
    """An array whose buffer is the values as a file has them."""
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<"))


def is_opening(opening: bytes) -> bool:
    """Whether a file of this format may start so. JSON allows whitespace before its brace."""
    length = int.from_bytes(opening[:_LENGTH_BYTES], "little")
    first = opening[_LENGTH_BYTES : _LENGTH_BYTES + 1]
    return first in b"{ \t\r\n" and 2 <= length <= _HEADER_LIMIT_BYTES


def other_format(opening: bytes) -> str | None:
    return next((what for magic, what in _OTHER_FORMATS.items() if opening.startswith(magic)), None)


def decode_header(read: Callable[[int], bytes], file_bytes: int, label: str) -> Header:
    """Check a file's header against its size. `read` gives the file's next bytes."""
    opening = read(_LENGTH_BYTES + 1)
    if not opening:
        raise ValueError(f"{label} is empty. Save or download it again.")
    length = int.from_bytes(opening[:_LENGTH_BYTES], "little")
    if not is_opening(opening):
        raise ValueError(
            f"{label} is not a safetensors file: it is "
            f"{other_format(opening) or 'in some other format'}. "
            "Open it with the program that wrote it, and save it as safetensors."
        )
    data_start = _LENGTH_BYTES + length
    require_bytes(data_start, file_bytes, label)
    try:
        header, end = _parse(opening[_LENGTH_BYTES:] + read(length - 1), data_start)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{label} has a damaged safetensors header ({error!r:.200}). Save or download it again."
        ) from None
    require_bytes(end, file_bytes, label)
    if end < file_bytes:
        raise ValueError(
            f"{label} is damaged: {file_bytes - end:,} bytes follow its last tensor. "
            "Save or download it again."
        )
    return header


def require_bytes(needed: int, file_bytes: int, label: str) -> None:
    if file_bytes < needed:
        raise ValueError(
            f"{label} is truncated: it has {file_bytes:,} bytes, and its header asks for "
            f"{needed:,}. Save or download it again."
        )


def _parse(text: bytes, data_start: int) -> tuple[Header, int]:
    table = json.loads(text)
    metadata = table.pop(METADATA, None) or {}
    if not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("metadata must be text")
    entries = {}
    offset = 0
    for name, fields in sorted(table.items(), key=lambda item: item[1]["data_offsets"]):
        begin, end = fields["data_offsets"]
        entry = Entry(name, str(fields["dtype"]), tuple(fields["shape"]), data_start + begin)
        if not all(type(number) is int and number >= 0 for number in (*entry.shape, begin, end)):
            raise ValueError(f"{name} has a shape or an offset that is no count")
        nbytes = math.prod(entry.shape) * entry.itemsize if entry.is_readable else abs(end - begin)
        if (begin, end) != (offset, offset + nbytes):
            raise ValueError(f"the offsets of {name} do not fit its shape and its neighbours")
        entries[name], offset = entry, end
    for name in json.loads(metadata.get(_PAIRED, "[]")):
        if (entries[name].code, entries[name].shape[-1:]) != ("F64", (2,)):
            raise ValueError(f"{name} is not made of pairs of float64")
        entries[name] = entries[name]._replace(code="C128", shape=entries[name].shape[:-1])
    return Header(dict(sorted(entries.items())), metadata), data_start + offset
