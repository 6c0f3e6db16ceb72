"""Ops that are not in the op table, since a worker runs them with more than an array namespace."""

from collections.abc import Callable
from typing import Any

from afield_core.dtypes import BY_NAME
from afield_core.op import Inferred, NotDifferentiable, Op
from afield_core.spec import Spec

NUMBER = Spec((), BY_NAME["int64"])
_NAME_LENGTH = 1000


def hosted_op(name: str, infer: Callable[..., Inferred], gradient: NotDifferentiable) -> Op:
    def kernel(*operands: Any, **attributes: Any) -> Any:
        raise NotImplementedError(f"only a worker can run {name}")

    return Op(
        name,
        infer,
        kernel,
        cost=lambda *operands, **attributes: 1e6,
        outlives=True,
        gradient=gradient,
    )


def require_name(what: str, name: object) -> None:
    """Of a container, or of a resource or a variable that a worker keeps by name."""
    if not (isinstance(name, str) and 0 < len(name) <= _NAME_LENGTH):
        raise ValueError(f"{what} is text of 1 to {_NAME_LENGTH} characters, not {name!r:.80}")
