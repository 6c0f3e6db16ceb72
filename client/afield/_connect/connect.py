"""`connect`, which finds or starts a cluster and opens a context on it."""

import contextlib
import logging
import math
import os
import sys
import threading
from collections.abc import Callable, Mapping

from afield._connect.context import Context
from afield._connect.handshake import ContextOptions, open_session
from afield._connect.private_cluster import PrivateCluster
from afield._runtime import open_contexts
from afield._runtime.route import Route
from afield_core.errors import (
    ClusterUnreachableError,
    ContextLostError,
    NameInUseError,
    ProtocolError,
)
from afield_core.units import parse_duration, parse_switch
from afield_proto import limits, runs, warm, warm_launch, warm_start, warm_state
from afield_proto.endpoint import tokens
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.endpoint.tokens import FilePath
from afield_proto.ssh.address import SshAddress, is_ssh
from afield_proto.systems import require_posix

_JOIN_TIMEOUT_S = 30.0
_START_TIMEOUT_S = warm_launch.START_TIMEOUT_S
_WITHDRAWAL_S = 3.0
_DEADLINE_S = 30.0
# Nobody is there to start a run again, so it waits long for its coordinator.
_DEADLINE_IN_A_RUN_S = 3600.0
_log = logging.getLogger("afield")

# The process in which this module first used gRPC.
_grpc_pid: int | None = None
# So that threads which ask for one name at once get one context.
_naming = threading.RLock()


