"""A tensor has the attributes of an ndarray, and a scalar tensor serves as a number."""

import collections
import pprint
import statistics
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import afield as af
import afield.numpy as anp
from differential.numpy_calls import arrays_of, compare
from differential.snippets import lines


@lines("""
x.flat[5], x.T.flat[[1, -1]], x.flat[2:9:3], x.flat[mask.ravel()], x.flat[index.reshape(2, 2)]
list(x.T.flat), len(x.flat), x.flat.copy(), x.flat == 1, x[0, 0, ...].flat[0]
i = x.flat; next(i); next(i); i.index, i.coords, i.base is x
x.T.flat[1::5] = [7, 8]; x.flat[0] = 9; y.flat = 3; square.flat[::5] += 1; 0
x.flat[12]
x.flat[[12]]
x.view('i8'), x.view('u1'), x.view(complex), x.view(), x.view(np.ndarray), x[0, 0].view('i8')
x.view('i4')[0, 1] = 0; index.view('u1')[::8] += 1; 0
x.T.view('f4')
v[:3].view(complex)
m = mask.copy(); a = x[m]; m.view('u1')[0] = 0; a, x[m]
x.strides, x.T.strides, x[::2, ::-1].strides, np.broadcast_to(v, (2, 4)).strides
[(a.flags.c_contiguous, a.flags['F'], a.flags.owndata) for a in (x, x.T, x[:, 1], v)]
str(x.T.flags), np.broadcast_to(v, (2, 4)).flags.writeable
x.flags.writeable = False; x[0] = 1; 0
x.setflags(write=False); a = x[0]; a += 1; 0
x.setflags(write=False); x.flags['W'] = True; x[0] = 1; 0
x.base, x[1:].base is x, x.T[0].base is x, x.copy().base, (x + 1)[1:].base.size, x[0, 0].base
x.shape = 2, 6; a = x[0]; x.shape = -1; x[0] = 7; a, x.shape
a = x.T; a.shape = 12; 0
x.shape = 5; 0
a = x.copy(); a.resize(2, 7, refcheck=False); b = x.copy(); b.resize((2, 2), refcheck=False); a, b
x[1:].resize(20, refcheck=False)
x.put([0, 5], [7, 8]); y.put(20, 1, 'wrap'); v.partition(2); x.partition(1, 0); x.argpartition(2)
(index % 2).choose([v, w]), (index % 2).choose(v, w), x.compress([1, 0, 1], 0)
x.byteswap().view('u8'), (x + 1j).byteswap().view('u8'), index.byteswap(inplace=True)
x.getfield('u1', 3), (x + 2j).getfield('f8', 8), index.setfield(1, 'u1', 1)
x.sum(0, None, None, True, 5, mask), x.max(initial=9, where=mask), x.std(where=mask), x.any(1)
x.astype('f4', order='F').strides, x.astype('i1', 'C', 'unsafe', True, False)
x.T.reshape(2, 6, order='A'), x.take([20], mode='clip'), x.trace(1), x.cumsum(out=x.ravel())
x.clip(min=2), x.clip(1, 2, out=x), x.round(1), x.dot(v), x.repeat(2, 0), x.squeeze()
a = np.tile(index, 30); a.argsort(), a.argsort(kind='stable'), np.argsort(a), a.argsort(stable=1)
np.mgrid[0:3, 1:2:3j], np.mgrid[0:1:0.25], np.ogrid[:2, :index[2]], np.ndarray((2, 3), 'i1').shape
np.r_[v, 0, 1:3], np.r_[index, 0.5], np.r_[1:4, 7], np.c_[v, w], np.c_[x.T, v], np.c_[[1], [3]]
np.array([v[0], 2]), np.array([v, w], ndmin=3), np.mean([v[0], w[1]]), np.sqrt([v[0], 4])
isinstance(x, np.ndarray), isinstance(x[0, 0], np.ndarray), isinstance(x[0, 0, ...], np.ndarray)
[isinstance(a, k) for a in (v[0], index[0], v) for k in (np.floating, np.integer, np.generic)]
[isinstance(a, k) for a in (v[0], index[0], v) for k in (numbers.Real, numbers.Integral, float)]
[np.isscalar(a) for a in (v[0], v.sum(), mask[0, 0], v, v[0, ...])], isinstance(np.add, np.ufunc)
np.issubdtype(v.dtype, np.floating), np.issubdtype(index.dtype, np.floating)
v.dtype.type is np.float64, isinstance(index[0], int), isinstance(v[0], np.float64)
{index[0]: 'a'}[2], {2: 'a'}[index[0]], v[0] in set(v), collections.Counter(index % 2)[1]
[type(a) for a in index], [a for a in v[::-1]], max(v), sum(index), list(v[:0])
f'{v.astype("f4")[0]}'
a = []; [(a.append(b), v.__setitem__((n + 1) % 4, b * 2)) for n, b in enumerate(v)]; a
bytes(index), bytes(index[0]), np.put(v, [True, False], [7, 8]), np.median(cube, axis=[0, 1])
np.take(np.arange(600), np.array([5], 'u1'), mode='wrap'), np.einsum('ii->i', square, order='C')
a = np.ascontiguousarray(np.lib.stride_tricks.sliding_window_view(v, 2)); a[0] = 1; a
a = np.zeros((2, 2), order='F'); a.resize((3, 3), refcheck=False); a, a.flags.owndata
i = np.nditer(x.T, ['multi_index'], ['readwrite']); [a.__imul__(sum(i.multi_index)) for a in i]; 0
i = np.nditer(x, ['multi_index'], ['readwrite']); i.iternext(); i[0] = 7; i.multi_index, i.finished
hash(v)
hash(v[0, ...])
v[0].is_integer(), v[0].as_integer_ratio(), index[2].bit_count(), fractions.Fraction(index[0]) / 4
json.dumps({'a': [v.mean()]}), json.dumps(v[0], indent=1)
json.dumps(index[0])
repr(x), repr(index[0]), str([v[0], v]), repr(np.arange(3000).reshape(3, -1)), f'{mask!r} {x[:0]!r}'
""")
def test_a_tensor_is_as_an_ndarray(ctx, code):
    compare(code, anp, arrays_of(code, "float64"))


