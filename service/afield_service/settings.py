"""What can be set on the daemons, with the defaults."""

from dataclasses import dataclass, field

from afield_proto.address import DEFAULT_PORT, Address
from afield_proto.rpc import Access


class SettingsError(Exception):
    """A daemon cannot start as it was told to. The message is all that its user needs."""


@dataclass(frozen=True)
class CoordinatorSettings:
    listen: Address = field(default=Address("127.0.0.1", DEFAULT_PORT))
    access: Access = field(default_factory=Access)
    lease_s: float = 60.0
    liveness_timeout_s: float = 10.0


@dataclass(frozen=True)
class WorkerSettings:
    coordinator: Address = field(default=Address("127.0.0.1", DEFAULT_PORT))
    listen: Address = field(default=Address("127.0.0.1", 0))
    access: Access = field(default_factory=Access)
    name: str | None = None
    threads: int | None = None
    transport_deadline_s: float = 30.0