def connect(
    address: str | None = None,
    *,
    name: str | None = None,
    workers: int | None = None,
    spread: bool | None = None,
    token: str | None = None,
    direct: bool = False,
    shared_memory: bool = True,
    lease: float | str | None = None,
    ray: str | None = None,
    reuse: bool = False,
    remote_python: str | os.PathLike[str] | None = None,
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
    With `spread`, or AFIELD_SPREAD, `ctx.group` is the default device, so that large tensors lie on
    all of the workers.
    With `reuse`, the warm cluster takes the private one's place, and is started if need be.
    With an address such as "ssh://user@host", that machine's warm cluster does. afield is installed
    there if need be, on top of `remote_python` or else of the Python on its PATH.
    With a `name`, what is in `ctx.kept` outlives this client, and is there for the next one of that
    name. It needs a cluster that stays, so with no address it implies `reuse`.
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
    count, is_spread = _worker_count(workers), _is_spread(spread)
    if name is not None and not limits.is_context_name(name):
        raise ValueError(f"a name is {limits.CONTEXT_NAME_RULE}, not {name!r:.120}")
    if reuse and (address or ray):
        raise ValueError("reuse=True finds the warm cluster itself: leave out the address and ray")
    if ray and address and not is_ssh(address):
        raise ValueError("ray= starts a cluster of its own: leave out the address")
    address = address or (None if ray else _variable("address"))
    lease_s, timeout_s = _duration("lease", lease), _duration("timeout", timeout)
    cluster_s = _duration("cluster_deadline", cluster_deadline)
    transport_s = _duration("transport_deadline", transport_deadline) or _DEADLINE_S
    given = {"--memory-limit": memory_limit, "--threads": threads, "--backend": backend}
    worker_flags = {flag: str(value) for flag, value in given.items() if value is not None}
    ray_flags = _ray_flags(
        ray or (None if address or reuse or name else _variable("ray")),
        {"--ray-cpus": ray_cpus, "--ray-gpus": ray_gpus, "--ray-memory": ray_memory},
        timeout_s,
    )
    files = {"tls_ca": tls_ca, "tls_cert": tls_cert, "tls_key": tls_key}
    uses_tls = _uses_tls(tls, has_files=any(files.values()))
    options = ContextOptions(count, lease_s, bool(shared_memory), timeout_s, name or "")

    run = runs.Membership.own()
    if run and address and address.strip() in (_variable("address"), run.address):
        # The script joins the cluster that it runs on, as that is.
        address, token, remote_python = _variable("address"), None, None
        worker_flags, ray_flags = {}, {}
        cluster_s = cluster_s or _DEADLINE_IN_A_RUN_S
        if run.is_script and name in (None, run.name):
            options = options._replace(name=run.name, run=run.run)
    if remote_python and not is_ssh(address):
        raise ValueError('remote_python goes with an address such as "ssh://host"')
    deadlines = cluster_s or _DEADLINE_S, transport_s

    def open_context() -> Context:
        if address is None:
            require_posix("a local cluster")
            if reuse or name:
                return _on_warm_cluster(options, worker_flags | ray_flags, direct, deadlines)
            if any(files.values()):
                raise ValueError("a private cluster takes no certificates. Use `afield up`.")
            # It runs its clients' code, and the variables may hold a token that others know.
            access = Access(Access.load(token).token or tokens.new(), uses_tls)
            return _on_private_cluster(options, access, worker_flags | ray_flags, direct, deadlines)
        if is_ssh(address):
            if token or any(files.values()):
                raise ValueError(
                    "with an ssh:// address, leave out the token and the certificates: SSH brings "
                    "the cluster's own"
                )
            target = SshAddress.parse(address)
            python = os.fspath(remote_python) if remote_python else _variable("remote_python")
            return _open_already(options, target) or _over_ssh(
                target, python, options, worker_flags | ray_flags, (cluster_s, transport_s)
            )
        if worker_flags:
            raise ValueError(
                f"start the workers of a running cluster with {', '.join(worker_flags)}"
            )
        where = Address.parse(address)
        found = files if tls is False else {x: path or _variable(x) for x, path in files.items()}
        access = (None if token else _known_access(where)) or _access(token, uses_tls, found)
        _warn_if_in_clear(where, access)
        route = Route(where, access, direct, *deadlines)
        return _open_already(options, where) or Context(
            *open_session(route, options, _JOIN_TIMEOUT_S)
        )

    earlier = open_contexts.opened.copy()
    context = _named(open_context) if options.name else open_context()
    # A name that is open already stays as it is, unless this call says otherwise.
    if spread is not None or context not in earlier:
        context._session.is_spread = is_spread
    return context


def _named(open_context: Callable[[], Context]) -> Context:
    with _naming:
        try:
            return open_context()
        except NameInUseError as error:
            # This process may hold it, by another spelling of the address.
            for context in open_contexts.opened:
                if context.id == vars(error).get("holder"):
                    open_contexts.choose(context)
                    return context
            raise


def _open_already(options: ContextOptions, address: Address | SshAddress) -> Context | None:
    """This process's context of that name, as when a notebook's cell is run again."""
    for context in open_contexts.opened.copy() if options.name else ():
        if (context.name, context.address) == (options.name, str(address)):
            if not context._session.failures.ending:
                open_contexts.choose(context)
                return context
            context._stays_open = False
            # What it has lost, the next one shows.
            with contextlib.suppress(Exception):
                context._close(None)
    return None


def _on_private_cluster(
    options: ContextOptions,
    access: Access,
    flags: dict[str, str],
    direct: bool,
    deadlines: tuple[float, float],
) -> Context:
    start_s = options.timeout_s or _START_TIMEOUT_S
    if "--ray" in flags:
        # The cluster times the wait for Ray itself, since it can say what is missing.
        start_s += _START_TIMEOUT_S
    cluster = PrivateCluster(options.workers, access, flags, start_s)
    with contextlib.ExitStack() as on_error:
        on_error.callback(cluster.stop)
        _warn_if_in_clear(cluster.address, access)
        route = Route(cluster.address, access, direct, *deadlines, cluster.has_exited)
        # A debugger may pause the client for any length of time.
        options = options._replace(lease_s=options.lease_s or math.inf)
        opened = open_session(route, options, _JOIN_TIMEOUT_S)
        on_error.pop_all()
    return Context(*opened, cluster)


def _on_warm_cluster(
    options: ContextOptions, flags: dict[str, str], direct: bool, deadlines: tuple[float, float]
) -> Context:
    while True:
        start_s = options.timeout_s or _START_TIMEOUT_S
        record = warm_start.find_or_start(options.workers, flags, start_s)
        route = Route(Address.parse(record.address), record.access, direct, *deadlines)
        try:
            found = _open_already(options, route.address)
            return found or Context(*open_session(route, options, _WITHDRAWAL_S))
        except (ClusterUnreachableError, ProtocolError) as error:
            # One that is ending, or has lost a worker and holds nothing, withdraws its record.
            if warm.find() == record:
                problem = f"cannot serve this client: {str(error).partition('. ')[0]}"
                if refusal := warm_state.refusal(problem):
                    raise type(error)(refusal) from None
                raise


def _over_ssh(
    target: SshAddress,
    python: str | None,
    options: ContextOptions,
    flags: dict[str, str],
    deadlines: tuple[float | None, float],
) -> Context:
    from afield_proto.ssh import tunnel as ssh

    failed: tuple[warm.ClusterRecord, Exception] | None = None
    while True:
        start_s = options.timeout_s or _START_TIMEOUT_S
        tunnel = ssh.Tunnel.to_cluster(target, python, options.workers, flags, start_s)
        with contextlib.ExitStack() as on_error:
            on_error.callback(tunnel.close)
            # As on this host, one that cannot serve may have made way for another.
            if failed and failed[0] == tunnel.record:
                raise ClusterUnreachableError(
                    f"{str(failed[1]).partition('. ')[0]}. Ask for fewer workers, or end it and "
                    f"all that it keeps with `afield down --address {target}`."
                )
            cluster_s = deadlines[0] or ssh.DEADLINE_S
            access, is_gone = tunnel.record.access, tunnel.has_exited
            route = Route(tunnel.address, access, False, cluster_s, deadlines[1], is_gone, tunnel)
            try:
                opened = open_session(route, options, _WITHDRAWAL_S)
            except ClusterUnreachableError as error:
                failed = tunnel.record, error
                continue
            on_error.pop_all()
        return Context(*opened)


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
    return has_files or not _switch("no_tls")


def _is_spread(spread: bool | None) -> bool:
    if not isinstance(spread, bool | None):
        raise ValueError(f"spread is True or False, not {spread!r:.80}")
    return _switch("spread") if spread is None else spread


def _switch(name: str) -> bool:
    try:
        return parse_switch(_variable(name) or "false")
    except ValueError as error:
        raise ValueError(f"AFIELD_{name.upper()}: {error}") from None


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
