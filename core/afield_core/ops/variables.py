"""The ops on variables.

A variable's tensor is a stub whose base is the cell. An assignment puts a new array in the cell and
never writes to the old one, so it happens whole or not at all, and a read needs no copy.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from afield_core.dtypes import BY_NAME
from afield_core.op import CONSTANT, Effect, Op, ZeroD
from afield_core.ops import elementwise, indexing
from afield_core.ops.indexing import ARRAY, POSITION, Pattern
from afield_core.ops.linalg import products
from afield_core.spec import Array, Scalar, Spec

# An update's mode is one character: this one, or that of an augmented operator.
SET, ADD, SUBTRACT, MATMUL = "=", "+", "-", "@"
# The pattern of an update that has no index.
EVERYTHING: Pattern = (...,)

# With room for the most axes that NumPy allows, a look-up need not wait for a shape.
LOCATION = Spec((4 + 64,), BY_NAME["int64"])

_DTYPES = list(BY_NAME.values())
_committing = threading.Lock()
# By mode: what takes the old value, the operand, and the array to write the new value to.
_WHOLE_UPDATES: dict[str, Callable[[Array, Any, Array], Any]] = {
    SET: lambda old, value, fresh: fresh.__setitem__(..., value),
    ADD: np.add,
    SUBTRACT: np.subtract,
}


class Operator(NamedTuple):
    """One of Python's augmented operators, with the ops that compute it."""

    # Python's, as in `__imul__`.
    name: str
    plain: Op
    in_place: Op | None


OPERATORS = {
    ADD: Operator("add", elementwise.ADD, elementwise.ADD_IN_PLACE),
    SUBTRACT: Operator("sub", elementwise.SUBTRACT, elementwise.SUBTRACT_IN_PLACE),
    "*": Operator("mul", elementwise.MULTIPLY, elementwise.MULTIPLY_IN_PLACE),
    "/": Operator("truediv", elementwise.DIVIDE, elementwise.DIVIDE_IN_PLACE),
    "f": Operator("floordiv", elementwise.FLOOR_DIVIDE, elementwise.FLOOR_DIVIDE_IN_PLACE),
    "%": Operator("mod", elementwise.REMAINDER, elementwise.REMAINDER_IN_PLACE),
    "p": Operator("pow", elementwise.POW, elementwise.POW_IN_PLACE),
    "&": Operator("and", elementwise.BITWISE_AND, elementwise.BITWISE_AND_IN_PLACE),
    "|": Operator("or", elementwise.BITWISE_OR, elementwise.BITWISE_OR_IN_PLACE),
    "^": Operator("xor", elementwise.BITWISE_XOR, elementwise.BITWISE_XOR_IN_PLACE),
    "<": Operator(
        "lshift", elementwise.BITWISE_LEFT_SHIFT, elementwise.BITWISE_LEFT_SHIFT_IN_PLACE
    ),
    ">": Operator(
        "rshift", elementwise.BITWISE_RIGHT_SHIFT, elementwise.BITWISE_RIGHT_SHIFT_IN_PLACE
    ),
    MATMUL: Operator("matmul", products.MATMUL, None),
}


class Cell(np.ndarray[Any, Any]):
    """Holds a variable's current value, which an assignment replaces whole.

    It is an empty array so that it can be the `.base` of the variable's tensor. That tensor is then
    a plain ndarray, which the worker stores, passes to functions and releases like any other.

    Any context's threads may assign a shared one, under `_committing`. A read takes no lock.
    """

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

    def delete(self) -> None:
        with _committing:
            self.is_deleted, self.value = True, np.empty(0)


class Location(NamedTuple):
    """Where a look-up has found a named variable. It travels as a tensor of integers."""

    # An incarnation, or 0 if there is no such variable.
    worker: int
    # Tells it from others that have had its name.
    instance: int
    # Its place among that worker's devices, which only that worker tells.
    device: int
    spec: Spec | None

    def encode(self) -> Array:
        spec = [_DTYPES.index(self.spec.dtype), *self.spec.shape] if self.spec else []
        numbers = np.full(LOCATION.shape, -1, LOCATION.dtype)
        numbers[: 3 + len(spec)] = self.worker, self.instance, self.device, *spec
        return numbers

    @classmethod
    def decode(cls, numbers: Array) -> "Location":
        worker, instance, device, *rest = numbers[numbers >= 0].tolist()
        spec = Spec(tuple(rest[1:]), _DTYPES[rest[0]]) if rest else None
        return cls(worker, instance, device, spec)


def snapshot(cells: Iterable[Cell]) -> list[Array]:
    with _committing:
        return [cell.value for cell in cells]


def is_element(pattern: Pattern, ndim: int) -> bool:
    """NumPy gives a scalar there, so `x[i] /= 2` may pass through another dtype."""
    return pattern.count(POSITION) == len(pattern) == ndim


def _cell_of(stub: Array) -> Cell:
    cell = stub.base
    if type(cell) is not Cell:
        raise TypeError("the tensor is not a variable")
    if cell.is_deleted:
        raise LookupError(f"the variable {cell.shared_as} was deleted")
    return cell


def _read(stub: Array, assigned: Array | None = None) -> Array:
    return _cell_of(stub).value if assigned is None else assigned[...]


def _index_count(pattern: Pattern) -> int:
    return sum(entry in (POSITION, ARRAY) or type(entry) is tuple for entry in pattern)


