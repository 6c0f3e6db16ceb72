"""`afield up --detach`, `af.connect(reuse=True)` and `afield down`."""

import json
import os
import signal
import stat

import pytest

import afield as af
from afield_proto import warm, warm_state
from afield_proto.endpoint import tokens
from afield_proto.transports import rpc
from afield_proto.transports.rpc import PROTOCOL_VERSION
from afield_service.launch import warm as warm_cluster
from daemons import afield, is_running, until
from usage import family

pytestmark = pytest.mark.usefixtures("state")

ATTACH = """
import afield as af
print("imported")
input()
with af.connect(reuse=True) as ctx:
    print("sum", af.arange(4).sum().item(), "at", ctx.address)
"""


def until_gone(processes):
    until(lambda: not any(is_running(process.pid) for process in processes))


def as_if_upgraded():
    fields = json.loads(warm.record_path().read_text())
    warm.record_path().write_text(json.dumps(fields | {"installation": "older"}))


def test_a_detached_cluster_is_found_by_clients_and_commands_until_it_is_ended(state):
    assert afield("up", "--detach", "--workers", 2).returncode == 0
    record = warm.find()
    assert {stat.S_IMODE(path.stat().st_mode) for path in state.iterdir()} == {0o600}
    assert record.token not in (state / "cluster.log").read_text()
    assert "already up" in afield("up", "--detach").stdout

    with af.connect(reuse=True) as context:
        assert (context.address, len(context.workers)) == (record.address, 2)
        assert str(context.id) in afield("status").stdout
    with af.connect(record.address):
        assert af.ones(2).tolist() == [1, 1]
    with pytest.raises(af.AuthenticationError):
        af.connect(record.address, token="a guess that is long enough")
    for wish in ({"workers": 3}, {"memory_limit": "1GiB"}, {"threads": 1}, {"backend": "torch"}):
        with pytest.raises(ValueError, match="afield down"):
            af.connect(reuse=True, **wish)

    processes = family(record.pid)
    assert record.address in afield("down").stdout
    assert not is_running(record.pid) and not warm.record_path().exists()
    until_gone(processes)
    again = afield("down")
    assert (again.returncode, again.stdout) == (0, "No warm cluster is up.\n")


def test_two_clients_at_once_start_one_cluster_that_outlives_them(daemons):
    clients = [daemons.script(ATTACH) for _ in range(2)]
    for client in clients:
        client.expect("imported")
    for client in clients:
        client.tell()
    addresses = {client.expect(r"sum 6 at (\S+)\n")[1] for client in clients}
    assert [client.wait() for client in clients] == [0, 0]
    assert addresses == {warm.find().address}
    with af.connect(reuse=True) as context:
        where = af.py_function(lambda: os.getsid(0))()
        assert (context.address, int(where)) == (warm.find().address, warm.find().pid)


@pytest.mark.slow
def test_a_killed_cluster_is_replaced_and_so_is_one_that_lost_a_worker():
    af.connect(reuse=True, memory_limit="1GiB").close()
    killed = warm.find()
    processes = family(killed.pid)
    os.kill(killed.pid, signal.SIGKILL)
    until_gone(processes)
    assert warm.record_path().exists()

    with af.connect(reuse=True, memory_limit="1GiB") as context:
        maimed, worker = warm.find(), context.workers[0]
        assert maimed.pid != killed.pid
        os.kill(worker.pid, signal.SIGKILL)
        until(lambda: not context.workers)
    with af.connect(reuse=True, memory_limit="1 gib"):
        assert af.ones(2).tolist() == [1, 1]
    until(lambda: not is_running(maimed.pid))


def test_another_versions_cluster_is_replaced_but_serves_its_last_context():
    with af.connect(reuse=True) as old:
        kept, record = af.arange(3).wait(), warm.find()
        as_if_upgraded()
        with af.connect(reuse=True) as new:
            assert new.address != old.address
        assert (kept + 1).tolist() == [1, 2, 3]
        with pytest.raises(af.ContextLostError, match="has been replaced"):
            af.Variable(kept, "it would be lost", "c")
    until(lambda: not is_running(record.pid))
    assert warm.find().address == new.address


def test_it_ends_when_idle_but_not_under_a_context_nor_with_a_named_variable(monkeypatch):
    monkeypatch.setenv("AFIELD_IDLE_TIMEOUT", "1s")
    with af.connect(reuse=True):
        record = warm.find()
        processes = family(record.pid)
        with pytest.raises(AssertionError, match="not true"):
            until(lambda: warm.find() is None, 2)
        af.Variable(42, "w", "c")
    with pytest.raises(AssertionError, match="not true"):
        until(lambda: warm.find() is None, 2)
    with af.connect(reuse=True):
        w = af.Variable(0, "w", "c")
        assert w.item() == 42
        w.delete()
    until_gone(processes)
    assert not warm.record_path().exists()


