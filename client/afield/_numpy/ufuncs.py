"""NumPy's ufuncs: their keywords and their methods, written once for all of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import numpy as np

from afield import _standard as xp
from afield._array.methods import require_output, store
from afield._array.tensor import Tensor
from afield._beyond import linalg
from afield._dispatch import apply, apply_write, as_operand, float_errors, planning, subscripts
from afield._dispatch.late_bound import namespace
from afield._numpy import on_client, on_worker
from afield._numpy.creation import laid_out
from afield._numpy.writes import as_mask
from afield_core.dtypes import UnsupportedDTypeError
from afield_core.op import Op
from afield_core.ops import elementwise, indexing
from afield_core.ops.by_name import UFUNCS
from afield_core.ops.linalg import products

METHODS = ("accumulate", "at", "outer", "reduce", "reduceat")

_ELEMENTWISE = [op for op in vars(elementwise).values() if isinstance(op, Op)]
# By name, since `Op.ufunc` is set only where the kernel is exactly the ufunc.
OPS: dict[np.ufunc, Op] = {
    UFUNCS[op.name]: op for op in (*_ELEMENTWISE, products.MATMUL) if op.name in UFUNCS
}
OPS |= {np.degrees: elementwise.RAD2DEG, np.radians: elementwise.DEG2RAD}
_IN_PLACE = {op.out_of_place: op for op in _ELEMENTWISE if op.out_of_place}
_COMPOSED: dict[np.ufunc, Callable[..., Any]] = {
    np.divmod: lambda a, b: (xp.floor_divide(a, b), xp.remainder(a, b)),
    # The transposes refuse a vector in the place of the matrix.
    np.matvec: lambda a, b: (xp.matrix_transpose(a).mT @ xp.expand_dims(b, -1))[..., 0],
    np.vecdot: linalg.vecdot,
    np.vecmat: lambda a, b: (xp.expand_dims(a, -2).conj() @ xp.matrix_transpose(b).mT)[..., 0, :],
}
# The functions that a method is, which have gradients and run in blocks.
_REDUCTIONS = {
    np.add: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_and: "all",
    np.logical_or: "any",
}
_SCANS = {np.add: "cumsum", np.multiply: "cumprod"}
_DEFAULTS = {"casting": "same_kind", "dtype": None, "order": "K", "signature": None, "where": True}
# Up to a kernel step, `at` works in place, where a cancel cannot stop it.
_BRIEF_NS = 25e6


def call(ufunc: np.ufunc, /, *args: Any, out: Any = None, **options: Any) -> Any:
    op = OPS.get(ufunc)
    if op and out is None and not options and len(args) == ufunc.nin:
        return apply(op, *args)
    inputs, outs = args[: ufunc.nin], _outputs(ufunc, args, out)
    options.pop("subok", None)
    options = {k: v for k, v in options.items() if k not in _DEFAULTS or v is not _DEFAULTS[k]}
    order = options.pop("order", None)
    if op and not ufunc.signature and options.keys() <= {"casting", "dtype", "where"}:
        result = _elementwise(ufunc, op, inputs, outs[0], **options)
    elif not (options or any(x is not None for x in outs)) and ufunc in _COMPOSED:
        result = _COMPOSED[ufunc](*inputs)
    elif ufunc is np.vecdot and options.keys() == {"axis"} and outs[0] is None:
        result = linalg.vecdot(*inputs, **options)
    elif op and options.keys() <= {"casting", "dtype"} and np.ndim(outs[0]) <= 2:
        product = apply(op, *(_cast(ufunc, inputs, outs[0], **options) if options else inputs))
        result = store(product, outs[0], casts=bool(options))
    else:
        result = NotImplemented
    if result is NotImplemented:
        result = _by_name(ufunc, inputs, outs, options)
    return laid_out(result, order) if order and outs[0] is None and ufunc.nout == 1 else result


def _outputs(ufunc: np.ufunc, args: tuple[Any, ...], out: Any) -> tuple[Any, ...]:
    if not ufunc.nin <= len(args) <= (ufunc.nargs if out is None else ufunc.nin):
        raise TypeError(f"{ufunc.__name__}() takes {ufunc.nin} operands, and then each output once")
    if type(out) is tuple and len(out) != ufunc.nout:
        raise ValueError(f"out= needs one entry for each of the {ufunc.nout} results")
    outs = out if type(out) is tuple else args[ufunc.nin :] if out is None or out is ... else (out,)
    for each in outs:
        if each is not None:
            require_output(each)
    return (*outs, *[None] * (ufunc.nout - len(outs)))


def _elementwise(
    ufunc: np.ufunc, op: Op, inputs: Any, out: Any, where: Any = True, **typing: Any
) -> Any:
    # Elements outside the mask are computed too, so no value may make the op raise.
    if where is not True and (op is elementwise.POW or float_errors.raised()):
        return NotImplemented
    if typing:
        inputs = _cast(ufunc, inputs, out, **typing)
    elif (
        where is True and out is inputs[0] and getattr(out, "_is_array", False) and op in _IN_PLACE
    ):
        apply_write(_IN_PLACE[op], *inputs)
        return out
    result = apply(op, *inputs)
    if where is not True:
        if out is not None and not typing:
            np.copyto(np.empty(0, out.dtype), np.empty(0, result.dtype))
        kept = np.zeros((), result.dtype) if out is None else out
        result = xp.where(as_mask(where), xp.astype(result, kept.dtype, copy=False), kept)
    return store(result, out, broadcasts=True, casts=bool(typing))


def _cast(
    ufunc: np.ufunc, inputs: Any, out: Any, dtype: Any = None, casting: Any = "same_kind"
) -> list[Any]:
    """The inputs in the dtypes of the loop that NumPy would choose."""
    inputs = [
        x if type(x) in (int, float, complex) else np.bool(x) if type(x) is bool else as_operand(x)
        for x in inputs
    ]
    given = (*(getattr(x, "dtype", type(x)) for x in inputs), getattr(out, "dtype", None))
    wanted = (*[None] * ufunc.nin, None if dtype is None else np.dtype(dtype))
    loop = ufunc.resolve_dtypes(given, signature=wanted, casting=casting)
    return [
        xp.astype(x, each, copy=False) if isinstance(x, Tensor) else np.asarray(x, each)[()]
        for x, each in zip(inputs, loop, strict=False)
    ]


def _by_name(ufunc: np.ufunc, inputs: Any, outs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    def run(**more: Any) -> Any:
        return on_worker.call("ufunc.__call__", ufunc.__name__, *inputs, **more)

    if all(out is None for out in outs) and "where" not in options:
        return run(**options)
    if any(out is None for out in outs):
        # Zeros stand for those that are missing, in the shapes and dtypes that NumPy gives them.
        with np.errstate(all="ignore"):
            models = run(**{name: value for name, value in options.items() if name != "where"})
        models = models if type(models) is tuple else (models,)
        shape = np.broadcast_shapes(models[0].shape, np.shape(options.get("where", True)))
        outs = tuple(
            xp.zeros(shape, x.dtype, device=x.device) if out is None else out
            for out, x in zip(outs, models, strict=True)
        )
    return run(out=outs, **options)


def _given(**options: Any) -> dict[str, Any]:
    if type(options["out"]) is tuple:
        (options["out"],) = options["out"]
    return {name: value for name, value in options.items() if value is not None}


def reduce(
    ufunc: np.ufunc, /, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None,
    *more: Any, **options: Any,
) -> Any:  # fmt: skip
    """Combines the elements along the axes."""
    options |= dict(zip(("keepdims", "initial", "where"), more, strict=False))
    options |= _given(dtype=dtype, out=out)
    # Of those functions, only `sum` and `prod` take every keyword.
    if ufunc in _SCANS or (ufunc in _REDUCTIONS and not options.keys() & {"dtype", "initial"}):
        return getattr(namespace, _REDUCTIONS[ufunc])(array, axis, **options)
    return on_worker.call("ufunc.reduce", ufunc.__name__, as_operand(array), axis=axis, **options)


def accumulate(
    ufunc: np.ufunc, /, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Any:
    """The running results along an axis."""
    options = _given(dtype=dtype, out=out) | {"axis": axis}
    if ufunc in _SCANS and np.ndim(array) and axis is not None:
        return getattr(namespace, _SCANS[ufunc])(array, **options)
    return on_worker.call("ufunc.accumulate", ufunc.__name__, as_operand(array), **options)


def reduceat(
    ufunc: np.ufunc, /, array: Any, indices: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Any:
    """Combines the elements from each index up to the next. It waits."""
    options = _given(dtype=dtype, out=out) | {"axis": axis}
    return on_worker.call("ufunc.reduceat", ufunc.__name__, array, indices, **options)


def outer(ufunc: np.ufunc, a: Any, b: Any, /, **options: Any) -> Any:
    """The result for each pair of an element of `a` and one of `b`."""
    if ufunc.nin != 2 or ufunc.signature:
        ufunc.outer(0, 0)
    a, b = xp.asarray(a), xp.asarray(b)
    return call(ufunc, a[(..., *[None] * b.ndim)], b, **options)


def at(ufunc: np.ufunc, a: Any, indices: Any, /, *b: Any) -> None:
    """Works in place on the elements that the index names, as often as it names them."""
    if isinstance(a, Tensor) and not a._is_array:
        return ufunc.at(a, indices, *b)  # type: ignore[arg-type]
    if isinstance(a, np.ndarray):
        return on_client.call(ufunc.at, (a, indices, *b), {})  # type: ignore[no-any-return]
    require_output(a)
    if len(b) != ufunc.nin - 1:
        raise ValueError(f"{ufunc.__name__}.at takes {ufunc.nin - 1} operand after the index")
    pattern, index, _ = subscripts.parse(indices, a.shape)
    operands = a, *map(as_operand, b), *index
    attributes = {"ufunc": ufunc.__name__, "pattern": pattern}
    cost_ns = planning.infer(indexing.UFUNC_AT, operands, attributes).definition.cost_ns
    # On pieces it is cut into brief ones.
    if cost_ns < _BRIEF_NS or any(getattr(x, "_is_spread", False) for x in operands):
        apply_write(indexing.UFUNC_AT, *operands, **attributes)
    else:
        on_worker.call("ufunc.at", ufunc.__name__, a, indices, *b)
    return None


WAYS: dict[str, Callable[..., Any]] = {name: globals()[name] for name in METHODS}
WAYS["__call__"] = call


def run_or_download(ufunc: np.ufunc, method: str, args: Any, kwargs: Any, found: int) -> Any:
    """For a call with a tensor. `found` is what `on_client.survey` finds in it."""
    if kwargs.get("out") is ...:
        # It asks for 0-d arrays in the place of scalars.
        others = {name: value for name, value in kwargs.items() if name != "out"}
        result = run_or_download(ufunc, method, args, others, found)
        return tuple(x[...] for x in result) if type(result) is tuple else result[...]
    if not found & on_client.FOREIGN and UFUNCS.get(ufunc.__name__) is ufunc:
        try:
            return WAYS[method](ufunc, *args, **kwargs)
        except UnsupportedDTypeError:
            pass
    out = kwargs.get("out")
    written = args[:1] if method == "at" else out if type(out) is tuple else [out]
    function = ufunc if method == "__call__" else getattr(ufunc, method)
    return on_client.call(function, args, kwargs, written)


def described(function: Any, ufunc: np.ufunc, methods: Mapping[str, Any]) -> Any:
    """The function, with a ufunc's attributes, and methods that take the ufunc first."""
    for name in METHODS:
        setattr(function, name, MethodType(methods[name], ufunc))
    for name in ("identity", "nargs", "nin", "nout", "ntypes", "resolve_dtypes", "signature"):
        setattr(function, name, getattr(ufunc, name))
    return function
