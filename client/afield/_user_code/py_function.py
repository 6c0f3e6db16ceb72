"""`py_function`, which runs a user's own Python function on a worker."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

from numpy.typing import DTypeLike

from afield._array.tensor import Tensor
from afield._dispatch import apply, apply_many, lost_gradients, placement
from afield._dispatch.arguments import integers
from afield._runtime import ambient_state
from afield._runtime.device import Device, DeviceGroup
from afield._user_code.pickled_call import Part, PickledCall
from afield_core import user_code
from afield_core.dtypes import DType, canonical
from afield_core.errors import TracingError
from afield_core.ops.rules.inference import allocatable
from afield_core.ops.stateful import CALL_PYTHON, UNPACK
from afield_core.spec import Shape
from afield_proto.encoding.returned import join


class PyFunction:
    """A function that `py_function` has wrapped, so that each call runs on a worker."""

    def __init__(self, fn: Callable[..., Any], shape: Any, dtype: Any) -> None:
        if not callable(fn):
            raise TypeError(f"py_function needs a function, not {type(fn).__name__}")
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._is_several, self._declared = _declaration(shape, dtype)
        # What its last call sent, which stays on the worker for the next.
        self._parts: list[Part] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """On a worker, where one such function may call another, it is the plain function."""
        return functools.partial, (self._fn,)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self._call_on, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call((), args, kwargs)

    def _call_on(self, instance: object, /, *args: Any, **kwargs: Any) -> Any:
        return self._call((instance,), args, kwargs)

    def _call(self, bound: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if user_code.is_cancelled:
            # A worker has imported the module that this is in.
            return self._fn(*bound, *args, **kwargs)
        if self._declared is None and ambient_state.current.get().trace:
            raise TracingError(
                "what a py_function returns cannot be read inside af.function, whose Python runs "
                "once. Declare its shape and dtype. For strings, lists or dicts, call it outside."
            )
        call = PickledCall(self._fn, bound, args, kwargs)
        resources = call.resources
        if len({(each.device, each.container) for each in resources}) > 1:
            raise ValueError(
                "one call can use the resources of one container on one device, since each "
                f"container is a process of its own. These differ: {resources}"
            )
        named = resources[0].device if resources else ambient_state.current.get().device
        device = placement.for_op(CALL_PYTHON, call.tensors, named)
        tensors = [_brought(tensor, device) for tensor in call.tensors]
        pickled = call.send(device, self._parts)
        returned: Any = apply(
            CALL_PYTHON,
            *pickled,
            *tensors,
            device=device,
            python=user_code.python_version(),
            container=resources[0].container if resources else None,
            declared=self._declared,
        )
        if self._declared is not None:
            return tuple(returned) if self._is_several else returned[0]
        count = int(returned)
        if count in (0, user_code.RETURNED_NONE):
            return None if count else ()

        def unpack(results: int) -> list[Any]:
            # They are there only for a tape, and must not be gathered again.
            causes = [x[None][:0] if x._is_spread else x for x in tensors]
            unpacked = apply_many(UNPACK, returned, *causes, device=device, results=results)
            return [unpacked] if results == 1 else unpacked

        if count > user_code.RETURNED_OUTLINE:
            return unpack(1)[0] if count == user_code.RETURNED_ONE else tuple(unpack(count))
        outline, *arrays = unpack(1 + user_code.RETURNED_OUTLINE - count)
        value = join(outline.numpy(), arrays)
        # To a tape they would be constants, whatever they were computed from.
        if lost_gradients.open_tapes and _has_floats(value):
            for tensor in call.tensors:
                lost_gradients.check_read(tensor, "a py_function that returns Python floats")
        return value


def _brought(x: Tensor, device: Device) -> Tensor:
    """A spread tensor is left to the op, which counts that as a gather."""
    if x._is_spread:
        return x
    if type(device) is DeviceGroup and x.device is not device:
        device = device._devices[0]
    return x.to_device(device)


def _has_floats(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return any(map(_has_floats, value.items() if type(value) is dict else value))
    return type(value) in (float, complex)


def _declaration(shape: Any, dtype: Any) -> tuple[bool, tuple[tuple[Shape, DType], ...] | None]:
    if shape is None and dtype is None:
        return False, None
    if shape is None or dtype is None:
        raise ValueError("declare both the shape and the dtype of the results, or neither")
    is_sequence = isinstance(shape, list | tuple)
    if isinstance(dtype, list | tuple):
        if not is_sequence or len(shape) != len(dtype):
            raise ValueError(f"{len(dtype)} dtypes need a list of as many shapes, not {shape}")
    elif is_sequence and shape and all(isinstance(each, list | tuple) for each in shape):
        dtype = [dtype] * len(shape)
    else:
        return False, (allocatable(integers(shape), canonical(dtype))[:2],)
    pairs = zip(map(integers, shape), map(canonical, dtype), strict=True)
    return True, tuple(allocatable(*pair)[:2] for pair in pairs)


@overload
def py_function(fn: Callable[..., Any], *, shape: Any = None, dtype: Any = None) -> PyFunction: ...
@overload
def py_function(
    *, shape: Any = None, dtype: Any = None
) -> Callable[[Callable[..., Any]], PyFunction]: ...
def py_function(
    fn: Callable[..., Any] | None = None,
    *,
    shape: Any = None,
    dtype: DTypeLike | Sequence[DTypeLike] | None = None,
) -> Any:
    """Make `fn` run on a worker, where its tensor arguments are read-only NumPy arrays.

    An array or a number that it returns, alone or in a tuple, becomes a tensor. Strings, None,
    lists and dicts come back as plain values, with tensors for the arrays in them. With the
    result's `shape` and `dtype`, or a list of each, a call does not wait. Each call uses the
    function as it is then, with the values and the modules of your own that it refers to.
    """
    if fn is None:
        return functools.partial(py_function, shape=shape, dtype=dtype)
    return PyFunction(fn, shape, dtype)


def is_cancelled() -> bool:
    """Inside a `py_function`, whether to stop. Elsewhere, whether the manager in force has."""
    if user_code.is_cancelled:
        return user_code.is_cancelled()
    scope = ambient_state.current.get().scope
    return scope is not None and scope.reason is not None
