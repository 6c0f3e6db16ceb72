"""The formats whose elements lie one after another: .npy, safetensors, and .npz around them."""

import functools
import io
import math
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from afield_core import safetensors
from afield_core.dtypes import DType
from afield_core.spec import Array, Shape
from afield_service.worker.processes.conveyor import SLOT_BYTES, Box, Order, shape_of
from afield_service.worker.stateful_ops.data.formats import stored
from afield_service.worker.stateful_ops.data.formats.stored import Contents, Outlet, Task, Wanted
from afield_service.worker.stateful_ops.data.stores.file import Cursor, File, changed
from afield_service.worker.stateful_ops.data.stores.roots import Roots

# To skip fewer bytes than these, on a disk and from afar, costs more than to read them.
_GAP_BYTES = {False: 16 * 2**10, True: 256 * 2**10}
# A zip member's own header, which ends with the lengths of two texts that follow.
_MEMBER_HEADER = struct.Struct("<26xHH")

ReadInto = Callable[[int, memoryview], int]


class _Layout(NamedTuple):
    """Where and how a file stores an array's elements."""

    shape: Shape
    dtype: DType
    start: int
    order: Order = "C"
    # For elements that are not NumPy's own.
    entry: safetensors.Entry | None = None


class _Raw(stored.Stored):
    """An array at some place in a file."""

    def __init__(self, file: File, layout: _Layout) -> None:
        super().__init__(file)
        self._file, self._layout = file, layout
        self.shape, self.order = layout.shape, layout.order
        self.dtype = stored.holdable(layout.dtype, file.label)

    def tasks(self, rows: range, outlet: Outlet) -> Iterable[Task]:
        layout = self._layout
        is_plain = layout.order == "C" and not layout.entry
        direct = is_plain and outlet.direct(
            self._file, layout.start, self.shape, layout.dtype, rows
        )
        return direct or self._tasks(rows, outlet, self._file.read_into)

    def _tasks(self, rows: range, outlet: Outlet, read_into: ReadInto) -> Iterator[Task]:
        layout, flip = self._layout, -1 if self.order == "F" else 1
        itemsize = layout.entry.itemsize if layout.entry else layout.dtype.itemsize
        most = SLOT_BYTES // max(itemsize, outlet.dtype.itemsize)

        def read(box: Box, out: Array) -> None:
            start = (
                layout.start + stored.flat_span(box[::flip], self.shape[::flip]).start * itemsize
            )
            flat = out.reshape(-1, order=self.order)
            buffer = (
                np.empty(flat.size * itemsize, np.uint8) if layout.entry else flat.view(np.uint8)
            )
            if read_into(start, buffer.data) != buffer.size:
                raise changed(self.label)
            if layout.entry:
                flat[:] = layout.entry.decode(buffer.tobytes())

        def read_and_trim(box: Box) -> None:
            read(box, values := np.empty(shape_of(box), layout.dtype, "F"))
            outlet.put((wanted[0], *box[1:]), values[wanted[0]], "F")

        whole = wanted = stored.box_of(self.shape, rows)
        if self.order == "F" and self.shape and len(rows) < self.shape[0]:
            # The rows are the same part of each of the file's lines.
            if (self.shape[0] - len(rows)) * itemsize < _GAP_BYTES[self._file.is_remote] and (
                self.shape[0] <= most
            ):
                whole = stored.box_of(self.shape, range(self.shape[0]))
            else:
                most = min(most, len(rows))
        for flipped in stored.boxes(whole[::flip], (1,) * len(whole), most):
            box = flipped[::flip]
            plain = functools.partial(outlet.fill, box, layout.dtype, read, self.order)
            yield plain if whole is wanted else functools.partial(read_and_trim, box)


