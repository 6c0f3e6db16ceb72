"""Where an array lies in a .npy or a safetensors file, and how to get its rows."""

import functools
import io
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from afield_core import safetensors
from afield_core.dtypes import DType, canonical
from afield_core.spec import Array, Shape

# Between two of these, a read looks for a cancel.
_PIECE_BYTES = 8 * 2**20

# The next so many bytes of a file from a place, which only ever moves forward.
ReadAt = Callable[[int, int], bytes]


class StoredArray(NamedTuple):
    """An array's shape and dtype, and where and how a file stores its elements."""

    shape: Shape
    dtype: DType
    start: int
    itemsize: int
    decode: Callable[[bytes], Array]
    is_column_major: bool = False


def find(read_at: ReadAt, size: int, name: str | None, label: str) -> StoredArray:
    opening = read_at(0, min(size, len(npy.MAGIC_PREFIX)))
    position = len(opening)

    def read(count: int) -> bytes:
        nonlocal position
        count = min(count, size - position)
        position += count
        return read_at(position - count, count)

    if opening == npy.MAGIC_PREFIX:
        if name is not None:
            raise ValueError(f"{label} is a .npy file, with one unnamed array. Leave out `name`.")
        return _npy(read, size, label)
    header = safetensors.decode_header(
        opening, read, size, label, expected="a .npy or safetensors file"
    )
    if name is None and len(header.entries) != 1:
        raise ValueError(
            f"{label} holds {len(header.entries)} tensors. Choose one with `name`: "
            f"{list(header.entries)!r:.1000}"
        )
    entry = header.entry(next(iter(header.entries)) if name is None else name, label)
    return StoredArray(entry.shape, entry.dtype, entry.start, entry.itemsize, entry.decode)


def _npy(read: Callable[[int], bytes], size: int, label: str) -> StoredArray:
    is_first_version = read(2) == b"\x01\x00"
    field = read(2 if is_first_version else 4)
    # NumPy refuses a longer header, but only once it has read all of it.
    header = field + read(min(int.from_bytes(field, "little"), 2**16))
    parse = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    try:
        shape, is_column_major, dtype = parse(io.BytesIO(header))
        if min(shape, default=0) < 0:
            raise ValueError(f"the shape is {shape}")
    except Exception as error:
        raise ValueError(
            f"{label} has a truncated or damaged .npy header ({error!s:.200}). Save it again."
        ) from None
    start = npy.MAGIC_LEN + len(header)
    decode = functools.partial(np.frombuffer, dtype=dtype)
    stored = StoredArray(shape, canonical(dtype), start, dtype.itemsize, decode, is_column_major)
    safetensors.require_bytes(start + math.prod(shape) * dtype.itemsize, size, label)
    return stored


def fill(flat: Array, stored: StoredArray, rows: range, read_at: ReadAt) -> None:
    """Read these rows into `flat`, in the file's own order."""
    if not flat.size:
        return
    # The file is so many lines of equal length, and the same span of each one is wanted.
    total = math.prod(stored.shape)
    length = stored.shape[0] if stored.is_column_major and stored.shape else total
    wanted = flat.reshape(total // length, -1)
    width = wanted.shape[1]
    skipped = rows.start * (width // len(rows))

    def values(first: int, count: int) -> Array:
        start = stored.start + first * stored.itemsize
        return stored.decode(read_at(start, count * stored.itemsize))

    step = _PIECE_BYTES // stored.itemsize
    if lines := step // length if len(wanted) > 1 else 0:
        for line in range(0, len(wanted), lines):
            block = wanted[line : line + lines]
            whole_lines = values(line * length, len(block) * length).reshape(-1, length)
            block[...] = whole_lines[:, skipped : skipped + width]
        return
    for line, span in enumerate(wanted):
        for first in range(0, width, step):
            count = min(step, width - first)
            span[first : first + count] = values(line * length + skipped + first, count)
