"""Makes an op wait and raise under `numpy.errstate(all="raise")`, as NumPy's own does."""

import contextvars
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from afield._dispatch import planning
from afield._dispatch.handle import Handle
from afield_core.op import Effect, Op
from afield_core.ops import CHECK_FLOAT_ERRORS, is_built_in
from afield_core.ops.float_errors import is_checkable
from afield_proto.limits import MiB


def _numpys_variable() -> contextvars.ContextVar[Any]:
    """NumPy keeps its error state in a context variable: the one that `seterr` sets."""
    context = contextvars.Context()
    context.run(np.seterr, all="raise")
    (variable,) = context
    return variable


# Given None, it gives None until the program sets a state. `np.geterr` takes half an op's time.
error_state = _numpys_variable().get
_latest: tuple[object, tuple[str, ...]] = None, ()


def raised() -> tuple[str, ...]:
    """The kinds of error that are to raise, such as "divide"."""
    global _latest
    state, known = error_state(None), _latest
    if state is not known[0]:
        kinds = tuple(kind for kind, way in np.geterr().items() if way == "raise")
        known = _latest = state, kinds
    return known[1]


def must_check(op: Op) -> bool:
    return bool(raised()) and is_checkable(op) and is_built_in(op)


def issue_checked(
    issue: Callable[..., Any], op: Op, operands: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """`options` are the op's attributes and its device."""
    kinds = raised()
    attributes = {name: value for name, value in options.items() if name != "device"}

    def check() -> Handle:
        cost_ns = planning.infer(op, operands, attributes).definition.cost_ns
        described = {"op": op.name, "options": (*attributes.items(),), "cost_ns": cost_ns}
        checked: Handle = issue(
            CHECK_FLOAT_ERRORS, *operands, device=options["device"], raised=kinds, **described
        )
        return checked

    with np.errstate(all="ignore"):
        if op.effect is Effect.UPDATE:
            # NumPy writes all the same, and then raises.
            verdict, results = check(), issue(op, *operands, **options)
        else:
            results = issue(op, *operands, **options)
            first = results[0] if isinstance(results, list) else results
            if first.nbytes >= MiB:
                # The memory limit counts this result, and not the check's.
                first.wait()
            verdict = check()
    verdict.wait()
    return results
