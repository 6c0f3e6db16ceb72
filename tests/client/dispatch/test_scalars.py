"""An in-place operator rebinds where NumPy has a scalar, and writes where it has a 0-d array."""

import copy
import math
import operator
import pickle
import warnings
import zlib

import numpy as np
import pytest

import afield as af
from afield import _dispatch
from afield_core import ops
from core.test_op_table import CASES
from differential import agreement
from differential.snippets import assert_as_in_numpy, assert_refused_as_in_numpy, lines

ARRAYS = {"v": np.array([3.5, 1, 2]), "m": np.eye(3) + 1, "i": np.array([2, 0]), "z": np.array(1.5)}
# Each is tried with a 0-d array for `z`, and with a scalar.
EXPRESSIONS = agreement.lines("""
    z; z + 1; -z; z > 1; 2**z; z[()]; z[...]; z[None][0]; z.T; z.real; z.imag; z.copy(); z.conj()
    z.astype("f4"); z.reshape(()); z.squeeze(); z.round(); z.clip(0, 1); z.sum(); z.transpose()
    copy.copy(z); copy.deepcopy(z); pickle.loads(pickle.dumps(z)); divmod(z, 2)[1]; np.exp(z)
    v[0]; v[0, ...]; v[i[0]]; m[i[0], 1]; v[:1].reshape(()); v[:1].squeeze(); next(iter(v)); v @ v
    v.dot(v); v.take(1); v.searchsorted(z); m.trace(); v.argmax(); v.std(); np.sum(v); sum(v)
    xp.asarray(z); xp.asarray(z, dtype="f4"); xp.asarray(z, copy=True); xp.array(z); xp.copy(z)
    xp.asarray(0.0); xp.asarray(np.float64(1)); xp.zeros(()); xp.ones(()); xp.full((), z)
    xp.empty(()); xp.zeros_like(z); xp.astype(z, "f4"); xp.astype(z, z.dtype, copy=False)
    xp.where(z > 1, z, 0); xp.reshape(z, ()); xp.squeeze(z); xp.flip(z); xp.transpose(z)
    xp.real(z); xp.imag(z); xp.moveaxis(z, (), ()); xp.expand_dims(z, ()); xp.roll(z, 1)
    xp.tile(z, ()); xp.broadcast_arrays(z, z)[0]; xp.unstack(v)[0]; xp.take(v, 1); xp.diff(z, 0)
    xp.isin(z, v); xp.isclose(z, z); xp.nan_to_num(z); xp.interp(z, v[1:], v[1:]); xp.pad(z, 0)
    xp.dot(z, z); xp.inner(v, v); xp.vdot(v, v); xp.vecdot(v, v); xp.tensordot(v, v, axes=1)
    xp.kron(z, z); xp.einsum("i,i", v, v); xp.einsum("ii", m); xp.trace(m); xp.count_nonzero(v)
    xp.median(v); xp.quantile(v, 0.5); xp.nanmean(v); xp.nanargmax(v); xp.ptp(v); xp.average(v)
    xp.average(v, weights=v); xp.cov(v); xp.corrcoef(v); xp.unique_inverse(z)[1]
    xp.linalg.det(m); xp.linalg.norm(v); xp.linalg.norm(m, 1); xp.linalg.slogdet(m)[1]
    xp.linalg.matrix_rank(m); xp.linalg.lstsq(m, v)[2]; xp.linalg.trace(m)
    xp.random.default_rng(0).random(); xp.random.default_rng(0).normal(z)
    xp.random.default_rng(0).integers(5); xp.random.default_rng(0).normal(size=())
    xp.random.default_rng(0).choice(v); xp.random.default_rng(0).choice(5)
""")


def writes_in_place(x):
    try:
        return operator.iadd(x, x) is x and not isinstance(x, np.bool)
    except ValueError:
        return "read-only"


@pytest.mark.parametrize("z", ["z", "z[()]"])
def test_a_0d_result_is_what_numpy_has_there(ctx, z):
    def outcome(expression, xp):
        call = f"(lambda z, v, m, i: {expression})({z}, v, m, i)"
        return writes_in_place(agreement.evaluate(call, xp, ARRAYS, **modules))

    modules = {"np": np, "copy": copy, "pickle": pickle}
    assert not [each for each in EXPRESSIONS if outcome(each, af) != outcome(each, np)]


