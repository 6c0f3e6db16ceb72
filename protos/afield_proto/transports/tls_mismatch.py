"""Finds out why a first call fails in the TLS handshake. Often gRPC says only "Socket closed"."""

import contextlib
import socket
import ssl
from typing import Any

from afield_core import awake
from afield_core.errors import AfieldError, AuthenticationError, ClusterUnreachableError
from afield_proto.endpoint.tls import AUTHORITY_NAME
from afield_proto.transports.rpc import WITHOUT_TLS, Stub

_TIMEOUT_S = 0.5
# A cut can look like a refused certificate, but not for this long.
_SUSPECT_FOR_S = 1.0


class TlsDiagnosis:
    """Explains one caller's failed first tries to reach a daemon, by probing the daemon's TLS."""

    def __init__(self) -> None:
        self._plausible_at = awake.now()

    def of(self, stub: Stub, error: AfieldError, *, is_last_try: bool = False) -> AfieldError:
        """The error, or one that names the mismatch behind it. It may wait for the network."""
        if not isinstance(error, AuthenticationError | ClusterUnreachableError):
            return error
        is_refused = isinstance(error, AuthenticationError)
        if not (mismatch := _mismatch(stub, is_refused)):
            self._plausible_at = awake.now()
        elif is_refused or is_last_try or awake.now() >= self._plausible_at + _SUSPECT_FOR_S:
            return AuthenticationError(f"{stub} {mismatch}")
        return error


def call_once(stub: Stub, method: str, request: object, timeout_s: float) -> Any:
    """A command's only call on a stub, which it closes."""
    with contextlib.closing(stub):
        try:
            return stub.call(method, request, timeout_s)
        except AfieldError as error:
            raise TlsDiagnosis().of(stub, error, is_last_try=True) from None


def _mismatch(stub: Stub, is_refused: bool) -> str | None:
    access = stub.access
    if stub.address.is_socket or (is_refused and not access.tls):
        return None
    # It sends nothing beyond the handshake, so it need not trust the other end.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        with (
            socket.create_connection(stub.address, _TIMEOUT_S) as plain,
            context.wrap_socket(plain) as secured,
        ):
            is_derived = AUTHORITY_NAME.encode() in (secured.getpeercert(True) or b"")
            if is_derived and not access.tls:
                return "uses TLS. Leave out tls=False and --no-tls, and unset AFIELD_NO_TLS."
            if is_derived and access.own:
                return (
                    "uses TLS with certificates that its token gives. Leave out tls_ca, tls_cert "
                    "and tls_key, their flags and their AFIELD_TLS_* variables."
                )
            if not is_derived and not access.own:
                return (
                    "uses TLS with a certificate of its own. Pass its authority as tls_ca or "
                    "--tls-ca, or set AFIELD_TLS_CA."
                )
            if access.own and not is_refused and _is_turned_away(secured):
                return (
                    "demands a certificate that its own authority has signed. Pass one as "
                    "tls_cert and tls_key, or set AFIELD_TLS_CERT and AFIELD_TLS_KEY."
                )
    except OSError as error:
        if access.tls and getattr(error, "reason", None) == "WRONG_VERSION_NUMBER":
            return WITHOUT_TLS
    return None


def _is_turned_away(secured: ssl.SSLSocket) -> bool:
    """A gRPC server speaks first to a caller that it admits."""
    try:
        return not secured.recv(1)
    except (ConnectionError, ssl.SSLError):
        return True
