"""A container and a name mean one thing in the cluster, whatever joins, dies or restarts."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import afield as af
from afield_proto.v1.cluster_pb2 import Holding
from afield_service.coordinator.name_listing import explain_absence
from daemons import free_address, until
from rig import Rig, frozen


def device(context, name):
    return until(lambda: [w.devices[0] for w in context.workers if w.name == name])[0]


def value_of(resource):
    return af.py_function(int)(resource).item()


@pytest.mark.script
def test_names_are_found_after_a_join_and_a_restart_and_a_loss_is_told(daemons):
    rig = Rig(
        daemons, "--liveness-timeout", "3s", workers=0, worker_flags=["--allow-code"], is_local=True
    )
    rig.add_workers("m")
    early = rig.connect()
    first = af.Variable(42, "w", "c")
    made_by = value_of(af.resource("r", os.getpid, "c"))

    rig.add_workers("a")
    late = rig.connect()
    assert late.devices[0].name == "a/cpu"
    assert af.Variable(0, "w", "c").item() == 42
    assert value_of(af.resource("r", os.getpid, "c")) == made_by

    def create(context, name):
        return af.Variable(0, name, "race", device=context.devices[0]).assign_add(1).wait()

    with ThreadPoolExecutor(2) as pool:
        for name in map(str, range(10)):
            raced = list(pool.map(create, (early, late), (name, name)))
            assert [each.item() for each in raced] == [2, 2]

    # The holder is the last to come back to the new coordinator.
    rig.kill_coordinator()
    with ThreadPoolExecutor(1) as pool:
        with frozen(rig.workers["m"].process.pid):
            rig.start_coordinator()
            until(lambda: rig.status().workers)
            found = pool.submit(af.Variable, 0, "w", "c", device=device(late, "a"))
            until(lambda: rig.workers["a"].status().activities[late.id].op)
        assert found.result().item() == 42

    # It dies while there is no coordinator to see that.
    rig.kill_coordinator()
    rig.workers["m"].process.kill()
    rig.start_coordinator()
    for _ in range(2):
        with pytest.raises(af.WorkerLostError, match=r"'w' in container 'c' was on worker m.*disc"):
            af.Variable(0, "w", "c")
    assert value_of(af.resource("r", os.getpid, "c")) != made_by
    af.Variable.discard("w", "c")
    assert af.Variable(7, "w", "c").item() == 7

    # A handle of the lost one leaves its successor alone.
    until(lambda: len(early.workers) == 1)
    first.delete()
    assert af.Variable(0, "w", "c").item() == 7
    for context in (early, late):
        with pytest.raises(af.WorkerLostError):
            context.sync()


def test_a_worker_that_was_given_up_brings_back_what_nobody_has_discarded(daemons):
    rig = Rig(daemons, "--liveness-timeout", "2s", is_local=True)
    context = rig.connect()
    _, discarded = (af.Variable(42, name, "c", device=device(context, "b")) for name in "xy")
    with frozen(rig.workers["b"].process.pid):
        until(lambda: len(context.workers) == 1)
        with pytest.raises(af.WorkerLostError, match="stopped answering"):
            af.Variable(0, "x", "c")
        with pytest.raises(af.WorkerLostError, match="stopped answering"):
            af.Variable.find("x", "c")
        discarded.delete()
        af.Variable(7, "y", "c")
    back = device(context, "b")
    assert [af.Variable(0, name, "c", device=back).item() for name in "xy"] == [42, 7]
    until(lambda: rig.workers["b"].status().container_bytes == {"c": 8})
    with pytest.raises(af.WorkerLostError):
        context.sync()


def test_a_new_cluster_at_a_fixed_port_takes_a_name_before_its_liveness_timeout(daemons):
    cluster = daemons.up("--listen", free_address(), "--liveness-timeout", "10m")
    daemons.connect(cluster.address)
    with af.CancellationManager(timeout=60):
        assert af.Variable(42, "w", "c").item() == 42


@pytest.mark.parametrize("length", [1, 990])
def test_the_list_of_what_exists_is_bounded_and_counts_the_rest(length):
    wanted, names = Holding(container="c", name="w"), [f"{n}{'x' * length}" for n in range(500)]
    assert explain_absence(wanted, []).endswith("The cluster has no shared variables.")

    text = explain_absence(wanted, [Holding(container="c", name=name) for name in names])
    shown, rest = re.fullmatch(r".*It has (.*) and (\d+) more\.", text).groups()
    assert len(shown.split(", ")) + int(rest) == 500 and len(text) < 1200

    text = explain_absence(
        wanted, [Holding(container=c, name=n) for c in names for n in names[:20]]
    )
    rest = re.fullmatch(r".*which has none.* more\) and (\d+) more\.", text)[1]
    assert text.count("(") + int(rest) == 500 and len(text) < 1200
