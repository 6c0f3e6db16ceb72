"""NumPy's own functions, which a worker calls by name where no other op serves.

Only the names in this table can be called, and only with plain values. A call has two attributes:
its `arguments`, the last of which go by the names in `keywords`.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from afield_core.dtypes import canonical
from afield_core.op import (
    DataDependent,
    Gradient,
    Inferred,
    Labels,
    NotDifferentiable,
    Op,
    Recorded,
    Spreading,
    Term,
)
from afield_core.ops.indexing import untaken
from afield_core.ops.reductions import reduced_shape
from afield_core.ops.rules.inference import allocatable, broadcast
from afield_core.ops.rules.spreading import free_but, reduced_labels, trailing, whole
from afield_core.spec import Array, Shape, Spec

# An argument that is a tuple starts with one of these. A SCALAR is a 0-d operand that NumPy gets
# as a scalar. Any other argument stands for itself.
OPERAND, SCALAR, LIST, TUPLE = "operand", "scalar", "list", "tuple"
UFUNCS: dict[str, np.ufunc] = {n: f for n, f in vars(np).items() if isinstance(f, np.ufunc)}

# About what a sort takes. Few of these functions are slower, and so they err towards the helper.
_ELEMENT_NS = 50.0
_NO_RULE = NotDifferentiable(
    "NumPy's own code runs it with these arguments, and it has no gradient rule. Build it from "
    "other functions, or use af.custom_gradient"
)
_UNSEEN = (TypeError, ValueError, IndexError, AttributeError, ArithmeticError)


class Row(NamedTuple):
    """What is known of a function. The rules take its arguments, with a spec for each tensor.

    A rule raises if it needs values, or if it finds a mistake. The caller then waits.
    """

    # The shape of each result, whose dtype miniatures then tell, or the whole spec.
    shape: Callable[..., Shape | Spec] | None = None
    # How many elements it makes, if that can be far more than it is given.
    size: Callable[..., float] | None = None
    # How many steps it takes, if that can be far more than the elements.
    work: Callable[..., float] | None = None
    # How many results it gives.
    results: Callable[..., int] = lambda *_, **__: 1
    gradient: Gradient = _NO_RULE
    # The labels that its arrays broadcast to and those of its results, if it can run in pieces.
    labels: Callable[..., tuple[Term, Term]] | None = None
    # As in `Spreading`.
    spread_rule: str | None = None


def _decoded(item: Any, operands: Sequence[Any]) -> Any:
    if type(item) is not tuple:
        return item
    tag, *parts = item
    if tag in (LIST, TUPLE):
        return (list if tag == LIST else tuple)(_decoded(part, operands) for part in parts)
    operand = operands[parts[0]]
    return operand[()] if tag == SCALAR and isinstance(operand, np.ndarray) else operand


def decoded_call(
    operands: Sequence[Any], arguments: Any, keywords: Any
) -> tuple[Any, dict[str, Any]]:
    values = [_decoded(item, operands) for item in arguments]
    positional = len(values) - len(keywords)
    return values[:positional], dict(zip(keywords, values[positional:], strict=True))


def leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, list | tuple) and type(nested) is not Spec:
        for part in nested:
            yield from leaves(part)
    else:
        yield nested


def _run(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if (out := kwargs.get("out")) is not None:
        # The op is pure. The client assigns its result to the real `out`.
        kwargs["out"] = tuple(map(np.copy, out)) if type(out) is tuple else np.copy(out)
    elif "where" in kwargs and name in ("clip", "ufunc.__call__"):
        raise ValueError("where= needs out=, or the result would show uninitialised memory")
    if name.startswith("ufunc."):
        function, args = getattr(UFUNCS[args[0]], name.removeprefix("ufunc.")), args[1:]
    else:
        function = operator.attrgetter(name)(np)
    if name in ON_A_COPY:
        function(target := np.copy(args[0]), *args[1:], **kwargs)
        return target
    return function(*args, **kwargs)


def _owned(returned: Any, operands: Sequence[Array]) -> list[Array]:
    results: list[Array] = []
    for each in map(np.asarray, leaves(returned)):
        canonical(each.dtype)
        is_shared = any(np.may_share_memory(each, other) for other in (*operands, *results))
        results.append(each.copy("K") if is_shared or not each.flags.writeable else each)
    return results


def _elements(*given: Any) -> int:
    return sum(getattr(leaf, "size", 1) for leaf in leaves(given))


def _estimate(rule: Callable[..., float] | None, args: Any, kwargs: Any, unknown: float) -> float:
    try:
        return max(float(rule(*args, **kwargs)), 0.0) if rule else 0.0
    except _UNSEEN:
        return unknown


class _Function(NamedTuple):
    """The parts of the op that calls one function."""

    name: str
    row: Row

    def kernel(self, xp: Any, *operands: Array, arguments: Any, keywords: Any) -> Any:
        # Nothing that is given may be written to, as by `overwrite_input`.
        read_only = [np.broadcast_to(x, x.shape) for x in operands]
        results = _owned(_run(self.name, *decoded_call(read_only, arguments, keywords)), operands)
        return results[0] if len(results) == 1 else results

    def infer(self, *operands: Spec, arguments: Any, keywords: Any) -> Inferred:
        args, kwargs = decoded_call(operands, arguments, keywords)
        count = self.row.results(*args, **kwargs)
        # NumPy warns of empty operands, so only the worker tries those.
        if not (self.row.shape and all(operand.size for operand in operands)):
            return DataDependent(count)
        with contextlib.suppress(*_UNSEEN), np.errstate(all="ignore"):
            if isinstance(shape := self.row.shape(*args, **kwargs), Spec):
                return allocatable(shape.shape, shape.dtype)
            if getattr(kwargs.get("out"), "shape", shape) == shape:
                args, kwargs = decoded_call([x.miniature() for x in operands], arguments, keywords)
                kwargs = {k: v for k, v in kwargs.items() if k not in ("ddof", "correction")}
                specs = [allocatable(shape, x.dtype) for x in leaves(_run(self.name, args, kwargs))]
                return specs[0] if count == 1 else specs
        return DataDependent(count)

    def cost(self, *operands: Spec, **call: Any) -> float:
        args, kwargs = decoded_call(operands, **call)
        rules = self.row.size, self.row.work
        counts = [_estimate(rule, args, kwargs, unknown=1e9) for rule in rules]
        return _ELEMENT_NS * max(_elements(operands, self.infer(*operands, **call)), *counts)

    def labels(self, *operands: Spec, **call: Any) -> Labels:
        args, kwargs = decoded_call(operands, **call)
        # A list of numbers has axes too, and cannot be cut.
        has_lists = list in map(type, (*args, *kwargs.values())) or tuple in map(type, args)
        with contextlib.suppress(*_UNSEEN):
            if self.row.labels and not has_lists:
                term, results = self.row.labels(max(x.ndim for x in operands), *args, **kwargs)
                return Labels([term[len(term) - x.ndim :] for x in operands], results)
        return Labels([*map(whole, operands)], ())

    def op(self) -> Op:
        fields: Any = {"gradient": self.row.gradient, "typed_attributes": ("arguments",)}
        fields["spreading"] = (
            Spreading(self.labels, self.row.spread_rule) if self.row.labels else None
        )
        return Op(f"numpy.{self.name}", self.infer, self.kernel, cost=self.cost, **fields)


def predict_bytes(name: str, *operands: Array, arguments: Any, keywords: Any) -> float:
    """For a call whose result's shape is not known. Here the rule sees the values too."""
    made = 8 * _estimate(ROWS[name].size, *decoded_call(operands, arguments, keywords), unknown=0)
    return max(made, sum(x.nbytes for x in operands))


