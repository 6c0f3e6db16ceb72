"""Windows, macOS and conda-forge's Python, each simulated by taking away what it lacks."""

import os
import re
import resource
import subprocess
import sys
from os import getcwd
from os.path import join
from pathlib import Path

import numpy as np
import pytest

import afield as af
from afield._user_code.pickled_call import PickledCall
from daemons import afield, is_running, status, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the simulations start from Linux")


@pytest.fixture(scope="module")
def cluster(module_daemons):
    return module_daemons.up("--allow-code")


@pytest.fixture
def windows(as_on):
    """Its Python looks for the user's name in these variables, and writes pipes in a code page."""
    nameless = dict.fromkeys(["LOGNAME", "USER", "LNAME", "USERNAME"], "")
    return as_on("windows") | nameless | {"PYTHONIOENCODING": "cp1252"}


def test_a_client_on_windows_does_all_but_start_a_cluster(cluster, windows, daemons, tmp_path):
    script = Path(__file__).with_name("windows_client.py")
    client = daemons.start([sys.executable, script, cluster.address, tmp_path], windows)
    assert client.wait(100) == 0, client.log
    assert client.log == "from afar: \\u2713\nall is well\n"


@pytest.mark.script
def test_the_commands_that_only_ask_work_on_windows(cluster, windows, daemons):
    context = daemons.connect(cluster.address)
    with pytest.raises(ValueError):
        af.py_function(lambda: int("\N{CHECK MARK}"))()
    there = windows | {"AFIELD_ADDRESS": cluster.address}
    name = context._session.name
    for command, answer in {
        ("health",): "is ready",
        ("status",): r"\u2713",
        ("cancel", name): f"Cancelled the work of context {name}",
        ("down",): "No warm cluster is up",
    }.items():
        done = afield(*command, env=there)
        assert (done.returncode, done.stderr) == (0, "") and answer in done.stdout


@pytest.mark.script
def test_windows_makes_a_token_of_its_own_and_hears_that_the_cluster_has_another(
    cluster, windows, tmp_path
):
    fresh = {"AFIELD_STATE_DIR": str(tmp_path / "state")}
    done = afield("health", "--address", cluster.address, env=windows | fresh)
    assert done.returncode == 1 and "Set AFIELD_TOKEN" in done.stderr
    assert os.listdir(tmp_path / "state") == ["token"]


@pytest.mark.script
@pytest.mark.parametrize("command", ["up", "up --detach", "coordinator", "worker"])
def test_a_daemon_says_that_it_cannot_run_on_windows(as_on, command):
    done = afield(*command.split(), env=as_on("windows"))
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1
    assert "cannot run on Windows" in done.stderr and "af.connect(" in done.stderr


def test_a_function_travels_without_the_names_of_its_clients_system(ctx):
    path = os.path

    def function(relative):
        return np.array(path.isabs(join(getcwd(), relative)))

    assert af.py_function(function)(Path("data"))
    call = PickledCall(function, (), (Path("data"),), {})
    pickled = b"".join([*call._parts, call._arguments])
    # On Windows they would be `nt`, `ntpath` and `WindowsPath`, which are of no use on Linux.
    names = [os.name, os.path.__name__, type(Path()).__name__]
    assert not [name for name in names if bytes([len(name)]) + name.encode() in pickled]


def test_the_compiled_modules_of_windows_python_are_not_taken_for_the_users(tmp_path):
    source = (
        "import sys; sys.base_exec_prefix = sys.argv[1]; "
        "from afield_proto.encoding import own_code; "
        "print([own_code.is_own(f'{sys.argv[1]}/{x}/select.pyd', None) for x in ('DLLs', 'mine')])"
    )
    output = subprocess.check_output([sys.executable, "-c", source, tmp_path], text=True)
    assert output == "[False, True]\n"


def test_a_cluster_on_macos_runs_large_kernels_and_stops_a_function_with_its_children(
    as_on, daemons, tmp_path
):
    source = """
        import os, resource, subprocess, sys, threading, time
        import numpy as np, pytest
        import afield as af

        def look():
            return np.array([hasattr(os, "waitid"), resource.getrlimit(resource.RLIMIT_NOFILE)[0]])

        def with_a_child(path):
            child = subprocess.Popen(["sleep", "1000"])
            os.symlink(str(child.pid), path)
            child.wait()

        def cancel_once_started():
            while not os.path.islink(sys.argv[1]):
                time.sleep(0.01)
            manager.cancel()

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, most))
        with af.connect():
            print("waitid and descriptors", af.py_function(look)().tolist())
            values = np.random.default_rng(0).random(2**21)
            print("sorted", np.array_equal(af.sort(af.asarray(values)).numpy(), np.sort(values)))
            threading.Thread(target=cancel_once_started).start()
            with pytest.raises(af.CancelledError), af.CancellationManager() as manager:
                af.py_function(with_a_child)(sys.argv[1])
            input(f"child {os.readlink(sys.argv[1])} was cancelled")
    """
    client = daemons.script(source, tmp_path / "started", env=as_on("macos"))
    child = int(client.expect(r"child (\d+) was cancelled")[1])
    until(lambda: not is_running(child))
    client.tell()
    assert client.wait(60) == 0, client.log
    granted = 10_240 if resource.getrlimit(resource.RLIMIT_NOFILE)[1] > 10_240 else r"\d+"
    assert re.match(rf"waitid and descriptors \[0, {granted}\]\nsorted True\n", client.log)


@pytest.mark.script
def test_a_worker_on_macos_uses_every_core_although_it_sees_no_pool(as_on, daemons):
    address = daemons.up(env=as_on("macos") | {"OMP_NUM_THREADS": ""}).address
    assert [worker["threads"] for worker in status(address)["workers"]] == [os.cpu_count()]


def test_a_python_without_memfd_create_still_shares_memory(as_on, daemons):
    source = """
        import os, numpy as np, afield as af

        with af.connect() as context:
            af.zeros(1).wait()
            array = af.asarray(np.ones(2**22)).numpy()
            print("has memfd_create", hasattr(os, "memfd_create"), "sum", array.sum())
            for pid in (os.getpid(), context.workers[0].pid):
                with open(f"/proc/{pid}/maps") as maps:
                    print(*{line.split()[5] for line in maps if "/memfd:afield-" in line})
    """
    client = daemons.script(source, env=as_on("conda"))
    assert client.wait(60) == 0, client.log
    summary, in_client, in_worker = client.log.splitlines()
    assert summary == f"has memfd_create False sum {2.0**22}"
    assert set(in_client.split()) & set(in_worker.split())
