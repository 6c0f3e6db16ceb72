"""Tracks what other threads and tasks compute from a tape's tensors while it is open."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from afield._dispatch.handle import Handle
from afield._dispatch.recording import WRITES, Storage, storage_of
from afield_core.errors import GradientError
from afield_core.op import CONSTANT, Effect, Op
from afield_core.ops import variables

if TYPE_CHECKING:
    from afield._autodiff.graph import Graph, Value

_NONE: frozenset[Value] = frozenset()


class OtherThreads:
    """Keeps other threads from silently losing one tape's gradients.

    It refuses their ops on the tape's own tensors, and tracks those on shared ones.
    Anyone may use a variable, and a thread with tapes of its own may use a watched tensor. What
    comes of that matters only if it comes back to this tape, which then passes no gradient. All of
    the user's threads come here, with no lock: each change is one step on a set or a dict.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.variables: set[int] = set()
        self.inputs: set[int] = set()
        # The shared values behind a tensor, by its id, and behind what was written to a storage.
        self.derived: dict[int | Storage | None, frozenset[Value]] = {}
        self._constants: set[int] = set()

    def is_barred(self, tensor: Handle, *, has_tapes: bool) -> bool:
        if tensor._id in self.variables or tensor._id in self._constants:
            return False
        return not has_tapes if tensor._id in self.inputs else self._graph.follows(tensor)

    def origins(self, tensor: Handle) -> frozenset[Value]:
        """The shared values that the tensor was computed from elsewhere."""
        if tensor._id in self._constants:
            return _NONE
        return _union([self.derived.get(tensor._id), self.derived.get(tensor._storage)])

    def note_constant(self, view: Handle) -> None:
        self._constants.add(view._id)

    def record(
        self,
        op: Op,
        operands: Sequence[Any],
        results: Sequence[Handle],
        site: str,
        *,
        has_tapes: bool,
    ) -> None:
        is_constant = op.gradient is CONSTANT
        if op.effect is Effect.VIEW and (is_constant or operands[0]._id in self._constants):
            self.note_constant(results[0])
            return
        changed = operands[:1] if op.effect in WRITES else results
        if is_constant or not any(map(_is_floating, changed)):
            return
        found = []
        for x in filter(_is_floating, operands):
            # A variable is known by being read, and anyone may use one.
            if op is variables.READ or (x._storage and x._storage.variable == x._id):
                self.variables.add(x._id)
            elif self.is_barred(x, has_tapes=has_tapes):
                raise GradientError(
                    f"{op.name} at {site} uses a tensor that a tape follows in another thread or "
                    "task, so no gradient would pass through it. Issue it in the tape's block "
                    "(an op does not wait for the worker), or use af.stop_gradient of the tensor."
                )
            if x._id in self.variables or x._id in self.inputs:
                found.append(frozenset([self._graph.source(x, site)]))
            found.append(self.origins(x))
        if origins := _union(found):
            for x in filter(_is_floating, changed):
                self.derived[storage_of(x) if op.effect in WRITES else x._id] = origins


def _is_floating(x: Any) -> bool:
    return isinstance(x, Handle) and x.dtype.kind in "fc"


def _union(sets: Sequence[frozenset[Value] | None]) -> frozenset[Value]:
    """One of the sets if it can be, since most ops add nothing to what an operand has."""
    whole = _NONE
    for each in sets:
        if each and each is not whole and not each <= whole:
            whole = each if whole <= each else whole | each
    return whole
