"""Has the zarr library encode a piece's chunks, and the metadata that makes them an array."""

import json
import math
from collections.abc import Callable
from typing import Any

import zarr
from zarr.abc.buffer import Buffer
from zarr.codecs import ZstdCodec
from zarr.storage import MemoryStore

from afield_service.worker.processes.conveyor import Box
from afield_service.worker.stateful_ops.data.drafts.contents import METADATA, Job, Piece
from afield_service.worker.stateful_ops.data.formats.stored import boxes, shifted
from afield_service.worker.stateful_ops.data.threads import in_order


def _array(job: Job, kept: dict[str, Buffer]) -> Any:
    """It lives in `kept`, so that its chunks reach the real store with no metadata."""
    # xarray takes dimensions of one name in a group for the same.
    prefix = f"{job.name}_" if job.name else ""
    return zarr.create_array(
        MemoryStore(kept),
        shape=job.spec.shape,
        dtype=job.spec.dtype,
        chunks=job.chunks,
        compressors=ZstdCodec(checksum=True),
        # With no folders, a late writer cannot bring back a draft that has been discarded.
        chunk_key_encoding={"name": "default", "separator": "."},
        dimension_names=[f"{prefix}dim_{axis}" for axis in range(len(job.spec.shape))],
        zarr_format=3,
        config={"write_empty_chunks": True},
    )


def array_metadata(job: Job) -> bytes:
    _array(job, kept := dict[str, Buffer]())
    return kept[METADATA].to_bytes()


def new_group() -> dict[str, Any]:
    zarr.create_group(store := MemoryStore(kept := dict[str, Buffer]()), zarr_format=3)
    zarr.consolidate_metadata(store)
    return dict(json.loads(kept[METADATA].to_bytes()))


def write(job: Job, piece: Piece, save: Callable[[str, bytes], None], threads: int) -> None:
    """The piece starts and ends where chunks do, since two writers of one chunk lose rows."""
    array = _array(job, kept := dict[str, Buffer]())
    del kept[METADATA]
    whole = tuple(slice(x, x + n) for x, n in zip(piece.start, piece.shape, strict=True))

    def write_chunk(box: Box) -> None:
        own = tuple(shifted(span, -x) for span, x in zip(box, piece.start, strict=True))
        with piece.conveyor.taking(own, job.spec.dtype) as values:
            array[box] = values
        place = tuple(span.start // n for span, n in zip(box, job.chunks, strict=True))
        key = array.metadata.encode_chunk_key(place)
        save(key, kept.pop(key).to_bytes())

    piece.conveyor.open_slots(threads)
    for _ in in_order(
        write_chunk, boxes(whole, job.chunks, 1) if math.prod(piece.shape) else (), threads
    ):
        pass
