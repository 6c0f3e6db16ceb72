"""`connect`, which finds or starts a cluster and opens a context on it."""

import contextlib
import logging
import math
import os
import sys
from collections.abc import Mapping

from afield._connect import warm_cluster
from afield._connect.context import Context
from afield._connect.handshake import ContextOptions, open_session
from afield._connect.private_cluster import PrivateCluster
from afield._runtime import open_contexts
from afield._runtime.route import Route
from afield_core.errors import ClusterUnreachableError, ContextLostError, ProtocolError
from afield_core.units import parse_duration, parse_switch
from afield_proto import warm, warm_state
from afield_proto.endpoint import tokens
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.endpoint.tokens import FilePath
from afield_proto.systems import require_posix

_JOIN_TIMEOUT_S = 30.0
_START_TIMEOUT_S = 120.0
_WITHDRAWAL_S = 3.0
_DEADLINE_S = 30.0
_log = logging.getLogger("afield")

# The process in which this module first used gRPC.
_grpc_pid: int | None = None


def connect(
    address: str | None = None,
    *,
    workers: int | None = None,
    token: str | None = None,
    direct: bool = False,
    shared_memory: bool = True,
    lease: float | str | None = None,
    ray: str | None = None,
    reuse: bool = False,
    tls: bool | None = None,
    tls_ca: FilePath | None = None,
    tls_cert: FilePath | None = None,
    tls_key: FilePath | None = None,
    timeout: float | str | None = None,
    cluster_deadline: float | str | None = None,
    transport_deadline: float | str | None = None,
    memory_limit: int | str | None = None,
    threads: int | None = None,
    ray_cpus: float | None = None,
    ray_gpus: float | None = None,
    ray_memory: int | str | None = None,
    backend: str | None = None,
) -> Context:
    """Open a context, which becomes the default one.

    With no `address` and no AFIELD_ADDRESS, this starts a private cluster of `workers`, each with
    `memory_limit`, `threads` and `backend` ("numpy" or "torch"). With an address, it waits up to
    `timeout` until `workers` have joined.
    With `ray` ("auto", "local" or HOST:PORT), the private cluster's workers are Ray actors, each
    reserving `ray_cpus`, `ray_gpus` and `ray_memory`; `timeout` bounds the wait for their places.
    With `reuse`, the warm cluster takes the private one's place, and is started if need be.
    `token` is the cluster's, by default the one in your state folder. Connections are encrypted
    with it, unless `tls_ca` names an authority of the cluster's own, or `tls` is False.
    Your own workers on this host are reached by a Unix socket and shared memory, unless
    `shared_memory` is False. Others are reached by gRPC, through the coordinator unless `direct`.
    With `lease`, the context ends once the client has been silent for that long; otherwise its
    tensors stay for hours. It outlives an unreachable coordinator by `cluster_deadline`. A worker
    is given up when nothing has reached it for `transport_deadline`. Durations are seconds, or
    text such as "500ms".
    """
    _refuse_after_fork()
    count = _worker_count(workers)
    if reuse and (address or ray):
        raise ValueError("reuse=True finds the warm cluster itself: leave out the address and ray")
    if ray and address:
        raise ValueError("ray= starts a cluster of its own: leave out the address")
    address = None if ray else address or _variable("address")
    if address is None:
        require_posix("a local cluster")
    lease_s, timeout_s = _duration("lease", lease), _duration("timeout", timeout)
    deadlines = (
        _duration("cluster_deadline", cluster_deadline) or _DEADLINE_S,
        _duration("transport_deadline", transport_deadline) or _DEADLINE_S,
    )
    given = {"--memory-limit": memory_limit, "--threads": threads, "--backend": backend}
    worker_flags = {flag: str(value) for flag, value in given.items() if value is not None}
    ray_flags = _ray_flags(
        None if address or reuse else ray or _variable("ray"),
        {"--ray-cpus": ray_cpus, "--ray-gpus": ray_gpus, "--ray-memory": ray_memory},
        timeout_s,
    )
    files = {"tls_ca": tls_ca, "tls_cert": tls_cert, "tls_key": tls_key}
    uses_tls = _uses_tls(tls, has_files=any(files.values()))
    options = ContextOptions(count, lease_s, bool(shared_memory), timeout_s)

    while reuse and address is None:
        record = warm_cluster.find_or_start(count, worker_flags, timeout_s or _START_TIMEOUT_S)
        route = Route(Address.parse(record.address), record.access, direct, *deadlines)
        try:
            return Context(open_session(route, options, _WITHDRAWAL_S), None)
        except (ClusterUnreachableError, ProtocolError) as error:
            # One that is ending, or has lost a worker and holds nothing, withdraws its record.
            if warm.find() == record:
                problem = f"cannot serve this client: {str(error).partition('. ')[0]}"
                if refusal := warm_state.refusal(problem):
                    raise type(error)(refusal) from None
                raise

    with contextlib.ExitStack() as on_error:
        cluster = None
        if address is None:
            if any(files.values()):
                raise ValueError("a private cluster takes no certificates. Use `afield up`.")
            # It runs its clients' code, and the variables may hold a token that others know.
            access = Access(Access.load(token).token or tokens.new(), uses_tls)
            start_s = timeout_s or _START_TIMEOUT_S
            if ray_flags:
                # The cluster times the wait for Ray itself, since it can say what is missing.
                start_s += _START_TIMEOUT_S
            cluster = PrivateCluster(count, access, worker_flags | ray_flags, start_s)
            on_error.callback(cluster.stop)
            _warn_if_in_clear(cluster.address, access)
            route = Route(cluster.address, access, direct, *deadlines, cluster.has_exited)
            # A debugger may pause the client for any length of time.
            options = options._replace(lease_s=lease_s or math.inf)
        elif worker_flags:
            raise ValueError(
                f"start the workers of a running cluster with {', '.join(worker_flags)}"
            )
        else:
            where = Address.parse(address)
            if tls is not False:
                files = {name: path or _variable(name) for name, path in files.items()}
            access = (None if token else _known_access(where)) or _access(token, uses_tls, files)
            _warn_if_in_clear(where, access)
            route = Route(where, access, direct, *deadlines)
        session = open_session(route, options, _JOIN_TIMEOUT_S)
        on_error.pop_all()
    return Context(session, cluster)


