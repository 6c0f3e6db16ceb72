"""How someone who sees the page reaches the coordinator from a shell."""

import contextlib
import socket

from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_service.status import stop_commands
from afield_service.status.summary import Entry


def directions(coordinator: Address, access: Access, host_header: str) -> Entry:
    called = None
    with contextlib.suppress(ValueError):
        called = Address.parse_tcp(host_header)
    address = stop_commands.reachable(coordinator, called)
    where = f" on the host {socket.gethostname()}" if coordinator.is_loopback else ""
    needs = "the cluster's token"
    if access.own and access.uses_tls(coordinator):
        needs += ", and your --tls-ca" + (", --tls-cert and --tls-key" if access.is_mutual else "")
    return {
        "address": str(address),
        "commands": stop_commands.commands(address, access),
        "commands_note": f"Run these commands{where} with {needs}.",
    }
