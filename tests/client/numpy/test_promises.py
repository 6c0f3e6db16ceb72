"""NumPy's functions keep afield's promises: gradients, cancels, memory limits and few waits."""

import numpy as np
import pytest

import afield as af
import afield.numpy as anp
from afield._dispatch import apply
from afield.testing import check_gradients
from afield_core.ops import by_name, layout
from differential.snippets import lines
from scenes import in_thread
from usage import until_busy, until_idle

RNG = np.random.default_rng(0)
X, V = RNG.uniform(1, 2, (3, 4)), np.cumsum(RNG.uniform(0.5, 1, 4))
MASK = np.arange(12).reshape(3, 4) % 3 != 1


def function_of(code):
    return eval(f"lambda x, v: ({code})", {"np": np, "anp": anp, "mask": MASK})


@lines("""
np.gradient(x, v[0]), np.gradient(x, v, axis=1, edge_order=2), np.trapezoid(x, v), np.ediff1d(v)
np.polyval(v, x), np.polyadd(v, x[0, 1:]), np.polyder(v), np.polyint(v), np.vander(v), np.sinc(x)
np.rot90(x), np.block([[x], [v]]), np.resize(v, (3, 3)), np.diagflat(v), np.hsplit(x, 2)
np.select([mask], [x], v), np.compress([1, 0, 1], x, 0), anp.r_[v, 1], anp.c_[v, v], x.flat[1::3]
np.sum(x, where=mask), np.max(x, 0, where=mask, initial=0), np.prod(x, initial=2), x.std(where=mask)
np.mean(x, 1, where=mask), np.nancumsum(x), np.average(x, 1, v, True), np.sort(x, kind='stable')
np.add.outer(v, x), np.multiply.reduce(x), np.add.accumulate(x), np.add(x, v, dtype=float)
np.linalg.multi_dot([x, x.T, x, v]), np.matvec(x, v), np.linalg.svd(x, compute_uv=False)
np.linalg.tensorsolve(x[:, 1:], v[1:]), np.linalg.qr(x.T, 'r'), np.einsum(x, [0, 1], v, [1])
np.linalg.pinv(x), np.partition(x, 0, axis=anp.arange(2)[0])
np.logspace(v[0], 1, 3), np.linspace(v, 9, 3, retstep=True), np.meshgrid(v, v, sparse=True)
np.hstack([v, v], dtype=float)
anp.asfortranarray(x), np.take(v, [7], mode='wrap'), np.divmod(x, v)[1], np.degrees(x)
""")
def test_a_composition_has_a_gradient(ctx, code):
    check_gradients(function_of(code), X, V, order=1, traced=False)


@lines("""
np.i0(x)
np.polyfit(v, x[0], 1)
np.hypot.reduce(x)
np.cov(x, aweights=v)
np.unwrap(v, period=x[0, 0])
x.getfield('f8')
x.view('f4')
anp.lib.stride_tricks.as_strided(x, (2,), (8,))
""")
def test_the_rest_says_that_it_has_none(ctx, code):
    with pytest.raises(af.GradientError, match=r"no gradient|raw memory"):
        af.grad(lambda *given: function_of(code)(*given).sum())(af.asarray(X), af.asarray(V))


@lines("""
np.gradient(x), np.partition(x, 1), np.unwrap(x), np.sum(x, where=mask), np.hypot.reduce(x)
np.add.outer(v, v), np.add.at(v, [0], 1), np.add(x, 1, out=x, where=mask), np.modf(x), x.view('i8')
np.put(x, [1], 2), np.putmask(x, mask, 0), np.lib.stride_tricks.sliding_window_view(x, 2, 0)
np.shape(x), np.zeros_like(x), np.select([x > 1], [x]), anp.hanning(8), anp.mgrid[:2, :2], x.flat[3]
""")
def test_a_call_whose_shapes_are_known_does_not_wait(ctx, code):
    x, v, reads = af.asarray(X), af.asarray(V), ctx.stats().reads
    function_of(code)(x, v)
    assert ctx.stats().reads == reads
    ctx.sync()


