"""A write that is aimed at a tensor reaches it or raises."""

import collections
import contextlib
import inspect
import itertools
import operator
import random

import numpy as np
import pytest
from numpy.lib import stride_tricks

import afield as af
from differential.snippets import assert_as_in_numpy, lines

# These ask for a NumPy array of the tensor, and get a copy that is theirs.
CONVERSIONS = "array asanyarray asarray asarray_chkfinite ascontiguousarray asfortranarray"
CONVERSIONS += " from_dlpack require"
# These touch files, the terminal or NumPy's settings.
UNSAFE = "fromfile fromregex genfromtxt info load loadtxt printoptions save savetxt savez test"
UNSAFE += " savez_compressed set_printoptions setbufsize seterr seterrcall show_config show_runtime"
LEFT_OUT = {getattr(np, name) for name in (CONVERSIONS + " " + UNSAFE).split()}
FUNCTIONS = {
    f"{module.__name__}.{name}": function
    for module in (np, np.fft, np.linalg, np.ma, np.emath, stride_tricks)
    for name in dir(module)
    if not name.startswith("_")
    and callable(function := getattr(module, name))
    and not isinstance(function, type)
    and function not in LEFT_OUT
    and name != "test"
}
SHAPES = [(4,), (4, 4), (2, 2, 2)]
# In these, `...` stands for another array of the first argument's shape.
FURTHER = [(), (0,), (1,), (0, 1), (...,), ([0], 7.0), (..., [7.0]), (..., ...)]
OPTIONS = {"copy": False, "overwrite_input": True, "writeable": True}


def values(shape):
    return np.arange(np.prod(shape), 0.0, -1).reshape(shape)


def options_of(function):
    with contextlib.suppress(ValueError, TypeError):
        return inspect.signature(function).parameters
    return {}


def call(function, x, further, options):
    others = [values(x.shape) if each is ... else each for each in further]
    returned = function(x, *others, **options)
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def calls_of(function):
    known = options_of(function)
    choices = [{}, *({name: value} for name, value in OPTIONS.items() if name in known)]
    shapes = SHAPES[:1] if isinstance(function, np.ufunc) else SHAPES
    return itertools.product(shapes, FURTHER, choices)


def write_through(function, x, further, options, places):
    for place, result in enumerate(call(function, x, further, options)):
        if place in places:
            result[...] = -7


