"""Strings, lists and dicts as the results of a `py_function`."""

import collections
import enum
import math
import os
from pathlib import Path

import numpy as np
import pytest

import afield as af
from afield_proto.encoding import returned


def through(value):
    return af.py_function(lambda: value)()


@pytest.mark.parametrize(
    "value",
    [
        "",
        'naïve \N{CHECK MARK}\0\n\\"',
        ["\udcff", "\ud83d\ude00", "\U0001f600"],
        b"\0\xff",
        [],
        {},
        [1, 2, 3],
        [True, 1, 1.0, None, -0.0, 0.1, 5e-324, math.nan, math.inf, -math.inf],
        [1j, complex(-0.0, math.nan), 2**63, 2**64, -(2**63) - 1],
        2**64,
        {"loss": 0.1, "files": ["a", "b"], "shape": (2, 3), "empty": ((), [], {})},
        {2: "a", "2": "b", None: 0, (1, ("x", b"y")): 1, 1.5: 2, False: 3, 2j: 4},
        {"array": 0},
        [[1]] * 2,
        ("a", None, [1], (2, 3)),
    ],
    ids=ascii,
)
def test_plain_values_come_back_as_they_were(ctx, value):
    # Unlike `==`, this tells types and zeros apart, and takes NaN.
    assert ascii(through(value)) == ascii(value)


def test_large_values_come_back(ctx):
    value = [-(10**5000), [str(n) for n in range(10**5)], nested(99)]
    assert through(value) == value


def test_a_folder_is_listed(ctx, tmp_path):
    (tmp_path / "a").touch()
    assert af.py_function(os.listdir)(tmp_path) == ["a"]


def test_subclasses_and_numpys_scalars_become_plain(ctx):
    def make():
        colour = enum.Enum("Colour", {"RED": "red"}, type=str).RED
        point = collections.namedtuple("Point", "x")(enum.IntEnum("Level", "LOW").LOW)
        scalars = [np.float32(0.5), np.float64(1), np.uint64(2**64 - 1), np.True_, np.complex64(1j)]
        return [colour, point, collections.Counter([np.int8(3)]), np.bytes_(b"b"), *scalars]

    due = ["red", (1,), {3: 1}, b"b", 0.5, 1.0, 2**64 - 1, True, 1j]
    assert repr(af.py_function(make)()) == repr(due)
    assert type(through(np.str_("a"))) is str


def test_arrays_are_tensors_in_their_places(ctx):
    @af.py_function
    def mixed(x):
        return x + 1, "text", 2, {"twice": [x, x], "large": np.ones(10**5), "0-d": np.array(1.5)}

    array, text, number, more = mixed(af.arange(2, device=ctx.devices[-1]))
    first, second = more["twice"]
    tensors = [array, number, first, second, more["0-d"], more["large"].sum()]
    assert {(type(each), each.device) for each in tensors} == {(af.Tensor, ctx.devices[-1])}
    first += 5
    assert [each.tolist() for each in tensors] == [[1, 2], 2, [5, 6], [0, 1], 1.5, 10**5]
    assert text == "text"


def test_a_declared_list_and_other_sequences_are_tensors(ctx):
    assert af.py_function(lambda: [1, 2], shape=2, dtype="int8")().tolist() == [1, 2]
    assert through(range(2)).tolist() == [0, 1]


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def cycle():
    value = {"a": []}
    value["a"].append(value)
    return value


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (set, TypeError, r"type set, as at result\. Return"),
        (lambda: (1, object()), TypeError, r"type object, as at result\[1\]\."),
        (lambda: {"files": ["a", Path()]}, TypeError, r"Path, as at result\['files'\]\[1\]\."),
        (lambda: [{(frozenset(),): 1}], TypeError, r"frozenset, as at a key of result\[0\]\."),
        (lambda: {10**5000: set()}, TypeError, r"type set, as at result\[0x"),
        (lambda: [np.array(["a"])], TypeError, r"dtype <U1, as at result\[0\].*tolist"),
        (lambda: [np.timedelta64(1, "ns")], TypeError, "type timedelta64"),
        (lambda: [np.ma.masked], ValueError, r"result\[0\]: a tensor has no mask"),
        (cycle, ValueError, r"dict that contains itself, as at result\['a'\]\[0\]"),
        (lambda: nested(10**4), ValueError, r"over 100 deep, as at result(\[0\]){8}\.\.\."),
    ],
)
def test_anything_else_is_refused_with_its_place(ctx, make, error, message):
    with pytest.raises(error, match=message):
        af.py_function(make)()


def test_a_tape_loses_no_gradient_silently(ctx):
    mean = af.py_function(lambda x: {"mean": x.mean()})

    def scaled(x):
        assert af.py_function(lambda x: [str(x.dtype), x.size])(x) == ["float64", 1]
        return x * mean(af.stop_gradient(x))["mean"]

    @af.custom_gradient
    def same(x):
        return af.asarray(mean(x)["mean"]), lambda gradient: gradient

    assert (af.grad(scaled)(3.0).item(), af.grad(same)(3.0).item()) == (3, 1)
    with pytest.raises(af.GradientError, match=r"returns Python floats.*stop_gradient"):
        af.grad(lambda x: x * mean(x)["mean"])(3.0)
    with pytest.raises(af.GradientError, match=r"py_function.*custom_gradient"):
        af.grad(lambda x: af.py_function(lambda x: ["a", x])(x)[1])(3.0)
    weight = af.Variable(3.0)
    with af.GradientTape(), pytest.raises(af.GradientError, match="returns Python floats"):
        mean(weight)


def test_a_traced_function_needs_declared_results(ctx):
    with pytest.raises(af.TracingError, match="Declare its shape and dtype"):
        af.function(lambda: through("text"))()


@pytest.mark.parametrize(
    "text",
    [b"", b"\xff", b"{}", b'{"set":[]}', b'{"array":0}', b'{"dict":[[[]],[1]]}', b"[" * 10**5],
    ids=lambda text: repr(text[:20]),
)
def test_a_malformed_outline_is_a_protocol_error(text):
    with pytest.raises(af.ProtocolError):
        returned.join(np.frombuffer(text, np.uint8), [])
