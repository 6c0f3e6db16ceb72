"""The variables in named containers, which belong to the worker and not to a context."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from afield_core import variables
from afield_core.spec import Array
from afield_core.variables import Cell
from afield_service.worker.kernels.job import Job
from afield_service.worker.memory import TENSOR_OVERHEAD_BYTES, Account, Memory
from afield_service.worker.store import Store


class SharedVariables:
    def __init__(self, memory: Memory) -> None:
        self._store = Store(counts_shared=True)
        self._account = Account(memory, self._store, "variables in containers")
        self._cells: dict[str, Cell] = {}
        self._lock = threading.Lock()
        self.kernels: dict[str, Callable[..., Any]] = {
            variables.LOOK_UP: self._look_up,
            variables.DELETE: self._delete,
        }

    def _look_up(self, job: Job, initial: Array, *, container: str, name: str) -> Array:
        key = f"{name!r} in container {container!r}"
        with self._lock:
            cell = self._cells.get(key)
            if cell is None:
                self._account.reserve(initial.nbytes + TENSOR_OVERHEAD_BYTES + len(key))
                try:
                    cell = Cell.holding(initial)
                    cell.value, cell.shared_as = job.device.place(cell.value), key
                    self._cells[key] = cell
                    self._store.put(id(cell), cell)
                finally:
                    self._account.settle()
        held = cell.value
        if (held.shape, held.dtype) != (initial.shape, initial.dtype):
            raise ValueError(
                f"the variable {key} is {held.dtype} of shape {held.shape}, not {initial.dtype} "
                f"of shape {initial.shape}. Choose another name, or delete it."
            )
        return np.asarray(cell)

    def _delete(self, job: Job, stub: Array) -> Array:
        cell = stub.base
        with self._lock:
            if isinstance(cell, Cell) and self._cells.get(cell.shared_as or "") is cell:
                del self._cells[cell.shared_as or ""]
                self._store.release(id(cell))
                cell.is_deleted, cell.value = True, np.empty(0)
        return np.asarray(True)
