"""`afield close`, the commands that the status offers, and the lines of failed copies."""

import os
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import afield as af
from daemons import afield, until
from proxy import Bottleneck
from rig import ENV, TOKEN, Rig, frozen
from routes import ROUTES
from watchers import status_now

pytestmark = pytest.mark.script
MIB = 2**20
CLOSED = r"an operator closed it with `afield close`"
HOLDER = """
    import sys
    import afield as af

    route = sys.argv[2]
    context = af.connect(
        sys.argv[1], workers=2, direct=route == "direct", shared_memory=route == "local"
    )
    held = [af.ones(2**24, device=device).wait() for device in context.devices]
    print("context", context.id)
    input()
    try:
        print("sum", float(af.sum(held[1])))
    except af.ContextLostError as error:
        print("lost:", error)
"""


@pytest.fixture(scope="module")
def rig(module_daemons):
    flags = "--silent-after", "2s", "--liveness-timeout", "10min"
    return Rig(module_daemons, *flags, worker_flags=("--memory-limit", "200MiB"), is_local=True)


@pytest.fixture
def client(rig):
    with af.connect(rig.address, workers=2, token=TOKEN) as context:
        yield context


def close(rig, *arguments):
    return afield("close", *arguments, "--address", rig.address, env=ENV)


@pytest.mark.parametrize("route", ROUTES)
def test_closing_a_frozen_client_frees_every_worker_and_tells_it_why(rig, daemons, client, route):
    holder, mine = daemons.script(HOLDER, rig.address, route, env=ENV), af.ones(1).wait()
    context_id = holder.expect(r"context (\w+)")[1]
    workers = [psutil.Process(worker.process.pid) for worker in rig.workers.values()]
    full = {worker: worker.memory_info().rss for worker in workers}
    with frozen(holder.pid):
        until(lambda: status_now(rig.address, TOKEN)["holders"][0]["silent_s"])
        silent = [each["silent_client_bytes"] for each in status_now(rig.address, TOKEN)["workers"]]
        assert silent == [128 * MIB] * 2
        done = close(rig, context_id, "--reason", "it is my turn")
        assert done.stdout == f"Closed context {context_id}.\n"
        data = status_now(rig.address, TOKEN)
        assert data["memory"]["held_bytes"] == mine.nbytes and len(data["holders"]) == 1
        assert f"process {holder.pid}" in data["failures"][0]["client"]
        until(lambda: all(each.memory_info().rss < full[each] - 100 * MIB for each in workers))
    holder.tell()
    holder.expect(rf"lost: .*{CLOSED} \(it is my turn\)\. Connect again")
    assert holder.wait() == 0 and mine.tolist() == [1]


def test_a_client_that_only_a_worker_can_tell_also_hears_of_the_operator(rig, daemons):
    context = daemons.connect(rig.front.address, workers=2, token=TOKEN, **ROUTES["direct"])
    x, inward = af.ones(1).wait(), rig.workers["a"].inward
    with rig.front.stalled():
        with inward.stalled():
            inward.cut_all()
            assert close(rig, context.id).returncode == 0
            rig.until_empty()
        with pytest.raises(af.ContextLostError, match=CLOSED):
            x.numpy()


def test_closing_ends_a_wait_and_leaves_what_is_in_containers(rig, client):
    af.Variable(af.ones(1), "kept", "closing")
    endless = af.sum(af.broadcast_to(af.ones(10**5), (10**7, 10**5)))
    with ThreadPoolExecutor() as pool:
        closing = pool.submit(close, rig, f" 0x{int(client.id):X}")
        with pytest.raises(af.ContextLostError, match=CLOSED):
            endless.wait()
    assert closing.result().returncode == 0 and not status_now(rig.address, TOKEN)["running"]
    with pytest.raises(af.ContextLostError, match=CLOSED):
        af.ones(1, device=endless.device)
    again = close(rig, client.id)
    assert again.returncode == 1 and "`afield status` lists them" in again.stderr
    with af.connect(rig.address, token=TOKEN):
        assert af.Variable(af.zeros(1), "kept", "closing").tolist() == [1]
        af.Variable.discard("kept", "closing")


def test_a_frozen_worker_is_named_and_frees_its_part_when_it_wakes(rig, client):
    held = [af.ones(1, device=device).wait() for device in client.devices]
    with frozen(rig.workers["b"].process.pid):
        done = close(rig, int(client.id))
        assert not rig.workers["a"].status().contexts
    assert done.returncode == 0 and re.findall("Worker '(.)' has not", done.stdout) == ["b"]
    rig.until_empty()
    with pytest.raises(af.ContextLostError, match=CLOSED):
        held[1].numpy()


def test_the_commands_in_the_status_run_as_they_are_printed(rig, client, tmp_path):
    (token_file := tmp_path / "the cluster's $token").write_text(TOKEN)
    everywhere = rig.address.replace("127.0.0.1", "0.0.0.0")
    text = afield("status", "--address", everywhere, "--token-file", token_file).stdout
    cancel, close = re.findall(r"^  afield (.*)", text, re.M)
    assert f"--address {rig.address} " in close
    assert afield(*shlex.split(cancel)).stdout.startswith("Cancelled")
    assert afield(*shlex.split(close)).stdout == f"Closed context {client.id}.\n"


def test_an_upload_that_is_under_way_counts_as_held(rig, daemons):
    rig.front.bottleneck = Bottleneck(1e6)
    daemons.callback(setattr, rig.front, "bottleneck", None)
    with rig.connect(shared_memory=False), af.CancellationManager() as manager:
        af.asarray(np.zeros(8 * MIB, np.uint8))
        until(lambda: status_now(rig.address, TOKEN)["memory"]["held_bytes"] == 8 * MIB)
        manager.cancel()


@pytest.mark.parametrize(("failing_half", "worker"), [("send", "a"), ("receive", "b")])
def test_a_failed_copy_has_its_line_and_its_client(rig, client, failing_half, worker):
    here, there = client.devices
    crowd = af.ones(2**24, device=there).wait()
    source = af.broadcast_to(af.ones(1), (2**32,)) if failing_half == "send" else af.ones(2**24)
    copy, line = source.to_device(there), f"test_closing.py:{sys._getframe().f_lineno} "
    crowd[:1].to_device(here).wait()
    with pytest.raises(af.ResourceExhaustedError, match=f"issued at .*{line}"):
        copy.wait()
    failure = status_now(rig.address, TOKEN)["failures"][0]
    assert (failure["op"], failure["worker"]) == (failing_half, worker) and line in failure["site"]
    assert f"process {os.getpid()}" in failure["client"]
