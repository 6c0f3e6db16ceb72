"""HDF5 and netCDF-4, through h5py.

h5py is given open files and no path, so that it can reach no other file. Links, external storage
and virtual datasets are followed here, within the roots.
"""

import itertools
import math
import posixpath
from collections.abc import Iterable, Iterator
from typing import Any

import h5py
import numpy as np

from afield_core.spec import Array, Shape
from afield_service.worker.processes.conveyor import Box, note_progress, shape_of
from afield_service.worker.stateful_ops.data.formats import hdf5_virtual, packing, stored
from afield_service.worker.stateful_ops.data.formats.stored import Contents, Outlet, Task, Wanted
from afield_service.worker.stateful_ops.data.stores.file import Cursor, File
from afield_service.worker.stateful_ops.data.stores.roots import Roots

# HDF5's own limit.
_MOST_LINKS = 16
# How netCDF-4 marks a dimension that has no values, and a variable that has a dimension's name.
_ONLY_A_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_NO_COORDINATE = "_nc4_non_coord_"
_NETCDF_FILLS = {
    "i1": 1 - 2**7,
    "i2": 1 - 2**15,
    "i4": 1 - 2**31,
    "i8": 2 - 2**63,
    "u1": 2**8 - 1,
    "u2": 2**16 - 1,
    "u4": 2**32 - 1,
    "u8": 2**64 - 2,
    "f4": 15.0 * 2**119,
    "f8": 15.0 * 2**119,
}


class _CircleError(Exception):
    """A path that never ends."""


class _Opened:
    """An HDF5 file, from which paths are followed one link at a time."""

    def __init__(self, file: File, roots: Roots) -> None:
        self.file, self.roots = file, roots
        # Each chunk is read once, so a cache would only add a copy.
        self._top = h5py.File(Cursor(file), "r", rdcc_nbytes=0)

    def other(self, named: str) -> "_Opened":
        if named == ".":
            return self
        return _Opened(self.roots.open(self.roots.beside(self.file, named)), self.roots)

    def follow(self, path: str, links: int = 0) -> tuple["_Opened", Any]:
        """What is at the path, if anything, and the file that has it."""
        if links > _MOST_LINKS:
            raise _CircleError("its links go round in a circle")
        node, steps = self._top, [step for step in path.split("/") if step not in ("", ".")]
        for place, step in enumerate(steps):
            if not isinstance(node, h5py.Group):
                return self, None
            step = _NO_COORDINATE + step if _has(node, _NO_COORDINATE + step) else step
            link, rest = _has(node, step) and node.get(step, getlink=True), steps[place + 1 :]
            if isinstance(link, h5py.SoftLink):
                return self.follow(posixpath.join("/", *steps[:place], link.path, *rest), links + 1)
            if isinstance(link, h5py.ExternalLink):
                return self.other(link.filename).follow(posixpath.join(link.path, *rest), links + 1)
            node = node[step] if link else None
        return self, node

    def dataset(self, path: str, depth: int = 0) -> "_Dataset":
        holder, node = self.follow(path, depth)
        if not _is_array(node):
            raise stored.no_such("array", path, self.names(), self.file.label)
        return _Dataset(holder, node, depth)

    def names(self) -> list[str]:
        """Those of its datasets and of its links, which are not followed."""
        return list(self._names_in(self._top, "", {self._top["/"].id}))

    def _names_in(self, group: Any, prefix: str, seen: set[Any]) -> Iterator[str]:
        for name in group:
            note_progress()
            is_own = isinstance(group.get(name, getlink=True), h5py.HardLink)
            if not is_own or _is_array(node := group[name]):
                yield prefix + name.removeprefix(_NO_COORDINATE)
            elif isinstance(node, h5py.Group) and node.id not in seen:
                seen.add(node.id)
                yield from self._names_in(node, f"{prefix}{name}/", seen)


def _has(group: Any, name: str) -> bool:
    return bool(group.id.links.exists(name.encode()))


def _is_array(node: Any) -> bool:
    if not isinstance(node, h5py.Dataset) or node.shape is None:
        return False
    name = node.attrs.get("NAME")
    return not (isinstance(name, bytes) and name.startswith(_ONLY_A_DIMENSION))


def _unpacking(dataset: Any) -> Any:
    found = {name: dataset.attrs[name] for name in packing.ATTRIBUTES if name in dataset.attrs}
    return packing.unpacking(dataset.dtype, found, dataset.name)


def _shape_of(dataset: Any) -> Shape:
    """In netCDF, a variable is as long as the longest along an unlimited dimension."""
    shape = list(dataset.shape)
    is_netcdf = any(name in dataset.attrs for name in ("_Netcdf4Coordinates", "_Netcdf4Dimid"))
    for axis in (n for n, most in enumerate(dataset.maxshape) if most is None and is_netcdf):
        for scale in [dataset] * (dataset.is_scale and not axis) or dataset.dims[axis].values():
            users = scale.attrs.get("REFERENCE_LIST", ())
            lengths = [dataset.file[user].shape[own] for user, own in users]
            shape[axis] = max(shape[axis], *lengths, len(scale) * _is_array(scale))
    return tuple(shape)