def _ray_flags(
    ray: str | None, amounts: Mapping[str, object], timeout_s: float | None
) -> dict[str, str]:
    given = {flag: str(amount) for flag, amount in amounts.items() if amount is not None}
    if not ray:
        if given:
            raise ValueError('ray_cpus, ray_gpus and ray_memory need ray=, such as ray="auto"')
        return {}
    if not isinstance(ray, str):
        raise ValueError(f'ray is "auto", "local" or "HOST:PORT", not {ray!r:.80}')
    # Of several on a host, Ray's own search might not pick the one that this program has joined.
    if ray == "auto" and (own := sys.modules.get("ray")) and own.is_initialized():
        ray = str(own.get_runtime_context().gcs_address)
    return {"--ray": ray, **given} | ({"--ray-timeout": f"{timeout_s:f}"} if timeout_s else {})


def is_forked() -> bool:
    """Whether this process was forked from one that had connected."""
    return _grpc_pid not in (None, os.getpid())


def _refuse_after_fork() -> None:
    global _grpc_pid
    _grpc_pid = _grpc_pid or os.getpid()
    if is_forked():
        raise ContextLostError(
            "this process was forked from one that had connected, and gRPC does not survive a "
            'fork. Start the process with the "spawn" method.'
        )


def _variable(name: str) -> str | None:
    return os.environ.get(f"AFIELD_{name.upper()}", "").strip() or None


def _duration(name: str, given: float | str | None) -> float | None:
    value = _variable(name) if given is None else given
    try:
        return None if value is None else parse_duration(value)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _worker_count(workers: int | None) -> int:
    if workers is None:
        return 1
    if isinstance(workers, bool) or not hasattr(workers, "__index__") or workers < 0:
        raise ValueError(f"workers is a count, such as 2, not {workers!r}")
    return int(workers)


def _uses_tls(tls: bool | None, *, has_files: bool) -> bool:
    """An argument goes before the variable."""
    if not isinstance(tls, bool | None):
        raise ValueError(f"tls is True or False, not {tls!r:.80}")
    if tls is not None:
        return tls
    try:
        return has_files or not parse_switch(_variable("no_tls") or "false")
    except ValueError as error:
        raise ValueError(f"AFIELD_NO_TLS: {error}") from None


def _known_access(address: Address) -> Access | None:
    """A process knows the tokens of its own private cluster and of the warm one."""
    for context in open_contexts.opened:
        if context._cluster and context._cluster.address == address:
            return context._session.route.access
    return warm.access_to(address)


def _access(token: str | None, tls: bool, files: Mapping[str, FilePath | None]) -> Access:
    ca, cert, key = files.values()
    token_file = None if token else _variable("token_file")
    given = Access.load(token or _variable("token"), token_file, ca, cert, key, tls=tls)
    return given.or_default_token()


def _warn_if_in_clear(address: Address, access: Access) -> None:
    if not (access.tls or address.is_loopback):
        _log.warning("without TLS, all data goes to %s in clear", address)
