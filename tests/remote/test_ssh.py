"""ssh:// addresses, against a real sshd."""

import base64
import contextlib
import importlib.metadata
import io
import itertools
import json
import os
import pty
import re
import signal
import subprocess
import sys
import sysconfig
import urllib.error
import urllib.request
import venv
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pytest

import afield as af
from afield_proto.ssh.address import SshAddress
from daemons import AFIELD, afield, free_address, status, until
from proxy import Proxy
from rig import frozen
from sshd import ADDRESS, Box, new_key
from web_server import WebServer

SITE = Path(sysconfig.get_path("purelib"))
CLIENT = """
    import sys
    import afield as af
    ctx = af.connect("ssh://box", name="heat")
    ctx.kept["x"] = x = af.ones(2)
    print("connected")
    input()
    try:
        print("sum", (x + 1).sum().item())
    except af.ContextLostError as error:
        print("lost:", error)
"""


@pytest.fixture
def new_box(daemons, monkeypatch):
    def start(*settings, **options):
        box = daemons.enter_context(Box(daemons, *settings, **options))
        monkeypatch.setenv("PATH", box.env["PATH"])
        return box

    return start


@pytest.fixture(scope="module")
def shared_box(module_daemons):
    """It allows no forwarding of any kind, and its login script talks."""
    with Box(module_daemons, "DisableForwarding yes") as box:
        (box.home / ".bashrc").write_text("printf 'Welcome\\377, no newline'; echo hi >&2; cd /\n")
        yield box


@pytest.fixture
def box(shared_box, monkeypatch):
    """With a cluster of two workers."""
    monkeypatch.setenv("PATH", shared_box.env["PATH"])
    if not list(shared_box.home.glob(".local/state/afield/*/cluster.json")):
        af.connect(ADDRESS, workers=2, memory_limit="1GiB", threads=1).close()
    yield shared_box
    shared_box.configure()
    until(lambda: not shared_box.ssh_processes())


def record_of(box):
    return json.loads(next(box.home.glob(".local/state/afield/*/cluster.json")).read_text())


