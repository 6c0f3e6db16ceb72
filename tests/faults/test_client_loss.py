"""Clients that die, pause, or stop reading."""

import pytest

import afield as af
import usage
from daemons import until
from rig import ENV, Rig, frozen
from routes import ROUTES

CLIENT = """
    import sys
    import afield as af
    from scenes import minutes_of_work

    address, lease = sys.argv[1:]
    context = af.connect(address, lease=lease)
    x = af.ones(2**20).wait()
    print("ready")
    if input() == "work":
        minutes_of_work().wait()
    try:
        print("sum", float(af.sum(x)))
    except af.ContextLostError as error:
        print("lost:", error)
    with af.connect(address):
        print("again", int(af.sum(af.arange(4))))
"""


@pytest.fixture(scope="module")
def rig(module_daemons):
    return Rig(module_daemons, "--liveness-timeout", "4s", workers=1, is_local=True)


@pytest.fixture
def start_client(rig, daemons, pytestconfig):
    def start(lease):
        env = ENV | {"PYTHONPATH": str(pytestconfig.rootpath / "tests")}
        client = daemons.script(CLIENT, rig.address, lease, env=env)
        client.expect("ready")
        return client

    return start


@pytest.mark.parametrize("lease", ["2s", pytest.param("60s", marks=pytest.mark.slow)])
def test_a_killed_clients_work_stops_and_its_memory_is_freed_with_its_lease(
    rig, start_client, lease
):
    client, worker = start_client(lease), rig.workers["a"]
    client.tell("work")
    usage.until_busy(worker.process.pid)
    client.kill()
    until(lambda: not worker.status().contexts, 90)
    usage.until_idle(worker.process.pid)
    assert not rig.status().contexts


@pytest.mark.script
@pytest.mark.parametrize("coordinator_restarts", [False, True])
def test_a_client_that_returns_after_its_lease_is_told_so_and_can_connect_again(
    rig, start_client, coordinator_restarts
):
    client = start_client("2s")
    with frozen(client.pid):
        rig.until_empty()
        if coordinator_restarts:
            rig.kill_coordinator()
            rig.start_coordinator()
    client.tell()
    client.expect("lost: .*lease.* expired")
    client.expect("again 6")
    assert client.wait(60) == 0, client.log


def test_a_client_that_is_cut_off_within_its_lease_loses_nothing(rig):
    with rig.connect(**ROUTES["relayed"]):
        x = af.arange(3).wait()
        with rig.front.stalled():
            y = x + 1
            with pytest.raises(TimeoutError):
                # Longer than the coordinator keeps a connection that answers no ping.
                y.wait(timeout=2.5)
        assert y.tolist() == [1, 2, 3]
