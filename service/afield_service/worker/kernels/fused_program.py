"""Works out the calls for a chain of elementwise ops, and remembers them for a loop's next turn."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from afield_core import blocks
from afield_core.dtypes import DType
from afield_core.spec import Array, Shape
from afield_service.worker.ops.block_kernel import ASSIGNMENT, BlockKernel

_REMEMBERED = 512
# The most that a chain takes of its estimate. That is generous for plain arithmetic, but other ops
# cost several times as much for complex numbers, and so does any op that reads across the grain.
# NumPy computes float16 in software.
_PLAIN_SHARE, _ROUGH_SHARE, _FLOAT16_SHARE = 0.5, 5, 50


# One op on numbered registers: its kernel, the register that it fills or updates, and its operands.
Step: TypeAlias = tuple[BlockKernel, int, tuple[int, ...]]
# A function, and what picks its arguments from the registers.
Call: TypeAlias = tuple[Callable[..., Any], Callable[[list[Any]], Any]]


class Program:
    """A chain's steps as calls on registers, each of which holds a scalar or a block of an array.

    It depends on the inputs' dtypes and strides, and not on their lengths. Threads only read it,
    but for `halves`, which two of them may each work out.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        values: Sequence[Any],
        shape: Shape,
        kept: Sequence[int],
        is_direct: bool = False,
    ) -> None:
        """`values` has each register's input, or None for one that a step fills.

        With `is_direct`, a value that is assigned may be computed in its target.
        """
        samples = _trial(steps, values)
        named = {at for _, result, operands in steps for at in (result, *operands)}
        used = [at for at in sorted(named) if np.ndim(samples[at])]
        self.results = [(at, samples[at].dtype, _order_of(samples[at])) for at in kept]
        # The order of the axes in which blocks are cut.
        self.order = _order_of(samples[steps[-1][1]])
        self.itemsize = max(samples[at].itemsize for at in used)
        # The registers of arrays that are cut into blocks, with the full shape and without.
        inputs = [at for at in used if values[at] is not None]
        self.whole = [at for at in inputs if values[at].shape == shape] + list(kept)
        self.broadcast = [at for at in inputs if values[at].shape != shape]

        self._may_raise = any(step[0].may_raise(samples[step[1]].dtype) for step in steps)
        # Whether values could slow a step before the last so much that a cancel has to stop it.
        self.may_lag = not all(kernel.is_steady for kernel, _, _ in steps[:-1])
        inexact = [step for step in steps if not _is_exact(step, samples)]
        self.is_exact = not inexact
        orders = [_order_of(samples[at]) for at in inputs if values[at].shape == shape]
        is_plain = self.is_exact and all(order == self.order for order in orders)
        self._share = _PLAIN_SHARE if is_plain else _ROUGH_SHARE
        if any(samples[at].dtype == np.float16 for at in used):
            self._share = _FLOAT16_SHARE
        # Whether it gives the bits that NumPy does for the whole arrays.
        self.is_faithful = not any(_depends_on_blocks(step, values, shape) for step in inexact)

        # Pairs of a result and an input which it could overwrite, since no later step reads that.
        last_read = {at: index for index, step in enumerate(steps) for at in step[2]}
        self.heirs = [
            (result, at)
            for index, (kernel, result, _) in enumerate(steps)
            if result in kept and not (kernel.is_write or _order_of(samples[result]))
            for at in inputs
            if values[at].shape == shape and values[at].dtype == samples[result].dtype
            if last_read[at] < index or (last_read[at] == index and steps[index] not in inexact)
        ]

        # The registers that hold a block of a temporary, each of which serves several in turn.
        self.scratch: dict[int, DType] = {}
        self.calls: list[Call] = []
        places = {at: at for at, x in enumerate(values) if x is not None or at in kept}
        self._add_calls(
            _without_last_copy(steps, samples, kept) if is_direct else steps, places, samples
        )
        self._halves: tuple[Program | None, Program] | None = None

    def is_brief(self, cost_ns: float, step_ns: float) -> bool:
        """Whether it should run to its end within a kernel step, and so need not be stopped."""
        return cost_ns * self._share <= step_ns and not self._may_raise

    def halves(
        self, steps: Sequence[Step], values: Sequence[Any], shape: Shape
    ) -> tuple["Program | None", "Program"]:
        """All steps but the last, which keep what that one needs, and the last by itself."""
        if not self._halves:
            needed = [at for at in steps[-1][2] if values[at] is None]
            kept = sorted({*needed, *(at for at, _, _ in self.results)})
            first = Program(steps[:-1], values, shape, kept) if len(steps) > 1 else None
            made = {
                at: np.broadcast_to(np.empty((), dtype), shape)
                for at, dtype, _ in (first.results if first else ())
            }
            later = [made.get(at, value) for at, value in enumerate(values)]
            self._halves = first, Program(steps[-1:], later, shape, ())
        return self._halves

    def _add_calls(
        self, steps: Sequence[Step], places: dict[int, int], samples: dict[int, Any]
    ) -> None:
        last_use = {at: index for index, step in enumerate(steps) for at in (step[1], *step[2])}
        free: list[int] = []
        for index, step in enumerate(steps):
            kernel, result, operands = step
            done = [places[at] for at in set(operands) if last_use[at] == index]
            done = [at for at in done if at in self.scratch]
            if _is_exact(step, samples):
                # Freed first, so that a result overwrites its operand and the blocks stay in cache.
                free, done = free + done, []
            if result not in places:
                places[result] = self._place_scratch(result, samples[result].dtype, free)
                if last_use[result] == index:
                    done.append(places[result])
            free += done
            arguments = [places[at] for at in (*operands, result)]
            self.calls.append((kernel.into, operator.itemgetter(*arguments)))

    def _place_scratch(self, register: int, dtype: DType, free: list[int]) -> int:
        for earlier in reversed(free):
            if self.scratch[earlier] == dtype:
                free.remove(earlier)
                return earlier
        self.scratch[register] = dtype
        return register


