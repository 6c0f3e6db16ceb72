"""`af.profile`, and the Trace Event format that Perfetto reads."""

import itertools
import json
import linecache
import os
import re
import signal
import threading

import numpy as np
import pytest

import afield as af
from daemons import until


def read(path):
    """The slices by process name, once the file is seen to keep to the format."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    slices = {name: [] for name in names.values()}
    for event in events:
        assert event["ph"] in "MXsf" and type(event["pid"]) is type(event["tid"]) is int
        if event["ph"] == "X":
            assert event["ts"] >= 0 and event["dur"] >= 0
            slices[names[event["pid"]]].append(event)
    for track in slices.values():
        # Perfetto drops a slice that straddles the end of another.
        for first, second in itertools.pairwise(track):
            assert round(1000 * (first["ts"] + first["dur"])) <= round(1000 * second["ts"])
    return slices


def source(event):
    file, line = re.fullmatch(r"(.*):(\d+) in .*", event["args"]["site"]).groups()
    return linecache.getline(file, int(line)).strip()


def only(track, name):
    [event] = [event for event in track if event["name"] == name]
    return event


def end(event):
    return event["ts"] + event["dur"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "profile.json"


def test_kernels_transfers_and_waits_are_tied_to_their_lines(ctx, path):
    af.cos(af.zeros(3))
    with af.profile(path):
        x = af.asarray(np.ones((300, 300)))
        y = x @ x
        z = y.to_device(ctx.devices[1])
        total = z.sum().item()
    af.sin(x).wait()
    assert total == 300**3
    client, first, second = (read(path)[name] for name in ("client", "worker-0", "worker-1"))
    assert [event["name"] for event in first if event["cat"] != "wait"] == [
        "receive from client",
        "matmul",
        "send to worker-1",
    ]
    assert source(only(first, "receive from client")).startswith("x = af.asarray")
    assert source(only(first, "matmul")) == "y = x @ x"
    send, receive = only(first, "send to worker-1"), only(second, "receive from worker-0")
    assert source(send) == source(receive) == "z = y.to_device(ctx.devices[1])"
    assert send["args"]["bytes"] == receive["args"]["bytes"] == y.nbytes
    wait, answer = only(client, "wait in item"), only(second, "send to client")
    assert source(wait) == source(answer) == source(only(second, "sum")) == "total = z.sum().item()"
    assert end(only(first, "matmul")) <= send["ts"] <= end(receive) <= answer["ts"] <= end(wait)


def test_a_wait_inside_a_gradient_rule_is_tied_to_the_users_line(ctx, path):
    x = af.eye(3)
    with af.GradientTape() as tape:
        tape.watch(x)
        total = af.sum(af.linalg.solve(x, x))
    with af.profile(path):
        tape.gradient(total, x)
    waits = [event for event in read(path)["client"] if event["name"] == "wait in gradient"]
    assert {source(wait) for wait in waits} == {"tape.gradient(total, x)"}


def test_a_worker_that_waits_for_another_shows_it(ctx, path):
    def nap():
        __import__("time").sleep(0.3)
        return 1

    for device in ctx.devices:
        af.ones(1, device=device).wait()
    with af.profile(path):
        af.py_function(nap, shape=(), dtype="int64")().to_device(ctx.devices[1])
    assert "to_device" in source(only(read(path)["worker-1"], "wait for worker-0"))
    arrow = [e for e in json.loads(path.read_text())["traceEvents"] if e["ph"] in "sf"]
    assert [event["ph"] for event in arrow] == ["s", "f"] and arrow[0]["id"] == arrow[1]["id"]


def test_every_small_op_is_there_and_fused_ones_are_listed(ctx, path):
    x, large = af.zeros(2), af.ones(2**21)
    with af.profile(path):
        for _ in range(12_000):
            x = x + 1
        # They reach the worker together, since it is still busy with those above.
        af.exp(large * 2 + 1).wait()
    assert x.tolist() == [12_000] * 2
    kernels = [event for event in read(path)["worker-0"] if event["cat"] == "kernel"]
    assert {source(event) for event in kernels[:12_000]} == {"x = x + 1"}
    rest = [op for event in kernels[12_000:] for op in event["args"].get("fused", [event["name"]])]
    assert [op.split()[0] for op in rest] == ["multiply", "add", "exp"]


def test_a_block_that_raises_still_leaves_its_profile(ctx, path):
    path.write_text("an older and longer profile " * 1000)
    with pytest.raises(IndexError), af.profile(str(path)):
        af.arange(2)[af.asarray([5])].wait()
    assert "IndexError" in [event["args"].get("failure") for event in read(path)["worker-0"]]


def test_a_cancelled_block_leaves_its_profile(ctx, path):
    with pytest.raises(af.CancelledError), af.CancellationManager() as manager, af.profile(path):
        x = af.ones(3).wait()
        manager.cancel()
        x.numpy()
    assert only(read(path)["worker-0"], "full")


def test_a_bad_path_or_a_nested_profile_is_refused_before_the_work(ctx, path):
    with pytest.raises(FileNotFoundError, match="nowhere"), af.profile(path / "nowhere"):
        pytest.fail("the block ran")
    with af.profile(path):
        with pytest.raises(RuntimeError, match="already"), af.profile(path):
            pytest.fail("the block ran")
        af.ones(1)
    assert only(read(path)["worker-0"], "full")


def test_late_lost_and_overfull_workers_and_one_with_another_clock(daemons, path):
    address = daemons.coordinator().address
    doomed = daemons.worker(address, "doomed")
    context = daemons.connect(address, workers=1)
    with pytest.warns(RuntimeWarning, match="doomed.*last 3 spans of far"), af.profile(path):
        af.ones(1).wait()
        daemons.script(
            """
            import sys, time
            from afield_service import cli
            from afield_service.worker.execution import timeline

            true_clock = time.perf_counter_ns
            time.perf_counter_ns = lambda: true_clock() + 3600 * 10**9
            timeline._MOST_SPANS, timeline._SHORTEST_IDLE_NS = 2, float("inf")
            cli.main(["worker", "--coordinator", sys.argv[1], "--name", "far"])
            """,
            address,
        )
        until(lambda: len(context.workers) == 2, 60)
        with af.device(context.devices[1]):
            af.ones(1).numpy()
            [af.zeros(1) for _ in range(3)]
        os.kill(doomed.pid, signal.SIGKILL)
        until(lambda: len(context.workers) == 1)
    with pytest.raises(af.WorkerLostError):
        context.sync()
    context.close()
    slices = read(path)
    answer, wait = only(slices["far"], "send to client"), only(slices["client"], "wait in numpy")
    # The clocks are an hour apart, and are brought to within half of a round trip.
    assert abs(end(answer) - end(wait)) < 5e6 and not slices["doomed"]


def test_threads_of_one_name_have_a_track_each(ctx, path):
    def read_twice():
        for _ in range(2):
            af.ones(1).item()

    with af.profile(path):
        # One after the other, so that the system may also give them one ident.
        for _ in range(2):
            thread = threading.Thread(target=read_twice, name="twin")
            thread.start()
            thread.join()
    events = json.loads(path.read_text())["traceEvents"]
    twins = {e["tid"] for e in events if e["name"] == "thread_name" and e["args"]["name"] == "twin"}
    waits = [event["tid"] for event in read(path)["client"] if event["tid"] in twins]
    assert len(twins) == 2 and all(waits.count(tid) >= 2 for tid in twins)
