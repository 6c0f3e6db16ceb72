"""Evaluates one expression on NumPy arrays and on tensors, and compares what comes out."""

import warnings

import numpy as np

import afield as af


def lines(table):
    """The expressions of a table, which has one or more on a line, separated by `;`."""
    return [each.strip() for each in table.replace("\n", ";").split(";") if each.strip()]


def evaluate(expression, xp, arrays, **names):
    """The arrays that the expression names are fresh copies in the namespace `xp`."""
    used = compile(expression, "<table>", "eval").co_names
    copies = {name: xp.asarray(arrays[name], copy=True) for name in used if name in arrays}
    with warnings.catch_warnings(action="ignore" if xp is np else None):
        return eval(expression, {"xp": xp, **names, **copies})


def assert_same(actual, expected, *, tolerance=1e-9, remote=True):
    """With `remote`, each array must be a tensor with NumPy's dtype. Tuples and dicts may nest."""
    if isinstance(expected, dict):
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance=tolerance, remote=remote)
    elif expected is None or isinstance(expected, str):
        assert actual == expected
    else:
        if remote and isinstance(expected, np.ndarray | np.generic):
            assert isinstance(actual, af.Tensor)
            assert actual.dtype == expected.dtype
        values = actual.numpy() if isinstance(actual, af.Tensor) else np.asarray(actual)
        expected = np.asarray(expected)
        assert values.shape == expected.shape
        if expected.dtype.kind not in "fc":
            np.testing.assert_array_equal(values, expected)
            return
        tolerance = max(tolerance, 100 * float(np.finfo(expected.dtype).eps))
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(values, expected, rtol=tolerance, atol=tolerance * scale)
