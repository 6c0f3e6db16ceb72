"""Channels and servers that a tracing library has wrapped, as OpenTelemetry and Sentry do."""

import grpc
import numpy as np
import pytest

import afield as af
from daemons import until
from patching import start_coordinator
from routes import ROUTES
from scenes import minutes_of_work


class Tracing(grpc.UnaryUnaryClientInterceptor, grpc.StreamStreamClientInterceptor):
    def __init__(self):
        self.methods, self.open_streams = set(), []

    def intercept_unary_unary(self, continuation, details, request):
        self.methods.add(details.method.rpartition("/")[2])
        return continuation(details, request)

    intercept_stream_stream = intercept_unary_unary


class TracingWithGenerators(Tracing):
    """OpenTelemetry's gives a plain generator, which has none of a call's methods."""

    def intercept_stream_stream(self, continuation, details, requests):
        self.open_streams.append(None)
        try:
            yield from self.intercept_unary_unary(continuation, details, requests)
        finally:
            self.open_streams.pop()


@pytest.fixture(params=[Tracing, TracingWithGenerators])
def tracing(request, monkeypatch):
    interceptor, secure_channel = request.param(), grpc.secure_channel
    monkeypatch.setattr(
        grpc,
        "secure_channel",
        lambda *given: grpc.intercept_channel(secure_channel(*given), interceptor),
    )
    return interceptor


@pytest.mark.parametrize("route", ["relayed", "direct"])
def test_ops_arrays_cancels_and_closing_pass_through_an_interceptor(cluster, tracing, route):
    values = np.arange(2**19)
    with af.connect(cluster.address, **ROUTES[route]):
        np.testing.assert_array_equal((af.asarray(values) + 1).numpy(), values + 1)
        with af.CancellationManager() as manager:
            doomed = minutes_of_work()
        manager.cancel()
        with pytest.raises(af.CancelledError):
            doomed.wait()
    assert {"CreateContext", "Watch", "Stream", "CloseContext"} <= tracing.methods
    until(lambda: not tracing.open_streams)


TRACED_SERVER = """
import functools, grpc

class Tracing(grpc.aio.ServerInterceptor):
    async def intercept_service(self, continuation, details):
        handler = await continuation(details)
        if not (handler and handler.stream_stream):
            return handler

        async def traced(requests, call):
            print("tracing", details.method)
            async for answer in handler.stream_stream(requests, call):
                yield answer

        codecs = handler.request_deserializer, handler.response_serializer
        return grpc.stream_stream_rpc_method_handler(traced, *codecs)

grpc.aio.server = functools.partial(grpc.aio.server, interceptors=[Tracing()])
"""


def test_a_coordinator_serves_through_an_interceptor_that_iterates_over_each_stream(daemons):
    coordinator = start_coordinator(daemons, TRACED_SERVER)
    daemons.worker(coordinator.address, "a")
    daemons.connect(coordinator.address, **ROUTES["relayed"])
    assert (af.arange(3) + 1).tolist() == [1, 2, 3]
    coordinator.expect("tracing .*/Stream")
