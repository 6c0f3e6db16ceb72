"""What a pickle of a tensor calls when it is loaded. Stored pickles hold these names.

A process pool unpickles its tasks and results where no caller gets an error: one there ends a
process or a thread, and leaves the pool waiting. So where no context can take the values, they
stay in the process, as a `LocalTensor`. So they do in any child process that has no context.
"""

import itertools
import sys
import traceback
from typing import Any, NoReturn, Self, SupportsIndex

import numpy as np

from afield._connect import connect
from afield._dispatch.call_site import is_in_numpy_program
from afield._runtime import open_contexts
from afield._standard import asarray
from afield._variable import Variable
from afield_core.dtypes import BY_NAME
from afield_core.spec import Array

__all__ = ["LocalTensor", "load_tensor", "load_variable"]

# The endings of module names: of those that unpickle from a pipe, and of the pools that call them.
_PIPES = (".connection", ".queues")
_POOLS = (
    *("multiprocessing.pool", "multiprocess.pool", "joblib.pool"),
    *("concurrent.futures.process", "loky.process_executor"),
)


class LocalTensor(np.ndarray[Any, Any]):
    """The NumPy array that a pickled tensor becomes in a process with no context to take it.

    It is a subclass of `ndarray` so that the task's code can compute with it as with any array.
    NumPy hands the subclass on to views and results, so those too pickle as tensors on their way
    back.
    """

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


class _Unavailable:
    """A placeholder for a shared variable that a pool could not look up. Any use raises why."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise self._error

    __getattr__ = __getitem__ = __setitem__ = __array__ = __repr__ = __reduce_ex__ = _refuse
    __bool__ = __float__ = __index__ = __len__ = __eq__ = __lt__ = __gt__ = _refuse
    __add__ = __sub__ = __mul__ = __matmul__ = __truediv__ = _refuse


def load_tensor(values: Array) -> Any:
    """A tensor on the default device."""
    try:
        if not open_contexts.opened and is_in_numpy_program():
            # It is the program's first array.
            sys.modules["afield.numpy"].makes_tensors()
        return asarray(values)
    except Exception:
        if _must_raise():
            raise
        return values.view(LocalTensor)


def load_variable(values: Array, name: str | None = None, container: str | None = None) -> Any:
    """`Variable(values, name, container)`."""
    try:
        return Variable(values, name, container)
    except Exception as error:
        if _must_raise():
            raise
        if container is not None and _has_context():
            return _Unavailable(error)
    local = values.view(LocalTensor)
    local._variable = name, container
    if container is not None:
        # A write to this copy would not reach the shared variable.
        local.flags.writeable = False
    return local


def _must_raise() -> bool:
    processes = sys.modules.get("multiprocessing")
    # Unlike `parent_process()`, the name is set before a spawned child unpickles its arguments.
    if processes and processes.current_process().name != "MainProcess" and not _has_context():
        return False
    frames = traceback.walk_stack(sys._getframe())
    callers = [str(frame.f_globals.get("__name__")) for frame, _ in frames]
    return not any(
        inner.endswith(_PIPES) and outer.endswith(_POOLS)
        for inner, outer in itertools.pairwise(callers)
    )


def _has_context() -> bool:
    return open_contexts.in_force() is not None and not connect.is_forked()
