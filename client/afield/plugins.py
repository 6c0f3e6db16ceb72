"""What a package needs to add ops of its own.

It names an `Op`, or a sequence of them, in the entry point group `afield.ops`, and is installed on
the client and on the workers. No code travels.
"""

from collections.abc import Callable
from typing import Any

from afield import _dispatch
from afield_core import ops
from afield_core.op import DataDependent, Effect, Family, Op
from afield_core.ops.elementwise import elementwise
from afield_core.spec import Spec

__all__ = ["DataDependent", "Effect", "Family", "Op", "Spec", "elementwise", "function_of"]


def function_of(op: Op) -> Callable[..., Any]:
    """A function that issues the op: operands by position, and attributes and `device` by name."""
    ops.from_plugins.add(op)
    ops.loaded_version(op)

    def issue(*operands: Any, **attributes: Any) -> Any:
        return _dispatch.apply(op, *operands, **attributes)

    issue.__name__ = issue.__qualname__ = op.name
    return issue
