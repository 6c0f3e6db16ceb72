"""The base class of devices, which is also the NumPy backend's one device."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from afield_core.op import Op
from afield_core.spec import Array


class Device:
    """A place where tensors lie and kernels run: here NumPy arrays, and each op's own kernel."""

    name = "cpu"

    def kernel(self, op: Op, attributes: Mapping[str, Any]) -> Callable[..., Any]:
        """A function of the operands."""
        # Attributes that the op does not take are left to fail in the kernel, as that op's failure.
        with contextlib.suppress(TypeError):
            if op.bind and (bound := op.bind(**attributes)):
                return bound
        return functools.partial(op.kernel, np, **attributes)

    def place(self, array: Array) -> Any:
        """The tensor that has these values, in this memory order."""
        return array

    def use_threads(self, count: int) -> None:
        """The worker's share of the cores has changed. NumPy's own pools are seen to."""


HOST = Device()