@pytest.mark.filterwarnings("ignore")
def test_no_function_of_numpy_loses_a_write_to_its_argument_or_to_a_view_of_it(ctx):
    outcomes = collections.defaultdict(set)
    for name, function in FUNCTIONS.items():
        for shape, further, options in calls_of(function):
            local = values(shape)
            try:
                results = call(function, local, further, options)
                places = [
                    place
                    for place, each in enumerate(results)
                    if isinstance(each, np.ndarray) and np.shares_memory(each, local)
                ]
                if places:
                    write_through(function, local := values(shape), further, options, places)
            except Exception:
                continue
            # What `overwrite_input` leaves is undefined, so the old values will do.
            if np.array_equal(local, values(shape)) or "overwrite_input" in options:
                continue
            x = af.asarray(values(shape))
            try:
                write_through(function, x, further, options, places)
            except (TypeError, ValueError, AttributeError):
                outcomes["raised"].add(name)
            else:
                outcomes["reached" if np.array_equal(x.numpy(), local) else "lost"].add(name)
    assert not outcomes["lost"]
    assert {"numpy.ravel", "numpy.hsplit", "numpy.rot90", "numpy.put"} <= outcomes["reached"]
    assert "numpy.lib.stride_tricks.as_strided" in outcomes["raised"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("given", [np.asarray, af.asarray])
def test_no_function_of_numpy_loses_what_it_writes_to_out(ctx, given):
    reached = set()
    for name, function in FUNCTIONS.items():
        if "out" not in options_of(function) and not isinstance(function, np.ufunc):
            continue
        for further in [(), (0,), (...,), (..., ...)]:
            try:
                (expected,) = call(function, values((4, 4)), further, {})
                local = np.full_like(np.asarray(expected), 9)
                out = af.asarray(local)
                call(function, values((4, 4)), further, {"out": local})
                call(function, given(values((4, 4))), further, {"out": out})
            except Exception:
                continue
            # A few of NumPy's transforms ignore `out`.
            wanted = expected if name.startswith("numpy.fft") else local
            np.testing.assert_allclose(out.numpy(), wanted, atol=1e-12, err_msg=name)
            reached.add(name)
            if isinstance(function, np.ufunc):
                break
    assert {"numpy.exp", "numpy.cbrt", "numpy.matmul", "numpy.mean"} <= reached


@lines("""
np.ravel(x).fill(7)
np.ravel(a=x.T, order="F")[1] = 7
np.ravel(x.T)[1] = 7
np.fliplr(x)[0, 0] = np.flipud(x)[0, 0] = 7
turns = [np.rot90(x, k) for k in range(-1, 5)]; turns[2][0] = 7
np.rot90(x[None], axes=(2, 1))[0, 0] = 7
np.expand_dims(x, (0, 2))[0, 1] += 1
np.atleast_2d(v)[0, 1] = np.atleast_3d(x)[1] = 7
a, b = np.atleast_1d(v[0, ...], [1, 2]); a += 1
np.einsum("ii->i", x[:, :3])[:] = 7
np.einsum(x[:, :3], [0, 0], [0])[0] = 7
np.lib.stride_tricks.sliding_window_view(x, (1, 1), writeable=True)[0] = 7
np.matrix_transpose(x)[0] = np.linalg.matrix_transpose(x)[1] = 7
a, b, c = np.broadcast_arrays(x, v, 2); a[0] = 7
np.hsplit(x, 2)[1][:] = np.array_split(v, 3)[0][:] = 7
""")
def test_numpys_views_of_a_tensor_stay_on_the_worker(ctx, code):
    assert_as_in_numpy(code, af.forbid_downloads)


@lines("""
q, r = np.divmod(x, 2, out=(x, None)); q += 1
np.concatenate([v[:2], [1, 2]], out=v); np.einsum("ij->j", x, out=v); np.dot(v[:3], x, out=v)
np.mean(np.ones((2, 4)), 0, None, v); np.median(x, 1, v[:3], True); np.nanmax(x, out=v[0, ...])
np.add.at(np.ravel(x), [0, 0], 1); np.put_along_axis(x, np.array([[0]] * 3), 7, 1)
a = np.asarray(x * 1); a[0] = 7
rows = list(np.nditer(x)); a = np.asarray(x * 1); a[0] = 7
a = np.copy(x); a[0] = 7
a = np.tile(x, 1); a[0] = 7
a = np.sort(x); a[0] = 7
a = np.nan_to_num(x); a[0] = 7
a = np.vstack([v]); a[0] = 7
np.median(v * 1, overwrite_input=True), np.quantile(x * 1, 0.3, 1, None, True)
np.einsum("ij,j", x, v), np.einsum("ij->i", x), np.array_equal(x, x), np.array_equiv(v, 1)
""")
def test_numpys_other_functions_give_arrays_that_can_be_written_to(ctx, code):
    assert_as_in_numpy(code)


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@lines("""
np.diagonal(x)[0] = 7
np.asmatrix(x)[0] = 7
np.ma.array(x)[0] = 7
np.lib.stride_tricks.as_strided(x)[0] = 7
next(np.nditer(x, op_flags=["readwrite"]))[...] = 7
np.random.default_rng(0).permuted(x, out=x)
np.random.default_rng(0).random(out=x)
""")
def test_a_write_that_cannot_reach_the_tensor_raises(ctx, code):
    with pytest.raises((TypeError, ValueError)):
        exec(code, {"np": np, "x": af.zeros((2, 2))})


SHUFFLES = [np.random.RandomState(0).shuffle, np.random.default_rng(0).shuffle, random.shuffle]


@pytest.mark.filterwarnings("ignore:you are shuffling")
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_a_shuffle_that_would_repeat_rows_is_refused_before_it_writes(ctx, shuffle):
    x, v = af.asarray(values((9, 2))), af.arange(30)
    with pytest.raises(TypeError, match=r"af\.random"):
        shuffle(x)
    np.testing.assert_array_equal(x.numpy(), values((9, 2)))
    shuffle(v)
    assert v.tolist() != sorted(v.tolist()) == list(range(30))


def test_a_row_can_be_copied_to_another_by_any_spelling(ctx):
    x = af.asarray(values((4, 1)))
    x[len(x) - 1] = x[0]
    operator.setitem(x, len(x) - 2, x[0])
    assert x.tolist() == [[4], [3], [4], [4]]


@lines("""
af.nan_to_num(a, copy=False)
af.reshape(a, (4,), copy=False)
af.astype(a, a.dtype, copy=False)
af.asarray(a, copy=False)
af.array(a, copy=False)
af.from_dlpack(a, copy=False)
af.fill_diagonal(a, 1)
af.random.default_rng(0).shuffle(a)
""")
def test_a_numpy_array_is_not_copied_where_the_call_asks_for_no_copy(ctx, code):
    with pytest.raises((TypeError, ValueError, BufferError), match=r"copy=False|tensor"):
        exec(code, {"af": af, "a": np.zeros((2, 2))})


def test_another_librarys_array_still_gets_to_answer(ctx):
    class Other:
        def __array_function__(self, function, types, args, kwargs):
            return "answered"

    assert np.concatenate([af.ones(1), Other()]) == "answered"
    assert np.ones(2, like=af.ones(1)).numpy().tolist() == [1, 1]