def _same(a: Any, *_: Any, **__: Any) -> Shape:
    return tuple(np.shape(a))


def _reduced(a: Any, axis: Any = None, keepdims: bool = False, **others: Any) -> Shape:
    masks = [np.shape(others.get(name, 0)) for name in ("where", "mean")]
    if broadcast(np.shape(a), *masks) != np.shape(a):
        raise ValueError
    return reduced_shape(np.shape(a), axis, keepdims)


def _broadcast(name: str, *inputs: Any, out: Any = (), where: Any = True, **others: Any) -> Shape:
    if UFUNCS[name].signature:
        raise ValueError
    shape = broadcast(*map(np.shape, (*inputs, where, *out)))
    if any(each.shape != shape for each in out):
        raise ValueError
    return shape


def _partitioned(dtype: Any) -> Callable[..., Spec]:
    def rule(a: Spec, kth: Any, axis: int = -1) -> Spec:
        if type(kth) is not int or not -a.shape[axis] <= kth < a.shape[axis]:
            raise ValueError
        return Spec(a.shape, np.dtype(dtype or a.dtype))

    return rule


def _each(rank: int, *given: Any, **_: Any) -> tuple[Term, Term]:
    if type(given[0]) is str and UFUNCS[given[0]].signature:
        raise ValueError
    return trailing(rank), trailing(rank)


