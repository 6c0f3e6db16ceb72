"""Functions that are traced once, and then run on a worker as one instruction."""

from __future__ import annotations

import functools
import operator
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from afield import _ambient, _placement, _plan, _transfer, _trees
from afield._device import Device
from afield._dispatch import calling_site
from afield._program import Program
from afield._tensor import Tensor
from afield._trace import Trace
from afield._variable import Variable
from afield_core.errors import TracingError

_PROGRAMS_KEPT = 64
_WARN_AFTER_TRACES = 5


class RetracingWarning(RuntimeWarning):
    """An `af.function` is traced again on every call."""


class Function:
    """What `function` returns."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise TypeError(f"af.function needs a function, not {type(fn).__name__}")
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        # With each, the arguments that its key names by identity, which must stay alive.
        self._programs: OrderedDict[Hashable, tuple[Program, Any, Device, list[Any]]] = (
            OrderedDict()
        )
        self._traces_in_a_row = 0

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ambient = _ambient.current.get()
        # In a traced call's gradient rule, a program would keep that one call's tensors for good.
        if ambient.trace or ambient.bindings:
            return self._fn(*args, **kwargs)
        leaves, nesting, orders = _trees.flatten_in_order((args, kwargs))
        tensors: dict[int, Tensor] = {}
        key: list[Any] = [nesting, *orders]
        uploaded: list[int] = []
        for place, leaf in enumerate(leaves):
            if type(leaf) is not Tensor:
                if isinstance(leaf, np.ndarray):
                    leaf = leaves[place] = _transfer.upload(leaf, None)
                    uploaded.append(len(tensors))
                elif isinstance(leaf, Tensor) and not isinstance(leaf, Variable):
                    leaf = leaves[place] = leaf._as_operand()
                else:
                    key.append(_static_key(leaf))
                    continue
            # One tensor that is passed twice is one parameter.
            key.append(
                (leaf._kind.spec, list(tensors).index(leaf._id) if leaf._id in tensors else -1)
            )
            tensors[leaf._id] = leaf
        arguments = list(tensors.values())
        device = ambient.device or _placement.of_largest(arguments)
        signature = (device, *key)
        known = self._programs.get(signature)
        if known is None:
            known = self._trace(signature, leaves, nesting, tensors, device)
        else:
            self._traces_in_a_row = 0
        return known[1].unflatten(known[0].call(arguments, uploaded))

    def forget(self, session: object) -> None:
        for signature, known in list(self._programs.items()):
            if known[2]._lane.session is session:
                self._programs.pop(signature, None)

    def _trace(
        self,
        signature: Hashable,
        leaves: list[Any],
        nesting: Any,
        tensors: dict[int, Tensor],
        device: Device,
    ) -> tuple[Program, Any, Device, list[Any]]:
        device._lane.require_usable()
        self._traces_in_a_row += 1
        if self._traces_in_a_row == _WARN_AFTER_TRACES:
            warnings.warn(
                f"{getattr(self, '__name__', self._fn)} was traced on each of its last "
                f"{_WARN_AFTER_TRACES} calls. Each new shape or Python value needs a new trace: "
                "pass numbers that change as tensors, and keep the shapes fixed.",
                RetracingWarning,
                stacklevel=3,
            )
        trace, site = Trace(device), calling_site()
        parameters = {each: trace.new_tensor(x._spec, site) for each, x in tensors.items()}
        given = [parameters[leaf._id] if type(leaf) is Tensor else leaf for leaf in leaves]
        args, kwargs = nesting.unflatten(given)
        with _ambient.changed(trace=trace, tapes=(trace,)):
            returned, result_nesting = _trees.flatten(self._fn(*args, **kwargs))
            left, left_nesting = _trees.flatten((args, kwargs))
            if left_nesting != nesting or any(map(operator.is_not, left, given)):
                raise TracingError(
                    f"{getattr(self, '__name__', self._fn)} changes a list or a dict among its "
                    "arguments, and the caller of an af.function would not see that. Return the "
                    "new values, or keep them in variables."
                )
            for leaf in returned:
                if isinstance(leaf, Tensor) and not isinstance(leaf, Variable):
                    leaf._as_operand()
            program = Program(trace, list(parameters.values()), returned)
        known = program, result_nesting, device, [x for x in leaves if type(x) is not Tensor]
        self._programs[signature] = known
        while len(self._programs) > _PROGRAMS_KEPT:
            self._programs.popitem(last=False)
        device._lane.session.functions.add(self)
        return known


def _static_key(leaf: Any) -> object:
    if isinstance(leaf, Variable):
        return Variable, id(leaf)
    if isinstance(leaf, float | complex | np.generic):
        return _plan.attribute_key(leaf)
    try:
        hash(leaf)
    except TypeError:
        raise TypeError(
            f"an af.function is traced for each value of an argument that is not a tensor, and a "
            f"{type(leaf).__name__} cannot be hashed. Pass its tensors in a list or a dict."
        ) from None
    return type(leaf), leaf


def function(fn: Callable[..., Any]) -> Function:
    """Trace `fn` once for each signature, and run it on one worker as a single instruction.

    The signature is the shapes and dtypes of the tensors among the arguments, and the values of
    the rest. Python's own side effects happen only while tracing. Assignments to variables take
    effect together at the end of a call, or not at all.
    """
    return Function(fn)
