"""Runs a user's functions and keeps their resources, inside a helper process."""

from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from afield_core import user_code
from afield_core.dtypes import DType, canonical
from afield_core.errors import ResourceLostError
from afield_core.failure import random_id
from afield_core.masks import unmasked
from afield_core.spec import Array, Shape
from afield_proto.encoding.returned import split
from afield_service.worker.processes import own_modules, unpickling

_REMEMBERED = 256


class _Resource(NamedTuple):
    """An object that `af.resource` has made."""

    # Tells this one from any other of its name.
    instance: int
    # Of the factory that made it.
    fingerprint: str
    value: Any


_resources: dict[str, _Resource] = {}
# By instance: what became of it.
_fates: OrderedDict[int, str] = OrderedDict()


def _resource(name: str, instance: int) -> Any:
    if name in _resources and _resources[name].instance == instance:
        return _resources[name].value
    fate = _fates.get(
        instance, "is gone: it was deleted, or lost when the process that held it was killed"
    )
    raise ResourceLostError(f"the resource {name!r} {fate}. Call af.resource to create it again.")


def _drop(name: str, fate: str) -> None:
    dropped = _resources.pop(name)
    own_modules.unbind(dropped.value)
    _fates[dropped.instance] = fate
    if len(_fates) > _REMEMBERED:
        _fates.popitem(last=False)


def call(
    *operands: Array, program: int, declared: tuple[tuple[Shape, DType], ...] | None
) -> list[Array]:
    returned = unpickling.run(operands, program, _resource)
    if declared is None:
        if returned is None:
            return [np.asarray(user_code.RETURNED_NONE)]
        outline, arrays = split(returned)
        if outline is not None:
            return [np.asarray(user_code.RETURNED_OUTLINE - len(arrays)), outline, *arrays]
        count = len(arrays) if isinstance(returned, tuple) else user_code.RETURNED_ONE
        return [np.asarray(count), *arrays]
    is_several = isinstance(returned, tuple) or (isinstance(returned, list) and len(declared) != 1)
    parts = returned if is_several else [] if returned is None else [returned]
    if len(parts) != len(declared):
        raise ValueError(f"the function returned {len(parts)} result(s), not {len(declared)}")
    return [_as_declared(part, *spec) for part, spec in zip(parts, declared, strict=True)]


def _as_array(value: Any) -> Array:
    array = np.asarray(unmasked(value))
    if array.dtype.kind not in "biufc":
        raise TypeError(
            "a py_function with a declared shape and dtype returns arrays or numbers, "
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


def create_resource(
    *operands: Array, program: int, name: str, fingerprint: str, replace: bool
) -> list[Array]:
    found = _resources.get(name)
    if found is None or found.fingerprint != fingerprint:
        if found and not replace:
            raise ValueError(
                f"the resource {name!r} was made by another factory, or before a change to this "
                "one or to what it refers to. Pass replace=True to make it anew, for every client "
                "that shares it, or use another name."
            )
        # The old one stays if the factory fails.
        value = unpickling.run(operands, program, _resource)
        if found:
            _drop(name, "was replaced")
        _resources[name] = _Resource(random_id(), fingerprint, value)
    return [np.asarray(_resources[name].instance)]


def delete_resource(*, program: int, name: str, instance: int) -> list[Array]:
    """Gives the number of resources left."""
    if name in _resources and _resources[name].instance == instance:
        _drop(name, "was deleted")
        unpickling.collect()
    return [np.asarray(len(_resources))]
