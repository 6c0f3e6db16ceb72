"""Has workers store a tensor, each its own pieces, so that readers see all of it or none."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import secrets
from collections.abc import Sequence
from typing import Any

from afield._array.tensor import Operand, Tensor
from afield._dispatch import as_tensor
from afield._io import requests
from afield._runtime import ambient_state
from afield._runtime.device import Device
from afield._spread import cutting, moving, queueing
from afield._spread.tensor import Cut, SpreadTensor, axis_of, held, unseen
from afield_core.errors import AfieldError
from afield_core.ops.stateful import WRITE_FILE
from afield_core.spec import Shape
from afield_proto.limits import MiB
from afield_proto.v1 import stream_pb2 as pb

_KINDS = ("npy", "safetensors", "zarr")
_CHUNK_BYTES = 4 * MiB
# With so many chunks in a piece at least, few of its rows move to fill the last one.
_CHUNKS_A_PIECE = 8
_DISCARDING_S = 3.0


def write(
    url: str | os.PathLike[str], x: Operand, *, name: str | None = None, overwrite: bool = False
) -> None:
    """Have the workers store `x` as .npy, safetensors or Zarr, as the URL's suffix says.

    `url` is a path on the workers, or one on S3. `name` is that of the tensor in a safetensors
    file, or of the array in a Zarr group. The call returns when all of it is there. If it fails or
    is cancelled, what was there before is left.
    """
    if not isinstance(url, str | bytes | os.PathLike):
        raise TypeError(f"af.write takes a URL and then a tensor, not first a {type(url).__name__}")
    with unseen():
        tensor: Tensor = as_tensor(x)._as_operand()
        request = requests.about(url, name, tensor.device)
        kind = _kind_of(request["url"], name)
        if type(tensor) is SpreadTensor:
            tensor._refresh()
        request |= {
            "kind": kind,
            "name": name,
            "shape": tensor.wait().shape,
            "dtype": tensor.dtype.name,
            "chunks": _chunks_of(tensor),
            "overwrite": bool(overwrite),
            "token": secrets.token_hex(16),
        }
        devices = [piece.device for piece in held(tensor)]
        try:
            request["begun"] = _step("begin", devices[0], request)
            put = _put(tensor, request)
            # A cancel could not tell whether it had come in time.
            with ambient_state.changed(scope=None):
                _step("commit", devices[0], request | {"put": put})
        except BaseException:
            _discard([*devices, *tensor.device._session.first_devices()], request)
            raise


def _kind_of(url: str, name: str | None) -> str:
    kind = url.rstrip("/").rpartition(".")[2].lower()
    if kind not in _KINDS or (url.endswith("/") and kind != "zarr"):
        raise ValueError(f"{url!r:.200} names no format. End it in .npy, .safetensors or .zarr.")
    if kind == "npy" and name is not None:
        raise ValueError("a .npy file holds one unnamed array. Leave out `name`.")
    if name in ("", "__metadata__"):
        raise ValueError(f"{name!r} cannot be an array's name")
    return kind


def _step(step: str, device: Device, request: dict[str, Any]) -> Any:
    return requests.ask_one(WRITE_FILE, device, request | {"step": step}).told


def _discard(devices: Sequence[Device], request: dict[str, Any]) -> None:
    """Through the first worker that is left. Its failure must not hide the write's own."""
    for device in [each for each in devices if not each._stream.failure][:1]:
        with contextlib.suppress(AfieldError, OSError), ambient_state.changed(scope=None):
            operands = requests.operands_of(device, request | {"step": "discard"})
            done = queueing.enqueue(queueing.plan(WRITE_FILE, operands, {}), operands)
            queueing.ask_all(pb.DESCRIBE, done, _DISCARDING_S)


def _chunks_of(x: Tensor) -> Shape:
    """Whole rows, as far as they fit."""
    most, chunks = _CHUNK_BYTES // x.dtype.itemsize, [1] * x.ndim
    for axis, length in reversed(list(enumerate(x.shape))):
        if axis == axis_of(x):
            length = math.ceil(length / len(held(x)) / _CHUNKS_A_PIECE)
        chunks[axis] = max(1, min(length, most))
        most //= chunks[axis]
    return tuple(chunks)


def _put(x: Tensor, request: dict[str, Any]) -> list[Any]:
    axis, pieces, starts = axis_of(x), held(x), [0]
    if axis is not None:
        assert type(x) is SpreadTensor
        if request["kind"] == "zarr":
            cuts = _on_chunks(x._placed.cuts, request["chunks"][axis])
        else:
            axis, cuts = _in_runs(x, (request["begun"] or {}).get("least_bytes", 0))
        pieces, starts = moving.parts(x, axis, cuts), [cut.start for cut in cuts]
    calls = []
    for index, (piece, first) in enumerate(zip(pieces, starts, strict=True)):
        start = [first * (each == axis) for each in range(x.ndim)]
        told = {"start": start, "shape": piece.shape, "place": index, "among": len(pieces)}
        calls.append(
            requests.operands_of(piece.device, request | {"step": "put", "piece": told}, piece)
        )
    return [answer.told for answer in requests.ask(WRITE_FILE, calls)]


def _on_chunks(cuts: Sequence[Cut], chunk: int) -> list[Cut]:
    """Cuts that share no chunk. One that spans pieces is a cut of its own, so only it is copied."""
    length = cuts[-1].stop
    seams = [
        (cut.stop // chunk * chunk, min(-(-cut.stop // chunk) * chunk, length)) for cut in cuts[:-1]
    ]
    return _between(sorted({0, length, *itertools.chain(*seams)}), cuts)


def _in_runs(x: SpreadTensor, least_bytes: int) -> tuple[int, list[Cut]]:
    """An axis and cuts, each of which is one run of a file, and all but the last that long."""
    axis, cuts = cutting.first_axis(x.shape), x._placed.cuts
    if axis != x._placed.axis:
        cuts = tuple(cutting.shares(x.shape[axis], x._placed.device))
    bounds, row_bytes = [0], x.nbytes // x.shape[axis]
    for cut in cuts:
        if (cut.stop - bounds[-1]) * row_bytes >= least_bytes or cut is cuts[-1]:
            bounds.append(cut.stop)
    return axis, _between(bounds, cuts)


def _between(bounds: Sequence[int], cuts: Sequence[Cut]) -> list[Cut]:
    """Each on the device that has its middle."""
    return [
        Cut(start, stop, cuts[cutting.overlapping(cuts, (start + stop) // 2, stop)[0]].device)
        for start, stop in itertools.pairwise(bounds)
    ]
