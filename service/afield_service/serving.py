"""What both daemons do to serve gRPC: take a port, check each caller, and report errors."""

import contextlib
import hmac
import inspect
import logging
import resource
import socket
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor

from afield_core.errors import AfieldError, AuthenticationError, ProtocolError
from afield_proto import rpc
from afield_proto.access import Access
from afield_proto.address import Address
from afield_service.settings import DaemonSettings, SettingsError

# Status details travel in a header, which holds about 8 KB.
_DETAILS_LIMIT = 2000
_log = logging.getLogger("afield")


def allow_many_descriptors() -> None:
    """Each connection and each shared segment takes some, and the soft limit is often 1,024."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def server_options(settings: DaemonSettings, ping_interval_s: float) -> list[tuple[str, Any]]:
    return [
        *rpc.transport_options(ping_interval_s),
        ("grpc.max_receive_message_length", settings.message_bytes),
        # Otherwise two daemons share one port, and neither is told.
        ("grpc.so_reuseport", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 50),
        ("grpc.http2.max_ping_strikes", 0),
    ]


def require_protected(address: Address, access: Access) -> None:
    if not (address.is_loopback or access.token):
        raise SettingsError(
            f"cannot listen on {address}: beyond loopback, a token is needed. "
            "Set AFIELD_TOKEN, or pass --token-file."
        )
    if access.uses_tls and not access.cert:
        raise SettingsError("with TLS, each daemon needs --tls-cert and --tls-key")
    if not (address.is_loopback or access.uses_tls):
        _log.warning(
            "without TLS on %s, the token and all data cross the network in clear", address
        )


def listen(server: grpc.Server | grpc.aio.Server, address: Address, access: Access) -> Address:
    """Give the server its port, and return the address with the port that was taken."""
    require_protected(address, access)
    try:
        # gRPC does not say why it cannot bind, and for a name it is content with any one address.
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        family, *_, target = min(found, key=lambda entry: entry[0])
        socket.create_server(target, family=family).close()
        numeric = Address(str(target[0]), address.port)
        if access.uses_tls:
            port = server.add_secure_port(str(numeric), access.server_credentials)
        else:
            port = server.add_insecure_port(str(numeric))
        return numeric._replace(port=port)
    except (OSError, RuntimeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise SettingsError(
            f"cannot listen on {address}: {cause}. Choose another address with --listen."
        ) from None


def handlers(service: ServiceDescriptor, servicer: object, access: Access) -> Any:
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


def _check_caller(call: Any, daemon: str, access: Access) -> None:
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
    call.set_trailing_metadata(((rpc.VERSION_KEY, str(rpc.PROTOCOL_VERSION)),))
    return call.abort(status, str(error)[:_DETAILS_LIMIT])


def _guarded(method: Callable[..., Any], daemon: str, access: Access) -> Callable[..., Any]:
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
