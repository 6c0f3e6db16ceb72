"""Seeded random dtypes, shapes, arrays, axes and indices. Some of them are invalid on purpose."""

import numpy as np

from afield_core.dtypes import BY_NAME

DTYPES = list(BY_NAME.values())
SCALARS = [True, 0, 2, -3, 300, 1.5, -0.0, 2j, np.float32(2), np.int8(-1), np.uint64(3), np.True_]


def pick(rng, options):
    return options[rng.integers(len(options))]


def chance(rng, probability):
    return bool(rng.random() < probability)


def integer(rng, low, high):
    """From `low` to `high`, both included."""
    return int(rng.integers(low, high + 1))


def dtype(rng):
    return pick(rng, DTYPES)


def optional_dtype(rng):
    return dtype(rng) if chance(rng, 0.4) else None


def shape(rng, ndim=None):
    ndim = pick(rng, [0, 1, 1, 2, 2, 2, 3, 3, 4]) if ndim is None else ndim
    return tuple(pick(rng, [0, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 5, 6]) for _ in range(ndim))


def broadcastable(rng, target):
    if chance(rng, 0.1):
        return shape(rng)
    tail = target[integer(rng, 0, len(target)) :] if chance(rng, 0.4) else target
    return tuple(1 if chance(rng, 0.2) else length for length in tail)


def array(rng, of_shape=None, of_dtype=None):
    """Small whole numbers, so that arithmetic on them is exact, in C or in Fortran order."""
    of_shape = shape(rng) if of_shape is None else of_shape
    of_dtype = dtype(rng) if of_dtype is None else np.dtype(of_dtype)
    values = rng.integers(0 if of_dtype.kind in "bu" else -4, 5, of_shape)
    if of_dtype.kind == "c":
        values = values + 1j * rng.integers(-2, 3, of_shape)
    if of_dtype.kind == "b":
        values = values % 2
    return np.array(values, of_dtype, order=pick(rng, "CCF"))


def operand(rng, target):
    return pick(rng, SCALARS) if chance(rng, 0.3) else array(rng, broadcastable(rng, target))


def axis(rng, ndim):
    return integer(rng, -ndim, ndim - 1) if ndim and chance(rng, 0.93) else integer(rng, -3, 3)


def optional_axis(rng, ndim):
    return None if chance(rng, 0.3) else axis(rng, ndim)


def axis_tuple(rng, ndim):
    return tuple(axis(rng, ndim) for _ in range(integer(rng, 0, 2)))


def axes(rng, ndim):
    return axis_tuple(rng, ndim) if chance(rng, 0.3) else optional_axis(rng, ndim)


def permutation(rng, ndim):
    return tuple(rng.permutation(ndim + chance(rng, 0.05)).tolist())


def reshaping(rng, old):
    lengths = rng.permutation([*old, 1]).astype(int).tolist()
    if len(lengths) > 1 and chance(rng, 0.7):
        lengths[:2] = [lengths[0] * lengths[1]]
    if chance(rng, 0.4):
        lengths[integer(rng, 0, len(lengths) - 1)] = pick(rng, [-1, -1, -1, 2])
    return tuple(lengths)


def positions(rng, length, of_shape):
    return rng.integers(-length, max(length, 1), of_shape)


def key(rng, indexed, *, arrays):
    """An index for a shape. With `arrays` it may hold integer arrays, masks and bools."""
    parts, lengths = [], list(indexed)
    common = shape(rng, integer(rng, 0, 2))
    while chance(rng, 0.8 if lengths else 0.15):
        kinds = ["slice", "slice", "int", "int", "new", "rest"]
        kind = pick(rng, kinds + ["array", "array", "array", "mask", "mask", "bool"] * arrays)
        if kind == "new":
            parts.append(None)
        elif kind == "bool":
            parts.append(chance(rng, 0.7))
        elif kind == "rest":
            parts.append(...)
            del lengths[: integer(rng, 0, len(lengths))]
        elif kind == "mask":
            count = integer(rng, 1, 2)
            parts.append(array(rng, tuple(lengths[:count]), bool))
            del lengths[:count]
        else:
            length = lengths.pop(0) if lengths else 1
            if kind == "int":
                parts.append(integer(rng, -length, length - chance(rng, 0.9) * bool(length)))
            elif kind == "array":
                parts.append(np.asarray(positions(rng, length, broadcastable(rng, common))))
            else:
                ends = [None if chance(rng, 0.5) else integer(rng, -7, 7) for _ in range(2)]
                parts.append(slice(*ends, pick(rng, [None, None, 1, 2, -1, -2, 3])))
    return parts[0] if len(parts) == 1 and chance(rng, 0.7) else tuple(parts)
