"""A private cluster ends with its client. No script here has a `__main__` guard."""

import os
import signal

import psutil
import pytest

import afield as af
from daemons import is_running, until

START = """
import os, signal, sys
import afield as af
context = af.connect()
x = af.ones(2).wait()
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
    sys.exit()
print("child exited with", os.wait()[1], "and the parent has", (x + 1).tolist())
if os.fork() == 0:
    input()
    os._exit(0)
os.kill(os.getpid(), signal.SIGKILL)
""",
    )
    script.expect(r"child exited with 0 and the parent has \[2.0, 2.0\]")
    assert script.log.count('"spawn"') == 5
    script.wait()
    until(lambda: not any(map(is_running, cluster)))


def test_a_coordinator_exits_with_a_grpc_operation_pending(daemons):
    script = daemons.script(
        """
import asyncio, gc, socket, grpc
from afield_proto.access import Access
from afield_proto.address import Address
from afield_service import settings
from afield_service.coordinator import daemon

async def main():
    given = {"access": Access("a token"), "listen": Address("127.0.0.1", 0)}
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


def test_close_ends_a_cluster_that_listens_on_loopback_alone():
    before = descendants(os.getpid())
    with af.connect() as context:
        assert len(context.workers) == 1
        coordinator = psutil.Process(context.workers[0].pid).parent()
        cluster = {coordinator.pid} | descendants(coordinator.pid)
        assert not cluster & before
        hosts = {
            connection.laddr.ip.removeprefix("::ffff:")
            for pid in cluster
            for connection in psutil.Process(pid).net_connections()
            if connection.status == psutil.CONN_LISTEN
        }
        assert hosts == {"127.0.0.1"}
    until(lambda: not any(map(is_running, cluster)))


def test_a_killed_coordinator_takes_its_workers_along_and_the_client_is_told():
    with af.connect() as context:
        x, worker = af.ones(1).wait(), psutil.Process(context.workers[0].pid)
        worker.parent().kill()
        until(lambda: not is_running(worker.pid))
        with pytest.raises(af.ContextLostError, match="exited"):
            x.numpy()
