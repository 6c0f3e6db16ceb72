"""What a pickle of a tensor calls when it is loaded. Stored pickles hold these names.

A process pool unpickles its tasks and results where no caller gets an error: one there ends a
process or a thread, and leaves the pool waiting. So where no context can take the values, they
stay in the process, as a `LocalTensor`.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any, Self, SupportsIndex

import numpy as np

import afield
from afield_core.dtypes import BY_NAME
from afield_core.spec import Array

__all__ = ["LocalTensor", "load_tensor", "load_variable"]


class LocalTensor(np.ndarray[Any, Any]):
    """A NumPy array in place of a tensor. It, and what is computed from it, pickles as a tensor."""

    # For one that stands for a variable: its name and container. Views have neither.
    _variable: tuple[str | None, str | None] | None = None

    def numpy(self) -> Array:
        """Its values, in a new NumPy array."""
        return np.array(self)

    def wait(self, timeout: float | str | None = None) -> Self:
        """It is computed already."""
        return self

    @property
    def value(self) -> Self:
        """A copy of what its variable held."""
        if self._variable is None:
            raise AttributeError
        return self.copy("K")

    def __round__(self, ndigits: int | None = None, /) -> Any:
        return round(self.item()) if ndigits is None else self.round(ndigits)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"this tensor was unpickled as a NumPy array, which has no {name!r}, because no "
            'context could take it in this process. Start the process with the "spawn" method, '
            "and call af.connect() there before it gets tensors."
        )

    def __reduce_ex__(self, protocol: SupportsIndex, /) -> Any:
        values = np.asarray(self)
        if self._variable is not None:
            return load_variable, (values, *self._variable)
        return load_tensor if self.dtype.name in BY_NAME else np.asarray, (values,)


def load_tensor(values: Array) -> Any:
    """A tensor on the default device."""
    return _load(afield.asarray, values)


def load_variable(values: Array, name: str | None = None, container: str | None = None) -> Any:
    """`Variable(values, name, container)`."""
    loaded = _load(afield.Variable, values, name, container)
    if isinstance(loaded, LocalTensor):
        loaded._variable = name, container
        if container is not None:
            # A write to this copy would not reach the shared variable.
            loaded.flags.writeable = False
    return loaded


def _load(make: Callable[..., Any], values: Array, *arguments: Any) -> Any:
    try:
        return make(values, *arguments)
    except Exception:
        if _is_main_program():
            raise
        return values.view(LocalTensor)


def _is_main_program() -> bool:
    """False on a pool's threads and in its processes."""
    processes = sys.modules.get("multiprocessing")
    # Unlike `parent_process()`, the name is set before a spawned child unpickles its arguments.
    is_child = processes and processes.current_process().name != "MainProcess"
    return not is_child and threading.current_thread() is threading.main_thread()
