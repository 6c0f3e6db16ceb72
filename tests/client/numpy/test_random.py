import copy
import inspect
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import afield as af
from afield._dispatch import apply_many
from afield.numpy import random
from afield_core.ops import random as ops
from differential.agreement import assert_same, evaluate, lines
from differential.refusals import builtin_class
from scenes import minutes_of_work

LARGE = 9000
ARRAYS = {
    "p": np.array([0.2, 0.5, 0.3]),
    "m": np.arange(12.0).reshape(4, 3),
    "n": np.array(5),
    "long": np.arange(LARGE * 2.0).reshape(-1, 2),
}
# Each is drawn with `s` as no size, a small one and a large one.
SIZED = lines("""
    beta(2, 3, s); binomial(9, 0.3, s); chisquare(3, s); choice(7, s); choice([4, 5.5], size=s)
    choice(3, s, p=[0.2, 0.5, 0.3]); choice(10_000, s, False); choice(p, s); choice(3, s, True, p)
    dirichlet([1, 2], s); exponential(scale=2, size=s); f(2, 3, s); gamma(2, 3, s); random(s)
    geometric(0.3, s); gumbel(1, 2, s); hypergeometric(9, 8, 7, s); laplace(size=s); zipf(2, s)
    logistic(1, size=s); lognormal(0, 2, s); logseries(0.5, s); multinomial(5, [0.5, 0.5], s)
    multivariate_normal([0, 1], [[2, 1], [1, 2]], s, "raise", tol=1e-6); normal(n, 2, s)
    negative_binomial(3, 0.5, s); noncentral_chisquare(2, 3, s); noncentral_f(2, 3, 4, s)
    pareto(2, s); poisson(30, s); power(2, s); rayleigh(2, s); standard_cauchy(s); wald(1, 2, s)
    standard_exponential(s); standard_gamma(2, s); standard_normal(size=s); standard_t(3, s)
    triangular(0, 1, 3, s); uniform(-1, 2, s); vonmises(0, 2, s); weibull(2, s)
    permutation(s or 1); poisson(np.ones(s or ())); permutation(np.arange(s or 1))
""")
SIZED_NEW = lines("""
    integers(9, size=s); integers(-3, 3, s, np.int8, True); integers(2**64, None, s, np.uint64)
    random(s, np.float32); standard_normal(s, "f4"); standard_exponential(s, "f4", "inv")
    standard_gamma(2, s, dtype="f4"); multivariate_hypergeometric([3, 4], 5, s, method="count")
    multivariate_normal([0, 1], np.eye(2) + 1, s, method="eigh"); permuted(np.arange(s or 1))
    choice(10_000, s, replace=False, shuffle=False); random(out=xp.zeros(s or ()))
""")
SIZED_LEGACY = lines("""
    randint(9, size=s); randint(-3, 3, s, np.int8); randint(2**64, None, s, np.uint64); tomaxint(s)
    rand(*[s] * bool(s)); randn(*[s, 1] * bool(s)); random_sample(s); random_integers(5, size=s)
    uniform(2, 1, s); randint(2, size=s, dtype=bool); random_integers(2, 5, s)
""")
WITH_TENSORS = lines("""
    normal(m, p); normal([p[0], 2], size=(n, 2)); random(n); binomial(n, p); dirichlet(p)
    multinomial(n, p); multivariate_normal(p, xp.eye(3)); permutation(m); permutation(n[()])
    permutation(long); shuffle(m); shuffle(long); choice([p[0], p[1]], 3); choice(n, n); random(())
    choice(p, 2, False, p); choice(long[:, 0], LARGE, False); choice(2, 3, p=[p[1], p[1]])
""")
WITH_TENSORS_NEW = lines("""
    choice(m); choice(m, 2, axis=1); shuffle(m, 1); permutation(m, axis=1); permuted(m.T)
    permuted(long, axis=0, out=long); random(out=m.T); standard_gamma(p, out=m); integers(n, [7, 9])
    standard_normal(out=long); standard_exponential((4, 3), method="inv", out=m)
""")
REFUSED = lines("""
    normal(0, -1); normal(0, -1, LARGE); normal(0, -p); normal(p, 1, 2); random(-1); random(2.5)
    choice(3, LARGE, False); choice(3, LARGE, p=p * 2); choice(0, LARGE); beta(1, size=LARGE)
    normal(0, 1, LARGE, 4); normal(0, loc=1, size=LARGE); normal(size=LARGE, dtype="f4")
    normal("a", size=LARGE); poisson(1e30, LARGE); binomial(p, 0.5); multinomial(3, p * 3)
    multivariate_normal(p, -xp.eye(3), None, "raise"); shuffle(n); dirichlet(m); choice(m[:0, 0], 2)
""")
KINDS = ["Generator", "RandomState"]


