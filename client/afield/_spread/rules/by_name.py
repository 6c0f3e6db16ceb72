"""NumPy's own reductions and scans, which serve keywords such as `where=`, and ufuncs' methods."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from afield import _standard as xp
from afield._array.tensor import Tensor
from afield._numpy import on_worker
from afield._spread import moving
from afield._spread.call import Call, Rule
from afield._spread.rules.reducing import in_turn
from afield._spread.tensor import axis_of
from afield._spread.writing import broadcast_axis
from afield_core.ops.by_name import decoded_call

# What combines the pieces' results, if not the function itself.
_SECOND = {"nansum": "sum", "nanprod": "prod"}
_PRODUCTS = ("multiply", "nanprod", "prod")
# For these, the grouping does not matter, and for the first ones no more does a repeated `initial`.
_IDEMPOTENT = ("max", "min", "nanmax", "nanmin", "maximum", "minimum", "fmax", "fmin")
_ASSOCIATIVE = frozenset(
    """all any nanprod nansum prod sum add bitwise_and bitwise_or bitwise_xor gcd hypot lcm
    logaddexp logaddexp2 logical_and logical_or logical_xor multiply""".split()  # noqa: SIM905
).union(_IDEMPOTENT)


def _decoded(call: Call) -> tuple[list[str], Any, dict[str, Any]]:
    """The function's name with that of any ufunc, its array, and its keywords."""
    (*ufunc, x), options = decoded_call(call.operands, **call.attributes)
    names = [call.op.name.removeprefix("numpy."), *ufunc]
    return names, x, {"axis": 0 if ufunc else None} | options


def _reduce(call: Call) -> Any:
    names, x, options = _decoded(call)
    if "out" in options or axis_of(x) is None or not call.specs:
        return NotImplemented
    axis = options["axis"]
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if (own := x._placed.axis) not in axes:
        return NotImplemented
    options |= {"axis": tuple(axes), "keepdims": True}
    if names[0].endswith(("mean", "std", "var")):
        return _moment(names[0], x, **options).reshape(call.spec.shape)
    if names[-1] not in _ASSOCIATIVE or not moving.is_little(
        call.spec.nbytes, x.nbytes, call.group
    ):
        return NotImplemented
    where, cuts = options.pop("where", True), x._placed.cuts
    where = np.asarray(where) if isinstance(where, list | tuple) else where
    if names[-1] in _PRODUCTS and call.spec.dtype.kind in "fc":
        return _product(names[0], x, where, axes, options.get("initial"), call)
    masks = moving.parts(where, broadcast_axis(where, x.ndim, own), cuts)
    each = {k: v for k, v in options.items() if k != "initial" or names[-1] in _IDEMPOTENT}
    partials = [
        on_worker.call(*names, piece, where=mask, device=piece.device, **each)
        for piece, mask in zip(x._pieces, masks, strict=True)
    ]
    names[0] = _SECOND.get(names[0], names[0])
    here = moving.collected(partials, own, call.group)
    return on_worker.call(*names, here, device=here.device, **options).reshape(call.spec.shape)


def _product(name: str, x: Tensor, where: Any, axes: Any, initial: Any, call: Call) -> Tensor:
    """As a plain one, which is carried from piece to piece, since a piece's own may overflow."""
    where = xp.asarray(where, device=x.device)
    factors = xp.where(where & ~xp.isnan(x) if name == "nanprod" else where, x, True)
    factors = xp.astype(factors, call.spec.dtype, copy=False)
    if initial is not None:
        first = tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))
        factors[first] *= xp.asarray(initial, factors.dtype, device=x.device)
    return xp.prod(factors, axis=tuple(axes)).reshape(call.spec.shape)


def _moment(
    name: str, x: Tensor, *, where: Any = True, dtype: Any = None, mean: Any = None, **options: Any
) -> Tensor:
    less = options.pop("ddof", 0) + options.pop("correction", 0)
    dtype = dtype or (xp.float64 if x.dtype.kind in "biu" else np.promote_types(x.dtype, "f4"))
    where = xp.broadcast_to(xp.asarray(where, device=x.device), x.shape)
    where = where & ~xp.isnan(x) if name.startswith("nan") else where
    count = xp.count_nonzero(where, **options)
    if mean is None:
        mean = on_worker.call("sum", x, where=where, dtype=dtype, **options) / count
    if name.endswith("mean"):
        return mean  # type: ignore[no-any-return]
    squares = xp.square(abs(x - xp.astype(xp.asarray(mean), np.result_type(dtype, x.dtype))))
    freedom = xp.where(count > less, count - less, np.nan if name.startswith("nan") else 0)
    variance: Tensor = on_worker.call("sum", squares, where=where, **options) / freedom
    return xp.sqrt(variance) if name.endswith("std") else variance


def _accumulate(call: Call) -> Any:
    names, x, options = _decoded(call)
    if "out" in options or (axis := axis_of(x)) is None or not call.specs:
        return NotImplemented
    if options["axis"] not in (axis, axis - x.ndim):
        return NotImplemented
    return in_turn(lambda rows, _: on_worker.call(*names, rows, **options), x, axis)


RULES: dict[str, Rule] = {"accumulate": _accumulate, "reduce_by_name": _reduce}
