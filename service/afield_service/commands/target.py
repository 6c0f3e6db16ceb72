"""Finds the cluster that a command is for, and calls it."""

import contextlib
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from afield_core import awake
from afield_core.errors import AfieldError, ClusterUnreachableError
from afield_proto import warm, warm_launch, warm_start
from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.ssh.address import SshAddress, is_ssh
from afield_proto.systems import IS_POSIX
from afield_proto.transports import rpc
from afield_proto.transports.tls_mismatch import TlsDiagnosis
from afield_service.config.flags import CREDENTIALS, access_from
from afield_service.config.options import Option, ValueType
from afield_service.config.settings import LOCAL, SettingsError
from afield_service.status import stop_commands

if TYPE_CHECKING:
    from afield_proto.ssh.tunnel import Tunnel

CALL_TIMEOUT_S = 8.0
_OUTAGE_S = 300.0
_RETRY_S = 0.2


def _parse_address(text: str) -> Address | SshAddress:
    return SshAddress.parse(text) if is_ssh(text) else Address.parse(text)


PYTHON = {
    "remote_python": Option(
        "--remote-python",
        ValueType("PATH", str),
        None,
        "For an ssh:// address: the Python there, or its environment's folder.",
    )
}
OPTIONS = {
    "address": Option(
        "--address",
        ValueType("ADDRESS", _parse_address),
        None,
        f"HOST:PORT or ssh://HOST. By default the warm cluster's coordinator, or else {LOCAL}.",
    ),
    **PYTHON,
    **CREDENTIALS,
}


@dataclass
class Cluster:
    """A command's way to a coordinator. Any thread may call through it."""

    address: Address
    access: Access
    # The flags by which its user has named a token or a certificate.
    files: list[tuple[str, str]]
    tunnel: "Tunnel | None"

    def __post_init__(self) -> None:
        self.stub = rpc.Stub(rpc.COORDINATOR, self.address, self.access)

    @property
    def is_warm(self) -> bool:
        """Whether it is this user's own, on this machine."""
        return warm.access_to(self.address) is not None

    @property
    def stop_commands(self) -> dict[str, str]:
        here = stop_commands.reachable(self.address, Address.parse(LOCAL))
        return stop_commands.commands(here, self.access, self.files)

    def command(self, verb: str, name: str, *more: str) -> str:
        """A command line for this cluster, to suggest."""
        return stop_commands.command(verb, name, self.address, self.access, self.files, *more)

    def ask(self, method: str, request: object, timeout_s: float = CALL_TIMEOUT_S) -> Any:
        try:
            answer = self.stub.call(method, request, timeout_s)
        except AfieldError as error:
            if self.stub.was_reached or self.tunnel:
                raise
            raise TlsDiagnosis().of(self.stub, error, is_last_try=True) from None
        self.stub.was_reached = True
        return answer

    def ask_patiently(self, method: str, request: object, timeout_s: float) -> Any:
        """For a call that is safe to repeat. It outlasts a broken line, and a restart."""
        give_up_at = awake.now() + _OUTAGE_S
        while True:
            try:
                return self.ask(method, request, timeout_s)
            except ClusterUnreachableError as error:
                if self.tunnel and self.tunnel.has_exited():
                    raise ClusterUnreachableError(
                        f"the cluster on {self.address} has ended"
                    ) from None
                if awake.now() > give_up_at:
                    cause = (self.tunnel and self.tunnel.trouble) or error
                    raise ClusterUnreachableError(
                        f"gave up after {_OUTAGE_S:g} s: {cause}"
                    ) from None
            time.sleep(_RETRY_S)


@contextlib.contextmanager
def reach(
    values: dict[str, Any], *, needs_token: bool = True, may_start: bool = False
) -> Iterator[Cluster]:
    """With `may_start`, a warm cluster of `--workers` is started where there is no other."""
    address, tunnel, files = values["address"], None, []
    with contextlib.ExitStack() as stack:
        try:
            if isinstance(address, SshAddress):
                tunnel = stack.enter_context(contextlib.closing(_dig(address, values, may_start)))
                address, access = tunnel.address, tunnel.record.access
            else:
                address = address or _on_this_host(values["workers"] if may_start else None)
                access = access_from(values, address, needs_token=needs_token)
                files = [
                    (x.flag, values[n]) for n, x in CREDENTIALS.items() if type(values[n]) is str
                ]
        except ValueError as error:
            raise SettingsError(str(error)) from None
        cluster = Cluster(address, access, files, tunnel)
        stack.callback(cluster.stub.close)
        yield cluster


def _dig(address: SshAddress, values: dict[str, Any], may_start: bool) -> "Tunnel":
    from afield_proto.ssh.tunnel import Tunnel

    if may_start:
        return Tunnel.to_cluster(address, values["remote_python"], values["workers"], {})
    return Tunnel(address, values["remote_python"], None)


def _on_this_host(workers_to_start: int | None) -> Address:
    record, default = warm.find(), Address.parse(LOCAL)
    if workers_to_start is not None and IS_POSIX and (record or not _is_listening(default)):
        record = warm_start.find_or_start(workers_to_start, {}, warm_launch.START_TIMEOUT_S)
    return Address.parse(record.address) if record else default


def _is_listening(address: Address) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


def other_machine(values: dict[str, Any]) -> SshAddress | None:
    """For `up` and `down`, which a HOST:PORT in AFIELD_ADDRESS does not concern."""
    address = values["address"]
    if isinstance(address, SshAddress):
        return address
    if click.get_current_context().get_parameter_source("address") is ParameterSource.COMMANDLINE:
        raise click.UsageError(f"this command takes only an ssh:// address, not {address}")
    return None


def start_there(address: SshAddress, python: str | None, arguments: list[str]) -> str:
    """`arguments` are those of `afield up`, of which the two that lead there are left out."""
    from afield_proto.ssh.tunnel import Tunnel

    own, flags, words = ("--address", "--remote-python"), [], iter(arguments[1:])
    for word in words:
        if word in own:
            next(words)
        elif word.partition("=")[0] not in own:
            flags.append(word)
    with contextlib.closing(Tunnel(address, python, flags)) as tunnel:
        if tunnel.was_running:
            return (
                f"The warm cluster is already up on {address}, with {tunnel.record.workers} "
                f"worker(s) and its own settings. `afield down --address {address}` ends it."
            )
    return f'afield is ready on {address}. Connect with af.connect("{address}").'


def run_there(address: SshAddress, python: str | None, command: list[str]) -> str | None:
    """What that `afield` command prints on the other machine. None if no cluster is up there."""
    from afield_proto.ssh.login import Login

    with contextlib.closing(Login(address, python)) as login:
        output: str | None = login.ask(warm_launch.START_TIMEOUT_S, command=command)["output"]
    return output