def pair(kind, algorithm="PCG64"):
    return [getattr(xp, kind)(getattr(np.random, algorithm)(7)) for xp in (random, np.random)]


def assert_alike(actual, expected):
    if isinstance(expected, np.ndarray):
        assert_same(actual, expected, tolerance=0)
    else:
        assert (type(actual), actual) == (type(expected), expected)


def assert_in_step(ours, numpys):
    """The spare normal and the spare 32 bits are part of the state."""
    assert (ours.normal(), ours.bytes(4)) == (numpys.normal(), numpys.bytes(4))


def compare(draw, ours, numpys, **names):
    expression = f"rng.{draw}, {'long' if 'long' in draw else 'm'}"
    names |= {"np": np, "LARGE": LARGE}
    with af.forbid_downloads(), warnings.catch_warnings(action="ignore"):
        actual = evaluate(expression, af, ARRAYS, rng=ours, **names)
    expected = evaluate(expression, np, ARRAYS, rng=numpys, **names)
    for both in zip(actual, expected, strict=True):
        assert_alike(*both)
    assert_in_step(ours, numpys)


def cases(both, new, legacy=()):
    return [
        (kind, draw)
        for kind, own in zip(KINDS, [new, legacy], strict=True)
        for draw in [*both, *own]
    ]


@pytest.fixture(autouse=True)
def global_state_is_restored():
    state = np.random.get_state()
    yield
    np.random.set_state(state)


@pytest.mark.parametrize(("kind", "draw"), cases(SIZED, SIZED_NEW, SIZED_LEGACY))
def test_draws_of_each_size_equal_numpys(ctx, kind, draw):
    generators = pair(kind)
    for size in (None, 3, LARGE):
        compare(draw, *generators, s=size)


@pytest.mark.parametrize(("kind", "draw"), cases(WITH_TENSORS, WITH_TENSORS_NEW))
def test_draws_with_tensors_equal_numpys_and_download_nothing(ctx, kind, draw):
    compare(draw, *pair(kind))


