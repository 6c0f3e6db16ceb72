"""For each op of the main namespace, a maker of random operands and attributes."""

import numpy as np

from afield._dispatch import subscripts
from afield_core.op import Op
from afield_core.ops import elementwise
from differential import draws
from differential.draws import array, chance, integer, pick


def operands(count, **makers):
    """Operands that mostly broadcast, and attributes drawn for the first of them."""

    def make(rng):
        x = array(rng)
        others = [draws.operand(rng, x.shape) for _ in range(count - 1)]
        return (x, *others), {name: maker(rng, x) for name, maker in makers.items()}

    return make


def flag(rng, x):
    return chance(rng, 0.5)


def small(rng, x):
    return integer(rng, -2, 3)


def by_rank(draw):
    return lambda rng, x: draw(rng, x.ndim)


def any_dtype(rng, x):
    return draws.dtype(rng)


def optional_dtype(rng, x):
    return draws.optional_dtype(rng)


def order(rng, x):
    return pick(rng, "CFAK")


def new_shape(rng, x):
    return draws.reshaping(rng, x.shape)


def arange(rng):
    start, stop, step = (pick(rng, [0, 1, -4, 7, 0.1, -2.5, 0.3, 200]) for _ in range(3))
    return (), {"start": start, "stop": stop, "step": step, "dtype": draws.optional_dtype(rng)}


def full(rng):
    shape = draws.shape(rng)
    return (draws.operand(rng, shape),), {"shape": shape, "dtype": draws.optional_dtype(rng)}


def clip(rng):
    sides = pick(rng, [(), ("min",), ("max",), ("min", "max")])
    return operands(1 + len(sides))(rng)[0], {"sides": sides}


def broadcast_to(rng):
    shape = draws.shape(rng)
    return (array(rng, draws.broadcastable(rng, shape)),), {"shape": shape}


def joining(rng):
    shape = draws.shape(rng)
    axis = draws.axis(rng, len(shape))
    shapes = [list(shape) for _ in range(integer(rng, 1, 3))]
    if shape and chance(rng, 0.5):
        shapes[0][axis % len(shape) if chance(rng, 0.8) else 0] += 1
    return tuple(array(rng, tuple(each)) for each in shapes), {"axis": axis}


def concat(rng):
    parts, attributes = joining(rng)
    return parts, {"axis": None} if chance(rng, 0.2) else attributes


def along(rng):
    """An array, an axis or None, and the length that positions along it must stay within."""
    x = array(rng)
    axis = draws.optional_axis(rng, x.ndim)
    return x, axis, x.shape[axis % x.ndim] if axis is not None and x.ndim else x.size


def take(rng):
    x, axis, length = along(rng)
    return (x, np.asarray(draws.positions(rng, length, draws.shape(rng)))), {"axis": axis}


def take_along_axis(rng):
    x, axis, length = along(rng)
    shape = (3,) if axis is None else draws.broadcastable(rng, x.shape)
    return (x, np.asarray(draws.positions(rng, length, shape))), {"axis": axis}


def repeat_each(rng):
    x, axis, length = along(rng)
    counts = array(rng, pick(rng, [(length,), (length,), (1,), (), (7,)]), "uint64")
    return (x, counts), {"axis": axis}


def searchsorted(rng):
    x = array(rng, draws.shape(rng, pick(rng, [1, 1, 1, 1, 2])))
    sorter = (np.argsort(x),) if chance(rng, 0.5) else ()
    side = pick(rng, ["left", "right"])
    return (x, draws.operand(rng, draws.shape(rng)), *sorter), {"side": side}


def subscript(rng, *, is_view):
    while True:
        x = array(rng)
        key = draws.key(rng, x.shape, arrays=not is_view)
        try:
            pattern, indices, views = subscripts.parse(key, x.shape)
        except IndexError:
            continue
        if views == is_view:
            return (x, *indices), {"pattern": pattern}


