"""What a device's own kernel is told of the op that it runs."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from afield_core import blocks
from afield_core.op import Op
from afield_core.spec import Spec
from afield_service.backends.resident import Resident, layout_of


class Expected:
    """The shapes, dtypes and memory order that NumPy would give for an op on these operands."""

    def __init__(self, op: Op, attributes: Mapping[str, Any], operands: list[Any]) -> None:
        self._op, self._attributes = op, attributes
        self._layouts = [layout_of(x) for x in operands]
        abstract = [Spec(x.shape, x.dtype) if type(x) is Resident else x for x in operands]
        inferred = op.infer(*abstract, **attributes)
        self.cost_ns = op.estimate_ns(abstract, attributes, inferred)
        # There are none for a write, nor where the values decide the shapes.
        several = inferred if isinstance(inferred, list) else []
        self.specs: list[Spec] = [inferred] if isinstance(inferred, Spec) else several

    @functools.cached_property
    def order(self) -> blocks.Order:
        """The memory order of the result, for an op whose attributes name no lengths."""
        corners = [blocks.corner(x) if isinstance(x, np.ndarray) else x for x in self._layouts]
        return blocks.order_of(np.asarray(self._op.kernel(np, *corners, **self._attributes)))


class Call(NamedTuple):
    """One op that `Accelerator.compute` is asked to run."""

    op: Op
    attributes: Mapping[str, Any]
    expected: Expected
    # A long kernel calls it between its steps. It raises once the op is cancelled.
    check: blocks.Check
