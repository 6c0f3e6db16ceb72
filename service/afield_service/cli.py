"""The `afield` command. Every flag is also an AFIELD_* variable."""

import asyncio
import dataclasses
import json
import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

from afield_core.errors import AfieldError
from afield_core.units import parse_duration
from afield_proto import rpc
from afield_proto.address import DEFAULT_PORT, Address
from afield_proto.v1 import cluster_pb2 as pb
from afield_service import logs, status
from afield_service.settings import CoordinatorSettings, SettingsError, WorkerSettings

_Command = TypeVar("_Command", bound=Callable[..., Any])
_Settings = TypeVar("_Settings", CoordinatorSettings, WorkerSettings)
_CALL_TIMEOUT_S = 8.0
_LOCAL = f"127.0.0.1:{DEFAULT_PORT}"


class _Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


_ADDRESS = _Parsed("HOST:PORT", Address.parse)
_DURATION = _Parsed("DURATION", parse_duration)


def _option(flag: str, *names: str, **details: Any) -> Callable[[_Command], _Command]:
    variable = "AFIELD_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(
        flag, *names, envvar=variable, show_envvar=True, show_default=True, **details
    )


def _group(*options: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def add_all(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add_all


_log_options = _option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    help="The least severe messages to log.",
)
_coordinator_options = _group(
    _option("--listen", type=_ADDRESS, default=_LOCAL, help="Port 0 takes a free one."),
    _option(
        "--lease",
        "lease_s",
        type=_DURATION,
        default=CoordinatorSettings.lease_s,
        help="How long a context outlives a client that has gone silent.",
    ),
    _option(
        "--liveness-timeout",
        "liveness_timeout_s",
        type=_DURATION,
        default=CoordinatorSettings.liveness_timeout_s,
        help="How soon a silent worker is given up.",
    ),
)
_worker_options = _group(
    _option(
        "--threads",
        type=click.IntRange(min=1),
        help="BLAS threads. By default, workers on one host share its cores.",
    ),
    _option(
        "--transport-deadline",
        "transport_deadline_s",
        type=_DURATION,
        default=WorkerSettings.transport_deadline_s,
        help="How long a transfer to another worker may make no progress.",
    ),
)
_address_option = _option("--address", type=_ADDRESS, default=_LOCAL, help="The coordinator.")


def _access() -> rpc.Access:
    return rpc.Access(os.environ.get("AFIELD_TOKEN", "").strip() or None)


def _settings(kind: type[_Settings], options: dict[str, Any]) -> _Settings:
    names = {field.name for field in dataclasses.fields(kind)}
    return kind(access=_access(), **{name: options[name] for name in names & options.keys()})


def _ask(address: Address, method: str, request: object) -> Any:
    stub = rpc.Stub(rpc.COORDINATOR, address, _access())
    try:
        return stub.call(method, request, _CALL_TIMEOUT_S)
    finally:
        stub.close()


class _Afield(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (AfieldError, SettingsError) as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Afield, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="afield", prog_name="afield")
def main() -> None:
    """Run and inspect an afield cluster."""


@main.command()
@_coordinator_options
@_log_options
def coordinator(log_level: str, **options: Any) -> None:
    """Run a coordinator, which clients and workers connect to."""
    from afield_service.coordinator import daemon

    logs.configure(log_level)
    asyncio.run(daemon.serve(_settings(CoordinatorSettings, options)))


@main.command()
@_option("--coordinator", type=_ADDRESS, default=_LOCAL, help="It may start after the worker.")
@_option("--listen", type=_ADDRESS, default="127.0.0.1:0", help="Port 0 takes a free one.")
@_option("--name", help="By default, the host's name and the process ID.")
@_worker_options
@_log_options
def worker(log_level: str, **options: Any) -> None:
    """Run a worker, which holds tensors and runs their ops."""
    from afield_service.worker import daemon

    logs.configure(log_level)
    daemon.serve(_settings(WorkerSettings, options))


@main.command()
@_option("--workers", type=click.IntRange(0, 1024), default=1, help="How many to start.")
@_coordinator_options
@_worker_options
@_log_options
def up(workers: int, log_level: str, listen: Address, **options: Any) -> None:
    """Run a coordinator and its workers in the foreground."""
    from afield_service.launch import local

    def announce(address: Address) -> None:
        click.echo(f'afield is ready at {address}. Connect with af.connect("{address}").')

    logs.configure(log_level)
    coordinator_settings = _settings(CoordinatorSettings, options | {"listen": listen})
    worker_settings = _settings(WorkerSettings, options)
    with local.worker_processes(workers) as children:
        asyncio.run(
            local.serve(children, coordinator_settings, worker_settings, log_level, announce)
        )


@main.command("status")
@_address_option
@_option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
def show_status(address: Address, as_json: bool) -> None:
    """List the workers and the contexts."""
    data = status.as_data(_ask(address, "Status", pb.Empty()), str(address))
    click.echo(json.dumps(data, indent=2) if as_json else status.as_text(data))
