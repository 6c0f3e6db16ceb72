"""The daemons' settings, each declared once with its flag, default and help."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from afield_proto import limits
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import DEFAULT_PORT, Address
from afield_service.config import data_roots as roots
from afield_service.config.options import (
    ADDRESS,
    ADVERTISED,
    AMOUNT,
    DURATION,
    LISTEN,
    NAME,
    RAY_ADDRESS,
    SIZE,
    SWITCH,
    WAIT,
    Option,
    ValueType,
    count,
    size,
)

LOCAL = f"127.0.0.1:{DEFAULT_PORT}"


class SettingsError(Exception):
    """A daemon cannot start as it was told to. The message is all that its user needs."""


def _setting(flag: str, kind: ValueType, default: str | None, help: str) -> Any:
    value = None if default is None else kind.parse(default)
    return field(default=value, metadata={"option": Option(flag, kind, default, help)})


def _repeated_setting(flag: str, kind: ValueType, help: str) -> Any:
    return field(default=(), metadata={"option": Option(flag, kind, None, help, repeats=True)})


@dataclass(frozen=True)
class DaemonSettings:
    """The settings that a coordinator and a worker both have."""

    access: Access = field(default_factory=Access)
    max_requests: int = _setting(
        "--max-requests",
        count(1, 10**6),
        "50000",
        "Streams and calls at once. Cancels, renewals and health checks need no slot.",
    )
    queue_timeout_s: float = _setting(
        "--queue-timeout", WAIT, "5s", "How long a request or a new context waits for a slot."
    )
    message_bytes: int = _setting(
        "--max-message-size",
        size("4MiB", "1GiB"),
        "16MiB",
        "The largest message. Arrays travel in chunks, and have no limit.",
    )
    cluster_deadline_s: float = _setting(
        "--cluster-deadline", WAIT, "30s", "How long a control call to another daemon may take."
    )


@dataclass(frozen=True)
class CoordinatorSettings(DaemonSettings):
    """A coordinator's settings, among them the limits that it gives each context."""

    listen: Address = _setting("--listen", LISTEN, LOCAL, "Port 0 takes a free one.")
    http: Address | None = _setting(
        "--http",
        ValueType("HOST:PORT", lambda text: Address.parse_tcp(text, default_port=DEFAULT_PORT + 1)),
        None,
        "Serve a read-only page and /metrics here. Beyond loopback: with --tls-cert or --no-tls.",
    )
    lease_s: float | None = _setting(
        "--lease",
        DURATION,
        None,
        "End a context whose client has been silent for so long. Without it, the next two apply.",
    )
    silent_after_s: float = _setting(
        "--silent-after",
        DURATION,
        "60s",
        "When a silent client's work is cancelled, unless its tensors depend on that.",
    )
    retention_s: float = _setting(
        "--retention",
        DURATION,
        "12h",
        "How long its tensors stay after that, unless another context needs the memory.",
    )
    liveness_timeout_s: float = _setting(
        "--liveness-timeout", WAIT, "10s", "How soon a silent worker is given up."
    )
    max_contexts: int = _setting("--max-contexts", count(1, 10**6), "10000", "Open contexts.")
    queued_bytes: int = _setting(
        "--max-queued",
        size("1MiB", "64GiB"),
        "64MiB",
        "Work that a context has sent to one worker and that has not run. A faster client waits.",
    )
    rank: int = _setting(
        "--max-rank", count(1, limits.RANK), str(limits.RANK), "The axes of a tensor."
    )
    definitions: int = _setting(
        "--max-definitions",
        count(1, 2**20),
        "4096",
        "Ops with their attributes that a stream keeps interned. Older ones are sent again.",
    )


