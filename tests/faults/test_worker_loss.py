"""Workers that die, go silent, come back, join, or are merely busy."""

import contextlib
import queue

import pytest

import afield as af
from afield_proto.v1.cluster_pb2 import WorkerReport
from daemons import until
from rig import Rig, frozen
from routes import ROUTES
from scenes import in_thread, minutes_of_work

MiB = 2**20


@pytest.fixture(scope="module")
def rig(module_daemons):
    return Rig(module_daemons, "--liveness-timeout", "4s", is_local=True)


def names(context):
    return [worker.name for worker in context.workers]


@contextlib.contextmanager
def cut_off(worker):
    with worker.inward.stalled(), worker.outward.stalled():
        yield


def test_a_worker_killed_within_a_copy_fails_it_and_its_successor_reads_nothing_old(rig):
    with rig.connect(shared_memory=False) as context:
        a, b = context.devices
        kept, old = af.arange(3, device=a).wait(), af.ones(32 * MiB, device=b).wait()
        line = rig.workers["a"].inward
        started = line.carried_bytes + MiB
        copy = old.to_device(a)
        until(lambda: line.carried_bytes > started)
        with line.stalled():
            rig.workers["b"].process.kill()
            rig.add_workers("b")
        for lost in (copy, old):
            with pytest.raises(af.WorkerLostError, match="worker b "):
                lost.wait()
        until(lambda: names(context) == ["a", "b"] and context.devices[1] is not b)
        assert (kept.to_device(context.devices[1]) + 1).tolist() == [1, 2, 3]
        for use in (old.numpy, lambda: old + 1, lambda: af.zeros(1, device=b)):
            with pytest.raises(af.WorkerLostError, match="worker b "):
                use()


def test_a_traced_function_sees_that_the_workers_have_changed(rig):
    with rig.connect() as context:
        x = af.zeros(())
        count = af.function(lambda x: x + len(context.workers))
        assert count(x).item() == 2
        rig.workers["b"].process.kill()
        until(lambda: names(context) == ["a"])
        assert count(x).item() == 1
        rig.add_workers("b")
        until(lambda: names(context) == ["a", "b"])
        assert count(x).item() == 2


@pytest.mark.parametrize(
    ("fault", "route"), [("frozen", "local"), ("frozen", "direct"), ("cut off", "relayed")]
)
@pytest.mark.script
def test_a_silent_worker_is_given_up_and_returns_as_a_new_incarnation(rig, fault, route):
    worker = rig.workers["b"]
    with rig.connect(**ROUTES[route]) as context:
        a, b = context.devices
        kept, old = af.arange(3, device=a).wait(), af.arange(3, device=b).wait()
        with frozen(worker.process.pid) if fault == "frozen" else cut_off(worker):
            for lost in (old.to_device(a), old):
                with pytest.raises(af.WorkerLostError, match=r"worker b .* stopped answering"):
                    lost.wait(timeout=20)
            assert (kept + 1).tolist() == [1, 2, 3]
        until(lambda: names(context) == ["a", "b"])
        assert context.workers[1].pid == worker.process.pid
        assert kept.to_device(context.devices[1]).tolist() == [0, 1, 2]
        assert worker.status().contexts[context.id].live_tensors <= 1
        with pytest.raises(af.WorkerLostError):
            old.numpy()


def test_an_open_context_uses_a_late_joiner_and_sigterm_takes_it_away_cleanly(rig):
    with rig.connect() as context:
        x, view_id = af.arange(3).wait(), context.view_id
        rig.add_workers("c")
        until(lambda: names(context) == ["a", "b", "c"])
        assert context.view_id > view_id
        assert (x.to_device(context.devices[2]) * 2).tolist() == [0, 2, 4]
        waiting = in_thread(minutes_of_work(context.devices[2]).wait)
        process = rig.workers.pop("c").process
        process.terminate()
        assert process.wait(30) == 0
        with pytest.raises(af.WorkerLostError, match=r"worker c .* shut down"):
            waiting.result(30)
        assert x.tolist() == [0, 1, 2]


