"""`load` and `frombuffer`, whose arrays become tensors unless they stand for memory elsewhere."""

from __future__ import annotations

from typing import Any

import numpy as np

from afield._numpy import on_client, table
from afield.numpy._first_use import makes_tensors


def _uploaded(array: Any) -> Any:
    return on_client.uploaded(array) if makes_tensors() else array


class NpzFile(np.lib.npyio.NpzFile):
    """An `.npz` file that gives a tensor for each array."""

    def __getitem__(self, key: str) -> Any:
        return _uploaded(super().__getitem__(key))


def load(*args: Any, **kwargs: Any) -> Any:
    loaded = np.load(*args, **kwargs)
    if type(loaded) is np.lib.npyio.NpzFile:
        loaded.__class__ = NpzFile
    return _uploaded(loaded) if type(loaded) is np.ndarray else loaded


def frombuffer(*args: Any, **kwargs: Any) -> Any:
    array = np.frombuffer(*args, **kwargs)
    # A write to either of a buffer and its array shows in the other.
    return array if array.flags.writeable else _uploaded(array)


for _function in (load, frombuffer):
    table.named(_function, _function.__name__, "afield.numpy", getattr(np, _function.__name__))
