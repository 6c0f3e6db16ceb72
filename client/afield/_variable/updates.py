"""Updates of variables, as the worker is told of them: an operator, a value and an index."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from afield import _standard as xp
from afield._dispatch import apply, planning
from afield_core.op import Op
from afield_core.ops import indexing, variables
from afield_core.ops.indexing import Pattern
from afield_core.ops.variables import ADD, EVERYTHING, OPERATORS, SET, SUBTRACT
from afield_core.spec import Spec

if TYPE_CHECKING:
    from afield._array.tensor import Tensor
    from afield._variable.variable import Variable

_COMMIT_SHARED = replace(variables.COMMIT, outlives=True, shared_assignments=1)


class Update(NamedTuple):
    """One change to a variable: an operator (`mode`), a value, and the index that it goes to."""

    mode: str
    value: Any
    pattern: Pattern = EVERYTHING
    indices: Sequence[Any] = ()

    @property
    def replaces_all(self) -> bool:
        return self.mode == SET and self.pattern == EVERYTHING

    @property
    def adds_to_all(self) -> bool:
        return self.mode in (ADD, SUBTRACT) and self.pattern == EVERYTHING

    def require_fit(self, stub: Tensor) -> None:
        """Raise what NumPy would for an array of that shape and dtype."""
        value, at = self.value, {"pattern": self.pattern}
        if self.mode != SET:
            _, plain, in_place = OPERATORS[self.mode]
            selected = planning.infer(indexing.GATHER, (stub, *self.indices), at).specs
            # With a mask, only the worker knows how many elements there are.
            shape = selected[0].shape if selected else np.shape(value)
            part = _like(Spec(shape, stub.dtype))
            if in_place and not variables.is_element(self.pattern, stub.ndim):
                planning.infer(in_place, (part, value), {})
                return
            result = (planning.infer(plain, (part, value), {}).specs or [])[0]
            if not (in_place or np.can_cast(result.dtype, stub.dtype, "same_kind")):
                raise TypeError(f"a result of {result.dtype} cannot be stored as {stub.dtype}")
            if selected and not in_place and result.shape != shape:
                raise ValueError(f"a result of shape {result.shape} does not fit in {shape}")
            value = _like(result if selected else Spec((), result.dtype))
        planning.infer(indexing.SETITEM, (stub, value, *self.indices), at)


def _like(spec: Spec) -> Any:
    """An operand for inference, which takes no memory."""
    return np.broadcast_to(np.zeros((), spec.dtype), spec.shape)


def commit(changes: Sequence[tuple[Variable, Sequence[Update]]]) -> None:
    """One op that makes all of them, or none."""
    stubs = [(variable._stub, updates) for variable, updates in changes]
    is_shared = any(variable.container is not None for variable, _ in changes)
    _issue(_COMMIT_SHARED if is_shared else variables.COMMIT, stubs)


def _issue(op: Op, changes: Iterable[tuple[Tensor, Sequence[Update]]]) -> Tensor:
    operands, modes, patterns = [], [], []
    for target, updates in changes:
        operands.append(target)
        modes.append("".join([update.mode for update in updates]))
        for update in updates:
            operands += update.value, *update.indices
            patterns.append(update.pattern)
    attributes: dict[str, Any] = {}
    if patterns.count(EVERYTHING) < len(patterns):
        attributes["patterns"] = tuple(patterns)
    return apply(op, *operands, modes=",".join(modes), device=operands[0].device, **attributes)


class PendingUpdates:
    """The updates of one variable that wait for the end of a traced function."""

    def __init__(self, variable: Variable) -> None:
        self.variable = variable
        self.updates: list[Update] = []
        # The value that the function saw last, and the updates since.
        self._seen: Tensor | None = None
        self._unseen: list[Update] = []

    def add(self, update: Update) -> None:
        """A shared variable's updates stay relative, so that they apply to its value at the end."""
        earlier = self.updates
        if update.replaces_all:
            self.updates, self._unseen = [update], [update]
            return
        self._unseen.append(update)
        if earlier and earlier[-1].adds_to_all and update.adds_to_all:
            earlier[-1] = self._sum(earlier[-1], update)
        elif earlier and (self.variable.container is None or earlier[0].replaces_all):
            # Or a loop would keep the operands of all its turns.
            self.updates = [Update(SET, self.value())]
        else:
            earlier.append(update)

    def value(self) -> Tensor:
        """What the variable is going to hold, unless another client changes it."""
        if self._seen is None:
            self._seen = apply(variables.READ, self.variable._stub)
        if self._unseen:
            self._seen = _issue(variables.PREVIEW, [(self._seen, self._unseen)])
            self._unseen = []
        return self._seen

    def _sum(self, first: Update, second: Update) -> Update:
        # In the variable's own dtype, where neither may overflow or round early.
        dtype = self.variable.dtype
        start = xp.full(np.shape(first.value), first.value, dtype)
        total = start + second.value if first.mode == second.mode else start - second.value
        return Update(first.mode, xp.astype(total, dtype))
