"""The bytes that `af.write` stores, in any store, and how to tell what it may replace."""

import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from numpy.lib import format as npy

from afield_core import blocks, safetensors
from afield_core.spec import Shape, Spec
from afield_service.worker.processes.conveyor import SLOT_BYTES, Conveyor

OPENING_BYTES = 16
METADATA = "zarr.json"
ARRAY_METADATA = (METADATA, ".zarray")
CONSOLIDATED = "consolidated_metadata"
# Metadata, chunks, and what a Mac leaves in any folder that it shows.
_ZARRS_OWN = re.compile(r"zarr\.json|\.z(array|attrs|group|metadata)|c|(c\.)?[0-9.]+|\.DS_Store")


class Job(NamedTuple):
    """What is to be written, and where. Each step of one write is given the same."""

    location: str
    label: str
    # The format, as its suffix.
    kind: str
    name: str | None
    spec: Spec
    chunks: Shape
    overwrite: bool
    # It tells this write's draft from those of others.
    token: str


class Piece(NamedTuple):
    """The part of the tensor that this worker has, and the way to its values."""

    conveyor: Conveyor
    start: Sequence[int]
    shape: Sequence[int]
    # Its place among the pieces, and their number.
    place: int
    among: int
    threads: int


def header_of(job: Job) -> bytes:
    spec = job.spec
    if job.kind == "safetensors":
        return safetensors.encode_header({job.name or "tensor": spec}, {})
    descr = npy.dtype_to_descr(spec.dtype.newbyteorder("<"))
    fields = {"descr": descr, "fortran_order": False, "shape": spec.shape}
    npy.write_array_header_1_0(header := io.BytesIO(), fields)
    return header.getvalue()


def bytes_of(piece: Piece, spec: Spec) -> Iterator[memoryview]:
    """As a file has them. Each part lasts until the next is asked for."""
    for box in blocks.cut(tuple(piece.shape), SLOT_BYTES // spec.dtype.itemsize):
        with piece.conveyor.taking(box, spec.dtype) as values:
            yield safetensors.encode(values).reshape(-1).view("u1").data


def offset_of(piece: Piece, spec: Spec) -> int:
    """Of its first element among the tensor's bytes."""
    steps = (math.prod(spec.shape[axis + 1 :]) for axis in range(len(spec.shape)))
    return spec.dtype.itemsize * sum(x * step for x, step in zip(piece.start, steps, strict=True))


def exists(label: str, other_way: str = "") -> FileExistsError:
    return FileExistsError(
        f"{label} exists. To replace it and all that it holds, pass overwrite=True.{other_way}"
    )


def of_other_format(job: Job, what: str) -> FileExistsError:
    return FileExistsError(
        f"{job.label} exists and {what}, and af.write replaces only what is of its own format. "
        "Move it away, or choose another name."
    )


def require_replaceable(job: Job, opening: Callable[[], bytes]) -> None:
    """For a file that exists."""
    if not job.overwrite:
        raise exists(job.label)
    start = opening()
    is_safetensors = len(start) > 8 and safetensors.is_opening(start)
    is_own = start.startswith(npy.MAGIC_PREFIX) if job.kind == "npy" else is_safetensors
    # An empty one, as tempfile makes, holds nothing to lose.
    if start and not is_own:
        raise of_other_format(job, f"is no {job.kind} file")


def require_only_zarr(job: Job, paths: Iterable[str]) -> None:
    for path in paths:
        if not _ZARRS_OWN.fullmatch(path.rpartition("/")[2]):
            raise of_other_format(job, f"holds {path!r:.200}, which is not Zarr's")


def group_in(document: bytes | None) -> dict[str, Any] | None:
    try:
        fields = json.loads(document or b"null")
    except ValueError:
        return None
    return fields if isinstance(fields, dict) and fields.get("node_type") == "group" else None


def listing(group: dict[str, Any], name: str, array: bytes) -> bytes:
    """A group's metadata. If it lists that of its members, as xarray likes, this one is in it."""
    if listed := group.get(CONSOLIDATED):
        members = listed["metadata"] | {name: json.loads(array)}
        group = group | {CONSOLIDATED: listed | {"metadata": members}}
    return json.dumps(group, indent=2).encode()


def older_group(job: Job) -> FileExistsError:
    return FileExistsError(
        f"{job.label} is a Zarr 2 group, and af.write stores Zarr 3. Choose another store."
    )