def _lines(usual_axis: int | None) -> Callable[..., tuple[Term, Term]]:
    """For a function of one array and some numbers, which works on each line along an axis."""

    def labels(rank: int, *given: Any, axis: Any = usual_axis, **named: Any) -> tuple[Term, Term]:
        (x,) = [each for each in (*given, *named.values()) if type(each) is Spec]
        return free_but(x, axis), free_but(x, axis)

    return labels


def _reducing(usual_axis: int | None) -> Callable[..., tuple[Term, Term]]:
    def labels(rank: int, *given: Any, axis: Any = usual_axis, **named: Any) -> tuple[Term, Term]:
        if "out" in named or given[-1].ndim != rank:
            raise ValueError
        (term,), results = reduced_labels(
            given[-1], axis=axis, keepdims=named.get("keepdims", False)
        )
        return term, results

    return labels


def _window(length: Any, *_: Any) -> Spec:
    return Spec((max(operator.index(length), 0),), np.dtype(float))


def _cells(axes: int, bins: Any) -> float:
    each = bins if isinstance(bins, list | tuple) and len(bins) == axes else [bins] * axes
    if np.shape(each[0]) == (axes,):
        each = each[0]
    return math.prod(np.size(n) if np.ndim(n) else operator.index(n) + 2.0 for n in each)


def _columns(sample: Any) -> int:
    if isinstance(sample, list | tuple) and type(sample) is not Spec:
        return len(sample)
    return sample.shape[1] if sample.ndim == 2 else 1


def _inserted(arr: Any, obj: Any, values: Any, axis: int | None = None) -> float:
    across = np.size(arr) / max(np.size(arr) if axis is None else np.shape(arr)[axis], 1)
    return np.size(arr) + max(across * np.size(obj), _elements(values))


def _squared(m: Any, y: Any = (), rowvar: bool = True, **_: Any) -> float:
    lengths = [np.shape(x)[0 if rowvar else 1] if np.ndim(x) == 2 else 1 for x in (m, y)]
    return float(sum(lengths) ** 2)


def _spread(*given: Any) -> float:
    return math.prod(broadcast(*map(np.shape, given)))


def _pairs(*given: Any, **_: Any) -> float:
    return math.prod(map(_elements, given)) / 10


def _cubic(a: Any, *_: Any, **__: Any) -> float:
    return float(np.size(a) * min(np.shape(a)[-2:]) / 10)


def _only_operands(item: Any) -> Any:
    """The argument with a zero for each plain number."""
    if type(item) is not tuple:
        return 0
    return (item[0], *map(_only_operands, item[1:])) if item[0] in (LIST, TUPLE) else item


