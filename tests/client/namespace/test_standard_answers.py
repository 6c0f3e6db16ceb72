"""Where the standard asks for more than NumPy gives, or for something else."""

import numpy as np
import pytest
from numpy import inf, nan

import afield as af


def assert_same_bits(x, expected):
    assert repr(x.tolist()) == repr(expected)


@pytest.mark.parametrize("dtype", [af.complex64, af.complex128])
def test_tanh_at_an_infinite_real_part_keeps_the_sign_of_the_imaginary_one(ctx, dtype):
    x = af.asarray([complex(inf, 2), complex(inf, -2), complex(-inf, 2)], dtype=dtype)
    assert_same_bits(af.tanh(x), [complex(1, 0.0), complex(1, -0.0), complex(-1, 0.0)])
    assert_same_bits(af.tanh(x[0]), complex(1, 0.0))
    assert af.tanh(af.asarray(1 + 2j, dtype=dtype)).item() == np.tanh(dtype.type(1 + 2j))


def test_complex_expm1_follows_exp_at_infinities(ctx):
    x = af.asarray([complex(inf, 0), complex(-inf, 0)])
    assert_same_bits(af.expm1(x), [complex(inf, 0), complex(-1, 0)])


def test_floor_division_with_an_infinity_gives_the_true_quotient(ctx):
    x, y = af.asarray([inf, -inf, 1, 7]), af.asarray([2, 2, -inf, 2])
    assert_same_bits(x // y, [inf, -inf, -0.0, 3.0])
    x //= y
    assert_same_bits(x, [inf, -inf, -0.0, 3.0])


def test_unique_values_are_sorted_and_keep_each_nan(ctx):
    labels = np.random.default_rng(0).integers(0, 50, 500)
    for values in (af.unique_values(labels), af.unique_counts(labels).values):
        assert values.tolist() == sorted(set(labels.tolist()))
    assert_same_bits(af.unique_values([nan, 1, nan, 1]), [1.0, nan, nan])


def test_sorting_is_stable_in_both_directions(ctx):
    x = af.asarray([0.0, 1.0, -0.0, 1.0, 0.0, 0.0])
    assert af.argsort(x).tolist() == [0, 2, 4, 5, 1, 3]
    assert af.argsort(x, descending=True).tolist() == [1, 3, 0, 2, 4, 5]
    assert_same_bits(af.sort(x), [0.0, -0.0, 0.0, 0.0, 1.0, 1.0])
    assert_same_bits(af.sort(x, descending=True), [1.0, 1.0, 0.0, -0.0, 0.0, 0.0])


def test_repeat_takes_unsigned_counts(ctx):
    assert af.repeat(af.arange(2), af.asarray([2, 1], dtype=af.uint64)).tolist() == [0, 0, 1]


def test_limits_are_python_numbers(ctx):
    assert type(af.finfo(af.ones(1, dtype=af.complex64)).eps) is float
    assert type(af.iinfo(af.ones(1, dtype=af.int8)).max) is int
