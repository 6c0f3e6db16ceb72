"""Ufuncs have NumPy's methods and keywords, and raise under `errstate` as NumPy's do."""

import os

import numpy as np
import pytest

import afield as af
import afield.numpy as anp
from differential.numpy_calls import DTYPES, arrays_of, compare
from differential.snippets import lines

TOLERANCE = 2000 if os.environ.get("AFIELD_TEST_BACKEND") == "torch" else 0
UFUNCS = sorted({each.__name__ for each in vars(np).values() if isinstance(each, np.ufunc)})
LIBRARIES = pytest.mark.parametrize("library", [np, anp, af], ids=["numpy", "afield.numpy", "af"])
# `{}` stands for the operands, and `{outs}` for an `out` of the right shape for each result.
FORMS = """f({}); f({}, dtype='f4'); f({}, dtype='i2', casting='unsafe'); f({}, out=({outs},))
f({}, {outs}); f({}, out=({outs},), where=mask); f({}, out=({outs},), casting='unsafe')
f({}, order='F').flags.f_contiguous; f({}, signature='dd->d'); f({}, subok=False, casting='no')"""
METHODS = """f.reduce(x); f.reduce(cube, (0, 2), keepdims=True); f.reduce(x, None, 'f8')
f.reduce(x, 1, initial=1, where=mask); f.reduce(x, out=v); f.reduce(x[:0]); f.accumulate(x)
f.accumulate(x, 1, out=y); f.outer(v, x); f.outer(v, w, out=square); f.reduceat(v, [0, 2, 1])
f.reduceat(x, index, 1, out=y); f.at(v, [0, 0, 2], w[:3]); f.at(x, (index % 3, index), 1)
f.at(v, index % 2); f.at(x, mask, 1); f.at(x, (slice(None), [1, 1]), v[:2])"""


def forms(text):
    return [each.strip() for each in text.replace("\n", ";").split(";")]


def check(name, form, dtype, library):
    code = f"f = np.{name}; {form}"
    try:
        compare(code, library, arrays_of(name, dtype), tolerance=TOLERANCE)
    except Exception as failure:
        failure.add_note(f"in {code}, with {dtype}")
        raise


@pytest.mark.parametrize("name", UFUNCS)
def test_a_ufunc_is_as_numpys_with_each_keyword(ctx, name):
    ufunc = getattr(np, name)
    operands, outs = ["x", "x, v"][ufunc.nin - 1], ["y", "y, holed"][ufunc.nout - 1]
    for dtype in DTYPES:
        for form in forms(FORMS)[: None if dtype in DTYPES[:2] else 1]:
            check(name, form.format(operands, outs=outs), dtype, anp)
    check(name, f"f({operands})", "float64", np)
    check(name, f"f({operands})", "float64", af)


@pytest.mark.parametrize(
    "name", ["add", "bitwise_or", "hypot", "logical_and", "maximum", "negative", "subtract"]
)
@LIBRARIES
def test_a_ufunc_has_numpys_methods(ctx, name, library):
    for dtype in ("float64", "int32", "bool"):
        for form in forms(METHODS):
            check(name, form, dtype, library)


@LIBRARIES
@lines("""
np.multiply(x, 2, out=x)
np.add(v[:-1], v[1:], out=v[1:]), np.negative(w[::-1], w)
np.subtract(square, square.T, out=square), np.matmul(square, square, out=square)
np.add.accumulate(v[::-1], out=v), np.cumsum(x[:, ::-1], 1, out=x)
np.add.at(v, index, v[::-1])
np.add.at(v, [9], 1)
np.add(v, 1, out=x), np.sqrt(4, out=w)
np.add(x, 1, out=v)
np.add(x, 1, out=x[0, 0])
np.add(x, 1, out=[0])
np.add(x, 1, where=x, out=y)
np.power(index, index - 1, out=index * 0, where=index > 0)
np.divmod(x, 2, out=(None, y)), np.modf(x, y)
np.matvec(x, v), np.vecmat(v, square), np.vecdot(x, y, axis=0), np.vecdot(x, y, keepdims=True)
np.matmul(x, y, axes=[(1, 0), (0, 1), (0, 1)]), np.matmul(x, v, dtype='f4')
np.add(index, 1, dtype='u1', casting='unsafe'), np.add(True, index, dtype='f4')
np.median(x, axis=0, out=v), np.mean(x, 0, None, w)
""")
def test_out_is_written_as_in_numpy_also_where_it_overlaps(ctx, code, library):
    compare(code, library, arrays_of(code, "float64"), tolerance=TOLERANCE)


