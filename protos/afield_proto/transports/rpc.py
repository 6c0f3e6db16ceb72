"""Calling afield's gRPC services: channels, the handshake, and errors as status codes."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import Descriptor, ServiceDescriptor

from afield_core import errors
from afield_proto import limits
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.transports import proxies
from afield_proto.transports.error_text import Cause
from afield_proto.v1 import cluster_pb2

PROTOCOL_VERSION = 4
VERSION_KEY = "afield-protocol"
PROOF_KEY = "afield-proof-bin"
# gRPC takes a deadline that is too far off for one that has passed.
_LONGEST_CALL_S = 1e7
_RETRY_S = 0.1
_REOPEN_AFTER_S = 0.5
# How long a proxy's answer is named with the failures that follow it.
_ANSWER_HOLDS_S = 5.0

COORDINATOR: ServiceDescriptor = cluster_pb2.DESCRIPTOR.services_by_name["Coordinator"]
WORKER: ServiceDescriptor = cluster_pb2.DESCRIPTOR.services_by_name["Worker"]

# Any other status is taken for a fault of the network, which another try may get past.
STATUS_OF: dict[type[errors.AfieldError], grpc.StatusCode] = {
    errors.ProtocolError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.AuthenticationError: grpc.StatusCode.UNAUTHENTICATED,
    errors.ContextLostError: grpc.StatusCode.NOT_FOUND,
    errors.NameInUseError: grpc.StatusCode.ALREADY_EXISTS,
    errors.WorkerLostError: grpc.StatusCode.ABORTED,
    errors.ResourceExhaustedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.ClusterUnreachableError: grpc.StatusCode.UNAVAILABLE,
}
_ERROR_OF = {status: error for error, status in STATUS_OF.items()}
WITHOUT_TLS = (
    "does not use TLS. Check the address, and that it has this release of afield. If it was "
    "started with --no-tls, pass tls=False or --no-tls here too."
)


def transport_options(ping_interval_s: float) -> list[tuple[str, Any]]:
    """Options for both ends. A silent peer is noticed within two ping intervals."""
    ping_ms = round(1000 * ping_interval_s)
    return [
        ("grpc.keepalive_time_ms", ping_ms),
        ("grpc.keepalive_timeout_ms", ping_ms),
        ("grpc.http2.ping_timeout_ms", ping_ms),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        # These pings go out while data flows, and one that waits behind it ends the connection.
        # They would size HTTP/2's windows, which are instead wider than any stream's own.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", 2 * limits.UNACKNOWLEDGED_BYTES),
        ("grpc.http2.max_frame_size", 2 * limits.FRAME_BYTES),
    ]


_CHANNEL_OPTIONS = [
    # Answers are bounded by how they are made, but for the status of a very large cluster.
    ("grpc.max_receive_message_length", 64 * 2**20),
    # An http_proxy variable would otherwise capture the cluster's traffic.
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # Streams resume by themselves; gRPC's retries would only buffer them a second time.
    ("grpc.enable_retries", 0),
    ("grpc.service_config_disable_resolution", 1),
]


def codec_of(message: Descriptor) -> tuple[Callable[..., bytes] | None, Callable[..., Any] | None]:
    """How to write and read a message. Frames pass as the bytes that they are."""
    if message.name == "Frame":
        return None, None
    message_class = message_factory.GetMessageClass(message)
    return message_class.SerializeToString, message_class.FromString


class Stub:
    """A gRPC client for one daemon, which sends the credentials and turns failures into our errors.

    Any thread may call through it: `_lock` guards only the replacing of its channel. With `aio`,
    its calls are awaited on one event loop.
    """

    def __init__(
        self,
        service: ServiceDescriptor,
        address: Address,
        access: Access,
        *,
        aio: bool = False,
        name: str | None = None,
        patience_s: float = 30.0,
        group: str | None = None,
    ) -> None:
        """A daemon that has gone silent is noticed well within `patience_s`.

        Only stubs of one `group` may share a connection, so a cancel never queues behind data.
        """
        self.address, self.access, self._service = address, access, service
        # Set once the daemon has been found here. An error from anyone else is then worth a retry.
        self.was_reached = False
        connect_s = min(max(patience_s / 3, 1.0), 10.0)
        self.ping_interval_s = min(connect_s / 2, limits.PING_INTERVAL_S)
        self._options = [
            *_CHANNEL_OPTIONS,
            *transport_options(self.ping_interval_s),
            # Despite its name, this is how long one try to connect may take.
            ("grpc.min_reconnect_backoff_ms", round(1000 * connect_s)),
        ]
        self.name = name or service.name.lower()
        self._metadata = ((VERSION_KEY, str(PROTOCOL_VERSION)), (PROOF_KEY, access.proof))
        self._api: Any = grpc.aio if aio else grpc
        self._lock = threading.Lock()
        # What a proxy has last answered, and when. One assignment sets both, so it needs no lock.
        self._proxy_answer = "", -math.inf
        self._open(group)

    def __str__(self) -> str:
        return f"the {self.name} at {self.address}"

    def _open(self, group: str | None = None) -> None:
        sharing = ("afield.group", group) if group else ("grpc.use_local_subchannel_pool", 1)
        channel = self.access.open_channel(self.address, [*self._options, sharing], self._api)
        methods = {}
        for method in self._service.methods:
            make = channel.stream_stream if method.server_streaming else channel.unary_unary
            methods[method.name] = make(
                f"/{self._service.full_name}/{method.name}",
                codec_of(method.input_type)[0],
                codec_of(method.output_type)[1],
            )
        self._channel, self._methods = channel, methods
        self._reopen_at = time.monotonic() + _REOPEN_AFTER_S

    def _reopen(self) -> None:
        """gRPC would keep its connection to whoever answers in the daemon's place."""
        with self._lock:
            if time.monotonic() < self._reopen_at:
                return
            old = self._channel
            self._open()
        if closing := old.close():
            self._closing = asyncio.ensure_future(closing)

    def start(self, method: str, request: Any, timeout_s: float | None = None) -> Any:
        """The call as gRPC returns it: an answer, a stream of them, or an awaitable."""
        try:
            return self._methods[method](
                request,
                timeout=timeout_s and min(timeout_s, _LONGEST_CALL_S),
                metadata=self._metadata,
            )
        except ValueError as closed:
            raise self.unreachable(str(closed)) from None

    def stream_answers(self, method: str, requests: Iterator[Any]) -> Iterator[Any]:
        """A streaming call's answers, but for the empty ones that a proxy's error page can give."""
        return (answer for answer in self.start(method, requests) if answer.ListFields())

    def call(self, method: str, request: Any, timeout_s: float) -> Any:
        """A blocking call that raises afield's errors."""
        try:
            return self.start(method, request, timeout_s)
        except grpc.RpcError as failed:
            raise self.explain(failed) from None

    def call_with_retries(self, method: str, request: Any, timeout_s: float) -> Any:
        """Make a call that is safe to repeat, until it gets through or nothing listens there."""
        give_up_at = time.monotonic() + timeout_s
        while True:
            try:
                return self.call(method, request, max(give_up_at - time.monotonic(), _RETRY_S))
            except errors.ClusterUnreachableError as error:
                if Cause.REFUSED.found_in(error) or time.monotonic() + _RETRY_S > give_up_at:
                    raise
            time.sleep(_RETRY_S)

    def explain(self, failed: Any) -> errors.AfieldError:
        """Turn gRPC's error into afield's. A ClusterUnreachableError is worth another try."""
        error, details = self._at_face_value(failed), failed.details() or ""
        if is_ours(failed) or Cause.MESSAGE_TOO_LARGE.found_in(details):
            return error
        # The coordinator has reached each worker that it lists, if perhaps by another name.
        is_listed = self._service is WORKER and not Cause.UNTRUSTED_CERTIFICATE.found_in(details)
        kind = errors.ClusterUnreachableError if self.was_reached or is_listed else type(error)
        if answer := proxies.answer_in(details):
            error = kind(f"in place of {self}, {answer}")
            self._proxy_answer = str(error), time.monotonic()
        elif kind is errors.ClusterUnreachableError:
            error = self.unreachable(str(error))
        if kind is errors.ClusterUnreachableError and Cause.NOT_GRPC.found_in(details):
            self._reopen()
        return error

    def unreachable(self, message: str) -> errors.ClusterUnreachableError:
        """The error for a try that has failed, with what a proxy has just answered to another.

        gRPC now and then drops a proxy's status, and `_reopen` ends the other calls without one.
        """
        answer, answered_at = self._proxy_answer
        if time.monotonic() - answered_at < _ANSWER_HOLDS_S:
            message = f"{answer}. The last try: {message}"
        return errors.ClusterUnreachableError(message)

    def _at_face_value(self, failed: Any) -> errors.AfieldError:
        code, details = failed.code(), failed.details() or ""
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return errors.ProtocolError(
                f"the server at {self.address} is not an afield {self.name}. Check the address."
            )
        if code is grpc.StatusCode.UNAUTHENTICATED and is_ours(failed):
            return errors.AuthenticationError(f"{self} {self.access.refusal}")
        if code is grpc.StatusCode.UNAVAILABLE and Cause.UNTRUSTED_CERTIFICATE.found_in(details):
            if self.access.is_derived:
                return errors.AuthenticationError(f"{self} {self.access.refusal}")
            return errors.AuthenticationError(
                f"the TLS certificate of {self} is not trusted, or is not for that address "
                f"({details})"
            )
        if code is grpc.StatusCode.UNAVAILABLE and Cause.PEER_WITHOUT_TLS.found_in(details):
            return errors.AuthenticationError(f"{self} {WITHOUT_TLS}")
        kind = _ERROR_OF.get(code, errors.ClusterUnreachableError)
        if kind is errors.ClusterUnreachableError and not is_ours(failed):
            return kind(f"{self} does not answer ({details})")
        return kind(details)

    def silence_before(self, error: errors.AfieldError) -> float:
        """The seconds for which the daemon may have been gone when a call ended with `error`."""
        return 2 * self.ping_interval_s if Cause.UNANSWERED_PING.found_in(error) else 0.0

    def close(self) -> Any:
        with self._lock:
            self._reopen_at = math.inf
        return self._channel.close()


def is_ours(failed: Any) -> bool:
    """Whether a daemon gave this status itself, with a message that needs no more words."""
    return any(key == VERSION_KEY for key, _ in failed.trailing_metadata() or ())
