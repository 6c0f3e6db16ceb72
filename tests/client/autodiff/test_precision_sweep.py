"""Every rule gives in float16 and float32 what it gives in float64, at the ends of each dtype."""

import itertools
import zlib

import numpy as np
import pytest

import afield as af
from afield._array import trees
from client.autodiff.gradient_cases import CASES, COMPOSED

pytestmark = pytest.mark.usefixtures("ctx")
EVERY_CASE = CASES | {name: [case] for name, case in COMPOSED.items()}
SCALES = {"float16": [1e-6, 1e-3, 10, 300, 2e4], "float32": [1e-36, 1e-20, 10, 1e9, 1e20, 1e37]}
# Beside a gradient's largest element. For float16 that is the one rounding at the end.
TOLERANCES = {"float16": 6e-4, "float32": 3e-5}
# Draws are always float64, SciPy takes minutes for `hyp1f1` of a huge operand, and the rule of
# `cofactors` needs a result that has not overflowed.
LEFT_OUT = {"special.hyp1f1", "cofactors", *(name for name in CASES if name.startswith("random."))}


def pulled_back(fn, args, dtype):
    """The results, and the gradients of their sum under weights that every dtype holds."""
    tensors = [af.asarray(x, dtype) for x in args]
    with af.GradientTape() as tape:
        tape.watch(tensors)
        results = [y for y in trees.flatten(fn(*tensors))[0] if y.dtype.kind == "f"]
    rng = np.random.default_rng(0)
    weights = [rng.integers(8, 17, y.shape) / 16 for y in results]
    gradients = tape.gradient(results, tensors, weights, unconnected="zero")
    assert all(each.dtype == dtype for each in gradients)
    return results, gradients


def compare(fn, args, dtype):
    """Gives whether there was anything to compare."""
    with np.errstate(over="ignore"):
        narrow = [np.asarray(x).astype(dtype) for x in args]
    if any(np.isinf(x).any() for x in narrow):
        return False
    try:
        _, found = pulled_back(fn, narrow, dtype)
        exact_results, expected = pulled_back(fn, narrow, "float64")
        is_defined = all(np.isfinite(y.numpy()).all() for y in exact_results)
    except (TypeError, np.linalg.LinAlgError):
        # NumPy's linear algebra refuses float16, and matrices that have underflowed.
        return False
    limits = np.finfo(dtype)
    for actual, wanted in zip(found, (each.numpy() for each in expected), strict=True):
        largest = np.abs(wanted).max(initial=0)
        if is_defined and largest < limits.max:
            allowed = TOLERANCES[dtype] * largest + float(limits.tiny) * TOLERANCES[dtype] ** 0.5
            np.testing.assert_allclose(actual.numpy(), wanted, rtol=0, atol=allowed)
    return True


@pytest.mark.parametrize("tries_all", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", sorted(EVERY_CASE.keys() - LEFT_OUT))
def test_a_rule_agrees_with_float64_on_tiny_and_huge_operands(name, tries_all):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    compared = 0
    for dtype, scales in SCALES.items():
        trials = list(itertools.product(EVERY_CASE[name], scales))
        for place in rng.permutation(len(trials)):
            (fn, *args), scale = trials[place]
            try:
                was_compared = compare(fn, [scale * np.asarray(x) for x in args], dtype)
            except AssertionError as failure:
                failure.add_note(f"in case {place // len(scales)}, in {dtype}, times {scale}")
                raise
            compared += was_compared
            if was_compared and not tries_all:
                break
    assert compared
