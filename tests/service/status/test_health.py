"""When a cluster is degraded, what is then unknown, and when that clears."""

import os
import re
import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families

import afield as af
from afield_proto.v1.cluster_pb2 import ClusterStatus, WorkerInfo, WorkerStatus
from afield_service.coordinator.membership import Membership
from afield_service.coordinator.missing_workers import MISSED_S, SHUT_DOWN
from afield_service.coordinator.web import metrics
from afield_service.status.problems import problems_of
from daemons import afield, until
from rig import ENV, TOKEN, Rig, frozen
from watchers import status_now

KILLED = "its process has ended"


def samples(data):
    families = text_string_to_metric_families(metrics.render(data).decode())
    return {
        (sample.name.removeprefix("afield_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def join(members, name, number):
    members.join(WorkerInfo(name=name, incarnation=number, address=f"host:{number}"))


def cluster_of_two(expected=0):
    members = Membership(1, 0, grace_s=4, settle_s=10)
    members.missing.expected = expected
    join(members, "a", 1)
    join(members, "b", 2)
    return members


def problems(members, at_s):
    members.tick(at_s)
    status = ClusterStatus(
        workers=[WorkerStatus(info=info, answered=True) for info in members.workers],
        absences=members.missing.describe(),
        expected_workers=members.missing.expected,
    )
    return " ".join(problems_of(status))


@pytest.mark.parametrize(
    ("started_by_up", "reason", "is_fault_at_first", "is_fault_for_good"),
    [
        (0, SHUT_DOWN, False, False),
        (0, KILLED, True, False),
        (2, SHUT_DOWN, True, False),
        (2, KILLED, True, True),
    ],
)
def test_how_long_a_worker_is_missed(started_by_up, reason, is_fault_at_first, is_fault_for_good):
    members = cluster_of_two(started_by_up)
    members.lose(2, reason)
    told = problems(members, 60)
    assert (f"was lost 60 s ago: {reason}" in told) == bool(told) == is_fault_at_first
    assert ("or in 9 min" in told) == (is_fault_at_first and not is_fault_for_good)
    assert bool(problems(members, MISSED_S)) == is_fault_for_good
    join(members, "another", 3)
    assert not problems(members, MISSED_S)


def test_a_worker_that_returns_clears_its_own_loss_and_no_other():
    members = cluster_of_two()
    members.lose(1, KILLED)
    members.lose(2, KILLED)
    assert "No worker is left" in problems(members, 1)
    join(members, "b", 3)
    join(members, "b", 4)
    assert re.fullmatch(r"a \(process [^(]*", problems(members, 2))


def test_workers_that_up_started_are_missed_until_they_join():
    members = cluster_of_two(expected=3)
    assert "started 3 worker(s), and the cluster has 2" in problems(members, 10 * MISSED_S)
    join(members, "c", 3)
    assert not problems(members, 10 * MISSED_S)


@pytest.mark.script
def test_a_frozen_workers_figures_are_unknown_and_the_last_ones_have_their_age(daemons):
    rig = Rig(daemons, "--liveness-timeout", "10min")
    context = rig.connect()
    on_a, on_b = (af.zeros(2**17, device=device).wait() for device in context.devices)
    af.Variable(on_b, "weights", "model", device=on_b.device)
    with pytest.raises(IndexError):
        on_b[af.asarray([2**17], device=on_b.device)].wait()
    held_on_b = status_now(rig.address, TOKEN)["workers"][1]["held_bytes"]

    with frozen(rig.workers["b"].process.pid):
        data = status_now(rig.address, TOKEN)
        text = afield("status", "--address", rig.address, env=ENV).stdout
    a, b = data["workers"]
    assert data["health"] == "degraded" and "has not answered" in data["problems"][0]
    assert b["held_bytes"] is b["live_bytes"] is b["ops"] is b["failures"] is None
    assert b["last_known"]["held_bytes"] == held_on_b >= 2 * on_b.nbytes
    assert b["last_known"]["age_s"] >= b["silent_s"] >= 2
    assert data["memory"]["is_partial"] and data["memory"]["free_bytes"] == a["free_bytes"]
    holders = [(each["held_bytes"], each["unknown_on"]) for each in data["holders"]]
    assert holders == [(on_a.nbytes, ["b"]), (None, ["b"])]
    [failure] = data["failures"]
    assert failure["kind"] == "IndexError" and failure["age_s"] >= 2
    told = samples(data)
    assert {key[0]: value for key, value in told.items() if "b" in key} == {
        "worker_up": 0,
        "worker_silent_seconds": b["silent_s"],
    }
    assert told["healthy",] == 0 and told["silent_workers",] == 1 and ("memory_bytes",) not in told
    assert "is degraded" in text and "at least 1 MiB" in text and "0 bytes" not in text
    assert re.search(r"\nb .*unknown .*no answer for [\d.]+ s \(held 2 MiB, [\d.]+ s ago\)", text)
    until(lambda: status_now(rig.address, TOKEN)["health"] == "healthy")


@pytest.mark.script
def test_a_worker_that_is_given_up_stays_in_sight_until_it_is_back(daemons):
    rig = Rig(daemons, "--liveness-timeout", "4s", workers=1)
    with frozen(rig.workers["a"].process.pid):
        data = status_now(rig.address, TOKEN)
        assert data["health"] == "degraded" and data["memory"]["held_bytes"] is None
        data = until(lambda: (now := status_now(rig.address, TOKEN))["lost_workers"] and now)
    assert data["health"] == "degraded" and "stopped answering" in data["problems"][1]
    assert samples(data)["worker_up", "a"] == 0 and samples(data)["missing_workers",] == 1
    until(lambda: status_now(rig.address, TOKEN)["health"] == "healthy")


@pytest.mark.script
def test_a_restarted_coordinator_takes_nothing_for_zero_while_workers_may_yet_return(daemons):
    rig = Rig(daemons, "--liveness-timeout", "10min")
    held = af.zeros(10, device=rig.connect().devices[1]).wait()
    rig.kill_coordinator()
    with frozen(rig.workers["b"].process.pid):
        rig.start_coordinator()
        data = until(
            lambda: (x := status_now(rig.address, TOKEN))["workers"] and x["holders"] and x
        )
    assert "just restarted" in data["problems"][0] and ("memory_bytes",) not in samples(data)
    assert data["contexts"][0]["live_bytes"] is None
    until(lambda: status_now(rig.address, TOKEN)["memory"]["held_bytes"] == held.nbytes)


@pytest.mark.script
def test_up_misses_a_killed_worker_until_another_joins_which_may_leave_in_good_order(daemons):
    up = daemons.up(workers=2, env=ENV)

    def health():
        return status_now(up.address, TOKEN)["health"]

    assert health() == "healthy"
    os.kill(status_now(up.address, TOKEN)["workers"][1]["pid"], signal.SIGKILL)
    until(lambda: status_now(up.address, TOKEN)["lost_workers"])
    text = afield("status", "--address", up.address, env=ENV).stdout
    assert "degraded: 1 of 2 workers" in text and "joins in its place.\n" in text
    spares = [daemons.worker(up.address, name, env=ENV) for name in ("spare", "extra")]
    until(lambda: len(status_now(up.address, TOKEN)["workers"]) == 3)
    assert health() == "healthy"
    spares[1].terminate()
    until(lambda: len(status_now(up.address, TOKEN)["workers"]) == 2)
    assert health() == "healthy"
