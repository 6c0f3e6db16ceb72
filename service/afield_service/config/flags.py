"""Turns settings into the flags of a command, and the flags back into settings."""

import dataclasses
import os
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import click

from afield_proto import warm
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_service.config.options import SWITCH, Option, ValueType
from afield_service.config.settings import DaemonSettings, Settings, SettingsError, options_of

_Command = TypeVar("_Command", bound=Callable[..., Any])
_FILE = ValueType("FILE", str)

CREDENTIALS = {
    "token_file": Option(
        "--token-file",
        _FILE,
        None,
        "It holds the token. By default AFIELD_TOKEN does, or else `token` in the state folder.",
    ),
    "no_tls": Option(
        "--no-tls", SWITCH, "false", "Encrypt nothing, as behind a proxy that ends TLS."
    ),
    "tls_ca": Option(
        "--tls-ca", _FILE, None, "The authority of the daemons' own certificates, if any."
    ),
    "tls_cert": Option("--tls-cert", _FILE, None, "This process's certificate."),
    "tls_key": Option("--tls-key", _FILE, None, "The key of that certificate."),
}
DAEMON_CREDENTIALS = CREDENTIALS | {
    "mutual_tls": Option("--mutual-tls", SWITCH, "false", "Demand a certificate of every caller.")
}


class _ClickType(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """Adapts a ValueType to click's interface for the type of a parameter."""

    envvar_list_splitter = ","

    def __init__(self, value_type: ValueType) -> None:
        self.name, self._parse = value_type

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


def flags(*groups: dict[str, Option]) -> Callable[[_Command], _Command]:
    """A flag for each option, passed to the command by the option's name."""

    def add_all(command: _Command) -> _Command:
        for name, option in reversed({n: o for group in groups for n, o in group.items()}.items()):
            details: dict[str, Any] = {"type": _ClickType(option.type), "default": option.default}
            command = click.option(
                option.flag,
                name,
                envvar=option.variable if option.has_variable else None,
                multiple=option.repeats,
                show_envvar=True,
                show_default=True,
                help=option.help,
                **({"is_flag": True} if option.type is SWITCH else details),
            )(command)
        return command

    return add_all


def access_from(
    values: dict[str, Any], calls: Address | None = None, *, needs_token: bool = True
) -> Access:
    """The credentials in the flags, unless it `calls` the warm cluster, whose own come first."""
    files = {name: values[name] for name in ("token_file", "tls_ca", "tls_cert", "tls_key")}
    tls, is_mutual = not values["no_tls"], values.get("mutual_tls", False)
    try:
        known = warm.access_to(calls) if calls else None
        # A worker needs a certificate of its own where the cluster's do not come from the token.
        if known and not (known.own and files["tls_cert"]):
            return known
        given = Access.load(os.environ.get("AFIELD_TOKEN"), **files, tls=tls, is_mutual=is_mutual)
        if known:
            return dataclasses.replace(given, token=known.token)
        return given.or_default_token() if needs_token or given.is_derived else given
    except ValueError as error:
        raise SettingsError(str(error)) from None


def settings_from(
    kind: type[Settings], values: dict[str, Any], leave_out: Collection[str] = ()
) -> Settings:
    fields = {name: values[name] for name in options_of(kind) if name not in leave_out}
    if issubclass(kind, DaemonSettings):
        fields["access"] = access_from(values, fields.get("coordinator"))
    return kind(**fields)
