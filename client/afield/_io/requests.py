"""Asks workers to do something with a file, all at the same time."""

import json
import os
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from afield._array.tensor import Tensor
from afield._dispatch import transfer
from afield._runtime import ambient_state
from afield._runtime.device import Device, DeviceGroup
from afield._spread import cutting, queueing
from afield_core.errors import TracingError
from afield_core.op import Op
from afield_core.ops.stateful import as_message


class Answer(NamedTuple):
    """What a worker has told, as plain values, and the tensor that it has read, if any."""

    told: Any
    tensor: Tensor


def about(url: str | os.PathLike[str], name: str | None, device: Device) -> dict[str, Any]:
    """The start of every request."""
    if ambient_state.current.get().trace:
        raise TracingError(
            "a file cannot be read or written inside af.function, whose Python runs once. "
            "Do this outside the function."
        )
    location = (url.as_posix() if isinstance(url, PurePath) else os.fsdecode(url)).strip()
    if not location:
        raise ValueError("the path is empty. Name a file.")
    if not isinstance(name, str | None):
        raise TypeError(f"name is an array's name in the file, not {name!r:.80}")
    tunnel = device._session.route.tunnel
    return {"url": location, "folder": tunnel.home if tunnel else _current_folder()}


def _current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        # It has been deleted, so no relative path leads to a file. An absolute one still does.
        return os.devnull


def first_of(device: Device) -> Device:
    return cutting.members(device)[0] if type(device) is DeviceGroup else device


def operands_of(device: Device, request: dict[str, Any], *tensors: Tensor) -> list[Tensor]:
    return [transfer.upload_whole(as_message(request), device), *tensors]


def ask(op: Op, calls: Sequence[Sequence[Tensor]]) -> list[Answer]:
    """Each call is from `operands_of`."""
    results = queueing.together(op, calls)
    texts = iter(queueing.read_all([each[-1] for each in results if each[-1].size]))
    return [
        Answer(json.loads(next(texts).tobytes()) if each[-1].size else None, each[0])
        for each in results
    ]


def ask_one(op: Op, device: Device, request: dict[str, Any]) -> Answer:
    return ask(op, [operands_of(device, request)])[0]
