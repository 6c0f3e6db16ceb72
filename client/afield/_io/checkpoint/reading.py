"""Reading a checkpoint, or any other safetensors file."""

import math
import os
import threading
import weakref
from pathlib import Path
from typing import Self

from afield._array.tensor import Tensor
from afield._dispatch import placement
from afield._io.checkpoint import layout
from afield._runtime.device import Device
from afield._standard.creation import asarray, empty
from afield_core import safetensors
from afield_core.dtypes import DType
from afield_core.spec import Array, Shape


class CheckpointReader:
    """Lists a file's tensors, which needs no cluster, and reads one without the rest.

    It keeps the file open, so a later save to the same path does not change what it reads.
    Threads may share one: its lock keeps each seek together with its read.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._label = os.fspath(path)
        self._file = Path(path).expanduser().open("rb")
        self._close = weakref.finalize(self, self._file.close)
        self._position_lock = threading.Lock()
        file_bytes = os.fstat(self._file.fileno()).st_size
        try:
            self._header = safetensors.decode_header(self._file.read, file_bytes, self._label)
            self._metadata = layout.decode_metadata(
                self._header.metadata, self._header.entries, self._label
            )
        except BaseException:
            # The traceback would keep it open, and Windows from saving over it.
            self.close()
            raise

    @property
    def names(self) -> list[str]:
        """The tensors' names, sorted. A nested tensor's is its keys and indices, joined by dots."""
        return list(self._header.entries)

    def shape(self, name: str) -> Shape:
        return self._header.entry(name, self._label).shape

    def dtype(self, name: str) -> DType:
        """The dtype that `read` gives: float32 for a tensor that is stored as bfloat16."""
        return self._header.entry(name, self._label).dtype

    def read(self, name: str, *, device: Device | None = None) -> Tensor:
        """Send one tensor to a worker. On a group, each worker gets only its own piece."""
        shape, dtype = self.shape(name), self.dtype(name)
        device = placement.for_new_tensor(device)
        # Each wait keeps pieces from queueing up in the client.
        if (size := math.prod(shape)) * dtype.itemsize <= layout.PIECE_BYTES:
            return asarray(self._piece(name, 0, size).reshape(shape), device=device).wait()
        return self._read_into(name, empty(shape, dtype, device=device))

    def _read_into(self, name: str, fresh: Tensor) -> Tensor:
        # A spread tensor may have no flat view.
        first, whole = 0, fresh.wait() if fresh._is_spread else fresh.wait().reshape(-1)
        for block in layout.blocks(whole):
            block[...] = self._piece(name, first, block.size).reshape(block.shape)
            first += block.wait().size
        return fresh

    def _piece(self, name: str, first: int, count: int) -> Array:
        entry = self._header.entries[name]
        itemsize = entry.itemsize
        with self._position_lock:
            self._file.seek(entry.start + first * itemsize)
            raw = self._file.read(count * itemsize)
        if len(raw) < count * itemsize:
            raise ValueError(f"{self._label} was truncated while it was open. Open it again.")
        return entry.decode(raw)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
