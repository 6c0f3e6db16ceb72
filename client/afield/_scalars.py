"""Which 0-d results stand for NumPy's scalars, and which for its 0-d arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

from afield_core.op import Effect, Op
from afield_core.spec import Scalar, Spec
from afield_proto import programs

# All other ops that compute a result give scalars, as NumPy's ufuncs and reductions do.
_GIVE_ARRAYS = frozenset({
    "broadcast_to", "expand_dims", "full", "full_like", "isin", "pad", "read", "roll",
    "scatter_add", "slice", "tensordot", "tile", "unique", "unique_all", "unique_inverse", "where",
    "zeros",
})  # fmt: skip
# Like views, these give what they were given.
_CONVERT = frozenset({"astype", "copy"})


def marked(
    result: Spec, op: Op, operands: Sequence[Spec | Scalar], attributes: Mapping[str, Any]
) -> Spec:
    """The result's spec, with `is_scalar` as NumPy would have it."""
    if op.name == programs.CALL:
        return result
    is_array = op.name in _GIVE_ARRAYS or op.name.startswith("variable.")
    # A random draw is a scalar only if it was given no size.
    if result.shape or is_array or attributes.get("size") == ():
        is_scalar = False
    elif op.effect is Effect.VIEW or op.name in _CONVERT:
        is_scalar = not isinstance(operands[0], Spec) or operands[0].is_scalar
    else:
        is_scalar = True
    return result._replace(is_scalar=is_scalar)
