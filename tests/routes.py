"""The ways that a stream can take, and which one it has taken."""

import os

import pytest

from afield_proto.transports.unix_socket import SocketEnd

HAS_SOCKETS = os.environ.get("AFIELD_TEST_TRANSPORT") != "grpc"
needs_sockets = pytest.mark.skipif(not HAS_SOCKETS, reason="this pass has no local sockets")
# As arguments of `connect`. Without sockets, the first is relayed and has shared memory.
ROUTES = {
    "local": {},
    "relayed": {"shared_memory": False},
    "direct": {"shared_memory": False, "direct": True},
}


def is_on_socket(device):
    """Whether the stream to this device's worker, which has answered, is on the local socket."""
    transport = device._stream.driver._transport
    assert transport
    return isinstance(transport, SocketEnd)