@pytest.mark.parametrize("library", [np, anp], ids=["numpy", "afield.numpy"])
@lines("""
a = n.ones((3, 4)); np.add(x, 1, out=a) is a, a, np.sum(x, 0, out=a[0]), a
a = n.ones((3, 4)); a += x; np.add.at(a, index % 3, v); np.copyto(a, y, where=mask); a
a = n.ones(4); np.put(a, index[:2], v); np.putmask(a, v > 2, w); np.take(v, index, out=a); a
np.mean(n.ones((3, 4)), axis=0, out=v), np.std(n.eye(4), 0, out=w)
n.ones((2, 4)).mean(0, out=v), n.eye(4).std(0, out=w)
a = n.ones(4); np.split(a, index[:1])[0][:] = 7; a
""")
def test_a_write_reaches_its_target_where_arrays_and_tensors_mix(ctx, code, library):
    code = f"import numpy as n; {code}"
    compare(code, library, arrays_of(code, "float64"), tolerance=TOLERANCE, stays=False)


def test_a_long_at_is_as_numpys(ctx):
    index = np.random.default_rng(0).integers(100, size=600_000)
    arrays = {"index": index, "v": np.zeros(100)}
    compare("np.add.at(v, index, index * 0.5)", anp, arrays)


@pytest.mark.parametrize("dtype", DTYPES)
@lines("""
x**2, x**0.5, x**3, x**2.0, 2**x, x**y
x**-1
a = x[0, 0, ...]; a**2, a**0.5
a, b = v[0], w[1]; a**2, a**0.5, a**3, a**b, 2.5**a, a * b, abs(a), a * (1.1 + 0.3j), a / b
[abs(a * b + a) for a, b in zip(x.ravel(), y.ravel())], [a**1.7 for a in x.ravel()]
x **= 2; x
x **= 0.5; x
x **= -1; x
""")
def test_an_operator_gives_numpys_last_bits(ctx, code, dtype):
    compare(code, anp, arrays_of(code, dtype), tolerance=TOLERANCE)


FAULTS = lines("""
v / 0
np.log(v - 9)
np.exp(v * 1000)
v * 1e-200 * 1e-200
index // 0
v[0] / 0
(v * 1e307).sum() * 100, (v * 1e200).prod()
(v * 1e100).astype('f4')
np.divide.reduce(v * 0)
np.copyto(v.astype('f4'), v * 1e100, where=index < 0)
np.divide(v, index, out=w, where=index > 0), np.sqrt(v), v @ w, np.nanmean(holed), np.sinc(index)
np.sqrt(np.full(2**21, -1.0) + v[0] * 0)
""")


@FAULTS
@pytest.mark.parametrize("library", [np, anp], ids=["numpy", "afield.numpy"])
def test_under_errstate_an_op_raises_at_its_line(ctx, code, library):
    attempt = f"def attempt():\n try: return {code}\n except FloatingPointError as error:"
    attempt += " return str(error).split()[0]"
    with np.errstate(all="raise"):
        # The second time, an op would take its short way.
        compare(
            f"{attempt}; attempt(), attempt()",
            library,
            arrays_of(code, "float64"),
            tolerance=TOLERANCE,
        )


def test_only_the_kinds_that_are_named_raise_and_a_write_is_made_all_the_same(ctx):
    x = af.asarray([1.0, 0.0])
    with np.errstate(divide="raise", invalid="ignore"):
        assert np.isnan(af.sqrt(-x - 1).numpy()).all()
        with pytest.raises(FloatingPointError, match="divide by zero"):
            x /= 0
    reads = ctx.stats().reads
    with np.errstate(all="ignore"):
        y = x / 0
    assert ctx.stats().reads == reads
    np.testing.assert_array_equal(y.numpy(), [np.inf, np.nan])
    ctx.sync()


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.3.0", reason="new in NumPy 2.3")
@lines("""
a = np.add(v[0], v[1], out=...); a[()] = 7; a, np.isscalar(a)
a = np.add.reduce(v, out=...); a[()] = 7; a, np.add.accumulate(v, out=...)
a, b = np.modf(v[0], out=...); a[()] = 7; a, b
""")
def test_an_ellipsis_as_out_gives_arrays(ctx, code):
    compare(code, anp, arrays_of(code, "float64"))
