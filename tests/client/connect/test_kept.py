"""Named contexts, and the tensors that they keep for their next client."""

import os
import time

import numpy as np
import pytest

import afield as af
from afield_proto.endpoint import tokens
from daemons import afield, until
from scenes import failing, in_thread, minutes_of_work
from watchers import status_now


@pytest.fixture(scope="module")
def cluster(module_daemons):
    return module_daemons.up("--allow-code", workers=2)


@pytest.fixture
def connect(cluster, daemons):
    with daemons.one_name(cluster, workers=2) as opened:
        yield opened


def names_on(cluster):
    return {x["name"]: x for x in status_now(cluster.address, tokens.default())["named_contexts"]}


def held_until(path):
    """A tensor of 1.0 whose op ends only when that file exists."""

    def one():
        while not os.path.exists(path):
            time.sleep(0.001)
        return 1.0

    return af.py_function(one, shape=(), dtype="float64")()


def test_the_next_client_finds_what_was_kept_and_nothing_else(connect):
    # From this size an upload stays in the shared memory that it came in.
    large = np.arange(2**21 + 5.0)
    with connect() as first:
        dropped = af.ones(1000)
        first.kept["large"] = large
        first.kept.update(far=af.arange(3, device=first.devices[1]), total=dropped.sum(), n=7)
    with connect() as second:
        assert (second.name, list(second.kept)) == (first.name, ["large", "far", "total", "n"])
        assert second.id != first.id
        np.testing.assert_array_equal(second.kept["large"].numpy(), large, strict=True)
        assert second.kept["far"].device == second.devices[1]
        assert (second.kept["far"].tolist(), second.kept["n"].item()) == ([0, 1, 2], 7)
        total = second.kept["total"]
        total += 1
        assert (float(total), float(second.kept["total"])) == (1001, 1000), "it is still a scalar"
        del total
        stats = second.stats()
        assert (stats.live_tensors, stats.live_bytes) == (4, large.nbytes + 24 + 8 + 8)
        assert "'far': int64[3]" in repr(second.kept)


def test_kept_tensors_still_share_their_memory_two_clients_later(connect):
    with connect() as context:
        x = af.zeros((4, 4))
        context.kept.update(x=x, row=x[1], frozen=af.broadcast_to(x[0], (2, 4)))
        context.kept["orphan"] = af.arange(6)[::2]
        x += 1
    with connect() as context:
        context.kept["column"] = context.kept["x"][:, 2]
    with connect() as context:
        x, row, column = (context.kept[key] for key in ("x", "row", "column"))
        # After so many reads the client has a copy of `x`, which a write to a view must outdate.
        assert [float(x[1, i]) for i in range(4)] == [1] * 4
        row *= 5
        column += 1
        assert [float(x[1, i]) for i in range(4)] == [5, 5, 6, 5]
        assert row.base is x and x.base is None
        assert context.kept["orphan"].base.tolist() == list(range(6))
        with pytest.raises(ValueError, match="read-only"):
            context.kept["frozen"][0] = 1


def test_a_new_shape_in_place_is_kept_too(connect):
    with connect() as context:
        context.kept["x"] = x = af.arange(4)
        x.resize((2, 3))
        x += 1
    assert connect().kept["x"].tolist() == [[1, 2, 3], [4, 1, 1]]


def test_a_variable_comes_back_as_one(connect):
    with connect() as context:
        w = af.Variable([1.0, 2.0], name="w")
        context.kept.update(w=w, same=w)
        w.assign_add(1)
    w = (context := connect()).kept["w"]
    assert isinstance(w, af.Variable) and w.name == "w" and context.kept["same"] is w
    with af.GradientTape() as tape:
        loss = af.sum(w * w)
    assert w.assign_sub(tape.gradient(loss, w)).tolist() == [-2, -3]


def test_failures_are_kept_with_their_lines(connect):
    with pytest.raises(IndexError), connect() as context:
        target = af.zeros(1)
        context.kept.update(bad=failing(), target=target, view=target[:], good=af.ones(2))
        target += context.kept["bad"]
        context._session.workers.settle(30)
    kept = connect().kept
    with pytest.raises(IndexError, match=r"(?s)scenes\.py.*1 write was skipped"):
        kept["view"].numpy()
    with pytest.raises(IndexError, match=r"scenes\.py"):
        kept["bad"].numpy()
    assert (kept["target"].tolist(), kept["good"].tolist()) == ([0], [1, 1])


@pytest.mark.parametrize("shared_memory", [True, False])
def test_queued_work_on_kept_tensors_runs_on_and_the_rest_does_not(
    connect, cluster, tmp_path, shared_memory
):
    with connect(shared_memory=shared_memory) as context:
        here, there = context.devices
        total = af.zeros(100_000, device=there)
        context.kept["total"] = total
        one = held_until(tmp_path / "go")
        needless = minutes_of_work(here), minutes_of_work(there)
        view = total[::2]
        for _ in range(3):
            view += (af.ones(50_000, device=here) * one).to_device(there)
        del needless
    until(lambda: names_on(cluster)[context.name]["is_busy"])
    with connect() as context:
        total = context.kept["total"]
        assert total.shape == (100_000,)
        with pytest.raises(TimeoutError):
            total.wait(timeout=0.01)
        context.kept["twice"] = total * 2
    (tmp_path / "go").touch()
    assert connect().kept["twice"][:3].tolist() == [6, 0, 6]