def test_each_op_gives_a_scalar_where_its_kernel_does(ctx):
    # These kernels wrap NumPy's and SciPy's results, or serve only gradients.
    wrapping = ("special.", "random.", "nan", "count_nonzero", "matrix_rank", "lstsq", "einsum")
    wrapping += ("median", "quantile", "percentile", "tanh", "flip")
    names = [name for name in CASES if not name.startswith(wrapping) and "_in_place" not in name]
    compared = set()
    for name in names:
        op, rng = ops.table()[name], np.random.default_rng(zlib.crc32(name.encode()))
        for _ in range(30):
            operands, attributes = CASES[name](rng)
            with warnings.catch_warnings(action="ignore"):
                try:
                    local = op.kernel(np, *operands, **attributes)
                except Exception:
                    continue
                if isinstance(local, np.ndarray | np.generic) and not local.ndim:
                    remote = _dispatch.apply(op, *operands, **attributes)
                    assert writes_in_place(remote) == writes_in_place(local), name
                    compared.add(name)
                    break
    assert len(compared) > 80


@lines("""
t = 0; t += v.min(); a = t; t += v.max(); b = t; t += v.max()
a = b = v.sum(); a -= 1; a *= 2; a /= 3; a //= 1; a **= 2; a %= 5
a = b = i.max(); a <<= 2; a >>= 1; a |= 8; a &= 13; a ^= 1; a /= 2
a = b = v.sum(); a += v
a = b = xp.zeros(()); a += v.sum()
s = v[0]; v[0] = 5
s = v[0]; s += 1
v[0] += 1; x[1, 1] *= 2; i[0] += 0.5; v[i[1]] -= 1
s = v.sum(); a = b = xp.asarray(s); a += 1
s = v.sum(); a = s[None]; a += 1; b = s.reshape(1); b += 1; c = s.ravel(); c += 1
s = v.sum(); a = s[...]; a += 1; b = xp.expand_dims(s, 0); b += 1; c = xp.atleast_1d(s); c += 1
a = xp.ones(()); s = xp.flip(a); t = a[()]; a += 1
""")
def test_names_and_aliases_end_with_numpys_values(ctx, code):
    assert_as_in_numpy(code, af.forbid_downloads)


@lines("""
a = xp.asarray(0); a += 0.5
a = xp.zeros(()); a += v
""")
def test_a_0d_array_keeps_its_dtype_and_shape(ctx, code):
    assert_refused_as_in_numpy(ctx, code)


def test_a_traced_function_keeps_scalars_and_arrays_apart(ctx):
    @af.function
    def bump(t):
        t += 1
        return t, t * 2, af.zeros_like(t)

    scalar, array = af.ones(2).sum(), af.asarray(2.0)
    assert [writes_in_place(each) for each in bump(scalar)] == [False, False, True]
    bump(array)
    assert (scalar.item(), array.item()) == (2, 3)


def test_afields_own_functions_give_scalars_too(ctx):
    s = af.ones(2).sum()
    for each in (
        s.to_device(ctx.devices[1]),
        af.stop_gradient(s),
        af.special.erf(s),
        af.py_function(np.sum)(s),
        af.py_function(np.sum, shape=(), dtype=float)(s),
        af.Variable(1.0) * 2,
        af.grad(lambda x: x)(1.0),
        af.value_and_grad(af.sum)(af.ones(2))[0],
    ):
        assert not writes_in_place(each)


def test_a_number_that_is_differentiated_for_is_a_scalar(ctx):
    def cube(x):
        y = x
        y *= x
        y *= x
        return y

    assert af.grad(cube)(2.0).item() == af.grad(cube)(af.ones(2).sum()).item() == 12


def test_floor_and_ceil_are_exact_and_lose_no_gradient(ctx):
    large = af.asarray(2**62 + 1)
    assert math.floor(large) == math.ceil(large) == 2**62 + 1
    assert af.grad(lambda x: x * math.floor(x) * math.ceil(x))(2.5).item() == 6


def test_a_scalar_as_an_index_gives_a_view_and_a_0d_array_a_copy(ctx):
    def program(xp):
        m = xp.zeros((2, 2))
        for index in (xp.argmax(xp.asarray([3, 1])), xp.asarray(1)):
            row = m[index]
            row += 10
        return m.tolist()

    assert program(af) == program(np) == [[10, 10], [0, 0]]
