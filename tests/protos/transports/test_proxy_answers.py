"""A proxy's answer to one call is named by those that fail beside it without a status."""

import asyncio
import contextlib
import threading

import grpc
import pytest

import afield as af
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.transports import rpc
from afield_proto.v1.cluster_pb2 import CancelRequest, Empty, WorkerInfo
from afield_service.coordinator.worker_connection import WorkerConnection
from daemons import serving, until
from rig import TOKEN
from scenes import in_thread

PLAIN = Access(TOKEN, tls=False)
NAMED = "in place of the worker at .*, a proxy or a web server answers 404 Not Found"


class Impostor(grpc.GenericRpcHandler):
    """Holds a Status call open, and fails any other with gRPC's words for a proxy's 404."""

    def __init__(self):
        self.is_holding = threading.Event()
        self.words = "Received http2 header with status: 404"

    def service(self, details):
        answer = self._hold if details.method.endswith("/Status") else self._refuse
        return grpc.unary_unary_rpc_method_handler(answer)

    def _hold(self, _, call):
        has_ended = threading.Event()
        call.add_callback(has_ended.set)
        self.is_holding.set()
        has_ended.wait(60)
        return b""

    def _refuse(self, _, call):
        call.abort(grpc.StatusCode.UNAVAILABLE, self.words)


@pytest.fixture
def impostor():
    handler = Impostor()
    with serving(handler) as handler.address:
        yield handler


@pytest.fixture
def stub(impostor):
    with contextlib.closing(rpc.Stub(rpc.WORKER, Address.parse(impostor.address), PLAIN)) as stub:
        yield stub


def refusal(stub):
    with pytest.raises(af.ClusterUnreachableError) as raised:
        stub.call("Cancel", CancelRequest(), 30)
    return raised


def test_a_try_whose_status_is_dropped_names_only_a_recent_answer(impostor, stub, monkeypatch):
    refusal(stub).match(NAMED)
    impostor.words = "Stream removed (Data frame with END_STREAM flag received)"
    refusal(stub).match(f"{NAMED}.* The last try: .*END_STREAM")
    monkeypatch.setattr(rpc, "_ANSWER_HOLDS_S", 0)
    refusal(stub).match("^the worker at .* does not answer .*END_STREAM")


def test_a_thread_whose_channel_is_replaced_names_the_proxy(impostor, stub):
    held = in_thread(stub.call, "Status", Empty(), 60)
    assert impostor.is_holding.wait(30)
    until(lambda: refusal(stub) and held.done())
    with pytest.raises(af.ClusterUnreachableError, match=NAMED):
        held.result()


def test_a_task_whose_channel_is_replaced_names_the_proxy(impostor):
    async def hold_one_call_and_fail_others():
        worker = WorkerConnection(WorkerInfo(address=impostor.address), PLAIN)
        held = asyncio.create_task(worker.ask("Status", Empty(), 60))
        try:
            assert await asyncio.to_thread(impostor.is_holding.wait, 30)
            while not held.done():
                with pytest.raises(af.ClusterUnreachableError):
                    await worker.ask("Cancel", CancelRequest(), 30)
            await held
        finally:
            await worker.close()

    with pytest.raises(af.ClusterUnreachableError, match=NAMED):
        asyncio.run(hold_one_call_and_fail_others())
