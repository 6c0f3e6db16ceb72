"""Decides whether a 0-d result behaves as a NumPy scalar or as a 0-d array."""

from collections.abc import Mapping, Sequence
from typing import Any

from afield_core.op import Effect, Op, ZeroD
from afield_core.spec import Scalar, Spec


def with_scalar_flag(
    result: Spec, op: Op, operands: Sequence[Spec | Scalar], attributes: Mapping[str, Any]
) -> Spec:
    """The result's spec, with `is_scalar` as NumPy would have it."""
    if op.zero_d is ZeroD.AS_INFERRED:
        return result
    # A random draw is a scalar only if it was given no size.
    if result.shape or op.zero_d is ZeroD.ARRAY or attributes.get("size") == ():
        is_scalar = False
    elif op.effect is Effect.VIEW or op.zero_d is ZeroD.LIKE_OPERAND:
        is_scalar = not isinstance(operands[0], Spec) or operands[0].is_scalar
    else:
        is_scalar = True
    return result._replace(is_scalar=is_scalar)
