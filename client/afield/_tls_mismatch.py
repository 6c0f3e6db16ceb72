"""Finds out why a coordinator hangs up at once. gRPC says only "Socket closed"."""

import socket
import ssl

from afield_proto.access import Access
from afield_proto.address import Address

_TIMEOUT_S = 0.5


def tls_mismatch(address: Address, access: Access) -> str | None:
    """What the coordinator wants of TLS, if that may be what this client lacks."""
    # It sends nothing beyond the handshake, so it need not trust the other end.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        with (
            socket.create_connection(address, _TIMEOUT_S) as plain,
            context.wrap_socket(plain) as secured,
        ):
            if not access.uses_tls:
                return f"the coordinator at {address} uses TLS. Pass tls_ca, or set AFIELD_TLS_CA."
            if not _is_turned_away(secured):
                return None
    except OSError:
        return None
    return (
        f"the coordinator at {address} demands a certificate that its own authority has signed. "
        "Pass one as tls_cert and tls_key, or set AFIELD_TLS_CERT and AFIELD_TLS_KEY."
    )


def _is_turned_away(secured: ssl.SSLSocket) -> bool:
    """A gRPC server speaks first to a caller that it admits."""
    try:
        return not secured.recv(1)
    except (ConnectionError, ssl.SSLError):
        return True