def _moving(name: str, *places: int) -> Gradient:
    """For a function that only moves the elements of some arguments. It is run on their numbers."""

    def rule(xp: Any, at: Recorded, g: Any, index: int) -> Any:
        arguments, keywords = [*at.attributes["arguments"]], at.attributes["keywords"]
        if "out" in keywords:
            return _NO_RULE
        numbers = {}
        for place in places:
            arguments[place] = _only_operands(arguments[place])
            for each in filter(None, leaves(_decoded(arguments[place], range(1, at.count + 1)))):
                numbers[each - 1] = xp.zeros(at.shape(each - 1), xp.int64, device=g.device)
        if index not in numbers:
            return None
        shape, size = at.shape(index), math.prod(at.shape(index))
        numbers[index] = xp.reshape(xp.arange(1, size + 1, device=g.device), shape)
        operands = [numbers[n] if n in numbers else at.operand(n) for n in range(at.count)]
        origins = at.issue(
            more_ops()[name], *operands, arguments=tuple(arguments), keywords=keywords
        )
        return xp.reshape(untaken(xp, at, g, origins, (size + 1,), 0)[1:], shape)

    return rule


def _partition_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    """Operand and result hold the same values, so an element has the same rank in both."""
    axis = decoded_call([*map(at.operand, range(at.count))], **at.attributes)[1].get("axis", -1)
    by_rank = xp.take_along_axis(g, xp.argsort(at.result(), axis), axis)
    ranks = xp.argsort(xp.argsort(at.operand(0), axis), axis)
    return xp.reshape(xp.take_along_axis(by_rank, ranks, axis), at.shape(0))


def _rows(names: str, row: Row) -> dict[str, Row]:
    return dict.fromkeys(names.split(), row)


