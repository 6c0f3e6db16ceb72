"""The ops on variables.

A variable's tensor is a stub whose base is the cell. An assignment puts a new array in the cell and
never writes to the old one, so it happens whole or not at all, and a read needs no copy.
"""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from afield_core.dtypes import BY_NAME
from afield_core.op import CONSTANT, Effect, Op
from afield_core.spec import Array, Scalar, Spec

SET, ADD, SUBTRACT = "=", "+", "-"
# A worker runs these two with its table of shared variables.
LOOK_UP = "variable.look_up"
DELETE = "variable.delete"

_DONE = Spec((), BY_NAME["bool"])
_committing = threading.Lock()


class Cell(np.ndarray[Any, Any]):
    value: Array
    # For one in a container: its name there.
    shared_as: str | None = None
    is_deleted = False

    @classmethod
    def holding(cls, value: Array | Scalar, xp: Any = np) -> "Cell":
        cell = cls(0)
        cell.value = xp.copy(value, order="K")
        cell.value.setflags(False)
        return cell


def _cell_of(stub: Array) -> Cell:
    cell = stub.base
    if type(cell) is not Cell:
        raise TypeError("the tensor is not a variable")
    if cell.is_deleted:
        raise LookupError(f"the variable {cell.shared_as} was deleted")
    return cell


def _commit(xp: Any, *operands: Any, modes: str) -> Any:
    """The operands are a variable and a value for each mode."""
    updates = []
    with _committing:
        for mode, stub, value in zip(modes, operands[::2], operands[1::2], strict=True):
            cell = _cell_of(stub)
            fresh = xp.empty_like(cell.value)
            if mode == SET:
                xp.copyto(fresh, value)
            else:
                (xp.add if mode == ADD else xp.subtract)(cell.value, value, fresh)
            fresh.setflags(write=False)
            updates.append((cell, fresh))
        for cell, fresh in updates:
            cell.value = fresh
    return np.asarray(True)


def _free(name: str, infer: Callable[..., Spec], kernel: Callable[..., Any], **more: Any) -> Op:
    """With no cost, it never leaves the executor's thread, where a cancel cannot split it."""
    return replace(Op(f"variable.{name}", infer, kernel, gradient=CONSTANT, cost=0.0), **more)


CREATE = _free(
    "create",
    lambda value: Spec(value.shape, value.dtype),
    lambda xp, value: np.asarray(Cell.holding(value, xp)),
)
# Inside a traced function, `assigned` is the value that the variable is going to have.
READ = _free(
    "read",
    lambda stub, *assigned: Spec(stub.shape, stub.dtype, readonly=True),
    lambda xp, stub, *assigned: assigned[0][...] if assigned else _cell_of(stub).value,
    effect=Effect.VIEW,
    gradient=lambda xp, at, gradient, index: None if index else gradient,
)
COMMIT = _free("commit", lambda *operands, modes: _DONE, _commit, assigns=True)
COMMIT_SHARED = replace(COMMIT, outlives=True, shared_assignments=1)

BY_OP_NAME = {op.name: op for op in (CREATE, READ, COMMIT)}
