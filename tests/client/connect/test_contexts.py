"""Connecting, several clients, and what a client must not do."""

import re
import time

import numpy as np
import pytest

import afield as af
from daemons import free_address, status, until
from routes import ROUTES
from scenes import in_thread


def test_an_op_with_no_context_says_how_to_connect():
    for op in (lambda: af.ones(2), lambda: af.asarray([1]), lambda: af.add(1, 2)):
        with pytest.raises(af.NoContextError, match=r"af\.connect\("):
            op()


@pytest.mark.script
def test_an_address_where_nothing_listens_is_named_within_ten_seconds():
    address, started = free_address(), time.monotonic()
    with pytest.raises(af.ClusterUnreachableError, match=f"(?s){re.escape(address)}.*afield up"):
        af.connect(address)
    assert time.monotonic() - started < 10


@pytest.mark.parametrize("address", ["127.0.0.1:port", "127.0.0.1:99999", "a b", 7410, "7410"])
def test_a_malformed_address_shows_the_right_form(address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        af.connect(address)


@pytest.mark.parametrize("workers", [0, -1, 1.5, "2", True, 10**6])
def test_a_bad_number_of_workers_is_refused(workers):
    with pytest.raises(ValueError, match="workers"):
        af.connect(workers=workers)


def test_too_few_workers_is_an_error_that_says_how_to_add_one(cluster):
    with pytest.raises(af.ClusterUnreachableError, match=r"2 of 3.*afield worker"):
        af.connect(cluster.address, workers=3, timeout=1)


@pytest.mark.parametrize("form", ["{}", " {}\r\n", "GRPC://{}/"])
def test_the_address_comes_from_the_environment_as_people_type_it(cluster, monkeypatch, form):
    monkeypatch.setenv("AFIELD_ADDRESS", form.format(cluster.address))
    with af.connect() as context:
        assert context.address == cluster.address
        assert af.ones(1).tolist() == [1]


def test_a_proxy_variable_does_not_capture_the_traffic(cluster, monkeypatch):
    for name in ("http_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, f"http://{free_address()}")
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    with af.connect(cluster.address):
        assert af.ones(1).tolist() == [1]


def test_the_newest_open_context_is_the_default(cluster, client):
    def one():
        return af.ones(1)

    assert one().device is client.devices[0]
    with af.connect(cluster.address) as newer:
        assert newer.id != client.id
        assert one().device is newer.devices[0]
    assert one().device is client.devices[0]


@pytest.mark.parametrize(
    "data", [["a"], "text", np.array([object()]), [None], np.array([0], "M8[s]"), {1: 2}]
)
def test_a_dtype_that_is_not_numeric_is_refused_with_those_that_are(ctx, data):
    with pytest.raises(TypeError, match=r"cannot hold dtype.*float32"):
        af.asarray(data)


@pytest.mark.parametrize("dtype", [object, str])
def test_no_op_makes_a_dtype_that_is_not_numeric(ctx, dtype):
    for op in (lambda: af.zeros(2, dtype=dtype), lambda: af.ones(2).astype(dtype)):
        with pytest.raises(TypeError, match="cannot hold dtype"):
            op()


def test_a_tensor_of_a_closed_context_says_so(cluster, client):
    with af.connect(cluster.address) as closed:
        x, device = af.ones(2), closed.devices[1]
    closed.close()
    for use in [
        x.numpy,
        x.wait,
        lambda: x + 1,
        lambda: af.ones(2) + x,
        lambda: x.to_device(client.devices[0]),
        lambda: af.ones(2, device=device),
        closed.sync,
        closed.stats,
    ]:
        with pytest.raises(af.ContextLostError, match=r"was closed.*af\.connect"):
            use()
    assert x.shape == (2,) and "closed" in repr(x)


def test_tensors_of_two_contexts_do_not_mix_and_neither_is_harmed(cluster, client):
    mine = af.ones(2)
    with af.connect(cluster.address) as other:
        theirs = af.zeros(2)
        for mix in [
            lambda: mine + theirs,
            lambda: mine.to_device(other.devices[0]),
            lambda: mine.__setitem__(..., theirs),
        ]:
            with pytest.raises(af.WrongContextError, match=r"numpy\(\)"):
                mix()
        assert (mine.tolist(), theirs.tolist()) == ([1, 1], [0, 0])


def test_clients_with_the_same_tensor_ids_see_only_their_own(cluster, daemons):
    source = """
        import sys
        import afield as af
        context = af.connect(sys.argv[1], direct=True, shared_memory=sys.argv[2] == "1")
        x = af.full(2, int(sys.argv[2])).to_device(context.devices[1]).wait()
        print("ready")
        input()
        print("holds", x.tolist(), context.stats().live_tensors)
    """
    scripts = {value: daemons.script(source, cluster.address, value) for value in (1, 2)}
    for script in scripts.values():
        script.expect("ready")
    for value, script in scripts.items():
        script.tell()
        script.expect(re.escape(f"holds [{value}, {value}] 1"))


def test_many_contexts_open_work_and_close_at_once(cluster):
    def visit(value):
        with af.connect(cluster.address, **[*ROUTES.values()][value % 3]) as context:
            x = af.full(2, value, device=context.devices[0]).to_device(context.devices[1])
            return context.id, int(x.sum())

    ids, sums = zip(*[f.result() for f in [in_thread(visit, n) for n in range(16)]], strict=True)
    assert len(set(ids)) == 16 and sums == tuple(range(0, 32, 2))
    until(lambda: not {int(c["id"], 16) for c in status(cluster.address)["contexts"]} & set(ids))
