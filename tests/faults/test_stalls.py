"""A call that gets no answer, or a frozen worker, holds up nothing else."""

import contextlib
import signal

import pytest

import afield as af
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.transports import rpc
from afield_proto.v1 import cluster_pb2
from daemons import afield, until
from patching import start_coordinator, start_worker
from rig import frozen
from scenes import in_thread

# No timeout comes to the rescue of what would otherwise be stuck.
PATIENT = "--cluster-deadline", "10m"
PATIENT_WORKER = """
from afield_service.worker.state import held_names

held_names._CALL_TIMEOUT_S = 600
"""
# After a line with a call's name, the next answer to that call waits for one more line.
HOLDING_COORDINATOR = """
import asyncio, sys, threading
from afield_service.coordinator import silent_clients
from afield_service.coordinator.service import Coordinator

silent_clients._SURVEY_TIMEOUT_S = 600
due, let_go = set(), threading.Semaphore(0)

def hold(name, is_meant):
    method = getattr(Coordinator, name)

    async def holding(self, request, call):
        answer = await method(self, request, call)
        if name in due and is_meant(request):
            due.remove(name)
            print("holding", name)
            await asyncio.to_thread(let_go.acquire)
        return answer

    setattr(Coordinator, name, holding)

def listen():
    for line in sys.stdin:
        due.add(line.strip())
        print("will hold", line.strip())
        next(sys.stdin)
        let_go.release()

hold("Admit", lambda request: True)
hold("Name", lambda request: request.action == request.CLAIM)
threading.Thread(target=listen, daemon=True).start()
"""
SUMMING_CLIENT = """
import sys
import afield as af

with af.connect(sys.argv[1], workers=2, transport_deadline="10m") as ctx:
    af.ones(1, device=ctx.devices[0]).item()
    print("ready")
    input()
    endless = af.broadcast_to(af.ones(10**5, device=ctx.devices[1]), (10**7, 10**5)).sum()
    try:
        endless.wait()
    except KeyboardInterrupt:
        print("interrupted")
    input()
"""


class Cluster:
    def __init__(self, daemons):
        flags = *PATIENT, "--liveness-timeout", "10m"
        self.coordinator = start_coordinator(daemons, HOLDING_COORDINATOR, *flags)
        self.address = self.coordinator.address
        self.a, self.b = (
            start_worker(daemons, PATIENT_WORKER, self.coordinator, name, *PATIENT) for name in "ab"
        )

    def connect(self):
        return af.connect(self.address, workers=2, transport_deadline="10m")

    @contextlib.contextmanager
    def holding(self, call, action):
        """Starts the action, and keeps back the answer to the call that it leads to."""
        coordinator = self.coordinator
        before = len(coordinator.log)
        coordinator.tell(call)
        until(lambda: f"will hold {call}" in coordinator.log[before:])
        try:
            outcome = in_thread(action)
            until(lambda: f"holding {call}" in coordinator.log[before:])
            yield outcome
        finally:
            coordinator.tell()


@pytest.fixture(scope="module")
def cluster(module_daemons):
    return Cluster(module_daemons)


def status_of(worker):
    address = Address.parse(worker.expect(r"listening on ([^\s\"]+)")[1])
    with contextlib.closing(rpc.Stub(rpc.WORKER, address, Access().or_default_token())) as stub:
        return stub.call("Status", cluster_pb2.Empty(), 30)


def is_summing(worker):
    return any(each.op == "sum" for each in status_of(worker).activities.values())


def one_on_a(context):
    return af.ones(1, device=context.devices[0]).item()


def endless_on_b(context):
    return af.broadcast_to(af.ones(10**5, device=context.devices[1]), (10**7, 10**5)).sum()


def test_contexts_come_and_go_while_a_worker_waits_to_admit_another(cluster):
    with cluster.connect() as slow:
        with cluster.holding("Admit", lambda: one_on_a(slow)) as late:
            with cluster.connect() as other:
                assert in_thread(one_on_a, other).result(30) == 1
            until(lambda: other.id not in status_of(cluster.a).contexts)
        assert late.result(30) == 1