@lines("""
np.array(['a', 'bc']), np.array([1, None]), np.zeros(2, 'U3'), np.full(2, 'a'), np.array([2**70])
np.zeros(2, [('a', 'f4'), ('b', 'i1')]), np.ones(2, np.longdouble)
np.arange(3, dtype='>i2').tobytes()
d = np.arange('2020-01', '2020-05', dtype='M8[M]'); d + index, index + d, d[index], np.diff(d)
index * np.timedelta64(1, 'D'), np.datetime64('2020-01-01') + index, index.astype('m8[s]')
np.where(mask, 'a', 'b'), np.where(mask, x, None), np.select([mask], ['a'], 'b'), np.append(v, 'a')
np.array(['a', 'b', 'c', 'd'])[index], np.take(np.array(list('abcd')), index), np.isin(index, ['2'])
index.astype(str), x.astype(object), x.astype('>f4').tobytes()
np.array([v, w[:2]], dtype=object)[1]
m = np.ma.masked_greater(v, 2); m.mean(), w + m, m * w, w / m, np.add(w, m), np.asanyarray(m)
m = np.ma.array(np.arange(6.0).reshape(2, 3), mask=x[:2, :3] > 2); m[0] = np.ma.masked; m += 1; m
a, b = np.asmatrix(np.zeros((2, 2))), np.asarray([1, 2]).view(np.recarray); a[0] = b[0] = 7; a, b
b = bytearray(2); np.asarray(b)[0] = 1; bytes(b)
np.apply_along_axis(lambda row: row.__isub__(row.mean()).max(), 1, x)
m = np.matrix(square); square * m, m * square, np.zeros_like(m), x.view(np.recarray).shape
np.poly1d(v)(w), np.polyval(np.poly1d([1, 2]), v), np.polynomial.Polynomial.fit(v, w, 1).coef
np.vectorize(lambda a, b: max(a, b))(x, v), np.frompyfunc(abs, 1, 1)(v)
np.apply_along_axis(lambda row: np.array([row[0], row.sum()]), 1, x)
np.piecewise(v, [v < 2, v >= 2], [lambda a: -a, 1])
np.pad(v, 1, lambda a, *_: a.__setitem__(0, 7))
np.array2string(x, precision=2), np.array_repr(v), np.min_scalar_type(index[0]), np.emath.sqrt(-v)
import datetime; index * datetime.timedelta(1), index[0] * fractions.Fraction(1, 2), bytes(v.data)
np.float32(1.5), np.float32(v), np.int64(v[0]), np.sqrt(2), np.mean([1, 2]), np.r_['0,2', v, w]
np.testing.assert_equal(x, x.copy()), np.testing.assert_almost_equal(v, v + 1e-9)
np.fromiter(iter(v), float), np.fromstring('1 2', sep=' '), np.frombuffer(v.tobytes())
b = bytearray(8); np.frombuffer(b)[0] = 1; bytes(b)
np.concatenate(collections.deque([v, w])), list(np.ndenumerate(v)), np.broadcast(x, v).shape
""")
def test_what_a_tensor_cannot_be_or_do_is_left_to_numpy(ctx, code):
    compare(code, anp, arrays_of(code, "float64"), stays=False)


