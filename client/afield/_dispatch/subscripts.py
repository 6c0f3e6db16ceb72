"""Turns what stands between square brackets into an index pattern and its operands."""

import operator
from typing import Any

import numpy as np

from afield._dispatch.handle import Handle
from afield._dispatch.late_bound import namespace
from afield_core.masks import unmasked
from afield_core.ops.indexing import ARRAY, POSITION, WHOLE, Entry, Pattern, require_mask_fits
from afield_core.spec import Array, Shape

_ONE_POSITION, _ONE_ARRAY = (POSITION,), (ARRAY,)


def parse(key: Any, shape: Shape) -> tuple[Pattern, list[Any], bool]:
    """The pattern, its operands, and whether NumPy would give a view rather than a copy.

    Whatever is on the client is checked against the bounds here, so that it raises at the call.
    """
    if type(key) is int and shape and -shape[0] <= key < shape[0]:
        return _ONE_POSITION, [key], len(shape) > 1
    if issubclass(type(key), Handle) and 0 < key.ndim <= len(shape) and key.dtype.kind in "biu":
        return _ONE_ARRAY, [key], False
    parts = [_classified(part) for part in (key if isinstance(key, tuple) else (key,))]
    spare = len(shape) - sum(map(_axes_indexed, parts))
    if spare < 0:
        raise IndexError(f"too many indices: {len(shape) - spare} for a tensor of shape {shape}")
    pattern: list[Entry] = []
    operands: list[Any] = []
    axis = 0
    copies = False
    for part in parts:
        if type(part) is slice:
            start, stop, step = part.indices(shape[axis])
            length = len(range(start, stop, step))
            if length == shape[axis] and step == 1:
                pattern.append(WHOLE)
            else:
                pattern.append((length, step if length > 1 else 1))
                operands.append(start if length else 0)
        elif type(part) is int:
            _require_within(part, axis, shape[axis])
            pattern.append(POSITION)
            operands.append(part)
        elif part is None or type(part) is bool:
            copies |= part is not None
            pattern.append(part)
        elif part is Ellipsis:
            if Ellipsis in pattern:
                raise IndexError("an index can hold only one ellipsis")
            pattern.append(part)
            axis += spare
        elif isinstance(part, Handle) and part._placed.is_scalar and part.dtype.kind != "b":
            # Such as the result of argmax. With a 0-d array, NumPy copies.
            pattern.append(POSITION)
            operands.append(part)
        else:
            arrays = [part] if isinstance(part, Handle) else _checked(part, axis, shape, parts)
            pattern += [ARRAY] * len(arrays)
            operands += arrays
            copies = True
        axis += _axes_indexed(part)
    is_element = pattern.count(POSITION) == len(pattern) == len(shape)
    return tuple(pattern), operands, not (copies or is_element)


def require_all_within(indices: Array, axis: int, length: int) -> None:
    if indices.size:
        _require_within(int(indices.min()), axis, length)
        _require_within(int(indices.max()), axis, length)


def _require_within(index: int, axis: int, length: int) -> None:
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {length}")


def _classified(part: Any) -> Any:
    """A slice, an int, None, Ellipsis, a bool, or an array or tensor of integers or bools."""
    if type(part) in (slice, int, bool) or part is None or part is Ellipsis:
        return part
    if isinstance(part, Handle | np.ndarray):
        array = unmasked(part)
    elif isinstance(part, np.bool):
        return bool(part)
    elif hasattr(part, "__index__"):
        return operator.index(part)
    elif holds_tensors(part):
        array = namespace.asarray(part)
    else:
        array = np.asarray(unmasked(part))
        array = array if array.size else array.astype(np.intp)
    if array.dtype.kind not in "biu":
        raise IndexError(
            "an index is made of integers, slices, an ellipsis, None, and arrays of integers or "
            f"bools, not of {array.dtype if array.ndim else type(part).__name__}"
        )
    if isinstance(array, np.ndarray) and array.dtype.kind == "b" and array.ndim == 0:
        return bool(array)
    return array


def holds_tensors(nested: Any) -> bool:
    if not isinstance(nested, list | tuple):
        return isinstance(nested, Handle)
    # One pass over the types keeps a long list of plain numbers cheap.
    containers = any(issubclass(kind, list | tuple | Handle) for kind in set(map(type, nested)))
    return containers and any(map(holds_tensors, nested))


def _axes_indexed(part: Any) -> int:
    if type(part) is slice or type(part) is int:
        return 1
    if part is None or part is Ellipsis or type(part) is bool:
        return 0
    return int(part.ndim) if part.dtype.kind == "b" else 1


def _checked(array: Array, axis: int, shape: Shape, parts: list[Any]) -> list[Array]:
    """Index arrays for a NumPy array. A mask becomes positions: its result then needs no wait."""
    if array.dtype.kind == "b":
        require_mask_fits(array.shape, shape[axis : axis + array.ndim])
        return list(array.nonzero())
    # NumPy looks at no index of an array that is broadcast against an empty one.
    if not array.ndim or not any(map(_picks_nothing, parts)):
        require_all_within(array, axis, shape[axis])
    return [array]


def _picks_nothing(part: Any) -> bool:
    if isinstance(part, np.ndarray) and part.dtype.kind == "b":
        return not part.any()
    return part is False or getattr(part, "size", 1) == 0