def setitem(rng):
    (x, *indices), attributes = subscript(rng, is_view=chance(rng, 0.5))
    value = array(rng, draws.shape(rng, integer(rng, 0, 2))) if chance(rng, 0.7) else 1
    return (x, value, *indices), attributes


def _elementwise():
    for op in vars(elementwise).values():
        if isinstance(op, Op):
            ufunc = getattr(np, op.name.removesuffix("_in_place").removeprefix("scalar_"), None)
            if isinstance(ufunc, np.ufunc):
                yield op.name, operands(ufunc.nin)


ONE = operands(1)
AXIS, AXES, AXIS_TUPLE = by_rank(draws.axis), by_rank(draws.axes), by_rank(draws.axis_tuple)
OPTIONAL_AXIS = by_rank(draws.optional_axis)

CASES = {
    **dict(_elementwise()),
    "astype": operands(1, dtype=any_dtype),
    "clip": clip,
    "copy": operands(1, order=order),
    "round": operands(1, decimals=small),
    "where": operands(3),
    "arange": arange,
    "eye": lambda rng: ((), {"shape": draws.shape(rng, 2), "k": 1, "dtype": draws.dtype(rng)}),
    "full": full,
    "full_like": operands(2, dtype=any_dtype),
    "linspace": operands(2, num=small, dtype=optional_dtype, endpoint=flag),
    "zeros": lambda rng: ((), {"shape": draws.shape(rng), "dtype": draws.dtype(rng)}),
    **dict.fromkeys(["tril", "triu"], operands(1, k=small)),
    **dict.fromkeys(
        ["all", "any", "count_nonzero", "max", "min"], operands(1, axis=AXES, keepdims=flag)
    ),
    **dict.fromkeys(["argmax", "argmin"], operands(1, axis=OPTIONAL_AXIS, keepdims=flag)),
    **dict.fromkeys(
        ["mean", "prod", "sum"], operands(1, axis=AXES, keepdims=flag, dtype=optional_dtype)
    ),
    **dict.fromkeys(["std", "var"], operands(1, axis=AXES, keepdims=flag, correction=small)),
    **dict.fromkeys(
        ["cumulative_prod", "cumulative_sum"],
        operands(1, axis=OPTIONAL_AXIS, dtype=optional_dtype, include_initial=flag),
    ),
    "broadcast_to": broadcast_to,
    **dict.fromkeys(["expand_dims", "flip", "squeeze"], operands(1, axis=AXIS_TUPLE)),
    **dict.fromkeys(["imag", "matrix_transpose", "real"], ONE),
    "moveaxis": operands(1, source=AXIS, destination=AXIS),
    "permute_dims": operands(1, axes=by_rank(draws.permutation)),
    "ravel": operands(1, order=order),
    "reshape": operands(1, shape=new_shape),
    "reshape_without_copy": operands(1, shape=new_shape),
    "concat": concat,
    "diff": operands(1, axis=AXIS, n=lambda rng, x: pick(rng, [-1, 1, 1, 2, 4])),
    "repeat": operands(1, repeats=small, axis=OPTIONAL_AXIS),
    "repeat_each": repeat_each,
    "roll": operands(1, shift=lambda rng, x: pick(rng, [(1,), (-7,), (2, 1)]), axis=AXES),
    "stack": joining,
    "tile": operands(1, repetitions=lambda rng, x: draws.shape(rng, integer(rng, 0, 3))),
    "slice": lambda rng: subscript(rng, is_view=True),
    "getitem": lambda rng: subscript(rng, is_view=False),
    "setitem": setitem,
    "take": take,
    "take_along_axis": take_along_axis,
    **dict.fromkeys(["argsort", "sort"], operands(1, axis=AXIS, descending=flag, stable=flag)),
    "isin": operands(2, invert=flag),
    "searchsorted": searchsorted,
    **dict.fromkeys(
        ["nonzero", "unique_all", "unique_counts", "unique_inverse", "unique_values"], ONE
    ),
}