def _padding_of(dataset: Any) -> Any:
    """What netCDF gives past a variable's end: its own default, if filling was turned off."""
    if dataset.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
        return dataset.fillvalue
    return _NETCDF_FILLS.get(dataset.dtype.str[1:], 0)


class _Dataset(stored.Chunked):
    """A dataset, wherever its elements are."""

    def __init__(self, holder: _Opened, dataset: Any, depth: int) -> None:
        super().__init__(holder.file)
        self._holder, self._dataset = holder, dataset
        self.shape = _shape_of(dataset)
        self.stored_dtype = stored.holdable(dataset.dtype, holder.file.label)
        self.dtype, self.unpack = _unpacking(dataset)
        self.chunks = dataset.chunks or (1,) * len(self.shape)
        self._places: dict[tuple[int, ...], range] = {}
        # Asked once, since each call of h5py waits for any other.
        self._offset, self._written = dataset.id.get_offset(), dataset.shape
        self._read_virtual = None
        if dataset.is_virtual:
            for source in dataset.virtual_sources():
                if source.file_name != ".":
                    holder.roots.beside(holder.file, source.file_name)
            self._read_virtual = hdf5_virtual.reader(
                dataset, lambda file, path: holder.other(file).dataset(path, depth + 1)
            )
        self._segments = [
            (holder.roots.open(holder.roots.beside(holder.file, name)), start, count)
            for name, start, count in dataset.external or ()
        ]

    def tasks(self, rows: range, outlet: Outlet) -> Iterable[Task]:
        def note(chunk: Any) -> bool | None:
            span = range(chunk.byte_offset, chunk.byte_offset + chunk.size)
            self._places[chunk.chunk_offset] = span
            # They mostly come by rows. One that is missed is only fetched later.
            return chunk.chunk_offset[0] >= rows.stop or None

        file, dtype, start = self._holder.file, self.stored_dtype, self._offset
        if file.is_remote and self._dataset.chunks:
            self._dataset.id.chunk_iter(note)
        is_plain = (
            start is not None
            and start + math.prod(self.shape) * dtype.itemsize <= file.size
            and not self.unpack
            and dtype.kind != "b"
            and self._dataset.id.get_type() == h5py.h5t.py_create(dtype)
        )
        direct = is_plain and outlet.direct(file, start, self.shape, dtype, rows)
        return direct or super().tasks(rows, outlet)

    def read(self, box: Box, out: Array) -> None:
        if self._read_virtual:
            self._read_virtual(box, out)
        elif self._segments:
            self._read_external(box, out)
        else:
            with self._holder.file.holding(self._spans(box)):
                if self._written == self.shape:
                    self._dataset.read_direct(out, box or None)
                else:
                    out[...], written = _padding_of(self._dataset), self._dataset[box]
                    out[tuple(map(slice, written.shape))] = written

    def _spans(self, box: Box) -> Iterator[range]:
        if self._places:
            starts = [
                range(x.start - x.start % n, x.stop, n)
                for x, n in zip(box, self.chunks, strict=True)
            ]
            yield from filter(None, map(self._places.get, itertools.product(*starts)))
        elif (start := self._offset) is not None:
            span, size = stored.flat_span(box, self.shape), self.stored_dtype.itemsize
            if len(span) == math.prod(shape_of(box)):
                yield range(start + span.start * size, start + span.stop * size)

    def _read_external(self, box: Box, out: Array) -> None:
        span, dtype = stored.flat_span(box, self.shape), self._dataset.dtype
        start, data = span.start * dtype.itemsize, bytearray()
        for file, first, count in self._segments:
            due = min(count - start, len(span) * dtype.itemsize - len(data))
            data += (part := file.read(first + start, due))
            if len(part) < due:
                raise ValueError(f"{self.label} has its values in {file.label}, which is too short")
            start = max(0, start - count)
        strides = [math.prod(self.shape[axis + 1 :]) * dtype.itemsize for axis in range(len(box))]
        out[...] = np.ndarray(out.shape, dtype, data, strides=strides)


def describe(file: File, roots: Roots) -> Contents:
    opened, contents = _Opened(file, roots), Contents()
    for name in opened.names():
        try:
            node = opened.follow(name)[1]
        except (FileNotFoundError, _CircleError):
            continue
        if _is_array(node):
            contents[name] = _shape_of(node), _unpacking(node)[0]
    return contents


def find(file: File, roots: Roots, wanted: Wanted) -> stored.Stored:
    opened = _Opened(file, roots)
    name = stored.only_name(opened.names(), file.label) if wanted.name is None else wanted.name
    return opened.dataset(name)
