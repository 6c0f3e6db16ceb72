"""`custom_gradient` and `register_gradient`, with which users supply gradient rules."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from afield._array import trees
from afield._array.stop_gradient import stop_gradient
from afield._autodiff.graph import Node, registered_rules
from afield._dispatch import lost_gradients
from afield._dispatch.call_site import calling_site
from afield._dispatch.handle import Handle
from afield._dispatch.recording import WRITES, Event, pseudo_op, tell_tapes
from afield._runtime import ambient_state
from afield._runtime.waiting import next_id
from afield_core import ops
from afield_core.errors import GradientError
from afield_core.op import CONSTANT, GradientRule, Op


def register_gradient(op: Op | str, rule: GradientRule | None = None) -> Any:
    """Give an op, or the op of that name, a rule in place of its own. It is a decorator too.

    `rule(xp, at, gradient, index)` returns the gradient for operand `index`, given that of the
    result. `at.operand(i)`, `at.result()` and `at.attributes` are the op's.
    """
    found = ops.find(op) if isinstance(op, str) else op
    if not isinstance(found, Op):
        raise ValueError(f"there is no op {op!r}. For a function, use af.custom_gradient.")
    if rule is None:
        return functools.partial(register_gradient, found)
    registered_rules[found] = rule
    return rule


class _CapturedTensors:
    """Notes the tensors that a function uses without being given them."""

    def __init__(self) -> None:
        self._started = next_id()
        self.used: dict[int, Handle] = {}
        self._touched: set[int] = set()
        # What it writes to outside itself, such as a generator's state, is meant to move on.
        self._state: set[int] = set()

    def record(self, event: Event) -> None:
        self._touched.update(
            x._id for x in (*event.operands, *event.results) if isinstance(x, Handle)
        )
        if event.op.effect in WRITES and event.operands[0]._id < self._started:
            self._state.add(event.operands[0]._id)
        if event.op.gradient is not CONSTANT:
            self.note(event.operands)

    def note(self, operands: Sequence[Any]) -> None:
        for operand in operands:
            if isinstance(operand, Handle) and operand._id < self._started:
                self.used[operand._id] = operand

    def saved(self) -> set[int]:
        """The ids of the tensors whose values its gradient function may rely on."""
        return self._touched - self._state


class _SavedCheck:
    """Refuses a gradient function's use of a tensor that has been overwritten since the call."""

    def __init__(self, at: Node, saved: set[int]) -> None:
        bindings = at.event.bindings or {}
        self._at, self._started = at, next_id()
        self._saved = {bindings[each]._id if each in bindings else each for each in saved}

    def record(self, event: Event) -> None:
        for x in event.operands:
            is_saved = isinstance(x, Handle) and x._id in self._saved
            if is_saved and x._storage and x._storage.written_at < self._started:
                self._at.unchanged(x, self._at.event.when)


def custom_gradient(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function whose gradient is its own.

    `fn(*args)` returns its result and a function. That takes the result's gradient, or one for
    each of several results, and returns a gradient or None for each tensor among `args`.
    """
    name = getattr(fn, "__name__", "a custom gradient")

    @functools.wraps(fn)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        leaves, nesting = trees.flatten(args)
        leaves = [x._as_operand() if isinstance(x, Handle) else x for x in leaves]
        # The tapes record `fn` too, for higher derivatives through what its rule closes over.
        tapes, captured = ambient_state.current.get().tapes, _CapturedTensors()
        with (
            ambient_state.changed(tapes=(*tapes, captured) if tapes else ()),
            lost_gradients.allowing_reads(captured.note),
        ):
            returned = fn(*nesting.unflatten(leaves), **kwargs)
        if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
            raise TypeError(f"{name} must return a pair: its result, and its gradient function")
        if not tapes:
            return returned[0]
        given, result_nesting = trees.flatten(returned[0])
        captured.note(given)
        results = [stop_gradient(each) for each in given]
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Handle)]
        arguments = [leaves[place] for place in places]
        others = [x for x in captured.used.values() if not any(x is each for each in arguments)]
        rule = functools.partial(_call_rule, returned[1], captured.saved(), places, len(leaves))
        tell_tapes(pseudo_op(name, rule), arguments + others, {}, results, calling_site())
        return result_nesting.unflatten(results)

    return wrapped


def _call_rule(
    gradient_fn: Callable[..., Any],
    saved: set[int],
    places: list[int],
    leaf_count: int,
    xp: Any,
    at: Node,
    gradient: Any,
    index: int,
) -> Any:
    where = f"{at.event.op.name} at {at.event.site}"
    if index >= len(places):
        raise GradientError(
            f"{where} uses a watched tensor or a variable that is not among its positional "
            "arguments, so its custom gradient leaves that out. Pass it as one."
        )
    if at.memo is None:
        for each in range(len(places)):
            at.operand(each)
        # Copies, since it may write to them and other operands may have the same ones.
        upstream = [
            xp.zeros_like(at.event.results[place]) if each is None else each.copy("K")
            for place, each in enumerate(gradient if isinstance(gradient, list) else [gradient])
        ]
        with ambient_state.changed(
            tapes=(*ambient_state.current.get().tapes, _SavedCheck(at, saved))
        ):
            returned = trees.flatten(gradient_fn(*upstream), keeps_none=True)[0]
        # It may answer for the arguments that are not tensors as well.
        if len(returned) == leaf_count:
            returned = [returned[place] for place in places]
        if len(returned) != len(places):
            raise GradientError(
                f"the gradient function of {where} gave {len(returned)} gradient(s) for "
                f"{len(places)} tensor(s)"
            )
        # Now, while a traced function's tensors stand for this call's.
        at.memo = [x._as_operand() if isinstance(x, Handle) else x for x in returned]
    given, due = np.shape(at.memo[index]), at.shape(index)
    # One may be a broadcast of the other, but a column for a row would be summed as a matrix.
    pairs = list(zip(given[::-1], due[::-1], strict=False))
    is_wider = len(given) >= len(due) and all(b in (1, a) for a, b in pairs)
    is_narrower = len(given) <= len(due) and all(a in (1, b) for a, b in pairs)
    if not (is_wider or is_narrower):
        raise GradientError(
            f"the gradient function of {where} gave shape {given} for a tensor of shape {due}"
        )
    return at.memo[index]