@lines("""
np.roots(anp.arange(1.0, 6000))
np.logaddexp.reduce(np.broadcast_to(v, (10**10, 4)))
np.nanquantile(anp.ones((600_000, 2)), 0.5, axis=1)
np.polymul(anp.ones(10**6), anp.ones(10**6))
np.einsum('i,j,k->', *[anp.ones(5000)] * 3, out=anp.zeros(()), casting='no')
""")
def test_a_cancel_stops_a_long_call_and_the_tensors_stay(client, code):
    x, v, manager = af.asarray(X), af.asarray(V), af.CancellationManager()

    def call():
        with manager:
            function_of(code)(x, v).wait()

    running = in_thread(call)
    until_busy(client.workers[0].pid)
    manager.cancel()
    with pytest.raises(af.CancelledError):
        running.result(60)
    until_idle(client.workers[0].pid)
    assert v.tolist() == V.tolist()


@lines("""
np.vander(v, 10**9)
np.resize(v, 10**10)
np.add.outer(anp.ones(10**5), anp.ones(10**5))
np.histogram2d(v, v, 10**5)
np.histogramdd(x, 500)
np.unpackbits(v.astype('u1'), count=10**10)
np.insert(np.broadcast_to(v, (10**6, 4)), [0] * 10**4, 0, 1)
np.geomspace(v, 9, 10**9)
np.geomspace(anp.ones((10**5, 1)), anp.ones(10**5), 1)
np.clip(anp.ones((10**5, 1)), anp.ones(10**5), 5, dtype=float)
np.polyfit(v, v, 10**9)
np.cov(anp.ones((10**5, 2)), fweights=[1, 2])
np.roots(anp.ones(10**5))
np.choose(anp.zeros((10**5, 1), int), [anp.ones(10**5)])
np.matmul(anp.ones((10**5, 1)), anp.ones((1, 10**5)), dtype=float)
np.union1d(np.broadcast_to(v, (10**9, 4)), v)
np.percentile(anp.ones((10**5, 2)), anp.ones(10**5), 1, weights=[1, 2], method='inverted_cdf')
np.einsum('i,j', anp.ones(10**5), anp.ones(10**5), dtype=float)
np.concatenate([np.broadcast_to(v, (10**9, 4))], dtype='f4')
np.add.reduceat(anp.ones((2, 10**5)), anp.zeros(10**5, int))
np.linalg.svd(anp.ones((10**5, 1)), hermitian=False)
anp.hanning(10**10)
anp.tril_indices(10**6)
anp.mgrid[:10**5, :10**5]
""")
def test_a_result_beyond_the_memory_limit_is_refused_before_it_is_made(limited, code):
    x, v = af.asarray(X), af.asarray(V)
    with pytest.raises(af.ResourceExhaustedError, match="memory limit"):
        result = function_of(code)(x, v)
        (result[0] if isinstance(result, tuple) else result).wait()
    assert v.tolist() == V.tolist()


@pytest.fixture(scope="module")
def limited_cluster(module_daemons):
    return module_daemons.up("--memory-limit", "200MiB")


@pytest.fixture
def limited(limited_cluster):
    with af.connect(limited_cluster.address) as context:
        yield context


@pytest.mark.parametrize(
    ("name", "arguments", "keywords", "error"),
    [
        ("ufunc.__call__", ("load", ("operand", 0)), (), KeyError),
        ("ufunc.__call__", ("sqrt", ("operand", 0), False), ("where",), ValueError),
        ("clip", (("operand", 0), 0, 1, False), ("where",), ValueError),
        ("cumsum", (("operand", 0), 0, "O"), (), TypeError),
    ],
)
def test_a_worker_calls_only_listed_names_and_gives_only_numbers_that_it_has_computed(
    name, arguments, keywords, error
):
    with pytest.raises(error):
        by_name.more_ops()[name].kernel(np, V, arguments=arguments, keywords=keywords)


def test_a_poisoned_tensor_is_whole_again_once_narrower_views_have_overwritten_it(ctx):
    x = af.arange(1, 5)
    x **= af.asarray([1, 1, -1, 1])
    x[:2] = 0
    bytes_ = apply(layout.VIEW_AS, x, dtype=np.dtype("u1"))
    bytes_[16:31] = 0
    with pytest.raises(ValueError, match="negative"):
        x.wait()
    bytes_[31] = 0
    assert x.tolist() == [0] * 4