def test_a_strided_view_cannot_reach_outside_its_storage(ctx):
    x = anp.arange(4.0)
    assert anp.lib.stride_tricks.as_strided(x[2:], (3,), (-8,)).tolist() == [2, 1, 0]
    for shape, strides in [((5,), (8,)), ((2,), (-8,)), ((2, 2), (2**62, 8))]:
        with pytest.raises(ValueError, match="outside the tensor's memory"):
            anp.lib.stride_tricks.as_strided(x, shape, strides)
    with pytest.raises(ValueError, match="outside the tensor's memory"):
        anp.lib.stride_tricks.as_strided(anp.zeros(0), (9,), (8,))


@lines("""
w += 1
w *= w[:, :1] + 2
w[:] = w * 2 + 1
w[::-1, ::-1] = np.arange(3.0)
w[w > 5] = 0; w[[1, 2]] += 1; np.add.at(w, ([1, 2], [1, 0]), 1)
w = tricks.as_strided(x, (4, len(x)), (0, 8)); w += 1
""")
def test_a_large_write_to_a_view_that_overlaps_itself_is_numpys(ctx, code):
    start = "tricks = np.lib.stride_tricks; w = tricks.sliding_window_view(x, 3, writeable=True)"
    compare(f"{start}; {code}; 0", anp, {"x": np.arange(300_000.0)})


def test_printing_follows_numpys_options_and_raises_what_has_failed(ctx):
    with np.printoptions(formatter={"float": "{:.1f}".format}):
        assert str(anp.arange(2000.0) / 7) == str(np.arange(2000.0) / 7)
    assert pprint.pformat([anp.ones(())[()]]) == "[np.float64(1.0)]"
    v = anp.arange(3.0)
    with pytest.raises(IndexError, match="out of bounds"):
        print(v[v.argmax() + 1])
    with pytest.raises(np.linalg.LinAlgError) as raised:
        anp.linalg.inv(anp.zeros((2, 2)))
    assert str(raised.value) == "Singular matrix" and "worker-0" in raised.value.__notes__[0]


def test_a_new_shape_reaches_traced_functions_and_tapes(ctx):
    x = af.arange(6.0)
    mean = af.function(lambda scale: (x * scale).sum() / len(x))
    assert mean(af.ones(())).item() == 2.5
    with af.device(ctx.devices[1]):
        x.resize(8)
    assert x.device == ctx.devices[0] and mean(af.ones(())).item() == 1.875
    with af.GradientTape() as tape:
        tape.watch(x)
        y = (x * x).sum()
    x.shape = 2, 4
    with pytest.raises(af.GradientError, match="has had its shape set"):
        tape.gradient(y, x)


def test_a_loop_gets_numpys_scalars_and_unpacking_does_not_wait(ctx):
    v, reads = anp.arange(2.0), ctx.stats().reads
    first, second = v
    assert type(first + second) is af.Tensor and ctx.stats().reads == reads
    assert [type(each) for each in v] == [np.float64] * 2 and type(max(v)) is np.float64
    assert statistics.mean(v) == 0.5
    with af.forbid_downloads():
        assert type(np.poly(v)) is af.Tensor
    assert af.grad(lambda x: sum(each * each for each in x))(v).tolist() == [0, 2]


@lines("""
m = np.ma.array(x)
m = np.ma.array(x[1:])
m = np.asmatrix(x.T)
m = x.view(np.recarray)
held = [np.ones(2)]; m = np.ma.array(held[0])
held = {0: (np.ones(2),)}; m = np.ma.array(*held[0])
held = (np.ones(2),); m = np.ma.array(held[0])
m = (lambda: np.ma.array(data=x))()
fill = np.ones(2).fill; m = np.ma.array(fill.__self__)
m = (lambda own: np.ma.array(own))(np.ones(2))
""")
def test_a_download_that_stands_for_a_tensor_in_use_cannot_be_written_to(ctx, code):
    exec(code, names := {"np": anp, "x": anp.ones(3)})
    with pytest.raises(ValueError, match="read-only"):
        names["m"][0] = 7