class _Member(_Raw):
    """An array in a .npz file. Only one that is not compressed can be read from its middle."""

    def __init__(self, file: File, archive: zipfile.ZipFile, cursor: Cursor, name: str) -> None:
        self._archive, self._cursor, self._info = archive, cursor, archive.getinfo(name)
        with archive.open(name) as member:
            super().__init__(file, _npy_layout(member, self._info.file_size, file.label))

    def tasks(self, rows: range, outlet: Outlet) -> Iterator[Task]:
        info = self._info
        lengths = _MEMBER_HEADER.unpack(self._file.read(info.header_offset, _MEMBER_HEADER.size))
        start = info.header_offset + _MEMBER_HEADER.size + sum(lengths)

        def through_zipfile() -> None:
            """It checks the checksum once it has read to the end."""

            def read_into(place: int, buffer: memoryview) -> int:
                while member.tell() < place and member.read(min(place - member.tell(), 2**20)):
                    pass
                count = 0
                # In parts that stay in the processor's cache.
                while data := member.read(min(len(buffer) - count, 2**18)):
                    buffer[count : (count := count + len(data))] = data
                return count

            with self._archive.open(info) as member:
                self._cursor.expect(range(start, start + info.compress_size))
                for task in self._tasks(rows, outlet, read_into):
                    task()

        is_part = bool(self.shape) and len(rows) < self.shape[0]
        if is_part and info.compress_type == zipfile.ZIP_STORED:
            return self._tasks(rows, outlet, lambda at, to: self._file.read_into(start + at, to))
        return iter([through_zipfile])


def _npy_layout(stream: IO[bytes] | Cursor, size: int, label: str) -> _Layout:
    is_first_version = stream.read(npy.MAGIC_LEN).endswith(b"\x01\x00")
    field = stream.read(2 if is_first_version else 4)
    # NumPy refuses a longer header, but only once it has read all of it.
    header = field + stream.read(min(int.from_bytes(field, "little"), 2**16))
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
    # Objects are pickled, and never read.
    if not dtype.hasobject:
        safetensors.require_bytes(start + math.prod(shape) * dtype.itemsize, size, label)
    return _Layout(shape, dtype, start, "F" if is_column_major else "C")


def describe_npy(file: File, _: Roots) -> Contents:
    return {None: _npy_layout(Cursor(file), file.size, file.label)[:2]}


def find_npy(file: File, _: Roots, wanted: Wanted) -> stored.Stored:
    if wanted.name is not None:
        raise ValueError(f"{file.label} is a .npy file, with one unnamed array. Leave out `name`.")
    return _Raw(file, _npy_layout(Cursor(file), file.size, file.label))


def _header(file: File) -> safetensors.Header:
    return safetensors.decode_header(Cursor(file).read, file.size, file.label)


def describe_safetensors(file: File, _: Roots) -> Contents:
    return {
        name: (entry.shape, entry.dtype if entry.is_readable else np.dtype(object))
        for name, entry in _header(file).entries.items()
    }


def find_safetensors(file: File, _: Roots, wanted: Wanted) -> stored.Stored:
    header, name = _header(file), wanted.name
    name = stored.only_name(header.entries, file.label, "tensor") if name is None else name
    entry = header.entry(name, file.label)
    if not entry.is_readable or entry.code in ("BF16", "BOOL"):
        return _Raw(file, _Layout(entry.shape, entry.dtype, entry.start, entry=entry))
    return _Raw(file, _Layout(entry.shape, entry.dtype.newbyteorder("<"), entry.start))


def _members(archive: zipfile.ZipFile, label: str) -> dict[str, str]:
    names = archive.namelist()
    members = {name.removesuffix(".npy"): name for name in names if name.endswith(".npy")}
    if names and not members:
        raise ValueError(
            f"{label} is a zip archive with no .npy file in it, but {names!r:.200}. "
            "Unpack it, or save a workbook as CSV and a model as safetensors."
        )
    return members


def describe_npz(file: File, _: Roots) -> Contents:
    archive, contents = zipfile.ZipFile(Cursor(file)), Contents()
    for name, member in _members(archive, file.label).items():
        size = archive.getinfo(member).file_size
        contents[name] = _npy_layout(archive.open(member), size, file.label)[:2]
    return contents


def find_npz(file: File, _: Roots, wanted: Wanted) -> stored.Stored:
    archive = zipfile.ZipFile(cursor := Cursor(file))
    members = _members(archive, file.label)
    name = stored.only_name(members, file.label) if wanted.name is None else wanted.name
    if (member := members.get(name) or members.get(name.removesuffix(".npy"))) is None:
        raise stored.no_such("array", name, members, file.label)
    return _Member(file, archive, cursor, member)
