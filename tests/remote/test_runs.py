"""`afield run`, `afield logs`, and what cancels and closes do to a run."""

import os
import re
import shutil
import signal
import subprocess
import textwrap
import zipfile
from io import BytesIO
from pathlib import Path

import numpy as np
import psutil
import pytest
import trustme

import afield as af
from afield_service.commands import script_files
from afield_service.config.settings import SettingsError
from daemons import AFIELD, afield, is_running, status, until
from rig import ENV, Rig
from scenes import HELD_OP

WAIT = """
    import pathlib, sys, time
    def wait():
        print("waiting")
        while not pathlib.Path(sys.argv[1]).exists():
            time.sleep(0.005)
"""


@pytest.fixture(scope="module")
def cluster(module_daemons):
    return module_daemons.up("--allow-code", workers=2)


@pytest.fixture(autouse=True)
def there(cluster, monkeypatch):
    monkeypatch.setenv("AFIELD_ADDRESS", cluster.address)


@pytest.fixture
def name(request):
    yield (name := request.node.name[-60:])
    afield("close", name)


def write(folder, source, name="script.py"):
    (path := folder / "project" / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def run(daemons, source, *flags, env=None):
    script = write(daemons.folder, source)
    return daemons.start([*AFIELD, "run", *flags, script, daemons.folder / "go"], env)


def kept_by(name):
    with af.connect(name=name) as context:
        return {key: x.numpy() for key, x in context.kept.items()}


def test_a_script_runs_as_it_would_by_hand(tmp_path, cluster):
    write(tmp_path, "VALUE = 3", "helper.py")
    source = """
    import multiprocessing, os, sys
    import helper

    def square(x):
        return x * x

    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.map(square, [helper.VALUE]), sys.argv[1:], os.path.basename(sys.argv[0]))
        print("to stderr", repr(sys.stdin.read()), "afield" in sys.modules, file=sys.stderr)
        sys.exit(7)
    """
    arguments = ["--name", "a b", 'it\'s "$HOME"; `x`', "-h", "", "é"]
    done = afield("run", write(tmp_path, source, "-my script.py"), *arguments)
    assert (done.returncode, done.stderr) == (7, "to stderr '' False\n")
    assert done.stdout == f"[9] {arguments} -my script.py\n"
    until(lambda: not status(cluster.address)["named_contexts"])


def test_files_threads_and_exit_handlers_end_as_they_would_by_hand(tmp_path, name):
    source = """
    import atexit, gzip, sys, threading
    import afield.numpy as np
    left_open = gzip.open(sys.argv[1], "wt")
    left_open.write("all of it")
    x = np.zeros(2)

    def work():
        global y
        threading.main_thread().join()
        x[:] += 1
        y = x * 2

    threading.Thread(target=work).start()
    atexit.register(lambda: print(x))
    """
    done = afield("run", "--name", name, write(tmp_path, source), tmp_path / "out.gz")
    assert (done.returncode, done.stdout, done.stderr) == (0, "[1. 1.]\n", "")
    assert {key: x.tolist() for key, x in kept_by(name).items()} == {"x": [1, 1], "y": [2, 2]}
    for flags in ([], ["--name", name]):
        script = write(tmp_path, "import sys; f = open(sys.argv[1], 'w'); f.write('hi')")
        assert afield("run", *flags, script, out := tmp_path / str(len(flags))).returncode == 0
        assert out.read_text() == "hi"


def test_a_module_of_the_users_with_a_name_of_pythons_does_not_cost_the_arrays(tmp_path, name):
    write(tmp_path, "KEY = 1", "secrets.py")
    write(tmp_path, "raise SystemExit", "queue.py")
    done = afield(
        "run", "--name", name, write(tmp_path, "import numpy, secrets; x = numpy.ones(1)")
    )
    assert (done.returncode, done.stderr, list(kept_by(name))) == (0, "", ["x"])


def test_all_of_a_large_binary_output_arrives_though_its_reader_is_slow(daemons):
    source = """
    import pathlib, sys
    for i in range(48):
        sys.stdout.buffer.write(bytes([200 + i]) * 2**20)
        if i == 31:
            pathlib.Path(sys.argv[1]).touch()
    """
    go = daemons.folder / "go"
    with subprocess.Popen(
        [*AFIELD, "run", write(daemons.folder, source), go], stdout=-1
    ) as process:
        until(go.exists)
        assert process.stdout.read() == b"".join(bytes([200 + i]) * 2**20 for i in range(48))
    assert process.returncode == 0


def test_a_detached_run_keeps_the_end_of_its_output_and_says_so(tmp_path, name):
    source = "for i in range(40): print(str(i % 10) * (2**20 - 1))\nprint('last')"
    assert afield("run", "--detach", "--name", name, write(tmp_path, source)).returncode == 0
    afield("logs", "--follow", name)
    done = afield("logs", name)
    assert done.stdout.endswith("9\nlast\n") and 31 * 2**20 < len(done.stdout) <= 32 * 2**20
    assert "MiB of older output is no longer kept" in done.stderr


def test_a_named_run_keeps_its_top_level_arrays(tmp_path, name):
    source = """
    import afield as af, afield.numpy as np, numpy
    u = np.zeros(4)
    edge = u[:2]
    plain = same = numpy.arange(3, dtype="int8")
    words, number, inside = numpy.array(["a"]), 3, [np.ones(1)]
    with af.connect(workers=2, memory_limit="1GiB") as ctx:
        far = af.ones(2, device=ctx.devices[1])
        ctx.kept["early"] = u + 5
    print(ctx.name)
    u += 1
    """
    done = afield("run", "--name", name, write(tmp_path, source))
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{name}\n", "")
    with af.connect(name=name) as context:
        assert set(context.kept) == {"u", "edge", "plain", "same", "far", "early"}
        context.kept["edge"] += 1
        context.kept["same"] += 1
    kept = kept_by(name)
    assert (kept["u"].tolist(), kept["early"].tolist()) == ([2, 2, 1, 1], [5] * 4)
    np.testing.assert_array_equal(kept["plain"], np.array([1, 2, 3], "int8"), strict=True)


def test_a_plain_numpy_script_that_fails_has_its_arrays_kept_and_its_error_logged(tmp_path, name):
    script = write(tmp_path, "import numpy as np\nx = np.eye(2)\nprint('so far')\nx[5]")
    started = afield("run", "--name", name, "--detach", script)
    assert started.returncode == 0 and "afield logs" in started.stdout
    done = afield("logs", name, "--follow")
    assert (done.returncode, done.stdout) == (0, "so far\n")
    assert 'script.py", line 4' in done.stderr and "script_main" not in done.stderr
    assert "IndexError" in done.stderr and "exited with status 1 after" in done.stderr
    assert kept_by(name)["x"].tolist() == [[1, 0], [0, 1]]


def test_the_next_run_of_a_name_goes_on_from_what_the_last_has_kept(tmp_path, name):
    source = """
    import afield as af
    count = af.connect().kept.get("count", af.zeros(())) + 1
    print(int(count))
    """
    outputs = [afield("run", "--name", name, write(tmp_path, source)).stdout for _ in range(2)]
    assert outputs == ["1\n", "2\n"] and afield("logs", name).stdout == "2\n"


def test_a_failed_tensor_does_not_replace_what_the_script_had_kept(tmp_path, name):
    source = """
    import afield as af
    ctx = af.connect()
    ctx.kept["x"] = x = af.ones(2)
    x = x[af.asarray([9])]
    """
    done = afield("run", "--name", name, write(tmp_path, source))
    assert done.returncode and "x stays as it was last kept: index 9" in done.stderr
    assert kept_by(name)["x"].tolist() == [1, 1]


def test_a_variable_does_not_cost_what_the_script_has_kept_under_its_name(tmp_path, name):
    source = """
    import afield as af
    ctx = af.connect(workers=3)
    ctx.kept["best"] = best = af.ones(1)
    best = af.zeros(1)
    """
    done = afield("run", "--name", name, write(tmp_path, source))
    assert "is now 'best.earlier'" in done.stderr and "has 2 worker(s), not 3" in done.stderr
    assert {key: x.item() for key, x in kept_by(name).items()} == {"best": 0, "best.earlier": 1}


def test_of_too_many_arrays_the_largest_are_kept(tmp_path, name):
    source = """
    import afield.numpy as np
    globals().update({f"x{i}": np.zeros(1) for i in range(10_050)})
    result = np.ones(2)
    """
    assert "only the largest 10000" in afield("run", "--name", name, write(tmp_path, source)).stderr
    with af.connect(name=name) as context:
        assert len(context.kept) == 10_000 and context.kept["result"].tolist() == [1, 1]


@pytest.mark.parametrize("manager", ["contextlib.nullcontext()", "af.CancellationManager()"])
def test_a_cancel_in_a_long_op_leaves_the_results_that_were_finished(daemons, name, manager):
    source = f"""
    import contextlib, afield as af, afield.numpy as np
    results, last = np.zeros(3), np.zeros(())
    with {manager}:
        for i, n in enumerate([2, 3, 10**7]):
            print("at", i)
            total = np.broadcast_to(np.ones(10**5), (n, 10**5)).sum()
            results[i] = total
            last = total
    results.wait()
    """
    process = run(daemons, source, "--name", name)
    process.expect("at 2")
    until(lambda: any(x["op"] == "sum" for x in status(os.environ["AFIELD_ADDRESS"])["running"]))
    assert afield("cancel", name).returncode == 0
    with af.connect(name=name) as context:
        assert context.kept["results"].tolist() == [2e5, 3e5, 0]
        if "Manager" not in manager:
            assert context.kept["last"].item() == context.kept["total"].item() == 3e5
    until(lambda: afield("cancel", name).stdout == f"Nothing is running under {name!r}.\n")


def test_a_script_is_not_held_back_while_another_of_its_workers_is_idle(daemons):
    source = """
    here, there = af.connect().devices
    a, b = (af.broadcast_to(af.ones(10**5, device=x), (10**4, 10**5)).wait() for x in (here, there))
    one()
    totals = [x.sum() for x in (a, a, a, b)]
    print("the other worker has " + str(totals[-1]))
    """
    run(daemons, HELD_OP + source).expect("the other worker has 1000000000")
    (daemons.folder / "go").touch()
    until(lambda: not status(os.environ["AFIELD_ADDRESS"])["named_contexts"])


@pytest.mark.parametrize("step", ["u = u + one", "u += one", "u = (u + one) @ eye"])
def test_a_cancelled_loop_leaves_the_values_of_a_whole_step(daemons, name, step):
    source = f"""
    import afield.numpy as np
    u, one, eye = np.zeros((700, 700)), np.ones((700, 700)), np.eye(700)
    for i in range(10**7):
        {step}
        if i == 100:
            print("well under way")
    """
    process = run(daemons, source, "--name", name)
    process.expect("well under way")
    assert afield("cancel", name).stdout == f"Cancelled the run {name!r}.\n"
    u = kept_by(name)["u"]
    assert u.min() == u.max() >= 100
    assert process.wait(30) == 130 and "cancelled with `afield cancel`" in process.log


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_script_and_all_of_its_children(daemons, name, number):
    source = """
    import os, subprocess, numpy
    x = numpy.ones(2)
    sleeper = [sys.executable, "-c", "import signal; signal.signal(2, 1); signal.pause()"]
    children = [subprocess.Popen(sleeper, start_new_session=own).pid for own in (False, True)]
    print("pids", os.getpid(), *children)
    try:
        wait()
    finally:
        print("cleaning up")
    """
    process = run(daemons, WAIT + source, "--name", name)
    pids = list(map(int, process.expect(r"pids (.*)\nwaiting")[1].split()))
    process.send_signal(number)
    assert process.wait(30) == 130 and "cleaning up" in process.log
    until(lambda: not any(map(is_running, pids)))
    assert kept_by(name)["x"].tolist() == [1, 1]


def test_a_script_that_ignores_a_cancel_is_ended_and_its_arrays_are_kept(daemons, name):
    source = """
    import numpy
    x = numpy.ones(2)
    while True:
        try:
            wait()
        except KeyboardInterrupt:
            pass
    """
    process = run(daemons, WAIT + source, "--name", name)
    process.expect("waiting")
    assert afield("cancel", name).returncode == 0
    assert process.wait(30) == 130 and kept_by(name)["x"].tolist() == [1, 1]
    assert "is cut short" in process.log


def test_a_second_cancel_kills_a_run_at_once(daemons, name):
    source = "    import signal\n    signal.signal(2, lambda *_: print('told'))\n    wait()"
    process = run(daemons, WAIT + source, "--name", name)
    process.expect("waiting")
    process.send_signal(signal.SIGINT)
    process.expect("told")
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130 and "is cut short" not in process.log


@pytest.mark.parametrize("into", ["a pipe", "a terminal"])
def test_a_signal_that_also_closes_the_output_is_one_cancel(daemons, name, into):
    script = write(daemons.folder, "import numpy\nx = numpy.ones(1)\nwhile True: print('y')")
    ours, theirs = os.pipe() if into == "a pipe" else os.openpty()
    with subprocess.Popen([*AFIELD, "run", "--name", name, script], stdout=theirs) as process:
        os.close(theirs)
        os.read(ours, 1)
        process.send_signal(signal.SIGINT if into == "a pipe" else signal.SIGHUP)
        os.close(ours)
    assert "was silent" not in afield("logs", "--follow", name).stderr
    assert list(kept_by(name)) == ["x"]


def test_the_command_of_a_run_that_has_ended_cancels_no_later_work(daemons, cluster, name):
    script = write(daemons.folder, "print('y' * 2**20)")
    with subprocess.Popen([*AFIELD, "run", "--name", name, script], stdout=-1) as process:
        until(lambda: "exited" in afield("logs", name).stderr)
        daemons.connect(name=name)
        x = af.ones(1).wait()
        process.stdout.close()
    assert (x + 1).tolist() == [2]


def test_a_script_that_is_stuck_in_c_is_killed(daemons):
    process = run(daemons, "print('stuck')\nsum(range(10**15))")
    process.expect("stuck")
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130 and "cancelled with Ctrl-C" in process.log


def test_a_script_that_crashes_gives_the_status_of_its_signal_and_frees_its_name(tmp_path, name):
    source = """
    import os, afield as af
    af.connect().kept["x"] = 1
    os.kill(os.getpid(), 9)
    """
    done = afield("run", "--name", name, write(tmp_path, source))
    assert done.returncode == 137 and "killed by SIGKILL" in done.stderr
    assert list(kept_by(name)) == ["x"]


def test_a_run_holds_its_name_until_it_is_closed(daemons, cluster, name):
    process = run(daemons, WAIT + "    wait()", "--name", name)
    process.expect("waiting")
    with pytest.raises(af.NameInUseError, match=f"a run of 'script.py'.*process {process.pid}"):
        af.connect(name=name)
    second = afield("run", "--name", name, daemons.folder / "project/script.py")
    assert second.returncode == 1 and "is held by a run" in second.stderr
    assert "script.py has been running for" in afield("status").stdout
    assert "has been running for" in afield("logs", name).stderr
    assert afield("close", name).returncode == 0
    assert process.wait(30) and not status(cluster.address)["named_contexts"]
    assert "there is no run" in afield("logs", name).stderr


def test_a_client_holds_its_name_against_a_run(tmp_path, name):
    with af.connect(name=name):
        done = afield("run", "--name", name, write(tmp_path, ""))
    assert done.returncode == 1 and f"process {os.getpid()}" in done.stderr


def test_a_run_whose_output_is_closed_is_cancelled(daemons, cluster):
    script = write(daemons.folder, "while True: print('y' * 100)")
    with subprocess.Popen([*AFIELD, "run", script], stdout=-1, stderr=-1) as process:
        process.stdout.readline()
        process.stdout.close()
        assert b"Traceback" not in process.stderr.read()
    names = status(cluster.address)["named_contexts"]
    until(lambda: "was stopped" in afield("logs", names[0]["name"]).stderr[-200:])
    afield("close", names[0]["name"])


def test_only_a_detached_run_goes_on_without_whoever_started_it(daemons, name):
    attached = run(daemons, WAIT + "    wait()", "--name", f"{name}!")
    attached.expect("waiting")
    attached.kill()
    assert run(daemons, WAIT + "    wait()", "--name", name, "--detach").wait(30) == 0
    assert "was silent for 30 s" in afield("logs", "--follow", f"{name}!").stderr
    (daemons.folder / "go").touch()
    assert "exited with status 0" in afield("logs", "--follow", name).stderr
    afield("close", f"{name}!")


def test_a_run_and_its_follower_outlast_a_restart_of_the_coordinator(daemons):
    rig = Rig(daemons, "--liveness-timeout", "3s", worker_flags=["--allow-code"])
    source = """
    import afield.numpy as np
    x = np.ones(2).wait()
    wait()
    x += 1
    print("done", x)
    """
    env = ENV | {"AFIELD_ADDRESS": rig.address}
    process = run(daemons, WAIT + source, "--name", "heat", env=env)
    process.expect("waiting")
    rig.kill_coordinator()
    rig.start_coordinator()
    with pytest.raises(af.NameInUseError, match="a run of"):
        rig.connect(name="heat")
    (daemons.folder / "go").touch()
    assert process.wait(60) == 0 and process.log == "waiting\ndone [2. 2.]\n"
    assert rig.connect(name="heat").kept["x"].tolist() == [2, 2]


def test_a_run_ends_with_its_worker_and_says_so(daemons):
    rig = Rig(daemons, workers=1, worker_flags=["--allow-code"])
    env = ENV | {"AFIELD_ADDRESS": rig.address}
    source = WAIT + "    import os\n    print('at', os.getpid(), __file__)\n    wait()"
    process = run(daemons, source, "--name", "heat", env=env)
    pid, path = process.expect(r"at (\d+) (.*)\nwaiting").groups()
    psutil.Process(rig.workers["a"].process.pid).kill()
    assert process.wait(60) == 1 and "was lost with its worker" in process.log
    folder = Path(path).parents[1]
    until(lambda: not is_running(int(pid)) and not (folder / "secrets").exists())
    shutil.rmtree(folder)
    assert "was lost with its worker" in afield("logs", "heat", env=env).stderr


def test_a_cluster_that_is_shut_down_leaves_nothing_of_a_run(daemons):
    cluster = daemons.up("--allow-code")
    source = WAIT + "    import os\n    print('at', os.getpid(), __file__)\n    wait()"
    pid, path = (
        run(daemons, source, "--address", cluster.address).expect(r"at (\d+) (.*)\nw").groups()
    )
    cluster.terminate()
    assert cluster.wait(30) == 0
    assert not is_running(int(pid)) and not Path(path).parents[1].exists()


def test_a_script_joins_a_cluster_that_has_certificates_of_its_own(daemons, tmp_path):
    authority, flags = trustme.CA(), []
    issued = authority.issue_cert("127.0.0.1")
    pems = {
        "ca": authority.cert_pem,
        "cert": issued.cert_chain_pems[0],
        "key": issued.private_key_pem,
    }
    for kind, pem in pems.items():
        pem.write_to_path(tmp_path / kind)
        flags += [f"--tls-{kind}", tmp_path / kind]
    address = daemons.up("--allow-code", "--mutual-tls", *flags).address
    script = write(tmp_path, "import afield.numpy as np; print(np.ones(2).sum())")
    assert afield("run", "--address", address, *flags, script).stdout == "2.0\n"


def test_an_array_that_cannot_be_kept_is_named_and_the_others_are_kept(daemons, tmp_path):
    address = daemons.up("--allow-code", "--memory-limit", "8MiB").address
    source = """
    import numpy as np
    large, masked, small = np.ones(2**21), np.ma.masked_less([1, 2], 2), np.ones(1)
    """
    done = afield("run", "--address", address, "--name", "a", write(tmp_path, source))
    assert done.returncode == 0 and "masked was not kept" in done.stderr
    assert re.search("large was not kept.*memory limit", done.stderr)
    assert list(daemons.connect(address, name="a").kept) == ["small"]


def test_a_cluster_that_allows_no_code_says_so(daemons, tmp_path):
    done = afield("run", "--address", daemons.up().address, write(tmp_path, ""))
    assert done.returncode == 1 and "--allow-code" in done.stderr


def test_with_no_address_it_runs_on_the_warm_cluster_in_this_folder(state, tmp_path, monkeypatch):
    monkeypatch.delenv("AFIELD_ADDRESS")
    assert afield("up", "--detach", "--allow-code").returncode == 0
    monkeypatch.chdir(tmp_path)
    source = "import os; print(os.getcwd()); open(__file__ + '.txt', 'w').write('a result')"
    done = afield("run", write(tmp_path, source))
    assert done.stdout == f"{tmp_path}\n"
    [result] = tmp_path.glob("afield-results-*/*")
    assert result.read_text() == "a result" and str(result.parent) in done.stderr


def sent(script):
    notes = []
    return sorted(
        zipfile.ZipFile(BytesIO(script_files.pack(script, notes.append)[1])).namelist()
    ), notes


def test_only_the_users_own_modules_are_sent(tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / ".gitignore").write_bytes("\ufeff*_local.py\r\nbuild/\r\n".encode())
    wanted = ["helper.py", "models/deep/net.py", "pack/__init__.py", "pack/a_local.py", "used/x.py"]
    unwanted = [
        *(".env", ".secret.py", ".hidden/__init__.py", "data.csv", "keys_local.py", "old/a.py"),
        *("build/__init__.py", "pack/skip.py", "pack/__pycache__/a.py", "pack/env/pyvenv.cfg"),
        "pack/env/lib.py",
    ]
    for path in wanted + unwanted:
        write(tmp_path, "import used.x" if "net" in path else "", path)
    write(tmp_path, "skip.py\n!a_local.py", "pack/.gitignore")
    (tmp_path / "project/pack/loop").symlink_to(tmp_path / "project/pack")
    script = write(tmp_path, "def f():\n    from models.deep import net\nimport keys_local")
    note = "keys_local.py is imported, but is not sent, since Git ignores it."
    assert sent(script) == (sorted([*wanted, "script.py"]), [note])
    other = write(tmp_path, "import sys; sys.path.insert(0, here / 'old')", "other.py")
    assert "old/a.py" in sent(other)[0] and not sent(other)[1]
    (tmp_path / ".gitignore").write_text("project/")
    assert "helper.py" in sent(script)[0]


def test_a_script_that_cannot_be_sent_is_refused_with_the_cause(tmp_path):
    with pytest.raises(SettingsError, match=r"cannot read .*missing\.py: No such file"):
        sent(tmp_path / "missing.py")
    with pytest.raises(SettingsError, match="is not a script"):
        sent(write(tmp_path, "{}", "a.ipynb"))
    os.truncate(write(tmp_path, "", "table.py"), 2**34)
    with pytest.raises(SettingsError, match=r"limit of 10 MiB.*table\.py.*\.gitignore"):
        sent(write(tmp_path, ""))


@pytest.mark.parametrize("variable", ["true", ""])
def test_a_run_keeps_its_spread_arrays(tmp_path, name, variable):
    source = f"""
    import numpy, afield as af, afield.numpy as np
    {"" if variable else "af.connect(spread=True)"}
    x = np.ones((1024, 1024))
    x += 1
    tail, uploaded = x[256:], numpy.ones(2**20)
    bad = x + af.zeros(3)[af.asarray([99])]
    """
    done = afield("run", "--name", name, write(tmp_path, source), env={"AFIELD_SPREAD": variable})
    assert "bad is kept, but reading it raises" in done.stderr
    with af.connect(name=name) as context:
        kept = context.kept
        assert all(x.device is context.group and len(x.pieces) == 2 for x in kept.values())
        kept["tail"][...] = 0
        assert (kept["x"].sum().item(), kept["uploaded"].sum().item()) == (2**19, 2**20)
