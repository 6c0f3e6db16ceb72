"""Asks a coordinator for a context, and waits for its workers."""

import contextlib
import logging
import time
from typing import NamedTuple

from afield._runtime import open_contexts
from afield._runtime.route import Route
from afield._runtime.session import Session
from afield_core import awake
from afield_core.errors import AfieldError, ClusterUnreachableError, NameInUseError
from afield_proto import limits
from afield_proto.endpoint import identity
from afield_proto.transports import rpc
from afield_proto.transports.tls_mismatch import TlsDiagnosis
from afield_proto.v1 import cluster_pb2 as pb
from afield_proto.v1.stream_pb2 import KeptTensor

_ANSWER_TIMEOUT_S = 5.0
_RETRY_S = 0.05
_log = logging.getLogger("afield")


class ContextOptions(NamedTuple):
    """The arguments of `connect` that shape the context. None leaves a default duration."""

    workers: int
    lease_s: float | None
    shared_memory: bool
    timeout_s: float | None
    name: str = ""
    # The run whose script this is.
    run: int = 0


def open_session(
    route: Route, options: ContextOptions, usual_join_s: float
) -> tuple[Session, list[KeptTensor]]:
    """Also gives what the context's name keeps."""
    request = pb.CreateContextRequest(
        lease_s=options.lease_s,
        client=identity.who_we_are(),
        shared_memory=options.shared_memory,
        process=None if route.tunnel else identity.own_process(),
        name=options.name,
        run=options.run,
    )
    coordinator = rpc.Stub(
        rpc.COORDINATOR, route.address, route.access, patience_s=route.cluster_deadline_s
    )
    answer_s = options.timeout_s or _ANSWER_TIMEOUT_S
    try:
        grant = _ask_for_context(coordinator, route, request, answer_s)
    except NameInUseError as error:
        with contextlib.closing(coordinator):
            if any(each.name == options.name for each in open_contexts.opened):
                look = pb.NameOrder(name=options.name)
                vars(error)["holder"] = coordinator.call("Order", look, answer_s).context_id
        raise
    except BaseException:
        coordinator.close()
        raise
    session = Session(route, coordinator, grant)
    try:
        if options.run:
            _take_the_workers_there_are(session, options.workers)
        else:
            _await_workers(session, options.workers, options.timeout_s or usual_join_s)
    except BaseException:
        session.close(_ANSWER_TIMEOUT_S)
        raise
    return session, list(grant.kept)


def _ask_for_context(
    coordinator: rpc.Stub, route: Route, request: pb.CreateContextRequest, timeout_s: float
) -> pb.ContextGrant:
    """Wait for a coordinator that is just starting, and keep the reason why it does not answer."""
    give_up_at, deadline_s = awake.now() + timeout_s, route.cluster_deadline_s
    if request.name:
        deadline_s += limits.TAKING_A_NAME_S
    diagnosis = TlsDiagnosis()
    while True:
        try:
            coordinator.call("Greet", pb.Empty(), max(give_up_at - awake.now(), 1))
            # If a grant is lost on its way here, the context ends with its lease or this process.
            grant: pb.ContextGrant = coordinator.call("CreateContext", request, deadline_s)
            return grant
        except AfieldError as failed:
            is_last_try = awake.now() >= give_up_at or route.is_gone()
            error = diagnosis.of(coordinator, failed, is_last_try=is_last_try)
            if not isinstance(error, ClusterUnreachableError):
                raise error from None
            if is_last_try:
                raise ClusterUnreachableError(
                    f"{error}. Check the address, or start a cluster there with `afield up`."
                ) from None
        time.sleep(_RETRY_S)


def _take_the_workers_there_are(session: Session, wanted: int) -> None:
    """A script that was written for a private cluster asks for a number that it could choose."""
    session.workers.sort()
    if (count := len(session.workers.live)) < wanted:
        _log.warning("afield: this run's cluster has %d worker(s), not %d", count, wanted)


def _await_workers(session: Session, count: int, timeout_s: float) -> None:
    for _ in session.workers.views(timeout_s):
        if len(session.workers.live) >= count:
            session.workers.sort()
            return
    address = session.route.address
    raise ClusterUnreachableError(
        f"the cluster at {address} has {len(session.workers.live)} of {count} worker(s) "
        f"after {timeout_s:g} s. Start more with `afield worker --coordinator {address}`."
    )
