"""The op that finds another op's floating-point errors, for `numpy.errstate(all="raise")`.

Kernels run with those errors ignored, often in blocks and on several threads. This runs one again,
whole, and keeps nothing but the error.
"""

from typing import Any

import numpy as np

from afield_core import ops
from afield_core.op import CONSTANT, Effect, Op
from afield_core.spec import Spec

_NOT_NUMPYS = ("nn.", "random.", "special.", "check_")


def is_checkable(op: Op) -> bool:
    return (
        op.effect in (Effect.FRESH, Effect.UPDATE)
        and bool(op.cost)
        and not (op.is_stateful or op.on_variables or op.name.startswith(_NOT_NUMPYS))
        and ops.is_built_in(op)
    )


def _check(xp: Any, *operands: Any, op: str, options: Any, raised: Any, cost_ns: float) -> Any:
    checked = ops.table()[op]
    if not is_checkable(checked):
        raise ValueError(f"{op} cannot be checked")
    if checked.effect is Effect.UPDATE:
        operands = np.copy(operands[0]), *operands[1:]
    with np.errstate(all="ignore", **dict.fromkeys(raised, "raise")):  # type: ignore[arg-type]
        checked.kernel(xp, *operands, **dict(options))
    return np.True_


CHECK = Op(
    "check_float_errors",
    lambda *operands, **attributes: Spec((), np.dtype(bool)),
    _check,
    gradient=CONSTANT,
    cost=lambda *operands, cost_ns, **attributes: float(cost_ns),
    typed_attributes=("options",),
)
