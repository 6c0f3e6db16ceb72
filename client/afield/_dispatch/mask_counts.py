"""Remembers how many elements the latest masks select, so that `z[m] + c[m]` waits only once."""

from collections.abc import Mapping, Sequence
from typing import Any

from afield._dispatch.handle import Handle
from afield._dispatch.recording import is_unchanged
from afield_core.op import Op
from afield_core.ops import indexing
from afield_core.spec import Spec

_REMEMBERED = 64

# By the mask's id: its count, and a time before the op that counted it.
_counts: dict[int, tuple[int, int]] = {}


def mask_of(op: Op, operands: Sequence[Any], attributes: Mapping[str, Any]) -> Handle | None:
    """The mask, if the op is `x[mask]` or `x[mask, :]`."""
    if op is indexing.GATHER and len(operands) == 2 and isinstance(operands[1], Handle):
        first, *rest = attributes["pattern"]
        if first == indexing.ARRAY and all(entry in (indexing.WHOLE, ...) for entry in rest):
            return operands[1]
    return None


def selected(x: Handle, mask: Handle) -> Spec | None:
    """The spec of `x[mask]`, if the mask has been counted and cannot have changed since."""
    count, counted_at = _counts.get(mask._id, (0, 0))
    if not (counted_at and is_unchanged(mask, counted_at)):
        return None
    return Spec((count, *x.shape[mask.ndim :]), x.dtype)


def note(mask: Handle, result: Handle) -> None:
    if len(_counts) >= _REMEMBERED:
        _counts.clear()
    _counts[mask._id] = result.shape[0], result._id