def python_without(folder, *missing):
    """An environment that has this one's packages, but for afield and those."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/python*/site-packages"))
    for path in SITE.iterdir():
        if not any(name in path.name.lower() for name in ("afield", *missing)):
            (packages / path.name).symlink_to(path)
    return folder


def test_one_line_starts_a_cluster_with_the_options_and_the_next_finds_it(box):
    values = np.random.default_rng(0).normal(size=3_000_000)
    with af.connect(ADDRESS) as context:
        assert context.address == ADDRESS and len(context.workers) == 2
        x = af.asarray(values).to_device(context.devices[1])
        np.testing.assert_array_equal((x * 2).numpy(), values * 2)
        assert not context.devices[0]._stream.sharing.can_lend, "all of it went through the tunnel"
    workers = status(ADDRESS)["workers"]
    assert [(x["memory_limit_bytes"], x["threads"]) for x in workers] == [(2**30, 1)] * 2
    assert not (box.home / ".cache").exists(), "this release was there"
    with pytest.raises(ValueError, match=f"has 2 worker.*not 3.*afield down --address {ADDRESS}"):
        af.connect(ADDRESS, workers=3)


def test_no_port_is_open_to_the_network_and_no_command_line_has_the_token(box):
    token = record_of(box)["token"]
    with af.connect(ADDRESS):
        processes = [psutil.Process(), *box.processes(), *box.ssh_processes()]
        sockets = [each for process in processes for each in process.net_connections()]
        hosts = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1"}
        assert not [each for each in processes if token in " ".join(each.cmdline())]
        [ssh] = box.ssh_processes()
        assert not re.search("(?i)HostKey|KnownHosts", " ".join(ssh.cmdline()))


def test_relative_paths_start_at_the_remote_home(box, tmp_path, monkeypatch):
    np.save(box.home / "my data.npy", np.arange(3))
    np.save(tmp_path / "my data.npy", np.zeros(3))
    monkeypatch.chdir(tmp_path)
    with af.connect(ADDRESS):
        assert af.read("my data.npy").tolist() == af.read("~/my data.npy").tolist() == [0, 1, 2]
        assert af.py_function(os.getcwd)() == str(box.home)
    (tmp_path / "script.py").write_text("import os; print(os.getcwd())")
    assert afield("run", "--address", ADDRESS, "script.py").stdout == f"{box.home}\n"


def test_a_user_a_port_and_a_jump_host_work(box, new_box):
    user = psutil.Process().username()
    af.connect(f" SSH://{user}@127.0.0.1:{box.port}/ ").close()
    jump = new_box()
    jump.known_hosts.write_text(box.known_hosts.read_text() + jump.known_hosts.read_text())
    jump.configure(
        *("Host box", f"ProxyJump {user}@127.0.0.1:{jump.port}", f"IdentityFile {box.key}"),
        *("RemoteCommand tmux", "RequestTTY force", "LocalForward 1 127.0.0.1:1"),
        port=box.port,
    )
    with af.connect(ADDRESS) as context:
        assert len(context.workers) == 2 and len(jump.ssh_processes()) == 2
    until(lambda: not jump.ssh_processes())


def test_a_prompt_of_ssh_reaches_the_terminal_and_ctrl_c_spares_the_tunnel(box, daemons):
    locked = daemons.folder / "locked"
    locked.write_bytes(box.key.read_bytes())
    locked.chmod(0o600)
    assert (
        daemons.start(["ssh-keygen", "-p", "-P", "", "-N", "open sesame", "-f", locked]).wait() == 0
    )
    box.config.write_text(box.config.read_text().replace(str(box.key), str(locked)))
    ours, theirs = pty.openpty()
    source = f"""
    import os, threading
    os.login_tty(os.open({os.ttyname(theirs)!r}, os.O_RDWR))
    import afield as af
    af.connect("ssh://box")
    try:
        print("connected", flush=True)
        while not threading.Event().wait(0.01):
            pass
    except KeyboardInterrupt:
        print("sum", af.ones(2).sum().item(), flush=True)
    """
    client, seen = daemons.script(source), b""
    for awaited, typed in (
        (b"passphrase", b"open sesame\n"),
        (b"connected", b"\x03"),
        (b"sum 2", b""),
    ):
        while awaited not in seen:
            seen += os.read(ours, 1000)
        os.write(ours, typed)
    assert client.wait(30) == 0 and seen.count(b"passphrase") == 1
    os.close(ours)
    os.close(theirs)


def test_a_day_from_a_script_to_its_arrays(box, daemons):
    (script := daemons.folder / "my script.py").write_text(
        "import sys, afield as af, afield.numpy as np\n"
        "af.connect('ssh://box', name='heat')\n"
        "u = np.arange(10**6).reshape(1000, 1000)\n"
        "print(sys.argv[1:])"
    )
    there = {"AFIELD_ADDRESS": ADDRESS}
    started = afield("run", "--name", "heat", "--detach", script, "--steps", "a 'b", env=there)
    assert f"afield logs heat --address {ADDRESS} --follow" in started.stdout, started.stderr
    assert afield("logs", "heat", "--follow", env=there).stdout == "['--steps', \"a 'b\"]\n"
    assert f"afield close heat --address {ADDRESS}" in afield("status", env=there).stdout
    assert afield("health", env=there).stdout == f"{ADDRESS} is ready.\n"
    with af.connect(ADDRESS, name="heat") as context:
        assert af.connect(ADDRESS, name="heat") is context and len(box.ssh_processes()) == 1
        assert context.kept["u"][::500, ::500].tolist() == [[0, 500], [500_000, 500_500]]
        assert context.stats().bytes_received == 32
    assert "freed its 1 kept" in afield("close", "heat", env=there).stdout


def test_the_guide_can_be_followed_from_top_to_bottom(new_box, tmp_path):
    box, guide = new_box(), Path(__file__).parents[2] / "docs/guide-laptop.md"
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    blocks = re.findall(r"(?:<!-- file: (\S+) -->\n)?```(\w+)\n(.*?)```", guide.read_text(), re.S)
    printed = ""
    # Python blocks that follow each other are cells of one notebook.
    for (file, kind), group in itertools.groupby(blocks, key=lambda block: block[:2]):
        text = "".join(block[2] for block in group)
        if file:
            (tmp_path / file).write_text(text)
            continue
        command = [sys.executable, "-c", text] if kind == "python" else ["sh", "-ec", text]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        printed += done.stdout
    assert re.search(r"(?s)at step 9\n.*at step \d{4}\n.*'u': float64\[400, 400\].*Ended", printed)
    assert (tmp_path / "heat.png").exists()
    until(lambda: not box.processes())


def test_one_command_opens_the_page(box, daemons):
    (browser := daemons.folder / "browser").write_text(
        f'#!/bin/sh\necho "$@" > {daemons.folder}/url'
    )
    browser.chmod(0o755)
    page = daemons.start([*AFIELD, "page", "--address", ADDRESS], {"BROWSER": str(browser)})
    url, password = page.expect(r"is at (\S+) (?s:.*), is (\S+)\n").groups()
    until(lambda: (path := daemons.folder / "url").exists() and path.read_text() == f"{url}\n")
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with pytest.raises(urllib.error.HTTPError, match="401"):
        fetch(url)
    header = {"Authorization": f"Basic {base64.b64encode(f':{password}'.encode()).decode()}"}
    data = json.load(fetch(urllib.request.Request(f"{url}status.json", headers=header)))
    assert len(data["workers"]) == 2 and ADDRESS in data["commands"]["close"]
    assert password != record_of(box)["token"]
    page.send_signal(signal.SIGINT)
    assert page.wait(30) == 0


def test_a_broken_tunnel_is_a_pause(box):
    with af.connect(ADDRESS):
        x = af.zeros(2**20)
        for _ in range(3):
            x += af.asarray(np.ones(2**20))
            box.cut()
        assert float(x.sum()) == 3 * 2**20


def test_a_line_that_goes_dead_without_a_word_is_dialled_again(box):
    with af.connect(ADDRESS):
        x = af.ones(2).wait()
        [ssh] = box.ssh_processes()
        with frozen(ssh.pid):
            assert float(x.sum()) == 2
            assert box.ssh_processes() != [ssh]


@pytest.mark.parametrize("has_newcomer", [False, True])
def test_the_lid(box, daemons, has_newcomer):
    client = daemons.script(CLIENT)
    client.expect("connected")
    with frozen(client.pid):
        box.cut()
        if has_newcomer:
            with af.connect(ADDRESS, name="heat") as context:
                assert context.kept["x"].tolist() == [1, 1]
    client.tell()
    assert client.wait(60) == 0
    assert ("took its name" if has_newcomer else "sum 4.0") in client.log
    afield("close", "heat", "--address", ADDRESS)


def test_no_ssh_outlives_a_killed_client_even_on_a_dead_line_and_with_a_forked_child(box, daemons):
    forking = CLIENT.replace(
        "input()", "import os, signal; os.fork(); os.write(1, b'forked\\n'); signal.pause()"
    )
    with Proxy(f"127.0.0.1:{box.port}") as proxy:
        box.configure(port=proxy.address.partition(":")[2])
        client = daemons.script(forking)
        client.expect("forked\nforked")
        children = psutil.Process(client.pid).children()
        with proxy.stalled():
            client.kill()
            until(lambda: not box.ssh_processes(), 8)
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    box.configure()
    afield("close", "heat", "--address", ADDRESS)


def test_a_client_on_windows_connects_and_runs(box, daemons):
    simulated = str(Path(__file__).parents[1] / "platforms/simulated")
    windows = {"PYTHONPATH": simulated, "AFIELD_TEST_SYSTEM": "windows"}
    client = daemons.script(CLIENT, env=windows)
    client.tell()
    assert client.wait(60) == 0 and "sum 4.0" in client.log
    (script := daemons.folder / "hello.py").write_text("print('hello')")
    assert afield("run", "--address", ADDRESS, script, env=windows).stdout == "hello\n"
    afield("close", "heat", "--address", ADDRESS)


def test_a_server_that_is_away_is_waited_for_and_a_cluster_that_has_ended_is_not(new_box, daemons):
    box = new_box()
    patient = daemons.script(CLIENT)
    patient.expect("connected")
    context = daemons.connect(ADDRESS, cluster_deadline=4)
    x = af.ones(1).wait()
    box.stop()
    box.cut()
    with pytest.raises(af.ContextLostError, match=r"deadline of 4 s.*no SSH server listens"):
        x.numpy()
    context.close()
    patient.tell()
    patient.expect("is down. Dialling again")
    box.start()
    assert patient.wait(60) == 0 and "sum 4.0" in patient.log

    daemons.connect(ADDRESS)
    x = af.ones(1).wait()
    done = afield("down", "--address", ADDRESS, "--save=-kept it's.safetensors")
    assert "the context 'heat'" in done.stdout and (box.home / "-kept it's.safetensors").exists()
    with pytest.raises((af.ContextLostError, af.WorkerLostError), match=r"exited|shut down"):
        x.numpy()
    assert afield("down", "--address", ADDRESS).stdout == f"No warm cluster is up on {ADDRESS}.\n"
    assert f"no cluster is up on {ADDRESS}" in afield("status", "--address", ADDRESS).stderr
    assert "ready" in afield("up", "--address", ADDRESS, "--threads=3", "--workers", 2).stdout
    assert [worker["threads"] for worker in status(ADDRESS)["workers"]] == [3, 3]
    assert "already up" in afield("up", env={"AFIELD_ADDRESS": ADDRESS}).stdout


def test_a_machine_without_afield_gets_this_code_and_only_its_dependencies_from_an_index(
    new_box, tmp_path, capfd
):
    bare = python_without(tmp_path / "bare", "tqdm")
    tqdm = importlib.metadata.distribution("tqdm")
    with zipfile.ZipFile(wheel := io.BytesIO(), "w") as archive:
        for path in tqdm.files:
            if ".." not in path.parts and path.suffix != ".pyc":
                archive.write(path.locate(), str(path))
    name = f"tqdm-{tqdm.version}-py3-none-any.whl"
    with WebServer() as index:
        index.validators = lambda _: {"Content-Type": "text/html"}
        pip = {"PIP_NO_INDEX": "false", "PIP_INDEX_URL": index.url, "PIP_NO_CACHE_DIR": "true"}
        box = new_box(path=f"{bare}/bin:/usr/bin:/bin", **pip)
        with pytest.raises(af.ClusterUnreachableError, match=r"(?s)box, pip.*tqdm.*index-url"):
            af.connect(ADDRESS)
        index.files |= {
            "/tqdm/": f'<a href="/{name}">it</a>'.encode(),
            f"/{name}": wheel.getvalue(),
        }
        capfd.readouterr()
        with af.connect(ADDRESS):
            where = af.py_function(lambda: __import__("afield_core").__file__)()
            assert af.special.erf(af.zeros(1)).item() == 0
    assert f"Installing it in {box.home}/.cache/afield/" in capfd.readouterr().err
    assert where.startswith(f"{box.home}/.cache/afield/")
    assert set(index.asked) == {"/tqdm/", f"/{name}"}
    assert not list(bare.glob("lib/*/site-packages/tqdm*")), "the user's own Python is untouched"
    afield("down", "--address", ADDRESS)
    af.connect(ADDRESS).close()
    assert not capfd.readouterr().err


def test_remote_python_names_an_environment_which_later_clients_need_not_name(new_box, daemons):
    box = new_box(path="/usr/bin:/bin")
    own = box.home / '-my "own" $env\'s'
    own.symlink_to(sys.prefix)
    with af.connect(ADDRESS, name="heat", remote_python=own.name) as context:
        assert af.py_function(lambda: sys.prefix)() == str(own)
        context.kept["x"] = 1
    af.connect(ADDRESS, remote_python=f"~/{own.name}/bin/python").close()
    assert "heat" in afield("status", "--address", ADDRESS).stdout
    with pytest.raises(
        af.ClusterUnreachableError, match=f"(?s)'heat'.*down --address {ADDRESS} --save"
    ):
        af.connect(ADDRESS, remote_python=sys.executable)
    assert daemons.connect(ADDRESS, name="heat").kept["x"].item() == 1
    assert not (box.home / ".cache").exists()


def test_each_failure_to_log_in_names_its_cause_and_the_next_step(new_box, daemons, monkeypatch):
    box = new_box()

    def fails(kind, pattern, address=ADDRESS, **options):
        with pytest.raises(kind, match=pattern):
            af.connect(address, **options)
        until(lambda: not box.ssh_processes())

    # With this family, the name is refused without a look-up that would leave the machine.
    box.configure("Host nowhere", "HostName ::1", "AddressFamily inet")
    fails(af.ClusterUnreachableError, "host is unknown. Check its name", "ssh://nowhere")
    fails(af.ClusterUnreachableError, "no SSH server listens", f"ssh://{free_address()}")
    fails(af.AuthenticationError, "refused your key.*ssh-copy-id nobody@box", "ssh://nobody@box")
    fails(af.ClusterUnreachableError, "'env/x' is no Python.*remote_python", remote_python="env/x")

    (box.home / ".bashrc").write_text("printf 'Quota \\033[2J exceeded\\n'; exit 0\n")
    fails(
        af.ClusterUnreachableError, r"(?s)login script.*`ssh box echo ok`.*Quota \\x1b\[2J exceeded"
    )
    (box.home / ".bashrc").write_text("echo 'Accept the terms?'; cat > /dev/null\n")
    fails(af.ClusterUnreachableError, r"(?s)more than 3 s.*Accept the terms", timeout=3)

    known = box.known_hosts.read_text()
    box.configure("BatchMode yes")
    box.known_hosts.write_text("")
    fails(af.AuthenticationError, "host key is not known. Run `ssh box` once")
    assert not box.known_hosts.read_text()
    other = new_key(daemons.folder / "other").with_suffix(".pub")
    box.known_hosts.write_text(f"box {other.read_text()}")
    fails(af.AuthenticationError, "host key has changed")
    box.known_hosts.write_text(known)

    box = new_box("AllowTcpForwarding no")
    box.configure("Host box", "HostName localhost", f"ProxyJump 127.0.0.1:{box.port}")
    fails(af.ClusterUnreachableError, "jump host has forwarding turned off")
    done = afield("status", "--address", ADDRESS)
    assert done.returncode == 1 and done.stderr.startswith(f"Error: cannot reach {ADDRESS}")
    monkeypatch.setenv("PATH", str(daemons.folder))
    fails(af.ClusterUnreachableError, "no `ssh` on your PATH")


def test_a_machine_with_no_python_an_old_one_or_no_cache_says_so(new_box, tmp_path):
    (programs := tmp_path / "programs").mkdir()
    (programs / "sh").symlink_to("/bin/sh")
    box = new_box(path=str(programs))
    with pytest.raises(af.ClusterUnreachableError, match=r"it has no Python.*3\.11.*remote_python"):
        af.connect(ADDRESS)
    (programs / "python3").write_text("#!/bin/sh\necho 309\n")
    (programs / "python3").chmod(0o755)
    with pytest.raises(af.ClusterUnreachableError, match=r"its Python is 3\.9.*3\.11 or newer"):
        af.connect(ADDRESS)
    (box.home / ".cache").touch()
    with pytest.raises(af.ClusterUnreachableError, match=r"cannot make an environment.*XDG_CACHE"):
        af.connect(ADDRESS, remote_python=python_without(tmp_path / "bare"))


@pytest.mark.parametrize(
    "address",
    [
        *("ssh://", "ssh:/box", "ssh box", "ssh://box/home/me", "ssh://box:0", "ssh://box:70000"),
        *("ssh://-oProxyCommand=id", "ssh://-l@box", "ssh://a b", "ssh://b'x", "ssh://$(id)"),
        *("ssh://me:secret@box", "ssh://a;b@box"),
    ],
)
def test_an_address_that_ssh_or_a_shell_could_misread_is_refused(address):
    with pytest.raises(ValueError, match="is not an SSH address") as raised:
        af.connect(address)
    assert "secret" not in str(raised.value)


def test_an_address_reaches_ssh_as_it_was_written():
    address = SshAddress.parse("ssh://me@corp.example@[fe80::1%eth0]:2222")
    assert address.arguments == ["-p", "2222", "-l", "me@corp.example", "--", "fe80::1%eth0"]
    assert SshAddress.parse(str(address)) == address
    assert SshAddress.parse("ssh://Big_Box").arguments == ["--", "Big_Box"]
