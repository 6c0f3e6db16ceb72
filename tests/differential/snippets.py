"""Runs a line of code on NumPy arrays and on tensors, and compares all that it leaves."""

import contextlib
import math

import numpy as np
import pytest

import afield as af
from differential.refusals import builtin_class

_NOT_VALUES = ("math", "np", "xp", "__builtins__")


def lines(text):
    """Test parameters, one for each line that is not blank."""
    return pytest.mark.parametrize("code", [line for line in text.splitlines() if line])


def _scope(xp):
    return {
        "math": math,
        "np": np,
        "xp": xp,
        "x": xp.asarray(np.arange(12).reshape(3, 4) * 0.75),
        "v": xp.asarray([3.5, 1, 2, 0]),
        "i": xp.asarray([2, 0, 1, 3]),
    }


def _run(code, scope):
    """The value of an expression is kept as `result`."""
    with contextlib.suppress(SyntaxError):
        code = compile(f"result = ({code})", "<snippet>", "exec")
    exec(code, scope)
    return {name: value for name, value in scope.items() if name not in _NOT_VALUES}


def _assert_same(actual, expected, name):
    if isinstance(expected, list | tuple):
        assert isinstance(actual, list | tuple), name
        for pair in zip(actual, expected, strict=True):
            _assert_same(*pair, name)
    else:
        values = actual.numpy() if isinstance(actual, af.Tensor) else actual
        np.testing.assert_array_equal(values, expected, name, strict=True)


def assert_as_in_numpy(code, within=contextlib.nullcontext):
    expected = _run(code, _scope(np))
    with within():
        actual = _run(code, _scope(af))
    for name in expected:
        _assert_same(actual[name], expected[name], name)


def assert_refused_as_in_numpy(ctx, code):
    with pytest.raises((TypeError, ValueError, IndexError, ArithmeticError)) as refusal:
        _run(code, _scope(np))
    scope = _scope(af)
    with pytest.raises(builtin_class(refusal.value)):
        _run(code, scope)
    ctx.sync()
    for name in "xvi":
        _assert_same(scope[name], _scope(np)[name], name)