def test_one_that_holds_names_is_not_replaced_and_any_release_can_save_them(tmp_path, monkeypatch):
    with af.connect(reuse=True, workers=2) as context:
        af.Variable(42, "w", "c")
        af.Variable(af.full((600, 300), 1j).T, "a/b", "x/y", device=context.devices[1])
        af.resource("table", dict, "models")
    record = warm.find()
    with pytest.raises(ValueError, match=r"(?s)not 3.*'w' in container 'c'.*--save"):
        af.connect(reuse=True, workers=3)

    as_if_upgraded()
    monkeypatch.setattr(rpc, "PROTOCOL_VERSION", 999)
    held = r"(?s)upgrade.*'w' in container 'c': int64.*'table' in container 'models'.*--save"
    with pytest.raises(af.ClusterUnreachableError, match=held):
        af.connect(reuse=True)
    assert "'w' in container 'c'" in afield("up", "--detach").stderr
    failed = afield("down", "--save", tmp_path / "missing" / "state.safetensors")
    assert failed.returncode == 1 and "No such file" in failed.stderr and is_running(record.pid)
    assert warm_cluster.stop(tmp_path / "state.safetensors").variables_saved == 2

    monkeypatch.setattr(rpc, "PROTOCOL_VERSION", PROTOCOL_VERSION)
    with af.connect(reuse=True):
        saved = af.load(tmp_path / "state.safetensors")
        assert (saved["c/w"].item(), saved["x%2Fy/a/b"].mean().item()) == (42, 1j)
        assert af.Variable(saved["c/w"], "w", "c").item() == 42
    assert "'w' in container 'c'" in afield("down").stdout


def test_one_that_holds_names_outlives_a_worker_and_says_what_is_lost(state):
    with af.connect(reuse=True, workers=2) as context:
        for name, device in zip(("kept", "lost"), context.devices, strict=True):
            af.Variable(42, name, "c", device=device)
        record, worker = warm.find(), context.workers[1]
    os.kill(worker.pid, signal.SIGKILL)
    until(lambda: "(lost" in warm_state.listing(record.pid))
    with pytest.raises(af.ClusterUnreachableError, match=r"(?s)1 of 2.*'kept'.*\(lost.*--save"):
        af.connect(reuse=True, workers=2, timeout=1)
    with af.connect(reuse=True):
        assert af.Variable(0, "kept", "c").item() == 42
        with pytest.raises(af.WorkerLostError, match="discard"):
            af.Variable(0, "lost", "c")

    warm.record_path().unlink()
    until(lambda: not is_running(record.pid))
    with af.CheckpointReader(state / f"rescued-{record.pid}.safetensors") as rescued:
        assert list(rescued.names) == ["c/kept"]


def test_down_does_not_signal_the_process_that_a_stale_record_names(state, daemons):
    bystander = daemons.script("print(input())")
    state.mkdir(parents=True)
    warm.record_path().write_text(json.dumps({"pid": bystander.pid, "address": "127.0.0.1:1"}))
    assert afield("down").stdout == "No warm cluster is up.\n"
    bystander.tell("unharmed")
    bystander.expect("unharmed")


def test_a_record_that_others_can_read_is_refused(state):
    state.mkdir(parents=True)
    with warm.record_path().open("wb") as record:
        assert warm.try_lock(record)
        warm.record_path().chmod(0o644)
        with pytest.raises(af.AuthenticationError, match="not yours alone"):
            af.connect(reuse=True)


def test_a_start_that_fails_says_why(daemons):
    taken = daemons.coordinator().address
    done = afield("up", "--detach", "--listen", taken)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and taken in line and "in use" in line
    with pytest.raises(af.AfieldError, match=r"--memory-limit.*'lots'"):
        af.connect(reuse=True, memory_limit="lots")
    with pytest.raises(ValueError, match="leave out the address"):
        af.connect(taken, reuse=True)


def test_its_token_is_its_own_and_its_users_workers_and_commands_find_it(daemons):
    with af.connect(reuse=True) as context:
        assert warm.find().token != tokens.default()
        by_name = context.address.replace("127.0.0.1", "localhost")
        assert afield("health", "--address", by_name).returncode == 0
        daemons.worker(by_name, "extra").expect("registered with")


def test_commands_find_its_token_although_the_variable_holds_another():
    other = {"AFIELD_TOKEN": tokens.new()}
    with af.connect(reuse=True) as context:
        there = "--address", context.address
        for words in (["status"], ["health", *there], ["close", context.id]):
            assert afield(*words, env=other).stderr == ""


def test_attaching_makes_no_certificate(daemons):
    af.connect(reuse=True).close()
    source = "import sys, afield; afield.connect(reuse=True); print('cryptography' in sys.modules)"
    client = daemons.script(source)
    assert (client.wait(60), client.log) == (0, "False\n")


def test_one_without_tls_is_found_as_it_is():
    assert afield("up", "--detach", "--no-tls").returncode == 0
    with af.connect(reuse=True) as context:
        assert afield("status").returncode == 0
        with pytest.raises(af.AuthenticationError, match="does not use TLS"):
            af.connect(context.address, token=tokens.default())
