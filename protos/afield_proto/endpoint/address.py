"""Parses and prints the address of a daemon."""

import ipaddress
import re
from typing import NamedTuple

DEFAULT_PORT = 7410
_TCP = re.compile(
    r"(?:(?:grpc|tcp|afield)://)?(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<host>[a-z0-9_.-]*))"
    r"(?::(?P<port>[0-9]{1,5}))?/?"
)
# gRPC reads it as a URL, so it has no character that would need escaping.
_SOCKET = re.compile(r"unix:(/[\w+-][\w./+-]*)", re.ASCII)


class Address(NamedTuple):
    """Where a daemon listens: a host and a port, or the Unix socket of a private cluster."""

    # Or the path of a Unix socket.
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _SOCKET.fullmatch(text.strip()) if isinstance(text, str) else None
        return cls(match[1], 0) if match else cls.parse_tcp(text)

    @classmethod
    def parse_tcp(cls, text: str, default_port: int = DEFAULT_PORT) -> "Address":
        match = _TCP.fullmatch(text.strip().lower()) if isinstance(text, str) else None
        if match and (match["v6"] or match["host"] or match["port"]):
            host, port = match["v6"] or match["host"], int(match["port"] or default_port)
            if port < 2**16 and _is_possible(host):
                return cls(host or "127.0.0.1", port)
        raise ValueError(
            f"{text!r} is not an address. Write HOST:PORT, such as 127.0.0.1:{DEFAULT_PORT} "
            f"or [::1]:{DEFAULT_PORT}."
        )

    @property
    def is_socket(self) -> bool:
        return self.host.startswith("/")

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost" or self.is_socket

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    def seen_through(self, coordinator: "Address") -> "Address":
        """A worker that its coordinator reaches on loopback is on the coordinator's host."""
        is_there = self.is_loopback and not coordinator.is_loopback
        return self._replace(host=coordinator.host) if is_there else self

    def __str__(self) -> str:
        if self.is_socket:
            return f"unix:{self.host}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _is_possible(host: str) -> bool:
    """Whether it is an IP address, or could be a name. A name never ends in a number."""
    try:
        if ":" in host or host.rpartition(".")[2].isdigit():
            ipaddress.ip_address(host)
        else:
            host.encode("idna")
    except ValueError:
        return False
    return True
