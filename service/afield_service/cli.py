"""The `afield` command."""

import asyncio
import contextlib
import io
import json
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from afield_core.errors import AfieldError, CancelledError
from afield_core.failure import Failure, printable
from afield_proto import warm
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.systems import require_posix
from afield_proto.transports import rpc
from afield_proto.transports.tls_mismatch import call_once
from afield_proto.v1 import cluster_pb2 as pb
from afield_proto.v1 import stream_pb2
from afield_service.config import logs, settings
from afield_service.config.flags import (
    CREDENTIALS,
    DAEMON_CREDENTIALS,
    access_from,
    flags,
    settings_from,
)
from afield_service.config.options import ADDRESS, SWITCH, Option, ValueType, count
from afield_service.config.settings import (
    PER_DAEMON,
    CoordinatorSettings,
    RaySettings,
    SettingsError,
    WorkerSettings,
    options_of,
)
from afield_service.launch import warm as warm_cluster
from afield_service.launch.warm_supervisor import WarmSupervisor, is_detached
from afield_service.serving import health
from afield_service.status import stop_commands, summary, text

_CALL_TIMEOUT_S = 8.0
_DEFAULT = ParameterSource.DEFAULT
_WHERE = f"By default the warm cluster's coordinator, or else {settings.LOCAL}."
_ALIVE = "A worker passes without its coordinator too. For a liveness probe."
_SAVE = "First write the variables in its containers to this checkpoint."
_ADDRESS = {"address": Option("--address", ADDRESS, None, _WHERE)}
_REASON = {"reason": Option("--reason", ValueType("TEXT", str), None, "For the client's error.")}


def _target(values: dict[str, Any], *, needs_token: bool = True) -> tuple[Address, Access]:
    """Where to call, and with what. It notes the address in `values`."""
    if values["address"] is None and (record := warm.find()):
        values["address"] = Address.parse(record.address)
    values["address"] = address = values["address"] or Address.parse(settings.LOCAL)
    return address, access_from(values, address, needs_token=needs_token)


def _ask(values: dict[str, Any], method: str, request: object) -> Any:
    return call_once(rpc.Stub(rpc.COORDINATOR, *_target(values)), method, request, _CALL_TIMEOUT_S)


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        # Without its context, click leaves out the lines on usage.
        raise click.UsageError(error.format_message()) from None
    except (AfieldError, SettingsError) as error:
        raise click.ClickException(str(error)) from None


