"""Checks for code that uses afield."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from afield import _standard as xp
from afield._array import trees
from afield._array.tensor import Tensor
from afield._autodiff.tape import GradientTape
from afield._tracing.function import function
from afield_core.spec import Array

__all__ = ["check_gradients"]

# From floating tensors to floating tensors.
_Flat: TypeAlias = Callable[[list[Tensor]], list[Tensor]]


class _Precision(NamedTuple):
    """The step of a central difference, and the relative error that it is allowed."""

    step: float
    rtol: float


_BY_DTYPE = {
    "float16": _Precision(3e-2, 1e-1),
    "float32": _Precision(2e-3, 1e-2),
    "float64": _Precision(1e-6, 1e-5),
}
# How many units in the last place a function's results may be off.
_ROUNDING_ULPS = 10


def check_gradients(
    fn: Callable[..., Any],
    *args: Any,
    order: int = 2,
    traced: bool = True,
    seed: int = 0,
    step: float | None = None,
    rtol: float | None = None,
) -> None:
    """Raises AssertionError unless the derivatives of `fn(*args)` match central differences.

    Each floating tensor, array or number in `args` is moved along a random direction, by `step`
    times its size. The gradient is then checked in the same way, up to `order`. With `traced`,
    the tape is also tried inside an `af.function` and around one. `step` and `rtol` default to
    what suits the coarsest dtype. `fn` must be smooth near `args`, and give the same on each call.
    """
    if order < 1:
        raise ValueError(f"the order of the highest derivative is at least 1, not {order}")
    leaves, nesting = trees.flatten(args)
    places = [place for place, leaf in enumerate(leaves) if _is_real(leaf)]
    if not places:
        raise TypeError("there is no real floating argument to check. Convert one with af.astype.")

    def flat(inputs: list[Tensor]) -> list[Tensor]:
        replaced = dict(enumerate(leaves)) | dict(zip(places, inputs, strict=True))
        returned = trees.flatten(fn(*nesting.unflatten(replaced.values())))[0]
        return [xp.asarray(each) for each in returned if _is_real(each)]

    inputs = [xp.asarray(leaves[place], copy=True) for place in places]
    paths = nesting.paths()
    names = ["args" + "".join(f"[{key!r}]" for key in paths[place]) for place in places]
    rng = np.random.default_rng(seed)
    checked: _Flat = flat
    for level in range(1, order + 1):
        results = checked(inputs)
        if not results:
            raise TypeError("the function returns no real floating tensor, so it has no gradient")
        weights = [xp.asarray(rng.normal(size=y.shape), y.dtype, device=y.device) for y in results]
        pullback = _pullback(checked, len(inputs))
        found = {"eagerly": pullback(inputs + weights)}
        if traced:
            around = _pullback(function(checked), len(inputs))
            found["with the tape inside af.function"] = function(pullback)(inputs + weights)
            found["with the tape around af.function"] = around(inputs + weights)
        coarsest = min((each.dtype for each in inputs + results), key=lambda dtype: dtype.itemsize)
        usual = _BY_DTYPE[coarsest.name]
        precision = _Precision(step or usual.step, usual.rtol if rtol is None else rtol)
        weighting = _joined(weights)
        for place, name in enumerate(names):
            x, slopes = inputs[place], {how: each[place].numpy() for how, each in found.items()}
            ends = _ends(x.numpy(), slopes["eagerly"], precision.step, rng)
            high, low = (
                weighting * _joined(checked([*inputs[:place], end, *inputs[place + 1 :]]))
                for end in (xp.asarray(each, device=x.device) for each in ends)
            )
            noise = _ROUNDING_ULPS * float(np.finfo(coarsest).eps * np.linalg.norm(high))
            # An element that is NaN or infinite stays where it is.
            with np.errstate(invalid="ignore"):
                move = np.nan_to_num(ends[0].astype(np.float64) - ends[1])
            for how, slope in slopes.items():
                what = f"derivative {level} for {name}, {how},"
                _compare(what, slope * move, high - low, precision.rtol, noise)
        # A rule must be differentiable in the gradient that it is given, too.
        checked, inputs = pullback, inputs + weights
        names += [f"the gradient of result {place}" for place in range(len(weights))]


def _is_real(leaf: Any) -> bool:
    has_dtype = isinstance(leaf, Tensor | np.ndarray | np.generic)
    return leaf.dtype.kind == "f" if has_dtype else isinstance(leaf, float)


def _pullback(fn: _Flat, count: int) -> _Flat:
    """From `count` inputs and then the results' gradients, to the inputs' gradients."""

    def pullback(tensors: list[Tensor]) -> Any:
        inputs = tensors[:count]
        with GradientTape() as tape:
            tape.watch(inputs)
            results = fn(inputs)
        return tape.gradient(results, inputs, tensors[count:], unconnected="zero")

    return pullback


def _ends(centre: Array, slope: Array, step: float, rng: np.random.Generator) -> list[Array]:
    sizes = np.abs(centre[np.isfinite(centre) & (centre != 0)])
    move = step * (float(np.median(sizes)) if sizes.size else 1) * rng.normal(size=centre.shape)
    # Uphill in each element, so that the terms of the change cannot cancel and hide an error.
    move = np.where(slope == 0, move, np.copysign(move, slope))
    return [np.asarray(end, centre.dtype) for end in (centre + move, centre - move)]


def _joined(tensors: list[Tensor]) -> Array:
    return xp.concat(tensors, axis=None).numpy().astype(np.float64)


def _compare(what: str, predicted: Array, observed: Array, rtol: float, noise: float) -> None:
    """The arrays hold the terms of one change, by input and by result."""
    scale = max(np.linalg.norm(predicted), np.linalg.norm(observed))
    allowed = rtol * scale + noise
    if not (np.isfinite(allowed) and abs(predicted.sum() - observed.sum()) <= allowed):
        raise AssertionError(
            f"{what} predicts a change of {predicted.sum():.8g}, but the function changed by "
            f"{observed.sum():.8g} (allowed: {allowed:.2g}). Either a rule is wrong, or the "
            "function is not smooth and finite within the step."
        )
