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

from afield_core.errors import AfieldError
from afield_core.failure import printable
from afield_proto.endpoint.address import Address
from afield_proto.systems import require_posix
from afield_proto.v1 import cluster_pb2 as pb
from afield_service.commands import page_here, running, stopping, target
from afield_service.config import logs as log_settings
from afield_service.config.flags import (
    DAEMON_CREDENTIALS,
    flags,
    settings_from,
)
from afield_service.config.options import SWITCH, Option, ValueType, count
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
from afield_service.status import summary, text

_DEFAULT = ParameterSource.DEFAULT
_ALIVE = "A worker passes without its coordinator too. For a liveness probe."
_SAVE = "First write its shared variables and kept tensors to this checkpoint."
_THERE = "An ssh:// address, for the warm cluster of that machine."
_REMOTE = {"address": target.OPTIONS["address"]._replace(help=_THERE)} | target.PYTHON
_REASON = {"reason": Option("--reason", ValueType("TEXT", str), None, "For the client's error.")}
_WORKERS = {"workers": Option("--workers", count(0, 1024), "1", "How many to start.")}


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
@flags(options_of(CoordinatorSettings), DAEMON_CREDENTIALS, log_settings.OPTIONS)
def coordinator(log_level: str, **values: Any) -> None:
    """Run a coordinator, which clients and workers connect to."""
    require_posix("a coordinator")
    from afield_service.coordinator import daemon

    log_settings.configure(log_level, values["log_format"])
    asyncio.run(daemon.serve(settings_from(CoordinatorSettings, values)))


@main.command()
@flags(options_of(WorkerSettings), DAEMON_CREDENTIALS, log_settings.OPTIONS)
def worker(log_level: str, **values: Any) -> None:
    """Run a worker, which holds tensors and runs their ops."""
    require_posix("a worker")
    from afield_service.worker import daemon

    log_settings.configure(log_level, values["log_format"])
    daemon.serve(settings_from(WorkerSettings, values))


@main.command()
@flags(
    _WORKERS,
    _REMOTE,
    warm_cluster.OPTIONS,
    options_of(RaySettings),
    options_of(CoordinatorSettings),
    {name: x for name, x in options_of(WorkerSettings).items() if name not in PER_DAEMON},
    DAEMON_CREDENTIALS,
    log_settings.OPTIONS,
)
def up(workers: int, detach: bool, idle_timeout_s: float, log_level: str, **values: Any) -> None:
    """Run a coordinator and its workers, in the foreground or as the warm cluster."""
    if there := target.other_machine(values):
        click.echo(target.start_there(there, values["remote_python"], sys.argv[1:]))
        return
    require_posix("a local cluster")
    from afield_service.launch import cluster, local_workers

    def announce(address: Address) -> None:
        there = address._replace(host=socket.gethostname()) if address.is_wildcard else address
        click.echo(f'afield is ready at {address}. Connect with af.connect("{there}").')

    log_settings.configure(log_level, values["log_format"])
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
@flags({"save": Option("--save", ValueType("FILE", str), None, _SAVE)}, _REMOTE)
def down(save: str | None, **values: Any) -> None:
    """End the warm cluster, with all of its contexts and containers."""
    if there := target.other_machine(values):
        command = ["down", *([f"--save={save}"] if save else [])]
        if output := target.run_there(there, values["remote_python"], command):
            # Its first line has an address that means nothing here.
            click.echo("\n".join([f"Ended the warm cluster on {there}.", *output.splitlines()[1:]]))
            return
    if there or (ended := warm_cluster.stop(Path(save) if save else None)) is None:
        where = f" on {there}" if there else ""
        if save:
            raise SettingsError(f"no warm cluster is up{where}, so nothing was saved")
        click.echo(f"No warm cluster is up{where}.")
        return
    click.echo(f"Ended the warm cluster at {ended.address}.")
    if ended.listing:
        click.echo(f"It held:\n{ended.listing}")
    if save:
        click.echo(f"Saved {ended.variables_saved} variable(s) and kept tensor(s) to {save}.")


@main.command("health")
@flags(target.OPTIONS, {"alive": Option("--alive", SWITCH, "false", _ALIVE)})
def check_health(alive: bool, **values: Any) -> None:
    """Exit with 0 if a coordinator answers, or a worker has joined its cluster."""
    with target.reach(values, needs_token=False) as cluster:
        health.require(health.ALIVE if alive else health.READY, cluster.address, cluster.access)
        click.echo(f"{cluster.address} is {'alive' if alive else 'ready'}.")


@main.command("status")
@flags(target.OPTIONS, {"as_json": Option("--json", SWITCH, "false", "Print JSON, for programs.")})
def show_status(as_json: bool, **values: Any) -> None:
    """Say if the cluster is healthy, who holds its memory, what runs and what has failed."""
    with target.reach(values) as cluster:
        data = summary.as_data(cluster.ask("Status", pb.Empty()), str(cluster.address))
    data["commands"] = cluster.stop_commands
    click.echo(json.dumps(data, indent=2) if as_json else text.as_text(data))


@main.command()
@flags(target.OPTIONS, page_here.OPTIONS)
def page(http: Address, no_browser: bool, **values: Any) -> None:
    """Serve the cluster's status page on this machine, and open it in a browser."""
    with target.reach(values) as cluster:
        asyncio.run(page_here.serve(cluster, http, opens_browser=not no_browser))


@main.command(context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@flags(target.OPTIONS, running.OPTIONS, _WORKERS)
def run(script: str, args: tuple[str, ...], name: str | None, detach: bool, **values: Any) -> None:
    """Run a Python script beside the workers, show its output, and exit with its status."""
    request = running.request_for(script, args, name, detach=detach)
    with target.reach(values, may_start=True) as cluster:
        status = running.start(cluster, request)
    sys.exit(status)


@main.command()
@click.argument("name")
@flags(target.OPTIONS, {"follow": Option("--follow", SWITCH, "false", "Go on until it ends.")})
def logs(name: str, follow: bool, **values: Any) -> None:
    """Show the output of a run, and how it is doing or has ended."""
    with target.reach(values) as cluster:
        running.show(cluster, name, follow=follow)


@main.command()
@click.argument("context")
@flags(target.OPTIONS, _REASON)
def cancel(context: str, reason: str | None, **values: Any) -> None:
    """Cancel the current work of a context, by its ID or name, or its run. Its tensors stay."""
    with target.reach(values) as cluster:
        stopping.cancel(cluster, context, printable(reason or ""))


@main.command()
@click.argument("context")
@flags(target.OPTIONS, _REASON)
def close(context: str, reason: str | None, **values: Any) -> None:
    """End a context, by its ID or name, with its run and all that it keeps."""
    with target.reach(values) as cluster:
        stopping.close(cluster, context, printable(reason or ""))
