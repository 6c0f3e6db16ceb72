"""Reads a box of an HDF5 virtual dataset from the datasets that it maps."""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from h5py import h5s

from afield_core.spec import Array, Shape
from afield_service.worker.processes.conveyor import Box, part_of, shape_of
from afield_service.worker.stateful_ops.data.formats.stored import Chunked, Fill

_OPEN_SOURCES = 32


def reader(dataset: Any, open_source: Callable[[str, str], Chunked]) -> Fill:
    """`open_source` takes the names of a file and of a dataset in it."""
    mappings = [(_selected(x.vspace, dataset.shape), x) for x in dataset.virtual_sources()]
    opened, fill_value = functools.lru_cache(_OPEN_SOURCES)(open_source), dataset.fillvalue

    def read(box: Box, out: Array) -> None:
        out[...] = fill_value
        for target, mapping in mappings:
            # For each axis, which of the mapping's elements lie in the box.
            inside = [
                slice(bisect.bisect_left(each, span.start), bisect.bisect_left(each, span.stop))
                for each, span in zip(target, box, strict=True)
            ]
            if not math.prod(shape_of(tuple(inside))):
                continue
            source = opened(mapping.file_name, mapping.dset_name)
            values = _mapped(source, _selected(mapping.src_space, source.shape), target, inside)
            hit = [each[part] for each, part in zip(target, inside, strict=True)]
            key = [
                slice(x[0] - b.start, x[-1] + 1 - b.start, x.step)
                for x, b in zip(hit, box, strict=True)
            ]
            part_of(out, key)[...] = values

    return read


def _selected(space: Any, shape: Shape) -> list[range]:
    if space.get_select_type() == h5s.SEL_ALL:
        return list(map(range, shape))
    if space.get_select_type() == h5s.SEL_NONE:
        return [range(0)] * len(shape)
    if space.is_regular_hyperslab():
        axes = list(zip(*space.get_regular_hyperslab(), strict=True))
        if all(h5s.UNLIMITED not in x and (1 in x[2:] or x[1] == x[3]) for x in axes):
            return [
                range(start, start + count * stride, stride)
                if block == 1
                else range(start, start + count * block)
                for start, stride, count, block in axes
            ]
    raise NotImplementedError(
        "its virtual dataset has a mapping that is unlimited, or is not made of slices. "
        "Copy it with h5repack, or read its sources with a pattern"
    )


def _mapped(
    source: Chunked, selected: list[range], target: list[range], inside: Sequence[slice]
) -> Array:
    """The source's values for those elements of the target. Both count theirs in C order."""
    lengths = [len(each) for each in target]
    if [len(each) for each in selected if len(each) > 1] != [n for n in lengths if n > 1]:
        return _read(source, selected).reshape(lengths)[tuple(inside)]
    parts = (part for part, length in zip(inside, lengths, strict=True) if length > 1)
    values = _read(source, [each[next(parts)] if len(each) > 1 else each for each in selected])
    return values.reshape(shape_of(tuple(inside)))


def _read(source: Chunked, selected: list[range]) -> Array:
    box = tuple(slice(each[0], each[-1] + 1) for each in selected)
    if any(span.stop > length for span, length in zip(box, source.shape, strict=True)):
        raise ValueError(f"a virtual dataset maps more of {source.label} than there is")
    source.read(box, values := np.empty(shape_of(box), source.stored_dtype))
    return part_of(values, [slice(None, None, each.step) for each in selected])