def test_a_context_that_ends_while_it_is_being_admitted_is_not_kept(cluster):
    with cluster.connect() as slow, cluster.connect() as witness:
        one_on_a(witness)
        with cluster.holding("Admit", lambda: one_on_a(slow)):
            slow.close()
            # The worker hears of the two ends in order.
            witness.close()
            until(lambda: witness.id not in status_of(cluster.a).contexts)
    with cluster.connect() as later:
        one_on_a(later)
        assert slow.id not in status_of(cluster.a).contexts


def test_names_and_contexts_come_and_go_while_a_worker_waits_for_another_name(cluster):
    def variable(context, name, value):
        return af.Variable(value, name, "c", device=context.devices[0]).item()

    with cluster.connect() as slow:
        with cluster.holding("Name", lambda: variable(slow, "slow", 1)) as late:
            with cluster.connect() as other:
                assert in_thread(variable, other, "quick", 2).result(30) == 2
            until(lambda: other.id not in status_of(cluster.a).contexts)
        assert late.result(30) == 1


def test_a_claim_whose_answer_is_late_still_has_the_name(cluster):
    def variable(context, value):
        return af.Variable(value, "contested", "c", device=context.devices[0]).item()

    with cluster.connect() as first, cluster.connect() as second:
        one_on_a(second)
        with cluster.holding("Name", lambda: variable(first, 1)) as late:
            rival = in_thread(variable, second, 2)
            until(lambda: status_of(cluster.a).activities[second.id].running_s > 0.1)
        assert (late.result(30), rival.result(30)) == (1, 1)


def test_a_cancel_does_not_queue_behind_one_for_a_frozen_worker(cluster, monkeypatch):
    with cluster.connect() as context:
        with af.CancellationManager() as earlier:
            for device in context.devices:
                af.ones(1, device=device).item()
        with af.CancellationManager() as later:
            endless = endless_on_b(context)
        until(lambda: is_summing(cluster.b))
        # As when data fills the stream, only the call can bring the cancel.
        monkeypatch.setattr(context.devices[1]._stream, "send_ahead", lambda envelope: None)
        with frozen(cluster.a.pid):
            earlier.cancel()
            later.cancel()
            until(lambda: not is_summing(cluster.b))
        with pytest.raises(af.CancelledError):
            endless.wait()


@pytest.mark.script
def test_the_cancel_command_reaches_the_others_and_names_a_frozen_worker(cluster):
    with cluster.connect() as context:
        one_on_a(context)
        endless = endless_on_b(context)
        until(lambda: is_summing(cluster.b))
        with frozen(cluster.a.pid):
            done = afield("cancel", f"{context.id:x}", "--address", cluster.address)
            assert done.returncode == 1 and "no answer yet from worker 'a'" in done.stderr
            assert not is_summing(cluster.b)
        with pytest.raises(af.CancelledError, match="afield cancel"):
            endless.wait()


@pytest.mark.script
def test_ctrl_c_does_not_wait_for_a_frozen_worker_that_has_no_work(cluster, daemons):
    client = daemons.script(SUMMING_CLIENT, cluster.address)
    client.expect("ready")
    with frozen(cluster.a.pid):
        client.tell()
        until(lambda: is_summing(cluster.b))
        client.send_signal(signal.SIGINT)
        client.expect("interrupted")
        until(lambda: not is_summing(cluster.b))
        client.tell()
        assert client.wait() == 0


def test_closing_a_context_stops_its_work_beside_a_frozen_worker(cluster):
    with cluster.connect() as context:
        one_on_a(context)
        endless_on_b(context)
        until(lambda: is_summing(cluster.b))
        with frozen(cluster.a.pid):
            context.close()
            until(lambda: context.id not in status_of(cluster.b).contexts)
    until(lambda: context.id not in status_of(cluster.a).contexts)


@pytest.mark.script
def test_a_silent_clients_work_stops_once_a_frozen_worker_has_been_given_up(daemons):
    address = daemons.coordinator("--silent-after", "1s", "--liveness-timeout", "8s").address
    a, b = (daemons.worker(address, name) for name in "ab")
    client = daemons.script(SUMMING_CLIENT, address)
    client.expect("ready")
    client.tell()
    until(lambda: is_summing(b))
    with frozen(a.pid), frozen(client.pid):
        until(lambda: not is_summing(b))