@dataclass(frozen=True)
class WorkerSettings(DaemonSettings):
    """A worker's settings."""

    coordinator: Address = _setting("--coordinator", ADDRESS, LOCAL, "It may start later.")
    listen: Address = _setting("--listen", LISTEN, "127.0.0.1:0", "Port 0 takes a free one.")
    advertise: Address | None = _setting(
        "--advertise",
        ADVERTISED,
        None,
        "Where the coordinator and other workers reach it, if that is not where it listens.",
    )
    no_local_socket: bool = _setting(
        "--no-local-socket",
        SWITCH,
        "false",
        "Take streams over gRPC alone, also from its own user's processes on its host.",
    )
    name: str | None = _setting("--name", NAME, None, "By default the host's, with the process ID.")
    threads: int | None = _setting(
        "--threads",
        count(1, 4096),
        None,
        "For kernels. By default OMP_NUM_THREADS or its kin, or else a share of the host's cores.",
    )
    backend: str = _setting(
        "--backend",
        ValueType("NAME", lambda text: NAME.parse(text).lower()),
        "numpy",
        "What holds the tensors and runs the kernels: numpy, torch, or an installed plugin.",
    )
    allow_code: bool = _setting("--allow-code", SWITCH, "false", "Run clients' own Python.")
    data_roots: tuple[str, ...] = _repeated_setting(
        "--data-root",
        ValueType("FOLDER|URL", roots.parse),
        "Clients may have it read files under this, or anything with '*'. It can be repeated.",
    )
    write_roots: tuple[str, ...] = _repeated_setting(
        "--write-root",
        ValueType("FOLDER|URL", roots.parse),
        "Clients may have it write files under this, or anywhere with '*'. It can be repeated.",
    )
    memory_limit_bytes: int | None = _setting(
        "--memory-limit",
        SIZE,
        None,
        "For all tensors. By default, workers share 80% of their host's or their cgroup's.",
    )
    context_memory_limit_bytes: int | None = _setting(
        "--context-memory-limit", SIZE, None, "For one context's tensors. By default the worker's."
    )
    transport_deadline_s: float = _setting(
        "--transport-deadline",
        WAIT,
        "30s",
        "How long a transfer to another worker may make no progress.",
    )
    step_s: float = _setting(
        "--kernel-step", WAIT, "25ms", "A longer kernel runs in steps of this, or in a helper."
    )
    fuse_above_bytes: int = _setting(
        "--fuse-above", SIZE, "128KiB", "Elementwise ops of this size run fused, in blocks."
    )
    # Where a private cluster's client finds its modules, for the functions that it sends.
    python_path: tuple[str, ...] = ()


@dataclass(frozen=True)
class RaySettings:
    """Which Ray cluster runs the workers, if any, and what each worker reserves there."""

    ray: str | None = _setting(
        "--ray",
        RAY_ADDRESS,
        None,
        "Run the workers as actors of this Ray: auto, HOST:PORT, or local for one of their own.",
    )
    ray_cpus: float = _setting("--ray-cpus", AMOUNT, "1", "The CPUs that each actor reserves.")
    ray_gpus: float = _setting("--ray-gpus", AMOUNT, "0", "The GPUs that each actor reserves.")
    ray_memory_bytes: int | None = _setting(
        "--ray-memory", SIZE, None, "What each actor reserves. 80% of it is its default limit."
    )
    ray_timeout_s: float = _setting(
        "--ray-timeout", WAIT, "20s", "How long to wait for Ray to place the actors."
    )


Settings = TypeVar("Settings", CoordinatorSettings, WorkerSettings, RaySettings)
# They differ between the daemons of a cluster that is started as a whole.
PER_DAEMON = frozenset({"coordinator", "listen", "advertise", "name", "http"})


def options_of(kind: type[DaemonSettings | RaySettings]) -> dict[str, Option]:
    return {x.name: x.metadata["option"] for x in dataclasses.fields(kind) if x.metadata}


def from_environment(kind: type[Settings], given: Mapping[str, str], **fixed: Any) -> Settings:
    """Settings without a command line. `given` has text by flag, and goes before the variables."""
    values: dict[str, Any] = {}
    for name, option in options_of(kind).items():
        text = given.get(option.flag) or os.environ.get(option.variable, "").strip()
        if text and name not in PER_DAEMON:
            try:
                parse = option.type.parse
                values[name] = tuple(map(parse, text.split(","))) if option.repeats else parse(text)
            except ValueError as error:
                source = option.flag if option.flag in given else option.variable
                raise SettingsError(f"{source}: {error}") from None
    return kind(**(values | fixed))
