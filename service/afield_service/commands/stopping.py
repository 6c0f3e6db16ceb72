"""`afield cancel` and `afield close`."""

import click

from afield_core.errors import CancelledError, ClusterUnreachableError
from afield_core.failure import Failure
from afield_proto import limits, runs
from afield_proto.v1 import cluster_pb2 as pb
from afield_proto.v1 import stream_pb2
from afield_service.commands import running
from afield_service.commands.target import Cluster
from afield_service.config.settings import SettingsError

# It travels in the header of an error, among other places.
_REASON_LENGTH = 300


def cancel(cluster: Cluster, typed: str, reason: str) -> None:
    why = "cancelled with `afield cancel`" + (f": {reason[:_REASON_LENGTH]}" if reason else "")
    found, reply = _find(cluster, typed)
    if isinstance(found, int):
        interrupt = Failure.of(CancelledError(f"the work was {why}"))._asdict()
        cluster.ask(
            "Cancel", pb.CancelRequest(context_id=found, interrupt=stream_pb2.Failure(**interrupt))
        )
        click.echo(f"Cancelled the work of context {found:016x}.")
        return
    run = runs.latest(reply.parts)
    run = run if run and run.state == pb.Run.RUNNING else None
    # A worker may not have heard yet that its client has gone.
    has_context = reply.context_id or any(x.is_busy or x.is_held for x in reply.parts)
    if not (run or has_context or reply.unconfirmed):
        click.echo(f"Nothing is running under {found!r}.")
        return
    order = pb.NameOrder(name=found, action=pb.NameOrder.CANCEL)
    if run:
        order.run, order.kills = run.id, bool(run.reason)
    order.reason = f"it was {why}" if run else f"the work was {why}"
    if unconfirmed := cluster.ask("Order", order, limits.TAKING_A_NAME_S).unconfirmed:
        raise ClusterUnreachableError(
            f"the cancel has no answer from worker {', '.join(map(repr, unconfirmed))}, so the "
            "work may go on there. See `afield status`."
        )
    if run:
        running.until_ended(cluster, run)
    click.echo(f"Cancelled the {'run' if run else 'work of context'} {found!r}.")


def close(cluster: Cluster, typed: str, reason: str) -> None:
    found, _ = _find(cluster, typed)
    if isinstance(found, int):
        reply = cluster.ask("Evict", pb.EvictRequest(context_id=found, reason=reason))
        click.echo(f"Closed context {found:016x}.")
    else:
        why = "an operator closed it with `afield close`"
        why += f" ({reason[:_REASON_LENGTH]})" if reason else ""
        order = pb.NameOrder(name=found, action=pb.NameOrder.DISCARD, reason=why)
        reply = cluster.ask("Order", order, limits.TAKING_A_NAME_S)
        keys = {entry.key for part in reply.parts for entry in part.tensors}
        click.echo(f"Closed context {found!r}, and freed its {len(keys)} kept tensor(s).")
    for name in reply.unconfirmed:
        click.echo(f"Worker {name!r} has not answered. It frees its part when it does.")


def _find(cluster: Cluster, typed: str) -> tuple[int | str, pb.OrderReply]:
    """The ID of a context without a name, or else a name and what it has."""
    name, digits = typed.strip(), typed.strip().lower().removeprefix("0x").lstrip("0")
    for context in cluster.ask("ListContexts", pb.Empty()).contexts:
        if digits in (f"{context.id:x}", str(context.id)):
            if not context.name:
                return context.id, pb.OrderReply()
            name = context.name
    if limits.is_context_name(name):
        reply = cluster.ask("Order", pb.NameOrder(name=name), limits.TAKING_A_NAME_S)
        if reply.parts or reply.context_id or reply.unconfirmed:
            return name, reply
    raise SettingsError(f"no context {typed!r} is open. `afield status` lists them.")
