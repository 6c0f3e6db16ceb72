"""Lets a chain's result take over the memory of an input that is about to be freed.

In `x = x * 0.9 + y` that halves the memory which passes through the cache. As in NumPy, the count
of references tells whether anything else could see it.
"""

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from afield_core.spec import Array, Shape
from afield_service.worker.kernels.fused_program import Program

# An input is worth copying if the chain's shape has room for this many of it.
_ROWS = 32


def take_over(
    program: Program,
    registers: list[Any],
    shape: Shape,
    released: Mapping[int, int],
    arrays: dict[int, Array],
) -> bool:
    """Give results the inputs that they may overwrite. False if there is none.

    `released` has the released tensors' ids by register, and `arrays` is where those are stored.
    """
    heirs = [(result, at) for result, at in program.heirs if at in released]
    for at in program.broadcast if heirs else ():
        # A row of the array, as in `x = x - x[0]`, would stand in the way.
        is_row = registers[at].base is not None and _ROWS * registers[at].size < math.prod(shape)
        if is_row and at in released:
            registers[at] = arrays[released[at]] = registers[at].copy("K")
    has_any = False
    for result, at in heirs:
        if registers[result] is None and _is_unshared(registers, at):
            registers[result], has_any = registers[at], True
    return has_any


def _references(registers: list[Any], at: int) -> tuple[int, int]:
    return sys.getrefcount(registers[at]), sys.getrefcount(registers[at].base)


# What is counted differs between releases of Python. These are for a view that is in two places.
_UNSHARED, _UNSHARED_BASE = _references([np.empty(1)[:]] * 2, 0)


def _is_unshared(registers: list[Any], at: int) -> bool:
    """Whether nothing but its register and its tensor leads to the memory of this input."""
    references, base_references = _references(registers, at)
    array = registers[at]
    if references != _UNSHARED or not (array.flags.c_contiguous and array.flags.writeable):
        return False
    if (base := array.base) is None:
        return bool(array.flags.owndata)
    if base_references != _UNSHARED_BASE or type(base) is not np.ndarray:
        return False
    # That is how the memory account's own arrays look. Another process may map a segment's.
    is_own = isinstance(base.base, memoryview) and type(base.base.obj) is np.ndarray
    return is_own and base.nbytes == array.nbytes
