"""Opening a context."""

import contextlib
import getpass
import math
import os
import secrets
import socket
import time

from afield import _contexts, _waiting
from afield._context import Context
from afield._private_cluster import PrivateCluster
from afield._session import Route, Session
from afield_core.errors import ClusterUnreachableError, ContextLostError
from afield_core.units import parse_duration
from afield_proto import rpc
from afield_proto.address import Address
from afield_proto.v1 import cluster_pb2 as pb

_MOST_PRIVATE_WORKERS = 1024
_ANSWER_TIMEOUT_S = 5.0
_JOIN_TIMEOUT_S = 30.0
_START_TIMEOUT_S = 120.0
_CLUSTER_DEADLINE_S = 30.0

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
    timeout: float | str | None = None,
    cluster_deadline: float | str | None = None,
) -> Context:
    """Open a context, which becomes the default one.

    With no `address` and no AFIELD_ADDRESS, this starts a private cluster of `workers`. With one,
    it waits up to `timeout` until `workers` have joined. `direct` sends ops straight to the
    workers. The context outlives a silent client by `lease`, and an unreachable coordinator by
    `cluster_deadline`. Durations are seconds, or text such as "500ms".
    """
    _refuse_after_fork()
    count = _worker_count(workers)
    address = address or _variable("ADDRESS")
    token = (token or "").strip() or _variable("TOKEN")
    lease_s = _duration("lease", lease)
    timeout_s = _duration("timeout", timeout)
    deadline_s = _duration("cluster_deadline", cluster_deadline) or _CLUSTER_DEADLINE_S

    with contextlib.ExitStack() as on_error:
        cluster = None
        if address is None:
            if not 1 <= count <= _MOST_PRIVATE_WORKERS:
                raise ValueError(f"a private cluster has 1 to {_MOST_PRIVATE_WORKERS} workers")
            access = rpc.Access(token or secrets.token_urlsafe(32))
            request = {"workers": count, "token": access.token}
            cluster = PrivateCluster(request, timeout_s or _START_TIMEOUT_S)
            on_error.callback(cluster.stop)
            route = Route(cluster.address, access, direct, deadline_s, cluster.has_exited)
            # A debugger may pause the client for any length of time.
            lease_s = lease_s or math.inf
        else:
            where = Address.parse(address)
            route = Route(where, rpc.Access(token or _own_token(where)), direct, deadline_s)
        session = _open_session(route, lease_s, timeout_s or _ANSWER_TIMEOUT_S)
        on_error.callback(session.close, _ANSWER_TIMEOUT_S)
        _await_workers(session, count, timeout_s or _JOIN_TIMEOUT_S)
        on_error.pop_all()
    return Context(session, cluster)


def _refuse_after_fork() -> None:
    global _grpc_pid
    _grpc_pid = _grpc_pid or os.getpid()
    if _grpc_pid != os.getpid():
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


def _own_token(address: Address) -> str | None:
    """The token of this process's private cluster at that address."""
    for context in _contexts.opened:
        if context._cluster and context._cluster.address == address:
            return context._session.route.access.token
    return None


def _open_session(route: Route, lease_s: float | None, timeout_s: float) -> Session:
    user = "someone"
    with contextlib.suppress(KeyError, OSError):
        user = getpass.getuser()
    client = f"{user}@{socket.gethostname()}, process {os.getpid()}"
    coordinator = rpc.Stub(rpc.COORDINATOR, route.address, route.access)
    try:
        request = pb.CreateContextRequest(lease_s=lease_s, client=client)
        grant = coordinator.call("CreateContext", request, timeout_s, patient=True)
    except BaseException as error:
        coordinator.close()
        if isinstance(error, ClusterUnreachableError):
            raise ClusterUnreachableError(
                f"{error}. Check the address, or start a cluster there with `afield up`."
            ) from None
        raise
    return Session(route, coordinator, grant)


def _await_workers(session: Session, count: int, timeout_s: float) -> None:
    give_up_at = time.monotonic() + timeout_s
    while True:
        changed = session.next_view
        session.require_open()
        if len(session.live_lanes) >= count:
            session.sort_workers()
            return
        if not _waiting.block([changed], (), give_up_at - time.monotonic()):
            address = session.route.address
            raise ClusterUnreachableError(
                f"the cluster at {address} has {len(session.live_lanes)} of {count} worker(s) "
                f"after {timeout_s:g} s. Start more with `afield worker --coordinator {address}`."
            )
