"""One exception in a background thread or task is told, and does not end its work."""

import threading

import numpy as np
import pytest

import afield as af
from afield._runtime.stream.freeing import when_freed
from afield._runtime.worker_table import WorkerTable
from afield_proto.shm.sharing import Sharing
from daemons import status, until
from patching import start_coordinator, start_worker
from rig import frozen
from routes import ROUTES
from scenes import in_thread

FAIL_ONCE = """
import threading

def fail_once(owner, name, on_thread=""):
    method = getattr(owner, name)

    def fail(*arguments):
        if on_thread not in threading.current_thread().name:
            return method(*arguments)
        setattr(owner, name, method)
        raise RuntimeError(f"a fault in {name}")

    setattr(owner, name, fail)
"""
FAULTY_COORDINATOR = f"""{FAIL_ONCE}
from afield_service.coordinator import relay
from afield_service.coordinator.silent_clients import SilentClients

fail_once(SilentClients, "tick")
fail_once(SilentClients, "renew")

async def forward_nothing(*arguments):
    relay._forward = forward
    raise RuntimeError("a fault in _forward")

forward, relay._forward = relay._forward, forward_nothing
"""
FAULTY_WORKER = f"""{FAIL_ONCE}
from afield_service.worker.service import Worker
from afield_service.worker.stateful_ops.shared_resources import SharedResources

fail_once(Worker, "_locate")
fail_once(SharedResources, "_release_if_gone", on_thread="sweep")
"""
HOLDER = """
import sys
import afield as af

with af.connect(sys.argv[1], lease=2):
    print("connected")
    input()
"""


def fail_once(monkeypatch, owner, name):
    method = getattr(owner, name)

    def fail(*arguments, **options):
        monkeypatch.setattr(owner, name, method)
        raise RuntimeError(f"a fault in {name}")

    monkeypatch.setattr(owner, name, fail)


def test_arrays_are_still_freed_after_a_failure_to_free_one(caplog):
    freed = threading.Event()
    when_freed(np.empty(1), lambda: 1 / 0)
    when_freed(np.empty(1), freed.set)
    assert freed.wait(30) and "ZeroDivisionError" in caplog.text


def test_timeouts_still_pass_after_one_has_failed(ctx, monkeypatch, caplog):
    first = af.CancellationManager(timeout=0.2)
    fail_once(monkeypatch, first._scope, "_on_cancel")
    second = af.CancellationManager(timeout=0.2)
    until(lambda: second.reason)
    assert "a fault in _on_cancel" in caplog.text


def test_a_cancel_is_sent_again_after_a_failure_to_send_it(ctx, monkeypatch, caplog):
    with af.CancellationManager(timeout=60) as manager:
        endless = af.broadcast_to(af.ones(10**5).wait(), (10**7, 10**5)).sum()
    monkeypatch.setattr(endless.device._stream, "send_ahead", lambda envelope: None)
    fail_once(monkeypatch, ctx._session._coordinator, "call")
    manager.cancel()
    in_thread(lambda: af.ones(1, device=endless.device).item()).result(30)
    assert "a fault in call" in caplog.text


@pytest.mark.script
def test_a_client_goes_on_following_the_cluster_and_tells_of_a_stream_that_cannot_start(
    daemons, monkeypatch, caplog
):
    address = daemons.up().address
    context = daemons.connect(address)
    fail_once(monkeypatch, WorkerTable, "take_view")
    daemons.worker(address, "late")
    until(lambda: len(context.workers) == 2)
    assert "a fault in take_view" in caplog.text

    fail_once(monkeypatch, Sharing, "offer")
    with pytest.raises(af.ProtocolError, match="a fault in offer"):
        in_thread(lambda: af.ones(1, device=context.devices[0]).item()).result(30)


@pytest.mark.script
def test_a_coordinator_goes_on_relaying_renewing_leases_and_letting_them_expire(daemons):
    coordinator = start_coordinator(daemons, FAULTY_COORDINATOR)
    daemons.worker(coordinator.address, "a")
    live = daemons.connect(coordinator.address, lease=2, **ROUTES["relayed"])
    kept = af.arange(3)
    silent = daemons.script(HOLDER, coordinator.address)
    silent.expect("connected")
    with frozen(silent.pid):
        coordinator.expect("the lease expired", 30)
    assert in_thread(kept.tolist).result(30) == [0, 1, 2]
    assert f"{live.id:016x}: the lease" not in coordinator.log
    assert all(f"a fault in {name}" in coordinator.log for name in ("tick", "renew", "_forward"))


@pytest.mark.script
def test_a_worker_fails_a_copy_that_it_cannot_start_and_goes_on_sweeping_names(daemons):
    coordinator = daemons.coordinator()
    worker = start_worker(daemons, FAULTY_WORKER, coordinator, "a", "--allow-code")
    daemons.worker(coordinator.address, "b")
    context = daemons.connect(coordinator.address, workers=2)
    with pytest.raises(af.WorkerLostError, match="a fault in _locate"):
        in_thread(af.ones(1).to_device(context.devices[1]).item).result(30)

    resource = af.resource("r", dict, "c")
    worker.expect("a fault in _release_if_gone")
    with pytest.raises(af.RemoteError):
        af.py_function(lambda _: __import__("os")._exit(1))(resource)
    until(lambda: not status(coordinator.address)["named"])