def test_a_long_chain_of_comparisons_can_be_read(ctx):
    flags, parity = af.arange(2000) % 3 == 0, False
    for place in range(2000):
        parity = flags[place] != parity
    assert bool(parity)


def test_a_read_only_view_stays_so(ctx):
    for view in (af.broadcast_to(af.ones(2), (2, 2)), af.Variable([1.0])[...]):
        with pytest.raises(ValueError, match="cannot be made writable"):
            view.flags.writeable = True


def test_outside_a_numpy_program_a_tensor_shows_and_sorts_as_afields(ctx):
    code = "repr(x), isinstance(x.mean(), float), x.argsort(kind='quicksort')"
    with ThreadPoolExecutor(1) as pool:
        shown, is_float, order = pool.submit(eval, code, {"x": af.asarray([1, 0] * 50)}).result()
    assert shown.startswith("Tensor(") and not is_float
    assert order.tolist() == [*range(1, 100, 2), *range(0, 100, 2)]


@pytest.mark.parametrize("library", [af, anp], ids=["af", "afield.numpy"])
@lines("""
[float(x[i]) for i in range(len(x))]
[numpy.asarray(each).item() for each in x]
[each.item() for each in list(x * 1)]
[float(each) for row in x.reshape(-1, 2) for each in row]
[m[i, j].item() for m in [x.reshape(-1, 2)] for i, j in numpy.ndindex(m.shape)]
[row[i].item() for row in [np.tile(x, (2000, 1))[0]] for i in range(600)]
[*collections.Counter(x).elements()]
[*map(float, sorted(x))]
""")
def test_reading_a_small_tensor_one_by_one_takes_a_few_round_trips(ctx, code, library):
    values = np.arange(600.0) // 3
    names = {"x": af.asarray(values), "np": library, "numpy": np, "collections": collections}
    before = ctx.stats().reads
    read = eval(code, names)
    assert ctx.stats().reads - before <= 6
    assert [*map(float, read)] == values.tolist()


def elements(x):
    """Iterating here would give NumPy's scalars."""
    return [x[place] for place in range(len(x))]


WRITES = lines("""
x[3] = 7
x += 1
x[::-1][0] = 7
np.add.at(x, [3], 1)
x.view('i8')[3] = 0
x.sort(); x[:] = x[::-1]
af.function(lambda a: a.__iadd__(1))(x)
x.shape = 2, 5; x[0, 3] = 7; x.shape = 10
""")


@WRITES
def test_an_element_is_what_it_was_when_it_was_taken(ctx, code):
    x = af.arange(10.0)
    assert [float(each) for each in elements(x)] == [*range(10)]
    taken = elements(x)
    exec(code, {"af": af, "np": np, "x": x})
    now = x.tolist()
    assert now != [*range(10)]
    for _ in range(2):
        assert [float(each) for each in elements(x)] == now
        assert [bool(each == n) for n, each in enumerate(taken)] == [True] * 10
        assert [float(each) for each in taken] == [*range(10)]


def test_a_row_keeps_its_elements_when_its_matrix_gets_another_shape(ctx):
    x = af.arange(12).reshape(2, 6).copy()
    row = x[1]
    x.shape = 6, 2
    assert [int(each) for _ in range(3) for each in elements(row)] == [*range(6, 12)] * 3


def test_a_few_elements_of_a_large_tensor_are_read_alone(ctx):
    x, before = af.arange(100_000.0), ctx.stats().bytes_received
    assert [float(x[i]) for i in range(10)] == [*range(10)]
    assert ctx.stats().bytes_received - before == 80


def test_a_known_element_is_not_read_in_a_cancelled_block_or_a_closed_context(cluster):
    with af.connect(cluster.address):
        x = af.arange(9)
        *_, last = parts = elements(x)
        assert [*map(int, parts)] == [*range(9)]
        with pytest.raises(af.CancelledError), af.CancellationManager() as manager:
            manager.cancel()
            int(last)
    with pytest.raises(af.ContextLostError):
        int(last)
