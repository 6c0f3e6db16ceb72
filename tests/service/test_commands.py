"""The `afield` command."""

import os
import signal

import psutil
import pytest

import afield as af
from daemons import afield, free_address, is_running, status, until


def test_workers_may_start_first_join_late_and_share_out_the_cores(daemons):
    address = free_address()
    early = daemons.worker(address, "zebra")
    until(lambda: psutil.Process(early.pid).net_connections())
    daemons.coordinator(listen=address)
    context = daemons.connect(address, workers=1)
    view_id, [alone] = context.view_id, status(address)["workers"]

    late = daemons.start(early.args[:4], {"AFIELD_COORDINATOR": address, "AFIELD_NAME": "ant"})
    until(lambda: len(context.workers) == 2)
    assert [(w.name, w.pid) for w in context.workers] == [("zebra", early.pid), ("ant", late.pid)]
    assert context.view_id > view_id
    assert af.ones(1).to_device(context.devices[1]).tolist() == [1]
    assert [worker.name for worker in daemons.connect(address).workers] == ["ant", "zebra"]
    share = max(1, min(alone["threads"], len(os.sched_getaffinity(0)) // 2))
    until(lambda: [worker["threads"] for worker in status(address)["workers"]] == [share] * 2)
    context.close()


def test_status_lists_workers_and_contexts_as_json_and_as_text(cluster, client):
    x = af.zeros(1000, device=client.devices[1]).wait()
    data = status(cluster.address)
    assert data["view_id"] == client.view_id
    assert [(w["name"], w["pid"]) for w in data["workers"]] == [
        (worker.name, worker.pid) for worker in client.workers
    ]
    [mine] = [context for context in data["contexts"] if int(context["id"], 16) == client.id]
    assert (mine["live_tensors"], mine["live_bytes"]) == (1, x.nbytes)
    text = afield("status", env={"AFIELD_ADDRESS": cluster.address}).stdout
    assert mine["id"] in text and all(worker.name in text for worker in client.workers)


@pytest.mark.parametrize("command", ["coordinator", "worker", "up"])
def test_a_port_in_use_is_named_and_its_owner_goes_on(cluster, client, command):
    env = {"AFIELD_COORDINATOR": cluster.address}
    done = afield(command, "--listen", cluster.address, env=env)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    for detail in (cluster.address, "in use", "--listen"):
        assert detail in done.stderr
    assert af.ones(1).tolist() == [1]


def test_status_names_an_address_where_nothing_listens():
    address = free_address()
    done = afield("status", "--address", address)
    assert done.returncode == 1 and address in done.stderr and "Traceback" not in done.stderr


def test_a_malformed_flag_is_named():
    done = afield("coordinator", "--listen", "127.0.0.1:http")
    assert done.returncode == 2 and "--listen" in done.stderr and "HOST:PORT" in done.stderr


def test_a_second_worker_cannot_take_a_live_ones_name(cluster, client):
    done = afield("worker", "--coordinator", cluster.address, "--name", client.workers[0].name)
    assert done.returncode == 1 and "--name" in done.stderr
    assert af.ones(1).tolist() == [1]


def test_up_ends_cleanly_with_its_workers_on_ctrl_c(daemons):
    up = daemons.up()
    family = psutil.Process(up.pid).children(recursive=True)
    os.killpg(up.pid, signal.SIGINT)
    assert up.wait() == 0 and "Traceback" not in up.log
    until(lambda: family and not any(is_running(member.pid) for member in family))
