"""A coordinator that is killed, frozen, stopped, or started again."""

import pytest

import afield as af
from daemons import until
from rig import Rig, frozen
from routes import ROUTES
from scenes import in_thread, minutes_of_work


@pytest.fixture(scope="module")
def rig(module_daemons):
    return Rig(module_daemons, is_local=True)


@pytest.mark.parametrize("route", ROUTES)
def test_a_restart_loses_no_tensor_and_no_op_and_the_view_id_rises(rig, route):
    with rig.connect(**ROUTES[route]) as context:
        first, second = context.devices
        counter, other = af.zeros((), dtype=af.int64).wait(), af.arange(3, device=second).wait()
        view_id = context.view_id
        for step in range(2000):
            counter += 1
            if step == 1000:
                rig.kill_coordinator()
        read = in_thread(int, counter.to_device(second) + other[2])
        rig.start_coordinator()
        assert read.result(60) == 2002
        until(lambda: context.view_id > view_id)
        assert context.devices == [first, second]
        context.sync()
    rig.until_empty()


def test_a_context_that_had_used_no_worker_survives_a_restart(rig):
    with rig.connect():
        rig.kill_coordinator()
        x = af.arange(4)
        rig.start_coordinator()
        assert int(af.sum(x)) == 6


def test_the_view_id_rises_across_a_restart_that_no_client_saw(rig):
    view_id = rig.status().view_id
    rig.kill_coordinator()
    rig.start_coordinator()
    with rig.connect() as context:
        assert context.view_id > view_id


@pytest.mark.script
def test_a_frozen_coordinator_is_named_and_no_worker_is_blamed(rig):
    with rig.connect(**ROUTES["relayed"], cluster_deadline="4s", transport_deadline="1s"):
        x = af.arange(3).wait()
        lost = pytest.raises(af.ContextLostError, match=r"coordinator .* cluster deadline of 4 s")
        with frozen(rig.coordinator.pid), lost:
            # Well short of the time that a connection's own defaults would take.
            x.wait(timeout=15)


@pytest.mark.script
def test_a_coordinator_gone_for_good_fails_waiting_calls_and_workers_free_the_memory(daemons):
    rig = Rig(daemons, "--lease", "3s", workers=1, is_local=True)
    rig.connect(cluster_deadline="1s")
    af.arange(3).wait()
    waiting = in_thread(minutes_of_work().wait)
    rig.kill_coordinator()
    with pytest.raises(af.ContextLostError, match=r"coordinator .* cluster deadline of 1 s"):
        waiting.result(30)
    until(lambda: not rig.workers["a"].status().contexts)


def test_sigterm_exits_cleanly_and_the_clients_hear_why(daemons):
    rig = Rig(daemons, workers=1, is_local=True)
    rig.connect(cluster_deadline="1s")
    af.arange(3).wait()
    waiting = in_thread(minutes_of_work().wait)
    rig.coordinator.terminate()
    assert rig.coordinator.wait(30) == 0
    with pytest.raises(af.ContextLostError, match="coordinator was shut down"):
        waiting.result(30)
    with pytest.raises(af.ClusterUnreachableError):
        rig.connect(timeout="100ms")
    assert "Traceback" not in rig.coordinator.log