def _grouped(
    operands: Iterable[Any], modes: str, patterns: Iterable[Pattern]
) -> Iterator[tuple[Any, list[tuple[str, Pattern, Any, list[Any]]]]]:
    """Each variable, with the mode, the pattern, the value and the index of each of its updates.

    That is also the order of the operands. Commas part the modes of one variable from the next's.
    """
    remaining, patterns = iter(operands), iter(patterns)
    for group in modes.split(","):
        target, updates = next(remaining), []
        for mode in group:
            value, pattern = next(remaining), next(patterns, EVERYTHING)
            count = 0 if pattern is EVERYTHING else _index_count(pattern)
            updates.append((mode, pattern, value, list(itertools.islice(remaining, count))))
        yield target, updates


def _run(xp: Any, op: Op, *operands: Any, **attributes: Any) -> Any:
    """An accelerator's `xp` has a way of its own."""
    if xp is np:
        return op.kernel(np, *operands, **attributes)
    return xp.run(op, *operands, **attributes)


def _updated(xp: Any, old: Array, updates: list[tuple[str, Pattern, Any, list[Any]]]) -> Array:
    mode, pattern, value, _ = updates[0]
    fresh: Array
    # The commonest updates take one pass, and the others work on a copy.
    if pattern == EVERYTHING and mode == SET:
        fresh = xp.empty_like(old)
    elif pattern == EVERYTHING and mode in (ADD, SUBTRACT) and xp is np:
        fresh, updates = np.empty_like(old), updates[1:]
        _WHOLE_UPDATES[mode](old, value, fresh)
    else:
        fresh = xp.copy(old, order="K")
    for mode, pattern, value, index in updates:
        if mode != SET:
            _, plain, in_place = OPERATORS[mode]
            is_scalar = is_element(pattern, fresh.ndim)
            is_view = not (is_scalar or ARRAY in pattern or bool in map(type, pattern))
            select = indexing.SLICE if is_view else indexing.GATHER
            part = _run(xp, select, fresh, *index, pattern=pattern)
            if is_scalar or in_place is None:
                value = _run(xp, plain, part, value)
            else:
                _run(xp, in_place, part, value)
                if is_view:
                    continue
                value = part
        _run(xp, indexing.SETITEM, fresh, value, *index, pattern=pattern)
    return fresh


def _commit(xp: Any, *operands: Any, modes: str, patterns: tuple[Pattern, ...] = ()) -> Any:
    """All that it reads and writes is under one lock, so it undoes no other client's update."""
    changes = []
    with _committing:
        for stub, updates in _grouped(operands, modes, patterns):
            cell = _cell_of(stub)
            changes.append((cell, _updated(xp, cell.value, updates)))
        return _replace_values(changes)


def _bind_commit(*, modes: str, patterns: tuple[Pattern, ...] = ()) -> Callable[..., Any] | None:
    """For a training step's commit, in which each variable has one update, of all of it."""
    updates: list[Any] = [_WHOLE_UPDATES.get(group) for group in str.split(modes, ",")]
    if patterns or None in updates:
        return None
    places = list(zip(itertools.count(0, 2), updates))

    def commit(*operands: Any) -> Array:
        changes = []
        with _committing:
            for place, update in places:
                old = (cell := _cell_of(operands[place])).value
                update(old, operands[place + 1], fresh := np.empty_like(old))
                changes.append((cell, fresh))
            return _replace_values(changes)

    return commit


def _replace_values(changes: list[tuple[Cell, Array]]) -> Array:
    for cell, fresh in changes:
        fresh.setflags(write=False)
        cell.value = fresh
    return np.asarray(True)


def _infer_commit(*operands: Any, modes: str, patterns: tuple[Pattern, ...] = ()) -> Spec:
    """As with a stub, its size is that of the new values, for which the worker must have room."""
    nbytes = sum(stub.nbytes for stub, _ in _grouped(operands, modes, patterns))
    return Spec((max(nbytes, 1),), BY_NAME["bool"])


def _preview(xp: Any, *operands: Any, modes: str, patterns: tuple[Pattern, ...] = ()) -> Any:
    [(old, updates)] = _grouped(operands, modes, patterns)
    return _updated(xp, old, updates)


def _op(name: str, infer: Callable[..., Spec], kernel: Callable[..., Any], **fields: Any) -> Op:
    fields.setdefault("gradient", CONSTANT)
    return Op(f"variable.{name}", infer, kernel, zero_d=ZeroD.ARRAY, on_variables=True, **fields)


CREATE = _op(
    "create",
    lambda value: Spec(value.shape, value.dtype),
    lambda xp, value: np.asarray(Cell.holding(value, xp)),
)
# Inside a traced function, `assigned` is the value that the variable is going to have.
READ = _op(
    "read",
    lambda stub, *assigned: Spec(stub.shape, stub.dtype, readonly=True),
    lambda xp, *operands: _read(*operands),
    bind=lambda: _read,
    effect=Effect.VIEW,
    gradient=lambda xp, at, gradient, index: None if index else gradient,
)
COMMIT = _op("commit", _infer_commit, _commit, assigns=True, bind=_bind_commit)
# What a commit would make of a tensor's value.
PREVIEW = _op("preview", lambda old, *_, **__: Spec(old.shape, old.dtype), _preview)
