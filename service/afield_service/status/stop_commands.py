"""Builds the `afield cancel` and `afield close` command lines that a status suggests."""

import contextlib
import itertools
import shlex
import socket
from collections.abc import Iterable

from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address

# The reader puts an ID in its place. It comes before anything that a user has named.
CONTEXT = "CONTEXT"


def reachable(coordinator: Address, called: Address | None = None) -> Address:
    """One that listens on every interface is at the host that the reader has `called`."""
    if not coordinator.is_wildcard:
        return coordinator
    host = called.host if called and not called.is_wildcard else socket.gethostname()
    return coordinator._replace(host=host)


def commands(
    address: Address, access: Access, files: Iterable[tuple[str, str]] = ()
) -> dict[str, str]:
    """`files` are the flags with which the reader has named a token or a certificate."""
    files = list(files)
    return {verb: command(verb, CONTEXT, address, access, files) for verb in ("cancel", "close")}


def command(
    verb: str,
    name: str,
    address: Address,
    access: Access,
    files: Iterable[tuple[str, str]],
    *more: str,
) -> str:
    flags = ["--address", str(address), *itertools.chain(*files)]
    flags += [] if access.tls else ["--no-tls"]
    return shlex.join(["afield", verb, name, *flags, *more])


def for_page(coordinator: Address, access: Access, host_header: str) -> dict[str, object]:
    """The commands for a reader of the page, with a note on where they work and what they need."""
    called = None
    with contextlib.suppress(ValueError):
        called = Address.parse_tcp(host_header)
    address = reachable(coordinator, called)
    where = f" on the host {socket.gethostname()}" if coordinator.is_loopback else ""
    needs = "the cluster's token"
    if access.own and access.uses_tls(coordinator):
        needs += ", and your --tls-ca" + (", --tls-cert and --tls-key" if access.is_mutual else "")
    return {
        "address": str(address),
        "commands": commands(address, access),
        "commands_note": f"Run these commands{where} with {needs}.",
    }