def test_a_write_reaches_a_kept_view_that_a_traced_function_has_yet_to_give(connect, tmp_path):
    with connect() as context:
        x, head = af.zeros(4), af.function(lambda a: a[:2])
        held_until(tmp_path / "go")
        context.kept["y"] = head(x)
        x += af.ones(4) * 2
    kept = connect().kept
    (tmp_path / "go").touch()
    assert kept["y"].tolist() == [2, 2]


def test_an_endless_loop_of_writes_to_what_is_not_kept_ends_with_its_client(connect):
    with connect() as context:
        context.kept["x"] = af.ones(2).wait()
        scratch = af.eye(1500)
        for _ in range(3000):
            scratch **= 1.0001
    assert connect().kept["x"].wait(timeout=20).tolist() == [1, 1]


def test_a_cancel_by_name_stops_the_work_that_a_client_has_left(connect, cluster):
    with connect() as context:
        context.kept.update(done=af.ones(2).wait(), endless=minutes_of_work())
    done = afield("cancel", context.name, "--address", cluster.address, "--reason", "enough")
    assert done.stdout == f"Cancelled the work of context {context.name!r}.\n", done.stderr
    kept = connect().kept
    with pytest.raises(af.CancelledError, match="enough"):
        kept["endless"].wait()
    assert kept["done"].tolist() == [1, 1]


def test_a_key_is_replaced_moved_and_deleted_for_good(connect, cluster):
    with connect() as context:
        context.kept.update(a=af.zeros(1000), b=af.zeros(1000), c=af.zeros(1000))
    with connect() as context:
        context.kept["a"] = af.ones(2)
        context.kept["b"] = af.ones(3, device=context.devices[1])
        assert context.kept.pop("c").shape == (1000,)
        assert context.stats().live_bytes == 16 + 24
    with connect() as context:
        assert {key: x.tolist() for key, x in context.kept.items()} == {"a": [1] * 2, "b": [1] * 3}
        del context.kept["a"], context.kept["b"]
    until(lambda: context.name not in names_on(cluster))
    assert not connect().kept


def test_the_same_name_in_one_process_is_the_same_context(connect, cluster):
    racing = [in_thread(connect) for _ in range(3)]
    first, x = racing[0].result(30), af.ones(2)
    assert all(each.result(30) is first for each in racing)
    with af.connect(cluster.address):
        assert connect() is first
        assert (
            af.connect(cluster.address.replace("127.0.0.1", "localhost"), name=first.name) is first
        )
        assert (x + af.ones(2)).tolist() == [2, 2]


def test_close_frees_a_name_and_its_client_is_told(connect, cluster):
    context = connect()
    context.kept["x"] = x = af.ones(2**20).wait()
    shown = afield("status", "--address", cluster.address).stdout
    assert f"as {context.name!r}" in shown and "x float64[1048576]" in shown
    done = afield("close", context.name, "--address", cluster.address)
    assert done.stdout == f"Closed context {context.name!r}, and freed its 1 kept tensor(s).\n"
    assert status_now(cluster.address, tokens.default())["memory"]["held_bytes"] == 0
    with pytest.raises(af.ContextLostError, match="afield close"):
        x.numpy()
    assert connect() is not context and not connect().kept


def test_mistakes_name_their_cause(connect, cluster):
    context = connect()
    context.kept["weights"] = 1
    with pytest.raises(KeyError, match=r"'wieghts' is not kept.*keeps 'weights'"):
        context.kept["wieghts"]
    for key, kind in (
        (3, TypeError),
        ("", ValueError),
        ("a\nb", ValueError),
        ("x" * 101, ValueError),
    ):
        with pytest.raises(kind, match="a key is text of 1 to 100"):
            context.kept[key] = 1
    with pytest.raises(TypeError, match="cannot hold dtype"):
        context.kept.update(fine=2, text="abc")
    with pytest.raises(ValueError, match="at most 10000"):
        context.kept.update(dict.fromkeys(map(str, range(10_000)), 0))
    with pytest.raises(af.TracingError):
        af.function(lambda x: context.kept.update(x=x))(af.ones(1))
    with af.connect(cluster.address) as unnamed:
        assert (unnamed.name, dict(unnamed.kept)) == (None, {})
        with pytest.raises(ValueError, match='name="NAME"'):
            unnamed.kept["x"] = af.ones(1)
        with pytest.raises(af.WrongContextError):
            context.kept["x"] = af.ones(1)
        context.kept["array"] = np.ones(1)
    assert list(context.kept) == ["weights", "array"]
    for name in (" heat", "-x", ""):
        with pytest.raises(ValueError, match="a name is text"):
            af.connect(cluster.address, name=name)