def test_every_name_is_there_and_every_method_is_compared():
    assert set(np.random.__all__) <= vars(random).keys()
    assert random.set_bit_generator is np.random.set_bit_generator
    for kind in KINDS:
        draws = cases(SIZED + WITH_TENSORS, SIZED_NEW, SIZED_LEGACY)
        compared = {draw.partition("(")[0] for each, draw in draws if each == kind}
        public = {name for name in vars(getattr(np.random, kind)) if name[0] != "_"}
        assert public - compared <= {
            *lines("bit_generator; bytes; get_state; seed; set_state; spawn")
        }


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.4.0", reason="it has no signatures")
def test_the_parameters_of_af_random_are_numpys():
    def parameters(kind, name):
        found = inspect.signature(getattr(kind, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in found]

    for name in vars(af.random.Generator).keys() & vars(random.Generator).keys():
        if name[0] != "_":
            assert parameters(af.random.Generator, name) == parameters(np.random.Generator, name)


@pytest.mark.parametrize(("kind", "draw"), cases(REFUSED, ["permuted(m, 1)"], ["shuffle(m, 1)"]))
def test_bad_arguments_raise_what_numpy_does_and_draw_nothing(ctx, kind, draw):
    ours, numpys = pair(kind)
    with pytest.raises((ValueError, TypeError)) as refusal:
        evaluate(f"rng.{draw}", np, ARRAYS, rng=pair(kind)[1], LARGE=LARGE)
    with pytest.raises(builtin_class(refusal.value)):
        evaluate(f"rng.{draw}", af, ARRAYS, rng=ours, LARGE=LARGE)
    assert_in_step(ours, numpys)


@pytest.mark.parametrize("algorithm", ops.ALGORITHMS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_large_draw_sends_only_the_state_of_any_bit_generator(ctx, kind, algorithm):
    ours, numpys = pair(kind, algorithm)
    for _ in range(2):
        assert_in_step(ours, numpys)
        before = ctx.stats()
        sample = ours.normal(size=100_001)
        after = ctx.stats()
        assert after.bytes_sent - before.bytes_sent < 10_000
        assert after.reads - before.reads == 1
        assert_alike(sample, numpys.normal(size=100_001))


def test_a_bit_generator_that_workers_lack_draws_on_the_client(ctx):
    class Own(np.random.PCG64):
        pass

    ours, numpys = random.Generator(Own(1)), np.random.Generator(Own(1))
    for draw in ("random(LARGE)", "shuffle(long)"):
        compare(draw, ours, numpys)


def test_small_draws_and_shuffles_do_not_wait(ctx):
    rng, x, before = random.default_rng(0), af.ones((50, 2)), ctx.stats().reads
    rng.random(1000), random.randn(3, 3), rng.shuffle(x), rng.choice(x, 5), random.permutation(x)
    assert ctx.stats().reads == before


def test_scalars_need_no_connection():
    program = """if True:
        from afield._runtime import open_contexts
        from afield.numpy import random
        rng = random.default_rng(0)
        rng.normal(scale=2), rng.choice([1, 2], p=[0.5, 0.5]), random.rand()
        random.choice(["a"], 2), rng.bytes(3), random.RandomState(0).bytes(3)
        assert not open_contexts.opened
    """
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("kind", KINDS)
def test_what_a_tensor_cannot_hold_is_numpys_own(ctx, kind):
    def outcomes(rng):
        items, array, tensors = [*"abcdef"], np.arange(LARGE), [af.asarray(i) for i in range(5)]
        for each in (items, array, tensors):
            rng.shuffle(each)
        drawn = rng.choice(items, LARGE), rng.permutation([None, 1, "a"]), array
        assert {type(each) for each in drawn} == {np.ndarray}
        return [each.tolist() for each in drawn], items, [*map(int, tensors)]

    assert outcomes(pair(kind)[0]) == outcomes(pair(kind)[1])


def test_out_is_returned_whether_tensor_or_array(ctx):
    for out in (af.zeros(3), np.zeros(3), np.zeros(LARGE)):
        assert random.default_rng(0).random(out=out) is out


def test_a_failed_draw_leaves_its_out_alone(ctx):
    out = af.ones((2, 2))
    with pytest.raises(ValueError, match="shape"):
        random.default_rng(0).standard_gamma(-out, out=out)
    assert out.tolist() == [[1, 1], [1, 1]]


def test_legacy_functions_interleave_with_numpy_and_libraries(ctx):
    stats, datasets = pytest.importorskip("scipy.stats"), pytest.importorskip("sklearn.datasets")

    def program(module):
        module.seed(3)
        drawn = [module.randn(), module.randn(LARGE + 1), np.random.randn(), module.ranf(2)]
        drawn += [float(datasets.make_blobs(5)[0].sum()), module.sample(LARGE), stats.norm.rvs()]
        state = module.get_state()
        drawn += [module.randint(5, size=LARGE), module.bytes(3)]
        module.set_state(state)
        return [*drawn, module.choice(9, 2), np.random.rand()]

    for both in zip(program(random), program(np.random), strict=True):
        assert_alike(*both)


def test_libraries_take_these_generators_and_get_arrays(ctx):
    stats, datasets = pytest.importorskip("scipy.stats"), pytest.importorskip("sklearn.datasets")

    def program(module):
        return [
            stats.gamma.rvs(2, size=LARGE, random_state=module.default_rng(0)),
            datasets.make_classification(random_state=module.RandomState(0))[0],
        ]

    with af.forbid_downloads():
        for ours, numpys in zip(program(random), program(np.random), strict=True):
            assert type(ours) is np.ndarray
            np.testing.assert_array_equal(ours, numpys)


@pytest.mark.parametrize("kind", KINDS)
def test_generators_pickle_and_copy_and_numpys_count_as_instances(kind):
    ours, numpys = pair(kind)
    assert_in_step(ours, numpys)
    for twin in (pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours)):
        assert type(twin) is type(ours)
        assert_in_step(twin, copy.deepcopy(numpys))

    class Users(type(ours)):
        pass

    assert isinstance(numpys, type(ours)) and isinstance(ours, type(numpys))
    assert not isinstance(ours, Users) and not isinstance(3, type(ours))


def test_default_rng_and_spawn_give_generators_of_tensors(ctx):
    ours, numpys = pair("Generator")
    assert random.default_rng(ours) is ours
    assert_alike(ours.spawn(2)[1].random(2), numpys.spawn(2)[1].random(2))
    assert_alike(random.default_rng(numpys).random(2), np.asarray(ours.random(2)))
    assert_in_step(ours, numpys)


def test_a_tensor_serves_as_a_seed(ctx):
    def program(module, seeds):
        module.seed(seeds[0])
        made = module, module.default_rng([seeds[1], 1]), module.RandomState(seeds)
        return [each.random() for each in made]

    assert program(random, af.arange(3)) == program(np.random, np.arange(3))


def test_in_a_py_function_the_functions_are_numpys(ctx):
    for name in np.random.__all__:
        assert pickle.loads(pickle.dumps(getattr(random, name))) is getattr(random, name)
    seed, rand = random.seed, random.rand

    def draw():
        seed(1)
        drawn = rand(LARGE)
        assert type(drawn) is np.ndarray
        return drawn

    assert_alike(af.py_function(draw)(), np.random.RandomState(1).rand(LARGE))


def test_threads_never_get_the_same_numbers(ctx):
    sizes = [LARGE, 1, 5] * 8
    random.seed(3)
    with ThreadPoolExecutor(4) as pool:
        draws = [*pool.map(lambda n: (np.random if n == 1 else random).rand(n), sizes)]
    assert_same(af.sort(af.concat(draws)), np.sort(np.random.RandomState(3).rand(sum(sizes))))


@pytest.mark.parametrize(
    "draw", ["random(LARGE)", "shuffle(long)", "zipf(1e9, LARGE)", "choice(10**6, 1, False)"]
)
def test_a_cancelled_draw_leaves_the_state_alone(ctx, draw):
    ours, numpys = pair("RandomState")
    with pytest.raises(af.CancelledError), af.CancellationManager(timeout=0.2):
        # With this exponent, NumPy's legacy loop never ends.
        if "zipf" not in draw:
            minutes_of_work()
        evaluate(f"rng.{draw}", af, ARRAYS, rng=ours, LARGE=LARGE)
    compare("random(LARGE)", ours, numpys)


def test_a_draw_over_the_memory_limit_leaves_the_state_alone():
    ours, numpys = pair("RandomState")
    with af.connect(workers=1, memory_limit="64MiB"):
        wide = af.ones((2, 1000))
        for draw in (
            lambda: ours.random(10**8),
            lambda: ours.choice(10**8, 2, replace=False),
            lambda: ours.choice(wide, 10**5),
        ):
            with pytest.raises(af.ResourceExhaustedError):
                draw()
        compare("random(LARGE)", ours, numpys)


@pytest.mark.parametrize("kind", KINDS)
def test_a_tape_follows_a_scale_and_refuses_a_shape(ctx, kind):
    ours, numpys = pair(kind, "MT19937")
    slope = af.grad(lambda scale: ours.normal(0, scale))(af.asarray(2.0))
    assert float(slope) == numpys.normal()
    with pytest.raises(af.GradientError, match=r"random\.weibull.*stop_gradient"):
        af.grad(lambda a: ours.weibull(a).sum())(af.ones(3))


@pytest.mark.parametrize(
    "draw",
    lines("""
        random(); random(3); random(LARGE); normal(p, 2); permutation(m); choice(3, 4, p=p)
        multivariate_normal(p, m.T @ m); permutation(long)
    """),
)
@pytest.mark.parametrize("is_global", [False, True])
def test_a_traced_function_draws_anew_on_each_call(ctx, draw, is_global):
    ours, numpys = (random, np.random.RandomState(7)) if is_global else pair("Generator")
    random.seed(7)
    source = f"lambda p, m, long: xp.asarray(rng.{draw})"
    traced = af.function(eval(source, {"rng": ours, "xp": af, "LARGE": LARGE}))
    plain = eval(source, {"rng": numpys, "xp": np, "LARGE": LARGE})
    arrays = [ARRAYS[name] for name in ("p", "m", "long")]
    for _ in range(3):
        assert_same(traced(*map(af.asarray, arrays)), plain(*arrays))


def test_a_traced_function_refuses_a_draw_that_would_wait(ctx):
    with pytest.raises(af.TracingError, match=r"af\.random"):
        af.function(lambda lam: random.poisson(lam))(af.ones(3))


@pytest.mark.parametrize(
    ("algorithm", "place", "word"),
    [("PCG64", 1, 0), ("MT19937", -1, 625), ("MT19937", slice(624), 0), ("Philox", -5, 5)],
)
def test_a_worker_refuses_a_forged_state(ctx, algorithm, place, word):
    state = ops.pack_state(getattr(np.random, algorithm)(0))
    state[place] = word
    with pytest.raises(ValueError, match="no generator has such a state"):
        apply_many(ops.NORMAL, state, 0, 1, size=(2,), source=(algorithm, False))[0].wait()
    with pytest.raises(ValueError, match="a bit generator is one of"):
        ops.NORMAL.kernel(np, state, 0, 1, size=(2,), source=("seed", False))


def test_a_checkpoint_restores_a_generator(ctx, tmp_path):
    rng = random.default_rng(1)
    af.save(tmp_path / "saved", {"rng": rng})
    first = rng.random(LARGE)
    af.load(tmp_path / "saved", into={"rng": rng})
    assert af.array_equal(rng.random(LARGE), first)
