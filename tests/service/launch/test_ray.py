"""Real Ray, which `make test-ray` runs in a network namespace that has loopback alone."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import threadpoolctl

import afield as af
from daemons import Daemons, afield, free_address, is_running, until
from rig import frozen

pytestmark = [pytest.mark.ray, pytest.mark.timeout(300)]
EVERY_PROTOCOL = 3


@pytest.fixture(scope="module", autouse=True)
def nothing_outside_is_in_reach():
    if [name for name, link in psutil.net_if_stats().items() if link.isup] != ["lo"]:
        pytest.skip("a Ray head probes cloud metadata addresses: run `make test-ray`")


def start_node(daemons, *flags, inside=()):
    command = [*inside, Path(sys.executable).with_name("ray"), "start", "--block", *flags]
    node = daemons.start([*command, "--object-store-memory", 100 * 2**20])
    node.expect("Ray runtime started", 200)


@contextlib.contextmanager
def ray_head(host, *flags):
    # Ray puts sockets there, whose paths must be short.
    with tempfile.TemporaryDirectory() as folder, Daemons(Path(folder)) as daemons:
        port = free_address().rpartition(":")[2]
        flags += ("--head", "--port", port, "--node-ip-address", host, "--temp-dir", folder)
        start_node(daemons, *flags, "--include-dashboard=false", "--disable-usage-stats")
        yield daemons, f"{host}:{port}"


@pytest.fixture(scope="module")
def users_ray():
    with ray_head("127.0.0.1", "--num-cpus=4", "--num-gpus=2", f"--memory={2**31}") as (_, address):
        yield address


def free_cpus(address):
    script = (
        "import ray, sys; ray.init(sys.argv[1]); print(ray.available_resources().get('CPU', 0))"
    )
    done = subprocess.run([sys.executable, "-c", script, address], capture_output=True, check=True)
    return float(done.stdout)


def test_workers_are_actors_that_go_with_their_context(users_ray):
    with af.connect(workers=2, ray=users_ray) as ctx:
        pids = [worker.pid for worker in ctx.workers]
        assert all("ray::AfieldWorker" in psutil.Process(pid).cmdline()[0] for pid in pids)
        assert ctx.address.startswith("127.0.0.1:")
        totals = af.all_reduce(af.shard(np.arange(4.0), ctx.devices))
        assert [total.tolist() for total in totals] == [[2, 4], [2, 4]]
    until(lambda: not any(map(is_running, pids)))
    until(lambda: free_cpus(users_ray) == 4, 120)


def test_auto_finds_the_ray_that_the_program_started(daemons):
    program = daemons.script(
        """
        import time
        import ray
        import afield as af

        ray.init("local", include_dashboard=False, num_cpus=1)
        with af.connect(ray="auto"):
            print("sum", af.ones(3).sum().item())
            # Ray's count of what is free lags behind.
            while ray.available_resources().get("CPU"):
                time.sleep(0.01)
        print("task", ray.get(ray.remote(lambda: 7).remote()))
        """
    )
    assert program.wait(200) == 0
    assert "sum 3.0" in program.log and "task 7" in program.log


def test_an_actor_gets_what_was_asked(users_ray):
    with af.connect(ray=users_ray, ray_cpus=2, ray_gpus=1, ray_memory="100MiB"):
        names = ["OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"]
        threads, gpu = af.py_function(lambda: np.array([int(os.environ[n]) for n in names]))()
        assert threads == 2 and int(gpu) in (0, 1)
        with pytest.raises(af.ResourceExhaustedError, match="memory limit of 80"):
            af.ones(90 * 2**20, af.uint8).wait()


def test_an_actor_that_asked_for_no_gpu_sees_none_and_has_a_thread_for_its_cpu(users_ray):
    def look():
        pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        return np.array([os.environ.get("CUDA_VISIBLE_DEVICES") == "", max(pools) == 1])

    with af.connect(ray=users_ray):
        assert af.py_function(look)().tolist() == [True, True]


def test_actors_that_stream_to_each_other_end_at_sigterm(users_ray):
    """Ray sends it as it shuts down, and is then no longer there to kill one that lingers."""
    with af.connect(workers=2, ray=users_ray) as ctx:
        actors = [psutil.Process(worker.pid) for worker in ctx.workers]
        af.all_reduce(af.shard(np.arange(4.0), ctx.devices))
        ctx.sync()
        with frozen(actors[0].ppid()):
            for actor in actors:
                actor.terminate()
            until(lambda: not any(is_running(actor.pid) for actor in actors), 20)
    until(lambda: free_cpus(users_ray) == 4, 120)


def test_a_killed_actor_comes_back_as_a_new_incarnation(users_ray):
    with af.connect(workers=2, ray=users_ray) as ctx:
        lost, kept = af.replicate(np.ones(2), ctx.devices)
        kept.wait()
        old = ctx.workers[0]
        os.kill(old.pid, signal.SIGKILL)
        [new] = until(lambda: [w for w in ctx.workers if w.name == old.name and w != old], 120)
        assert new.pid != old.pid
        with pytest.raises(af.WorkerLostError):
            lost.numpy()
        assert kept.to_device(new.devices[0]).tolist() == [1, 1]


@pytest.mark.parametrize("is_local", [False, True], ids=["the user's Ray", "its own Ray"])
def test_a_killed_client_leaves_nothing_behind(users_ray, daemons, is_local):
    client = daemons.script(
        """
        import sys
        import afield as af

        print("actor", af.connect(ray=sys.argv[1]).workers[0].pid)
        input()
        """,
        "local" if is_local else users_ray,
    )
    actor = int(client.expect(r"actor (\d+)\n", 200)[1])
    family = psutil.Process(client.pid).children(recursive=True)
    assert is_local == any(process.name() == "raylet" for process in family)
    client.kill()
    until(lambda: not any(map(is_running, [actor, *(process.pid for process in family)])), 90)
    until(lambda: free_cpus(users_ray) == 4, 120)


def test_a_request_that_cannot_be_placed_says_what_was_asked_and_what_there_is(users_ray):
    asked = r"3 worker\(s\) of 1 CPU\(s\) and 1 GPU\(s\) each"
    there = r"It has 4 CPU\(s\) and 2 GPU\(s\) on 1 node"
    with pytest.raises(af.ClusterUnreachableError, match=f"{asked}. {there}"):
        af.connect(workers=3, ray=users_ray, ray_gpus=1, timeout=1)
    # Its own Ray will not grow, so there is no wait.
    with pytest.raises(af.ClusterUnreachableError, match=r"cannot place 1 worker\(s\) of 4000 CPU"):
        af.connect(ray="local", ray_cpus=4000, timeout="1h")


def test_a_ray_that_is_not_there_is_named():
    with pytest.raises(af.ClusterUnreachableError, match=r"no Ray cluster answers at '127\.0"):
        af.connect(ray=free_address())


def test_afield_up_runs_its_workers_on_ray_until_it_is_stopped(users_ray, daemons):
    up = daemons.up("--ray", users_ray, "--ray-cpus", "0.5", workers=2)
    with af.connect(up.address, workers=2) as ctx:
        pids = [worker.pid for worker in ctx.workers]
        assert af.ones(3).to_device(ctx.devices[1]).sum().item() == 3
        until(lambda: free_cpus(users_ray) == 3, 120)
    up.terminate()
    assert up.wait(60) == 0
    until(lambda: not any(map(is_running, pids)))


@contextlib.contextmanager
def overheard():
    """Every packet in this namespace."""
    heard, is_over = bytearray(), threading.Event()
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(EVERY_PROTOCOL)) as tap:
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**26)
        tap.settimeout(0.1)

        def listen():
            while not is_over.is_set():
                with contextlib.suppress(TimeoutError):
                    heard.extend(tap.recv(2**17))

        listener = threading.Thread(target=listen)
        listener.start()
        try:
            yield heard
        finally:
            is_over.set()
            listener.join()


@pytest.fixture
def second_host(daemons):
    """The prefix of a command that runs on 10.99.0.2, which a cable joins to us at 10.99.0.1."""
    holder = daemons.start(["unshare", "--net", "sh", "-c", "echo ready; exec cat"])
    holder.expect("ready")
    inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
    for where, command in [
        ([], f"link add near type veth peer name far netns {holder.pid}"),
        ([], "address add 10.99.0.1/24 dev near"),
        ([], "link set near up"),
        (inside, "address add 10.99.0.2/24 dev far"),
        (inside, "link set far up"),
        (inside, "link set lo up"),
    ]:
        subprocess.run([*where, "ip", *command.split()], check=True)
    return inside


def test_workers_spread_over_two_hosts_and_reach_each_other(second_host):
    with ray_head("10.99.0.1", "--num-cpus=2") as (nodes, address):
        flags = "--address", address, "--node-ip-address=10.99.0.2", "--num-cpus=2"
        start_node(nodes, *flags, inside=second_host)
        token, secret = "a token that Ray must not show", b"a value that only members may see"
        with (
            overheard() as heard,
            af.connect(workers=2, ray=address, token=token, shared_memory=False) as ctx,
        ):
            values = af.asarray(np.frombuffer(secret, np.uint8)).to_device(ctx.devices[1])
            assert values.numpy().tobytes() == secret
            assert len({os.readlink(f"/proc/{worker.pid}/ns/net") for worker in ctx.workers}) == 2
            array = np.arange(2.0**20).reshape(2, -1)
            for total in af.all_reduce(af.shard(array, ctx.devices)):
                np.testing.assert_array_equal(total.numpy()[0], array.sum(axis=0))
            with pytest.raises(af.AuthenticationError):
                af.connect(ctx.address, token="a wrong token, long enough to be one")
        assert b"AfieldWorker" in heard, "Ray's own calls are in clear"
        for hidden in (token.encode(), secret, b"PRIVATE KEY"):
            assert hidden not in heard
        refused = afield("up", "--ray", address, "--listen", "127.0.0.1:0")
        assert "other hosts, such as 10.99.0.2" in refused.stderr