def test_a_worker_that_a_direct_client_cannot_reach_is_lost_to_that_context_alone(rig):
    with rig.connect(**ROUTES["direct"]) as patient:
        spared = af.arange(3, device=patient.devices[1]).wait()
        with rig.connect(**ROUTES["direct"], transport_deadline="2s") as hasty:
            x = af.arange(3, device=hasty.devices[1]).wait()
            lost = pytest.raises(af.WorkerLostError, match=r"worker b .* nothing got through for 2")
            with rig.workers["b"].inward.stalled(), lost:
                x.wait(timeout=15)
        assert spared.tolist() == [0, 1, 2]


@pytest.mark.script
def test_a_copy_that_makes_no_progress_fails_at_the_transport_deadline(daemons):
    rig = Rig(daemons, worker_flags=["--transport-deadline", "2s"])
    a, b = rig.connect(shared_memory=False).devices
    x, kept = af.ones(MiB, device=a), af.arange(3, device=b).wait()
    # New connections lead nowhere, while the relay's goes on.
    rig.workers["b"].inward.target = None
    with pytest.raises(af.WorkerLostError, match="a cannot reach b: nothing got through for 2 s"):
        x.to_device(b).wait(timeout=30)
    assert (kept.tolist(), float(af.sum(x))) == ([0, 1, 2], MiB)


def test_word_of_a_contexts_end_is_not_lost_on_a_stale_registration(daemons):
    """After a one-sided break, the coordinator holds a call that its worker no longer reads."""
    rig, stale = Rig(daemons, workers=1), []
    stub = rig.coordinator_stub()
    # Which call wakes first is chance, so each round adds one.
    for _ in range(12):
        with rig.connect():
            x, reports = af.arange(3).wait(), queue.SimpleQueue()
            reports.put(WorkerReport(info=rig.workers["a"].status().info))
            daemons.callback(reports.put, None)
            stale.append(stub.start("Register", iter(reports.get, None)))
            next(stale[-1])
            assert x.tolist() == [0, 1, 2]
        rig.until_empty()


@pytest.mark.parametrize("route", ["local", pytest.param("direct", marks=pytest.mark.script)])
def test_a_stopped_worker_is_lost_at_the_transport_deadline_though_it_is_still_a_member(
    daemons, route
):
    address = daemons.up("--liveness-timeout", "10m").address
    patient, hasty, late = (
        daemons.connect(address, **ROUTES[route], transport_deadline=deadline)
        for deadline in ("10m", "1s", "1s")
    )
    spared, x = (af.arange(3, device=each.devices[0]).wait() for each in (patient, hasty))
    with frozen(patient.workers[0].pid):
        for unanswered in (x, af.arange(3, device=late.devices[0])):
            with pytest.raises(af.WorkerLostError, match="nothing got through for 1 s"):
                unanswered.wait(timeout=30)
    assert spared.tolist() == [0, 1, 2]


# A worker that holds the GIL for as many seconds as it reads on its standard input.
GIL_HOLDER = """
    import ctypes, sys, threading
    from afield_service.cli import main

    def hold():
        seconds = int(sys.stdin.readline())
        libc = ctypes.PyDLL(None)
        libc.write(1, b"holding\\n", 8)
        libc.sleep(seconds)
        print("let go")

    threading.Thread(target=hold, daemon=True).start()
    main()
"""


@pytest.mark.parametrize(
    ("liveness", "busy_s"),
    [
        pytest.param("2.5s", 6, marks=pytest.mark.script),
        pytest.param("10s", 60, marks=[pytest.mark.slow, pytest.mark.timeout(300)]),
    ],
)
def test_a_worker_that_holds_the_gil_keeps_its_tensors_and_its_name(daemons, liveness, busy_s):
    address = daemons.coordinator("--liveness-timeout", liveness).address
    worker = daemons.script(GIL_HOLDER, "worker", "--coordinator", address, "--name", "busy")
    contexts = [
        daemons.connect(address, **options, transport_deadline=liveness, timeout=60)
        for options in [*ROUTES.values()] * 2
    ]
    early = [af.arange(3, device=context.devices[0]).wait() for context in contexts[:3]]
    worker.tell(busy_s)
    worker.expect("holding")
    namesake = daemons.worker(address, "busy")
    late = [af.arange(3, device=context.devices[0]) for context in contexts[3:]]
    assert [(x + 1).tolist() for x in early + late] == [[1, 2, 3]] * 6
    worker.expect("let go")
    assert namesake.wait(60) != 0
    assert "taken by a live worker" in namesake.log
