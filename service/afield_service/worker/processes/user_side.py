"""A user's functions and resources, inside the helper process that runs them."""

import io
import pickle
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from afield_core import user_code
from afield_core.dtypes import DType, canonical
from afield_core.errors import ResourceLostError
from afield_core.failure import random_id
from afield_core.masks import unmasked
from afield_core.spec import Array, Shape

_REMEMBERED = 256

_functions: OrderedDict[str, Callable[..., Any]] = OrderedDict()
# By name: a number that tells this instance from any other of that name, and the object.
_resources: dict[str, tuple[int, Any]] = {}
_deleted: OrderedDict[int, None] = OrderedDict()


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: Array, tensors: Sequence[Array] = ()) -> None:
        super().__init__(io.BytesIO(pickled.tobytes()))
        self._tensors = tensors

    def persistent_load(self, reference: int | tuple[str, int]) -> Any:
        return self._tensors[reference] if isinstance(reference, int) else _resource(*reference)


def _resource(name: str, instance: int) -> Any:
    if name in _resources and _resources[name][0] == instance:
        return _resources[name][1]
    fate = "was deleted"
    if instance not in _deleted:
        fate = "is gone: it was deleted, or lost when the process that held it was killed"
    raise ResourceLostError(f"the resource {name!r} {fate}. Call af.resource to create it again.")


def _keep(cache: OrderedDict[Any, Any], key: object, value: object) -> None:
    cache[key] = value
    cache.move_to_end(key)
    if len(cache) > _REMEMBERED:
        cache.popitem(last=False)


def call(
    code: Array,
    arguments: Array,
    *tensors: Array,
    digest: str,
    resources: tuple[tuple[str, int], ...],
    declared: tuple[tuple[Shape, DType], ...] | None,
) -> list[Array]:
    for name, instance in resources:
        _resource(name, instance)
    function = _functions.get(digest) or _Unpickler(code).load()
    _keep(_functions, digest, function)
    # The function may keep its arguments, and the segment that they came in is used again.
    positional, named = _Unpickler(arguments, [np.array(x, order="K") for x in tensors]).load()
    returned = function(*positional, **named)
    if declared is None:
        if returned is None:
            return [np.asarray(user_code.RETURNED_NONE)]
        if not isinstance(returned, tuple):
            return [np.asarray(user_code.RETURNED_ONE), _as_array(returned)]
        return [np.asarray(len(returned)), *map(_as_array, returned)]
    is_several = isinstance(returned, tuple) or (isinstance(returned, list) and len(declared) != 1)
    parts = returned if is_several else [] if returned is None else [returned]
    if len(parts) != len(declared):
        raise ValueError(f"the function returned {len(parts)} result(s), not {len(declared)}")
    return [_as_declared(part, *spec) for part, spec in zip(parts, declared, strict=True)]


def _as_array(value: Any) -> Array:
    array = np.asarray(unmasked(value))
    if array.dtype.kind not in "biufc":
        raise TypeError(
            "a py_function returns arrays or numbers, a tuple of them, or None, "
            f"not {type(value).__name__} ({array.dtype})"
        )
    return array.astype(canonical(array.dtype), copy=False)


def _as_declared(value: Any, shape: Shape, dtype: DType) -> Array:
    array = _as_array(value)
    if array.shape != shape:
        raise ValueError(f"the function returned shape {array.shape}, not the declared {shape}")
    if array.dtype.kind in "iu" and dtype.kind in "iu":
        held = np.iinfo(dtype.name)
        if array.size and not held.min <= int(array.min()) <= int(array.max()) <= held.max:
            raise OverflowError(f"the function returned values outside the declared {dtype}")
    elif not np.can_cast(array.dtype, dtype, "same_kind"):
        raise TypeError(f"the function returned {array.dtype}, not the declared {dtype}")
    return array.astype(dtype, copy=False)


def create_resource(factory: Array, *, name: str) -> list[Array]:
    if name not in _resources:
        _resources[name] = random_id(), _Unpickler(factory).load()()
    return [np.asarray(_resources[name][0])]


def delete_resource(*, name: str, instance: int) -> list[Array]:
    """Gives the number of resources left."""
    if name in _resources and _resources[name][0] == instance:
        del _resources[name]
        _keep(_deleted, instance, None)
        # A function that closes over it would keep it alive.
        _functions.clear()
    return [np.asarray(len(_resources))]
