"""The op that finds another op's floating-point errors, for `numpy.errstate(all="raise")`.

Kernels run with those errors ignored, often in blocks and on several threads. This runs one again,
whole, and keeps nothing but the error.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from afield_core.op import CONSTANT, Effect, Op
from afield_core.spec import Spec

_NOT_NUMPYS = ("nn.", "random.", "special.", "check_")


def is_checkable(op: Op) -> bool:
    return (
        op.effect in (Effect.FRESH, Effect.UPDATE)
        and bool(op.cost)
        and not (op.is_stateful or op.on_variables or op.name.startswith(_NOT_NUMPYS))
    )


def checking_op(table: Callable[[], Mapping[str, Op]]) -> Op:
    """The op itself, which is given the table that it is a part of."""

    def kernel(xp: Any, *operands: Any, op: str, options: Any, raised: Any, cost_ns: float) -> Any:
        if not is_checkable(checked := table()[op]):
            raise ValueError(f"{op} cannot be checked")
        if checked.effect is Effect.UPDATE:
            operands = np.copy(operands[0]), *operands[1:]
        modes: Any = dict.fromkeys(raised, "raise")
        with np.errstate(all="ignore", **modes):
            checked.kernel(xp, *operands, **dict(options))
        return np.True_

    return Op(
        "check_float_errors",
        lambda *operands, **attributes: Spec((), np.dtype(bool)),
        kernel,
        gradient=CONSTANT,
        cost=lambda *operands, cost_ns, **attributes: float(cost_ns),
        typed_attributes=("options",),
    )
