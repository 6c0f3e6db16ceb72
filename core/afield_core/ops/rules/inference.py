"""The shape and dtype rules that several families of ops share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from afield_core.dtypes import DType, canonical
from afield_core.spec import Scalar, Shape, Spec


def shape_of(operand: Spec | Scalar) -> Shape:
    return operand.shape if isinstance(operand, Spec) else ()


def spec_of(operand: Spec | Scalar) -> Spec:
    """A scalar counts as the 0-d array that NumPy would make of it."""
    return operand if isinstance(operand, Spec) else Spec((), canonical(np.asarray(operand).dtype))


def allocatable(shape: Shape, dtype: DType) -> Spec:
    """The spec of a new array, unless NumPy would refuse its shape."""
    if min(shape, default=0) < 0:
        raise ValueError(f"a shape cannot have a negative length, as {shape} has")
    spec = Spec(shape, canonical(dtype))
    spec.stand_in()  # Raises for too many axes, or more bytes than can be counted.
    return spec


def broadcast(*shapes: Shape) -> Shape:
    lengths = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, length in enumerate(shape, len(lengths) - len(shape)):
            if lengths[axis] == 1:
                lengths[axis] = length
            elif length not in (1, lengths[axis]):
                listed = " and ".join(map(str, shapes))
                raise ValueError(f"shapes {listed} cannot be broadcast together")
    return tuple(lengths)


def require_assignable(value: Shape, target: Shape) -> None:
    """Assignment broadcasts one way only, after dropping the value's spare leading 1s."""
    spare = max(len(value) - len(target), 0)
    wanted = (1,) * spare + target
    if any(have not in (1, want) for have, want in zip(value[::-1], wanted[::-1], strict=False)):
        raise ValueError(f"a value of shape {value} cannot be broadcast into shape {target}")


def require_floating(what: str, x: Spec) -> None:
    if x.dtype.kind != "f":
        raise TypeError(f"{what} needs a real floating tensor, not {x.dtype}. Use astype first.")


def require_writable(target: Spec) -> None:
    if target.readonly:
        raise ValueError("the tensor is a read-only view. Write to a copy of it instead.")


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    lengths = list(shape)
    lengths[axis] = length
    return tuple(lengths)


def probe(kernel: Callable[..., Any], *operands: Spec | Scalar, **attributes: Any) -> Any:
    """What `kernel` gives for miniatures of the operands, or the error that it raises."""
    miniatures = [x.miniature() if isinstance(x, Spec) else x for x in operands]
    with np.errstate(all="ignore"):
        return kernel(np, *miniatures, **attributes)


def probe_dtype(kernel: Callable[..., Any], *operands: Spec | Scalar, **attributes: Any) -> DType:
    """The dtype of what `probe` gives."""
    return canonical(np.asarray(probe(kernel, *operands, **attributes)).dtype)
