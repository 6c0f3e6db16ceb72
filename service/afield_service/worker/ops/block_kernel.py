"""An elementwise op as a call that writes into a block which it is given."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from afield_core import ops
from afield_core.op import Effect, Op
from afield_core.spec import Array

# For real numbers these have one right answer, whichever of its loops NumPy picks. All are cheap.
_EXACT = frozenset(
    """
    abs add astype bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift
    bitwise_xor ceil copy copysign divide equal floor greater greater_equal isfinite isinf
    isnan less less_equal logical_and logical_not logical_or logical_xor maximum minimum multiply
    negative nn.relu not_equal positive reciprocal setitem sign signbit sqrt square subtract trunc
    where
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True, eq=False)
class BlockKernel:
    """What a fused chain needs of an op. Definitions that differ only in line or size share one."""

    # The op's, and for `+=` that of `+`. A plugin's op has none.
    name: str
    is_write: bool
    # Makes a new array. It is never called for a write.
    fresh: Callable[..., Any]
    # Takes the array to write to as one more operand.
    into: Callable[..., Any]

    @property
    def is_steady(self) -> bool:
        """Whether it takes about as long for any values, which a remainder or a sine does not."""
        return self.name in _EXACT

    def is_exact(self, dtypes: Sequence[np.dtype[Any]]) -> bool:
        """Whether its bits are the same for any strides, given its operands' dtypes."""
        return self.name in _EXACT and all(dtype.kind != "c" for dtype in dtypes)

    def may_raise(self, result: np.dtype[Any]) -> bool:
        """Whether some values make it fail, as a negative power of an integer does."""
        if self.name == "pow":
            return result.kind in "iu"
        return not self.name or self.name.startswith("special.")


def _assign(target: Array, value: Array, out: Array) -> None:
    out[...] = value


def _convert(x: Array, out: Array) -> None:
    out[...] = x


# `target[...] = value`, in the form of `target += value`.
ASSIGNMENT = BlockKernel("setitem", True, _assign, _assign)


@functools.cache
def _of_ufunc(ufunc: np.ufunc, name: str, *, is_write: bool) -> BlockKernel:
    return BlockKernel(name, is_write, ufunc, ufunc)


def block_kernel(op: Op, kernel: Callable[..., Any], *, is_binary: bool) -> BlockKernel:
    """For an elementwise op, given the kernel that has its attributes bound."""
    plain, is_write = op.out_of_place or op, op.effect is not Effect.FRESH
    name = plain.name if ops.is_built_in(op) else ""
    if isinstance(kernel, np.ufunc):
        return _of_ufunc(kernel, name, is_write=False)
    if is_write and name and plain.ufunc and is_binary:
        return _of_ufunc(getattr(np, plain.ufunc), name, is_write=True)
    if is_write:
        return BlockKernel(name, True, kernel, lambda *arrays: kernel(*arrays[:-1]))
    if name in ("astype", "copy"):
        return BlockKernel(name, False, kernel, _convert)
    return BlockKernel(
        name, False, kernel, lambda *arrays: np.copyto(arrays[-1], kernel(*arrays[:-1]))
    )
