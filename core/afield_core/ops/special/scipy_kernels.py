"""Ops whose kernels are SciPy's. Only a worker that runs one needs SciPy."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from afield_core.dtypes import DType
from afield_core.op import Family, Gradient, Op, Recorded
from afield_core.ops.rules.inference import spec_of
from afield_core.ops.rules.widening import DOUBLE, SINGLE, Widened
from afield_core.spec import Array, Scalar, Spec


def from_scipy(name: str) -> Callable[..., Any]:
    try:
        special = importlib.import_module("scipy.special")
    except ImportError as error:
        raise ImportError(
            f"af.special.{name} needs SciPy on the worker. Install afield[special] there."
        ) from error
    function: Callable[..., Any] = getattr(special, name)
    return function


def result_dtype(*operands: Any) -> DType:
    """Single precision stays, and all else is computed in double.

    SciPy's own choice for small integers and float16 differs from function to function, and the
    client has no SciPy to ask.
    """
    promoted = np.result_type(*(getattr(operand, "dtype", operand) for operand in operands))
    return promoted if promoted.char in "fFD" else np.dtype(np.float64)


def scipy_op(
    name: str, arity: int, cost: float, gradient: Gradient, *complex_at: int, scipy_name: str = ""
) -> Op:
    """`complex_at` are the positions of the operands that may be complex."""

    def infer(*operands: Spec | Scalar) -> Spec:
        if len(operands) != arity:
            raise TypeError(f"{name} takes {arity} operands, not {len(operands)}")
        specs = [spec_of(operand) for operand in operands]
        for position, spec in enumerate(specs):
            if spec.dtype.kind == "c" and position not in complex_at:
                raise TypeError(f"operand {position + 1} of {name} must be real")
        return Spec(np.broadcast_shapes(*(spec.shape for spec in specs)), result_dtype(*operands))

    def kernel(xp: ModuleType, *operands: Array | Scalar) -> Any:
        dtype = result_dtype(*operands)
        real = np.finfo(dtype).dtype
        arrays = [xp.asarray(x, dtype=dtype if xp.iscomplexobj(x) else real) for x in operands]
        return xp.asarray(from_scipy(scipy_name or name)(*arrays), dtype=dtype)

    def in_double(xp: Any, at: Recorded, g: Any, index: int) -> Any:
        """SciPy works in double within, and the slopes have differences that need it too."""
        assert callable(gradient)
        if g.dtype == SINGLE:
            at, g = Widened(xp, at, op, DOUBLE), xp.astype(g, DOUBLE)
        return gradient(xp, at, g, index)

    rule = in_double if callable(gradient) else gradient
    op = Op(f"special.{name}", infer, kernel, family=Family.ELEMENTWISE, gradient=rule, cost=cost)
    return op
