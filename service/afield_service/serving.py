"""What both daemons do to serve gRPC: take a port, check each caller, and report errors."""

import hmac
import inspect
import socket
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor

from afield_core.errors import AfieldError, AuthenticationError, ProtocolError
from afield_proto import rpc
from afield_proto.address import Address
from afield_service.settings import SettingsError

# Status details travel in a header, which holds about 8 KB.
_DETAILS_LIMIT = 2000


def server_options(ping_interval_s: float) -> list[tuple[str, Any]]:
    return [
        *rpc.transport_options(ping_interval_s),
        # Otherwise two daemons share one port, and neither is told.
        ("grpc.so_reuseport", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
        ("grpc.http2.max_ping_strikes", 0),
    ]


def listen(server: grpc.Server | grpc.aio.Server, address: Address) -> Address:
    """Give the server its port, and return the address with the port that was taken."""
    if not address.is_loopback:
        raise SettingsError(f"cannot listen on {address}: only loopback addresses are allowed")
    try:
        # gRPC does not say why it cannot bind, and for a name it is content with any one address.
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        family, *_, target = min(found, key=lambda entry: entry[0])
        socket.create_server(target, family=family).close()
        numeric = Address(str(target[0]), address.port)
        return numeric._replace(port=server.add_insecure_port(str(numeric)))
    except (OSError, RuntimeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise SettingsError(
            f"cannot listen on {address}: {cause}. Choose another address with --listen."
        ) from None


def handlers(service: ServiceDescriptor, servicer: object, access: rpc.Access) -> Any:
    """Serve each method of `service` by the method of `servicer` with the same name."""
    table = {}
    for method in service.methods:
        make: Any = (
            grpc.stream_stream_rpc_method_handler
            if method.server_streaming
            else grpc.unary_unary_rpc_method_handler
        )
        table[method.name] = make(
            _guarded(getattr(servicer, method.name), service.name.lower(), access),
            rpc.codec_of(method.input_type)[1],
            rpc.codec_of(method.output_type)[0],
        )
    return grpc.method_handlers_generic_handler(service.full_name, table)


def _check_caller(call: Any, daemon: str, access: rpc.Access) -> None:
    metadata = dict(call.invocation_metadata())
    version = metadata.get(rpc.VERSION_KEY, "none")
    if version != str(rpc.PROTOCOL_VERSION):
        raise ProtocolError(
            f"the {daemon} speaks protocol version {rpc.PROTOCOL_VERSION} and its caller version "
            f"{version:.20}. Install the same release of afield on both."
        )
    offered = metadata.get(rpc.TOKEN_KEY, b"")
    if access.token and not hmac.compare_digest(offered, access.token.encode()):
        problem = "refused the token" if offered else "needs a token"
        raise AuthenticationError(f"the {daemon} {problem}. Set AFIELD_TOKEN to the cluster's.")


def _abort(call: Any, error: AfieldError) -> Any:
    status = rpc.STATUS_OF.get(type(error), grpc.StatusCode.INTERNAL)
    return call.abort(status, str(error)[:_DETAILS_LIMIT])


def _guarded(method: Callable[..., Any], daemon: str, access: rpc.Access) -> Callable[..., Any]:
    async def coroutine(request: Any, call: Any) -> Any:
        try:
            _check_caller(call, daemon, access)
            return await method(request, call)
        except AfieldError as error:
            await _abort(call, error)

    def generator(request: Any, call: Any) -> Iterator[Any]:
        try:
            _check_caller(call, daemon, access)
            yield from method(request, call)
        except AfieldError as error:
            _abort(call, error)

    def function(request: Any, call: Any) -> Any:
        try:
            _check_caller(call, daemon, access)
            return method(request, call)
        except AfieldError as error:
            _abort(call, error)

    if inspect.iscoroutinefunction(method):
        return coroutine
    return generator if inspect.isgeneratorfunction(method) else function