class _CommandGroup(click.Group):
    """The `afield` command's click group, which prints each expected error as one line."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # With no arguments, the error is the help.
        with _one_line_errors() if args else contextlib.nullcontext():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _one_line_errors():
            return super().invoke(ctx)


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="afield", prog_name="afield")
def main() -> None:
    """Run and inspect an afield cluster."""
    # On Windows, a pipe or a file takes only the characters of one code page.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@main.command()
@flags(options_of(CoordinatorSettings), DAEMON_CREDENTIALS, logs.OPTIONS)
def coordinator(log_level: str, **values: Any) -> None:
    """Run a coordinator, which clients and workers connect to."""
    require_posix("a coordinator")
    from afield_service.coordinator import daemon

    logs.configure(log_level, values["log_format"])
    asyncio.run(daemon.serve(settings_from(CoordinatorSettings, values)))


@main.command()
@flags(options_of(WorkerSettings), DAEMON_CREDENTIALS, logs.OPTIONS)
def worker(log_level: str, **values: Any) -> None:
    """Run a worker, which holds tensors and runs their ops."""
    require_posix("a worker")
    from afield_service.worker import daemon

    logs.configure(log_level, values["log_format"])
    daemon.serve(settings_from(WorkerSettings, values))


@main.command()
@flags(
    {"workers": Option("--workers", count(0, 1024), "1", "How many to start.")},
    warm_cluster.OPTIONS,
    options_of(RaySettings),
    options_of(CoordinatorSettings),
    {name: x for name, x in options_of(WorkerSettings).items() if name not in PER_DAEMON},
    DAEMON_CREDENTIALS,
    logs.OPTIONS,
)
def up(workers: int, detach: bool, idle_timeout_s: float, log_level: str, **values: Any) -> None:
    """Run a coordinator and its workers, in the foreground or as the warm cluster."""
    require_posix("a local cluster")
    from afield_service.launch import cluster, local_workers

    def announce(address: Address) -> None:
        there = address._replace(host=socket.gethostname()) if address.is_wildcard else address
        click.echo(f'afield is ready at {address}. Connect with af.connect("{there}").')

    logs.configure(log_level, values["log_format"])
    if detach and click.get_current_context().get_parameter_source("listen") is _DEFAULT:
        values["listen"] = values["listen"]._replace(port=0)
    coordinator_settings = settings_from(CoordinatorSettings, values)
    worker_settings = settings_from(WorkerSettings, values, leave_out=PER_DAEMON)
    supervisor = None
    if detach:
        if not is_detached():
            click.echo(warm_cluster.ensure(sys.argv[1:]))
            return
        supervisor = WarmSupervisor(workers, worker_settings, idle_timeout_s).supervise
    on_ray = settings_from(RaySettings, values)
    places: contextlib.AbstractContextManager[cluster.WorkerGroup] = local_workers.reserve(workers)
    if on_ray.ray:
        from afield_service.launch import ray_workers

        places = ray_workers.reserve(workers, on_ray)
    with places as group:
        asyncio.run(
            cluster.serve(
                group, coordinator_settings, worker_settings, log_level, announce, supervisor
            )
        )


@main.command()
@flags({"save": Option("--save", ValueType("FILE", Path), None, _SAVE)})
def down(save: Path | None) -> None:
    """End the warm cluster, with all of its contexts and containers."""
    if (ended := warm_cluster.stop(save)) is None:
        if save:
            raise SettingsError("no warm cluster is up, so nothing was saved")
        click.echo("No warm cluster is up.")
        return
    click.echo(f"Ended the warm cluster at {ended.address}.")
    if ended.listing:
        click.echo(f"It held:\n{ended.listing}")
    if save:
        click.echo(f"Saved {ended.variables_saved} variable(s) to {save}.")


@main.command("health")
@flags(_ADDRESS, {"alive": Option("--alive", SWITCH, "false", _ALIVE)}, CREDENTIALS)
def check_health(alive: bool, **values: Any) -> None:
    """Exit with 0 if a coordinator answers, or a worker has joined its cluster."""
    health.require(health.ALIVE if alive else health.READY, *_target(values, needs_token=False))
    click.echo(f"{values['address']} is {'alive' if alive else 'ready'}.")


@main.command("status")
@flags(
    _ADDRESS,
    {"as_json": Option("--json", SWITCH, "false", "Print JSON, for programs.")},
    CREDENTIALS,
)
def show_status(as_json: bool, **values: Any) -> None:
    """Say if the cluster is healthy, who holds its memory, what runs and what has failed."""
    address, access = _target(values)
    data = summary.as_data(_ask(values, "Status", pb.Empty()), str(address))
    files = [(x.flag, values[n]) for n, x in CREDENTIALS.items() if isinstance(values[n], str)]
    here = stop_commands.reachable(address, Address.parse(settings.LOCAL))
    data["commands"] = stop_commands.commands(here, access, files)
    click.echo(json.dumps(data, indent=2) if as_json else text.as_text(data))


def _open_context(context_id: str, values: dict[str, Any]) -> int:
    typed = context_id.strip().lower().removeprefix("0x").lstrip("0")
    open_ids = [context.id for context in _ask(values, "ListContexts", pb.Empty()).contexts]
    found: int | None = next((x for x in open_ids if typed in (f"{x:x}", str(x))), None)
    if found is None:
        raise SettingsError(f"no context {context_id!r} is open. `afield status` lists them.")
    return found


@main.command()
@click.argument("context_id")
@flags(_ADDRESS, _REASON, CREDENTIALS)
def cancel(context_id: str, reason: str | None, **values: Any) -> None:
    """Cancel a context's current work. Its client keeps its tensors, and can go on."""
    found = _open_context(context_id, values)
    why = "the work was cancelled with `afield cancel`" + (f": {reason}" if reason else "")
    interrupt = stream_pb2.Failure(**Failure.of(CancelledError(why))._asdict())
    _ask(values, "Cancel", pb.CancelRequest(context_id=found, interrupt=interrupt))
    click.echo(f"Cancelled the work of context {found:016x}.")


@main.command()
@click.argument("context_id")
@flags(_ADDRESS, _REASON, CREDENTIALS)
def close(context_id: str, reason: str | None, **values: Any) -> None:
    """End a context, and free its memory. Its client's next use of it raises an error."""
    found = _open_context(context_id, values)
    reply = _ask(values, "Evict", pb.EvictRequest(context_id=found, reason=printable(reason or "")))
    click.echo(f"Closed context {found:016x}.")
    for name in reply.unconfirmed:
        click.echo(f"Worker {name!r} has not answered. It frees its part when it does.")
