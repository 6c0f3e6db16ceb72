"""Pickled tensors: stored, and on their way through a pool of processes."""

import inspect
import pickle
import pickletools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import afield as af
from afield_core import errors


def test_a_stored_pickle_loads(ctx):
    x, v = pickle.loads(Path(__file__).with_name("stored.pickle").read_bytes())
    assert (type(x), x.tolist()) == (af.Tensor, [0, 1, 2])
    assert (type(v), v.name, v.tolist()) == (af.Variable, "w", [1.5, 2.5])


def test_a_pickle_names_only_public_paths_of_afields(ctx):
    pickled = pickle.dumps([af.ones(1), af.Variable(1, "w")], 2)
    named = {each for op, each, _ in pickletools.genops(pickled) if op.name == "GLOBAL"}
    assert {each for each in named if "afield" in each} == {
        "afield.pickling load_tensor",
        "afield.pickling load_variable",
    }


@pytest.mark.parametrize("name", errors.BY_NAME)
def test_an_error_pickles_by_its_public_name_and_a_stored_one_loads(name):
    stored = pickle.loads(f"cafield_core.errors\n{name}\n(Vwhy\ntR.".encode())
    assert (type(stored), stored.args) == (getattr(af, name), ("why",))
    assert pickle.dumps(stored, 0).startswith(f"cafield\n{name}\n".encode())


def test_a_pickle_of_a_function_or_of_stats_names_a_public_path(ctx):
    functions = [each for each in map(vars(af).get, af.__all__) if inspect.isfunction(each)]
    for each in [*functions, ctx.stats(), af.RetracingWarning]:
        assert b"afield._" not in (pickled := pickle.dumps(each))
        assert pickle.loads(pickled) == each


def test_with_no_context_a_thread_gets_an_error():
    with ThreadPoolExecutor(1) as pool, pytest.raises(af.NoContextError):
        pool.submit(af.pickling.load_tensor, np.arange(3)).result()


UNLOADABLE = """
    import multiprocessing, pickle, sys
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np, pytest, afield as af

    with multiprocessing.get_context("fork").Pool(1) as pool:
        with af.connect(sys.argv[1]):
            old = af.Variable([1.0], "reshaped", "pickles")
            pickled = pickle.dumps([af.arange(3), af.Variable([1.0], "w"), old])
            old.delete()
            new = af.Variable([1.0, 2.0], "reshaped", "pickles")
            with ThreadPoolExecutor(1) as threads, pytest.raises(ValueError, match="of shape"):
                threads.submit(pickle.loads, pickled).result()
            *_, shared = pool.apply(pickle.loads, [pickled])
            for use in (np.asarray, float, str, pickle.dumps, af.sum, lambda v: v.item()):
                with pytest.raises(ValueError, match="of shape"):
                    use(shared)
            new.delete()

        with pytest.raises(af.NoContextError):
            pickle.loads(pickled)
        x, v, shared = pool.apply(pickle.loads, [pickled])

    assert isinstance(x, np.ndarray) and (x + 1).sum().numpy() == 6
    assert type(pickle.loads(pickle.dumps(x.astype(str)))) is np.ndarray
    assert (v.value + 1).tolist() == [2]
    with pytest.raises(AttributeError, match="no 'assign', because no context"):
        v.assign(0)
    with pytest.raises(ValueError, match="read-only"):
        shared += 1
"""


def test_what_cannot_be_loaded_raises_in_a_thread_and_does_not_hang_a_pool(ctx, daemons):
    env = {"AFIELD_TOKEN": ctx._session.route.access.token}
    client = daemons.script(UNLOADABLE, ctx.address, env=env)
    assert client.wait(100) == 0, client.log


POOLS = """
    import multiprocessing, sys
    from concurrent.futures import ProcessPoolExecutor
    import afield as af

    def square(x):
        return x * x, x.numpy().tolist()

    def total(x):
        return af.sum(x)

    def same(x):
        return x

    def connect_and_count(address):
        af.connect(address)
        return af.arange(3)

    if __name__ == "__main__":
        method, address = multiprocessing.get_context(sys.argv[1]), sys.argv[2]
        with af.connect(address):
            tensors = [af.asarray([n, 3]) for n in (1, 2)]
            with (
                method.Pool(1, same, tensors[:1]) as pool,
                ProcessPoolExecutor(1, method) as executor,
            ):
                for each in (pool, executor):
                    for x, values in each.map(square, tensors):
                        print(type(x).__name__, x.tolist(), values)
                    try:
                        list(each.map(total, tensors))
                    except af.AfieldError as error:
                        print(error)
                print(repr(pool.apply(same, [af.Variable(1, "w")]))[:12])
        if sys.argv[1] == "spawn":
            with method.Pool(1) as pool:
                print("with no context", pool.apply(connect_and_count, [address]).tolist())
                pool.close()
                pool.join()
"""


@pytest.mark.parametrize(
    ("method", "cause"),
    [("fork", "gRPC does not survive"), ("spawn", "no context"), ("forkserver", "no context")],
)
def test_a_pool_takes_and_gives_tensors_and_an_op_there_says_why_it_cannot_run(
    ctx, daemons, method, cause
):
    env = {"AFIELD_TOKEN": ctx._session.route.access.token}
    client = daemons.script(POOLS, method, ctx.address, env=env)
    assert client.wait(100) == 0, client.log
    lines = client.log.splitlines()
    assert lines.count("Tensor [1, 9] [1, 3]") == lines.count("Tensor [4, 9] [2, 3]") == 2
    assert sum(cause in line for line in lines[:6]) == 2
    assert "Variable('w'" in lines
    assert method != "spawn" or "with no context [0, 1, 2]" in lines


@pytest.mark.script
def test_scikit_learn_gives_the_same_with_two_jobs_as_with_one(ctx, daemons):
    source = """
        import sys, numpy as np, sklearn, afield as af
        from sklearn.linear_model import Ridge
        from sklearn.model_selection import cross_val_predict

        with af.connect(sys.argv[1]):
            # Above a mebibyte, joblib passes an array as a mapped file.
            x = af.random.default_rng(0).normal(size=(40_000, 4))
            for is_dispatched in (False, True):
                sklearn.set_config(array_api_dispatch=is_dispatched)
                one, two = (
                    cross_val_predict(Ridge(solver="svd"), x, x[:, 0] ** 3, cv=2, n_jobs=n)
                    for n in (1, 2)
                )
                print(type(two).__name__, np.allclose(np.asarray(one), np.asarray(two)))
    """
    env = {"AFIELD_TOKEN": ctx._session.route.access.token}
    client = daemons.script(source, ctx.address, env=env)
    assert client.wait(100) == 0, client.log
    assert "ndarray True\nTensor True" in client.log
