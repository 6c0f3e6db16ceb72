"""Lets `v[key] += x` be one update.

Python runs it as a read, an operator and a write, between which another client could come. So the
read gives a stand-in, and the write gets the operator and its operand.
"""

import dis
from collections.abc import Callable, Hashable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from afield._dispatch import planning
from afield_core.ops.variables import OPERATORS

# As Python 3.11, 3.12 and 3.14 compile them. Any other read gives a tensor.
_READS = {("COPY", 2, "BINARY_SUBSCR"), ("COPY", 3, "BINARY_SLICE"), ("COPY", 2, "BINARY_OP")}
# By bytecode.
_known_offsets: dict[Hashable, set[int]] = {}


class Augmentation(NamedTuple):
    """The operator and the right side of `v[key] += x`, on their way to `__setitem__`."""

    mode: str
    operand: Any


class Target:
    """Stands for `v[key]` on the left of an augmented assignment, where no program can see it."""


def _operator(mode: str) -> Callable[[Target, Any], Augmentation]:
    return lambda target, operand: Augmentation(mode, operand)


for _mode, _each in OPERATORS.items():
    setattr(Target, f"__i{_each.name}__", _operator(_mode))


def reads_a_target(frame: FrameType) -> bool:
    """Whether the frame's current instruction is the read of an augmented assignment."""
    code = frame.f_code
    if (offsets := _known_offsets.get(code.co_code)) is None:
        offsets = _target_offsets(code)
        planning.remember(_known_offsets, code.co_code, offsets)
    return frame.f_lasti in offsets


def _target_offsets(code: CodeType) -> set[int]:
    """Only there are the object and the key copied first, for the write that follows."""
    steps = list(dis.get_instructions(code))
    offsets: set[int] = set()
    for first, second, read, following in zip(steps, steps[1:], steps[2:], steps[3:], strict=False):
        copies = (first.opname, first.arg) == (second.opname, second.arg)
        if copies and (second.opname, second.arg, read.opname) in _READS:
            # A frame may point at any of the instruction's inline caches.
            offsets.update(range(read.offset, following.offset))
    return offsets