# They change their first argument. Here they change a copy, which is the result.
ON_A_COPY = frozenset({"fill_diagonal", "place", "putmask", "ufunc.at"})
ROWS: dict[str, Row] = {
    **_rows(
        """all any max mean min nanmax nanmean nanmin nanprod nanstd nansum nanvar prod std sum
        var""",
        Row(_reduced, labels=_reducing(None), spread_rule="reduce_by_name"),
    ),
    **_rows("argmax argmin median nanargmax nanargmin nanmedian ptp", Row(_reduced)),
    **_rows("fill_diagonal putmask", Row(_same)),
    **_rows("i0 round", Row(_same, labels=_each)),
    **_rows("fix isneginf isposinf", Row(labels=_each)),
    **_rows(
        """compress concatenate cumprod cumsum cumulative_prod cumulative_sum digitize
        isin lexsort nancumprod nancumsum packbits place
        setdiff1d setxor1d stack take trace ufunc.at union1d
        unique_values fft.fft fft.fft2 fft.fftn fft.hfft fft.ifft fft.ifft2 fft.ifftn fft.ihfft
        fft.irfft fft.irfft2 fft.irfftn fft.rfft fft.rfft2 fft.rfftn""",
        Row(),
    ),
    **_rows(
        "nanpercentile nanquantile percentile quantile",
        Row(
            size=lambda a, q, axis=None, **_: _elements(q) * math.prod(_reduced(a, axis)),
            # Some go through the rows in Python.
            work=lambda a, q, axis=None, **_: (
                _elements(q) * np.size(a) / 50 + 1000 * math.prod(_reduced(a, axis))
            ),
        ),
    ),
    **_rows("bartlett blackman hamming hanning kaiser", Row(_window, lambda length, *_: length)),
    **_rows("corrcoef cov", Row(size=_squared, work=lambda m, **_: np.size(m) ** 1.5)),
    **_rows("dot outer polymul", Row(work=_pairs)),
    **_rows(
        "linalg.cond linalg.eigvals linalg.eigvalsh linalg.matrix_rank linalg.pinv",
        Row(work=_cubic),
    ),
    **_rows("linalg.eig linalg.eigh", Row(work=_cubic, results=lambda *_, **__: 2)),
    "argpartition": Row(_partitioned(np.intp), labels=_lines(-1)),
    "choose": Row(
        size=lambda a, choices, **_: math.prod(
            broadcast(np.shape(a), *[np.shape(x) for x in choices if type(choices) is not Spec])
        ),
        gradient=_moving("choose", 1),
    ),
    "clip": Row(
        size=lambda *given, **named: _spread(*given, *named.values()),
        labels=_each,
    ),
    "cross": Row(size=lambda a, b, **_: math.prod(broadcast(np.shape(a)[:-1], np.shape(b)[:-1]))),
    "delete": Row(gradient=_moving("delete", 0)),
    "einsum": Row(work=_pairs),
    "geomspace": Row(size=lambda start, stop, num=50, **_: num * _spread(start, stop)),
    "histogram_bin_edges": Row(size=lambda a, bins=10, **_: np.ndim(bins) or float(bins)),
    "histogram2d": Row(size=lambda *_, bins=10, **__: _cells(2, bins), results=lambda *_, **__: 3),
    "histogramdd": Row(
        size=lambda sample, bins=10, **_: _cells(_columns(sample), bins),
        results=lambda sample, **_: 1 + _columns(sample),
    ),
    "insert": Row(size=_inserted, gradient=_moving("insert", 0, 2)),
    "intersect1d": Row(results=lambda *_, return_indices=0, **__: 3 if return_indices else 1),
    "linalg.qr": Row(work=_cubic, results=lambda a, mode: 2 if mode == "raw" else 1),
    "linalg.svd": Row(work=_cubic, results=lambda a, compute_uv=1, **_: 3 if compute_uv else 1),
    "partition": Row(_partitioned(None), gradient=_partition_gradient, labels=_lines(-1)),
    "poly": Row(work=lambda zeros: 50 * np.size(zeros) ** 2),
    "polydiv": Row(work=lambda u, v: 100 * np.size(u) * np.size(v), results=lambda u, v: 2),
    "polyfit": Row(
        size=lambda x, y, deg, **_: np.size(x) * (deg + 1),
        work=lambda x, y, deg, **_: np.size(y) * (deg + 1) ** 2 / 10,
        results=lambda *_, full=False, cov=False, **__: 5 if full else 2 if cov else 1,
    ),
    "ravel_multi_index": Row(size=lambda index, dims, **_: _spread(*leaves(index))),
    "roots": Row(size=lambda p: np.size(p) ** 2, work=lambda p: np.size(p) ** 3),
    "ufunc.__call__": Row(
        _broadcast,
        work=lambda name, *inputs, **_: _pairs(*inputs) if UFUNCS[name].signature else 0,
        results=lambda name, *_, **__: UFUNCS[name].nout,
        labels=_each,
    ),
    "ufunc.accumulate": Row(
        lambda name, array, **_: np.shape(array), labels=_lines(0), spread_rule="accumulate"
    ),
    "ufunc.reduce": Row(
        lambda name, array, axis=0, **others: _reduced(array, axis, **others),
        labels=_reducing(0),
        spread_rule="reduce_by_name",
    ),
    "ufunc.reduceat": Row(
        size=lambda name, a, at, axis=0, **_: _elements(at) * math.prod(_reduced(a, axis)),
        work=lambda name, a, at, **_: _pairs(a, at) / 10,
    ),
    "unique": Row(
        results=lambda ar, **given: (
            1 + sum(name.startswith("return_") and bool(value) for name, value in given.items())
        )
    ),
    "unpackbits": Row(size=lambda a, count=None, **_: np.size(a) * max((count or 0) / 8, 1)),
    "unravel_index": Row(results=lambda indices, shape, **_: _elements(shape)),
    "unwrap": Row(
        _same, gradient=lambda xp, at, g, index: _NO_RULE if index else g, labels=_lines(-1)
    ),
}


@functools.cache
def more_ops() -> dict[str, Op]:
    """By the function's name. They are made on first use, which keeps the import short."""
    return {name: _Function(name, row).op() for name, row in ROWS.items()}