_programs: dict[Hashable, Program] = {}


def program_for(
    steps: Sequence[Step],
    values: Sequence[Any],
    shape: Shape,
    kept: Sequence[int],
    *,
    is_direct: bool = False,
) -> Program:
    """Any thread may ask. Two that miss at once each make a program."""
    # All that the dtypes and memory orders of results may depend on.
    kinds: list[Any] = [
        (x.dtype, x.strides, x.shape == shape or _long_axes(x.shape), x.flags.fnc)
        if isinstance(x, np.ndarray)
        else (x if type(x) is int and x.bit_length() > 63 else type(x))
        for x in values
    ]
    key = (*steps, *kinds, _long_axes(shape), is_direct, *kept)
    program = _programs.get(key)
    if program is None:
        program = Program(steps, values, shape, kept, is_direct)
        if len(_programs) >= _REMEMBERED:
            _programs.clear()
        _programs[key] = program
    return program


def _long_axes(shape: Shape) -> Hashable:
    return tuple([length > 1 for length in shape]) if 1 in shape else (len(shape),)


def _trial(steps: Sequence[Step], values: Sequence[Any]) -> dict[int, Any]:
    """By register. A run on the inputs' corners gives the dtypes and orders that NumPy would."""
    samples = {at: _corner(x) for at, x in enumerate(values) if x is not None}
    for kernel, result, operands in steps:
        if not kernel.is_write:
            samples[result] = np.asarray(kernel.fresh(*[samples[at] for at in operands]))
    return samples


def _corner(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    # Some kernels give Fortran order only for an operand that has no gaps.
    return blocks.corner(value).copy("K") if value.flags.fnc else blocks.corner(value)


def _order_of(sample: Array) -> blocks.Order | None:
    """None for C order."""
    order = blocks.order_of(sample)
    return None if order == sorted(order) else order


def _is_exact(step: Step, samples: dict[int, Any]) -> bool:
    return step[0].is_exact([np.asarray(samples[at]).dtype for at in step[2]])


def _depends_on_blocks(step: Step, values: Sequence[Any], shape: Shape) -> bool:
    """NumPy has other loops for a reversed operand, and for a constant exponent or bound.

    Whether it uses them, or copies the operand into a buffer first, depends on the shape.
    """
    if any(np.ndim(values[at]) and min(values[at].strides) < 0 for at in step[2]):
        return True
    if step[0].name not in ("pow", "clip"):
        return False
    others = [values[at] for at in step[2][1:] if np.ndim(values[at])]
    return any(0 in x.strides or x.shape != shape for x in others)


def _without_last_copy(
    steps: Sequence[Step], samples: dict[int, Any], kept: Sequence[int]
) -> Sequence[Step]:
    """In `u[1:-1] = a + b`, have the sum go straight to its target."""
    if len(steps) < 2 or steps[-1][0] is not ASSIGNMENT:
        return steps
    (kernel, result, operands), (_, _, (target, value)) = steps[-2:]
    is_temporary = result == value and value not in kept and not kernel.is_write
    if (
        is_temporary
        and samples[value].dtype == samples[target].dtype
        and _is_exact(steps[-2], samples)
    ):
        return [*steps[:-2], (kernel, target, operands)]
    return steps
