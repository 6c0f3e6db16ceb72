"""What both daemons do to serve gRPC: take a port, check each caller, and report errors."""

import contextlib
import hmac
import inspect
import logging
import resource
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor

from afield_core.errors import AfieldError, AuthenticationError, ProtocolError
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.transports import rpc
from afield_service.config.settings import DaemonSettings, SettingsError

# Status details travel in a header, which holds about 8 KB.
_DETAILS_LIMIT = 2000
_log = logging.getLogger("afield")


def allow_many_descriptors() -> None:
    """Each connection and each shared segment takes some, and the soft limit is often 1,024."""
    now, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS starts at 256. It may refuse its own hard limit, which is infinite, but grants OPEN_MAX.
    for wanted in (max(now, 10_240), most):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))


def server_options(settings: DaemonSettings, ping_interval_s: float) -> list[tuple[str, Any]]:
    return [
        *rpc.transport_options(ping_interval_s),
        ("grpc.max_receive_message_length", settings.message_bytes),
        # Otherwise two daemons share one port, and neither is told.
        ("grpc.so_reuseport", 0),
        # Otherwise a call to a busy daemon is cancelled after 30 s, and taken for its loss.
        ("grpc.server_max_unrequested_time_in_server", 10**6),
        ("grpc.http2.min_ping_interval_without_data_ms", 50),
        ("grpc.http2.max_ping_strikes", 0),
    ]


def listen(server: grpc.Server | grpc.aio.Server, address: Address, access: Access) -> Address:
    """Give the server its port, and return the address with the port that was taken."""
    if access.own and not access.own.cert:
        raise SettingsError("with --tls-ca, each daemon needs --tls-cert and --tls-key")
    warn_if_in_clear(address, access)
    try:
        if address.is_socket:
            access.add_port(server, address)
            return address
        # gRPC does not say why it cannot bind, and for a name it is content with any one address.
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        family, *_, target = min(found, key=lambda entry: entry[0])
        socket.create_server(target, family=family).close()
        numeric = Address(str(target[0]), address.port)
        return numeric._replace(port=access.add_port(server, numeric))
    except (OSError, RuntimeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise SettingsError(
            f"cannot listen on {address}: {cause}. Choose another address with --listen."
        ) from None


def warn_if_in_clear(address: Address, access: Access) -> None:
    if not (access.tls or address.is_loopback):
        _log.warning("without TLS on %s, all data crosses the network in clear", address)


def handlers(service: ServiceDescriptor, servicer: object, access: Access) -> Any:
    """Serve each method of `service` by the method of `servicer` with the same name."""
    return _AuthenticatingHandler(service, servicer, access)


class _AuthenticatingHandler:
    """Routes each gRPC call to its method, once the caller's protocol version and token are right.

    It reads only the headers, so that nothing a stranger sends is awaited or parsed. It never
    changes once it is made, so it needs no lock.
    """

    def __init__(self, service: ServiceDescriptor, servicer: object, access: Access) -> None:
        assert access.token
        self._daemon, self._proof = service.name.lower(), access.proof
        self._handlers = {}
        for method in service.methods:
            make: Any = (
                grpc.stream_stream_rpc_method_handler
                if method.server_streaming
                else grpc.unary_unary_rpc_method_handler
            )
            served = getattr(servicer, method.name)
            self._is_async = inspect.iscoroutinefunction(served)
            served = _with_status_codes(served)
            self._handlers[f"/{service.full_name}/{method.name}"] = make(
                _as_generator(served) if self._is_async and method.server_streaming else served,
                rpc.codec_of(method.input_type)[1],
                rpc.codec_of(method.output_type)[0],
            )

    def service(self, details: Any) -> Any:
        if not (handler := self._handlers.get(details.method)):
            return None
        metadata = dict(details.invocation_metadata)
        if (version := metadata.get(rpc.VERSION_KEY, "none")) != str(rpc.PROTOCOL_VERSION):
            problem = (
                f"the {self._daemon} speaks protocol version {rpc.PROTOCOL_VERSION} and its caller "
                f"version {version:.20}. Install the same release of afield on both."
            )
            return self._refusal(ProtocolError(problem))
        if not hmac.compare_digest(metadata.get(rpc.PROOF_KEY, b""), self._proof):
            return self._refusal(AuthenticationError(f"the {self._daemon} refused the token"))
        return handler

    def _refusal(self, error: AfieldError) -> Any:
        def refuse(_: Any, call: Any) -> Any:
            return _abort(call, error)

        async def refuse_in_a_task(_: Any, call: Any) -> None:
            await _abort(call, error)

        way: Any = _as_generator(refuse_in_a_task) if self._is_async else refuse
        return grpc.stream_stream_rpc_method_handler(way)


def _abort(call: Any, error: AfieldError) -> Any:
    status = rpc.STATUS_OF.get(type(error), grpc.StatusCode.INTERNAL)
    call.set_trailing_metadata(((rpc.VERSION_KEY, str(rpc.PROTOCOL_VERSION)),))
    return call.abort(status, str(error)[:_DETAILS_LIMIT])


def _as_generator(method: Callable[..., Awaitable[None]]) -> Callable[..., AsyncIterator[Any]]:
    """The method writes its answers itself, but tracing libraries iterate over any that streams."""

    async def generator(requests: Any, call: Any) -> AsyncIterator[Any]:
        await method(requests, call)
        return
        yield

    return generator


def _with_status_codes(method: Callable[..., Any]) -> Callable[..., Any]:
    async def coroutine(request: Any, call: Any) -> Any:
        # gRPC raises this at a write to a caller that has just gone.
        with contextlib.suppress(grpc.aio.InternalError):
            try:
                return await method(request, call)
            except AfieldError as error:
                await _abort(call, error)

    def function(request: Any, call: Any) -> Any:
        try:
            return method(request, call)
        except AfieldError as error:
            _abort(call, error)

    def generator(request: Any, call: Any) -> Iterator[Any]:
        try:
            yield from method(request, call)
        except AfieldError as error:
            _abort(call, error)

    if inspect.isgeneratorfunction(method):
        return generator
    return coroutine if inspect.iscoroutinefunction(method) else function
