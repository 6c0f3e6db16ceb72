"""Has a worker read an array from a file or a URL."""

import operator
import os
from pathlib import PurePath
from typing import Any

from afield._array.tensor import Tensor
from afield._dispatch import apply, placement
from afield._runtime.device import Device
from afield._spread import to_group
from afield_core.ops.stateful import READ_FILE


def read(
    url: str | os.PathLike[str],
    *,
    name: str | None = None,
    rows: slice | range | tuple[int, int] | None = None,
    device: Device | None = None,
) -> Tensor:
    """An array that the worker reads from a .npy or safetensors file. The call waits for it.

    `url` is a path on the worker, or a URL that fsspec knows. `name` picks a tensor of a
    safetensors file. `rows` is a slice of the first axis, or its start and stop. On a group, its
    first worker reads all of it, and a large array is then spread.
    """
    location = (url.as_posix() if isinstance(url, PurePath) else os.fsdecode(url)).strip()
    if not location:
        raise ValueError("the path is empty. Name a .npy or safetensors file.")
    if not isinstance(name, str | None):
        raise TypeError(f"name is a tensor's name in the file, not {name!r:.80}")
    device = placement.for_new_tensor(device)
    tunnel = device._session.route.tunnel
    x = apply(
        READ_FILE,
        url=location,
        folder=tunnel.home if tunnel else _current_folder(),
        name=name,
        rows=None if rows is None else _as_slice(rows),
        device=device,
    )
    is_large = x.size > 1 and x.nbytes >= device._spreads_from and not x._is_spread
    return to_group(x, device).wait() if is_large else x


def _current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        # It has been deleted, so no relative path leads to a file. An absolute one still does.
        return os.devnull


def _as_slice(rows: Any) -> slice:
    if isinstance(rows, tuple | list) and len(rows) == 2:
        rows = slice(*rows)
    if not isinstance(rows, slice | range) or rows.step not in (None, 1):
        raise ValueError(
            f"rows is one run of rows, such as slice(100, 200) or (100, 200), not {rows!r:.80}"
        )
    return slice(*[None if end is None else operator.index(end) for end in (rows.start, rows.stop)])
