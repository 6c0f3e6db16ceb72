import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import afield as af
from differential.agreement import assert_same, evaluate, lines
from differential.refusals import builtin_class

ARRAYS = {"p": np.array([0.2, 0.5, 0.3]), "m": np.arange(12.0).reshape(4, 3), "n": np.array(5)}
DRAWS = lines("""
    random(); random((2, 3), xp.float32); standard_normal(5); standard_normal(3, xp.float32)
    integers(10); integers(-3, 3, 7, xp.int8, True); integers(n, [7, 90]); integers(2**63, size=2)
    integers(2, size=9, dtype=bool); integers(2**64, size=2, dtype=xp.uint64); integers(0, size=0)
    uniform(-1, p); normal(m, p); normal(1, 2, (2, 0)); lognormal(size=n); exponential(p, (2, 3))
    laplace(size=3); logistic(p); gumbel(0, p); gamma(p, 2); beta(p, 2); chisquare(3, 4)
    standard_t(n, 4); binomial(n, p); poisson(m); geometric(p); multinomial(9, p, 2)
    dirichlet(p, 2); multivariate_normal(p, xp.eye(3), 4); permutation(6)
    permutation(p.argmax() + 3)
    permutation(m, axis=1); shuffle(m); shuffle(m, axis=1); choice(5); choice(m, 2, False)
    choice(3, (2, 4), p=p); choice(m, 5, p=[0.1, 0.1, 0.8], axis=1); choice([4, 5, 6], 2)
    choice(2, 3, p=[p[1], p[1]]); f(p, 2); hypergeometric(n, nbad=4, nsample=[2, 3]); logseries(p)
    negative_binomial(n, p); noncentral_chisquare(2, p); noncentral_f(2, 3, p, (2, 3)); pareto(p)
    power(a=2, size=3); rayleigh(); standard_cauchy(3); triangular(0, p, 1); vonmises(p, 2)
    wald(p, 1); weibull(p); zipf(2, 4); standard_gamma(p, None, xp.float32)
    standard_exponential(3, method="inv"); standard_gamma(p, out=m); random(out=m.T)
    standard_normal(3, out=m[1]); standard_exponential(out=m); permuted(m); permuted(m.T)
    permuted(m, axis=1, out=m); permuted(m.T, out=m.reshape(3, 4)); bytes(0).hex(); bytes(9).hex()
    multivariate_hypergeometric([3, 4, 5], n, 2); multivariate_hypergeometric([3, 4], 5, 2, "count")
    multivariate_normal(p, xp.eye(3) + 1, 2, "raise", 1e-6, method="cholesky")
""")
REFUSED = lines("""
    normal(0, -1); normal(p, 1, 2); random(-1); random(2.5); random(2, xp.int32); integers(0)
    integers(5, 2); integers(300, dtype=xp.int8); integers(3, dtype=float); binomial(3, 1.5)
    choice(3, 4, False); choice(3, p=[1, 1, 1]); choice(4, p=p); choice(0); dirichlet(m)
    multivariate_normal(p, m); permutation(m, 2); poisson(-1); zipf(1); wald(1); f(1, 2, a=3)
    random(3, out=m); random(dtype=xp.float32, out=m); standard_gamma(-1, out=m); permuted(m, out=p)
    standard_gamma(p, dtype=int); permuted(m, axis=2); random(out=xp.broadcast_to(p, (2, 3)))
    multivariate_normal([0, 0], [[1, 2], [2, 1]], check_valid="raise"); triangular(1, 0, 2)
    multivariate_hypergeometric([1, 2], 4); multivariate_hypergeometric([1, 2], 1, method="other")
""")


@pytest.mark.parametrize("draw", DRAWS)
def test_a_draw_and_the_stream_after_it_equal_numpys(ctx, draw):
    expression = f"rng.{draw}, rng.integers(99, size=3, dtype=xp.int32), rng.random(2), m"
    with af.forbid_downloads():
        actual = evaluate(expression, af, ARRAYS, rng=af.random.default_rng(7))
    assert_same(actual, evaluate(expression, np, ARRAYS, rng=np.random.default_rng(7)), tolerance=0)


def test_every_distribution_is_compared():
    public = {name for name in vars(af.random.Generator) if not name.startswith("_")}
    assert public - {draw.partition("(")[0] for draw in DRAWS} == {"device", "spawn"}
    assert {name for name in vars(np.random.Generator) if name[0] != "_"} - public == {
        "bit_generator"
    }


@pytest.mark.parametrize("draw", REFUSED)
def test_bad_parameters_are_refused_at_the_call_and_draw_nothing(ctx, draw):
    with pytest.raises((ValueError, TypeError)) as refusal:
        evaluate(f"rng.{draw}", np, ARRAYS, rng=np.random.default_rng(7))
    rng = af.random.default_rng(7)
    with pytest.raises(builtin_class(refusal.value)):
        evaluate(f"rng.{draw}", af, ARRAYS, rng=rng)
    assert float(rng.random()) == np.random.default_rng(7).random()


def test_a_draw_that_fails_on_the_worker_leaves_the_stream_where_it_was(ctx):
    rng = af.random.default_rng(7)
    failed = rng.normal(0, af.asarray(-1.0))
    with pytest.raises(ValueError, match="scale"):
        failed.numpy()
    assert float(rng.random()) == np.random.default_rng(7).random()
    ctx.sync()


def test_draws_move_no_data_and_stay_on_the_generators_device(ctx):
    rng = af.random.default_rng(1, device=ctx.devices[1])
    before = ctx.stats()
    with af.device(ctx.devices[0]):
        sample = rng.normal(size=100_000)
    after = ctx.stats()
    assert sample.device == rng.device == ctx.devices[1]
    assert (after.reads, after.bytes_copied) == (before.reads, before.bytes_copied)
    assert after.bytes_sent - before.bytes_sent < 1000


def test_spawned_generators_equal_numpys(ctx):
    ours, numpys = (xp.random.default_rng([1, 2]).spawn(2) for xp in (af, np))
    assert_same([rng.random(3) for rng in ours], [rng.random(3) for rng in numpys])


def test_generators_without_a_seed_differ(ctx):
    assert not af.array_equal(af.random.default_rng().random(4), af.random.default_rng().random(4))


def test_threads_that_share_a_generator_never_get_the_same_numbers(ctx):
    rng = af.random.default_rng(3)
    with ThreadPoolExecutor(4) as pool:
        draws = list(pool.map(lambda _: rng.random(), range(200)))
    assert_same(af.sort(af.stack(draws)), np.sort(np.random.default_rng(3).random(200)))


def test_a_generator_is_not_pickled(ctx):
    with pytest.raises(TypeError, match="Keep its seed"):
        pickle.dumps(af.random.default_rng(0))
