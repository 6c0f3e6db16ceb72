"""With no lease given, a client that sleeps keeps its tensors."""

import time

import pytest

import afield as af
import usage
from afield_core.errors import ContextLostError
from afield_proto.v1.cluster_pb2 import Lease
from afield_service.coordinator.leases import Leases
from daemons import until
from rig import ENV, Rig, frozen

pytestmark = pytest.mark.script

CLIENT = """
    import sys
    import afield as af

    def endless():
        return af.sum(af.broadcast_to(af.ones(10**5), (10**7, 10**5)))

    af.connect(sys.argv[1], cluster_deadline=3, transport_deadline=3)
    x = af.ones(5 * 2**20).wait()
    exec(sys.argv[2])
    print("ready")
    input()
    try:
        print("sum", float(af.sum(x)))
        print("result", result)
    except af.ContextLostError as error:
        print("lost:", error)
"""


@pytest.fixture(scope="module")
def rig(module_daemons):
    flags = "--liveness-timeout", "4s", "--silent-after", "2s"
    return Rig(
        module_daemons, *flags, workers=1, worker_flags=("--memory-limit", "64MiB"), is_local=True
    )


@pytest.fixture
def start_client(rig, daemons):
    def start(work="result = None"):
        client = daemons.script(CLIENT, rig.front.address, work, env=ENV)
        client.expect("ready")
        return client

    yield start
    daemons.close()
    rig.until_empty()


def until_silent(rig):
    until(lambda: any(context.silent_s for context in rig.status().contexts))


def test_a_sleeping_clients_needless_work_stops_and_its_tensors_stay(rig, start_client):
    client, pid = start_client("result = endless()"), rig.workers["a"].process.pid
    usage.until_busy(pid, 0.1)
    with frozen(client.pid):
        usage.until_idle(pid)
        # Past its own deadlines too.
        until(lambda: rig.status().contexts[0].silent_s > 4)
    client.tell()
    assert client.wait(60) == 0, client.log
    assert "sum 5242880.0\nresult <CancelledError: the client was silent" in client.log


def test_work_that_its_tensors_depend_on_goes_on_until_it_is_known_to_have_exited(
    rig, start_client
):
    client, pid = start_client("x += endless()"), rig.workers["a"].process.pid
    usage.until_busy(pid, 0.1)
    with frozen(client.pid):
        until_silent(rig)
        usage.until_busy(pid, 0.5)
        client.kill()
        rig.until_empty()
    usage.until_idle(pid)


def test_its_memory_goes_to_a_context_that_needs_it_but_named_state_stays(rig, start_client):
    client = start_client("af.Variable(42, 'w', 'silent')")
    with rig.connect():
        with pytest.raises(af.ResourceExhaustedError):
            af.ones(5 * 2**20).wait()
        with frozen(client.pid):
            until_silent(rig)
            with pytest.raises(af.ResourceExhaustedError):
                af.ones(9 * 2**20).wait()
            af.ones(2**20).wait()
            assert len(rig.workers["a"].status().contexts) == 2
            until(lambda: fits(5 * 2**20))
            until(lambda: len(rig.status().contexts) == 1)
        assert int(af.Variable(0, "w", "silent")) == 42
    client.tell()
    client.expect("lost: .*another context needed its memory")


def fits(size):
    try:
        return af.ones(size).wait() is not None
    except af.ResourceExhaustedError:
        return False


def test_a_client_that_has_woken_gives_way_to_nobody(rig, start_client):
    client = start_client()
    with frozen(client.pid):
        until_silent(rig)
    until(lambda: not rig.status().contexts[0].silent_s)
    with rig.connect():
        assert not fits(5 * 2**20)
    client.tell()
    client.expect("sum 5242880.0")


def test_a_dormant_context_ends_when_its_retention_does():
    leases = Leases()
    context = leases.adopt(Lease(context_id=1, duration_s=60, retention_s=43200), now=0)
    assert (leases.expire(70), leases.lapse(70), leases.lapse(71)) == ([], [context], [])
    assert leases.expire(43259) == []
    assert leases.expire(43261) == [context] and not leases.dormant
    with pytest.raises(ContextLostError, match="kept for 43200 s more"):
        leases.find(1, None)


def test_time_spent_suspended_does_not_count_against_a_wait(rig, daemons):
    client = daemons.script(
        """
        import sys, time
        import afield as af

        af.connect(sys.argv[1])
        result = af.sum(af.broadcast_to(af.ones(10**5), (10**7, 10**5)))
        result = result + 1
        try:
            print("waiting")
            result.wait(timeout=3)
        except TimeoutError:
            print("gave up at", time.monotonic())
        """,
        rig.address,
        env=ENV,
    )
    client.expect("waiting")
    usage.until_busy(rig.workers["a"].process.pid, 0.05)
    with frozen(client.pid):
        until(lambda: rig.status().contexts[0].silent_s > 3.5)
        woken_at = time.monotonic()
    assert float(client.expect(r"gave up at (\S+)\n")[1]) > woken_at + 0.5
    assert client.wait(60) == 0


def test_workers_on_one_host_share_its_memory(daemons):
    rig = Rig(daemons, workers=1)

    def limits():
        return [worker.memory_limit_bytes for worker in rig.status().workers]

    (whole,) = limits()
    rig.add_workers("b")
    until(lambda: limits() == [pytest.approx(whole / 2)] * 2)
    rig.workers["b"].process.terminate()
    until(lambda: limits() == [whole])
