"""A private cluster ends with its client. No script here has a `__main__` guard."""

import os
import signal
import stat
from pathlib import Path

import psutil
import pytest

import afield as af
from daemons import afield, is_running, until

START = """
import os, pathlib, signal, sys
import afield as af
context = af.connect()
x = af.ones(2).wait()
pathlib.Path(__file__).with_name("address").write_text(context.address)
print("ready")
input()
"""


def descendants(pid):
    return {process.pid for process in psutil.Process(pid).children(recursive=True)}


def started(daemons, rest):
    script = daemons.script(START + rest)
    script.expect("ready")
    cluster = descendants(script.pid)
    assert len(cluster) >= 2
    script.tell()
    return script, cluster


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("", 0),
        ("raise RuntimeError", 1),
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
    ],
    ids=["exit", "crash", "SIGKILL"],
)
def test_a_busy_cluster_ends_with_its_client(daemons, ending, status):
    work = "y = af.eye(900)\nfor _ in range(5000): y = y @ y\n"
    script, cluster = started(daemons, work + ending)
    assert script.wait() == status
    until(lambda: not any(map(is_running, cluster)))
    assert not folder_of((daemons.folder / "address").read_text()).exists()
    assert status == 1 or script.log == "ready\n"


def test_a_forked_child_is_refused_and_neither_ends_the_cluster_nor_keeps_it_alive(daemons):
    script, cluster = started(
        daemons,
        """
if os.fork() == 0:
    for use in (x.numpy, lambda: x + 1, lambda: af.ones(1), context.sync, af.connect):
        try:
            use()
        except af.ContextLostError as error:
            print("refused:", error)
    del x
    context.close()
    sys.exit()
status = os.wait()[1]
print("sockets", os.path.exists(context.address.removeprefix("unix:")))
print("child exited with", status, "and the parent has", (x + 1).tolist())
if os.fork() == 0:
    input()
    os._exit(0)
os.kill(os.getpid(), signal.SIGKILL)
""",
    )
    script.expect(r"child exited with 0 and the parent has \[2.0, 2.0\]")
    assert script.log.count('"spawn"') == 5 and "sockets True" in script.log
    script.wait()
    until(lambda: not any(map(is_running, cluster)))


def test_a_coordinator_exits_with_a_grpc_operation_pending(daemons):
    script = daemons.script(
        """
import asyncio, gc, socket, grpc
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_service.config import settings
from afield_service.coordinator import daemon

async def main():
    given = {"access": Access("a token that is for tests"), "listen": Address("127.0.0.1", 0)}
    async with daemon.running(settings.from_environment(settings.CoordinatorSettings, {}, **given)):
        channel = grpc.aio.insecure_channel(f"127.0.0.1:{silent.getsockname()[1]}")
        asyncio.ensure_future(channel.channel_ready())
        accepted.append(await asyncio.to_thread(silent.accept))
        cycle = [channel]
        cycle.append(cycle)

# The channel then lasts until the collection that ends the process.
gc.disable()
silent, accepted = socket.create_server(("127.0.0.1", 0)), []
asyncio.run(main())
"""
    )
    assert script.wait(10) == 0


def test_children_that_are_forked_between_reads_neither_crash_nor_print(daemons):
    script, _ = started(
        daemons,
        """
statuses = set()
for _ in range(40):
    (x + 1).numpy()
    if os.fork() == 0:
        # Long enough for any thread that was started for it to run.
        sum(range(300_000))
        os._exit(0)
    statuses.add(os.wait()[1])
print("statuses", statuses)
""",
    )
    assert script.wait() == 0
    assert script.log.splitlines()[-2:] == ["ready", "statuses {0}"]


def listening_hosts(pids):
    return {
        connection.laddr.ip.removeprefix("::ffff:")
        for pid in pids
        for connection in psutil.Process(pid).net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


def processes_of(context):
    coordinator = psutil.Process(context.workers[0].pid).parent()
    return {coordinator.pid} | descendants(coordinator.pid)


def folder_of(address):
    return Path(address.removeprefix("unix:")).parent


def test_close_ends_a_cluster_that_has_no_port_and_whose_sockets_are_its_users_alone():
    before = descendants(os.getpid())
    with af.connect() as context:
        assert len(context.workers) == 1
        cluster, folder = processes_of(context), folder_of(context.address)
        assert not cluster & before and not listening_hosts(cluster)
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not folder.exists()
    until(lambda: not any(map(is_running, cluster)))


@pytest.mark.parametrize("name", ["long" * 30, "50% of ä?"], ids=["long", "odd"])
def test_where_no_socket_fits_it_has_tls_on_loopback(tmp_path, monkeypatch, name):
    (tmp_path / name).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / name))
    with af.connect(shared_memory=False) as context:
        assert listening_hosts(processes_of(context)) == {"127.0.0.1"}
        assert af.arange(3).tolist() == [0, 1, 2]
        assert "uses TLS" in afield("health", "--no-tls", "--address", context.address).stderr
    assert not list((tmp_path / name).iterdir())


def test_a_killed_coordinator_takes_its_workers_along_and_the_client_is_told():
    with af.connect() as context:
        x, worker = af.ones(1).wait(), psutil.Process(context.workers[0].pid)
        worker.parent().kill()
        until(lambda: not is_running(worker.pid))
        with pytest.raises(af.ContextLostError, match="exited"):
            x.numpy()
    assert not folder_of(context.address).exists()
