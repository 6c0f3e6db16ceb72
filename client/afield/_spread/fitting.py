"""Finds the order of a tensor in memory from the strides that the pieces of its views have."""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from afield_core.spec import Shape

# All orders of six axes.
_MOST_ORDERS = 720


class Run(NamedTuple):
    """An axis of a view's piece, which takes `steps` at a time along this axis of the owner."""

    axis: int
    steps: int
    # In elements.
    stride: int
    is_long: bool

    def fits(self, unit: int) -> bool:
        """Whether the owner's piece may have that stride along the axis."""
        if self.is_long or not self.stride:
            return self.stride == unit * self.steps
        # A slice of one element has lost its step, which was some factor of these.
        return self.stride % unit == 0 and self.steps % (self.stride // unit or 1) == 0


class Clue(NamedTuple):
    """What one piece of a view shows of the owner's piece that it lies in."""

    shape: Shape
    runs: tuple[Run, ...]

    @property
    def ranked(self) -> list[int]:
        """The axes whose places it is sure of, from the outermost."""
        units = {run.axis: run.stride / run.steps for run in self.runs if run.is_long}
        return sorted(units, key=lambda axis: (-units[axis], axis))


def best_order(rank: int, clues: Collection[Clue]) -> Shape:
    """The gaps between a view's elements tell where the axes lie that it lacks. C wins a tie."""
    rankings = {tuple(clue.ranked) for clue in clues}

    def misfit(order: Shape) -> tuple[int, int]:
        swapped = sum(each != tuple(n for n in order if n in each) for each in rankings)
        wrong = sum(
            not run.fits(math.prod(clue.shape[n] for n in order[order.index(run.axis) + 1 :]))
            for clue in clues
            for run in clue.runs
        )
        return swapped, wrong

    return min(_orders(rank, rankings), key=misfit)


def _orders(rank: int, rankings: Collection[Shape]) -> Iterator[Shape]:
    axes = tuple(range(rank))
    yield from (axes, axes[::-1])
    for ranking in sorted(rankings):
        ranked = iter(ranking)
        yield tuple(next(ranked) if axis in ranking else axis for axis in axes)
    yield from itertools.islice(itertools.permutations(axes), _MOST_ORDERS)
