"""Makes ops that infer their dtypes and errors by running the kernel on tiny operands."""

from collections.abc import Callable
from typing import Any

import numpy as np

from afield_core.op import Inferred, Op
from afield_core.ops.rules.inference import probe, spec_of
from afield_core.spec import Scalar, Shape, Spec


def probed_op(
    name: str,
    kernel: Callable[..., Any],
    shapes: Callable[..., Shape | list[Shape]],
    cost: float | Callable[..., float],
    **fields: Any,
) -> Op:
    """`shapes` and `cost` see only specs. `shapes` makes the checks that miniatures cannot."""

    def infer(*operands: Spec | Scalar, **attributes: Any) -> Inferred:
        tried = probe(kernel, *operands, **attributes)
        found = shapes(*map(spec_of, operands), **attributes)
        if isinstance(found, list):
            return [Spec(shape, part.dtype) for shape, part in zip(found, tried, strict=True)]
        return Spec(found, np.asarray(tried).dtype)

    def total_ns(*operands: Spec | Scalar, **attributes: Any) -> float:
        assert callable(cost)
        return cost(*map(spec_of, operands), **attributes)

    estimate = total_ns if callable(cost) else cost
    return Op(name, infer, kernel, cost=estimate, **fields)
